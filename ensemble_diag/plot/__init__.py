"""Figures of results. Each function draws one panel on `ax`, or on a new figure, and returns the Axes.

The functions do not show or save the figure, and they change none of matplotlib's settings. A new figure
belongs to pyplot, so in a thread pass an `ax` from `matplotlib.figure.Figure().subplots()`. You can narrow a
result with `.sel`, or merge several, before you draw it.

- **Choosing what to draw.** `split`, `metric`, `pooling` and `ensemble` each select one value, which the
  title names. The defaults are the split `test`, the metric `accuracy` (`nll` in `power_curve`), the pooling
  `prob` and the ensemble `all`, or else the first in the result. `metric="error"` is 1 - accuracy, except in
  `intervals`. A `Metric` or a `Pooling` may be given in place of its name.
- **Groups.** `by` names coordinates of the ensembles, such as meta columns, `size` or one that you add. Up
  to twelve groups get their own colour and marker, and the rest are drawn faintly. With more than seven
  groups the legend moves beside the axes and bands are left out, and a scatter plot of a numeric coordinate
  uses a colour scale.
- **Colours.** `logit` is blue, `prob` vermilion, `single` grey, `vote` green and `median` pink. Other
  poolings take spare colours, or a colour scale if there are more than five.
- **Bands** show one standard deviation over ensembles. They are not confidence intervals.
- **Large results.** If there are too many rows to name, they are sorted by value. Long names are shortened.
  More than 2,000 points are rasterised, even in an SVG or a PDF.
- **NaN.** Ensembles without values are left out, and the title counts them.
"""

from ensemble_diag.plot.classes import class_disagreement, class_diversity, confusion
from ensemble_diag.plot.curves import frontier, gamma_curve, power_curve, size_curve
from ensemble_diag.plot.operating_point import precision_recall, roc
from ensemble_diag.plot.rows import contributions, decomposition, heat_map, intervals, leaderboard
from ensemble_diag.plot.scatters import accuracy_line, gap_scatter, pooling_scatter, tradeoff
from ensemble_diag.plot.uncertainty import (
    abstention,
    coverage,
    detection,
    mistakes,
    reliability,
    risk_coverage,
)

__all__ = [
    "abstention",
    "accuracy_line",
    "class_disagreement",
    "class_diversity",
    "confusion",
    "contributions",
    "coverage",
    "decomposition",
    "detection",
    "frontier",
    "gamma_curve",
    "gap_scatter",
    "heat_map",
    "intervals",
    "leaderboard",
    "mistakes",
    "pooling_scatter",
    "power_curve",
    "precision_recall",
    "reliability",
    "risk_coverage",
    "roc",
    "size_curve",
    "tradeoff",
]
