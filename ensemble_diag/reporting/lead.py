"""The report's first section, "What should you use?", which presents the recommended recipe.

It compares the recipe with its rivals (the best single model, the plain average and greedy selection), and
shows the code that applies it. In this module, `over` maps each rival to the recipe's difference from it in
the goal metric. That difference is measured on the reference split if the recipe was fitted on another split,
and by cross-validation otherwise.
"""

import shlex
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ensemble_diag._messages import counted
from ensemble_diag.blending.greedy import as_cost
from ensemble_diag.plot.panel import POSITIVE, Panel
from ensemble_diag.plot.results import ResultView
from ensemble_diag.plot.style import GROUP_COLOURS, POOLING_COLOURS, dots
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Changes, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import AVERAGE, BEST, CascadeTrial, Recommendation
from ensemble_diag.reporting.scope import SKEWED, MissingInput, Scope

QUESTION = "What should you use?"

_MOST_CAVEATS = 2  # At most this many splits are described in detail. The others are only named.
_LEAST_SHOWN = 5e-5  # A smaller gap would be printed as zero.
_TERMS = {
    "Recipe": "Which models to run, and how to combine their outputs, in one small JSON file.",
    "Stack": "A mixture of several blends, from weighted averages to regressions on the members' outputs.",
    "Greedy selection": "A weighted average whose members are added one at a time, as AutoML systems do.",
    "Temperature": "One fitted number that makes probabilities more or less confident.",
    "NLL": "Negative log-likelihood, or log loss. It punishes confident mistakes most, and lower is better.",
}


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Name the recipe, and say how it compares with the best single model and the plain average."""
    if isinstance(blend, MissingInput):
        return blend
    over = blend.cross_validated
    if scope.has_own_fit:
        by_rival = blend.standings[scope.reference.name].over
        over = {rival: changes[scope.goal.name] for rival, changes in by_rival.items()}
    terms = {
        "Why this one": blend.recipe.note,
        "How it was scored": " ".join([_how_scored(scope), *_target(scope)]),
    }
    return Answer(
        _headline(scope, blend, over),
        _sentences(scope, blend, over),
        " ".join(filter(None, [_why_safer(blend, over), _why_scores_differ(blend)])),
        caveats=_caveats(scope, blend),
        main_table=_table(scope, blend, over),
        main_figure=_figure(scope, blend) if scope.n_models > 1 else None,
        terms=terms | _TERMS,
    )


def code(file_name: str) -> dict[str, str]:
    """Write the Python and the command that apply the downloaded recipe to new files."""
    python = [
        "import ensemble_diag as ed",
        "",
        f"recipe = ed.Recipe.load({file_name!r})",
        "probabilities = recipe.predict_proba('new/*').to_pandas()",
    ]
    command = f"ensemble-diag predict new/* --recipe {shlex.quote(file_name)} --out predictions.csv"
    return {"python": "\n".join(python), "shell": command}


def _headline(scope: Scope, blend: Recommendation, over: Changes) -> str:
    what = say.recipe(scope, blend.recipe)
    if scope.n_models == 1:
        return f"Use {what}."
    beaten_by = [rival for rival, change in over.items() if change.verdict == Verdict.WORSE]
    if beaten_by := [rival for rival in beaten_by if not blend.is_same_as(rival)]:
        where = f"on {say.quoted(scope.reference.name)}" if scope.has_own_fit else "in cross-validation"
        return f"Do not ship yet: the recipe loses to {_named(beaten_by[0])} {where}."
    if len(blend.recipe.members) == 1:
        return f"Blending shows no clear gain here, so use {what}."
    if over[BEST].is_behind:
        return f"Blending shows no gain here, but {what} is the safer choice."
    if over[BEST].verdict == Verdict.NEGLIGIBLE:
        return f"Use {what}, although one model does about as well."
    if over[BEST].verdict != Verdict.BETTER:
        return f"Use {what}, although its gain over one model is not certain."
    if over[AVERAGE].is_behind and not blend.is_same_as(AVERAGE):
        return f"Use {what}, although the plain average does as well."
    return f"Use {what}."


def _named(rival: str) -> str:
    return f"the {rival}" if rival in (BEST, AVERAGE) else "greedy selection"


def _why_safer(blend: Recommendation, over: Changes) -> str:
    """Explain why a blend is still offered when one model has the better score."""
    if len(blend.recipe.members) == 1 or not over[BEST].is_behind or over[BEST].is_clear:
        return ""
    return (
        "The best single model scores better here, but by an amount that is either uncertain or too small to "
        "matter. A blend is safer because it does not rely on one model, which may have been lucky."
    )


def _gap_from_itself(blend: Recommendation, rival: str) -> str:
    """Format the cross-validated gap between the recipe and a rival that is the same predictor.

    Their scores can differ, because the choice is repeated for each fold. The result is empty if the rival is
    a different predictor, or if the gap is too small to print.
    """
    change = blend.cross_validated.get(rival)
    if change is None or not blend.is_same_as(rival) or not abs(change.value) >= _LEAST_SHOWN:
        return ""
    return say.gap(change)


def _why_scores_differ(blend: Recommendation) -> str:
    """Explain why the recipe and an identical rival have different cross-validated scores."""
    if not (rivals := [rival for rival in (BEST, AVERAGE) if _gap_from_itself(blend, rival)]):
        return ""
    return (
        f"The recipe turned out to be the {rivals[0]}, yet their cross-validated scores differ. Each row "
        "scores a way of choosing, which was repeated without each fold, and the two did not always agree."
    )


def _sentences(scope: Scope, blend: Recommendation, over: Changes) -> list[str]:
    goal, fitted = scope.goal.name, say.quoted(scope.fit.name)
    score = say.number(goal, blend.recipe.scores.loc["recipe", goal])
    first = f"The recipe's {say.noun(scope, goal)} is {score} in cross-validation on {fitted}."
    if scope.has_own_fit:
        held_out = say.number(goal, blend.standings[scope.reference.name].scores[goal].value)
        first = f"{first[:-1]}, and {held_out} on {say.quoted(scope.reference.name)}, which it never saw."
    if scope.n_models == 1:
        return [first]
    rivals = {BEST: f"the {BEST} ({say.quoted(blend.best_model)})", AVERAGE: f"the {AVERAGE}"}
    comparisons = ", and ".join(
        say.than(over[rival], words) for rival, words in rivals.items() if not blend.is_same_as(rival)
    )
    return [first, f"{'There it' if scope.has_own_fit else 'It'} is {comparisons}."]


def _caveats(scope: Scope, blend: Recommendation) -> list[str]:
    """Say where the recipe is clearly worse than a simpler choice, starting with the reference split."""
    splits = [name for name, standing in blend.standings.items() if standing.defeats]
    splits.sort(key=lambda name: name != scope.reference.name)
    sentences = []
    for name in splits[:_MOST_CAVEATS]:
        clauses = [
            f"than the {rival} by "
            f"{say.series(f'{say.amount(each)} in {say.noun(scope, each.metric)}' for each in lost)}"
            for rival, lost in blend.standings[name].defeats.items()
            if scope.n_models > 1 or rival == BEST
        ]
        sentences.append(f"On {say.quoted(name)} the recipe is worse {', and '.join(clauses)}.")
    if others := splits[_MOST_CAVEATS:]:
        sentences.append(f"It also loses on {say.names(others)}.")
    if splits:
        sentences.append(
            "If your new data will be like that, fit the recipe on such data, with fit= or --fit."
        )
    if (cheaper := blend.cheaper) and cheaper.change.verdict == Verdict.BETTER:
        choice, gain = say.recipe(scope, cheaper.recipe), say.than(cheaper.change, "the recipe")
        sentences.append(
            f"A cheaper choice, {choice}, is {gain} on {say.quoted(scope.reference.name)}. You can download "
            "it below, where the number of members is explained."
        )
    return [" ".join(sentences)] if sentences else []


def _how_scored(scope: Scope) -> str:
    return (
        f"The file is fitted on all of {say.quoted(scope.fit.name)}. Its cross-validated scores are those of "
        "recipes that were made in the same way without each fold, and the rivals were also chosen again "
        "without each fold."
    )


def _target(scope: Scope) -> list[str]:
    scored, fitted = say.quoted(scope.reference.name), say.quoted(scope.fit.name)
    if scope.target_prior:
        skewed = "the training set" if scope.skew >= SKEWED else fitted
        return [f"It aims at equally common classes, as in {scored} and unlike {skewed}."]
    if scope.skew >= SKEWED and scope.metric != "balanced_accuracy":
        return [f"It aims at the class mix of {fitted}."]
    return []


def _table(scope: Scope, blend: Recommendation, over: Changes) -> ReportTable:
    """Tabulate `recipe.scores`, adding the scores on the reference split if that is a separate split."""
    goal, scores = scope.goal.name, blend.recipe.scores
    standing = blend.standings.get(scope.reference.name)
    names = {
        "recipe": Cell("the recipe", counted(len(blend.recipe.members), "model")),
        BEST: Cell(BEST, blend.best_model),
        AVERAGE: Cell(AVERAGE, counted(scope.n_models, "model")),
        "greedy": Cell("greedy selection", "as AutoML does it"),
    }

    def cell(values: Any) -> Cell:
        has_accuracy = goal != "accuracy" and "accuracy" in values
        return Cell(
            say.number(goal, values[goal]), f"{say.percent(values['accuracy'])} right" if has_accuracy else ""
        )

    rows = []
    for name in scores.index if scope.n_models > 1 else ["recipe", BEST]:
        row = [names[name], cell(scores.loc[name])]
        if standing and name == "recipe":
            row.append(cell({metric: each.value for metric, each in standing.scores.items()}))
        elif standing and name in standing.over:
            row.append(cell({metric: each.before for metric, each in standing.over[name].items()}))
        elif standing:
            row.append(Cell("", "not scored"))
        if blend.is_same_as(name):
            gap = _gap_from_itself(blend, name)
            same = "this model" if len(blend.recipe.members) == 1 else "this average"
            rows.append([*row, Cell(same, f"{gap} in cross-validation" if gap else "")])
        else:
            rows.append([*row, say.change_cell(over[name]) if name in over else Cell("")])
    metric = say.noun(scope, goal)
    columns = [
        "Predictor",
        f"Cross-validated {metric}",
        *([f"Held-out {metric}"] if standing else []),
        "The recipe is",
    ]
    caption = (
        f"The scores from cross-validation on {say.quoted(scope.fit.name)} are those in the recipe's file."
    )
    if standing:
        caption += f" The last two columns are from {say.quoted(scope.reference.name)}."
    caption += " Each rival has a fitted temperature, and is chosen again for each fold."
    if blend.is_reweighted:
        caption += " Every class counts equally in the fits and the scores."
    return ReportTable(caption, columns, rows)


# The figure of quality against cost.

# Single models are shown if they trail the best marked point by at most this many times the range of the
# marked points' scores.
_SCALE = 5
_LEAST_DOTS = 3  # This many of the best single models are always shown.
_STYLES: dict[str, dict[str, Any]] = {
    "recipe": {"color": GROUP_COLOURS[0], "marker": "*", "markersize": 13},
    "its cascade": {"color": GROUP_COLOURS[7], "marker": "D", "markersize": 6},
    BEST: {"color": POOLING_COLOURS["logit"], "marker": "s", "markersize": 6},
    AVERAGE: {"color": POOLING_COLOURS["prob"], "marker": "^", "markersize": 7},
}


class _Points(NamedTuple):
    marked: dict[str, tuple[float, float]]  # The cost and the score of each predictor in `_STYLES`.
    costs: np.ndarray  # The costs and scores of the single models.
    scores: np.ndarray


def _figure(scope: Scope, blend: Recommendation) -> Figure:
    goal, scores = scope.goal.name, dict(blend.recipe.scores[scope.goal.name])
    if standing := blend.standings.get(scope.reference.name):
        scores = {rival: changes[goal].before for rival, changes in standing.over.items()}
        scores["recipe"] = standing.scores[goal].value
    recipes = {"recipe": blend.recipe} | blend.rivals
    marked = {name: (scope.cost_of(each.members), scores[name]) for name, each in recipes.items()}
    caption = "The grey dots are the models without a temperature."
    if cascade := blend.cascade:
        marked["its cascade"] = cascade.mean_cost, scores["recipe"] + cascade.difference
        caption = f"{_of_cascade(scope, blend, cascade)} {caption}"

    # Weak models are left out, because they would stretch the axis and hide the differences that matter.
    singles = scope.leaderboard["score"].values
    losses, shown = as_cost(scope.goal, singles), as_cost(scope.goal, np.array([*marked.values()])[:, 1])
    is_near = losses <= max(shown.min() + _SCALE * np.ptp(shown), np.sort(losses)[:_LEAST_DOTS].max())
    if hidden := int(np.count_nonzero(~is_near)):
        caption += f" {counted(hidden, 'weaker model is', 'weaker models are')} off the scale."
    points = _Points(marked, scope.costs[is_near], singles[is_near])
    return Figure("Quality against cost", caption, _draw, points, {"scope": scope})


def _of_cascade(scope: Scope, blend: Recommendation, cascade: CascadeTrial) -> str:
    cost = f"{cascade.mean_cost:.3g}", f"{scope.cost_of(blend.recipe.members):g}"
    saving = ("runs {} of the {} models" if scope.cost is None else "costs {} in place of {}").format(*cost)
    where = say.quoted(scope.reference.name)
    if cascade.n_examples < scope.reference.n_examples:
        where = f"{cascade.n_examples:,} examples of {where}"
    return (
        f"A cascade, which recipe.with_cascade fits, stops early on easy examples. In a trial on {where} it "
        f"{saving} on average, and changes {say.percent(cascade.changed)} of the predictions."
    )


def _draw(points: _Points, ax: Axes, scope: Scope) -> None:
    panel = Panel(ResultView(xr.Dataset(), "", ""), ax)
    unit = f" ({scope.cost})" if isinstance(scope.cost, str) else ""
    panel.x("models run for each example" if scope.cost is None else f"cost{unit}", POSITIVE)
    direction = "higher" if scope.goal.higher_is_better else "lower"
    panel.y(f"{say.noun(scope, scope.goal.name)}, {direction} is better", scope.goal.range)
    for name, style in _STYLES.items():
        if name in points.marked:
            ax.plot(*points.marked[name], zorder=4 if name == "recipe" else 3, alpha=0.9, **style)
            panel.line_key(name, linestyle="", **style)
    ax.scatter(
        points.costs, points.scores, color=POOLING_COLOURS["single"], **dots(scope.n_models, alpha=0.6)
    )
    panel.line_key("single models", color=POOLING_COLOURS["single"], marker="o", markersize=4, linestyle="")
    if scope.cost is None:
        ax.locator_params("x", integer=True)
    ax.margins(0.08)
    panel.finish()
