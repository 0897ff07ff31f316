"""The family rule by default, and families' names."""

import numpy as np
import pytest

import ensemble_diag as ed

LOSSES = {"loss": ["erm"] * 3 + ["focal"] * 3, "seed": [0, 1, 2] * 2}


def names(meta, family=None, **options):
    logits = np.random.default_rng(0).normal(size=(len(meta["loss"]), 5, 3))
    store = ed.LogitStore.from_arrays(logits, kind="logits", meta=meta, **options)
    return ed.ensembles.families(store, family=family).names


def pairs(**columns):
    return {name: [value for value in values for _ in range(2)] for name, values in columns.items()}


def test_a_name_leaves_out_what_does_not_apply():
    meta = pairs(loss=["a", "a", None, "b"], gamma=[None, "x", None, "none"])
    assert names(meta) == ["a", "a/x", "none/none", "b/none", "all"]


def test_a_name_is_never_anothers():
    assert names(pairs(loss=["a", None, "all"], gamma=[None, "a", None])) == [
        *("a/none", "none/a", "all/none", "all")
    ]
    assert names(pairs(loss=["a", "e"], gamma=[None, "x"]), models=list("abcd"))[0] == "a/none"


@pytest.mark.parametrize(
    "values", [[1.5, 1.6, 1.7, 2.5, 2.6, 2.7], [11, 11, 12, 21, 22, 23], [f"runs/{n}.pt" for n in range(6)]]
)
def test_a_column_for_each_model_is_left_out_with_one_warning(values):
    with pytest.warns(UserWarning, match="without the meta in 'cost'.*family=") as caught:
        assert names(LOSSES | {"cost": values}) == ["erm", "focal", "all"]
    assert len(caught) == 1
    assert names(LOSSES | {"cost": values}, family="loss") == ["erm", "focal", "all"]


def test_a_column_that_makes_families_stays():
    assert names(LOSSES | {"parameters": [10] * 3 + [20] * 3}) == ["erm/10", "focal/20", "all"]
    assert names({"loss": ["erm"] * 3, "net": list("abc"), "seed": [0] * 3}) == ["all"]


def test_without_seeds_the_column_stays_and_is_named():
    with pytest.warns(UserWarning, match=r"'latency'.*family=\['loss'\]"):
        assert names({"loss": LOSSES["loss"], "latency": np.arange(6) / 7}) == ["all"]
