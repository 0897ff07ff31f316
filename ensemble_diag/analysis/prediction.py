"""`predict`: one ensemble's pooled probabilities."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.analysis.core.context import example_coords
from ensemble_diag.analysis.core.served import Members
from ensemble_diag.analysis.core.trial import try_poolings
from ensemble_diag.engine.jobs import Predict
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.resolved import one_ensemble, resolve
from ensemble_diag.poolings import Pooling, PoolingLike, checked_pooling
from ensemble_diag.recipes import labelled
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import LogitStore, StoreLike, as_store
from ensemble_diag.store.default_splits import chosen_split
from ensemble_diag.store.floors import default_pooling


def predict(
    store: StoreLike,
    members: Members = None,
    *,
    pooling: PoolingLike | None = None,
    split: str | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
) -> xr.DataArray:
    """Pool some models into probabilities.

    Parameters
    ----------
    store, n_jobs, memory
        As for `evaluate`.
    members
        Names or positions, a dict of name to weight, or a `Recipe`. By default every model of the store.
    pooling
        ``logit``, ``prob``, ``median`` or a `Pooling`. A recipe has its own. The default is ``logit``, or
        ``prob`` if a member gives probabilities of exactly zero on any split, as trees and nearest
        neighbours do. Classes that all members mask, such as padding, do not count as zeros.
    split
        By default ``test``, or the only split.

    Returns
    -------
    xarray.DataArray
        Float64 probabilities over example and class, with the examples' ids and the classes' names.
        The attribute ``pooling`` names the pooling that was used.
    """
    resources = Resources.checked(n_jobs, memory)
    if isinstance(members, Recipe):
        if pooling is not None:
            raise ValueError(f"A recipe has its own pooling. Leave out {option('pooling')}.")
        return labelled.of_store(members, store, split, resources.memory, in_store_order=True)
    if pooling in ("single", "vote"):
        raise ValueError(f"{option('pooling', pooling)} has no pooled probabilities. Use 'logit' or 'prob'.")
    chosen = None if pooling is None else checked_pooling(pooling)
    logs = _pooled_log_probs(as_store(store), members, chosen, split, resources)
    np.exp(logs.values, out=logs.values)
    return logs


def _pooled_log_probs(
    store: LogitStore, members: Any, pooling: Pooling | None, split: str | None, resources: Resources
) -> xr.DataArray:
    data = chosen_split(store, split)
    resolved = resolve(store, one_ensemble(store, members))
    if len(missing := resolved.predictors.models[~data.present[resolved.predictors.models]]):
        raise ValueError(
            f"Split {data.name!r} has no predictions of {listing(resolved.meta.index[missing])}. "
            f"Add them, or leave them out of {option('members')}."
        )
    pooling = pooling or default_pooling(store, resolved.predictors.models)
    try_poolings(data, resolved.predictors, [pooling])
    predictor = resolved.predictors.under([pooling])
    log_probs = sweep(data, predictor, Predict(), resources, data.name)["log_probs"][0]
    return xr.DataArray(
        log_probs,
        dims=("example", "class"),
        coords={**example_coords([data]), "class": store.classes},
        name="probability",
        attrs={"split": data.name, "pooling": pooling.name, "members": resolved.coords()["members"][1][0]},
    )
