"""The retest of Table 2: the kept logits give the tables on the page."""

import re
from itertools import combinations

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import ensemble_diag as ed
from tests.test_examples import EXAMPLES, run  # noqa: F401

KEPT = EXAMPLES / "cifar10-lt-resnet32.h5"
PAGE = (EXAMPLES.parent / "docs" / "papers.md").read_text("utf-8")


def rows(text):
    """The cells of each row of the Markdown tables, without their rules."""
    return [
        [cell.strip() for cell in row.split("|")] for row in re.findall(r"^\| (.*) \|$", text, re.MULTILINE)
    ]


@pytest.mark.slow
def test_the_page_shows_what_the_script_computes(run, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(EXAMPLES)
    computed = rows(run("buchanan_retest.py", KEPT, "results"))
    assert len(computed) == 16
    assert [row for row in computed if row not in rows(PAGE)] == []


def test_plain_numpy_gives_the_same_accuracy_and_nll():
    test = ed.open_store(KEPT).to_xarray("test")
    logs, labels = log_softmax(test["logits"].values.astype(float), axis=2), test["labels"].values
    fours = logs[list(combinations(range(5), 4))]
    pools = [logs, log_softmax(fours.mean(axis=1), axis=2), logsumexp(fours, axis=1) - np.log(4)]
    ours = {
        row[0]: row[2].split(" / ") for row in rows(PAGE) if row[0] in ("`accuracy`", "`nll`") and row[4:]
    }
    assert ours["`accuracy`"] == [f"{np.mean(pool.argmax(axis=2) == labels):.4f}" for pool in pools]
    assert ours["`nll`"] == [f"{-pool[:, np.arange(len(labels)), labels].mean():.3f}" for pool in pools]


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_file_has_every_seed_and_the_labels_of_the_cut(split, data):
    store = ed.open_store(KEPT)
    assert store.models["seed"].tolist() == [0, 1, 2, 3, 4]
    with np.load(data / "cifar10-lt-images" / f"{split}.npz") as images:
        np.testing.assert_array_equal(store.to_xarray(split)["labels"], images["labels"])


def balanced_accuracy(store, blend, **options):
    found = ed.evaluate(store, blend, splits="test", metrics="balanced_accuracy", **options)
    return found["balanced_accuracy"].item()


@pytest.mark.slow
def test_the_page_shows_what_select_scores():
    store, goal = ed.open_store(KEPT), {"metric": "balanced_accuracy"}
    shown = re.search(
        r"`select` scores ([\d.]+) on `test` with its default stack, and ([\d.]+)", PAGE
    ).groups()
    found = [balanced_accuracy(store, ed.select(store, method=each, **goal)) for each in (None, "greedy")]
    assert found == pytest.approx(list(map(float, shown)), abs=0.002)
    for loss, *cells in rows(PAGE.partition("### An adjustment afterwards")[2])[1:4]:
        store = ed.demo_store().sel(loss=loss)
        found = [
            balanced_accuracy(store, None, poolings="prob"),
            balanced_accuracy(store, ed.select(store, **goal)),
        ]
        assert found == pytest.approx(list(map(float, cells)), abs=0.002)
