"""Build ensembles, which say which models to combine and with what weights."""

from ensemble_diag.ensembles.builders import binned, families, heterogeneous, sample, subsets
from ensemble_diag.ensembles.collection import Ensembles

__all__ = ["Ensembles", "binned", "families", "heterogeneous", "sample", "subsets"]
