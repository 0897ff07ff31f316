"""`conformal`: sets of classes that hold the true one as often as is asked."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.context import AnalysisContext, Names, check_room
from ensemble_diag.analysis.core.deciding import ThresholdStudy, in_chunks, of_rows
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import CountSets
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.tallies import NLL
from ensemble_diag.poolings import Poolings
from ensemble_diag.recipes import promises, thresholds
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.store import StoreLike


def conformal(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    alpha: float = 0.1,
    by_class: bool = False,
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
    """Fit prediction sets that hold the true class with probability `1 - alpha`, and try them on every split.

    A set is the classes whose probability q reaches the threshold: the `floor(alpha (n + 1))`-th smallest
    q of the true class, among the n examples of the fit split. It may be empty. For a recipe with a target
    prior the examples are reweighted, so that the guarantee holds under that class mix.

    Parameters
    ----------
    store, ensembles, splits, poolings, per, frequency, n_jobs, memory, client
        As for `calibrate`. Under ``single``, each member has its own threshold, and values are means.
    by_class
        Fit a threshold for each class, so that each is covered. One with too few examples is in every set.
    fit
        The split to fit on, which must have had no part in choosing the ensembles. By default what
        `LogitStore.hold_out` held back, or else ``val`` or ``test``: the first that no recipe saw.
    one_per_group, seed
        Fit on one example drawn from each group. The guarantee is then for an example of a new group.

    Returns
    -------
    xarray.Dataset
        ``threshold``; the ``coverage`` and mean ``set_size`` on each split; ``guaranteed``, by ensemble; and
        ``in_sample``, by split. The attribute ``guarantee`` says what is promised, or why nothing is.

    Notes
    -----
    With fewer than `1 / alpha - 1` examples the threshold is 0, and a warning says so; with `by_class` it
    names the classes. ``set_size`` needs no labels.

    Each threshold is lowered by at most one part in 10,000 (in `abstain`, of its distance from 1). Rows that
    tie with it, as a forest's do, then pass however they were rounded. Thresholds ignore sample weights,
    except 0; what is reached uses them.

    References
    ----------
    Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers With Bounded Error Levels.
    """
    alpha = thresholds.checked_share("alpha", alpha)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    study = ThresholdStudy(
        context, poolings, fit, one_per_group, seed, partial(FitExamples.for_sets, by_class=by_class)
    )
    width = context.n_classes if by_class else 1
    check_room(8 * len(study.everyone) * width, "Ask for fewer ensembles at a time.")
    # For the NLL alone, the kernels take a short cut that loses the digits of a probability near 1.
    needs = Needs.NLL | Needs.PREDICTIONS
    found = study.fit(
        needs, lambda chosen: partial(_fitted, chosen.rows, chosen.prior, alpha, by_class), width
    )
    reached = study.reached(found, CountSets, ("coverage", "set_size"))
    shortages = (chosen.shortage_for_sets(alpha, by_class) for chosen, _ in study.batches)
    shortage = " ".join(dict.fromkeys(filter(None, shortages)))
    settings = {"alpha": alpha, "by_class": int(bool(by_class))}
    return study.result(found, reached, settings, promises.of_sets, shortage)


def _fitted(
    rows: np.ndarray, prior: np.ndarray | None, alpha: float, by_class: bool, outcomes: Outcomes
) -> np.ndarray:
    examples, losses = outcomes.examples, outcomes.tallies.sums[:, NLL]
    labels = examples.labels[rows]

    def fit(some: slice) -> np.ndarray:
        own = of_rows(losses[some], rows)
        return thresholds.thresholds_for_sets(own, labels, examples.n_classes, alpha, by_class, prior)

    return in_chunks(outcomes, fit)
