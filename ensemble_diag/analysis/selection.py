"""`select`: which models to ship, and how to blend them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag._messages import check_name, checked_count, option
from ensemble_diag.analysis.blending import stack
from ensemble_diag.analysis.blending.greedy_recipe import greedy_recipe
from ensemble_diag.analysis.blending.held_out import Selection
from ensemble_diag.analysis.blending.limits import Cost, checked_budget
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.folds import MOST_OWN
from ensemble_diag.analysis.core.metric_names import MetricLike
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import LOGIT, PROB, Poolings, checked_poolings
from ensemble_diag.recipes import Recipe
from ensemble_diag.store import StoreLike, as_store

BOTH = ("logit", "prob")


def select(
    store: StoreLike,
    *,
    method: str = "greedy",
    metric: MetricLike = "nll",
    fit: str | None = None,
    poolings: Poolings = BOTH,
    steps: int = 25,
    max_models: int | None = None,
    cost: Cost = None,
    budget: float | None = None,
    target_prior: long_tail.Prior | None = None,
    folds: int = 5,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Recipe:
    """Choose a blend of the store's models, as a recipe to serve. Start with ``method="stack"``.

    The whole procedure is cross-fitted, which gives ``recipe.scores``. The recipe itself is fitted on the
    whole split, and ``recipe.note`` says what was chosen and why.

    Parameters
    ----------
    store, n_jobs, memory, client
        As for `evaluate`. A stack is fitted on this machine, with the threads of NumPy's BLAS.
    method
        ``stack`` mixes blends of rising freedom, and keeps a simpler one where that does as well. ``greedy``
        adds one model at a time, and then fits a temperature and a logit adjustment.
    metric
        What the blend is chosen for: a name, or a `Metric`.
    fit
        The only split that is scored. By default ``val``, else ``test`` or the only labelled one.
    poolings
        Those that ``greedy`` tries. A recipe with a `Pooling` of your own can be applied, but not saved.
    steps, max_models
        Each greedy step adds one model, perhaps again; the best run of first steps is kept. `max_models`
        limits the number of different models.
    cost, budget
        What each model costs (a meta column, a dict or a Series; by default 1), and the most that the
        recipe's members may cost together.
    target_prior
        ``"uniform"``, or a share for each class: the mix that the recipe is meant for. It is uniform by
        default for ``balanced_accuracy``. ``greedy`` needs training counts to move the classes towards it.
    folds, seed
        Of the cross-fitting. A split with folds of its own is cut by those, and no fold splits a group.

    Notes
    -----
    `recipe.scores` has the recipe's held-out score beside its rivals'. For a stack, they are the best single
    model, the plain average and greedy selection for NLL, each with a temperature, and `gap` is the recipe's
    score minus that row's, with a 95% interval. Under `budget` or `max_models`, greedy selection picks the
    members within each fold, and the rivals are made of the same ones.

    **A stack's size** is bounded by the split's shape, so `memory` changes no result. It is fitted on at most
    40,000 examples, fewer with many models or classes, and drops some of the commonest classes'. Past 40
    classes it has no biases, and each example keeps a sample of 24 classes; past about 35 models of 10
    classes it has no matrix. All examples and classes are scored. What does not fit in half of `memory` goes
    to a temporary file, and the fit itself needs about 30 MB. More than ten folds of a split's own (for
    ``greedy``, 50) are dealt whole into `folds`.

    **Greedy selection** searches under each of `poolings`, and its weights are the counts of the picks. It
    then fits a temperature and, given a target prior and training counts, `tau`, between -10 and 10, or less
    where two classes would move over 60 nats apart. A blend that makes no mistake keeps a temperature of 1.
    The scores on the folds pick the pooling. With a target prior, or a metric other than ``nll`` and
    ``brier``, a few examples can sway the search, so its blend must beat the equal one (of all models, or the
    best `max_models`) by two standard errors over the folds. Its scores are the means of the folds' own,
    weighted to the target prior, and its rivals have no temperature. As the same folds choose among up to
    four candidates, its own row is slightly optimistic.

    References
    ----------
    Wolpert (1992), Stacked Generalization.
    Caruana et al. (2004), Ensemble Selection from Libraries of Models.
    Menon et al. (2021), Long-Tail Learning via Logit Adjustment.
    """
    most = np.inf if max_models is None else checked_count("max_models", max_models)
    make, most_own_folds = checked_method(method, poolings)
    problem = Problem.checked(
        as_store(store),
        Resources.checked(n_jobs, memory, client),
        metric=metric,
        fit=fit,
        target_prior=target_prior,
        cost=cost,
        steps=steps,
        folds=folds,
        seed=seed,
        most_own_folds=most_own_folds,
    )
    if cost is not None and budget is None:
        raise ValueError(
            f"{option('cost')} has no effect without {option('budget')}. Give one, or use frontier to see "
            f"what each "
            "budget buys."
        )
    limit = replace(
        problem.limit, budget=checked_budget(budget, problem.limit.costs[problem.models]), most=most
    )
    return make(replace(problem, limit=limit)).recipe


def checked_method(method: str, poolings: Poolings = BOTH) -> tuple[Callable[[Problem], Selection], int]:
    """What makes the recipe, and how many of a split's own folds it can take."""
    check_name("method", method, ("greedy", "stack"))
    tried = checked_poolings(poolings)
    if method == "greedy":
        return partial(greedy_recipe, poolings=tried), MOST_OWN
    if set(tried) != {LOGIT, PROB}:
        raise ValueError(
            f"A stack finds its own pooling. Leave out {option('poolings')}, or use "
            f"{option('method', 'greedy')}."
        )
    return stack.stack, stack.MOST_OWN_FOLDS
