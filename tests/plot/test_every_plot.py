"""What all the figures promise."""

import io
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import ensemble_diag as ed
from ensemble_diag.plot.style import shortened
from tests.plot.drawn import AWKWARD, draw, legend, points, svg_texts, zoo

BY_GROUP = [
    "size_curve",
    "class_disagreement",
    "class_diversity",
    "pooling_scatter",
    "power_curve",
    "tradeoff",
    "gap_scatter",
]
OF_ENSEMBLES = [*BY_GROUP, "decomposition", "reliability", "risk_coverage", "accuracy_line", "gamma_curve"]
OF_A_SPLIT = [plot for plot in ed.plot.__all__ if plot not in ("frontier", "mistakes")]
SMALL = (4, 3)


@pytest.fixture(scope="module")
def every(store, results, joint):
    curves = ed.operating_curves(zoo(3, 2))
    return results | {
        "roc": curves,
        "precision_recall": curves,
        "gamma_curve": ed.evaluate(joint, metrics=["accuracy", "nll"]),
        "coverage": ed.conformal(store),
        "abstention": ed.abstain(store, max_error=0.45),
        "frontier": ed.frontier(store, method="greedy", budgets=[1, 2, 8]),
    }


def marks(ax):
    """Where the data lie. Guides that cross the whole axes are not data."""
    drawn = [line.get_xydata() for line in ax.lines if line.get_transform() is ax.transData]
    return np.concatenate([*drawn, *points(ax), np.empty((0, 2))])


def assert_tidy(ax):
    ax.figure.draw_without_rendering()
    if box := ax.get_legend() and ax.get_legend().get_window_extent():
        assert box.count_contains(ax.transData.transform(marks(ax))) == 0
    texts = [text for text in (ax.title, ax.xaxis.label, ax.yaxis.label) if text.get_text()]
    for part in filter(None, [ax.get_legend(), *texts]):
        assert ax.figure.bbox.padded(1).count_contains(part.get_window_extent().corners()) == 4


@pytest.mark.parametrize("plot", ed.plot.__all__)
def test_a_small_figure_is_labelled_and_tidy_and_changes_nothing_else(every, plot):
    settings, before = matplotlib.rcParams.copy(), every[plot].copy(deep=True)
    ax = draw(plot, every[plot], SMALL, **({"by": "loss"} if plot in BY_GROUP else {}))
    assert_tidy(ax)
    assert ax.get_xlabel()
    assert "test" in ax.get_title() + ax.get_xlabel()
    assert dict.items(matplotlib.rcParams) == dict.items(settings)
    xr.testing.assert_identical(every[plot], before)


@pytest.mark.parametrize("plot", OF_A_SPLIT)
def test_selecting_first_draws_the_same(every, plot):
    chosen, selected = draw(plot, every[plot], split="fog"), draw(plot, every[plot].sel(split="fog"))
    assert selected.get_title() == chosen.get_title()
    np.testing.assert_array_equal(marks(selected), marks(chosen))
    with pytest.raises(ValueError, match="no split in this result named 'test'"):
        draw(plot, every[plot].sel(split="fog"), split="test")


@pytest.mark.parametrize("plot", OF_ENSEMBLES)
def test_one_selected_ensemble_is_a_list_of_one(every, plot):
    options = {"by": "loss"} if plot in BY_GROUP else {}
    squeezed, listed = (draw(plot, every[plot].isel(ensemble=which), **options) for which in (1, [1]))
    assert len(marks(listed))
    np.testing.assert_array_equal(marks(squeezed), marks(listed))


@pytest.mark.parametrize("plot", ed.plot.__all__)
def test_nothing_but_nan_says_so(every, plot):
    numbers = {name: values * np.nan for name, values in every[plot].items() if values.dtype.kind == "f"}
    ax = draw(plot, every[plot].assign(numbers))
    assert re.match("Every value is NaN|There is no line", ax.texts[0].get_text())


@pytest.mark.parametrize("plot", ed.plot.__all__)
def test_the_wrong_result_names_the_right_call(every, plot):
    wrong = every["intervals" if plot == "heat_map" else "heat_map"]
    for given in (wrong, ed.summary(every["size_curve"])):
        with pytest.raises(ValueError, match=rf"{plot} draws the result of ed\.\w+\(store"):
            draw(plot, given)


@pytest.mark.parametrize(
    ("plot", "result", "options", "message"),
    [
        ("class_diversity", "tradeoff", {}, "per='class'.*has no class"),
        ("tradeoff", "class_diversity", {}, r"also varies by 'class'. Choose one with \.sel"),
        ("gap_scatter", "tradeoff", {}, r"assign\(ed.diversity.*lacks 'disagreement'"),
        ("size_curve", "size_curve", {"metric": "nl"}, "Did you mean 'nll'"),
        ("size_curve", "size_curve", {"by": "los"}, "Did you mean 'loss'"),
        ("tradeoff", "tradeoff", {"pooling": "vote"}, "no pooling in this result named 'vote'"),
    ],
)
def test_refusals(results, plot, result, options, message):
    with pytest.raises(ValueError, match=message):
        draw(plot, results[result], **options)


def test_an_array_of_axes_is_refused(results):
    with pytest.raises(ValueError, match="one matplotlib Axes"):
        ed.plot.tradeoff(results["tradeoff"], ax=Figure().subplots(1, 2))


def test_one_variable_or_a_merge_draws_the_same(results):
    scores, terms = results["size_curve"], results["tradeoff"]
    merged = xr.merge([scores, terms], join="outer", compat="no_conflicts")
    for plot, given, plain, options in (
        ("size_curve", scores["nll"], scores, {"metric": "nll"}),
        ("size_curve", merged, scores, {}),
        ("tradeoff", merged, terms, {}),
        ("tradeoff", terms.sel(pooling="logit"), terms, {"pooling": "logit"}),
    ):
        np.testing.assert_array_equal(marks(draw(plot, given)), marks(draw(plot, plain, **options)))


def test_ensembles_that_lack_the_split_are_counted():
    store = zoo(4, splits=["test"])
    test = store.to_xarray("test")
    for name in store.models.index[:3]:
        store.add(name, test["logits"].sel(model=name).values, labels=test["labels"].values, split="fog")
    with pytest.warns(UserWarning, match="lacks"):
        result = ed.evaluate(store, ed.ensembles.subsets(store, 2), metrics="nll")
    ax = draw("size_curve", result, split="fog")
    assert "3 of 6 ensembles left out as NaN" in ax.get_title()
    np.testing.assert_allclose(marks(ax)[:, 1], result["nll"].sel(split="fog").mean("ensemble"))


@pytest.mark.parametrize("plot", [*BY_GROUP, "decomposition", "intervals", "heat_map", "leaderboard"])
def test_names_appear_as_typed(awkward, plot):
    by = {"by": "loss"} if plot in BY_GROUP and plot != "class_diversity" else {}
    figure = draw(plot, awkward[plot], split="$y$", **by).figure
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert {*AWKWARD, "$y$"} <= {word for text in svg_texts(figure) for word in re.split("[ ;:]", text)}


def test_names_appear_as_typed_in_titles_and_axis_labels(awkward):
    ax = draw("risk_coverage", awkward["risk_coverage"], ensemble="$x$")
    assert "split: test; ensemble: $x$" in svg_texts(ax.figure)
    with matplotlib.rc_context({"text.parse_math": False}):
        assert "accuracy on $y$" in svg_texts(draw("accuracy_line", awkward["accuracy_line"]).figure)


@pytest.mark.parametrize("form", ["{}" + "x" * 60, "x" * 60 + "{}", "x" * 30 + "{}" + "y" * 30])
def test_long_names_stay_distinct(form):
    for names in ([form.format(number) for number in range(12)], [form.format(1), form.format(2), "z" * 40]):
        short = shortened(names, 20)
        assert len(set(short)) == len(names)
        assert max(map(len, short)) <= 25


@pytest.mark.parametrize("plot", ["pooling_scatter", "tradeoff", "decomposition", "intervals"])
def test_thousands_of_ensembles_are_all_drawn_in_a_small_file(results, plot):
    dim = "group" if plot == "intervals" else "ensemble"
    names = [f"a_long_name_that_they_all_share_{number}" for number in range(2500)]
    result = results[plot].isel({dim: np.arange(2500) % 20}).assign_coords({dim: names})
    ax = draw(plot, result, SMALL, **({"by": "ensemble"} if plot == "tradeoff" else {}))
    assert sum(map(len, points(ax))) == 2500
    assert plot != "tradeoff" or "2,488 more" in legend(ax)
    assert_tidy(ax)
    ax.figure.savefig(file := io.BytesIO(), format="svg")
    assert file.tell() < 200_000
    assert plot == "tradeoff" or b"<image" in file.getvalue()


def test_shared_axes_keep_the_data_of_both_panels_in_view(results):
    axes = Figure((8, 3), layout="constrained").subplots(1, 2, sharex=True, sharey=True)
    for ax, split in zip(axes, ["fog", "test"], strict=True):
        ed.plot.tradeoff(results["tradeoff"], split=split, by="loss", ax=ax)
    for ax in axes:
        assert_tidy(ax)
        assert ax.viewLim.count_contains(marks(ax)) == 20


@pytest.mark.slow
def test_pyplot_is_imported_only_for_a_new_figure(results, tmp_path):
    results["tradeoff"].to_netcdf(tmp_path / "result.nc")
    code = """
import sys, xarray, ensemble_diag as ed
from matplotlib.figure import Figure
result = xarray.load_dataset("result.nc")
ed.plot.tradeoff(result, ax=Figure().subplots()).figure.savefig("figure.png")
assert "matplotlib.pyplot" not in sys.modules
assert ed.plot.tradeoff(result).figure is sys.modules["matplotlib.pyplot"].gcf()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
