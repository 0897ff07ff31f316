"""`frontier`: what a blend scores at each cost."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from ensemble_diag._messages import counted
from ensemble_diag.analysis.core.inference import LEVEL
from ensemble_diag.analysis.descriptions import described
from ensemble_diag.plot.names import shortened
from ensemble_diag.plot.panel import POSITIVE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.style import GROUP_COLOURS, GUIDE, POOLING_COLOURS

_LOG_SPAN = 100  # the dearest cost over the least, from which the axis is logarithmic


def frontier(result: Result, *, ax: Axes | None = None) -> Axes:
    """The held-out scores of `frontier` against cost, with the best and the cheapest that ties with it.

    Ties come from paired tests, so two points may differ although their 95% intervals overlap.
    """
    reading = Reading(result, "frontier", "ed.frontier(store)")
    reading.keep("cost", "n_models", "score", "ci_low", "ci_high", "tied")
    attrs = reading.data.attrs
    metric = described(attrs.get("metric", "score"), reading.data["score"].attrs)
    reading.span("budget")
    reading.drop_undefined("budget", "score")
    reading.data = reading.data.isel(budget=np.argsort(reading["cost"], kind="stable"))
    if "fit" in attrs:
        reading.facts.append(f"cross-fitted on {shortened([attrs['fit']], 32)[0]}")
    if "method" in attrs:
        reading.facts.append(f"method: {attrs['method']}")
    if "target_prior" in attrs:
        reading.facts.append(f"weighted to the prior: {shortened([attrs['target_prior']], 32)[0]}")

    panel = Panel(reading, ax)
    direction = {None: "", True: ", higher is better", False: ", lower is better"}[metric.higher_is_better]
    unit = attrs.get("cost", "cost")
    panel.x(unit if unit in ("cost", "models") else f"cost ({unit})", POSITIVE)
    panel.y(metric.label + direction, metric.range)
    cost, score, tied = reading["cost"], reading["score"], reading["tied"].astype(bool)
    if not len(cost):
        return panel.empty()
    if cost[0] > 0 and cost[-1] >= _LOG_SPAN * cost[0]:
        panel.ax.set_xscale("log")
        panel.ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.ax.xaxis.set_minor_formatter(NullFormatter())
    elif np.all(cost % 1 == 0):
        panel.ax.locator_params("x", integer=True)

    best, cheapest = (reading["budget"] == attrs.get(name) for name in ("best", "cheapest"))
    named, grey = best | cheapest, POOLING_COLOURS["single"]
    leader = "best, and no cheaper tie" if (best & cheapest).any() else "best"
    panel.ax.plot(cost, score, color=grey, linewidth=0.7, zorder=1)
    for name, own, colour, marker, size in (
        (leader + _size(reading, best), best, GROUP_COLOURS[0], "*", 11),
        ("cheapest tie" + _size(reading, cheapest), cheapest & ~best, GROUP_COLOURS[1], "D", 6),
        ("tied with the best", tied & ~named, GROUP_COLOURS[0], "o", 4.5),
        ("worse (paired test)", ~tied & ~named, grey, "s", 3.5),
    ):
        if own.any():
            panel.ax.vlines(cost[own], reading["ci_low"][own], reading["ci_high"][own], color=colour)
            panel.ax.scatter(cost[own], score[own], size**2, color=colour, marker=marker, zorder=3)
            panel.line_key(name, color=colour, marker=marker, markersize=size, linestyle="")
    if best.any() and np.isfinite(score[best][0]):
        panel.ax.axhline(score[best][0], **GUIDE)
    panel.facts.append(f"{1 - LEVEL:.0%} intervals over {reading.units}")
    return panel.finish()


def _size(reading: Reading, point: np.ndarray) -> str:
    """Empty for a point that was selected away."""
    if not point.any():
        return ""
    count, cost = int(reading["n_models"][point][0]), reading["cost"][point][0]
    return f": {counted(count, 'model')}" + ("" if cost == count else f", cost {cost:.4g}")
