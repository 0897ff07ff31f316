"""The floor under an exact zero decides neither a default pooling nor a verdict."""

import warnings

import numpy as np
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.cli import main
from ensemble_diag.reporting import gain, pooling
from ensemble_diag.reporting.scope import MissingInput, Scope
from ensemble_diag.store import split_data
from ensemble_diag.store.floors import with_floor

pytestmark = pytest.mark.filterwarnings("ignore:.*zero")


def store_of(**splits):
    store = ed.LogitStore()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for split, (probs, labels) in splits.items():
            for name, own in zip("abc", probs, strict=True):
                store.add(name, own, split=split, labels=labels, kind="probs")
    return store


def timid(seed=0, size=3000):
    """Members that are underconfident, so that logit pooling clearly has the lower NLL."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=size)
    return softmax(2 * np.eye(4)[labels] + rng.normal(size=(3, size, 4)), -1), labels


def vetoed(count, seed=0):
    """The first member gives the true class of `count` examples a probability of zero."""
    probs, labels = timid(seed)
    rows = np.arange(count) * (len(labels) // count)
    probs[0, rows, labels[rows]] = 0
    return probs / probs.sum(-1, keepdims=True), labels


def padded(probs, labels):
    """Half the examples have a fifth class that no member believes in, and the others mask it."""
    extra = np.where(np.arange(len(labels)) % 2, 1e-9, 0)
    return np.dstack([probs, np.broadcast_to(extra, probs.shape[:2])]), labels


def default_poolings(store):
    return {
        ed.predict(store).attrs["pooling"],
        ed.inspect(store).attrs["pooling"],
        ed.contributions(store, splits="test", shapley=False).attrs["pooling"],
        ed.leaderboard(store, [["a", "b"], ["a", "c"]], splits="test").attrs["pooling"],
        ed.compare(store, baseline="b", splits="test").attrs["comparison"].split()[0],
        ed.confusion(store, splits="test").attrs["default_pooling"],
    }


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"test": timid()}, "logit"),
        ({"test": vetoed(1)}, "prob"),
        ({"test": timid(), "val": vetoed(1, seed=1)}, "prob"),
        ({"test": padded(*timid())}, "logit"),
        ({"test": padded(*vetoed(1))}, "prob"),
    ],
    ids=["no zeros", "one zero", "a zero on another split", "padding", "padding and a zero"],
)
def test_the_default_pooling(splits, expected):
    assert default_poolings(store_of(**splits)) == {expected}


def test_only_the_members_count_and_a_named_pooling_is_kept():
    probs, labels = vetoed(30)
    store = store_of(test=(probs, labels))
    np.testing.assert_allclose(ed.predict(store), probs.mean(0), atol=1e-6)
    assert ed.predict(store, ["b", "c"]).attrs["pooling"] == "logit"
    assert ed.predict(store, pooling="logit").attrs["pooling"] == "logit"
    result = ed.compare(store, [["b", "c"]], baseline=["a", "b"])
    assert result.attrs["comparison"].startswith("prob")


def test_satimage(data):
    zoo = np.load(data / "tabular-zoos" / "satimage.npz")
    store = ed.LogitStore.from_arrays(
        dict(zip(zoo["models"], zoo["test"], strict=True)), labels=zoo["test_labels"]
    )
    true = np.take_along_axis(ed.predict(store).values, zoo["test_labels"][:, None].astype(int), 1)
    assert -np.log(true).mean() == pytest.approx(0.301, abs=5e-4)
    assert ed.compare(store, metrics="nll")["floor_decides"].item()


def test_another_floor_clips_the_rows_with_zeros_and_spares_the_padding():
    probs, labels = padded(*vetoed(30))
    split = split_data(with_floor(store_of(test=(probs, labels)), 1e-3), "test")
    logits = np.empty(probs.shape, np.float32)
    split.read(np.arange(3), 0, len(labels), logits)
    expected = probs.copy()
    expected[0, ::100] = np.maximum(probs[0, ::100], 1e-3)
    expected[:, ::2, -1] = 0
    np.testing.assert_allclose(softmax(logits, -1), expected / expected.sum(-1, keepdims=True), 1e-4, 2e-12)


@pytest.mark.parametrize("form", [lambda *data: data, padded], ids=["plain", "padded"])
@pytest.mark.parametrize(("count", "expected"), [(2, "logit"), (100, "inconclusive"), (1000, "prob")])
def test_a_verdict_stands_only_under_every_floor(count, expected, form):
    probs, labels = form(*vetoed(count))
    result = ed.compare(store_of(test=(probs, labels)), metrics="nll").squeeze()
    at_floors = [
        ed.compare(store_of(test=(np.maximum(probs, floor), labels)), metrics="nll")["verdict"].item()
        for floor in (1e-16, 1e-12, 1e-3)
    ]
    is_decided = expected == "inconclusive"
    assert at_floors == (["prob", "prob", "logit"] if is_decided else [expected] * 3)
    assert result["verdict"] == expected
    assert result["floor_decides"] == is_decided
    assert ("floor" in result.attrs) == is_decided
    assert (result["ci_low"] < 0 < result["ci_high"]) == is_decided
    assert (result["p_value"] >= 0.05) == is_decided


def test_padding_alone_changes_no_verdict():
    result, plain = (ed.compare(store_of(test=data)) for data in (padded(*timid()), timid()))
    assert "floor_decides" not in result
    np.testing.assert_array_equal(result["verdict"], plain["verdict"])


def test_mcnemar():
    """One member vetoes a class of which the others are sure, and only a low floor lets it win."""
    probs, labels = timid(size=200)
    probs[1:, ::5] = np.where(np.eye(4)[labels[::5]], 0.997, 0.001)
    probs[0, ::5] = np.where(np.eye(4)[labels[::5]], 0, 1 / 3)
    result = ed.mcnemar(store_of(test=(probs, labels))).squeeze()
    assert result["prob_only"] >= 40 > 4 * result["logit_only"]
    assert result["floor_decides"]
    assert result["p_value"] >= 0.05
    assert "floor" in result.attrs
    probs[1:, ::5] = np.where(np.eye(4)[labels[::5]], 0.7, 0.1)
    result = ed.mcnemar(store_of(test=(probs, labels))).squeeze()
    assert not result["floor_decides"]
    assert result["p_value"] < 1e-4


def test_tables_and_the_report_say_why():
    store = store_of(test=vetoed(100))
    assert "floor" in ed.summary(ed.compare(store)).note
    assert "floor" in ed.summary(ed.decompose(store, family=[])).note
    scope = Scope.of(store)
    answer = pooling.answer(scope, MissingInput.EXAMPLES)
    assert scope.pooling == "prob"
    assert answer.tables[0].rows[0][2].text == "unclear"  # This is the difference in NLL.
    assert any("floor" in sentence for sentence in answer.sentences)


def test_the_commands(tmp_path, capsys):
    store_of(test=vetoed(100)).save(zoo := tmp_path / "zoo")
    for command, expected in {"compare": "floor_decides", "confusion": "prob", "inspect": "prob"}.items():
        with pytest.raises(SystemExit, match="0"):
            main([command, str(zoo)])
        printed = capsys.readouterr().out
        assert expected in printed
        assert ("logit" in printed) == (command == "compare")


def test_the_report_claims_no_gain_of_logit_pooling_without_labels():
    scope = Scope.of(store_of(test=(vetoed(100)[0], None)))
    assert gain.answer(scope, MissingInput.LABELS) is MissingInput.LABELS
