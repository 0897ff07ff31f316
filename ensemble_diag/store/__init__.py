"""The store of logits, in memory or on disk. Input is checked once, as it is added.

Only `LogitStore` and `open_store` are public. The other names are for use within the package.
"""

from ensemble_diag.records import SplitData
from ensemble_diag.store.access import StoreLike, accuracies, as_store, split_data
from ensemble_diag.store.families import family_ids
from ensemble_diag.store.logit_store import LogitStore, open_store

__all__ = [
    "LogitStore",
    "SplitData",
    "StoreLike",
    "accuracies",
    "as_store",
    "family_ids",
    "open_store",
    "split_data",
]
