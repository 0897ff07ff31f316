"""The cascades of a frontier foretell what `with_cascade` does on new examples."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.recipes.test_cascade import drawn, looked_up, store_of

COSTS = {"a": 1, "b": 2, "c": 2, "d": 5}
QUICK = {"method": "greedy", "budgets": [10], "cost": COSTS}


@pytest.mark.slow
def test_cost_and_score_are_those_of_the_cascade_on_new_examples():
    store = store_of(val=drawn(0, 3_000), test=drawn(1, 3_000))
    points = ed.frontier(store, **QUICK)
    assert points["max_change"].values.tolist() == [0.001, 0.003, 0.01, 0.03]
    assert (np.diff(points["cascade_cost"]) < 0).all()
    np.testing.assert_allclose(points["cascade_difference"], points["cascade_score"] - points["score"].item())

    whole = ed.Recipe.from_json(points["recipe"].item())
    (new, labels), rows = drawn(2, 20_000), np.arange(20_000)
    for max_change in (0.003, 0.03):
        point = points.sel(max_change=max_change)
        recipe = whole.with_cascade(store, cost=COSTS, max_change=max_change)
        assert recipe.cascade["mean_cost"] == pytest.approx(point["cascade_cost"].item(), rel=0.2)
        loss = np.log(whole.apply(new) / recipe.run(looked_up(new), rows))[rows, labels].mean()
        assert loss == pytest.approx(point["cascade_difference"].item(), abs=0.015)
    assert not point["cascade_tied"]


def test_the_size_of_the_split_limits_the_shares():
    store = store_of(val=drawn(0, 200))
    assert ed.frontier(store, **QUICK)["max_change"].values.tolist() == [0.03]
    assert list(ed.frontier(store, max_changes=[], **QUICK).dims) == ["budget"]
    for shares, named in (([0.01], "299 examples"), ([0.05, 1], "max_changes")):
        with pytest.raises(ValueError, match=named):
            ed.frontier(store, max_changes=shares, **QUICK)


def test_one_model_has_nothing_to_save():
    points = ed.frontier(store_of(val=drawn(0, 200)), method="greedy", budgets=[1])
    assert points["cascade_cost"].item() == pytest.approx(1)
    assert points["cascade_score"].item() == pytest.approx(points["score"].item(), rel=1e-5)
    assert len(ed.summary(points)) == 1
