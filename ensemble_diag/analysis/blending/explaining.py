"""What a recipe tells its user: its scores beside its rivals', why it was chosen, and any likely leak."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted, listing, warn
from ensemble_diag.analysis.blending.candidates import GREEDY, SINGLE, Candidates
from ensemble_diag.analysis.blending.decision import needs_tuning
from ensemble_diag.analysis.blending.held_out import CrossFitted, Fitted, sampled
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core.design import Design, described
from ensemble_diag.analysis.core.inference import Evidence, interval
from ensemble_diag.analysis.core.long_tail import prior_attrs
from ensemble_diag.analysis.core.metrics import positive_attrs
from ensemble_diag.analysis.core.sampling import step_of
from ensemble_diag.analysis.tables.notes import design_notes
from ensemble_diag.recipes.stacking import Stack

# A model is a likely leak if its NLL is below this share of the best of the rest. Each further model that
# does as well makes an honest lead more plausible, so k models must be below the k-th power of it.
_LEAK_RATIO = 0.5
_LEAK_RATIO_IN_A_PAIR = 0.1  # A single other model may simply be weak.
_LEAST_LEAD = 30  # The lead must also add up to this many nats, which a few lucky examples do not give.


def scores(problem: Problem, held_out: Mapping[str, CrossFitted]) -> pd.DataFrame:
    """Tabulate the held-out scores. The recipe comes first, and `gap` is its score minus each row's."""
    samples = sampled(problem, list(held_out.values()), problem.metrics)
    goal, design = problem.goal, Design.for_intervals(problem.aimed)
    table = pd.DataFrame(
        {metric.name: samples[metric.name][:, 0] for metric in problem.metrics}, list(held_out)
    )
    own, *rivals = samples[goal.name]
    evidence = np.transpose([Evidence.of(own - rival, design, is_rate=goal.is_rate) for rival in rivals])
    gaps = interval(Evidence(*evidence), step_of(goal, problem.aimed), design.effective_size)
    for column, name in {"gap": "difference", "ci_low": "ci_low", "ci_high": "ci_high"}.items():
        table[column] = [np.nan, *gaps[name]]
    return table.rename(columns={goal.name: problem.goal_name})


def note(candidates: Candidates, fitted: Fitted, kept: str | None, gain: float, is_tuned: bool) -> str:
    """Say what was chosen and why. `kept` names a simple blend, and `gain` is the stack's over the best."""
    problem, sentences = candidates.problem, []
    if leak := _likely_leak(candidates):
        warn(leak)
        sentences.append(leak)
    sentences.append(_reason(problem, fitted, kept, gain))
    if problem.prior is not None:
        target = prior_attrs(problem.prior, problem.store.classes)["target_prior"]
        sentences.append(
            f"It is adjusted to the target class mix ({target}), and all scores are weighted to that."
        )
    if len(problem.unseen):
        unseen = listing(np.array(problem.store.classes)[problem.unseen], most=4)
        sentences.append(f"The fit split has no example of {unseen}, where the members' own scores are kept.")
    if is_tuned:
        sentences.append(
            f"Its class offsets are tuned for {problem.goal_name}, so its output is not calibrated."
        )
    elif needs_tuning(problem.goal):
        sentences.append(f"No class offsets improved {problem.goal_name}.")
    if np.isfinite(problem.limit.budget):
        sentences.append(
            f"It costs {problem.cost_of(fitted.models):g} of a budget of {problem.limit.budget:g}."
        )
    if len(candidates.rows) < np.count_nonzero(problem.weights):
        sentences.append(f"It was fitted on {len(candidates.rows):,} of the examples, and scored on all.")
    weighted = "" if problem.split.weights is None else ", with sample weights"
    sentences.append(f"It was scored on {problem.folds.described}{weighted}.")
    sentences += design_notes(positive_attrs([problem.goal]))
    if clusters := described([problem.split], intervals=True).get("clusters"):
        sentences += design_notes({"clusters": clusters})
    return " ".join(sentences)


def _reason(problem: Problem, fitted: Fitted, kept: str | None, gain: float) -> str:
    models, pooling = counted(len(fitted.models), "model"), fitted.blend.pooling
    if kept is None or isinstance(pooling, Stack):
        return (
            f"A stack of {models} was chosen, since no simpler blend was known to do as well: on the folds "
            f"that chose it, its NLL was {abs(gain):.1%} {'lower' if gain >= 0 else 'higher'} than the best "
            "of them."
        )
    if problem.method == "greedy":
        return f"Greedy selection chose {models} under {pooling.name} pooling, with a temperature."
    blend = {
        SINGLE: f"The one model {problem.store.models.index[fitted.models[0]]!r}",
        GREEDY: f"A greedy blend of {models}",
    }.get(kept, f"The {kept} of {models}")
    return f"{blend} was kept, with a temperature, since a stack does no better on held-out folds."


def _likely_leak(candidates: Candidates) -> str:
    """Name the models that are implausibly better than the rest, which must be the larger part of the zoo."""
    problem, order = candidates.problem, np.argsort(candidates.model_losses, kind="stable")
    losses = candidates.model_losses[order[: max((len(order) + 1) // 2, 2)]]
    leads = np.diff(losses) * candidates.counts.sum()
    ratio = _LEAK_RATIO if len(order) > 2 else _LEAK_RATIO_IN_A_PAIR
    limits = ratio ** np.arange(1, len(losses)) * losses[1:]
    gaps = np.flatnonzero((losses[:-1] < limits) & (leads > _LEAST_LEAD))
    if not len(gaps):
        return ""
    count = gaps[-1] + 1
    names = listing(problem.store.models.index[problem.models[order[:count]]])
    return (
        f"There is a likely leak in {names}: an NLL of {losses[count - 1]:.3g} on split "
        f"{problem.split.name!r} is implausibly good beside the {losses[count]:.3g} of the best other model. "
        "If training saw these examples, the recipe's scores are too good: use out-of-fold predictions, or "
        "leave that model out."
    )
