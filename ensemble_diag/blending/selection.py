"""`select` chooses which models to ship and how to blend them. `frontier` does so for several budgets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_count, option
from ensemble_diag._progress import Progress
from ensemble_diag.analysis import long_tail
from ensemble_diag.analysis.inference import LEVEL, Design, Estimate, described, interval, score_interval
from ensemble_diag.analysis.metric_names import MetricLike
from ensemble_diag.analysis.metrics import METRICS, positive_attrs
from ensemble_diag.analysis.sampling import step_of
from ensemble_diag.blending.cascades import checked_max_changes, cross_fitted_cascades
from ensemble_diag.blending.greedy import as_cost
from ensemble_diag.blending.held_out import Selection
from ensemble_diag.blending.problem import Problem, checked_budget
from ensemble_diag.blending.stack import selector_for
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import Poolings
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.model_costs import Cost
from ensemble_diag.store import StoreLike, as_store

_DEFAULT_BUDGETS = 8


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
    whole split, and ``recipe.note`` says what was chosen and why. Duplicates and models that add nothing are
    left out. A model that is implausibly good beside the rest is named as a likely leak, in the note and in a
    warning.

    Parameters
    ----------
    store
        The predictions: a `LogitStore`, or the path of a saved one.
    method
        ``"stack"``, the default, mixes greedy selection with ridge regressions, and keeps a simple blend
        where that does as well. ``"greedy"`` considers only a weighted average with a temperature. It
        replaces the default if you name `poolings`, or if the split has fewer than four examples or groups.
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
    n_jobs, memory, client
        The threads, memory and Dask cluster to use, as for `evaluate`. Regressions are fitted on this
        machine, with the threads of NumPy's BLAS.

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
    models of 10 classes it has no matrix. All examples and classes are scored. Features that do not fit in
    `memory` go to a temporary file, but the fit needs about 30 MB, and 150 bytes for each example, in any
    case. If a split has more than ten folds of its own, they are dealt whole into `folds`.

    References
    ----------
    Wolpert (1992), Stacked Generalization.
    Caruana et al. (2004), Ensemble Selection from Libraries of Models.
    Menon et al. (2021), Long-Tail Learning via Logit Adjustment.

    Examples
    --------
    >>> recipe = ed.select(ed.demo_store().sel(seed=0), max_models=2)
    >>> len(recipe.members)
    2
    >>> recipe.scores.index.tolist()
    ['recipe', 'best single model', 'plain average', 'greedy']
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
    with selector_for(problem) as selector:
        return selector.select(limit).recipe


def frontier(
    store: StoreLike,
    *,
    cost: Cost = None,
    metric: MetricLike = "nll",
    method: str | None = None,
    budgets: Sequence[float] | None = None,
    max_changes: Sequence[float] | None = None,
    fit: str | None = None,
    steps: int = 25,
    target_prior: long_tail.Prior | None = None,
    folds: int = 5,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Select a blend for each of several budgets, and keep those that no cheaper one beats on held-out folds.

    Cascades of the best blend are scored on the same folds, to show what `Recipe.with_cascade` would save.

    Parameters
    ----------
    store, cost, metric, method, fit, steps, target_prior, folds, seed, n_jobs, memory, client
        As for `select`.
    budgets
        By default up to eight, from the cheapest model to all of them, evenly on a log scale. They stop
        at the first that pays for the recipe that `select` makes without a limit.
    max_changes
        The values of `max_change` for the cascades. By default they are those of 0.001, 0.003, 0.01 and 0.03
        that the split has enough examples to test. An empty list leaves the cascades out.

    Returns
    -------
    xarray.Dataset
        By budget: the blend's ``cost`` and ``n_models``; its held-out ``score``, from ``ci_low`` to
        ``ci_high``; its ``difference`` from the best, with a paired ``p_value`` under Bonferroni's
        correction; ``tied``, unless that is below 0.05; and its ``recipe``, as text for `Recipe.from_json`.
        The attributes ``best`` and ``cheapest`` are the budgets of the best blend and of the cheapest that
        ties with it.

        By max_change: ``cascade_cost``, the mean cost of an example, and ``cascade_score``,
        ``cascade_ci_low``, ``cascade_ci_high``, ``cascade_difference``, ``cascade_p_value`` and
        ``cascade_tied``, which holds unless the cascade is significantly worse than the best blend. These are
        estimates for a held-out split as large as the fit split. A smaller one gives a dearer cascade.

    Examples
    --------
    >>> points = ed.frontier(ed.demo_store().sel(seed=0), budgets=[1, 2])
    >>> cheapest = ed.Recipe.from_json(points["recipe"].sel(budget=points.attrs["cheapest"]))
    >>> len(cheapest.members) <= 2
    True
    """
    problem = Problem.checked(
        as_store(store),
        Resources.checked(n_jobs, memory, client),
        method=method,
        metric=metric,
        fit=fit,
        target_prior=target_prior,
        cost=cost,
        steps=steps,
        folds=folds,
        seed=seed,
    )
    chosen = _checked_budgets(problem, budgets, _DEFAULT_BUDGETS)
    shares = checked_max_changes(problem, max_changes)
    made = _select_each(problem, chosen) if budgets is not None else _select_up_to_whole(problem, chosen)
    result = _compare_budgets(problem, made)
    result["score"].attrs = (METRICS[metric] if metric == "balanced_accuracy" else problem.goal).attrs
    if shares:
        result = result.assign(_compare_cascades(problem, made[result.attrs["best"]], shares))
    unit = cost if isinstance(cost, str) else "models" if cost is None else "cost"
    return result.assign_attrs(cost=unit)


class RecipeAndFrontier(NamedTuple):
    """The selection without a limit, the cheapest that ties with the best, and the frontier behind that."""

    whole: Selection
    cheapest: Selection  # This is `whole` itself if nothing cheaper does as well.
    budget: float  # The budget that `cheapest` was selected for.
    frontier: xr.Dataset | None  # None if no budget is below the cost of the whole recipe.


def recipe_and_frontier(problem: Problem, n_budgets: int) -> RecipeAndFrontier:
    """Do the work of `select` and of `frontier` together, on up to `n_budgets` budgets."""
    made = _select_up_to_whole(problem, _checked_budgets(problem, None, n_budgets))
    total, whole = max(made), made[max(made)]
    if len(made) == 1:
        return RecipeAndFrontier(whole, whole, total, None)
    points = _compare_budgets(problem, made)
    return RecipeAndFrontier(whole, made[points.attrs["cheapest"]], points.attrs["cheapest"], points)


def _select_each(problem: Problem, budgets: list[float]) -> dict[float, Selection]:
    with selector_for(problem, len(budgets)) as selector:
        return {budget: selector.select(replace(problem.limit, budget=budget)) for budget in budgets}


def _select_up_to_whole(problem: Problem, budgets: list[float]) -> dict[float, Selection]:
    """Select without a limit, and for each budget that cannot pay for the result.

    The unlimited selection comes last, under the first budget that can.
    """
    with selector_for(problem, len(budgets)) as selector:
        whole, made = selector.select(problem.limit), {}
        for budget in budgets:
            if budget >= whole.cost or budget == budgets[-1]:
                break
            made[budget] = selector.select(replace(problem.limit, budget=budget))
    return made | {budget: whole}


def _checked_budgets(problem: Problem, given: Any, count: int) -> list[float]:
    """Return the `given` budgets in order, or else up to `count` that are evenly spaced on a log scale."""
    costs = np.sort(problem.limit.costs)
    if given is not None:
        if not np.size(given):
            raise ValueError(f"Give at least one number in {option('budgets')}, or leave it out.")
        return sorted({checked_budget(each, costs) for each in np.ravel(given).tolist()})
    if not costs.any():
        return [0.0]
    least, ends = costs[costs > 0][0], [costs[0], costs.sum()]
    if np.ptp(costs) == 0:
        between = least * np.round(np.geomspace(1, len(costs), count))
        between = costs.cumsum() if len(costs) <= count else between
    else:
        between = np.array([float(f"{each:.2g}") for each in np.geomspace(least, ends[1], count)[1:-1]])
    return np.unique([*ends, *between[(between > ends[0]) & (between < ends[1] * (1 - 1e-9))]]).tolist()


def _compare_budgets(problem: Problem, made: dict[float, Selection]) -> xr.Dataset:
    """Keep the selections that no cheaper one beats, and test each against the best."""
    recipes, samples = [each.recipe for each in made.values()], [each.samples for each in made.values()]
    costs = np.array([each.cost for each in made.values()])
    losses, kept = as_cost(problem.goal, np.array([each[0] for each in samples])), list[int]()
    for place in np.lexsort((losses, costs)):
        if not kept or losses[place] < losses[kept[-1]]:
            kept.append(place)

    against = _against(problem, [samples[place] for place in kept], samples[kept[-1]])
    # The same folds picked the best, so each of the others is one more chance of a false verdict.
    against["p_value"] = np.minimum(against["p_value"] * max(len(kept) - 1, 1), 1)
    budgets, tied = np.array(list(made))[kept], ~(against["p_value"] < LEVEL)
    found = {
        "cost": costs[kept],
        "n_models": [len(recipes[place].members) for place in kept],
        **against,
        "tied": tied,
        "recipe": np.array([recipes[place].to_json() for place in kept], object),
    }
    attrs = {"metric": problem.goal_name, "fit": problem.split.name, "folds": problem.folds.described}
    attrs |= {"method": problem.method} | positive_attrs([problem.goal])
    if problem.goal_name != "balanced_accuracy":  # Its name says how it is weighted.
        attrs |= long_tail.prior_attrs(problem.prior, problem.store.classes)
    ends = {"best": budgets[-1], "cheapest": budgets[tied.argmax()]}
    variables = {name: ("budget", values) for name, values in found.items()}
    return xr.Dataset(
        variables, {"budget": budgets}, attrs | ends | described([problem.split], intervals=True)
    )


def _compare_cascades(problem: Problem, best: Selection, max_changes: list[float]) -> dict[str, xr.DataArray]:
    """Score cascades of the best blend, and test each against it."""
    with Progress("fitting cascades", len(best.held_out.by_fold) + len(max_changes)) as progress:
        costs, samples = zip(*cross_fitted_cascades(problem, best, max_changes, progress), strict=True)
    found = {"cost": np.array(costs), **_against(problem, samples, best.samples)}
    found["p_value"] = np.minimum(found["p_value"] * len(max_changes), 1)  # Bonferroni, as for the blends.
    found["tied"] = ~((found["p_value"] < LEVEL) & (as_cost(problem.goal, found["difference"]) > 0))
    return {
        f"cascade_{name}": xr.DataArray(values, {"max_change": max_changes}) for name, values in found.items()
    }


def _against(problem: Problem, samples: Sequence[np.ndarray], best: np.ndarray) -> dict[str, np.ndarray]:
    """Estimate each score with its interval, and its paired difference from the best, from their samples."""
    goal, design = problem.goal, Design.for_intervals(problem.aimed)
    own = Estimate(*np.transpose([Estimate.of(each, design) for each in samples]))
    gaps = Estimate(
        *np.transpose([Estimate.of(each - best, design, is_rate=goal.is_rate) for each in samples])
    )
    low, high = score_interval(own, goal.is_rate, goal.range, design.effective_size)
    tested = interval(gaps, step_of(goal, problem.aimed), design.effective_size)
    return {
        "score": np.asarray(own.difference),
        "ci_low": low,
        "ci_high": high,
        "difference": tested["difference"],
        "p_value": tested["p_value"],
    }
