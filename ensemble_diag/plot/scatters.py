"""`pooling_scatter`, `tradeoff` and `gap_scatter`: a point for each ensemble."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ensemble_diag._messages import listing
from ensemble_diag.analysis.lines import least_squares
from ensemble_diag.plot.names import shortened
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.points import Points
from ensemble_diag.plot.reading import By, MetricLike, Reading, Result
from ensemble_diag.plot.style import FAINT, GROUP_COLOURS, GUIDE, INK
from ensemble_diag.poolings import PoolingLike


def pooling_scatter(
    result: Result,
    *,
    metric: MetricLike | None = None,
    split: str | None = None,
    x: PoolingLike | None = None,
    y: PoolingLike | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric of `evaluate` under the pooling `y` against `x`, with the identity and a fitted line.

    They are by default ``logit`` and ``prob``, or else the result's only two beside ``single``. The legend
    gives the mean squared distance to the identity and the line, as `scatter_fit` does.
    ``metric="error"`` is 1 - accuracy. After Figs. 4 and 5 of Buchanan et al. (2023).
    """
    reading = Reading(result, "pooling_scatter", "ed.evaluate(store, poolings=['logit', 'prob'])")
    described = reading.keep_metric(metric)
    reading.pick_split(split)
    pair = _two_poolings(reading, x, y)
    along_x, along_y = (reading.data["value"].sel(pooling=name, drop=True) for name in pair)
    reading.data = xr.Dataset({"along x": along_x, "along y": along_y})
    points = Points(reading, "along x", "along y", by)

    panel = Panel(reading, ax)
    for set_axis, name in zip((panel.x, panel.y), shortened(pair), strict=True):
        set_axis(f"{described.label}, {name} pooling", described.range)
    if not points:
        return panel.empty()
    points.draw(panel, GROUP_COLOURS[0])
    low, high = min(points.x.min(), points.y.min()), max(points.x.max(), points.y.max())
    panel.ax.update_datalim([(low, low), (high, high)])
    mse = least_squares(points.x, points.y)["mse"]
    panel.key(panel.ax.axline((low, low), slope=1, **GUIDE), f"identity, MSE {mse:.2g}")
    _fitted_line(panel, points)
    return panel.finish()


def tradeoff(
    result: Result,
    *,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """The members' mean loss against the gap, from `decompose`. The best ensembles are at the lower right.

    Along a diagonal the ensemble's loss is constant. The pooling is by default ``prob``. ``by="gamma"``
    gives a colour scale, with gamma = 1 ringed. After Figs. 3 and 4 of Abe et al. (2022).
    """
    reading = Reading(result, "tradeoff", "ed.decompose(store)")
    reading.keep("gap", "member_loss")
    reading.pick_split(split)
    pooling = reading.pick("pooling", pooling, "prob")
    points = Points(reading, "gap", "member_loss", by)

    panel = Panel(reading, ax)
    panel.x(f"gap in {reading.loss_label}")
    panel.y(f"mean member {reading.loss_label}", POSITIVE)
    if not points:
        return panel.empty()
    points.draw(panel, reading.looks.colour(pooling))
    panel.line_key("equal ensemble loss", color=FAINT, linewidth=0.8)
    panel.ax.margins(x=0.12, y=0.08)
    panel.finish()
    _diagonals(panel.ax, points.y.max())
    return panel.ax


def gap_scatter(
    result: Result,
    *,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """The gap against disagreement, with a fitted line, from `decompose` and `diversity` merged.

    The pooling is by default ``prob``. After Fig. 6 of Abe et al. (2022).
    """
    reading = Reading(result, "gap_scatter", "ed.decompose(store).assign(ed.diversity(store))")
    reading.keep("disagreement", "gap")
    reading.pick_split(split)
    pooling = reading.pick("pooling", pooling, "prob")
    points = Points(reading, "disagreement", "gap", by)

    panel = Panel(reading, ax)
    panel.x("disagreement rate", SHARE)
    panel.y(f"gap in {reading.loss_label}")
    if not points:
        return panel.empty()
    points.draw(panel, reading.looks.colour(pooling))
    _fitted_line(panel, points)
    return panel.finish()


def _two_poolings(reading: Reading, x: PoolingLike | None, y: PoolingLike | None) -> tuple[str, str]:
    named = {
        axis: reading.held("pooling", given) for axis, given in (("x", x), ("y", y)) if given is not None
    }
    free = [name for name in reading.labels("pooling") if name not in ("single", *named.values())]
    for axis, usual in (("x", "prob"), ("y", "logit")):
        if axis not in named and usual in free:
            named[axis] = free.pop(free.index(usual))
    if lacking := [axis for axis in "yx" if axis not in named]:
        if len(free) != len(lacking):
            held = reading.labels("pooling")
            advice = f" Choose two of {listing(held)} with x= and y=." if len(held) > 1 else ""
            raise reading.refusal(f"This one does not have both poolings.{advice}")
        named |= zip(lacking, free, strict=True)
    return named["x"], named["y"]


def _fitted_line(panel: Panel, points: Points) -> None:
    fit = least_squares(points.x, points.y)
    if len(points) > 2 and np.isfinite(fit["r2"]):  # two points always lie on a line
        ends = np.array([points.x.min(), points.x.max()])
        (line,) = panel.ax.plot(ends, fit["slope"] * ends + fit["intercept"], color=INK, linewidth=1)
        panel.key(line, f"slope {fit['slope']:.2f}, R² {fit['r2']:.2f}")


def _diagonals(ax: Axes, top: float) -> None:
    """Each is labelled where it leaves the axes, or rises past `top` towards the legend."""
    (left, right), bottom = ax.get_xlim(), ax.get_ylim()[0]
    limits = ax.dataLim.frozen()
    for loss in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(bottom - right, top - left):
        start, stop = max(left, bottom - loss), min(right, top - loss)
        length = max((stop - start) / (right - left), (stop - start) / (top - bottom))
        if loss < 0 or length < 0.2:
            continue
        ax.axline((start, start + loss), slope=1, color=FAINT, linewidth=0.8, zorder=0.5)
        x = stop - 0.02 * (stop - start)
        label = ax.text(x, x + loss, f"{loss:g}", size="x-small", ha="right", va="bottom", clip_on=True)
        label.set(rotation=45, rotation_mode="anchor", transform_rotates_text=True)
    ax.dataLim.set(limits)  # a guide is no data
