"""Figures and tables of users' metrics and poolings, and the curve over power means."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_hex

import ensemble_diag as ed
from tests.plot.drawn import LOGIT, PROB, assert_xy, draw, legend, lines, points, svg_texts
from tests.plot.test_every_plot import SMALL, assert_tidy, marks

COST = ed.Metric(
    lambda labels, probs: np.mean(abs(probs.argmax(1) - labels)), higher_is_better=False, name="$cost$"
)
TRUST = ed.Metric(
    lambda labels, probs: probs[np.arange(len(labels)), labels].mean(), higher_is_better=True, name="trust"
)
BOLD = ed.Pooling(lambda log_probs, weights: log_probs.max(0), name="_$max$")
HALF = ed.Pooling.power(0.5)
ALPHAS = [-1, 0, 0.25, 0.5, 1, 2]


def saved(result, folder):
    result.to_netcdf(folder / "result.nc", engine="h5netcdf")
    return xr.load_dataset(folder / "result.nc")


@pytest.fixture(scope="module")
def some(store):
    return ed.ensembles.subsets(store, [2, 3], by="loss")


@pytest.fixture(scope="module")
def own(store, some, tmp_path_factory):
    result = ed.evaluate(store, some, metrics=[COST, TRUST], poolings=["prob", "median", BOLD, HALF])
    return saved(result, tmp_path_factory.mktemp("own"))


@pytest.fixture(scope="module")
def powers(store, some):
    poolings = ["single", *map(ed.Pooling.power, ALPHAS[::-1]), "logit", "median"]
    return ed.evaluate(store, some, metrics=["nll", TRUST], poolings=poolings)


def by_alpha(values):
    return values.sel(split="test", pooling=[ed.Pooling.power(alpha).name for alpha in ALPHAS])


def test_each_pooling_has_its_own_line_and_names_stay_text(own):
    ax = draw("size_curve", own, by=[])
    assert {"$cost$", "_$max$", "power(0.5)", "median"} <= set(svg_texts(ax.figure))
    assert "lower is better" in ax.get_title()
    assert len({to_hex(line.get_color()) for line in ax.lines}) == 4
    means = own["$cost$"].sel(split="test").groupby("size").mean()
    for line, pooling in zip(ax.lines, own["pooling"].values, strict=True):
        assert_xy(line.get_xydata(), [2, 3], means.sel(pooling=pooling))


def test_many_poolings_differ_in_colour(powers):
    ax = draw("size_curve", powers, SMALL)
    assert len({to_hex(line.get_color()) for line in ax.lines}) == powers.sizes["pooling"]
    assert_tidy(ax)


def test_a_scatter_of_any_two_poolings(own):
    values = own["trust"].sel(split="test")
    for result, options in (
        (own, {"metric": TRUST, "y": BOLD}),
        (own, {"metric": "trust", "x": "prob", "y": "_$max$"}),
        (own[["trust"]].sel(pooling=["prob", "_$max$"]), {}),
    ):
        ax = draw("pooling_scatter", result, **options)
        assert_xy(points(ax)[0], values.sel(pooling="prob"), values.sel(pooling="_$max$"))
        assert "trust, _$max$ pooling" in svg_texts(ax.figure)
    assert "power(0.5)" in draw("pooling_scatter", own, x="power(.50)", y="median").get_xlabel()
    with pytest.raises(ValueError, match=r"Choose two of 'prob', 'median', .* with x= and y="):
        draw("pooling_scatter", own)


def test_intervals_name_the_better_pooling(store, tmp_path):
    verdicts = saved(ed.compare(store, metrics=[TRUST], poolings=(HALF, BOLD), n_boot=50), tmp_path)
    ax = draw("intervals", verdicts, metric=TRUST)
    assert (verdicts["verdict"].sel(split="test") == "power(0.5)").all()
    assert legend(ax) == ["power(0.5) is better"]
    assert "trust, power(0.5) minus _$max$" in svg_texts(ax.figure)
    assert "higher is better" in ax.get_title()
    np.testing.assert_allclose(points(ax)[0][:, 0], verdicts["difference"].sel(split="test", metric="trust"))
    assert ed.summary(verdicts).note.endswith("For trust, higher is better.")


@pytest.mark.parametrize(
    ("plot", "analysis"),
    [("reliability", ed.curves), ("risk_coverage", ed.curves), ("accuracy_line", ed.shift)],
)
def test_other_plots_take_any_pooling(store, plot, analysis):
    ax = draw(plot, analysis(store, poolings=[BOLD, "median", "prob"]))
    assert {"prob", "median", "_$max$"} <= set(svg_texts(ax.figure))


def test_gamma_takes_them_too(joint):
    result = ed.evaluate(joint, metrics=[COST], poolings=["prob", BOLD])
    ax = draw("gamma_curve", result, metric=COST, pooling=BOLD)
    runs = result["$cost$"].sel(split="test", pooling="_$max$")
    assert ax.lines[0].get_ydata()[0] == pytest.approx(runs[runs["gamma"] == "0.5"].mean())


def test_a_result_without_attributes_is_read_by_name(results):
    bare = results["size_curve"].copy(deep=True)
    bare["nll"].attrs.clear()
    assert draw("power_curve", bare).get_ylabel() == "NLL (nats)"
    assert legend(draw("power_curve", bare)) == legend(draw("power_curve", results["size_curve"]))


def test_a_users_metric_is_not_taken_for_one_of_ours(own):
    named = own.rename({"$cost$": "error", "trust": "accuracy"})
    np.testing.assert_array_equal(
        marks(draw("size_curve", named, metric="error")), marks(draw("size_curve", own))
    )
    assert "macro" not in ed.summary(own.rename(trust="f1")).note
    assert "p_value" in ed.summary(own.rename(trust="p_value"))
    for taken in ("ensembles", "$cost$_std"):
        with pytest.raises(ValueError, match="for a column of its own"):
            ed.summary(own.rename(trust=taken))


def test_a_summary_says_which_way_is_better(own):
    table = ed.summary(own, by=[])
    assert table.note == "For $cost$, lower is better. For trust, higher is better."
    assert table.to_markdown().endswith(r"For \$cost\$, lower is better. For trust, higher is better.")
    assert table.loc[("fog", "_$max$"), "trust"] == pytest.approx(
        own["trust"].sel(split="fog", pooling="_$max$").mean()
    )


def test_a_line_between_objects_or_names(own):
    values = own["trust"].sel(split="test")
    slope, _ = np.polyfit(values.sel(pooling="power(0.5)"), values.sel(pooling="median"), 1)
    assert ed.scatter_fit(own, x=HALF, y="median")["slope"].sel(
        split="test", metric="trust"
    ) == pytest.approx(slope)
    alike = ed.scatter_fit(own.rename(trust="median"), x="power(.5)", y="median")
    assert alike["slope"].sel(split="test", metric="median") == pytest.approx(slope)
    xr.testing.assert_identical(
        ed.scatter_fit(own, x=COST, y=TRUST), ed.scatter_fit(own, x="$cost$", y="trust")
    )


@pytest.mark.parametrize(
    ("metric", "name", "choose"), [("nll", "nll", np.argmin), (TRUST, "trust", np.argmax)]
)
def test_the_power_curve_is_the_mean_with_its_best_alpha(powers, metric, name, choose):
    ax = draw("power_curve", powers, metric=metric, by="loss")
    for number, loss in enumerate(["erm", "weighted"]):
        mean = by_alpha(powers[name]).sel(ensemble=powers["loss"] == loss).mean("ensemble").values
        assert_xy(ax.lines[number].get_xydata(), ALPHAS, mean)
        assert_xy(points(ax)[number], [ALPHAS[choose(mean)]], [mean[choose(mean)]])
        edge = " (edge)" * (ALPHAS[choose(mean)] in (-1, 2))
        assert legend(ax)[number] == f"{loss}: best at {ALPHAS[choose(mean)]:g}{edge}"
    assert [lines(ax, colour)[0][0, 0] for colour in (LOGIT, PROB)] == [0, 1]


def test_the_band_leaves_out_the_ensembles_levels(powers):
    def width(result):
        edge = draw("power_curve", result, by=[]).collections[0].get_paths()[0].vertices
        return np.ptp(edge[edge[:, 0] == 2, 1])

    values = by_alpha(powers["nll"])
    spread = (values - values.mean("pooling")).std("ensemble", ddof=1)[-1].item()
    assert width(powers) == pytest.approx(2 * spread)
    assert width(powers["nll"] + powers["size"].values[:, None]) == pytest.approx(2 * spread)


def test_ties_are_not_passed_off_as_one_best_alpha(powers):
    flat = powers["nll"].copy(data=np.ones(powers["nll"].shape))
    assert legend(draw("power_curve", flat, by=[]))[0] == "equal at every alpha"
    flat.loc[{"pooling": ["power(0.25)", "power(2)"]}] = 0.5
    assert legend(draw("power_curve", flat, by=[]))[0] == "best at 0.25 and 2"


def test_many_curves_stay_legible(powers):
    many = powers.isel(ensemble=np.arange(200) % 20).assign_coords(ensemble=[f"e{i}" for i in range(200)])
    ax = draw("power_curve", many, by="ensemble")
    assert "188 more" in legend(ax)
    assert_tidy(ax)


def test_a_calibrated_curve(store):
    result = ed.calibrate(
        store, [[0, 1, 2]], metrics="nll", poolings=["logit", HALF, "prob"], cross_fit=False
    )
    ax = draw("power_curve", result)
    assert_xy(ax.lines[0].get_xydata(), [0, 0.5, 1], result["nll"].sel(split="test")[0])
    assert "calibrated" in ax.get_title()


def test_what_the_power_curve_refuses(powers):
    for result in (powers.sel(pooling=["logit", "power(0)", "median"]), powers.sel(pooling="logit")):
        with pytest.raises(ValueError, match=r"poolings=\[ed.Pooling.power\(alpha\) for.*two powers or more"):
            draw("power_curve", result)
    bare = powers["trust"].copy()
    bare.attrs.clear()
    with pytest.raises(ValueError, match=r"whether a higher 'trust' is better. Pass its ed.Metric"):
        draw("power_curve", bare, metric="trust")
    assert legend(draw("power_curve", bare, metric=TRUST)) == legend(
        draw("power_curve", powers, metric="trust")
    )
