"""Scatter plots with a point for each ensemble or model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from ensemble_diag._messages import listing
from ensemble_diag.analysis.distribution_shift import least_squares
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.results import By, MetricLike, Result, ResultView, numbers_in
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MARKERS,
    MAX_BANDED_GROUPS,
    MAX_GROUPS,
    ORDERED,
    POOLING_COLOURS,
    PoolingStyles,
    dots,
    literal,
    name_ticks,
    shortened,
)
from ensemble_diag.poolings import PoolingLike
from ensemble_diag.store.default_splits import first_shifted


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
    """Plot a metric under one pooling against the same metric under another.

    The legend gives the mean squared distance to the identity line and the fitted line, as `scatter_fit`
    does. This follows Figs. 4 and 5 of Buchanan et al. (2023).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `evaluate`.
    metric : str or Metric, optional
        The metric to draw.
    split : str, optional
        The split to draw.
    x : str or Pooling, optional
        The pooling on the x axis. The default is ``prob``, or one of the result's only two poolings.
    y : str or Pooling, optional
        The pooling on the y axis. The default is ``logit``, or the other of the two.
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
    >>> ax = ed.plot.pooling_scatter(ed.evaluate(ed.demo_store(), splits="test"), metric="error")
    """
    view = ResultView(result, "pooling_scatter", "ed.evaluate(store, poolings=['logit', 'prob'])")
    described = view.keep_metric(metric)
    view.pick_split(split)
    pair = _two_poolings(view, x, y)
    along_x, along_y = (view.data["value"].sel(pooling=name, drop=True) for name in pair)
    view.data = xr.Dataset({"along x": along_x, "along y": along_y})
    points = _Points(view, "along x", "along y", by)

    panel = Panel(view, ax)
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
    """Plot the members' mean loss against the gap, which is what pooling gains.

    The ensemble's loss is constant along each diagonal, and the best ensembles are at the lower right.
    ``by="gamma"`` gives a colour scale, with a ring around gamma = 1. This follows Figs. 3 and 4 of Abe et
    al. (2022).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `decompose`.
    split : str, optional
        The split to draw.
    pooling : str or Pooling, optional
        The pooling to draw. The default is ``prob``.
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
    >>> ax = ed.plot.tradeoff(ed.decompose(ed.demo_store(), splits="test"), by="loss")
    """
    view = ResultView(result, "tradeoff", "ed.decompose(store)")
    view.keep("gap", "member_loss")
    view.pick_split(split)
    pooling = view.pick("pooling", pooling, "prob")
    points = _Points(view, "gap", "member_loss", by)

    panel = Panel(view, ax)
    panel.x(f"gap in {view.loss_label}")
    panel.y(f"mean member {view.loss_label}", POSITIVE)
    if not points:
        return panel.empty()
    points.draw(panel, view.styles.colour(pooling))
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
    """Plot the gap against the members' disagreement, with a fitted line.

    This follows Fig. 6 of Abe et al. (2022).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `decompose` merged with that of `diversity`.
    split : str, optional
        The split to draw.
    pooling : str or Pooling, optional
        The pooling to draw. The default is ``prob``.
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
    >>> store = ed.demo_store().sel(split="test")
    >>> ax = ed.plot.gap_scatter(ed.decompose(store).assign(ed.diversity(store)))
    """
    view = ResultView(result, "gap_scatter", "ed.decompose(store).assign(ed.diversity(store))")
    view.keep("disagreement", "gap")
    view.pick_split(split)
    pooling = view.pick("pooling", pooling, "prob")
    points = _Points(view, "disagreement", "gap", by)

    panel = Panel(view, ax)
    panel.x("disagreement rate", SHARE)
    panel.y(f"gap in {view.loss_label}")
    if not points:
        return panel.empty()
    points.draw(panel, view.styles.colour(pooling))
    _fitted_line(panel, points)
    return panel.finish()


class _Points:
    """A point for each ensemble that has both variables, coloured by its group or by a numeric coordinate."""

    def __init__(self, view: ResultView, x: str, y: str, by: By) -> None:
        view.span("ensemble")
        view.drop_undefined("ensemble", x, y)
        self.x, self.y = view[x], view[y]
        self._groups, self._group_of = view.group(by), view["group"]
        columns = view.columns(by)
        self._column = columns[0] if len(columns) == 1 else ""
        has_scale = self._column == "gamma" or (self._column and len(self._groups) > MAX_BANDED_GROUPS)
        self._numbers = numbers_in(view[self._column]) if has_scale else np.full(len(self), np.nan)

    def __len__(self) -> int:
        return len(self.x)

    def draw(self, panel: Panel, colour: str) -> None:
        """Draw the points. `colour` is used if they are not grouped."""
        on_scale = np.isfinite(self._numbers)
        if self._groups == [""]:
            panel.ax.scatter(self.x, self.y, color=colour, **dots(len(self)))
        elif on_scale.any():
            self._draw_scale(panel, on_scale)
            self._draw_groups(
                panel, ~on_scale, [*GROUP_COLOURS[1:], POOLING_COLOURS["single"]], MARKERS[1:] + MARKERS[:1]
            )
        else:
            self._draw_groups(panel, ~on_scale, GROUP_COLOURS, MARKERS)

    def _draw_groups(
        self, panel: Panel, shown: np.ndarray, colours: Sequence[str], markers: Sequence[str]
    ) -> None:
        ranks, held = pd.factorize(self._group_of[shown])
        for number, name in enumerate(panel.group_names([self._groups[group] for group in held])):
            own = np.minimum(ranks, MAX_GROUPS) == number
            colour, marker = [*colours, FAINT][number], [*markers, "o"][number]
            # Small groups are drawn over large ones, and the unnamed groups beneath them all.
            height = 2 - own.mean() if number < MAX_GROUPS else 1
            x, y = self.x[shown][own], self.y[shown][own]
            panel.ax.scatter(
                x, y, color=colour, marker=marker, zorder=height, **dots(max(len(x), min(len(self), 200)))
            )
            panel.line_key(name, color=colour, marker=marker, markersize=4.5, linestyle="")

    def _draw_scale(self, panel: Panel, shown: np.ndarray) -> None:
        """Colour the points by rank, because the values of a sweep are seldom evenly spaced."""
        levels, ranks = np.unique(self._numbers[shown], return_inverse=True)
        steps = len(levels)
        scale = ScalarMappable(BoundaryNorm(np.arange(steps + 1) - 0.5, steps), ORDERED.resampled(steps))
        x, y, colours = self.x[shown], self.y[shown], scale.to_rgba(ranks)
        panel.ax.scatter(x, y, color=colours, zorder=2, **dots(len(self)))
        bar = panel.ax.figure.colorbar(scale, ax=panel.ax, fraction=0.05, pad=0.03, aspect=30)
        ticks = range(0, steps, -(-steps // max(panel.lines // 2, 1)))
        name_ticks(bar.ax.yaxis, ticks, [f"{levels[tick]:g}" for tick in ticks], size=panel.small)
        bar.minorticks_off()
        bar.set_label(literal(shortened([self._column])[0]))
        if self._column == "gamma" and (usual := self._numbers[shown] == 1).any():
            ring = dots(len(self), alpha=1, linewidths=0.9, facecolors="none", edgecolors=INK)
            ring["s"] *= 2.2
            panel.key(panel.ax.scatter(x[usual], y[usual], zorder=3, **ring), "gamma = 1")


def _two_poolings(view: ResultView, x: PoolingLike | None, y: PoolingLike | None) -> tuple[str, str]:
    """Return the poolings of the x and y axes, filling in those that were not given."""
    named = {axis: view.held("pooling", given) for axis, given in (("x", x), ("y", y)) if given is not None}
    free = [name for name in view.labels("pooling") if name not in ("single", *named.values())]
    for axis, usual in (("x", "prob"), ("y", "logit")):
        if axis not in named and usual in free:
            named[axis] = free.pop(free.index(usual))
    if lacking := [axis for axis in "yx" if axis not in named]:
        if len(free) != len(lacking):
            held = view.labels("pooling")
            advice = f" Choose two of {listing(held)} with x= and y=." if len(held) > 1 else ""
            raise view.error(f"This result does not have both poolings.{advice}")
        named |= zip(lacking, free, strict=True)
    return named["x"], named["y"]


def _fitted_line(panel: Panel, points: _Points) -> None:
    fit = least_squares(points.x, points.y)
    if len(points) > 2 and np.isfinite(fit["r2"]):  # Two points always lie on a line.
        ends = np.array([points.x.min(), points.x.max()])
        (line,) = panel.ax.plot(ends, fit["slope"] * ends + fit["intercept"], color=INK, linewidth=1)
        panel.key(line, f"slope {fit['slope']:.2f}, R² {fit['r2']:.2f}")


def _diagonals(ax: Axes, top: float) -> None:
    """Draw lines of equal ensemble loss. Each is labelled where it leaves the axes or reaches `top`."""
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
    ax.dataLim.set(limits)  # The diagonals must not widen the limits.


# Accuracy under distribution shift, on probit axes.

_LINES = {"accuracy": "-", "agreement": "--"}
_EDGE = 1e-4  # This margin keeps the probit of an accuracy of 0 or 1 finite.


class _ProbitTicks(MaxNLocator):
    """A locator that picks the roundest accuracies that are far enough apart on a probit scale."""

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = np.sort(_probit(self.axis.get_view_interval()))
        if high - low < 1:  # The scale is almost linear over so short a range.
            return [tick for tick in super().__call__() if 0 <= tick <= 1]
        ticks: list[float] = []
        for parts in (10, 20, 100, 200, 1000, 10_000):
            shares = np.arange(parts + 1) / parts
            inside = shares[(_probit(shares) >= low) & (_probit(shares) <= high)]
            if len(ticks) >= 3 and parts > 100:  # More digits would only add clutter.
                break
            for share in inside:
                if (abs(_probit(ticks) - _probit(share)) > (high - low) / 8).all():
                    ticks.append(share)
        return sorted(ticks)


def accuracy_line(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot accuracy on a shifted split against accuracy on the reference split, on probit axes.

    The lines are the fits of accuracy (Miller et al., 2021) and of agreement (Baek et al., 2022). On a split
    without labels, hollow marks show the ensembles' estimated accuracy.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `shift`.
    split : str, optional
        The shifted split. The default is the first that is neither the reference nor ``val``.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.accuracy_line(ed.shift(ed.demo_store()), split="noisy")
    """
    view = ResultView(result, "accuracy_line", "ed.shift(store)")
    fits = [f"{line}_{part}" for line in _LINES for part in ("slope", "intercept", "r2")]
    view.keep("model_accuracy", "accuracy", "estimated_accuracy", "reference_accuracy", *fits)
    reference = view.data.attrs.get("reference", "the reference")
    split = view.pick("split", split, first_shifted(view.labels("split"), reference), stated=False)
    whole = view.data
    model_x, model_y = (np.atleast_1d(view[name]) for name in ("model_reference_accuracy", "model_accuracy"))
    estimated = bool(np.isnan(model_y).all())
    name = "estimated_accuracy" if estimated else "accuracy"
    view.data = whole[[name]].reset_coords("reference_accuracy")
    view.span("pooling", "ensemble")
    view.drop_undefined("ensemble", name)

    panel = Panel(view, ax)
    panel.ax.set_xscale("function", functions=(_probit, _share))
    panel.ax.set_yscale("function", functions=(_probit, _share))
    reference, split = shortened([reference, split or "the shifted split"])
    panel.x(f"accuracy on {reference}", SHARE)
    panel.y(f"{name.replace('_', ' ')} on {split}", SHARE)
    for axis in (panel.ax.xaxis, panel.ax.yaxis):
        axis.set_major_locator(_ProbitTicks(5, steps=[1, 2, 5, 10]))
    panel.facts.append("probit axes")
    poolings = view.poolings(name)
    if estimated and not poolings:
        return panel.empty("There is no line, because all pairs of models agree equally or lack the split.")
    if not estimated:
        _marks(panel, view.styles, "single", "single", model_x, model_y, hollow=False)
    for pooling in poolings if estimated else [one for one in poolings if one != "single"]:
        own = view.data.sel(pooling=pooling)
        x, y = own["reference_accuracy"].values, own[name].values
        _marks(panel, view.styles, pooling, poolings[pooling], x, y, hollow=estimated)

    left, right = _probit(panel.ax.dataLim.intervalx)
    x = _share(np.linspace(left, right))
    for line, dashes in _LINES.items():
        slope, intercept, r2 = (whole[f"{line}_{part}"].item() for part in ("slope", "intercept", "r2"))
        if np.isfinite(slope):
            y = ndtr(slope * ndtri(np.clip(x, _EDGE, 1 - _EDGE)) + intercept)
            (drawn,) = panel.ax.plot(x, y, color=INK, linewidth=1, linestyle=dashes)
            panel.key(drawn, f"{line} line" + (f", R² {r2:.2f}" if np.isfinite(r2) else ""))
    return panel.finish()


def _marks(
    panel: Panel,
    styles: PoolingStyles,
    pooling: str,
    label: str,
    x: np.ndarray,
    y: np.ndarray,
    *,
    hollow: bool,
) -> None:
    colour, marker = styles.colour(pooling), styles.marker(pooling)
    face = "none" if hollow else colour
    style = dots(len(x), linewidths=0.8 * hollow, zorder=1.5 if pooling == "single" else 1)
    panel.ax.scatter(x, y, facecolors=face, edgecolors=colour, marker=marker, **style)
    panel.line_key(label, color=colour, marker=marker, markersize=4.5, markerfacecolor=face, linestyle="")


def _probit(share: Any) -> np.ndarray:
    return ndtri(np.clip(_EDGE + (1 - 2 * _EDGE) * np.asarray(share), 1e-15, 1 - 1e-15))


def _share(probit: Any) -> np.ndarray:
    return (ndtr(probit) - _EDGE) / (1 - 2 * _EDGE)
