"""Each refusal's advice is followed, and ends in success."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure

import ensemble_diag as ed
from tests.cli.conftest import files, run, zoo  # noqa: F401
from tests.reporting.stores import noisy, store_of

MEANT = {
    "nll": ["log_loss", "logloss", "neg_log_loss", "cross_entropy", "CrossEntropyLoss", "cross_entrpy"],
    "roc_auc": ["auc", "auroc", "AUC", "roc_auc_score"],
    "balanced_accuracy": ["uar", "recall_macro", "balanced_accuracy_score"],
    "accuracy": ["acc", "top1", "f1_micro"],
    "average_precision": ["pr_auc", "average_precision_score", "AUPRC"],
    "mcc": ["matthews_corrcoef", "MCC"],
    "quadratic_kappa": ["qwk"],
    "f1": ["macro_f1", "f1_score"],
    "brier": ["brier_score", "neg_brier_score"],
}
LOGITS, LABELS = noisy(4, examples=60, classes=3)


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError as error:
        return str(error)
    pytest.fail("It was not refused.")


def offered(message):
    return re.search(r"Did you mean '(\w+)'", message)[1]


@pytest.fixture(scope="module")
def binary():
    return store_of(test=noisy(3, examples=60, classes=2), train_counts=[50, 50])


@pytest.fixture
def three():
    return store_of(test=(LOGITS, LABELS))


@pytest.mark.parametrize("ours", MEANT)
def test_every_taker_of_a_metric_names_the_one_meant(binary, ours):
    scores = ed.evaluate(binary, ed.ensembles.subsets(binary, 2), metrics=["all", *MEANT])
    verdicts = ed.compare(binary, metrics=list(MEANT), n_boot=100)
    for call in (
        lambda name: ed.evaluate(binary, metrics=["ece", name]),
        lambda name: ed.calibrate(binary, metrics=name),
        lambda name: ed.compare(binary, metrics=name, n_boot=100),
        lambda name: ed.select(binary, metric=name, steps=1, folds=2),
        lambda name: ed.scatter_fit(scores, x="ece", y=name),
        lambda name: ed.plot.size_curve(scores, metric=name, ax=Figure().subplots()),
        lambda name: ed.plot.intervals(verdicts, metric=name, ax=Figure().subplots()),
    ):
        assert {offered(refusal(call, theirs)) for theirs in MEANT[ours]} == {ours}
        call(ours)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("log_loss", "nll"), ("brier_score", "brier"), ("accuracy", "zero_one"), ("0-1", "zero_one")],
)
def test_a_loss_is_named(three, theirs, ours):
    assert offered(refusal(ed.decompose, three, loss=theirs)) == ours
    assert ed.decompose(three, loss=ours).attrs["loss"] == ours


def test_a_metric_that_is_not_built_in_is_not_passed_off_as_another(binary):
    message = refusal(ed.evaluate, binary, metrics="f1_weighted")
    assert "ed.Metric takes any function" in message
    assert "Did you mean" not in message


def test_a_metric_that_the_call_would_refuse_is_named_but_not_offered(three):
    message = refusal(ed.evaluate, three, metrics="sensitivity")
    assert "called 'recall'" in message
    assert "The store has 3" in message
    assert "'recall'" not in message.partition("The choices")[2]
    assert "precision is for two classes" in refusal(ed.evaluate, three, metrics="precision")
    ed.evaluate(three, metrics=re.search(r"recalls is '(\w+)", message)[1])
    assert "called 'f1'" in refusal(ed.decompose, three, loss="macro_f1")
    message = refusal(ed.plot.size_curve, ed.evaluate(three, metrics="ece"), metric="log_loss")
    assert message.endswith("called 'nll'. Compute the result with it. The choices are 'ece'.")


def test_a_vote(three):
    assert "Leave it out" in refusal(ed.compare, three, pooling="vote")
    ed.compare(three)
    message = refusal(ed.decompose, three, poolings="vote", estimator="jackknife")
    assert "Use loss='zero_one' with estimator='plugin'" in message
    ed.decompose(three, poolings="vote", loss="zero_one", estimator="plugin")


@pytest.mark.parametrize("analysis", [ed.calibrate, ed.shift])
def test_a_store_without_labels_is_not_sent_to_another_split(analysis):
    store = store_of(test=(LOGITS, None), val=(LOGITS, None))
    assert "through add or add_files, with overwrite=True" in refusal(analysis, store)
    for split in store.splits:
        store.add("model0", LOGITS[0], labels=LABELS, split=split, overwrite=True)
    analysis(store)


@pytest.mark.filterwarnings("ignore:Ensembles are NaN")
def test_shift_names_the_splits_that_work():
    store = store_of(dev=(LOGITS, LABELS), few=(LOGITS[:2], None), fog=(LOGITS, None))
    for splits in (None, "dev"):
        assert "Choose among 'fog' with splits=" in refusal(ed.shift, store, reference="dev", splits=splits)
    ed.shift(store, splits="fog")


def test_mixing_names_a_column_that_works_if_there_is_one(three):
    assert "No meta column makes two" in refusal(ed.ensembles.heterogeneous, three)
    store = store_of(test=(LOGITS, LABELS), meta={"lr": [1, 2, 3, 4], "net": list("aabb")})
    with pytest.warns(UserWarning, match="'lr' differs from model to model"):
        assert "with family=, such as 'net'" in refusal(ed.ensembles.heterogeneous, store)
    ed.ensembles.heterogeneous(store, family="net")


IMPORT = "import bare erm-seed0.npy --overwrite"
THROUGH_IMPORT = "a store takes them through `ensemble-diag import`, with --overwrite."


@pytest.mark.usefixtures("zoo")
@pytest.mark.parametrize(
    ("line", "advice", "following"),
    [
        ("evaluate zoo --metric log_loss", "Did you mean 'nll'?", ["evaluate zoo --metric nll"]),
        ("decompose zoo --loss acc", "Did you mean 'zero_one'?", ["decompose zoo --loss zero_one"]),
        (
            "evaluate zoo --heterogeneous 3 --sample 2",
            "Leave out --sample.",
            ["evaluate zoo --heterogeneous 3"],
        ),
        ("evaluate bare --heterogeneous 3", "which --pattern reads", ["evaluate zoo --heterogeneous 3"]),
        ("calibrate bare", THROUGH_IMPORT, [f"{IMPORT} --labels labels.npy", "calibrate bare"]),
        (
            "evaluate bare --size 2 --bins 1",
            THROUGH_IMPORT,
            [f"{IMPORT} --labels labels.npy", "evaluate bare --size 2 --bins 1"],
        ),
        (
            "evaluate bare --tau 1",
            THROUGH_IMPORT,
            [f"{IMPORT} --train-counts n.npy", "evaluate bare --tau 1"],
        ),
    ],
)
def test_on_the_command_line(run, line, advice, following):  # noqa: F811
    np.save("n.npy", [30, 20, 10])
    run("import bare erm-*.npy")
    assert advice in run(line, status=1).err
    for step in following:
        run(step)


@pytest.mark.usefixtures("files")
def test_bins_need_no_fit_option_and_a_store_is_not_told_to_take_labels_as_files_do(run):  # noqa: F811
    run("import zoo erm-*.npy --split val")
    assert THROUGH_IMPORT in run("evaluate zoo").err
    for split in "ab":
        run("import zoo erm-*.npy --labels labels.npy --split", split)
    assert "accuracy on split 'a'" in run("evaluate zoo --size 2 --bins 1").words
