"""`frontier`: the best blend at each cost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import option, warnings_to
from ensemble_diag.analysis.blending.greedy import as_cost
from ensemble_diag.analysis.blending.held_out import Selection, sampled
from ensemble_diag.analysis.blending.limits import Cost, checked_budget
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.blending.stack import fit_recipe
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.design import Design, described
from ensemble_diag.analysis.core.inference import LEVEL, Evidence, interval, score_interval
from ensemble_diag.analysis.core.metric_names import MetricLike
from ensemble_diag.analysis.core.metrics import METRICS, positive_attrs
from ensemble_diag.analysis.core.sampling import step_of
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.store import StoreLike, as_store

_BUDGETS = 8


def frontier(
    store: StoreLike,
    *,
    cost: Cost = None,
    metric: MetricLike = "nll",
    method: str | None = None,
    budgets: Sequence[float] | None = None,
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

    Parameters
    ----------
    store, cost, metric, method, fit, steps, target_prior, folds, seed, n_jobs, memory, client
        As for `select`.
    budgets
        By default up to eight, from the cheapest model to all of them, evenly on a log scale.

    Returns
    -------
    xarray.Dataset
        By budget: the blend's ``cost`` and ``n_models``; its held-out ``score``, from ``ci_low`` to
        ``ci_high``; its ``difference`` from the best, with a paired ``p_value`` under Bonferroni's
        correction; ``tied``, unless that is below 0.05; and its ``recipe``, as text for `Recipe.from_json`.
        The attributes ``best`` and ``cheapest`` are the budgets of the best blend and of the cheapest that
        ties with it.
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
    made: dict[float, Selection] = {}
    for budget in checked_budgets(problem, budgets):
        limited = replace(problem, limit=replace(problem.limit, budget=budget))
        if made:
            with warnings_to(lambda _: None):  # the first has given them
                made[budget] = fit_recipe(limited)
        else:
            made[budget] = fit_recipe(limited)
    result = compared(problem, made)
    result["score"].attrs = (METRICS[metric] if metric == "balanced_accuracy" else problem.goal).attrs
    unit = cost if isinstance(cost, str) else "models" if cost is None else "cost"
    return result.assign_attrs(cost=unit)


def checked_budgets(problem: Problem, given: Any, count: int = _BUDGETS) -> list[float]:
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


def compared(problem: Problem, made: dict[float, Selection]) -> xr.Dataset:
    """The frontier of selections, by their budgets."""
    goal, design, names = problem.goal, Design.for_intervals(problem.aimed), problem.store.models.index
    recipes = [each.recipe for each in made.values()]
    samples = sampled(problem, [each.held_out for each in made.values()], [goal])[goal.name]
    costs = np.array([problem.cost_of(names.get_indexer(recipe.members)) for recipe in recipes])
    losses, kept = as_cost(goal, samples[:, 0]), list[int]()
    for place in np.lexsort((losses, costs)):
        if not kept or losses[place] < losses[kept[-1]]:
            kept.append(place)

    own, gaps = (
        Evidence(*np.transpose([Evidence.of(each, design, is_rate=is_rate) for each in rows]))
        for rows, is_rate in ((samples[kept], False), (samples[kept] - samples[kept[-1]], goal.is_rate))
    )
    low, high = score_interval(own, goal.is_rate, goal.range, design.effective_size)
    against = interval(gaps, step_of(goal, problem.aimed), design.effective_size)
    # The same folds picked the best, so each of the others is one more chance of a false verdict.
    against["p_value"] = np.minimum(against["p_value"] * max(len(kept) - 1, 1), 1)
    budgets, tied = np.array(list(made))[kept], ~(against["p_value"] < LEVEL)
    found = {
        "cost": costs[kept],
        "n_models": [len(recipes[place].members) for place in kept],
        "score": own.difference,
        "ci_low": low,
        "ci_high": high,
        "difference": against["difference"],
        "p_value": against["p_value"],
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
