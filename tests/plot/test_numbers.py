"""What each figure draws is what its result holds."""

import numpy as np
import pytest
from scipy.stats import norm

import ensemble_diag as ed
from ensemble_diag.plot.style import GROUP_COLOURS, INK
from tests.plot.drawn import LOGIT, PROB, SINGLE, assert_xy, draw, legend, lines, points, ticks, zoo


def test_size_curve_has_the_mean_and_spread_of_each_pooling_and_group(results):
    ax = draw("size_curve", results["size_curve"], metric="nll", split="fog", by="loss")
    nll = results["size_curve"]["nll"].sel(split="fog")
    for pooling, colour in (("single", SINGLE), ("logit", LOGIT), ("prob", PROB)):
        for loss, line in zip(["erm", "weighted"], lines(ax, colour), strict=True):
            by_size = nll.sel(pooling=pooling, ensemble=nll["loss"] == loss).groupby("size")
            assert_xy(line, [2, 3], by_size.mean())
    band = ax.collections[-1].get_paths()[0].vertices
    mean, sd = by_size.mean()[0], by_size.std(ddof=1)[0]
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 2, 1]), [mean - sd, mean + sd])
    assert legend(ax) == ["single", "logit", "prob", "erm", "weighted"]
    assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()
    assert (ax.get_ylabel(), ax.get_title()) == ("NLL (nats)", "split: fog; mean ± SD of ensembles")


def test_classes_run_from_the_most_frequent(results):
    order = {"split": "test", "class": ["a", "b", "c", "d"]}
    ax = draw("class_disagreement", results["class_disagreement"], by="loss")
    rates = results["class_disagreement"]["disagreement"].sel(order).groupby("loss").mean()
    assert_xy(*lines(ax, GROUP_COLOURS[1]), range(4), rates.sel(loss="weighted"))
    assert (ticks(ax.xaxis), ax.get_xlabel()) == (order["class"], "class (2,000 to 10 training examples)")

    ax = draw("class_diversity", results["class_diversity"], by=[])
    means = results["class_diversity"].sel(order).mean("ensemble")
    assert_xy(*lines(ax, LOGIT), range(4), means["diversity"])
    assert_xy(*lines(ax, PROB), range(4), means["dependency"])


def test_classes_keep_their_order_without_counts(results):
    ax = draw("class_disagreement", results["class_disagreement"].drop_vars("class_train_count"))
    assert (ticks(ax.xaxis), ax.get_xlabel()) == (["b", "d", "a", "c"], "class")


def test_many_classes_are_dots_with_a_line_of_binned_means():
    result = ed.diversity(zoo(3, 100, ["test"], 1500, train_counts=np.arange(1, 101)), per="class")
    ax, rates = draw("class_disagreement", result), result["disagreement"].values.ravel()[::-1]
    assert_xy(*points(ax), range(100), rates)
    assert_xy(ax.lines[0].get_xydata(), np.arange(2, 100, 5), rates.reshape(20, 5).mean(1))


def test_pooling_scatter_has_prob_across_and_logit_up(results):
    ax = draw("pooling_scatter", results["pooling_scatter"], metric="error")
    error = 1 - results["pooling_scatter"]["accuracy"].sel(split="test")
    x, y = error.sel(pooling="prob").values, error.sel(pooling="logit").values
    assert_xy(*points(ax), x, y)
    identity, fitted = ax.lines
    assert (identity.get_slope(), np.ptp(identity.get_xy1())) == (1, 0)
    line, ends = np.polyfit(x, y, 1), [x.min(), x.max()]
    assert_xy(fitted.get_xydata(), ends, np.polyval(line, ends))
    assert legend(ax) == [
        f"identity, MSE {np.mean((x - y) ** 2):.2g}",
        f"slope {line[0]:.2f}, R² {np.corrcoef(x, y)[0, 1] ** 2:.2f}",
    ]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("error rate, prob pooling", "error rate, logit pooling")


def test_tradeoff_colours_by_any_coordinate_and_labels_its_diagonals(results):
    result = results["tradeoff"].assign_coords(kind=("ensemble", ["alike"] * 5 + ["unlike"] * 15))
    ax, terms = draw("tradeoff", result, by="kind"), result.sel(split="test", pooling="prob")
    assert_xy(*points(ax, GROUP_COLOURS[1]), terms["gap"][5:], terms["member_loss"][5:])
    assert legend(ax) == ["alike", "unlike", "equal ensemble loss"]
    assert len(ax.texts) >= 3
    for line, text in zip(ax.lines, ax.texts, strict=True):
        assert line.get_slope() == 1
        for gap, member_loss in (line.get_xy1(), text.get_position()):
            assert member_loss - gap == pytest.approx(float(text.get_text()))


def test_gap_scatter_knows_its_loss_though_the_merge_dropped_it(results):
    ax = draw("gap_scatter", results["gap_scatter"], pooling="logit")
    both = results["gap_scatter"].sel(split="test")
    x, y = both["disagreement"].values, both["diversity"].values
    assert_xy(*points(ax, LOGIT), x, y)
    assert_xy(*lines(ax, INK), [x.min(), x.max()], np.polyval(np.polyfit(x, y, 1), [x.min(), x.max()]))
    assert (ax.get_ylabel(), ax.get_title()) == ("gap in NLL (nats)", "split: test; pooling: logit")


def steps(ax):
    """By name, where each row's bar starts and stops."""
    bars = [one for one in ax.collections if not one.get_label().startswith("_")]
    return {one.get_label(): np.array([path.vertices[:2, 0] for path in one.get_paths()]) for one in bars}


def test_decomposition_steps_to_the_ensembles_loss(store):
    result = ed.decompose(store, {"first": [0, 1], "second": [4, 5, 6]}, loss="brier")
    ax, terms = draw("decomposition", result), result.sel(split="test", pooling="prob")
    drawn = steps(ax)
    for name, sign in {"bias": 1, "variance": 1, "residual": 1, "gap": -1}.items():
        np.testing.assert_allclose(np.diff(drawn[name])[:, 0], sign * terms[name], atol=1e-7)
    np.testing.assert_allclose(drawn["gap"][:, 1], terms["ensemble_loss"])
    assert dict(zip(ticks(ax.yaxis), ax.get_yticks(), strict=True)) == {"first": 1, "second": 0}
    assert_xy(*points(ax), terms["ensemble_loss"], [0.8, -0.2])
    assert ax.get_xlabel() == "Brier score"


def test_decomposition_without_families_shows_the_members_loss(store):
    with pytest.warns(UserWarning, match="alone in its family"):
        result = ed.decompose(store, [[0, 1]], family=["loss", "seed"], splits="test")
    drawn = steps(draw("decomposition", result))
    assert list(drawn) == ["members' loss", "gap"]
    assert_xy(drawn["members' loss"], [0], result["member_loss"][0, :, 0])


def test_the_curves_are_of_the_chosen_ensemble(results):
    name = "weighted/size3/1"
    chosen = results["reliability"].sel(split="test", ensemble=name, pooling="logit")
    ax = draw("reliability", results["reliability"], ensemble=name)
    for least, (drawn,) in ((1, points(ax, LOGIT)), (10, lines(ax, LOGIT))):
        bins = chosen.sel(bin=chosen["bin_count"] >= least)
        assert_xy(drawn, bins["bin_confidence"], bins["bin_accuracy"])
    ax = draw("risk_coverage", results["risk_coverage"], ensemble=name)
    assert_xy(*lines(ax, LOGIT), chosen["fraction"], chosen["risk"])
    assert ax.get_title() == f"split: test; ensemble: {name}"


def test_intervals_take_the_colour_of_their_verdict(results):
    result = results["intervals"].isel(group=[0, 1, 2]).sel(split="test", metric="nll").copy(deep=True)
    result["verdict"][:] = ["prob", "inconclusive", "logit"]
    result["seed_noise"][:] = [True, False, False]
    ax = draw("intervals", result)
    for row, colour in enumerate([PROB, INK, LOGIT]):
        assert_xy(*points(ax, colour), [result["difference"][row]], [2 - row])
    assert_xy(ax.collections[0].get_segments()[0], [result["ci_low"][2], result["ci_high"][2]], [0, 0])
    assert ticks(ax.yaxis) == list(result["group"].values)
    assert legend(ax) == ["logit is better", "prob is better", "inconclusive", "also over retraining"]
    assert ax.get_xlabel() == "NLL (nats), logit minus prob"


def test_heat_map_leaves_the_diagonal_blank(store):
    result = ed.pairwise(store, measure="kappa")
    ax = draw("heat_map", result, split="fog")
    expected = np.where(np.eye(8), np.nan, result["kappa"].sel(split="fog"))
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), expected)
    assert ticks(ax.yaxis) == [f"{name} ({number})" for number, name in enumerate(store.models.index, 1)]
    assert ax.images[0].colorbar.ax.get_ylabel() == "kappa"


def test_accuracy_line_needs_only_the_shifted_split(store):
    whole = ed.shift(store)
    ax = draw("accuracy_line", ed.shift(store, splits="fog"))
    assert_xy(*points(ax, SINGLE), *whole["model_accuracy"])
    assert_xy(*points(ax, LOGIT), *whole["accuracy"].sel(pooling="logit"))
    fog = whole.sel(split="fog")
    for name, (x, y) in zip(["accuracy", "agreement"], (line.T for line in lines(ax, INK)), strict=True):
        slope, intercept = fog[f"{name}_slope"].item(), fog[f"{name}_intercept"].item()
        np.testing.assert_allclose(norm.ppf(y), slope * norm.ppf(x) + intercept)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("accuracy on test", "accuracy on fog")
    np.testing.assert_allclose(ax.xaxis.get_transform().transform([0.3, 0.9]), norm.ppf([0.3, 0.9]), 1e-3)


def test_accuracy_line_gives_estimates_without_labels():
    store = zoo(4, splits=["test"])
    for number, (name, logits) in enumerate(
        zip(store.models.index, store.to_xarray("test")["logits"].values, strict=True)
    ):
        store.add(name, logits + np.random.default_rng(number).normal(size=logits.shape), split="wild")
    result = ed.shift(store)
    ax, prob = draw("accuracy_line", result), result.sel(pooling="prob")
    assert_xy(*points(ax, PROB), prob["accuracy"][0], prob["estimated_accuracy"][1])
    assert ax.get_ylabel() == "estimated accuracy on wild"
