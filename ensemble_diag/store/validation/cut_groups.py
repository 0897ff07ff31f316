"""Folds must keep groups whole."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted
from ensemble_diag.store.records import GROUPS, OWN_FOLDS


def cut_groups(columns: Mapping[str, np.ndarray], split: str) -> str:
    """What is wrong with a split's folds, or "". Annotating warns of it, and a fit refuses."""
    if GROUPS not in columns or OWN_FOLDS not in columns:
        return ""
    n_folds = pd.Series(columns[OWN_FOLDS]).groupby(columns[GROUPS]).nunique()
    if not len(cut := n_folds.index[n_folds > 1]):
        return ""
    return (
        f"The folds of split {split!r} cut through {counted(len(cut), 'group')}, such as {str(cut[0])!r}. "
        "Scores from such folds are too good, and a fit refuses to use them. Give folds that keep each group "
        "whole; the groups will do as folds."
    )
