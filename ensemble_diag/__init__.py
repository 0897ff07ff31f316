"""Diagnose classifier ensembles from their saved predictions."""

import importlib.metadata as _metadata
import typing as _typing
from importlib import import_module as _import_module

from ensemble_diag import ensembles
from ensemble_diag.analysis.tables import summary
from ensemble_diag.demo import demo_store
from ensemble_diag.ensembles import Ensembles
from ensemble_diag.store import LogitStore, open_store

if _typing.TYPE_CHECKING:
    from ensemble_diag.analysis.calibration import calibrate
    from ensemble_diag.analysis.comparison import compare
    from ensemble_diag.analysis.confidence import curves
    from ensemble_diag.analysis.decomposition import decompose
    from ensemble_diag.analysis.disagreement import diversity, pairwise
    from ensemble_diag.analysis.distribution_shift import shift
    from ensemble_diag.analysis.evaluation import evaluate
    from ensemble_diag.analysis.lines import scatter_fit
    from ensemble_diag.analysis.paired_test import mcnemar
    from ensemble_diag.analysis.prediction import predict
    from ensemble_diag.analysis.recipe import Recipe
    from ensemble_diag.analysis.selection import select

__version__ = _metadata.version("ensemble-diag")
__all__ = [
    "Ensembles",
    "LogitStore",
    "Recipe",
    "calibrate",
    "compare",
    "curves",
    "decompose",
    "demo_store",
    "diversity",
    "ensembles",
    "evaluate",
    "mcnemar",
    "open_store",
    "pairwise",
    "predict",
    "scatter_fit",
    "select",
    "shift",
    "summary",
]

# These bring numba with them, which would add half again to the time of an import.
_ON_FIRST_USE = {
    "calibrate": "calibration",
    "compare": "comparison",
    "curves": "confidence",
    "decompose": "decomposition",
    "diversity": "disagreement",
    "pairwise": "disagreement",
    "shift": "distribution_shift",
    "evaluate": "evaluation",
    "scatter_fit": "lines",
    "mcnemar": "paired_test",
    "predict": "prediction",
    "Recipe": "recipe",
    "select": "selection",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # or a type checker would take any misspelt name for real

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.analysis.{_ON_FIRST_USE[name]}"), name)
