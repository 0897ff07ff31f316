"""Diagnose classifier ensembles from their saved predictions."""

from importlib.metadata import version as _version

from ensemble_diag import ensembles
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.prediction import predict
from ensemble_diag.analysis.tables import summary
from ensemble_diag.demo import demo_store
from ensemble_diag.ensembles import Ensembles
from ensemble_diag.store import LogitStore, open_store

__version__ = _version("ensemble-diag")
__all__ = [
    "Ensembles",
    "LogitStore",
    "decompose",
    "demo_store",
    "ensembles",
    "evaluate",
    "open_store",
    "predict",
    "summary",
]
