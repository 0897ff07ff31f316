"""`curves`: how well confidence tells right from wrong, bin by bin and example by example."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import option
from ensemble_diag.analysis.core.context import AnalysisContext, Names, examples_of
from ensemble_diag.analysis.core.scoring import Scores, ScoringPlan
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import EXAMPLES, UNCERTAINTY, WRONG
from ensemble_diag.poolings import SINGLE, Poolings
from ensemble_diag.store import SplitData, StoreLike

_BY_BIN, _BY_FRACTION = ("bin_count", "bin_confidence", "bin_accuracy"), ("risk", "oracle_accuracy")


def curves(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    fractions: Sequence[float] | np.ndarray | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Reliability bins, risk against coverage, and oracle-collaborative accuracy.

    Parameters
    ----------
    store, ensembles, splits, poolings, n_jobs, memory, client
        As for `evaluate`, but without ``vote``, which has no confidence.
    fractions
        Shares a of the N examples, each standing for ``floor(a N)`` of them. By default 0, 0.01, ... 1.

    Returns
    -------
    xarray.Dataset
        Over ``bin`` (the 15 of ``ece``, from ``bin_low`` to ``bin_high``): ``bin_count``, ``bin_confidence``
        and ``bin_accuracy``. Under ``single`` a bin pools the members' examples. Over ``fraction``: ``risk``,
        the error rate of the most confident examples, and ``oracle_accuracy``, the accuracy when the least
        confident count as right.

    Notes
    -----
    The curves need labels. Examples of equal confidence share their mistakes, so their order does not matter.
    An empty bin has a count of 0 and NaN for the rest, and the risk of no example is NaN. Under ``single``,
    ``risk``, ``oracle_accuracy`` and ``bin_count`` are means over the members. Places in a ranking are
    counted, here and in ``aurc``, so weights that are not whole numbers are scaled to a mean of 1.

    References
    ----------
    Kivlichan et al. (2021), Measuring and Improving Model-Moderator Collaboration using Uncertainty
    Estimation.
    """
    shares = np.arange(101) / 100 if fractions is None else np.unique(fractions)
    if shares.dtype.kind not in "fiu" or not len(shares) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"{option('fractions')} must be numbers from 0 to 1, not {fractions!r}.")
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=[SINGLE]), context.served)
    context.try_out([], plan.poolings)
    points = len(_BY_BIN) * BINS + len(_BY_FRACTION) * len(shares)
    context.check_size(len(plan.poolings) * points, [None], model_values=len(plan.models) * points)
    by_split = [_curves_of_split(context, split, plan, shares) for split in context.splits]
    variables = {
        name: context.variable([found[name] for found in by_split], ("ensemble", "pooling"), dim)
        for dim, names in (("bin", _BY_BIN), ("fraction", _BY_FRACTION))
        for name in names
    }
    edges = np.arange(BINS + 1) / BINS
    result = context.result(variables, {}, pooling=plan.names, bin=range(BINS), fraction=shares.astype(float))
    return result.assign_coords(bin_low=("bin", edges[:-1]), bin_high=("bin", edges[1:]))


def _curves_of_split(
    context: AnalysisContext, split: SplitData, plan: ScoringPlan, shares: np.ndarray
) -> Arrays:
    everyone = plan.everyone
    lengths = dict.fromkeys(_BY_BIN, BINS) | dict.fromkeys(_BY_FRACTION, len(shares))
    found = {name: np.full((len(everyone), length), np.nan) for name, length in lengths.items()}
    rows = everyone.within(split.present)
    if split.labels is not None and len(rows):
        examples = examples_of(split)
        # The slack is for a product such as 0.29 * 100, which falls just short of 29.
        counts = np.floor(shares * examples.n_places + 1e-9).astype(np.int64)
        job = Score(examples, Needs.RANKS, partial(_sums, counts))
        for name, values in sweep(split, everyone.take(rows), job, context.resources, split.name).items():
            found[name][rows] = values
    found = plan.arrange(Scores.parted(found, plan.models))
    with np.errstate(invalid="ignore"):
        return found | {name: found[name] / found["bin_count"] for name in ("bin_confidence", "bin_accuracy")}


def _sums(counts: np.ndarray, outcomes: Outcomes) -> Arrays:
    """The curves, with each bin's confidence and accuracy still as sums."""
    examples = outcomes.examples
    size, bins = round(examples.n_places), outcomes.bins[:, :, 0] * examples.unit
    kept, places = np.unique(np.concatenate([counts, size - counts]), return_inverse=True)
    errors = np.empty((len(bins[0]), len(kept)))
    outcomes.for_sorted_keys(
        lambda rows, keys, _: outcomes.scans.errors_among_surest(keys, len(examples), kept, errors[rows])
    )
    covered, unreviewed = np.split(errors[:, places], 2, axis=1)
    return {
        "bin_count": bins[EXAMPLES],
        "bin_confidence": bins[EXAMPLES] - bins[UNCERTAINTY],
        "bin_accuracy": bins[EXAMPLES] - bins[WRONG],
        "risk": covered / counts,
        "oracle_accuracy": 1 - unreviewed / size,
    }
