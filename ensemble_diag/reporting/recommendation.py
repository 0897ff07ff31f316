"""The one recommendation: a recipe, its scores on examples that it never saw, and its cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag._messages import counted, warnings_to
from ensemble_diag.analysis.calibration import curves
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.sampling import Sampler
from ensemble_diag.blending.held_out import Selection, with_only
from ensemble_diag.blending.problem import Problem
from ensemble_diag.blending.selection import recipe_and_frontier
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.records import Logits
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Change, Changes, ReportedValue, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.scope import RESAMPLES, SKEWED, MissingInput, Scope, mean_scores, pooled
from ensemble_diag.store import LogitStore, SplitData

QUESTION = "What should you use?"

BEST, AVERAGE = "best single model", "plain average"
NEEDS = (MissingInput.LABELS, MissingInput.EXAMPLES, MissingInput.GROUPS)
_BUDGETS = 4  # on the frontier; each is a selection of its own


class Cheaper(NamedTuple):
    """The cheapest blend that the folds cannot tell from the recipe."""

    recipe: Recipe
    budget: float
    cost: float
    change: Change  # from the recipe, on the reference


@dataclass(frozen=True, eq=False)
class Recommendation:
    scope: Scope
    recipe: Recipe
    options: dict[str, Any]  # of `select`
    cost: float
    source: Logits  # what it gives on the reference: cross-fitted, if it was fitted there
    scores: dict[str, ReportedValue]  # by metric, the goal first
    over: dict[str, Changes]  # by rival and metric
    frontier: xr.Dataset | None
    cheaper: Cheaper | None

    def by_example(self, split: SplitData) -> Arrays | None:
        """None on a split that lacks a member."""
        source = self.source
        if split.name != self.scope.reference.name:
            source = bound = BoundRecipe.of(self.recipe, self.scope.store, split)
            if not bound.is_complete:
                return None
        return mean_scores(self.scope, Predictors.alone(np.array([0])), with_only(split, [source]))

    @cached_property
    def held_out(self) -> Arrays:
        return self.by_example(self.scope.reference) or {}

    @cached_property
    def logits(self) -> np.ndarray:
        split = self.scope.reference
        found = np.empty((split.n_examples, split.n_classes), np.float32)
        self.source.read_into(0, split.n_examples, found)
        return found

    @cached_property
    def curves(self) -> xr.Dataset:
        found = curves(self.as_store(test=slice(None)), poolings="logit", **self.scope.local)
        return found.assign_coords(split=[self.scope.reference.name], pooling=["recipe"])

    def as_store(self, **rows_by_split: np.ndarray | slice) -> LogitStore:
        """Its predictions on some of the reference as a store's one model, which any analysis can take."""
        split, store = self.scope.reference, LogitStore()
        assert split.labels is not None
        with warnings_to(lambda _: None):  # they would be of the members, and have been given
            for name, rows in rows_by_split.items():
                store.add(
                    "recipe",
                    self.logits[rows],
                    labels=split.labels[rows],
                    split=name,
                    kind="logits",
                    label_base=0,
                )
                if split.columns:
                    store.annotate(name, **{column: values[rows] for column, values in split.columns.items()})
        return store


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    if isinstance(blend, MissingInput):
        return blend
    return replace(write(scope, blend), figures=list(_figures(scope, blend)))


def find(scope: Scope) -> Recommendation | MissingInput:
    if lack := scope.lack(*NEEDS):
        return lack
    options: dict[str, Any] = {
        "metric": scope.metric,
        "fit": scope.fit.name,
        "target_prior": scope.target_prior,
    }
    problem = Problem.checked(scope.store, scope.resources, cost=scope.cost, **options)
    whole, cheapest, budget, frontier = recipe_and_frontier(problem, _BUDGETS)
    if frontier is not None:
        frontier.attrs["cost"] = scope.cost_unit
    sources = [_on_reference(scope, each) for each in ([whole] if cheapest is whole else [whole, cheapest])]
    scores, over = _scored(scope, sources)
    cheaper = None
    if cheapest is not whole:
        change = over.pop("cheaper")[scope.goal.name].reversed()
        cheaper = Cheaper(cheapest.recipe, budget, cheapest.cost, change)
    defaults = {"metric": "nll", "target_prior": None}
    given = {name: value for name, value in options.items() if value != defaults.get(name)}
    return Recommendation(scope, whole.recipe, given, whole.cost, sources[0], scores, over, frontier, cheaper)


def _on_reference(scope: Scope, made: Selection) -> Logits:
    return BoundRecipe.of(made.recipe, scope.store, scope.reference) if scope.has_own_fit else made.held_out


def _scored(scope: Scope, sources: list[Logits]) -> tuple[dict[str, ReportedValue], dict[str, Changes]]:
    """The first source's scores, and its change from each rival and from the second source."""
    from scipy import sparse

    count, reference = scope.n_models, scope.reference
    split = with_only(reference, [*(each for each in reference.sources if each is not None), *sources])
    recipe, *others = (Predictors.alone(np.array([count + place])) for place in range(len(sources)))
    rivals = {
        BEST: Predictors.alone(np.array([scope.best_model])),
        AVERAGE: pooled([np.arange(count)], "prob"),
    }
    rivals |= dict(zip(["cheaper"], others, strict=False))
    metrics = [scope.goal, *(METRICS[name] for name in ("nll", "accuracy") if name != scope.goal.name)]
    sampler, predictors = Sampler(split, metrics, scope.resources, RESAMPLES), sum(rivals.values(), recipe)
    samples = sampler.samples(predictors, sparse.eye_array(len(predictors), format="csr"))
    scores = {
        each.name: ReportedValue.of_samples(each, samples[each.name][0], scope.design) for each in metrics
    }
    return scores, {
        rival: {
            each.name: Change.of_pair(each, samples[each.name][0], samples[each.name][row], reference)
            for each in metrics
        }
        for row, rival in enumerate(rivals, 1)
    }


_TERMS = {
    "Recipe": "Which models to run, and how to combine their outputs: one small JSON file.",
    "Stack": "A mixture of blends, from the plain average to regressions on the members' probabilities. "
    "It is used only if it beats the simpler ones on held-out folds.",
    "NLL": "Negative log-likelihood, or log loss: it punishes confident mistakes hardest. Lower is better.",
}


def write(scope: Scope, found: Recommendation) -> Answer:
    goal, scored = scope.goal.name, say.quoted(scope.reference.name)
    where = f"On {scored}, which it never saw," if scope.has_own_fit else f"Cross-fitted on {scored},"
    levels = say.series(
        f"{say.noun(scope, name)} {say.level(name, each)}" for name, each in found.scores.items()
    )
    sentences = [f"{where} it gets {levels}."]
    for rival, words in _rivals(scope).items():
        sentences.append(f"Against {words}, it {say.moves(found.over[rival][goal], say.noun(scope, goal))}.")
    if scope.has_own_fit and any(each[goal].verdict == Verdict.WORSE for each in found.over.values()):
        sentences.append(
            f"So what was learnt on {say.quoted(scope.fit.name)} does not carry over. Check that the "
            f"two splits "
            "are alike, and fit on data like those you will meet before you ship it."
        )
    return Answer(
        f"Use {described(scope, found.recipe)}.",
        [*sentences, *_cheaper(scope, found)],
        " ".join([_basis(scope), *_target(scope)]),
        lead=_score_table(scope, found),
        terms={"Why this one": found.recipe.note} | _cheaper_term(found) | _TERMS,
    )


def described(scope: Scope, recipe: Recipe) -> str:
    count = len(recipe.members)
    members = (
        say.everyone(count) if count == scope.n_models else f"{count:,} of the {scope.n_models:,} models"
    )
    if count <= 3:
        members = say.series(map(say.quoted, recipe.members))
    if recipe.parts:
        return f"a stack of {members}" if count > 1 else f"{members}, recalibrated class by class"
    offsets = " and with offsets to the classes" if any(recipe.offsets) else ""
    fitted = f"at a temperature of {recipe.temperature:.2f}{offsets}"
    if count == 1:
        return f"{members} alone, {fitted}"
    average = "plain" if len(set(recipe.weights)) == 1 else "weighted"
    return f"the {average} average of the {say.AVERAGED[str(recipe.pooling)]} of {members}, {fitted}"


def _rivals(scope: Scope) -> dict[str, str]:
    if scope.n_models == 1:
        return {BEST: "the model as it is"}
    best = say.quoted(scope.store.models.index[scope.best_model])
    where = f" on {say.quoted(scope.fit.name)}" if scope.has_own_fit else ""
    return {
        BEST: f"the best single model{where}, {best}",
        AVERAGE: "the plain average of all the probabilities",
    }


def _cheaper(scope: Scope, found: Recommendation) -> list[str]:
    if (cheaper := found.cheaper) is None:
        return [] if found.frontier is None else ["No cheaper blend that was tried does as well."]
    cost = "" if scope.cost is None else f", at a cost of {cheaper.cost:g} in place of {found.cost:g}"
    what, moves = (
        described(scope, cheaper.recipe),
        say.moves(cheaper.change, say.noun(scope, scope.goal.name)),
    )
    if cheaper.change.verdict == Verdict.WORSE and scope.has_own_fit:
        return [
            f"The cheapest blend that came close on {say.quoted(scope.fit.name)} is {what}{cost}, but here "
            f"it {moves}."
        ]
    return [f"A cheaper blend ties with it: {what}{cost}. Using that {moves}."]


def _cheaper_term(found: Recommendation) -> dict[str, str]:
    if (cheaper := found.cheaper) is None:
        return {}
    members = say.series(map(say.quoted, cheaper.recipe.members), most=20)
    return {"The cheaper blend": f"What select gives for a budget of {cheaper.budget:g}. It uses {members}."}


def _target(scope: Scope) -> list[str]:
    scored, fitted = say.quoted(scope.reference.name), say.quoted(scope.fit.name)
    if scope.target_prior:
        skewed = "the training set" if scope.skew >= SKEWED else fitted
        return [f"It aims at equally common classes, as in {scored} and unlike {skewed}."]
    return (
        [f"It aims at the class mix of {fitted}."]
        if scope.skew >= SKEWED and scope.metric != "balanced_accuracy"
        else []
    )


def _basis(scope: Scope) -> str:
    scored = say.quoted(scope.reference.name)
    if scope.has_own_fit:
        return f"It was made on {say.quoted(scope.fit.name)} alone, so these scores are the file's own."
    return (
        f"The file is refitted on all of {scored}, so it has no held-out score of its own. The scores on "
        f"this page "
        "belong to recipes made the same way without each fold, which tends to understate the gain. The best "
        "single model was picked on the scored examples, which flatters it."
    )


def _score_table(scope: Scope, found: Recommendation) -> ReportTable:
    count = len(found.recipe.members)
    rows = [
        [
            Cell("the recipe", counted(count, "model"), strong=True),
            *(Cell(say.number(name, each.value), strong=True) for name, each in found.scores.items()),
        ]
    ]
    names = {
        BEST: Cell(BEST, scope.store.models.index[scope.best_model]),
        AVERAGE: Cell(AVERAGE, counted(scope.n_models, "model")),
    }
    for rival in _rivals(scope):
        rows.append(
            [names[rival], *(Cell(say.number(name, each.before)) for name, each in found.over[rival].items())]
        )
    columns = ["Predictor", *(say.capital(say.noun(scope, name)) for name in found.scores)]
    return ReportTable(
        f"Held-out scores on {say.quoted(scope.reference.name)}. The rivals are taken as they stand.",
        columns,
        rows,
    )


def _figures(scope: Scope, found: Recommendation) -> Iterator[Figure]:
    if found.frontier is not None and found.frontier.sizes["budget"] > 1:
        weighted = ", weighted so that all classes count equally" if scope.target_prior else ""
        yield Figure(
            "The best blend at each cost",
            f"Scores on held-out folds of {say.quoted(scope.fit.name)}, where the choice was made{weighted}. "
            "Blends that a cheaper one beats are left out.",
            plot.frontier,
            found.frontier,
        )
