"""`pooling_scatter`, `tradeoff` and `gap_scatter`: a point for each ensemble."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from ensemble_diag.plot.results import By, MetricLike, Result, ResultView, mean_and_sd
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MARKERS,
    MOST_BANDED,
    MOST_GROUPS,
    ORDERED,
    POOLING_COLOURS,
    PoolingLooks,
    dots,
    literal,
    name_ticks,
    shortened,
)
from ensemble_diag.poolings import PoolingLike
from ensemble_diag.store.access import first_shifted

# A point for each ensemble, coloured by its group or along a scale of numbers.


def numbers_in(values: np.ndarray) -> np.ndarray:
    """Meta columns are text in a result. What is no number becomes NaN."""
    return pd.to_numeric(values, errors="coerce").astype(float)


class Points:
    """The ensembles that have both variables."""

    def __init__(self, reading: ResultView, x: str, y: str, by: By) -> None:
        reading.span("ensemble")
        reading.drop_undefined("ensemble", x, y)
        self.x, self.y = reading[x], reading[y]
        self._groups, self._group_of = reading.group(by), reading["group"]
        columns = reading.columns(by)
        self._column = columns[0] if len(columns) == 1 else ""
        has_scale = self._column == "gamma" or (self._column and len(self._groups) > MOST_BANDED)
        self._numbers = numbers_in(reading[self._column]) if has_scale else np.full(len(self), np.nan)

    def __len__(self) -> int:
        return len(self.x)

    def draw(self, panel: Panel, colour: str) -> None:
        """`colour` is for ensembles that are not grouped."""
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
            own = np.minimum(ranks, MOST_GROUPS) == number
            colour, marker = [*colours, FAINT][number], [*markers, "o"][number]
            # A small group lies on top of a large one, and the unnamed rest beneath all.
            height = 2 - own.mean() if number < MOST_GROUPS else 1
            x, y = self.x[shown][own], self.y[shown][own]
            panel.ax.scatter(
                x, y, color=colour, marker=marker, zorder=height, **dots(max(len(x), min(len(self), 200)))
            )
            panel.line_key(name, color=colour, marker=marker, markersize=4.5, linestyle="")

    def _draw_scale(self, panel: Panel, shown: np.ndarray) -> None:
        """Colours go by rank, since a sweep's values are seldom evenly spaced."""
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


# `pooling_scatter`, `tradeoff` and `gap_scatter`: a point for each ensemble.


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
    reading = ResultView(result, "pooling_scatter", "ed.evaluate(store, poolings=['logit', 'prob'])")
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
    reading = ResultView(result, "tradeoff", "ed.decompose(store)")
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
    reading = ResultView(result, "gap_scatter", "ed.decompose(store).assign(ed.diversity(store))")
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


def _two_poolings(reading: ResultView, x: PoolingLike | None, y: PoolingLike | None) -> tuple[str, str]:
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


# `accuracy_line`: accuracy on a shifted split against that on the reference, on probit axes.

_LINES = {"accuracy": "-", "agreement": "--"}
_EDGE = 1e-4  # keeps an accuracy of 0 or 1 on the page


class _ProbitTicks(MaxNLocator):
    """The roundest accuracies that keep their distance."""

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = np.sort(_probit(self.axis.get_view_interval()))
        if high - low < 1:  # the scale is all but linear
            return [tick for tick in super().__call__() if 0 <= tick <= 1]
        ticks: list[float] = []
        for parts in (10, 20, 100, 200, 1000, 10_000):
            shares = np.arange(parts + 1) / parts
            inside = shares[(_probit(shares) >= low) & (_probit(shares) <= high)]
            if len(ticks) >= 3 and parts > 100:  # more digits would only be clutter
                break
            for share in inside:
                if (abs(_probit(ticks) - _probit(share)) > (high - low) / 8).all():
                    ticks.append(share)
        return sorted(ticks)


def accuracy_line(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The models and ensembles of `shift` on probit axes, with the lines of accuracy and of agreement.

    On a split without labels, hollow marks show the ensembles' estimated accuracy. The split is by default
    the first other than the reference and ``val``. After Miller et al. (2021) and Baek et al. (2022).
    """
    reading = ResultView(result, "accuracy_line", "ed.shift(store)")
    fits = [f"{line}_{part}" for line in _LINES for part in ("slope", "intercept", "r2")]
    reading.keep("model_accuracy", "accuracy", "estimated_accuracy", "reference_accuracy", *fits)
    reference = reading.data.attrs.get("reference", "the reference")
    split = reading.pick("split", split, first_shifted(reading.labels("split"), reference), stated=False)
    whole = reading.data
    model_x, model_y = (
        np.atleast_1d(reading[name]) for name in ("model_reference_accuracy", "model_accuracy")
    )
    estimated = bool(np.isnan(model_y).all())
    name = "estimated_accuracy" if estimated else "accuracy"
    reading.data = whole[[name]].reset_coords("reference_accuracy")
    reading.span("pooling", "ensemble")
    reading.drop_undefined("ensemble", name)

    panel = Panel(reading, ax)
    panel.ax.set_xscale("function", functions=(_probit, _share))
    panel.ax.set_yscale("function", functions=(_probit, _share))
    reference, split = shortened([reference, split or "the shifted split"])
    panel.x(f"accuracy on {reference}", SHARE)
    panel.y(f"{name.replace('_', ' ')} on {split}", SHARE)
    for axis in (panel.ax.xaxis, panel.ax.yaxis):
        axis.set_major_locator(_ProbitTicks(5, steps=[1, 2, 5, 10]))
    panel.facts.append("probit axes")
    poolings = reading.poolings(name)
    if estimated and not poolings:
        return panel.empty("There is no line: the pairs of models all agree equally, or lack the split.")
    if not estimated:
        _marks(panel, reading.looks, "single", "single", model_x, model_y, hollow=False)
    for pooling in poolings if estimated else [one for one in poolings if one != "single"]:
        own = reading.data.sel(pooling=pooling)
        x, y = own["reference_accuracy"].values, own[name].values
        _marks(panel, reading.looks, pooling, poolings[pooling], x, y, hollow=estimated)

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
    panel: Panel, looks: PoolingLooks, pooling: str, label: str, x: np.ndarray, y: np.ndarray, *, hollow: bool
) -> None:
    colour, marker = looks.colour(pooling), looks.marker(pooling)
    face = "none" if hollow else colour
    style = dots(len(x), linewidths=0.8 * hollow, zorder=1.5 if pooling == "single" else 1)
    panel.ax.scatter(x, y, facecolors=face, edgecolors=colour, marker=marker, **style)
    panel.line_key(label, color=colour, marker=marker, markersize=4.5, markerfacecolor=face, linestyle="")


def _probit(share: Any) -> np.ndarray:
    return ndtri(np.clip(_EDGE + (1 - 2 * _EDGE) * np.asarray(share), 1e-15, 1 - 1e-15))


def _share(probit: Any) -> np.ndarray:
    return (ndtr(probit) - _EDGE) / (1 - 2 * _EDGE)


# `gamma_curve`: jointly trained ensembles, beside those trained in the usual way.

_RECIPE = ("architecture", "loss")  # what runs must share to be repeats of one experiment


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
    """A metric of `evaluate` against the meta column ``gamma``: the mean ± 2 standard errors over runs.

    Bands show gamma = 1, its members as single models, and the ensembles of the same architecture and loss
    that have no gamma, being trained separately. Ensembles that share members are not independent runs, so
    they get their range in place of a standard error. Those that mix gammas are left out. The pooling is by
    default ``prob``. After Figs. 2 and 5 of Abe et al. (2022).

    Runs that differ in architecture, loss or size are refused, so select one kind first.
    """
    reading = ResultView(result, "gamma_curve", "ed.evaluate(store) on models with the meta column gamma")
    described = reading.keep_metric(metric)
    reading.pick_split(split)
    reading.span("ensemble", "pooling")
    if "gamma" not in reading.data.coords or np.isnan(numbers_in(reading["gamma"])).all():
        raise reading.refusal("In this one, no ensemble's members share a gamma.")
    reading.drop_undefined("ensemble", "value")
    joint, separate = _joint_and_separate(reading)
    pooling = reading.pick("pooling", pooling, "prob")

    panel = Panel(reading, ax)
    panel.x("gamma (weight of member loss)")
    panel.y(described.label, described.range)
    if joint.sel(pooling=pooling).isnull().all():
        return panel.empty()
    colour = reading.looks.colour(pooling)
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


def _joint_and_separate(reading: ResultView) -> tuple[xr.DataArray, xr.DataArray]:
    """The ensembles with a gamma, now a number, and those without one that are most like them."""
    values, gammas = reading.data["value"], reading.data["gamma"]
    joint = values.assign_coords(gamma=("ensemble", numbers_in(gammas.values)))
    joint, separate = (
        joint[joint["gamma"].notnull().values],
        values[(gammas.isnull() | (gammas == "")).values],
    )
    for column in (name for name in (*_RECIPE, "size") if name in values.coords and len(joint)):
        kinds = np.unique(joint[column]).tolist()
        if len(kinds) > 1:
            raise reading.refusal(
                f"The runs in this one differ in {column} ({listing(kinds)}), and their mean would mislead. "
                f"Choose with result.sel(ensemble=result[{column!r}] == {kinds[0]!r})."
            )
        if column in _RECIPE:
            separate = separate[separate[column].values == kinds[0]]
        elif len(separate):
            sizes = separate["size"].values
            separate = separate[sizes == sizes[np.abs(sizes - kinds[0]).argmin()]]
    return joint, separate


def _overlap(values: xr.DataArray) -> bool:
    members = [model for text in values["members"].values for model in json.loads(text)]
    return len(set(members)) < len(members)


def _estimate(values: xr.DataArray, as_range: bool) -> _CurvePoint:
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
