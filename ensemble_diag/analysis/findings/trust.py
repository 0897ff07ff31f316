"""When the recipe can be trusted. Thresholds are fitted on half of the reference, and tried on the rest."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.abstention import abstain
from ensemble_diag.analysis.core.folds import cut
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import FEW
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.analysis.prediction_sets import conformal
from ensemble_diag.store.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT

_LEVELS = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005)
_SHOWN = 3


class Refusing(NamedTuple):
    max_error: float
    answered: float
    error: float


class Sets(NamedTuple):
    alpha: float
    coverage: float
    size: float


@dataclass(frozen=True)
class Trust:
    error: float  # with every example answered
    refusing: list[Refusing]
    sets: list[Sets]
    curves: xr.Dataset
    n_fitted: int


def find(scope: Scope, blend: Blend | Lack) -> Trust | Lack:
    if isinstance(blend, Lack):
        return blend
    if scope.reference.n_examples < 2 * FEW or scope.design.n_units < 2:
        return Lack.HALVES
    half_of = cut(scope.reference, 2, seed=0)
    store, error = blend.as_store(val=half_of == 0, test=half_of == 1), 1 - blend.scores["accuracy"].value
    # Thresholds are fitted as if examples were alike, and the page says where that voids the guarantee.
    for split, special in {"val": (GROUPS, OWN_FOLDS, SAMPLE_WEIGHT), "test": (GROUPS, OWN_FOLDS)}.items():
        if names := [name for name in special if name in scope.reference.columns]:
            store.drop_columns(split, names)
    levels = [level for level in _LEVELS if level < 0.8 * error][:_SHOWN] or [_LEVELS[-1]]
    options: dict[str, Any] = {"fit": "val", "splits": "test", "poolings": "logit"} | scope.local
    size = int(np.sum(half_of == 0))
    with warnings_to(lambda _: None):  # of too few examples, which the numbers show
        refusing = [
            _values(abstain(store, max_error=level, **options), "answered", "error") for level in levels
        ]
        sets = {
            level: _values(conformal(store, alpha=level, **options), "coverage", "set_size")
            for level in levels
            if level * (size + 1) >= 1
        }
    return Trust(
        error,
        [Refusing(level, *values) for level, values in zip(levels, refusing, strict=True)],
        [Sets(level, *values) for level, values in sets.items()],
        blend.curves,
        size,
    )


def _values(result: xr.Dataset, first: str, second: str) -> tuple[float, float]:
    return result[first].item(), result[second].item()
