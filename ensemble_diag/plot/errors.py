"""`mistakes` and `confusion`: the examples and the pairs of classes that an ensemble gets wrong."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag._messages import checked_count
from ensemble_diag.analysis.tables.mistakes import confused_pairs, has_every_prediction
from ensemble_diag.plot.names import name_ticks, shortened
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.reading import Reading, Result
from ensemble_diag.plot.rows import rows_that_fit
from ensemble_diag.plot.style import GROUP_COLOURS, POOLING_COLOURS, dots
from ensemble_diag.poolings import PoolingLike

_PAIRS = 20


def mistakes(result: Result, *, ax: Axes | None = None) -> Axes:
    """Each example of `inspect` by its confidence and its members' mutual information.

    Mistakes and suspect labels stand out. Confident mistakes lie to the right, and disputed examples high up.
    """
    reading = Reading(result, "mistakes", "ed.inspect(store)")
    has_labels = "label" in reading.data
    reading.keep("confidence", "mutual_information", *["label", "prediction", "suspect_label"] * has_labels)
    reading.span("example")
    attrs = reading.data.attrs
    reading.facts += [
        f"{key}: {shortened([attrs[key]], 32)[0]}" for key in ("split", "pooling") if key in attrs
    ]

    panel = Panel(reading, ax)
    panel.x("confidence", SHARE)
    panel.y("mutual information (nats)", POSITIVE)
    x, y, grey = reading["confidence"], reading["mutual_information"], POOLING_COLOURS["single"]
    if np.isnan(x).all():
        return panel.empty()
    kinds = [("examples", np.ones(len(x), bool), grey, "o")]
    if has_labels:
        wrong, suspect = reading["label"] != reading["prediction"], reading["suspect_label"].astype(bool)
        kinds = [
            ("right", ~wrong & ~suspect, grey, "o"),
            ("wrong", wrong & ~suspect, GROUP_COLOURS[1], "s"),
            ("suspect label", suspect, GROUP_COLOURS[0], "D"),
        ]
    for name, own, colour, marker in kinds:
        if count := int(own.sum()):
            crowd: int = max(count, len(x) // 10)
            panel.ax.scatter(x[own], y[own], color=colour, marker=marker, **dots(crowd))
            panel.line_key(f"{name} ({count:,})", color=colour, marker=marker, markersize=4, linestyle="")
    return panel.finish()


def confusion(
    result: Result,
    *,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    ensemble: str | None = None,
    top: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The `top` most confused pairs of `confusion`, as label → prediction, each with its share of the class.

    By default they are 20, or as many as can be named, of the ensemble ``all`` under the pooling that
    `predict` would use.
    """
    reading = Reading(result, "confusion", "ed.confusion(store)")
    reading.keep("count")
    reading.pick_split(split)
    reading.pick("ensemble", ensemble, "all")
    pooling = reading.pick("pooling", pooling, reading.data.attrs.get("default_pooling", "logit"))
    reading.span("class", "predicted")
    top = None if top is None else checked_count("top", top)

    panel, counts = Panel(reading, ax), reading["count"]
    panel.x("weight of the examples" if reading.is_on_split("sample_weight") else "examples", POSITIVE)
    if np.isnan(counts).all():
        return panel.empty()
    rows, columns = confused_pairs(counts, reading["class"], reading["predicted"], counts.size)
    if not (found := len(rows)):
        return panel.empty("There are no mistakes.")
    everything, shown = counts[rows, columns].sum(), top or min(_PAIRS, rows_that_fit(panel))
    rows, columns = rows[:shown], columns[:shown]
    values, y = counts[rows, columns], np.arange(len(rows))[::-1]
    if len(rows) < found:
        panel.facts.append(f"{len(rows):,} of {found:,} pairs, {values.sum() / everything:.0%} of mistakes")
    bars = panel.ax.barh(y, values, color=reading.looks.colour(pooling), height=0.7)
    if has_every_prediction(reading.data["count"]):
        shares = [f"{100 * share:.3g}%" for share in values / counts[rows].sum(1)]
        panel.ax.bar_label(bars, shares, padding=2, size=panel.font_size("x-small"))
        panel.ax.update_datalim([(1.2 * values.max(), 0)], updatey=False)
        panel.facts.append("% of the class")
    names = shortened([*reading["class"][rows], *reading["predicted"][columns]], max(panel.letters // 4, 12))
    name_ticks(panel.ax.yaxis, y, [f"{a} → {b}" for a, b in zip(names, names[len(rows) :], strict=False)])
    panel.ax.set_ylabel("label → prediction")
    panel.ax.set_ylim(-0.6, len(rows) - 0.4)
    return panel.finish()
