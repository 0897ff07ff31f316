"""ROC and precision-recall plots, which mark the point at which a two-class predictor operates."""

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag.plot.panel import SHARE, Panel
from ensemble_diag.plot.results import Result, ResultView
from ensemble_diag.plot.style import GUIDE, shortened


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
        The ensemble to draw. The default is ``all``, or else the first.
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
    if not (poolings := view.poolings("false_positive_rate")):
        return panel.empty()
    for pooling, label in poolings.items():
        own = view.data.sel(pooling=pooling)
        x, y = np.r_[0, own["false_positive_rate"], 1], np.r_[0, own["recall"], 1]
        panel.key(panel.ax.plot(x, y, **view.styles.line(pooling))[0], label)
        _mark(panel, view, pooling, "false_positive_rate", "recall")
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
        The ensemble to draw. The default is ``all``, or else the first.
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
    if not (poolings := view.poolings("precision")):
        return panel.empty()
    for pooling, label in poolings.items():
        precision = view.data["precision"].sel(pooling=pooling).values
        panel.key(panel.ax.plot(view["recall"], precision, **view.styles.line(pooling))[0], label)
        _mark(panel, view, pooling, "recall", "precision")
    panel.ax.update_datalim([(0, 0), (1, 1)])
    return panel.finish()


def _view(result: Result, plot: str, rate: str, split: str | None, ensemble: str | None) -> ResultView:
    """Narrow the result to one ensemble's curves of `rate`, on one split."""
    view = ResultView(result, plot, "ed.operating_curves(store)")
    view.keep(rate, "operating_recall", f"operating_{rate}")
    view.pick_split(split)
    view.pick("ensemble", ensemble, "all")
    view.span("pooling", "recall")
    return view


def _of_positive_class(rate: str, view: ResultView) -> str:
    name = view.data.attrs.get("positive_class")
    return rate if name is None else f"{rate} of {shortened([name])[0]!r}"


def _mark(panel: Panel, view: ResultView, pooling: str, *rates: str) -> None:
    """Draw a pooling's operating point, and give its coordinates in the legend."""
    x, y = (view.data[f"operating_{rate}"].sel(pooling=pooling).values[0] for rate in rates)
    if np.isfinite([x, y]).all():
        colour = view.styles.colour(pooling)
        (ring,) = panel.ax.plot(x, y, "o", color=colour, markersize=7, mfc="white", mew=1.6, zorder=3)
        panel.key(ring, f"operates at ({x:.3g}, {y:.3g})")
