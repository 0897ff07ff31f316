"""`accuracy_line`: accuracy on a shifted split against that on the reference, on probit axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from ensemble_diag.plot.names import shortened
from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.style import INK, PoolingLooks, dots
from ensemble_diag.store.default_splits import first_shifted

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
    reading = Reading(result, "accuracy_line", "ed.shift(store)")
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
