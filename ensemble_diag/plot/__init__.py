"""Figures of results. Each function draws one panel on `ax`, or on a new figure, and returns the Axes.

`split`, `metric`, `pooling` and `ensemble` pick one of several, and the title says which. `by` names
coordinates of the ensembles, such as meta columns, whose values are drawn apart. A `Metric` or a
`Pooling` may stand in place of its name.

A function shows nothing, saves nothing and changes none of matplotlib's settings. A new figure is pyplot's,
so in a thread pass an `ax` from `matplotlib.figure.Figure().subplots()`. A result may be narrowed with `.sel`
or merged beforehand, and `by` may name `size` or a coordinate that you add.

- **Defaults** are the split `test`, the metric `accuracy` (in `power_curve`, `nll`), the pooling `prob` and
  the ensemble `all`, or else the result's first. `metric="error"` is 1 - accuracy, except in `intervals`.
- **Colours.** `logit` is blue, `prob` vermilion, `single` grey, `vote` green and `median` pink. Other
  poolings take spare colours, or a scale if there are more than five. Twelve groups get a colour and a marker
  of their own, and the rest share a faint look. With more than seven, the legend moves beside the axes and
  there are no bands; in a scatter, that many numbers give a colour scale.
- **Bands** are one standard deviation over ensembles, and not a confidence interval.
- **Crowds.** Rows too many to name are sorted by value, and long names lose a part that they can spare. Past
  2,000 points, marks are drawn as pixels even in an SVG or a PDF.
- **NaN.** Ensembles without values are left out, and the title counts them.
"""

from ensemble_diag.plot.curves import class_disagreement, class_diversity, frontier, power_curve, size_curve
from ensemble_diag.plot.rows import contributions, decomposition, heat_map, intervals, leaderboard
from ensemble_diag.plot.scatters import accuracy_line, gamma_curve, gap_scatter, pooling_scatter, tradeoff
from ensemble_diag.plot.uncertainty import (
    abstention,
    confusion,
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
    "reliability",
    "risk_coverage",
    "size_curve",
    "tradeoff",
]
