"""The report on examples with weights and groups."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.stores import long_tailed, noisy, store_of


def test_intervals_are_those_of_the_groups_and_weights(read):
    store, _ = long_tailed()
    rng = np.random.default_rng(5)
    for split in store.splits:
        size = len(store.examples(split))
        store.annotate(split, groups=rng.integers(8, size=size), sample_weight=rng.integers(4, size=size))
    page = read(store)
    assert "2,000 examples in 8 groups" in page.text
    assert "uses the examples' weights" in page.text
    best = store.models.index[ed.leaderboard(store, splits="val")["rank"].values.argmin()]
    found = [
        100
        * ed.compare(store, [range(6)], splits="test", metrics="accuracy", baseline=best, pooling=pooling)[
            ["difference", "ci_low", "ci_high"]
        ]
        .to_dataarray()
        .values.ravel()
        for pooling in ("logit", "prob")
    ]
    shown = page.numbers("gain", f"{best}”", 9)
    assert any(
        np.allclose(shown[start : start + 3], each, atol=0.006) for each in found for start in range(7)
    )


@pytest.mark.parametrize(
    ("groups", "words"), [(1, "there are no intervals"), (3, "needs more groups"), (4, "4 groups")]
)
def test_few_groups(read, groups, words):
    store = store_of(test=noisy(examples=300))
    store.annotate("test", groups=np.arange(300) % groups)
    assert words in read(store).text
