"""`power_curve`: from logit pooling to prob pooling, and beyond."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from ensemble_diag._messages import listing
from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.reading import By, MetricLike, Reading, Result, mean_and_sd
from ensemble_diag.plot.style import FAINT, GROUP_COLOURS, INK, MOST_GROUPS, POOLING_COLOURS, group_line
from ensemble_diag.poolings import alpha_of

_CALL = "ed.evaluate(store, poolings=[ed.Pooling.power(alpha) for alpha in (0, 0.25, 0.5, 0.75, 1)])"
_BEST: dict[str, Any] = {"marker": "*", "edgecolors": INK, "linewidths": 0.6, "s": 130, "zorder": 3}
_TIE = 1e-9  # of the values' size; a mean over ensembles rounds by far less


def power_curve(
    result: Result,
    *,
    metric: MetricLike = "nll",
    split: str | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric of `evaluate` or `calibrate` against the alpha of `Pooling.power`: logit is 0, and prob 1.

    A line is the mean over a group's ensembles, and a star marks the best of the alphas in the result, or
    each of those that tie. The band is the standard deviation of an ensemble's curve about its own mean, so
    it shows whether the ensembles agree on the shape, however much they differ in level. By default a
    group holds the ensembles that are repeats of one another, as in `summary`.

    "edge" says that a better alpha may lie beyond those drawn. Choose alpha on one split, and report another.
    """
    reading = Reading(result, "power_curve", _CALL)
    described = reading.keep_metric(metric)
    if described.higher_is_better is None:
        raise reading.refusal(
            f"This one does not say whether a higher {described.label!r} is better. Pass its ed.Metric."
        )
    reading.pick_split(split)
    reading.span("ensemble", "pooling")
    alphas = _keep_powers(reading)
    # An ensemble that counted at some alphas only would bend the mean.
    reading.data = reading.data.where((abs(reading.data["value"]) < np.inf).all("pooling"))
    reading.drop_undefined("ensemble", "value")
    groups = reading.group_for_means(by)

    panel = Panel(reading, ax)
    panel.x("alpha (power of the mean)")
    panel.y(described.label, described.range)
    if not groups:
        return panel.empty()
    values = reading.data["value"]
    means, sds = (
        mean_and_sd(part, "group")[column].to_numpy().reshape(len(groups), -1)
        for part, column in ((values, "value"), (values - values.mean("pooling"), "value_std"))
    )
    colours = [INK] if groups == [""] else GROUP_COLOURS
    for number, name in enumerate(panel.group_names(groups, beside=16)[:MOST_GROUPS]):
        mean, style = means[number], {"color": colours[number], **group_line(number)}
        panel.ax.plot(alphas, mean, **style, markevery=max(len(alphas) // 15, 1))
        shown = min(len(groups), MOST_GROUPS)
        panel.spread(alphas, mean, sds[number], colours[number], shown, "mean ± SD of centred curves")
        best = _best(mean, described.higher_is_better)
        if not best.all():
            panel.ax.scatter(alphas[best], mean[best], color=colours[number], **_BEST)
        panel.line_key(f"{name}: {_verdict(alphas, best)}" if name else _verdict(alphas, best), **style)
    if len(rest := means[MOST_GROUPS:]):
        curves = [np.column_stack([alphas, mean]) for mean in rest]
        panel.ax.add_collection(LineCollection(curves, colors=FAINT, linewidths=0.5, zorder=0.8))
        panel.line_key(panel.group_names(groups)[-1], color=FAINT, linewidth=0.5)
    for pooling, alpha in (("logit", 0), ("prob", 1)):
        guide = panel.ax.axvline(alpha, color=POOLING_COLOURS[pooling], linewidth=1, zorder=0.9)
        panel.ax.update_datalim([(alpha, 0)], updatey=False)
        panel.key(guide, f"{pooling} ({alpha})")
    return panel.finish()


def _keep_powers(reading: Reading) -> np.ndarray:
    """Narrow to one pooling for each alpha, in rising order, and give those alphas."""
    held = reading.labels("pooling")
    places = {alpha: place for place, name in enumerate(held) if (alpha := alpha_of(name)) is not None}
    if len(places) < 2:
        raise reading.refusal(f"A curve needs two powers or more, and this one has {listing(held)}.")
    reading.data = reading.data.isel(pooling=[places[alpha] for alpha in sorted(places)])
    return np.array(sorted(places))


def _best(mean: np.ndarray, higher_is_better: bool) -> np.ndarray:
    return np.isclose(mean, mean.max() if higher_is_better else mean.min(), rtol=_TIE, atol=0)


def _verdict(alphas: np.ndarray, best: np.ndarray) -> str:
    if best.all():
        return "alike at every alpha"
    if best.sum() > 2:
        return f"best at {best.sum()} alphas"
    edge = "" if best[1:-1].any() else " (edge)"  # a better one may lie beyond those tried
    return "best at " + " and ".join(f"{alpha:.3g}" for alpha in alphas[best]) + edge
