"""Figures of results. Each function draws one panel on `ax`, or on a new figure, and returns the Axes.

`split`, `metric`, `pooling` and `ensemble` pick one of several, and the title says which. `by` names
coordinates of the ensembles, such as meta columns, whose values are drawn apart. A `Metric` or a
`Pooling` may stand in place of its name.
"""

from ensemble_diag.plot.classes import class_disagreement, class_diversity
from ensemble_diag.plot.confidence import reliability, risk_coverage
from ensemble_diag.plot.costs import frontier
from ensemble_diag.plot.errors import confusion, mistakes
from ensemble_diag.plot.gamma import gamma_curve
from ensemble_diag.plot.guarantees import abstention, coverage
from ensemble_diag.plot.novelty import detection
from ensemble_diag.plot.pairs import heat_map
from ensemble_diag.plot.power import power_curve
from ensemble_diag.plot.probit import accuracy_line
from ensemble_diag.plot.ranking import contributions, leaderboard
from ensemble_diag.plot.rows import decomposition, intervals
from ensemble_diag.plot.scatters import gap_scatter, pooling_scatter, tradeoff
from ensemble_diag.plot.sizes import size_curve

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
