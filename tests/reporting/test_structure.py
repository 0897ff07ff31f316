"""The report on examples with weights and groups."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.consistency import check_against_compare, check_consistent
from tests.reporting.stores import long_tailed, noisy, store_of


def test_intervals_are_those_of_the_groups_and_weights(read):
    store, _ = long_tailed()
    rng = np.random.default_rng(5)
    for split in store.splits:
        size = len(store.examples(split))
        store.annotate(split, groups=rng.integers(8, size=size), sample_weight=rng.integers(4, size=size))
    page = read(store, "recipe", "models", "gain")
    assert "2,000 examples in 8 groups" in page.text
    assert "uses the examples' weights" in page.text
    check_consistent(page)
    check_against_compare(page, store)
    best = store.models.index[ed.leaderboard(store, splits="test")["rank"].values.argmin()]
    pooling = "logit" if "Averaging the logits" in page.says("gain") else "prob"
    found = ed.compare(store, [range(6)], splits="test", metrics="accuracy", baseline=best, pooling=pooling)
    expected = [100 * found[name].item() for name in ("difference", "ci_low", "ci_high")]
    assert page.numbers("gain", f"{best}”") == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(
    ("groups", "words"), [(1, "there are no intervals"), (3, "needs more groups"), (4, "4 groups")]
)
def test_few_groups(read, groups, words):
    store = store_of(test=noisy(3, examples=300))
    store.annotate("test", groups=np.arange(300) % groups)
    assert words in read(store).text
