"""`reliability` and `risk_coverage`: the curves of one ensemble."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.style import GUIDE

_LEAST_JOINED = 10  # examples; the accuracy of fewer is mostly noise


def reliability(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence in each bin of `curves`. Below the diagonal a predictor is too sure.

    A dot's area grows with its bin's share of the examples, and the line skips bins of fewer than ten. The
    ensemble is by default ``all``.
    """
    reading = Reading(result, "reliability", "ed.curves(store)")
    reading.keep("bin_confidence", "bin_accuracy", "bin_count")
    reading.pick_split(split)
    reading.pick("ensemble", ensemble, "all")
    reading.span("pooling", "bin")

    panel = Panel(reading, ax)
    panel.x("confidence (mean of the bin)", SHARE)
    panel.y("accuracy", SHARE)
    if not (poolings := reading.poolings("bin_accuracy")):
        return panel.empty()
    for pooling, label in poolings.items():
        bins = reading.data.sel(pooling=pooling)
        filled = ~np.isnan(bins.to_dataarray().values).any(0)
        x, y, counts = (bins[name].values[filled] for name in ("bin_confidence", "bin_accuracy", "bin_count"))
        joined = counts >= _LEAST_JOINED
        panel.key(panel.ax.plot(x[joined], y[joined], **reading.looks.line(pooling))[0], label)
        areas = 7 + 120 * counts / counts.sum()
        panel.ax.scatter(x, y, areas, color=reading.looks.colour(pooling), alpha=0.7, linewidths=0, zorder=2)
    least = np.nanmin(reading["bin_confidence"])
    panel.ax.plot([min(least, 0.5), 1], [min(least, 0.5), 1], **GUIDE)
    panel.facts.append("dot area: share of examples")
    return panel.finish()


def risk_coverage(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """The error rate of the most confident examples, as more of them are kept, from `curves`.

    The ensemble is by default ``all``.
    """
    reading = Reading(result, "risk_coverage", "ed.curves(store)")
    reading.keep("risk")
    reading.pick_split(split)
    reading.pick("ensemble", ensemble, "all")
    reading.span("pooling", "fraction")

    panel = Panel(reading, ax)
    panel.x("coverage (share of examples kept)", SHARE)
    panel.y("risk (their error rate)", SHARE)
    if not (poolings := reading.poolings("risk")):
        return panel.empty()
    marker = "o" if len(reading["fraction"]) < 20 else ""
    for pooling, label in poolings.items():
        risk = reading.data["risk"].sel(pooling=pooling).values
        (line,) = panel.ax.plot(
            reading["fraction"], risk, marker=marker, markersize=3.5, **reading.looks.line(pooling)
        )
        panel.key(line, label)
    panel.ax.update_datalim([(0, 0), (1, 0)])
    return panel.finish()
