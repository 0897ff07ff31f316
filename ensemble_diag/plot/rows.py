"""Plots with a row for each ensemble, group or model."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb

from ensemble_diag._messages import checked_count
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.metric_names import described, metrics_in
from ensemble_diag.analysis.summaries import summary
from ensemble_diag.plot.panel import POSITIVE, Panel
from ensemble_diag.plot.results import By, MetricLike, Result, ResultView, label_with_direction
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MAX_VECTOR_MARKS,
    ORDERED,
    POOLING_COLOURS,
    PoolingStyles,
    dots,
    name_ticks,
    shortened,
)
from ensemble_diag.poolings import PoolingLike

_TERMS = ("bias", "variance", "residual", "gap", "member_loss", "ensemble_loss")
_VERDICTS = {
    "better": ("better", GROUP_COLOURS[0]),
    "worse": ("worse", GROUP_COLOURS[1]),
    "inconclusive": ("inconclusive", INK),
}


def decomposition(
    result: Result,
    *,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    by: By = "ensemble",
    ax: Axes | None = None,
) -> Axes:
    """Plot the terms of a loss as a waterfall chart, with a row for each ensemble.

    Bias, variance and residual add up to the members' mean loss, and the gap leads back from there to the
    ensemble's loss. Where bias and variance are undefined, one bar shows the members' loss.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `decompose`.
    split : str, optional
        The split to draw.
    pooling : str or Pooling, optional
        The pooling to draw. The default is ``prob``.
    by : str or list of str
        Coordinates that group the ensembles. Each row is then the mean of a group.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.decomposition(ed.decompose(ed.demo_store(), splits="test"))
    """
    view = ResultView(result, "decomposition", "ed.decompose(store)")
    view.keep(*_TERMS)
    view.pick_split(split)
    pooling = view.pick("pooling", pooling, "prob")
    view.span("ensemble")
    view.drop_undefined("ensemble", "ensemble_loss")
    groups = view.group(by)
    if by == "ensemble":
        groups = view.labels("ensemble")

    panel = Panel(view, ax)
    panel.x(view.loss_label, POSITIVE)
    if not groups:
        return panel.empty()
    table = summary(view.data, by="group")
    bias, variance, residual, _, members, loss = (table[name].to_numpy() for name in _TERMS)
    noun = "ensembles" if by == "ensemble" else "groups"
    y, named = named_rows(panel, [name or "mean" for name in groups], loss, f"{noun}, by loss")
    # The gap runs backwards over the other bars, so it gets its own lane if the rows are tall enough.
    upper, lower = ((-0.04, 0.36), (-0.36, -0.04)) if named else ((-0.5, 0.5),) * 2
    thin = (0.1, 0.22) if named else upper
    steps = [
        ("members' loss", 0 * members, np.where(np.isnan(bias), members, np.nan), upper, "#E4E4E4"),
        ("bias", 0 * bias, bias, upper, FAINT),
        ("variance", bias, bias + variance, upper, GROUP_COLOURS[1]),
        (
            "residual",
            bias + variance,
            np.where(abs(residual) > 1e-5, members, np.nan),
            thin,
            GROUP_COLOURS[0],
        ),
        ("gap", members, loss, lower, view.styles.colour(pooling)),
    ]
    for name, start, stop, (below, above), colour in steps:
        corners = np.array([(start, y + below), (stop, y + below), (stop, y + above), (start, y + above)])
        if (shown := np.isfinite(stop - start)).any():
            bars = PolyCollection(list(np.moveaxis(corners, -1, 0)[shown]), facecolor=colour, linewidth=0)
            bars.set(label=name, antialiased=named, rasterized=len(y) > MAX_VECTOR_MARKS)
            bars.sticky_edges.x.append(0)
            panel.key(panel.ax.add_collection(bars), name)
    panel.ax.scatter(loss, y + np.mean(lower), color=INK, marker="D", zorder=3, **_marks(len(y)))
    panel.line_key("ensemble", color=INK, marker="D", markersize=4, linestyle="")
    return panel.finish()


def intervals(
    result: Result, *, metric: MetricLike | None = None, split: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each difference with its 95% interval, coloured by its verdict.

    A square marks an interval that also covers retraining the models, and a dot one that does not. A group
    that is compared with several baselines has a row for each.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `compare`.
    metric : str or Metric, optional
        The metric to draw.
    split : str, optional
        The split to draw.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.intervals(ed.compare(ed.demo_store(), splits="test"), metric="nll")
    """
    view = ResultView(result, "intervals", "ed.compare(store)")
    floors = ["floor_decides"] if "floor_decides" in view.data else []
    view.keep("difference", "ci_low", "ci_high", "verdict", "seed_noise", *floors)
    metric = view.pick("metric", metric, "accuracy", stated=False)
    view.pick_split(split)
    comparison = view.data.attrs.get("comparison", "difference")
    if "baseline" in view.data.coords and "rivals" in view.data.attrs:
        view.span("group", "baseline")
        pairs = product(view.labels("group"), view.labels("baseline"))
        rows = view.data.stack(row=["group", "baseline"], create_index=False)
        rows = rows.drop_vars(["group", "baseline"]).rename(row="group")
        view.data = rows.assign_coords(group=[f"{group} minus {baseline}" for group, baseline in pairs])
        comparison = "difference"
    view.span("group")
    view.drop_undefined("group", "difference")

    panel = Panel(view, ax)
    label = "difference"
    if metric:
        described = metrics_in(view.data)[metric]
        label = described.label
        panel.facts += filter(None, [described.direction])
    panel.x(f"{label}, {comparison}")
    difference, retrained = view["difference"], view["seed_noise"].astype(bool)
    if not len(difference):
        return panel.empty()
    y, named = named_rows(panel, view.labels("group"), difference, "groups, by difference")
    for verdict, (name, colour) in _verdicts(view).items():
        if not (own := view["verdict"] == verdict).any():
            continue
        # Crowded intervals merge, so they are drawn pale to keep their centres visible.
        bar = to_rgb(colour) if named else tuple(0.65 + 0.35 * np.array(to_rgb(colour)))
        ends = view["ci_low"][own], view["ci_high"][own]
        panel.ax.hlines(y[own], *ends, color=bar, rasterized=len(y) > MAX_VECTOR_MARKS)
        for marker, some in (("s", own & retrained), ("o", own & ~retrained)):
            marks = _marks(len(y))
            panel.ax.scatter(difference[some], y[some], color=colour, marker=marker, zorder=3, **marks)
        panel.line_key(name, color=colour)
    panel.ax.axvline(0, **GUIDE | {"zorder": 2.5})
    panel.ax.update_datalim([(0, 0)], updatey=False)
    covered = view.units + (" and retraining" if retrained.all() else "")
    panel.facts.append(f"{1 - LEVEL:.0%} intervals over {covered}")
    if floors and view["floor_decides"].any():
        panel.facts.append("some span the floors under exact zeros")
    if retrained.any() and not retrained.all():
        panel.line_key("also over retraining", color=INK, marker="s", markersize=4, linestyle="")
    return panel.finish()


def _verdicts(view: ResultView) -> dict[str, tuple[str, str]]:
    """Return the legend text and colour of each verdict. In a comparison of poolings, it names the winner."""
    said = np.ravel(view.data.attrs.get("poolings", ["logit", "prob"])).tolist()
    poolings = [name for name in dict.fromkeys([*said, *view["verdict"]]) if name not in _VERDICTS]
    styles = PoolingStyles(poolings)
    return {
        name: (f"{short} is better", styles.colour(name))
        for name, short in zip(poolings, shortened(poolings), strict=True)
    } | _VERDICTS


def rows_that_fit(panel: Panel) -> int:
    """Return the number of named rows that fit beneath a legend."""
    return max(int(0.9 * panel.lines), 5)


def named_rows(panel: Panel, names: Sequence[str], values: np.ndarray, order: str) -> tuple[np.ndarray, bool]:
    """Return the y position of each row, and whether the rows are named.

    If there are too many to name, they are sorted by `values`, and `order` describes them in the axis label.
    """
    named = len(names) <= max(1.05 * panel.lines, 5)
    places = np.arange(len(names)) if named else np.argsort(np.argsort(values, kind="stable"))
    y = len(names) - 1 - places
    if named:
        size = panel.font_size("small" if len(names) < 0.75 * panel.lines else "x-small")
        name_ticks(panel.ax.yaxis, y, shortened(names, max(panel.letters * 5 // 9, 16)), size=size)
    else:
        panel.y(f"{len(names):,} {order}")
        panel.ax.set_yticks([])
    panel.ax.tick_params(axis="y", length=0)
    edge = max(0.5, 1.5 - len(names) / 2)  # A single row should not fill the panel.
    panel.ax.update_datalim([(0, -edge), (0, len(names) - 1 + edge)], updatex=False)
    return y, named


def _marks(count: int) -> dict[str, Any]:
    return dots(count, s=np.clip(200 / count, 3, 20), alpha=1)


# Rankings of models, with the best at the top.

_INTERVALS = f"{1 - LEVEL:.0%} intervals"


def leaderboard(
    result: Result, *, split: str | None = None, top: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the scores in order of rank with their 95% intervals, and mark the leader and its ties.

    Ties come from paired tests, so two rows may differ although their intervals overlap.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `leaderboard`.
    split : str, optional
        The split to draw.
    top : int, optional
        The number of rows. The default is as many as can be named.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.leaderboard(ed.leaderboard(ed.demo_store(), splits="test"), top=5)
    """
    view = ResultView(result, "leaderboard", "ed.leaderboard(store)")
    view.keep("score", "ci_low", "ci_high", "rank", "tied", "seed_noise")
    metric = described(view.data.attrs.get("metric", "score"), view.data["score"].attrs)
    view.pick_split(split)
    view.span("group")
    view.drop_undefined("group", "score")
    top = None if top is None else checked_count("top", top)

    panel = Panel(view, ax)
    panel.x(label_with_direction(metric), metric.range)
    if not len(order := np.argsort(view["rank"], kind="stable")):
        return panel.empty()
    shown, hidden = np.split(order, [top or rows_that_fit(panel)])
    if len(hidden):
        panel.facts.append(f"the best {len(shown):,} of {len(order):,}")
        if more := np.count_nonzero(view["tied"][hidden]):
            panel.facts.append(f"{more:,} more tied")
    view.data = view.data.isel(group=shown)
    score, tied, leads = view["score"], view["tied"].astype(bool), view["rank"] == 1
    y, _ = named_rows(panel, view.labels("group"), view["rank"], "rows, by rank")
    for name, own, colour, marker, size in (
        ("best", leads, GROUP_COLOURS[0], "*", 9),
        ("tied with it", tied & ~leads, GROUP_COLOURS[0], "o", 4.5),
        ("worse (paired test)", ~tied, POOLING_COLOURS["single"], "s", 3.5),
    ):
        if own.any():
            panel.ax.hlines(y[own], view["ci_low"][own], view["ci_high"][own], color=colour)
            panel.ax.scatter(score[own], y[own], size**2, color=colour, marker=marker, zorder=3)
            panel.line_key(name, color=colour, marker=marker, markersize=size, linestyle="")
    if np.isfinite(score[0]):
        panel.ax.axvline(score[0], **GUIDE)
    retrained = view["seed_noise"].astype(bool)
    also = " and retraining" if retrained.all() else ", some also retraining" if retrained.any() else ""
    panel.facts.append(f"{_INTERVALS} over {view.units}{also}")
    return panel.finish()


def contributions(
    result: Result, *, split: str | None = None, top: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each model's leave-one-out value with its 95% interval, and its Shapley value.

    The mean of the Shapley values is subtracted from them and given in the legend. It is an equal share of
    the gain over a uniform prediction, and would hide their differences.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `contributions`.
    split : str, optional
        The split to draw.
    top : int, optional
        The number of models, taken from those that help most and least. The default is as many as can be
        named.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> store = ed.demo_store()
    >>> ax = ed.plot.contributions(ed.contributions(store, store.models.index[:4], splits="test"))
    """
    view = ResultView(result, "contributions", "ed.contributions(store)")
    has_shapley = "shapley" in view.data
    view.keep("leave_one_out", "ci_low", "ci_high", *["shapley"] * has_shapley)
    view.pick_split(split)
    view.span("model")
    view.drop_undefined("model", "leave_one_out")
    top = None if top is None else checked_count("top", top)

    panel = Panel(view, ax)
    panel.x(f"improvement in {view.data.attrs.get('label', 'score')}; positive helps")
    if not len(order := np.argsort(-view["leave_one_out"], kind="stable")):
        return panel.empty()
    common = view["shapley"].mean() if has_shapley else np.nan
    count = min(top or rows_that_fit(panel), len(order))
    first, last = count - count // 2, count // 2
    if is_cut := count < len(order):
        panel.facts.append(f"the first {first:,} and last {last:,} of {len(order):,}")
    view.data = view.data.isel(model=np.append(order[:first], order[len(order) - last :]))
    values = view["leave_one_out"]
    y, _ = named_rows(panel, view.labels("model"), -values, "models, by leave-one-out value")
    panel.ax.hlines(y, view["ci_low"], view["ci_high"], color=INK)
    panel.ax.scatter(values, y, 16, color=INK, zorder=3)
    panel.line_key("leave one out", color=INK, marker="o", markersize=4)
    if np.isfinite(common):
        colour = GROUP_COLOURS[1]
        panel.ax.scatter(view["shapley"] - common, y, 22, color=colour, marker="D", zorder=2.5)
        label = f"Shapley minus the mean, {common:.3g}"
        panel.line_key(label, color=colour, marker="D", markersize=4.5, linestyle="")
    if is_cut and last:
        panel.ax.axhline(last - 0.5, color=INK, linewidth=0.7, linestyle="--")
    panel.ax.axvline(0, **GUIDE)
    panel.ax.update_datalim([(0, 0)], updatey=False)
    panel.facts.append(f"{_INTERVALS} over {view.units}")
    return panel.finish()


# Pairs of models.

_MEASURES = {
    "disagreement": "disagreement rate",
    "q_statistic": "Q statistic",
    "correlation": "correlation of mistakes",
    "double_fault": "double-fault rate",
    "kappa": "kappa",
}


def heat_map(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot a measure for every pair of models as a heat map.

    The columns are labelled with the numbers of the rows. The diagonal and NaN values are left blank. If the
    names do not all fit, some are skipped.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `pairwise`.
    split : str, optional
        The split to draw.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.heat_map(ed.pairwise(ed.demo_store(), splits="test"))
    """
    view = ResultView(result, "heat_map", "ed.pairwise(store)")
    measure = view.keep_one("pairwise measure", None, list(_MEASURES))
    view.pick_split(split)
    view.span("model", "other_model")
    rows, columns = view.labels("model"), view.labels("other_model")
    values = np.where(np.equal.outer(rows, columns), np.nan, view[measure])

    panel = Panel(view, ax)
    panel.x("other model")
    if np.isnan(values).all():
        return (
            panel.empty("A heat map needs at least two models.")
            if {*rows, *columns} == {rows[0]}
            else panel.empty()
        )
    most = max(panel.letters // 2, 16)
    if rows == columns:
        rows = shortened(rows, most, numbered=True)
        columns, step, slant = [str(number) for number in range(1, len(rows) + 1)], panel.letters // 8, 0
    else:
        rows, columns, step, slant = shortened(rows, most), shortened(columns, most), panel.letters // 5, 90
    image = panel.ax.imshow(values, cmap=ORDERED, aspect="auto", interpolation="none")
    for axis, names, room, rotation in (
        (panel.ax.xaxis, columns, step, slant),
        (panel.ax.yaxis, rows, panel.lines + 1, 0),
    ):
        ticks = range(0, len(names), -(-len(names) // room))
        name_ticks(axis, ticks, [names[tick] for tick in ticks], rotation=rotation)
    panel.ax.spines[:].set_visible(False)
    bar = panel.ax.figure.colorbar(image, ax=panel.ax, fraction=0.06, pad=0.03, aspect=30)
    bar.set_label(_MEASURES[measure], size=panel.small)
    bar.ax.tick_params(labelsize=panel.small)
    return panel.finish()
