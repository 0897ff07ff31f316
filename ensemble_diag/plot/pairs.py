"""`heat_map`: a measure for every pair of models."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag.plot.names import name_ticks, shortened
from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.style import ORDERED

_MEASURES = {
    "disagreement": "disagreement rate",
    "q_statistic": "Q statistic",
    "correlation": "correlation of mistakes",
    "double_fault": "double-fault rate",
    "kappa": "kappa",
}


def heat_map(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The measure of `pairwise` for every pair of models. Columns bear the numbers of the rows.

    A model's pair with itself is left blank, as is NaN. Where the names do not all fit, some are skipped.
    """
    reading = Reading(result, "heat_map", "ed.pairwise(store)")
    measure = reading.keep_one("pairwise measure", None, list(_MEASURES))
    reading.pick_split(split)
    reading.span("model", "other_model")
    rows, columns = reading.labels("model"), reading.labels("other_model")
    values = np.where(np.equal.outer(rows, columns), np.nan, reading[measure])

    panel = Panel(reading, ax)
    panel.x("other model")
    if np.isnan(values).all():
        return panel.empty("One model makes no pair.") if {*rows, *columns} == {rows[0]} else panel.empty()
    most = max(panel.letters // 2, 16)
    if rows == columns:
        rows = shortened(rows, most, numbered=True)
        columns, step, slant = [str(number) for number in range(1, len(rows) + 1)], panel.letters // 8, 0
    else:
        rows, columns, step, slant = shortened(rows, most), shortened(columns, most), panel.letters // 5, 90
    image = panel.ax.imshow(values, cmap=ORDERED, aspect="auto", interpolation="none")
    for axis, names, room, rotation in (
        (panel.ax.xaxis, columns, step, slant),
        (panel.ax.yaxis, rows, panel.lines + 1, 0),
    ):
        ticks = range(0, len(names), -(-len(names) // room))
        name_ticks(axis, ticks, [names[tick] for tick in ticks], rotation=rotation)
    panel.ax.spines[:].set_visible(False)
    bar = panel.ax.figure.colorbar(image, ax=panel.ax, fraction=0.06, pad=0.03, aspect=30)
    bar.set_label(_MEASURES[measure], size=panel.small)
    bar.ax.tick_params(labelsize=panel.small)
    return panel.finish()
