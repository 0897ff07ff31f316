"""`abstain`: the confidence below which to refuse, so that the answers seldom err."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.deciding import ThresholdStudy, in_chunks, of_rows
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.examples import Examples
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.tallies import last_keys, uncertainties_of
from ensemble_diag.poolings import Poolings
from ensemble_diag.recipes import promises, thresholds
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.store import StoreLike

_MOST_ASKED = 20  # of the predictors that answer nothing, how many are asked what they would need


def abstain(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    max_error: float,
    fit: str | None = None,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    one_per_group: bool = False,
    seed: int = 0,
    per: str | None = None,
    frequency: str = "thirds",
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit the confidence from which answers err at most `max_error` of the time, and try it on every split.

    Of the 20 thresholds that answer 5%, 10%, ... 100% of the fit split, it takes the one that answers most
    with a Clopper-Pearson bound on its error, at level 0.05 / 20, within `max_error`. The promise thus holds
    with 95% confidence. If there is none, the threshold is infinite, and nothing is answered. For a recipe
    with a target prior, it uses the largest stratified sample of the fit split that has that class mix.

    Parameters
    ----------
    store, ensembles, fit, splits, poolings, one_per_group, seed, per, frequency, n_jobs, memory, client
        As for `conformal`.

    Returns
    -------
    xarray.Dataset
        ``threshold``; on each split, the share that is ``answered`` and the ``error`` among those, which is
        NaN if there are none; and ``guaranteed``, ``in_sample`` and the attribute ``guarantee``, as for
        `conformal`.

    References
    ----------
    Geifman and El-Yaniv (2017), Selective Classification for Deep Neural Networks.
    """
    max_error = thresholds.checked_share("max_error", max_error)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    study = ThresholdStudy(context, poolings, fit, one_per_group, seed, FitExamples.for_abstention)
    tried = study.fit(Needs.RANKS, lambda chosen: partial(_tried, chosen.rows), 3 * thresholds.CANDIDATES)
    candidates, answered, errors = np.split(tried, 3, axis=1)
    found = thresholds.safest_threshold(candidates, answered, errors, max_error)
    found[np.isnan(candidates[:, 0])] = np.nan
    reached = study.reached(found[:, None], _job, ("error", "answered"))

    shortage, silent = "", np.flatnonzero(found == thresholds.NEVER)
    if len(silent):
        best = silent[np.argsort((errors / answered)[silent].mean(axis=1))[:_MOST_ASKED]]
        needed = thresholds.examples_for_abstention(answered[best], errors[best], max_error)
        chosen = next(each for each, rows in study.batches if best[needed.argmin()] in rows)
        whose = f" by {len(silent):,} of {len(found):,} predictors. For the best of them" * (len(found) > 1)
        reason = chosen.shortage_for_abstention(max_error, needed.min())
        shortage = f"Nothing is answered{whose}: {reason[0].lower()}{reason[1:]}"
    return study.result(found[:, None], reached, {"max_error": max_error}, promises.of_abstention, shortage)


def _tried(rows: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """The candidates, how many examples each answers, and how many of those wrongly, side by side."""
    places = thresholds.candidate_places(len(rows))

    def count(some: slice) -> np.ndarray:
        keys = np.sort(of_rows(outcomes.tallies.sort_keys[some], rows), axis=1)
        candidates = thresholds.confidence_thresholds(uncertainties_of(keys[:, places]))
        answered, errors = np.empty((2, *candidates.shape))
        for row, (own, limits) in enumerate(zip(keys, last_keys(1 - candidates), strict=True)):
            answered[row] = own.searchsorted(limits, "right")
            errors[row] = own[(own & 1).astype(bool)].searchsorted(limits, "right")
        return np.hstack([candidates, answered, errors])

    return in_chunks(outcomes, count)


def _job(examples: Examples, found: np.ndarray) -> Score:
    limits = np.where(found == thresholds.NEVER, np.iinfo(np.int32).min, last_keys(1 - np.minimum(found, 1)))
    finish = partial(_reached, limits.astype(np.int32))
    return Score(examples, Needs.RANKS, finish, copies=1 + (examples.per is not None))


def _reached(limits: np.ndarray, outcomes: Outcomes) -> Arrays:
    from scipy.sparse import csr_array

    examples, count = outcomes.examples, len(outcomes.examples)
    weights, cells = examples.weights_in_cells, examples.cell_of if examples.per else np.zeros(count, int)
    to_cells = csr_array(
        (np.ones(count) if weights is None else weights, (cells, np.arange(count))), (examples.n_cells, count)
    )

    def summed(chosen: np.ndarray) -> np.ndarray:
        if weights is None and not examples.per:
            return np.array([[np.count_nonzero(row)] for row in chosen], float)
        return (to_cells @ chosen.T).T

    def sums(some: slice) -> np.ndarray:
        keys = outcomes.tallies.sort_keys[some, :count]
        passed = keys <= limits[outcomes.rows[some]]
        return np.stack([summed(passed), summed(passed & (keys & 1).astype(bool))], axis=1)

    answered, errors = in_chunks(outcomes, sums).swapaxes(0, 1)
    return {"error": errors / answered, "answered": answered / examples.mass}
