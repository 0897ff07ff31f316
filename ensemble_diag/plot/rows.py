"""`decomposition` and `intervals`: a row for each ensemble or group."""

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
from ensemble_diag.plot.results import By, MetricLike, Result, ResultView
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MOST_VECTORS,
    ORDERED,
    POOLING_COLOURS,
    PoolingLooks,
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
    """The terms of `decompose` as steps: bias, variance and residual add up, and the gap leads back.

    A row is an ensemble or, with `by`, the mean of a group. The pooling is by default ``prob``. Where bias
    and variance are undefined, one bar stands for the members' loss.
    """
    reading = ResultView(result, "decomposition", "ed.decompose(store)")
    reading.keep(*_TERMS)
    reading.pick_split(split)
    pooling = reading.pick("pooling", pooling, "prob")
    reading.span("ensemble")
    reading.drop_undefined("ensemble", "ensemble_loss")
    groups = reading.group(by)
    if by == "ensemble":
        groups = reading.labels("ensemble")

    panel = Panel(reading, ax)
    panel.x(reading.loss_label, POSITIVE)
    if not groups:
        return panel.empty()
    table = summary(reading.data, by="group")
    bias, variance, residual, _, members, loss = (table[name].to_numpy() for name in _TERMS)
    noun = "ensembles" if by == "ensemble" else "groups"
    y, named = named_rows(panel, [name or "mean" for name in groups], loss, f"{noun}, by loss")
    # Steps that lead back need a lane of their own, where rows are tall enough for one.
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
        ("gap", members, loss, lower, reading.looks.colour(pooling)),
    ]
    for name, start, stop, (below, above), colour in steps:
        corners = np.array([(start, y + below), (stop, y + below), (stop, y + above), (start, y + above)])
        if (shown := np.isfinite(stop - start)).any():
            bars = PolyCollection(list(np.moveaxis(corners, -1, 0)[shown]), facecolor=colour, linewidth=0)
            bars.set(label=name, antialiased=named, rasterized=len(y) > MOST_VECTORS)
            bars.sticky_edges.x.append(0)
            panel.key(panel.ax.add_collection(bars), name)
    panel.ax.scatter(loss, y + np.mean(lower), color=INK, marker="D", zorder=3, **_marks(len(y)))
    panel.line_key("ensemble", color=INK, marker="D", markersize=4, linestyle="")
    return panel.finish()


def intervals(
    result: Result, *, metric: MetricLike | None = None, split: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each difference of `compare` with its 95% interval, in the colour of its verdict.

    A square marks an interval that also covers retraining the models, and a dot one that does not. A group
    that is compared with several baselines has a row for each.
    """
    reading = ResultView(result, "intervals", "ed.compare(store)")
    floors = ["floor_decides"] if "floor_decides" in reading.data else []
    reading.keep("difference", "ci_low", "ci_high", "verdict", "seed_noise", *floors)
    metric = reading.pick("metric", metric, "accuracy", stated=False)
    reading.pick_split(split)
    comparison = reading.data.attrs.get("comparison", "difference")
    if "baseline" in reading.data.coords and "rivals" in reading.data.attrs:
        reading.span("group", "baseline")
        pairs = product(reading.labels("group"), reading.labels("baseline"))
        rows = reading.data.stack(row=["group", "baseline"], create_index=False)
        rows = rows.drop_vars(["group", "baseline"]).rename(row="group")
        reading.data = rows.assign_coords(group=[f"{group} minus {baseline}" for group, baseline in pairs])
        comparison = "difference"
    reading.span("group")
    reading.drop_undefined("group", "difference")

    panel = Panel(reading, ax)
    label = "difference"
    if metric:
        described = metrics_in(reading.data)[metric]
        label = described.label
        panel.facts += filter(None, [described.direction])
    panel.x(f"{label}, {comparison}")
    difference, retrained = reading["difference"], reading["seed_noise"].astype(bool)
    if not len(difference):
        return panel.empty()
    y, named = named_rows(panel, reading.labels("group"), difference, "groups, by difference")
    for verdict, (name, colour) in _verdicts(reading).items():
        if not (own := reading["verdict"] == verdict).any():
            continue
        # Crowded bars run together, and must be pale for their centres to show.
        bar = to_rgb(colour) if named else tuple(0.65 + 0.35 * np.array(to_rgb(colour)))
        ends = reading["ci_low"][own], reading["ci_high"][own]
        panel.ax.hlines(y[own], *ends, color=bar, rasterized=len(y) > MOST_VECTORS)
        for marker, some in (("s", own & retrained), ("o", own & ~retrained)):
            marks = _marks(len(y))
            panel.ax.scatter(difference[some], y[some], color=colour, marker=marker, zorder=3, **marks)
        panel.line_key(name, color=colour)
    panel.ax.axvline(0, **GUIDE | {"zorder": 2.5})
    panel.ax.update_datalim([(0, 0)], updatey=False)
    covered = reading.units + (" and retraining" if retrained.all() else "")
    panel.facts.append(f"{1 - LEVEL:.0%} intervals over {covered}")
    if floors and reading["floor_decides"].any():
        panel.facts.append("some span the floors under exact zeros")
    if retrained.any() and not retrained.all():
        panel.line_key("also over retraining", color=INK, marker="s", markersize=4, linestyle="")
    return panel.finish()


def _verdicts(reading: ResultView) -> dict[str, tuple[str, str]]:
    """The words and the colour of each. Where two poolings are compared, a verdict names the better one."""
    said = np.ravel(reading.data.attrs.get("poolings", ["logit", "prob"])).tolist()
    poolings = [name for name in dict.fromkeys([*said, *reading["verdict"]]) if name not in _VERDICTS]
    looks = PoolingLooks(poolings)
    return {
        name: (f"{short} is better", looks.colour(name))
        for name, short in zip(poolings, shortened(poolings), strict=True)
    } | _VERDICTS


def rows_that_fit(panel: Panel) -> int:
    """With their names, beneath a legend."""
    return max(int(0.9 * panel.lines), 5)


def named_rows(panel: Panel, names: Sequence[str], values: np.ndarray, order: str) -> tuple[np.ndarray, bool]:
    """The height of each row, and whether they are named. Too many to name are sorted by `values`."""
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
    edge = max(0.5, 1.5 - len(names) / 2)  # a lone row should not fill the panel
    panel.ax.update_datalim([(0, -edge), (0, len(names) - 1 + edge)], updatex=False)
    return y, named


def _marks(count: int) -> dict[str, Any]:
    return dots(count, s=np.clip(200 / count, 3, 20), alpha=1)


# `leaderboard` and `contributions`: a row for each model, the best on top.

_INTERVALS = f"{1 - LEVEL:.0%} intervals"


def leaderboard(
    result: Result, *, split: str | None = None, top: int | None = None, ax: Axes | None = None
) -> Axes:
    """The scores of `leaderboard` with their 95% intervals, by rank, with the leader and its ties marked.

    The best `top` are shown, by default as many as can be named. Ties come from paired tests, so two rows
    may differ although their intervals overlap.
    """
    reading = ResultView(result, "leaderboard", "ed.leaderboard(store)")
    reading.keep("score", "ci_low", "ci_high", "rank", "tied", "seed_noise")
    metric = described(reading.data.attrs.get("metric", "score"), reading.data["score"].attrs)
    reading.pick_split(split)
    reading.span("group")
    reading.drop_undefined("group", "score")
    top = None if top is None else checked_count("top", top)

    panel = Panel(reading, ax)
    direction = {None: "", True: ", higher is better", False: ", lower is better"}[metric.higher_is_better]
    panel.x(metric.label + direction, metric.range)
    if not len(order := np.argsort(reading["rank"], kind="stable")):
        return panel.empty()
    shown, hidden = np.split(order, [top or rows_that_fit(panel)])
    if len(hidden):
        panel.facts.append(f"the best {len(shown):,} of {len(order):,}")
        if more := np.count_nonzero(reading["tied"][hidden]):
            panel.facts.append(f"{more:,} more tied")
    reading.data = reading.data.isel(group=shown)
    score, tied, leads = reading["score"], reading["tied"].astype(bool), reading["rank"] == 1
    y, _ = named_rows(panel, reading.labels("group"), reading["rank"], "rows, by rank")
    for name, own, colour, marker, size in (
        ("best", leads, GROUP_COLOURS[0], "*", 9),
        ("tied with it", tied & ~leads, GROUP_COLOURS[0], "o", 4.5),
        ("worse (paired test)", ~tied, POOLING_COLOURS["single"], "s", 3.5),
    ):
        if own.any():
            panel.ax.hlines(y[own], reading["ci_low"][own], reading["ci_high"][own], color=colour)
            panel.ax.scatter(score[own], y[own], size**2, color=colour, marker=marker, zorder=3)
            panel.line_key(name, color=colour, marker=marker, markersize=size, linestyle="")
    if np.isfinite(score[0]):
        panel.ax.axvline(score[0], **GUIDE)
    retrained = reading["seed_noise"].astype(bool)
    also = " and retraining" if retrained.all() else ", some also retraining" if retrained.any() else ""
    panel.facts.append(f"{_INTERVALS} over {reading.units}{also}")
    return panel.finish()


def contributions(
    result: Result, *, split: str | None = None, top: int | None = None, ax: Axes | None = None
) -> Axes:
    """Each model's leave-one-out value from `contributions`, with its 95% interval, and its Shapley value.

    Shapley values are drawn less their mean, which the legend gives: it is the gain over the uniform
    prediction, shared equally, and would dwarf their differences. Of more models than `top`, by default as
    many as can be named, those that help most and least are shown.
    """
    reading = ResultView(result, "contributions", "ed.contributions(store)")
    has_shapley = "shapley" in reading.data
    reading.keep("leave_one_out", "ci_low", "ci_high", *["shapley"] * has_shapley)
    reading.pick_split(split)
    reading.span("model")
    reading.drop_undefined("model", "leave_one_out")
    top = None if top is None else checked_count("top", top)

    panel = Panel(reading, ax)
    panel.x(f"improvement in {reading.data.attrs.get('label', 'score')}; positive helps")
    if not len(order := np.argsort(-reading["leave_one_out"], kind="stable")):
        return panel.empty()
    common = reading["shapley"].mean() if has_shapley else np.nan
    count = min(top or rows_that_fit(panel), len(order))
    first, last = count - count // 2, count // 2
    if is_cut := count < len(order):
        panel.facts.append(f"the first {first:,} and last {last:,} of {len(order):,}")
    reading.data = reading.data.isel(model=np.append(order[:first], order[len(order) - last :]))
    values = reading["leave_one_out"]
    y, _ = named_rows(panel, reading.labels("model"), -values, "models, by leave-one-out value")
    panel.ax.hlines(y, reading["ci_low"], reading["ci_high"], color=INK)
    panel.ax.scatter(values, y, 16, color=INK, zorder=3)
    panel.line_key("leave one out", color=INK, marker="o", markersize=4)
    if np.isfinite(common):
        colour = GROUP_COLOURS[1]
        panel.ax.scatter(reading["shapley"] - common, y, 22, color=colour, marker="D", zorder=2.5)
        label = f"Shapley less the mean, {common:.3g}"
        panel.line_key(label, color=colour, marker="D", markersize=4.5, linestyle="")
    if is_cut and last:
        panel.ax.axhline(last - 0.5, color=INK, linewidth=0.7, linestyle="--")
    panel.ax.axvline(0, **GUIDE)
    panel.ax.update_datalim([(0, 0)], updatey=False)
    panel.facts.append(f"{_INTERVALS} over {reading.units}")
    return panel.finish()


# `heat_map`: a measure for every pair of models.

_MEASURES = {
    "disagreement": "disagreement rate",
    "q_statistic": "Q statistic",
    "correlation": "correlation of mistakes",
    "double_fault": "double-fault rate",
    "kappa": "kappa",
}


def heat_map(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The measure of `pairwise` for every pair of models. Columns bear the numbers of the rows.

    A model's pair with itself is left blank, as is NaN. Where the names do not all fit, some are skipped.
    """
    reading = ResultView(result, "heat_map", "ed.pairwise(store)")
    measure = reading.keep_one("pairwise measure", None, list(_MEASURES))
    reading.pick_split(split)
    reading.span("model", "other_model")
    rows, columns = reading.labels("model"), reading.labels("other_model")
    values = np.where(np.equal.outer(rows, columns), np.nan, reading[measure])

    panel = Panel(reading, ax)
    panel.x("other model")
    if np.isnan(values).all():
        return panel.empty("One model makes no pair.") if {*rows, *columns} == {rows[0]} else panel.empty()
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
