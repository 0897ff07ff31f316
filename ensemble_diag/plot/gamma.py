"""`gamma_curve`: jointly trained ensembles, beside those trained in the usual way."""

import json
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ensemble_diag._messages import listing
from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.points import numbers_in
from ensemble_diag.plot.reading import MetricLike, Reading, Result, mean_and_sd
from ensemble_diag.plot.style import GROUP_COLOURS, POOLING_COLOURS
from ensemble_diag.poolings import PoolingLike

_RECIPE = ("architecture", "loss")  # what runs must share to be repeats of one experiment


class _Estimate(NamedTuple):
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
    reading = Reading(result, "gamma_curve", "ed.evaluate(store) on models with the meta column gamma")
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


def _joint_and_separate(reading: Reading) -> tuple[xr.DataArray, xr.DataArray]:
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


def _estimate(values: xr.DataArray, as_range: bool) -> _Estimate:
    mean, sd = mean_and_sd(values, []).iloc[0]
    if as_range:
        return _Estimate(mean, values.min().item(), values.max().item())
    reach = 2 * sd / np.sqrt(len(values))
    return _Estimate(mean, mean - reach, mean + reach)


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
