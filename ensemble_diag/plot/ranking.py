"""`leaderboard` and `contributions`: a row for each model, the best on top."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag._messages import checked_count
from ensemble_diag.analysis.core.inference import LEVEL
from ensemble_diag.analysis.descriptions import described
from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.rows import named_rows, rows_that_fit
from ensemble_diag.plot.style import GROUP_COLOURS, GUIDE, INK, POOLING_COLOURS

_INTERVALS = f"{1 - LEVEL:.0%} intervals"


def leaderboard(
    result: Result, *, split: str | None = None, top: int | None = None, ax: Axes | None = None
) -> Axes:
    """The scores of `leaderboard` with their 95% intervals, by rank, with the leader and its ties marked.

    The best `top` are shown, by default as many as can be named. Ties come from paired tests, so two rows
    may differ although their intervals overlap.
    """
    reading = Reading(result, "leaderboard", "ed.leaderboard(store)")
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
    reading = Reading(result, "contributions", "ed.contributions(store)")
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
