"""Diagnose classifier ensembles from their saved predictions."""

import importlib.metadata as _metadata
import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from ensemble_diag import ensembles, plot
    from ensemble_diag.analysis.abstention import abstain
    from ensemble_diag.analysis.calibration import calibrate
    from ensemble_diag.analysis.comparison import compare
    from ensemble_diag.analysis.confidence import curves
    from ensemble_diag.analysis.confusion_matrix import confusion
    from ensemble_diag.analysis.contribution import contributions
    from ensemble_diag.analysis.core.user_metric import Metric
    from ensemble_diag.analysis.decomposition import decompose
    from ensemble_diag.analysis.detection import detect
    from ensemble_diag.analysis.disagreement import diversity, pairwise
    from ensemble_diag.analysis.distribution_shift import shift
    from ensemble_diag.analysis.evaluation import evaluate
    from ensemble_diag.analysis.frontiers import frontier
    from ensemble_diag.analysis.inspection import inspect
    from ensemble_diag.analysis.lines import scatter_fit
    from ensemble_diag.analysis.paired_test import mcnemar
    from ensemble_diag.analysis.prediction import predict
    from ensemble_diag.analysis.prediction_sets import conformal
    from ensemble_diag.analysis.ranking import leaderboard
    from ensemble_diag.analysis.selection import select
    from ensemble_diag.analysis.tables.summaries import summary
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
    "Metric": "analysis.core.user_metric",
    "Pooling": "poolings",
    "demo_store": "demo",
    "summary": "analysis.tables.summaries",
    "calibrate": "analysis.calibration",
    "conformal": "analysis.prediction_sets",
    "abstain": "analysis.abstention",
    "compare": "analysis.comparison",
    "contributions": "analysis.contribution",
    "leaderboard": "analysis.ranking",
    "frontier": "analysis.frontiers",
    "confusion": "analysis.confusion_matrix",
    "inspect": "analysis.inspection",
    "detect": "analysis.detection",
    "curves": "analysis.confidence",
    "decompose": "analysis.decomposition",
    "diversity": "analysis.disagreement",
    "pairwise": "analysis.disagreement",
    "shift": "analysis.distribution_shift",
    "evaluate": "analysis.evaluation",
    "scatter_fit": "analysis.lines",
    "mcnemar": "analysis.paired_test",
    "predict": "analysis.prediction",
    "Recipe": "recipes",
    "select": "analysis.selection",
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
