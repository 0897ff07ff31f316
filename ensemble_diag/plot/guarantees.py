"""`coverage` and `abstention`: what was promised, and what is reached."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ensemble_diag._messages import counted
from ensemble_diag.plot.names import shortened
from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.rows import named_rows
from ensemble_diag.plot.style import GUIDE, dots

_ROW_HEIGHT = 0.6  # that the poolings share


def coverage(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The coverage of `conformal` against its target, with a mark for each ensemble and pooling.

    Each split is a row, which names its mean set size, or the range over ensembles that are not repeats.
    With `per=`, the rows are the parts of one split.
    """
    reading = Reading(result, "coverage", "ed.conformal(store)")
    alpha = reading.data.attrs.get("alpha")
    target = None if alpha is None else 1 - alpha
    return _reached(reading, ("coverage", "set_size"), ("size {}", ".2f"), "coverage", target, split, ax)


def abstention(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The error of `abstain` against its limit, with a mark for each ensemble and pooling.

    Each split is a row, which names the mean share answered, or the range over ensembles that are not
    repeats. With `per=`, the rows are the parts of one split.
    """
    reading = Reading(result, "abstention", "ed.abstain(store, max_error=...)")
    target = reading.data.attrs.get("max_error")
    return _reached(
        reading, ("error", "answered"), ("answers {}", ".0%"), "error when answering", target, split, ax
    )


def _reached(
    reading: Reading,
    names: tuple[str, str],
    wording: tuple[str, str],
    label: str,
    target: float | None,
    split: str | None,
    ax: Axes | None,
) -> Axes:
    price, form = wording
    is_void = "guaranteed" in reading.data and not reading["guaranteed"].all()
    reading.keep(*names)
    parts = [str(dim) for dim in reading.data.dims if dim not in ("split", "ensemble", "pooling")]
    if parts or split is not None or "split" not in reading.data.dims:
        reading.pick_split(split)
    else:
        splits = reading.labels("split")
        shown = ", ".join(shortened(splits, 16)) if len(splits) < 4 else counted(len(splits), "split")
        reading.facts.append(f"on {shown}")
    dim = parts[0] if parts else "split"
    reading.span(dim, "pooling", "ensemble")
    reading.drop_undefined("ensemble", names[0])
    if "fit" in reading.data.attrs:
        reading.facts.append(f"fitted on {shortened([reading.data.attrs['fit']], 32)[0]}")
    if is_void:
        reading.facts.append("no guarantee")

    panel = Panel(reading, ax)
    panel.x(label, SHARE)
    if not (poolings := reading.poolings(names[0])):
        return panel.empty("Every value is NaN. The split may lack labels, or nothing was answered.")
    means = reading.data.mean(["pooling", "ensemble"])
    reading.group_for_means(None)
    prices = pd.DataFrame(reading.data[names[1]].mean("pooling").values.T).groupby(reading["group"]).mean()
    rows = [
        name if np.isnan(low) else f"{name} ({price.format(_span(low, high, form))})"
        for name, low, high in zip(reading.labels(dim), prices.min(), prices.max(), strict=True)
    ]
    y, _ = named_rows(panel, rows, means[names[0]].values, f"values of {dim}, by {label}")
    for place, (pooling, name) in enumerate(poolings.items()):
        values = reading.data[names[0]].sel(pooling=pooling).values
        heights = y.repeat(values.shape[1]) + _ROW_HEIGHT * (0.5 - (place + 0.5) / len(poolings))
        look = {"color": reading.looks.colour(pooling), "marker": reading.looks.marker(pooling)}
        panel.ax.scatter(values.ravel(), heights, **dots(values.size, **look))
        panel.line_key(name, linestyle="", **look)
    if target is not None:
        panel.ax.axvline(target, **GUIDE)
        panel.line_key(f"asked for: {target:.10g}", **GUIDE)
    return panel.finish()


def _span(low: float, high: float, form: str) -> str:
    return " to ".join(dict.fromkeys([format(low, form), format(high, form)]))
