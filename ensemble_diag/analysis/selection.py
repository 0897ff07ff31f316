"""`select`: choose which models to ship, and how to blend them."""

from dataclasses import replace
from typing import Any

import numpy as np

from ensemble_diag._messages import checked_count, option
from ensemble_diag.analysis.blending.limits import Cost, checked_budget
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.blending.stack import fit_recipe
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.metric_names import MetricLike
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import Poolings
from ensemble_diag.recipes import Recipe
from ensemble_diag.store import StoreLike, as_store


def select(
    store: StoreLike,
    *,
    method: str | None = None,
    metric: MetricLike = "nll",
    fit: str | None = None,
    poolings: Poolings | None = None,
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
    """Choose a blend of the store's models, and return it as a recipe to serve.

    The whole procedure is cross-validated, which gives ``recipe.scores``. The recipe itself is fitted on the
    whole split, and ``recipe.note`` says what was chosen and why. A model that is implausibly good beside
    the rest is named as a likely leak, there and in a warning.

    Parameters
    ----------
    store, n_jobs, memory, client
        As for `evaluate`. The regressions are fitted on this machine, with the threads of NumPy's BLAS.
    method
        ``"stack"``, the default, mixes increasingly flexible blends, and keeps a simpler one where that does
        as well. ``"greedy"`` considers only a weighted average with a temperature. It is used in place of
        the default if you name `poolings`, or if the split has fewer than four examples or groups.
    metric
        The metric that the blend is chosen for: a name, or a `Metric`.
    fit
        The only split that is used. By default it is ``val``, else ``test`` or the only labelled one.
    poolings
        The poolings that greedy selection tries. By default these are ``logit`` and ``prob``, or ``prob``
        alone if a model has exact zeros. A recipe with your own `Pooling` can be applied, but not saved.
    steps
        The number of greedy steps. Each adds one model, perhaps again, and the best prefix is kept.
    max_models
        The largest number of different models that the recipe may use.
    cost, budget
        What each model costs (a meta column, a dict or a Series; by default 1), and the most that the
        recipe's members may cost together.
    target_prior
        The class mix that the recipe is meant for: ``"uniform"``, or a share for each class. By default it
        is that of the fit split, or uniform for ``balanced_accuracy``.
    folds
        The number of cross-validation folds. A split with folds of its own is cut by those, and no fold
        splits a group. Otherwise each fold is a contiguous block of each class's rows.
    seed
        Seeds the folds, and the sampling of large splits.

    Returns
    -------
    Recipe
        Its `scores` hold its held-out scores beside those of the best single model, the plain average and
        greedy selection of probabilities, each with a temperature. `gap` is the recipe's score minus that
        row's, with a 95% interval. Under `budget` or `max_models`, the rivals keep to the same limit.

    Notes
    -----
    The size of a fit is bounded by the split's shape, so `memory` changes no result. It uses at most 40,000
    examples, fewer with many models or classes, and drops some of the commonest classes' to get there. Past
    40 classes a stack has no class biases, and each example keeps a sample of 24 classes; past about 35
    models of 10 classes it has no matrix. All examples and classes are scored. What does not fit in half of
    `memory` goes to a temporary file, and the fit itself needs about 30 MB. If a split has more than ten
    folds of its own, they are dealt whole into `folds`.

    References
    ----------
    Wolpert (1992), Stacked Generalization.
    Caruana et al. (2004), Ensemble Selection from Libraries of Models.
    Menon et al. (2021), Long-Tail Learning via Logit Adjustment.
    """
    most = np.inf if max_models is None else checked_count("max_models", max_models)
    if cost is not None and budget is None:
        raise ValueError(
            f"{option('cost')} has no effect without {option('budget')}. Give one, or use frontier to see "
            "what each budget buys."
        )
    problem = Problem.checked(
        as_store(store),
        Resources.checked(n_jobs, memory, client),
        method=method,
        poolings=poolings,
        metric=metric,
        fit=fit,
        target_prior=target_prior,
        cost=cost,
        steps=steps,
        folds=folds,
        seed=seed,
    )
    limit = replace(problem.limit, budget=checked_budget(budget, problem.limit.costs), most=most)
    return fit_recipe(replace(problem, limit=limit)).recipe
