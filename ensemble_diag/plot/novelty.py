"""`detection`: each uncertainty score under each pooling."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag.ensembles.repeats import repeat_keys
from ensemble_diag.plot.names import name_ticks
from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.style import GUIDE, dots
from ensemble_diag.store.default_splits import first_shifted

# The axis, and what a score that cannot tell the splits apart would get.
_METRICS = {
    "roc_auc": ("ROC area, higher is better", 0.5),
    "fpr_at_95": ("share passed at 95% of the reference, lower is better", 0.95),
}


def detection(
    result: Result, *, metric: str | None = None, split: str | None = None, ax: Axes | None = None
) -> Axes:
    """How well each score of `detect` tells one split from the reference, with a mark for each ensemble.

    `metric` is ``roc_auc`` (the default) or ``fpr_at_95``. The dotted line is chance. If the ensembles are
    repeats of one another, a bar marks their mean.
    """
    reading = Reading(result, "detection", "ed.detect(store)")
    metric, reference = (
        reading.keep_one("measure", metric, list(_METRICS)),
        reading.data.attrs.get("reference"),
    )
    reading.pick("split", split, first_shifted(reading.labels("split"), reference or ""))
    reading.facts += [f"against {reference}"] * bool(reference)
    reading.span("ensemble", "pooling", "score")
    reading.drop_undefined("ensemble", metric)

    panel, (label, chance) = Panel(reading, ax), _METRICS[metric]
    panel.x(label, SHARE)
    if not (poolings := reading.poolings(metric)):
        return panel.empty()
    scores, lane = reading.labels("score"), 0.7 / len(poolings)
    are_repeats = repeat_keys(reading.data).empty
    for place, (pooling, name) in enumerate(poolings.items()):
        values = reading.data[metric].sel(pooling=pooling).values
        y = lane * ((len(poolings) - 1) / 2 - place) - np.arange(len(scores))
        look = {"color": reading.looks.colour(pooling), "marker": reading.looks.marker(pooling)}
        held = np.isfinite(values)
        panel.ax.scatter(values[held], np.broadcast_to(y, values.shape)[held], **dots(held.sum(), **look))
        if len(values) > 1 and are_repeats:
            y = y[some := held.any(0)]
            panel.ax.vlines(np.nanmean(values[:, some], 0), y - lane / 2, y + lane / 2, color=look["color"])
            panel.facts.append("bars: mean of ensembles")
        panel.line_key(name, markersize=4, linestyle="", **look)
    name_ticks(panel.ax.yaxis, -np.arange(len(scores)), [score.replace("_", "\n") for score in scores])
    panel.ax.axvline(chance, **GUIDE)
    panel.ax.update_datalim([(chance, 0.4), (chance, 0.6 - len(scores))])
    return panel.finish()
