"""Diagnose classifier ensembles from their saved predictions."""

from importlib.metadata import version as _version

from ensemble_diag import ensembles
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
from ensemble_diag.analysis.tables import summary
from ensemble_diag.demo import demo_store
from ensemble_diag.ensembles import Ensembles
from ensemble_diag.store import LogitStore, open_store

__version__ = _version("ensemble-diag")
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
