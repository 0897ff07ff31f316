"""Plots by class: disagreement and diversity from the head classes to the tail, and confused pairs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag._messages import checked_count
from ensemble_diag.analysis.long_tail import mean_of_defined
from ensemble_diag.analysis.summaries import confused_pairs, has_every_prediction
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.results import By, Result, ResultView, mean_and_sd
from ensemble_diag.plot.rows import rows_that_fit
from ensemble_diag.plot.style import (
    crossed_line,
    dots,
    group_colour,
    group_line,
    name_ticks,
    shortened,
)
from ensemble_diag.poolings import PoolingLike

_MAX_JOINED_CLASSES = 40  # A line through more classes is unreadable.
_MAX_DOTTED_GROUPS = 3  # The dots of more groups would hide their lines.
_BINS = 20  # Beyond _MAX_JOINED_CLASSES, neighbouring classes are averaged in this many bins.
_DEFAULT_PAIRS = 20


def class_disagreement(
    result: Result, *, split: str | None = None, by: By = None, ax: Axes | None = None
) -> Axes:
    """Plot how often members disagree on each class, with a line for each group.

    By default a group holds ensembles that are repeats of one another. If the store has training counts, the
    most frequent class comes first. With more than 40 classes each is a dot, and the line joins the means of
    20 bins of neighbouring classes. This follows Fig. 2 of Buchanan et al. (2023).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `diversity` with ``per="class"``.
    split : str, optional
        The split to draw.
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
    >>> ax = ed.plot.class_disagreement(ed.diversity(ed.demo_store(), per="class", splits="test"))
    """
    view = ResultView(result, "class_disagreement", "ed.diversity(store, per='class')")
    groups = _by_class(view, ["disagreement"], split, by)
    panel = Panel(view, ax)
    panel.y("disagreement rate", SHARE)
    _class_axis(panel, view)
    if not groups:
        return panel.empty()
    colours = [group_colour(number) for number in range(len(groups))]
    _draw_classes(
        panel,
        view,
        "disagreement",
        [{"color": colour} | group_line(n) for n, colour in enumerate(colours)],
    )
    panel.group_keys(groups, colours)
    return panel.finish()


def class_diversity(
    result: Result, *, split: str | None = None, by: By = None, ax: Axes | None = None
) -> Axes:
    """Plot the diversity and dependency terms of each class.

    These are the reductions in NLL from logit pooling and from prob pooling, and are drawn in those poolings'
    colours. The layout is the same as in `class_disagreement`. This follows Fig. 3 of Buchanan et al. (2023).

    Parameters
    ----------
    result : xarray.Dataset
        The result of `decompose` with ``per="class"``.
    split : str, optional
        The split to draw.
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
    >>> ax = ed.plot.class_diversity(ed.decompose(ed.demo_store(), per="class", splits="test"))
    """
    view = ResultView(result, "class_diversity", "ed.decompose(store, loss='nll', per='class')")
    groups = _by_class(view, ["diversity", "dependency"], split, by)
    panel = Panel(view, ax)
    panel.y("gain in NLL (nats)", POSITIVE)
    _class_axis(panel, view)
    if not groups:
        return panel.empty()
    for kind, (name, pooling) in enumerate((("diversity", "logit"), ("dependency", "prob"))):
        look, count = view.styles.line(pooling), len(groups)
        _draw_classes(panel, view, name, [crossed_line(look, kind, number, count) for number in range(count)])
        panel.line_key(f"{name} ({pooling})", **crossed_line(look, kind, None, count))
    panel.crossed_keys(groups)
    return panel.finish()


def _by_class(view: ResultView, names: list[str], split: str | None, by: By) -> list[str]:
    """Narrow the result to one split, order its classes by frequency, and return the groups' names."""
    view.keep(*names)
    view.pick_split(split)
    view.span("ensemble", "class")
    if _is_ranked(view):
        view.data = view.data.isel({"class": np.argsort(-view["class_train_count"], kind="stable")})
    view.drop_undefined("ensemble", *names)
    return view.group_for_means(by)


def _is_ranked(view: ResultView) -> bool:
    """Tell whether training counts give the classes an order."""
    return "class_train_count" in view.data.coords and np.ptp(view["class_train_count"]) > 0


def _class_axis(panel: Panel, view: ResultView) -> None:
    names = view.labels("class")
    named = len(names) <= min(panel.letters // 2.4, _MAX_JOINED_CLASSES)
    label = "class" if named else "class number"
    if _is_ranked(view):
        most, least = view["class_train_count"][[0, -1]]
        label = f"{'class' if named else 'class rank'} ({most:,} to {least:,} training examples)"
    panel.x(label, (0, len(names)))
    panel.ax.update_datalim([(-0.25, 0), (len(names) - 0.75, 0)])
    if named:
        names = shortened(names, 16)
        upright = len(names) * (max(map(len, names)) + 1) <= panel.letters
        slant: dict[str, Any] = {} if upright else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        name_ticks(panel.ax.xaxis, range(len(names)), names, **slant)


def _draw_classes(panel: Panel, view: ResultView, name: str, styles: list[dict[str, Any]]) -> None:
    table = mean_and_sd(view.data[name], "group")
    x = np.arange(view.data.sizes["class"])
    means, sds = (table[column].to_numpy().reshape(-1, len(x)) for column in table)
    for mean, sd, style in zip(means, sds, styles, strict=True):
        if len(x) <= _MAX_JOINED_CLASSES:
            panel.ax.plot(x, mean, **style)
            panel.spread(x, mean, sd, style["color"], len(means))
        elif _is_ranked(view):
            if len(means) <= _MAX_DOTTED_GROUPS:
                faint = dots(means.size, alpha=0.2, zorder=1)
                panel.ax.scatter(x, mean, color=style["color"], marker=style["marker"], **faint)
            bins = np.array_split(x, _BINS)
            panel.ax.plot([own.mean() for own in bins], [mean_of_defined(mean[own]) for own in bins], **style)
            panel.facts.append(f"lines: means in {_BINS} bins")
        else:  # Without training counts the order is arbitrary, so the classes are not joined.
            panel.ax.scatter(x, mean, color=style["color"], marker=style["marker"], **dots(means.size))


def confusion(
    result: Result,
    *,
    split: str | None = None,
    pooling: PoolingLike | None = None,
    ensemble: str | None = None,
    top: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the most often confused pairs of classes as bars, each with its share of the true class.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `confusion`.
    split : str, optional
        The split to draw.
    pooling : str or Pooling, optional
        The pooling to draw. The default is the one that `predict` would use.
    ensemble : str, optional
        The ensemble to draw. The default is ``all``.
    top : int, optional
        The number of pairs. The default is 20, or as many as can be named.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> ax = ed.plot.confusion(ed.confusion(ed.demo_store(), splits="test"), top=5)
    """
    view = ResultView(result, "confusion", "ed.confusion(store)")
    view.keep("count")
    view.pick_split(split)
    view.pick("ensemble", ensemble, "all")
    pooling = view.pick("pooling", pooling, view.data.attrs.get("default_pooling", "logit"))
    view.span("class", "predicted")
    top = None if top is None else checked_count("top", top)

    panel, counts = Panel(view, ax), view["count"]
    panel.x("weight of the examples" if view.is_on_split("sample_weight") else "examples", POSITIVE)
    if np.isnan(counts).all():
        return panel.empty()
    rows, columns = confused_pairs(counts, view["class"], view["predicted"], counts.size)
    if not (found := len(rows)):
        return panel.empty("There are no mistakes.")
    everything, shown = counts[rows, columns].sum(), top or min(_DEFAULT_PAIRS, rows_that_fit(panel))
    rows, columns = rows[:shown], columns[:shown]
    values, y = counts[rows, columns], np.arange(len(rows))[::-1]
    if len(rows) < found:
        panel.facts.append(f"{len(rows):,} of {found:,} pairs, {values.sum() / everything:.0%} of mistakes")
    bars = panel.ax.barh(y, values, color=view.styles.colour(pooling), height=0.7)
    if has_every_prediction(view.data["count"]):
        shares = [f"{100 * share:.3g}%" for share in values / counts[rows].sum(1)]
        panel.ax.bar_label(bars, shares, padding=2, size=panel.font_size("x-small"))
        panel.ax.update_datalim([(1.2 * values.max(), 0)], updatey=False)
        panel.facts.append("% of the class")
    names = shortened([*view["class"][rows], *view["predicted"][columns]], max(panel.letters // 4, 12))
    name_ticks(panel.ax.yaxis, y, [f"{a} → {b}" for a, b in zip(names, names[len(rows) :], strict=False)])
    panel.ax.set_ylabel("label → prediction")
    panel.ax.set_ylim(-0.6, len(rows) - 0.4)
    return panel.finish()
