"""What a stacked recipe tells its user: its scores beside its rivals', and why it was chosen."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted
from ensemble_diag.analysis.blending.decision import needs_tuning
from ensemble_diag.analysis.blending.held_out import CrossFitted, Fitted, sampled
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.inference import Evidence, interval
from ensemble_diag.analysis.core.sampling import step_of
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.stacking import STACK, Part, Stack

_SLOPE_OF_ROOT = 0.35  # against the log, at a probability of one half


def scores(problem: Problem, held_out: Mapping[str, CrossFitted]) -> pd.DataFrame:
    """The recipe comes first. `gap` is its goal minus that of each row."""
    samples, goal, design = (
        sampled(problem, list(held_out.values()), problem.metrics),
        problem.goal,
        Design.of(problem.aimed),
    )
    table = pd.DataFrame(
        {metric.name: samples[metric.name][:, 0] for metric in problem.metrics}, list(held_out)
    )
    own, *rivals = samples[goal.name]
    evidence = np.transpose([Evidence.of(own - rival, design, is_rate=goal.is_rate) for rival in rivals])
    gaps = interval(Evidence(*evidence), step_of(goal, problem.aimed), design.effective_size)
    for column, name in {"gap": "difference", "ci_low": "ci_low", "ci_high": "ci_high"}.items():
        table[column] = [np.nan, *gaps[name]]
    return table.rename(columns={goal.name: problem.goal_name})


def pulls(parts: Sequence[Part]) -> np.ndarray:
    """Each member's share of how far the scores move with the members' own, where these are undecided."""
    total = np.zeros(len(parts[0].weights))
    for part in parts:
        own = part.roots
        if part.crossed is not None:
            matrices = part.crossed.reshape(len(part.bias), len(own), -1)
            own = own + np.einsum("cmc->m", matrices) / len(part.bias) - matrices.mean((0, 2))
        total += part.share * (part.power * part.weights + part.logs + _SLOPE_OF_ROOT * own)
    total = np.maximum(np.abs(total), 1e-9)
    return total / total.sum()


def recipe(problem: Problem, fitted: Fitted, table: pd.DataFrame, note: str) -> Recipe:
    blend = fitted.blend
    return problem.recipe(
        fitted.models,
        weights=blend.shares.ravel().tolist(),
        pooling=STACK if isinstance(blend.pooling, Stack) else blend.pooling.name,
        parts=[part.fields() for part in blend.pooling.parts] if isinstance(blend.pooling, Stack) else None,
        temperature=blend.temperature,
        offsets=blend.offsets.tolist(),
        scores=table,
        note=note,
    )


def note(
    problem: Problem,
    fitted: Fitted,
    offsets: np.ndarray,
    kept: str | None,
    gains: np.ndarray,
    n_used: int,
) -> str:
    """`kept` names the simple blend that tied with the stack, if any. `gains` are the stack's over each."""
    models = counted(len(fitted.models), "model")
    if kept is None:
        said = [
            f"A stack of {models}, since on the folds that chose it no simpler blend was known to do "
            f"as well: against the best of them, it changed the NLL there by {-gains.min():+.1%}."
        ]
    else:
        what = {
            "best single model": f"The one model {problem.store.models.index[fitted.models[0]]!r}",
            "greedy": f"A greedy blend of {models}",
        }
        said = [
            f"{what.get(kept, f'The {kept} of {models}')} with a temperature, since a stack does no better "
            f"on held-out folds."
        ]
    if problem.prior is not None:
        said.append(
            "Its classes are moved from the fit split's mix to the target's, to which all scores are "
            "weighted."
        )
    if needs_tuning(problem.goal):
        said.append(
            f"Its classes have offsets that are tuned for {problem.goal_name}, so its output is not "
            f"calibrated."
            if offsets.any()
            else f"No offsets to its classes improved {problem.goal_name}."
        )
    if np.isfinite(problem.limit.budget):
        said.append(
            f"It costs {problem.limit.costs[fitted.models].sum():g} of a budget of {problem.limit.budget:g}."
        )
    if n_used < np.count_nonzero(problem.weights):
        said.append(f"It was fitted on {n_used:,} of the examples, and scored on all.")
    return " ".join([*said, problem.scored_on])
