"""Plots of how far predictions can be trusted: calibration, guarantees, mistakes and shift detection."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ensemble_diag._messages import counted
from ensemble_diag.ensembles.resolved import repeat_keys
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.results import Result, ResultView
from ensemble_diag.plot.rows import named_rows
from ensemble_diag.plot.style import GROUP_COLOURS, GUIDE, POOLING_COLOURS, dots, name_ticks, shortened
from ensemble_diag.store.default_splits import first_shifted

_MIN_JOINED_EXAMPLES = 10  # The accuracy of a bin with fewer examples is mostly noise.


def reliability(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot accuracy against confidence in each bin. A predictor below the diagonal is overconfident.

    The area of a dot grows with its bin's share of the examples. The line skips bins of fewer than ten.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `curves`.
    split : str, optional
        The split to draw.
    ensemble : str, optional
        The ensemble to draw. The default is ``all``.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.reliability(ed.curves(ed.demo_store(), splits="test"))
    """
    view = ResultView(result, "reliability", "ed.curves(store)")
    view.keep("bin_confidence", "bin_accuracy", "bin_count")
    view.pick_split(split)
    view.pick("ensemble", ensemble, "all")
    view.span("pooling", "bin")

    panel = Panel(view, ax)
    panel.x("confidence (mean of the bin)", SHARE)
    panel.y("accuracy", SHARE)
    if not (poolings := view.poolings("bin_accuracy")):
        return panel.empty()
    for pooling, label in poolings.items():
        bins = view.data.sel(pooling=pooling)
        filled = ~np.isnan(bins.to_dataarray().values).any(0)
        x, y, counts = (bins[name].values[filled] for name in ("bin_confidence", "bin_accuracy", "bin_count"))
        joined = counts >= _MIN_JOINED_EXAMPLES
        panel.key(panel.ax.plot(x[joined], y[joined], **view.styles.line(pooling))[0], label)
        areas = 7 + 120 * counts / counts.sum()
        panel.ax.scatter(x, y, areas, color=view.styles.colour(pooling), alpha=0.7, linewidths=0, zorder=2)
    least = np.nanmin(view["bin_confidence"])
    panel.ax.plot([min(least, 0.5), 1], [min(least, 0.5), 1], **GUIDE)
    panel.facts.append("dot area: share of examples")
    return panel.finish()


def risk_coverage(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the error rate of the most confident predictions against the share that is kept.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `curves`.
    split : str, optional
        The split to draw.
    ensemble : str, optional
        The ensemble to draw. The default is ``all``.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.risk_coverage(ed.curves(ed.demo_store(), splits="test"))
    """
    view = ResultView(result, "risk_coverage", "ed.curves(store)")
    view.keep("risk")
    view.pick_split(split)
    view.pick("ensemble", ensemble, "all")
    view.span("pooling", "fraction")

    panel = Panel(view, ax)
    panel.x("coverage (share of examples kept)", SHARE)
    panel.y("risk (their error rate)", SHARE)
    if not (poolings := view.poolings("risk")):
        return panel.empty()
    marker = "o" if len(view["fraction"]) < 20 else ""
    for pooling, label in poolings.items():
        risk = view.data["risk"].sel(pooling=pooling).values
        (line,) = panel.ax.plot(
            view["fraction"], risk, marker=marker, markersize=3.5, **view.styles.line(pooling)
        )
        panel.key(line, label)
    panel.ax.update_datalim([(0, 0), (1, 0)])
    return panel.finish()


# Guarantees: the target, and the value that was achieved.

_ROW_HEIGHT = 0.6  # The poolings' marks are spread over this share of a row.


def coverage(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the coverage of prediction sets against its target, with a mark for each ensemble and pooling.

    Each split is a row, whose name gives the mean set size, or its range over ensembles that are not repeats.
    For a result made with ``per=``, the rows are the parts of one split.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `conformal`.
    split : str, optional
        The split to draw. By default every split has a row.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.coverage(ed.conformal(ed.demo_store()))
    """
    view = ResultView(result, "coverage", "ed.conformal(store)")
    alpha = view.data.attrs.get("alpha")
    target = None if alpha is None else 1 - alpha
    return _achieved_against_target(
        view, ("coverage", "set_size"), ("size {}", ".2f"), "coverage", target, split, ax
    )


def abstention(result: Result, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the error rate on answered examples against its limit, with a mark for each ensemble and pooling.

    Each split is a row, whose name gives the mean share answered, or its range over ensembles that are not
    repeats. For a result made with ``per=``, the rows are the parts of one split.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `abstain`.
    split : str, optional
        The split to draw. By default every split has a row.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.abstention(ed.abstain(ed.demo_store(), max_error=0.1))
    """
    view = ResultView(result, "abstention", "ed.abstain(store, max_error=...)")
    target = view.data.attrs.get("max_error")
    return _achieved_against_target(
        view, ("error", "answered"), ("answers {}", ".0%"), "error when answering", target, split, ax
    )


def _achieved_against_target(
    view: ResultView,
    names: tuple[str, str],
    wording: tuple[str, str],
    label: str,
    target: float | None,
    split: str | None,
    ax: Axes | None,
) -> Axes:
    """Draw the first variable of `names` against its target, and give the second in the rows' names.

    `wording` holds the template and the number format for the second variable.
    """
    template, form = wording
    is_void = "guaranteed" in view.data and not view["guaranteed"].all()
    view.keep(*names)
    parts = [str(dim) for dim in view.data.dims if dim not in ("split", "ensemble", "pooling")]
    if parts or split is not None or "split" not in view.data.dims:
        view.pick_split(split)
    else:
        splits = view.labels("split")
        shown = ", ".join(shortened(splits, 16)) if len(splits) < 4 else counted(len(splits), "split")
        view.facts.append(f"on {shown}")
    dim = parts[0] if parts else "split"
    view.span(dim, "pooling", "ensemble")
    view.drop_undefined("ensemble", names[0])
    if "fit" in view.data.attrs:
        view.facts.append(f"fitted on {shortened([view.data.attrs['fit']], 32)[0]}")
    if is_void:
        view.facts.append("no guarantee")

    panel = Panel(view, ax)
    panel.x(label, SHARE)
    if not (poolings := view.poolings(names[0])):
        return panel.empty("Every value is NaN. The split may lack labels, or nothing was answered.")
    means = view.data.mean(["pooling", "ensemble"])
    view.group_for_means(None)
    sizes = pd.DataFrame(view.data[names[1]].mean("pooling").values.T).groupby(view["group"]).mean()
    rows = [
        name if np.isnan(low) else f"{name} ({template.format(_span(low, high, form))})"
        for name, low, high in zip(view.labels(dim), sizes.min(), sizes.max(), strict=True)
    ]
    y, _ = named_rows(panel, rows, means[names[0]].values, f"values of {dim}, by {label}")
    for place, (pooling, name) in enumerate(poolings.items()):
        values = view.data[names[0]].sel(pooling=pooling).values
        heights = y.repeat(values.shape[1]) + _ROW_HEIGHT * (0.5 - (place + 0.5) / len(poolings))
        look = {"color": view.styles.colour(pooling), "marker": view.styles.marker(pooling)}
        panel.ax.scatter(values.ravel(), heights, **dots(values.size, **look))
        panel.line_key(name, linestyle="", **look)
    if target is not None:
        panel.ax.axvline(target, **GUIDE)
        panel.line_key(f"asked for: {target:.10g}", **GUIDE)
    return panel.finish()


def _span(low: float, high: float, form: str) -> str:
    return " to ".join(dict.fromkeys([format(low, form), format(high, form)]))


def mistakes(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot each example by the ensemble's confidence and its members' mutual information.

    Mistakes and suspect labels are coloured. Confident mistakes lie to the right, and examples on which the
    members disagree lie near the top.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `inspect`.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.mistakes(ed.inspect(ed.demo_store()))
    """
    view = ResultView(result, "mistakes", "ed.inspect(store)")
    has_labels = "label" in view.data
    view.keep("confidence", "mutual_information", *["label", "prediction", "suspect_label"] * has_labels)
    view.span("example")
    attrs = view.data.attrs
    view.facts += [f"{key}: {shortened([attrs[key]], 32)[0]}" for key in ("split", "pooling") if key in attrs]

    panel = Panel(view, ax)
    panel.x("confidence", SHARE)
    panel.y("mutual information (nats)", POSITIVE)
    x, y, grey = view["confidence"], view["mutual_information"], POOLING_COLOURS["single"]
    if np.isnan(x).all():
        return panel.empty()
    kinds = [("examples", np.ones(len(x), bool), grey, "o")]
    if has_labels:
        wrong, suspect = view["label"] != view["prediction"], view["suspect_label"].astype(bool)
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


# Out-of-distribution detection.

# Each metric's axis label, and its value at chance.
_METRICS = {
    "roc_auc": ("ROC area, higher is better", 0.5),
    "fpr_at_95": ("share passed at 95% of the reference, lower is better", 0.95),
}


def detection(
    result: Result, *, metric: str | None = None, split: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot how well each uncertainty score tells one split from the reference split.

    Each ensemble has a mark, and the dotted line is chance. If the ensembles are repeats of one another, a
    bar marks their mean.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `detect`.
    metric : {"roc_auc", "fpr_at_95"}, optional
        The measure to draw. The default is ``roc_auc``.
    split : str, optional
        The split to draw.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.detection(ed.detect(ed.demo_store()), split="noisy")
    """
    view = ResultView(result, "detection", "ed.detect(store)")
    metric, reference = (
        view.keep_one("measure", metric, list(_METRICS)),
        view.data.attrs.get("reference"),
    )
    view.pick("split", split, first_shifted(view.labels("split"), reference or ""))
    view.facts += [f"against {reference}"] * bool(reference)
    view.span("ensemble", "pooling", "score")
    view.drop_undefined("ensemble", metric)

    panel, (label, chance) = Panel(view, ax), _METRICS[metric]
    panel.x(label, SHARE)
    if not (poolings := view.poolings(metric)):
        return panel.empty()
    scores, lane = view.labels("score"), 0.7 / len(poolings)
    are_repeats = repeat_keys(view.data).empty
    for place, (pooling, name) in enumerate(poolings.items()):
        values = view.data[metric].sel(pooling=pooling).values
        y = lane * ((len(poolings) - 1) / 2 - place) - np.arange(len(scores))
        look = {"color": view.styles.colour(pooling), "marker": view.styles.marker(pooling)}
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
