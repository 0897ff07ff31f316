"""Plots of a score against one setting: ensemble size, the power of the mean, gamma or cost."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from ensemble_diag._messages import counted, listing
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.metric_names import described
from ensemble_diag.analysis.summaries import cascades_of
from ensemble_diag.plot.panel import POSITIVE, Panel
from ensemble_diag.plot.results import (
    By,
    MetricLike,
    Result,
    ResultView,
    label_with_direction,
    mean_and_sd,
    numbers_in,
)
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MAX_GROUPS,
    POOLING_COLOURS,
    crossed_line,
    group_line,
    shortened,
)
from ensemble_diag.poolings import PoolingLike, alpha_of


def size_curve(
    result: Result,
    *,
    metric: MetricLike | None = None,
    split: str | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a metric against the number of members.

    A line is the mean over the ensembles of each size, and its band is their standard deviation. Each pooling
    has a colour and each group a line style; with more than four groups, they swap. By default only repeats
    are averaged, so each set of models that ensembles were drawn from has its own line. This follows Fig. 1
    of Buchanan et al. (2023).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `evaluate` on ensembles of several sizes.
    metric : str or Metric, optional
        The metric to draw.
    split : str, optional
        The split to draw.
    by : str or list of str, optional
        Coordinates of the ensembles that divide them into groups.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> store = ed.demo_store()
    >>> sizes = ed.ensembles.sample(store, [1, 2, 4], 3)
    >>> ax = ed.plot.size_curve(ed.evaluate(store, sizes, splits="test"), metric="nll")
    """
    view = ResultView(result, "size_curve", "ed.evaluate(store, ed.ensembles.sample(store, sizes, n))")
    described = view.keep_metric(metric)
    view.pick_split(split)
    view.span("ensemble", "pooling")
    view.drop_undefined("ensemble", "value")
    groups = view.group_for_means(by, along_size=True)

    panel = Panel(view, ax)
    panel.x("ensemble size (members)")
    panel.y(described.label, described.range)
    if not groups:
        return panel.empty()
    poolings = view.poolings("value")
    kinds = sorted(poolings, key=lambda pooling: pooling == "single")  # An ensemble gets the solid line.
    for pooling, name in poolings.items():
        kind = kinds.index(pooling)
        table = mean_and_sd(view.data["value"].sel(pooling=pooling), ["group", "size"]).reset_index()
        for number, rows in table.sort_values("size").groupby("group"):
            size, mean, sd = (rows[column].to_numpy() for column in ("size", "value", "value_std"))
            style = crossed_line(view.styles.line(pooling), kind, number, len(groups))
            panel.ax.plot(size, mean, **style, markevery=max(len(size) // 15, 1))
            panel.spread(size, mean, sd, style["color"], len(groups))
        panel.line_key(name, **crossed_line(view.styles.line(pooling), kind, None, len(groups)))
    panel.crossed_keys(groups)
    panel.ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return panel.finish()


# Power means, which run from logit pooling to prob pooling and beyond.

_POWER_CALL = "ed.evaluate(store, poolings=[ed.Pooling.power(alpha) for alpha in (0, 0.25, 0.5, 0.75, 1)])"
_BEST_MARK: dict[str, Any] = {"marker": "*", "edgecolors": INK, "linewidths": 0.6, "s": 130, "zorder": 3}
_TIE_TOLERANCE = 1e-9  # This is relative. The rounding error of a mean over ensembles is far smaller.


def power_curve(
    result: Result,
    *,
    metric: MetricLike = "nll",
    split: str | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a metric against the alpha of `Pooling.power`, where 0 is logit pooling and 1 is prob pooling.

    A line is the mean over a group's ensembles, which by default are repeats of one another. A star marks the
    best alpha, or each of those that tie, and "edge" in the legend means that a better one may lie outside
    the range. The band is the standard deviation of the curves after each is centred on its own mean, so it
    shows whether they agree in shape. Choose alpha on one split, and report the score on another.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `evaluate` or `calibrate` with at least two powers.
    metric : str or Metric
        The metric to draw.
    split : str, optional
        The split to draw.
    by : str or list of str, optional
        Coordinates of the ensembles that divide them into groups.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> powers = [ed.Pooling.power(alpha) for alpha in (0, 0.5, 1)]
    >>> ax = ed.plot.power_curve(ed.evaluate(ed.demo_store(), poolings=powers, splits="val"))
    """
    view = ResultView(result, "power_curve", _POWER_CALL)
    described = view.keep_metric(metric)
    if described.higher_is_better is None:
        raise view.error(
            f"This result does not say whether a higher {described.label!r} is better. Pass its ed.Metric."
        )
    view.pick_split(split)
    view.span("ensemble", "pooling")
    alphas = _keep_powers(view)
    # An ensemble that has values at only some alphas would distort the mean curve.
    view.data = view.data.where((abs(view.data["value"]) < np.inf).all("pooling"))
    view.drop_undefined("ensemble", "value")
    groups = view.group_for_means(by)

    panel = Panel(view, ax)
    panel.x("alpha (power of the mean)")
    panel.y(described.label, described.range)
    if not groups:
        return panel.empty()
    values = view.data["value"]
    means, sds = (
        mean_and_sd(part, "group")[column].to_numpy().reshape(len(groups), -1)
        for part, column in ((values, "value"), (values - values.mean("pooling"), "value_std"))
    )
    colours = [INK] if groups == [""] else GROUP_COLOURS
    for number, name in enumerate(panel.group_names(groups, beside=16)[:MAX_GROUPS]):
        mean, style = means[number], {"color": colours[number], **group_line(number)}
        panel.ax.plot(alphas, mean, **style, markevery=max(len(alphas) // 15, 1))
        shown = min(len(groups), MAX_GROUPS)
        panel.spread(alphas, mean, sds[number], colours[number], shown, "mean ± SD of centred curves")
        best = _best(mean, described.higher_is_better)
        if not best.all():
            panel.ax.scatter(alphas[best], mean[best], color=colours[number], **_BEST_MARK)
        panel.line_key(f"{name}: {_verdict(alphas, best)}" if name else _verdict(alphas, best), **style)
    if len(rest := means[MAX_GROUPS:]):
        curves = [np.column_stack([alphas, mean]) for mean in rest]
        panel.ax.add_collection(LineCollection(curves, colors=FAINT, linewidths=0.5, zorder=0.8))
        panel.line_key(panel.group_names(groups)[-1], color=FAINT, linewidth=0.5)
    for pooling, alpha in (("logit", 0), ("prob", 1)):
        guide = panel.ax.axvline(alpha, color=POOLING_COLOURS[pooling], linewidth=1, zorder=0.9)
        panel.ax.update_datalim([(alpha, 0)], updatey=False)
        panel.key(guide, f"{pooling} ({alpha})")
    return panel.finish()


def _keep_powers(view: ResultView) -> np.ndarray:
    """Keep one pooling for each alpha, in increasing order, and return the alphas."""
    held = view.labels("pooling")
    places = {alpha: place for place, name in enumerate(held) if (alpha := alpha_of(name)) is not None}
    if len(places) < 2:
        raise view.error(f"A curve needs two powers or more, and this result has {listing(held)}.")
    view.data = view.data.isel(pooling=[places[alpha] for alpha in sorted(places)])
    return np.array(sorted(places))


def _best(mean: np.ndarray, higher_is_better: bool) -> np.ndarray:
    return np.isclose(mean, mean.max() if higher_is_better else mean.min(), rtol=_TIE_TOLERANCE, atol=0)


def _verdict(alphas: np.ndarray, best: np.ndarray) -> str:
    if best.all():
        return "equal at every alpha"
    if best.sum() > 2:
        return f"best at {best.sum()} alphas"
    edge = "" if best[1:-1].any() else " (edge)"  # A better alpha may lie outside the range.
    return "best at " + " and ".join(f"{alpha:.3g}" for alpha in alphas[best]) + edge


# Jointly trained ensembles, beside those trained in the usual way.

_EXPERIMENT_COLUMNS = ("architecture", "loss")  # Runs must agree on these to be averaged.


class _CurvePoint(NamedTuple):
    mean: float
    low: float
    high: float


def gamma_curve(
    result: Result,
    *,
    metric: MetricLike | None = None,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a metric of jointly trained ensembles against the meta column ``gamma``.

    Each point is the mean over runs, with two standard errors on each side. Bands show gamma = 1, its members
    as single models, and separately trained ensembles (those without a gamma) of the same architecture and
    loss. Ensembles that share members are not independent, so their range replaces the standard error.
    Ensembles that mix gammas are left out. This follows Figs. 2 and 5 of Abe et al. (2022).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `evaluate`. Its runs must have the same architecture, loss and size.
    metric : str or Metric, optional
        The metric to draw.
    split : str, optional
        The split to draw.
    pooling : str or Pooling, optional
        The pooling to draw. The default is ``prob``.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(3, size=200)
    >>> logits = rng.normal(size=(4, 200, 3)) + 2 * np.eye(3)[labels]
    >>> meta = {"gamma": [0.5, 0.5, 1, 1], "seed": [0, 1, 0, 1]}
    >>> store = ed.LogitStore.from_arrays(logits, labels, meta=meta)
    >>> ax = ed.plot.gamma_curve(ed.evaluate(store))
    """
    view = ResultView(result, "gamma_curve", "ed.evaluate(store) on models with the meta column gamma")
    described = view.keep_metric(metric)
    view.pick_split(split)
    view.span("ensemble", "pooling")
    if "gamma" not in view.data.coords or np.isnan(numbers_in(view["gamma"])).all():
        raise view.error("In this result, no ensemble's members share a gamma.")
    view.drop_undefined("ensemble", "value")
    joint, separate = _joint_and_separate(view)
    pooling = view.pick("pooling", pooling, "prob")

    panel = Panel(view, ax)
    panel.x("gamma (weight of member loss)")
    panel.y(described.label, described.range)
    if joint.sel(pooling=pooling).isnull().all():
        return panel.empty()
    colour = view.styles.colour(pooling)
    _curve(panel, joint.sel(pooling=pooling), colour)
    usual = joint[joint["gamma"].values == 1]
    _band(panel, usual.sel(pooling=pooling), "gamma = 1", color=colour, linestyle="--")
    sizes = np.unique(separate["size"])
    other_size = f", {sizes[0]} members" if len(sizes) and sizes[0] not in joint["size"] else ""
    name = f"trained separately{other_size}"
    _band(panel, separate.sel(pooling=pooling), name, color=GROUP_COLOURS[0], linestyle="-.")
    if "single" in joint["pooling"]:
        members = (usual if len(usual) else separate).sel(pooling="single")
        _band(panel, members, "single models", color=POOLING_COLOURS["single"], linestyle=":")
    return panel.finish()


def _joint_and_separate(view: ResultView) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the ensembles that have a gamma, and the most similar ones that were trained separately."""
    values, gammas = view.data["value"], view.data["gamma"]
    joint = values.assign_coords(gamma=("ensemble", numbers_in(gammas.values)))
    joint, separate = (
        joint[joint["gamma"].notnull().values],
        values[(gammas.isnull() | (gammas == "")).values],
    )
    for column in (name for name in (*_EXPERIMENT_COLUMNS, "size") if name in values.coords and len(joint)):
        kinds = np.unique(joint[column]).tolist()
        if len(kinds) > 1:
            raise view.error(
                f"The runs in this result differ in {column} ({listing(kinds)}), and their mean would "
                f"mislead. Choose with result.sel(ensemble=result[{column!r}] == {kinds[0]!r})."
            )
        if column in _EXPERIMENT_COLUMNS:
            separate = separate[separate[column].values == kinds[0]]
        elif len(separate):
            sizes = separate["size"].values
            separate = separate[sizes == sizes[np.abs(sizes - kinds[0]).argmin()]]
    return joint, separate


def _overlap(values: xr.DataArray) -> bool:
    """Tell whether any model is a member of more than one of the ensembles."""
    members = [model for text in values["members"].values for model in json.loads(text)]
    return len(set(members)) < len(members)


def _estimate(values: xr.DataArray, as_range: bool) -> _CurvePoint:
    """Return the mean over runs, with either their range or two standard errors on each side."""
    mean, sd = mean_and_sd(values, []).iloc[0]
    if as_range:
        return _CurvePoint(mean, values.min().item(), values.max().item())
    reach = 2 * sd / np.sqrt(len(values))
    return _CurvePoint(mean, mean - reach, mean + reach)


def _spread_name(counts: list[int], as_range: bool) -> str:
    count = f"{min(counts):,}" + (f" to {max(counts):,}" if max(counts) > min(counts) else "")
    if as_range:
        return f"range of {count} overlapping"
    return "one run" if max(counts) == 1 else f"± 2 SE of {count} runs"


def _curve(panel: Panel, joint: xr.DataArray, colour: str) -> None:
    gammas = np.unique(joint["gamma"])
    runs = [joint[joint["gamma"].values == gamma] for gamma in gammas]
    as_range = any(map(_overlap, runs))
    mean, low, high = np.array([_estimate(values, as_range) for values in runs]).T
    (line,) = panel.ax.plot(gammas, mean, color=colour, marker="o", markersize=4, zorder=3)
    panel.ax.vlines(gammas, low, high, color=colour, zorder=3)
    panel.key(line, "trained jointly")
    panel.facts.append(_spread_name([len(values) for values in runs], as_range))


def _band(panel: Panel, values: xr.DataArray, name: str, **style: Any) -> None:
    if values.isnull().all():
        return
    as_range = _overlap(values)
    mean, low, high = _estimate(values, as_range)
    line = panel.ax.axhline(mean, linewidth=1, **style)
    if (spread := _spread_name([len(values)], as_range)) not in panel.facts:
        name = f"{name} ({spread})"
    if np.isfinite(low):
        panel.key((panel.ax.axhspan(low, high, color=style["color"], alpha=0.15, linewidth=0), line), name)
    else:
        panel.ax.update_datalim([(0, mean)], updatex=False)
        panel.key(line, name)


# The score of a blend against its cost.

_LOG_SPAN = 100  # The axis is logarithmic if the costs span at least this ratio.
_LOG_SPAN_FOR_CASCADES = 3  # Cascades crowd at the cheap end, so they need such an axis sooner.
_CASCADE_COLOUR = GROUP_COLOURS[7]  # A green that is dark enough for small text.


def frontier(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot the held-out score of the best blend at each cost, and of cascades of the best blend.

    The best blend and the cheapest one that ties with it are marked. Ties come from paired tests, so two
    points may differ although their 95% intervals overlap. A cascade is drawn at its mean cost and labelled
    with its `max_change`. It is hollow if it is significantly worse than the best blend. Cascades of nearly
    the same cost share a label, which gives their range.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `frontier`.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> result = ed.frontier(ed.demo_store(), method="greedy", budgets=[1, 2])
    >>> ax = ed.plot.frontier(result)
    """
    view = ResultView(result, "frontier", "ed.frontier(store)")
    cascades = cascades_of(view.data)
    view.keep("cost", "n_models", "score", "ci_low", "ci_high", "tied")
    attrs = view.data.attrs
    metric = described(attrs.get("metric", "score"), view.data["score"].attrs)
    view.span("budget")
    view.drop_undefined("budget", "score")
    view.data = view.data.isel(budget=np.argsort(view["cost"], kind="stable"))
    if "fit" in attrs:
        view.facts.append(f"cross-fitted on {shortened([attrs['fit']], 32)[0]}")
    if "method" in attrs:
        view.facts.append(f"method: {attrs['method']}")
    if "target_prior" in attrs:
        view.facts.append(f"weighted to the prior: {shortened([attrs['target_prior']], 32)[0]}")

    panel = Panel(view, ax)
    unit = attrs.get("cost", "cost")
    panel.x(unit if unit in ("cost", "models") else f"cost ({unit})", POSITIVE)
    panel.y(label_with_direction(metric), metric.range)
    cost, score, tied = view["cost"], view["score"], view["tied"].astype(bool)
    if not len(cost):
        return panel.empty()
    least = min([cost[0], *cascades.get("cost", [])])
    if least > 0 and cost[-1] >= (_LOG_SPAN_FOR_CASCADES if len(cascades) else _LOG_SPAN) * least:
        panel.ax.set_xscale("log")
        if cost[-1] < _LOG_SPAN * least:
            panel.ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        panel.ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.ax.xaxis.set_minor_formatter(NullFormatter())
    elif np.all(cost % 1 == 0):
        panel.ax.locator_params("x", integer=True)

    best, cheapest = (view["budget"] == attrs.get(name) for name in ("best", "cheapest"))
    named, grey = best | cheapest, POOLING_COLOURS["single"]
    leader = "best, and no cheaper tie" if (best & cheapest).any() else "best"
    panel.ax.plot(cost, score, color=grey, linewidth=0.7, zorder=1)
    for name, own, colour, marker, size in (
        (leader + _size(view, best), best, GROUP_COLOURS[0], "*", 11),
        ("cheapest tie" + _size(view, cheapest), cheapest & ~best, GROUP_COLOURS[1], "D", 6),
        ("tied with the best", tied & ~named, GROUP_COLOURS[0], "o", 4.5),
        ("worse (paired test)", ~tied & ~named, grey, "s", 3.5),
    ):
        if own.any():
            panel.ax.vlines(cost[own], view["ci_low"][own], view["ci_high"][own], color=colour)
            panel.ax.scatter(cost[own], score[own], size**2, color=colour, marker=marker, zorder=4)
            panel.line_key(name, color=colour, marker=marker, markersize=size, linestyle="")
    if len(cascades):
        _draw_cascades(panel, cascades)
    if best.any() and np.isfinite(score[best][0]):
        panel.ax.axhline(score[best][0], **GUIDE)
    panel.facts.append(f"{1 - LEVEL:.0%} intervals over {view.units}")
    return panel.finish()


def _draw_cascades(panel: Panel, cascades: pd.DataFrame) -> None:
    colour, cost, score = _CASCADE_COLOUR, cascades["cost"], cascades["score"]
    panel.ax.plot(cost, score, color=colour, linewidth=0.7, zorder=1)
    panel.ax.vlines(cost, cascades["ci_low"], cascades["ci_high"], color=colour, linewidth=0.7)
    for name, tied, fill in (("cascade, tied", True, colour), ("cascade, worse", False, "white")):
        if (own := cascades["tied"] == tied).any():
            panel.ax.scatter(cost[own], score[own], 90, fill, marker="^", edgecolors=colour, zorder=3)
            panel.line_key(name, color=colour, marker="^", markerfacecolor=fill, linestyle="")
    for near in _neighbours(panel, cascades):
        ends = dict.fromkeys(f"{100 * share:g}" for share in (near.index.min(), near.index.max()))
        panel.ax.annotate(
            "-".join(ends) + "%",
            (near["cost"].mean(), near["ci_low"].min()),
            (0, -2),
            textcoords="offset points",
            color=colour,
            fontsize="small",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            rotation=90,
            ha="center",
            va="top",
        )
    panel.ax.margins(y=0.15 if len(panel.ax.texts) == len(cascades) else 0.45)  # A range is a longer label.
    panel.facts.append("cascades are labelled with max_change")


def _neighbours(panel: Panel, cascades: pd.DataFrame) -> list[pd.DataFrame]:
    """Group the cascades whose costs are so close on the axis that their labels would overlap."""
    panel.ax.autoscale_view()
    pixels = panel.ax.transData.transform(cascades[["cost", "score"]].to_numpy(float))[:, 0]
    order, label_width = np.argsort(pixels), panel.small * panel.ax.figure.dpi / 72
    groups = np.empty(len(order), int)
    groups[order] = np.r_[0, np.diff(pixels[order]) > label_width].cumsum()
    return [near for _, near in cascades.groupby(groups, sort=False)]


def _size(view: ResultView, point: np.ndarray) -> str:
    """Describe the number of models and the cost of a point, unless `.sel` has removed it."""
    if not point.any():
        return ""
    count, cost = int(view["n_models"][point][0]), view["cost"][point][0]
    return f": {counted(count, 'model')}" + ("" if cost == count else f", cost {cost:.4g}")
