"""`reliability` and `risk_coverage`: the curves of one ensemble."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ensemble_diag._messages import checked_count, counted
from ensemble_diag.analysis.summaries import confused_pairs, has_every_prediction
from ensemble_diag.ensembles.resolved import repeat_keys
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.results import Result, ResultView
from ensemble_diag.plot.rows import named_rows, rows_that_fit
from ensemble_diag.plot.style import GROUP_COLOURS, GUIDE, POOLING_COLOURS, dots, name_ticks, shortened
from ensemble_diag.poolings import PoolingLike
from ensemble_diag.store.access import first_shifted

_LEAST_JOINED = 10  # examples; the accuracy of fewer is mostly noise


def reliability(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence in each bin of `curves`. Below the diagonal a predictor is too sure.

    A dot's area grows with its bin's share of the examples, and the line skips bins of fewer than ten. The
    ensemble is by default ``all``.
    """
    reading = ResultView(result, "reliability", "ed.curves(store)")
    reading.keep("bin_confidence", "bin_accuracy", "bin_count")
    reading.pick_split(split)
    reading.pick("ensemble", ensemble, "all")
    reading.span("pooling", "bin")

    panel = Panel(reading, ax)
    panel.x("confidence (mean of the bin)", SHARE)
    panel.y("accuracy", SHARE)
    if not (poolings := reading.poolings("bin_accuracy")):
        return panel.empty()
    for pooling, label in poolings.items():
        bins = reading.data.sel(pooling=pooling)
        filled = ~np.isnan(bins.to_dataarray().values).any(0)
        x, y, counts = (bins[name].values[filled] for name in ("bin_confidence", "bin_accuracy", "bin_count"))
        joined = counts >= _LEAST_JOINED
        panel.key(panel.ax.plot(x[joined], y[joined], **reading.looks.line(pooling))[0], label)
        areas = 7 + 120 * counts / counts.sum()
        panel.ax.scatter(x, y, areas, color=reading.looks.colour(pooling), alpha=0.7, linewidths=0, zorder=2)
    least = np.nanmin(reading["bin_confidence"])
    panel.ax.plot([min(least, 0.5), 1], [min(least, 0.5), 1], **GUIDE)
    panel.facts.append("dot area: share of examples")
    return panel.finish()


def risk_coverage(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """The error rate of the most confident examples, as more of them are kept, from `curves`.

    The ensemble is by default ``all``.
    """
    reading = ResultView(result, "risk_coverage", "ed.curves(store)")
    reading.keep("risk")
    reading.pick_split(split)
    reading.pick("ensemble", ensemble, "all")
    reading.span("pooling", "fraction")

    panel = Panel(reading, ax)
    panel.x("coverage (share of examples kept)", SHARE)
    panel.y("risk (their error rate)", SHARE)
    if not (poolings := reading.poolings("risk")):
        return panel.empty()
    marker = "o" if len(reading["fraction"]) < 20 else ""
    for pooling, label in poolings.items():
        risk = reading.data["risk"].sel(pooling=pooling).values
        (line,) = panel.ax.plot(
            reading["fraction"], risk, marker=marker, markersize=3.5, **reading.looks.line(pooling)
        )
        panel.key(line, label)
    panel.ax.update_datalim([(0, 0), (1, 0)])
    return panel.finish()


# `coverage` and `abstention`: what was promised, and what is reached.

_ROW_HEIGHT = 0.6  # that the poolings share


def coverage(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The coverage of `conformal` against its target, with a mark for each ensemble and pooling.

    Each split is a row, which names its mean set size, or the range over ensembles that are not repeats.
    With `per=`, the rows are the parts of one split.
    """
    reading = ResultView(result, "coverage", "ed.conformal(store)")
    alpha = reading.data.attrs.get("alpha")
    target = None if alpha is None else 1 - alpha
    return _reached(reading, ("coverage", "set_size"), ("size {}", ".2f"), "coverage", target, split, ax)


def abstention(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """The error of `abstain` against its limit, with a mark for each ensemble and pooling.

    Each split is a row, which names the mean share answered, or the range over ensembles that are not
    repeats. With `per=`, the rows are the parts of one split.
    """
    reading = ResultView(result, "abstention", "ed.abstain(store, max_error=...)")
    target = reading.data.attrs.get("max_error")
    return _reached(
        reading, ("error", "answered"), ("answers {}", ".0%"), "error when answering", target, split, ax
    )


def _reached(
    reading: ResultView,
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


# `mistakes` and `confusion`: the examples and the pairs of classes that an ensemble gets wrong.

_PAIRS = 20


def mistakes(result: Result, *, ax: Axes | None = None) -> Axes:
    """Each example of `inspect` by its confidence and its members' mutual information.

    Mistakes and suspect labels stand out. Confident mistakes lie to the right, and disputed examples high up.
    """
    reading = ResultView(result, "mistakes", "ed.inspect(store)")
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
    reading = ResultView(result, "confusion", "ed.confusion(store)")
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


# `detection`: each uncertainty score under each pooling.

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
    reading = ResultView(result, "detection", "ed.detect(store)")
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
