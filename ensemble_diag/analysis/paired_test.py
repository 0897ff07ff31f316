"""`mcnemar`: the exact test of logit against prob accuracy."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.analysis.core.context import AnalysisContext, Names, examples_of
from ensemble_diag.analysis.core.design import Design, described, value_and_variance
from ensemble_diag.analysis.core.inference import LEVEL, Evidence, exact_p_value, interval
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import LOGIT, PROB
from ensemble_diag.store import SplitData, StoreLike


def mcnemar(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Count the examples that only one pooling gets right, and test the counts against a fair coin.

    The arguments are those of `evaluate`. The result has ``logit_only``, ``prob_only`` and the exact
    two-sided ``p_value``, by split and ensemble. It covers the choice of examples, not retraining.

    The exact test needs independent examples. If the examples turn out to be clustered, the p-value is that
    of a t-test over the clusters wherever this is larger, and the attribute ``clusters`` names them. For a
    recipe, or a split with groups or weights, use `compare` with `metrics="accuracy"`.

    Where members have exact zeros and a significant result depends on the floor under them, as in `compare`,
    ``floor_decides`` is true and ``p_value`` is the largest at any of the floors.
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    if context.served:
        raise ValueError(
            f"mcnemar tests logit against prob pooling, and a recipe ({context.served.listed}) has a "
            f"pooling of its own. Use compare with {option('baseline')} and {option('metrics', 'accuracy')}."
        )
    if unfit := [
        split.name for split in context.splits if split.weights is not None or not Design.of(split).is_simple
    ]:
        raise ValueError(
            f"McNemar's test needs independent examples that count alike, and {listing(unfit)} has groups or "
            f"sample weights. Use compare with {option('metrics', 'accuracy')}, which allows for both."
        )
    counts = np.array([_tested(context, split) for split in context.splits]).swapaxes(0, 1)
    found = dict(zip(("logit_only", "prob_only", "p_value"), counts, strict=True))
    attrs = described(context.splits, intervals=True)
    if any(floored := [context.under_other_floors(split) for split in context.splits]):
        logit, prob, p_value = counts
        highest = p_value.copy()
        for place, versions in enumerate(floored):
            for other in (_tested(context, split) for split in versions):
                agrees = (other[0] - other[1]) * (logit[place] - prob[place]) > 0
                highest[place] = np.maximum(highest[place], np.where(agrees, other[2], 1))
        decided = (p_value < LEVEL) & (highest >= LEVEL)
        found |= {"p_value": np.where(decided, highest, p_value), "floor_decides": decided}
        attrs |= context.floor_attrs(decided)
    return context.result({name: (("split", "ensemble"), values) for name, values in found.items()}, attrs)


def _tested(context: AnalysisContext, split: SplitData) -> np.ndarray:
    """The two counts and the p-value, each by ensemble."""
    found, rows = np.full((3, len(context.ensembles)), np.nan), context.ensembles.within(split.present)
    if split.labels is not None and len(rows):
        pairs = context.ensembles.take(rows).under([LOGIT, PROB])
        finish = partial(_test_pairs, Design.for_intervals(split))
        job = Score(examples_of(split), Needs.PREDICTIONS, finish, run_length=2, copies=2)
        found[:, rows] = sweep(split, pairs, job, context.resources, split.name)["counts"].T
    return found


def _test_pairs(design: Design, outcomes: Outcomes) -> Arrays:
    """Return both counts and the p-value for each pair of consecutive predictors."""
    right = outcomes.predictions == outcomes.examples.labels
    first, second = right[0::2], right[1::2]
    counts = (first > second).sum(1), (second > first).sum(1)
    p_values = exact_p_value(*counts)
    if design.groups is not None:
        samples = np.array([design.samples_of_mean(1.0 * a - b) for a, b in zip(first, second, strict=True)])
        evidence = Evidence(*value_and_variance(samples), design.freedom)
        p_values = np.maximum(p_values, interval(evidence, True, design.effective_size)["p_value"])
    return {"counts": np.column_stack([*counts, p_values])}
