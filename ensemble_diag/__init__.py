"""Diagnose classifier ensembles from their saved predictions."""

import importlib.metadata as _metadata
import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from ensemble_diag import ensembles, plot
    from ensemble_diag.analysis.calibration import calibrate, curves
    from ensemble_diag.analysis.comparison import compare, mcnemar
    from ensemble_diag.analysis.decomposition import decompose
    from ensemble_diag.analysis.disagreement import diversity, pairwise
    from ensemble_diag.analysis.distribution_shift import scatter_fit, shift
    from ensemble_diag.analysis.evaluation import evaluate, predict
    from ensemble_diag.analysis.metrics import Metric
    from ensemble_diag.analysis.mistakes import confusion, inspect
    from ensemble_diag.analysis.ood import detect
    from ensemble_diag.analysis.ranking import contributions, leaderboard
    from ensemble_diag.analysis.summaries import summary
    from ensemble_diag.analysis.thresholds import abstain, conformal
    from ensemble_diag.blending.selection import frontier, select
    from ensemble_diag.demo import demo_store
    from ensemble_diag.ensembles import Ensembles
    from ensemble_diag.poolings import Pooling
    from ensemble_diag.recipes import Recipe
    from ensemble_diag.reporting.page import report
    from ensemble_diag.store import LogitStore, open_store

__version__ = _metadata.version("ensemble-diag")
__all__ = [
    "Ensembles",
    "LogitStore",
    "Metric",
    "Pooling",
    "Recipe",
    "abstain",
    "calibrate",
    "compare",
    "conformal",
    "confusion",
    "contributions",
    "curves",
    "decompose",
    "demo_store",
    "detect",
    "diversity",
    "ensembles",
    "evaluate",
    "frontier",
    "inspect",
    "leaderboard",
    "mcnemar",
    "open_store",
    "pairwise",
    "plot",
    "predict",
    "report",
    "scatter_fit",
    "select",
    "shift",
    "summary",
]

# Nothing is imported before it is used, so that a service can apply a recipe with NumPy alone.
_ON_FIRST_USE = {
    "Ensembles": "ensembles",
    "LogitStore": "store",
    "open_store": "store",
    "Metric": "analysis.metrics",
    "Pooling": "poolings",
    "demo_store": "demo",
    "summary": "analysis.summaries",
    "calibrate": "analysis.calibration",
    "conformal": "analysis.thresholds",
    "abstain": "analysis.thresholds",
    "compare": "analysis.comparison",
    "contributions": "analysis.ranking",
    "leaderboard": "analysis.ranking",
    "frontier": "blending.selection",
    "confusion": "analysis.mistakes",
    "inspect": "analysis.mistakes",
    "detect": "analysis.ood",
    "curves": "analysis.calibration",
    "decompose": "analysis.decomposition",
    "diversity": "analysis.disagreement",
    "pairwise": "analysis.disagreement",
    "shift": "analysis.distribution_shift",
    "evaluate": "analysis.evaluation",
    "scatter_fit": "analysis.distribution_shift",
    "mcnemar": "analysis.comparison",
    "predict": "analysis.evaluation",
    "Recipe": "recipes",
    "select": "blending.selection",
    "report": "reporting.page",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # or a type checker would take any misspelt name for real

    def __getattr__(name: str) -> object:
        if name in ("ensembles", "plot"):
            return _import_module(f"{__name__}.{name}")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
