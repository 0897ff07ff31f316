"""ROC and precision-recall plots of several recipes."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.plot.drawn import draw, legend
from tests.recipes.test_decisions import LABELS, PLAIN, SCORES, store_of


@pytest.mark.parametrize(
    ("plot", "rates"),
    [("roc", ["false_positive_rate", "recall"]), ("precision_recall", ["recall", "precision"])],
)
def test_recipes_are_overlaid_with_their_operating_points(plot, rates):
    recipes = {"likeliest": PLAIN, "cheapest": PLAIN.with_cost_matrix([[0, 1], [9, 0]])}
    curves = ed.operating_curves(store_of(SCORES, LABELS), recipes)
    ax = draw(plot, curves)
    assert [label.split()[0] for label in legend(ax)] == list(recipes)
    rings = [line.get_xydata()[0] for line in ax.lines if line.get_marker() == "o"]
    expected = [curves[f"operating_{rate}"].squeeze() for rate in rates]
    np.testing.assert_array_equal(rings, np.transpose(expected))
    alone = draw(plot, curves, ensemble="cheapest")
    assert [line.get_marker() for line in alone.lines].count("o") == 1
