"""The sentences of a recipe's note: what was chosen, why, and how it was scored."""

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted, listing
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.long_tail import prior_attrs
from ensemble_diag.analysis.metrics import positive_attrs
from ensemble_diag.analysis.table_text import design_notes
from ensemble_diag.blending.candidates import AVERAGE, GREEDY, SINGLE, Mixture
from ensemble_diag.blending.greedy import as_cost
from ensemble_diag.blending.held_out import Fitted, clearly_better
from ensemble_diag.blending.offsets import needs_tuning
from ensemble_diag.blending.problem import Problem


def explain_choice(problem: Problem, mixture: Mixture, fitted: Fitted, scores: pd.DataFrame) -> str:
    """Say which blend was chosen and why, in agreement with the recipe's held-out `scores`."""
    models, name = counted(len(fitted.models), "model"), mixture.candidates[0].name
    if problem.method == "greedy":
        pooling = mixture.candidates[0].fit.pooling
        return f"Greedy selection chose {models} under {pooling} pooling, with a temperature."

    column = scores[problem.goal_name]
    own, *rivals = as_cost(problem.goal, column.to_numpy())
    best = column.index[1 + np.argmin(rivals)]
    rival = {SINGLE: "the best single model", AVERAGE: "the plain average", GREEDY: "greedy selection"}[best]
    numbers = (
        f"held-out {problem.goal_name} is {column['recipe']:.4g}, against {column[best]:.4g} for {rival}"
    )
    if not mixture.is_simple:
        if own < min(rivals):
            return f"A stack of {models} was chosen. Its {numbers}, the best of the simple blends."
        return (
            f"A stack of {models} was chosen, although its {numbers}. These folds cannot tell the two "
            "apart, and the stack is the safer choice: it averages several blends instead of relying on the "
            "one that happened to do best here."
        )

    blend = f"A greedy blend of {models}" if name == GREEDY else f"The {name} of {models}"
    if len(fitted.models) == 1:
        blend = f"The one model {problem.store.models.index[fitted.models[0]]!r}"
    kept = f"{blend} was kept, with a temperature, since held-out folds show no real gain from a stack."
    if own <= min(rivals):
        return kept
    verdict = "" if clearly_better(problem, scores) else " These folds cannot tell the two apart."
    return f"{kept} With that choice made again for each fold, the {numbers}.{verdict}"


def describe_dropped(problem: Problem, fitted: Fitted, duplicates: np.ndarray, useless: np.ndarray) -> str:
    """Name the models that were left out before any fit, given their positions among the problem's models."""
    sentences = []
    for models, reason in ((duplicates, "as duplicates"), (useless, "as unrelated to the labels")):
        if len(positions := np.setdiff1d(problem.models[models], fitted.models)):
            names = listing(problem.store.models.index[positions], most=4)
            sentences.append(f"These models were left out {reason}: {names}.")
    return " ".join(sentences)


def describe_fit(problem: Problem, fitted: Fitted, n_fitted: int, *, is_tuned: bool) -> str:
    """Say what a blend that was fitted on `n_fitted` examples is adjusted for, and how it was scored."""
    sentences = []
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
    if n_fitted < np.count_nonzero(problem.weights):
        sentences.append(f"It was fitted on {n_fitted:,} of the examples, and scored on all.")
    weighted = "" if problem.split.weights is None else ", with sample weights"
    sentences.append(f"It was scored on {problem.folds.described}{weighted}.")
    sentences += design_notes(positive_attrs([problem.goal]))
    if clusters := described([problem.split], intervals=True).get("clusters"):
        sentences += design_notes({"clusters": clusters})
    return " ".join(sentences)
