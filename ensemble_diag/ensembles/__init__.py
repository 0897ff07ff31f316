"""Which models go together, and with what weights."""

from ensemble_diag.ensembles.builders import binned, families, heterogeneous, sample, subsets
from ensemble_diag.ensembles.collection import Ensembles

__all__ = ["Ensembles", "binned", "families", "heterogeneous", "sample", "subsets"]
