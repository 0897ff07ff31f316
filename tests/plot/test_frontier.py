"""The figure and the table of a frontier."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.collections import PathCollection

import ensemble_diag as ed
from tests.plot.drawn import draw, legend, points


@pytest.fixture
def result():
    score = np.array([0.9, 0.62, 0.61, 0.6])
    values = {
        "cost": [0.5, 4, 30, 200],
        "n_models": [1, 2, 3, 5],
        "score": score,
        "ci_low": score - 0.05,
        "ci_high": score + 0.05,
        "difference": score - 0.6,
        "p_value": [0.001, 0.2, 0.5, 1],
        "tied": [False, True, True, True],
        "recipe": ["{}"] * 4,
    }
    attrs = {"metric": "nll", "method": "stack", "fit": "val", "cost": "ms", "best": 250.0, "cheapest": 5.0}
    return xr.Dataset(
        {name: ("budget", each) for name, each in values.items()}, {"budget": [1.0, 5, 50, 250]}, attrs
    )


def test_the_best_and_the_cheapest_tie_are_named_at_their_costs(result):
    ax = draw("frontier", result)
    assert dict(zip(legend(ax), (each.tolist() for each in points(ax)), strict=True)) == {
        "best: 5 models, cost 200": [[200, 0.6]],
        "cheapest tie: 2 models, cost 4": [[4, 0.62]],
        "tied with the best": [[30, 0.61]],
        "worse (paired test)": [[0.5, 0.9]],
    }
    assert ax.get_xscale() == "log"


def test_a_free_model_or_a_narrow_span_keeps_the_axis_linear(result):
    for each in (result.assign(cost=result["cost"] - 0.5), result.isel(budget=[1, 2]), result.isel(budget=0)):
        assert draw("frontier", each).get_xscale() == "linear"


def test_the_table_marks_the_best_and_its_ties_and_leaves_out_recipes(result):
    table = ed.summary(result)
    assert "recipe" not in table
    assert "The cheapest that ties with it is at budget 5." in table.note
    text = table.to_latex(digits=2)
    assert (text.count(r"\textbf{0.60}"), text.count(r"\underline")) == (1, 2)
    assert ed.summary(result.sel(budget=5))["score"].tolist() == [0.62]


def test_cascades_that_save_something_are_drawn_and_listed(result):
    score = np.array([0.6, 0.605, 0.7])
    values = {"cost": [200, 9, 2], "score": score, "ci_low": score - 0.05, "ci_high": score + 0.05}
    values |= {"difference": score - 0.6, "p_value": [1, 0.3, 0.001], "tied": [True, True, False]}
    result = result.assign({f"cascade_{name}": ("max_change", each) for name, each in values.items()})
    result = result.assign_coords(max_change=[0.001, 0.01, 0.03])
    ax = draw("frontier", result)
    drawn = dict(zip(legend(ax), (each.tolist() for each in points(ax)), strict=True))
    assert (drawn["cascade, tied"], drawn["cascade, worse"]) == ([[9, 0.605]], [[2, 0.7]])
    assert [text.get_text() for text in ax.texts] == ["1%", "3%"]
    costs = ed.summary(result)["cost"]
    assert costs.to_dict() == {1: 0.5, 5: 4, 50: 30, 250: 200, "cascade 1%": 9, "cascade 3%": 2}
    assert ed.summary(result.sel(max_change=0.01)).index[-1] == "cascade 1%"
    assert len(ed.summary(result.sel(budget=5))) == 1


def test_cascades_of_nearly_one_cost_share_a_label_and_lie_beneath_the_blends(result):
    values = {"cost": [4.1, 4.01, 4], "score": [0.62] * 3, "ci_low": [0.6] * 3, "ci_high": [0.64] * 3}
    values |= {"difference": [0.02] * 3, "p_value": [0.3] * 3, "tied": [True] * 3}
    result = result.assign({f"cascade_{name}": ("max_change", each) for name, each in values.items()})
    ax = draw("frontier", result.assign_coords(max_change=[0.001, 0.01, 0.03]))
    assert [text.get_text() for text in ax.texts] == ["0.1-3%"]
    *blends, cascades = (each.get_zorder() for each in ax.collections if isinstance(each, PathCollection))
    assert min(blends) > cascades
