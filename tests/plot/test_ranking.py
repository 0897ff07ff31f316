"""`leaderboard` and `contributions`, and every plot of many families."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

import ensemble_diag as ed
from tests.plot.drawn import draw, legend, points, ticks, zoo
from tests.plot.test_every_plot import BY_GROUP, assert_tidy


def from_the_top(marks):
    return marks[np.argsort(-marks[:, 1]), 0]


def test_a_leaderboard_is_drawn_by_rank_with_its_ties(results):
    board = results["leaderboard"].sel(split="test").sortby("rank")
    board["tied"] = board["rank"] <= 3
    ax = draw("leaderboard", board.isel(group=slice(None, None, -1)))
    assert ticks(ax.yaxis) == board["group"].values.tolist()
    assert [len(marks) for marks in points(ax)] == [1, 2, 5]
    np.testing.assert_array_equal(from_the_top(np.vstack(points(ax))), board["score"])
    ends = [bar[:, 0] for bars in ax.collections[::2] for bar in bars.get_segments()]
    np.testing.assert_array_equal(ends, np.column_stack([board["ci_low"], board["ci_high"]]))
    assert "the best 2 of 8; 1 more tied" in draw("leaderboard", board, top=2).get_title()


def test_of_many_models_the_best_are_named():
    board = ed.leaderboard(zoo(137, splits=["test"]))
    ax = draw("leaderboard", board)
    names = ticks(ax.yaxis)
    assert names == board.isel(split=0).sortby("rank")["group"].values[: len(names)].tolist()
    assert f"the best {len(names)} of 137" in ax.get_title()
    assert_tidy(ax)


def test_shapley_values_are_drawn_less_their_mean(results):
    added = results["contributions"].sel(split="test").sortby("leave_one_out", ascending=False)
    ax = draw("contributions", results["contributions"], top=4)
    left_out, shapley = map(from_the_top, points(ax))
    ends = [0, 1, -2, -1]
    np.testing.assert_array_equal(left_out, added["leave_one_out"][ends])
    np.testing.assert_allclose(shapley, (added["shapley"] - added["shapley"].mean())[ends])
    assert "first 2 and last 2 of 8" in ax.get_title()
    assert legend(draw("contributions", added.drop_vars("shapley"))) == ["leave one out"]


@pytest.mark.parametrize("plot", BY_GROUP)
def test_eleven_long_names_each_get_a_colour_beside_the_data(results, plot):
    names = [f"wide-resnet-28-10-{letter}-pretrained-balanced-softmax" for letter in "abcdefghijk"]
    result = results[plot].assign_coords(net=("ensemble", np.resize(names, results[plot].sizes["ensemble"])))
    ax = draw(plot, result, by="net")
    assert_tidy(ax)
    keys = dict(zip(legend(ax), ax.get_legend().legend_handles, strict=True))
    assert len({to_hex(key.get_color()) for name, key in keys.items() if "…" in name}) == 11
    assert ax.get_legend().get_window_extent().x0 >= ax.bbox.x1
