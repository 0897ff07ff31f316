"""ROC and precision-recall plots, which mark the point at which a two-class predictor operates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.results import Result, ResultView
from ensemble_diag.plot.style import DASHES, GUIDE, MAX_BANDED_GROUPS, group_colour, shortened


def roc(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot recall against the false positive rate. A predictor no better than chance lies on the diagonal.

    A ring marks the operating point: that of a recipe's threshold or cost matrix, or else that of predicting
    the most probable class.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `operating_curves`.
    split : str, optional
        The split to draw.
    ensemble : str, optional
        The one ensemble or recipe to draw. By default they are overlaid, up to the first seven.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8]}, [0, 0, 1, 1])
    >>> ax = ed.plot.roc(ed.operating_curves(store))
    """
    view = _view(result, "roc", "false_positive_rate", split, ensemble)
    panel = Panel(view, ax)
    panel.x("false positive rate", SHARE)
    panel.y(_of_positive_class("recall", view), SHARE)
    if not _draw_curves(panel, view, "false_positive_rate", "recall"):
        return panel.empty()
    panel.ax.plot([0, 1], [0, 1], **GUIDE)
    return panel.finish()


def precision_recall(
    result: Result, *, split: str | None = None, ensemble: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot precision against recall. It shows more than the ROC curve does when positives are rare.

    A ring marks the operating point: that of a recipe's threshold or cost matrix, or else that of predicting
    the most probable class.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `operating_curves`.
    split : str, optional
        The split to draw.
    ensemble : str, optional
        The one ensemble or recipe to draw. By default they are overlaid, up to the first seven.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that were drawn on.

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8]}, [0, 0, 1, 1])
    >>> ax = ed.plot.precision_recall(ed.operating_curves(store))
    """
    view = _view(result, "precision_recall", "precision", split, ensemble)
    panel = Panel(view, ax)
    panel.x(_of_positive_class("recall", view), SHARE)
    panel.y("precision", SHARE)
    if not _draw_curves(panel, view, "recall", "precision"):
        return panel.empty()
    panel.ax.update_datalim([(0, 0), (1, 1)])
    return panel.finish()


def _view(result: Result, plot: str, rate: str, split: str | None, ensemble: str | None) -> ResultView:
    """Narrow the result to the curves of `rate`, on one split."""
    view = ResultView(result, plot, "ed.operating_curves(store)")
    view.keep(rate, "operating_recall", f"operating_{rate}")
    view.pick_split(split)
    if ensemble is not None or len(view.labels("ensemble")) == 1:
        view.pick("ensemble", ensemble, "")
    view.span("ensemble", "pooling", "recall")
    view.drop_undefined("ensemble", rate)
    if (count := view.data.sizes["ensemble"]) > MAX_BANDED_GROUPS:
        view.facts.append(f"the first {MAX_BANDED_GROUPS} of {count:,} ensembles")
        view.data = view.data.isel(ensemble=slice(MAX_BANDED_GROUPS))
    return view


def _of_positive_class(rate: str, view: ResultView) -> str:
    name = view.data.attrs.get("positive_class")
    return rate if name is None else f"{rate} of {shortened([name])[0]!r}"


def _draw_curves(panel: Panel, view: ResultView, x_rate: str, y_rate: str) -> bool:
    """Draw every curve with its operating point, and return whether there was one."""
    rate = y_rate if x_rate == "recall" else x_rate
    names, poolings = view.labels("ensemble"), view.poolings(rate)
    for number, name in enumerate(shortened(names)):
        for kind, (pooling, label) in enumerate(poolings.items()):
            own = view.data.isel(ensemble=number).sel(pooling=pooling)
            if own[rate].isnull().all():
                continue
            x, y = own[x_rate].values, own[y_rate].values
            if rate == "false_positive_rate":
                x, y = np.r_[0, x, 1], np.r_[0, y, 1]
            look = view.styles.line(pooling)
            if len(names) > 1:
                # Recipes that differ only in their rule share a curve, so each is thinner than the last.
                width = 1 + 2 * (1 - number / (len(names) - 1))
                look = {"color": group_colour(number), "linewidth": width}
                if len(poolings) > 1:
                    look["linestyle"] = DASHES[kind % len(DASHES)]
                label = f"{name}, {label}" if len(poolings) > 1 else name
            (line,) = panel.ax.plot(x, y, **look)
            point = [own[f"operating_{each}"].values[0] for each in (x_rate, y_rate)]
            _mark(panel, line, label, point, is_overlay=len(names) > 1)
    return bool(poolings)


def _mark(panel: Panel, line: Line2D, label: str, point: list[float], *, is_overlay: bool) -> None:
    """Draw a curve's operating point, and name both in the legend. In an overlay they share an entry."""
    if not np.isfinite(point).all():
        panel.key(line, label)
        return
    x, y = point
    (ring,) = panel.ax.plot(x, y, "o", color=line.get_color(), markersize=7, mfc="white", mew=1.6, zorder=3)
    if is_overlay:
        panel.key((line, ring), f"{label} at ({x:.3g}, {y:.3g})")
    else:
        panel.key(line, label)
        panel.key(ring, f"operates at ({x:.3g}, {y:.3g})")
