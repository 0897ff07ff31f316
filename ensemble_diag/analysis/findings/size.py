"""How many members are enough, when they are picked at random."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag.analysis.core.seed_noise import of_sampled_subsets
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.findings.estimates import SHARE_OF_LOSS, Change, Changes
from ensemble_diag.analysis.findings.examples import (
    changes,
    ensemble_scores,
    mean_scores,
    member_scores,
    pooled,
)
from ensemble_diag.analysis.findings.scope import MEASURES, Lack, Scope

ENOUGH = 0.9  # of the fall in NLL from one model to all
_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
_DRAWS = 40


@dataclass(frozen=True)
class Size:
    enough: int  # read off the fit split
    means: pd.DataFrame  # accuracy and nll by size
    whole_gain: Change  # in NLL, from one model to all
    shortfall: Changes  # of ensembles of `enough`, from that of all
    last_step: Change  # in NLL, from the size before to all
    result: xr.Dataset

    def share(self, size: int) -> float:
        """Of the whole gain."""
        return (self.means["nll"][size] - self.whole_gain.before) / self.whole_gain.value


def find(scope: Scope) -> Size | Lack:
    if lack := scope.lack(Lack.THIRD_MODEL, Lack.LABELS):
        return lack
    sizes = [*(size for size in _SIZES if size < scope.n_models), scope.n_models]
    draws = {size: _subsets(scope.n_models, size) for size in sizes}
    result = evaluate(
        scope.store,
        [members for size in sizes for members in draws[size]],
        splits=[scope.fit.name, scope.reference.name],
        metrics=MEASURES,
        **scope.machine,
    )
    nll = _means(result, scope.fit.name, scope.pooling)["nll"]
    excess = nll - nll[scope.n_models]
    enough = int((excess <= max((1 - ENOUGH) * excess[1], SHARE_OF_LOSS * nll[scope.n_models])).idxmax())

    everyone = ensemble_scores(scope, scope.pooling)

    def from_all(size: int, name: str, sign: int) -> Change:
        scores = result[name].sel(split=scope.reference.name, pooling=scope.pooling)
        drawn = of_sampled_subsets(draws[size], scores.values[result["size"].values == size], scope.n_models)
        after, before = (by_size[size][name], everyone[name])[::sign]
        return Change.paired(name, after, before, scope.design, drawn)

    by_size = {size: mean_scores(scope, pooled(draws[size], scope.pooling)) for size in {enough, sizes[-2]}}
    return Size(
        enough,
        _means(result, scope.reference.name, scope.pooling),
        changes(scope, everyone, member_scores(scope))["nll"],
        {name: from_all(enough, name, 1) for name in MEASURES},
        from_all(sizes[-2], "nll", -1),
        result.sel(split=[scope.reference.name]),
    )


def _subsets(n_models: int, size: int) -> list[np.ndarray]:
    """Each model is in equally many, so that no size looks better for drawing the better models."""
    if math.comb(n_models, size) <= max(_DRAWS, n_models):
        return [np.array(members) for members in combinations(range(n_models), size)]
    rng = np.random.default_rng(size)
    windows = (np.arange(n_models)[:, None] + np.arange(size)) % n_models
    return [row for _ in range(math.ceil(_DRAWS / n_models)) for row in rng.permutation(n_models)[windows]]


def _means(result: xr.Dataset, split: str, pooling: str) -> pd.DataFrame:
    table = result.sel(split=split, pooling=pooling).to_dataframe()
    return table.groupby("size")[["accuracy", "nll"]].mean()
