"""Other people's files, in the form that they published them."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.readers.helpers import ids, labels, log_probs, read

VOTES_LAST = {"score_columns": "10-19", "label_column": 20, "label_base": 1}
VOTES_FIRST = {"score_columns": "11-20", "label_column": 0}
CIFAR10 = [
    ("netcal/cifar10/lenet-5-cifar-10.npz", {}, 0.530800, 1.369868),
    ("netcal/cifar10/wideresnet-16-4-cifar-10.npz", {}, 0.910900, 0.378170),
    ("cifar10h/resnet-110.csv", VOTES_FIRST, 0.938900, 0.236201),
    ("cifar10h/human_model_truth_cifar10h.csv", VOTES_LAST, 0.889200, 0.395801),
    ("verified-calibration/cifar_probs.dat", {"allow_pickle": True}, 0.935900, 0.257065),
]
OTHERS = [
    ("netcal/cifar100/densenet-bc-100-cifar-100.npz", {}, 0.754100, 1.225627),
    ("netcal/cifar100/wideresnet-16-4-cifar-100.npz", {}, 0.754300, 0.956449),
    ("expected-cost/cifar10_resnet-20", {}, 0.926000, 0.281522),
    ("expected-cost/cifar10_vgg19_bn", {}, 0.939100, 0.351891),
    ("expected-cost/sst2_gpt2", {}, 0.586491, 0.635730),
    ("expected-cost/sst2_gpt2_4shot", {}, 0.503020, 0.743952),
    ("expected-cost/pneumoniamnist_resnet50", {}, 0.895833, 0.530330),
    (
        "label-shift/demo_valid_preds.txt.gz",
        {"labels": "label-shift/demo_valid_labels.txt.gz"},
        0.9054,
        0.295960,
    ),
    (
        "label-shift/demo_shifted_test_preds.txt.gz",
        {"labels": "label-shift/demo_shifted_test_labels.txt.gz"},
        0.707,
        0.840043,
    ),
]


@pytest.fixture(autouse=True)
def among_published_files(in_scratch_folder, data, monkeypatch):
    monkeypatch.chdir(data / "as-published")


def accuracy_and_nll(store):
    scores, truth = log_probs(store)[0], labels(store)
    return (scores.argmax(axis=1) == truth).mean(), -scores[np.arange(len(truth)), truth].mean()


@pytest.mark.parametrize(("path", "options", "accuracy", "nll"), CIFAR10 + OTHERS)
def test_accuracy_and_nll(path, options, accuracy, nll):
    assert accuracy_and_nll(read(path, **options)) == pytest.approx((accuracy, nll), abs=2e-6)


def test_exact_zeros_are_floored():
    with pytest.warns(UserWarning, match="floor"):
        store = read("cleanlab/*.npy", labels="cleanlab/20news_test_set_original_labels.npy")
    assert accuracy_and_nll(store) == pytest.approx((0.923394, 0.651161), abs=2e-6)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("cifar10h/resnet-110.csv", {}, "score_columns='11-20'.*label_column="),
        ("cifar10h/human*.csv", {}, "score_columns='10-19'.*label_column="),
        ("cifar10h/human*.csv", VOTES_LAST | {"label_base": None}, "label_base=1"),
        ("verified-calibration/cifar_probs.dat", {}, "run any code.*allow_pickle=True"),
        ("top1-only/snacks.csv", {}, "only the top class"),
        ("top1-only/snacks.csv", {"score_columns": "confidence"}, "only the top class"),
        ("expected-cost/cifar10_*", {}, "labels .* differ .* another order"),
        ("expected-cost/cifar10_*/scores.npy", {}, "labels .* differ .* another order"),
        ("expected-cost/cifar10_*", {"labels": "expected-cost/cifar10_vgg19_bn/targets.npy"}, "of its own"),
        ("expected-cost/sst2_*", {}, "labels .* differ"),
    ],
)
def test_refusals_name_their_cause(path, options, message):
    with pytest.raises(ValueError, match=message):
        read(path, **options)


def test_ten_members_from_four_file_types():
    store = read("../cifar10-resnet18/test/*.npy", labels="../cifar10-resnet18/test/labels.npy")
    for path, options, *_ in CIFAR10:
        store.add_files(path, split="test", **options)
    result = ed.evaluate(store, {"all": list(store.models.index)}, metrics=["nll"], poolings=["prob"])
    pooled = np.exp(log_probs(store)).mean(axis=0)
    assert len(store.models) == 10
    assert result["nll"].item() == pytest.approx(
        -np.log(pooled[np.arange(10_000), labels(store)]).mean(), abs=1e-6
    )


def test_unlabelled_submissions_keep_ids_and_classes():
    store = read("kaggle-spooky/*.csv")
    assert (store.classes, ids(store)[:2], labels(store)) == (
        ["EAP", "HPL", "MWS"],
        ["id02310", "id24541"],
        None,
    )
    predicted = log_probs(store).argmax(axis=2)
    assert [np.bincount(each).tolist() for each in predicted] == [[3413, 2346, 2633], [3540, 2180, 2672]]
    assert (predicted[0] == predicted[1]).mean() == pytest.approx(0.813990, abs=1e-6)


def test_unlabelled_submissions_pool():
    store = read("kaggle-spooky/*.csv")
    pooled = ed.predict(store, list(store.models.index), pooling="prob")
    assert pooled["class"].values.tolist() == ["EAP", "HPL", "MWS"]
    assert pooled["example"].values.tolist() == ids(store)
    np.testing.assert_allclose(pooled, np.exp(log_probs(store)).mean(axis=0), atol=1e-6)
