"""How many members does it take? This compares the recipe with a cheaper blend, and with random ensembles."""

import math
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.sampling import of_sampled_subsets
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import SHARE_OF_LOSS, Change, Changes, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Cheaper, Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope, mean_scores, pooled

QUESTION = "How many members does it take?"

_ENOUGH = 0.9  # A size is enough if it has this share of the gain in NLL from one model to all.
_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
_METRICS = ("accuracy", "nll")
_DRAWS = 40  # About this many ensembles of each size are drawn.


@dataclass(frozen=True)
class _Curve:
    """The scores of randomly drawn ensembles of each size."""

    enough: int  # The smallest sufficient size, which is chosen on the fit split.
    means: pd.DataFrame  # Accuracy and NLL by size.
    whole_gain: Change  # The NLL of all models against that of one.
    shortfall: Changes  # Ensembles of size `enough`, compared with all models.
    last_step: Change  # The NLL of all models against that of the next smaller size.
    result: xr.Dataset

    def share(self, size: int) -> float:
        """Return the share of the whole gain that ensembles of this size reach."""
        return (self.means["nll"][size] - self.whole_gain.before) / self.whole_gain.value


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Give the size of the recipe and of a cheaper blend, and show how a plain average gains with size."""
    if lack := scope.lack(MissingInput.THIRD_MODEL, MissingInput.LABELS):
        return lack
    at_random = _at_random(scope, _curve(scope))
    if isinstance(blend, MissingInput):
        return at_random
    count = len(blend.recipe.members)
    some = "all" if count == scope.n_models else f"{count:,} of the"
    headline = f"The recipe takes {some} {scope.n_models:,}"
    sentences, figures, downloads = [], [], {}
    if cheaper := blend.cheaper:
        size, change = len(cheaper.recipe.members), cheaper.change
        choice = "one model" if size == 1 else f"a cheaper blend of {size:,}"
        headline += f", and {choice} is {say.than(change, 'that')}"
        headline += f" in {say.noun(scope, scope.goal.name)}" if change.is_clear else ""
        sentences.append(_of_cheaper(scope, blend, cheaper))
        downloads["cheaper-recipe.json"] = cheaper.recipe
    elif blend.frontier is not None:
        sentences.append("Every cheaper blend that was tried is clearly worse.")
    if blend.frontier is not None and blend.frontier.sizes["budget"] > 1:
        weighted = ", weighted so that all classes count equally" if scope.target_prior else ""
        caption = (
            f"The scores are cross-validated on {say.quoted(scope.fit.name)}{weighted}. Blends that a "
            "cheaper one beats are left out."
        )
        if blend.frontier["cost"].values.max() < blend.selected.whole.cost:
            caption += " The recipe is one of those, although the best of several tries is partly lucky."
        figures.append(Figure("The best blend at each cost", caption, plot.frontier, blend.frontier))
    sentences.append("The rest of this answer is about plain averages of members that are picked at random.")
    return replace(
        at_random,
        headline=f"{headline}.",
        sentences=sentences + at_random.sentences,
        figures=figures + at_random.figures,
        downloads=downloads,
    )


def _of_cheaper(scope: Scope, blend: Recommendation, cheaper: Cheaper) -> str:
    costs = (scope.cost_of(each.recipe.members) for each in (cheaper, blend))
    cost = "" if scope.cost is None else ", at a cost of {:g} in place of {:g}".format(*costs)
    return (
        "The cheapest blend that is not clearly worse in cross-validation is "
        f"{say.recipe(scope, cheaper.recipe)}{cost}. Compared with the recipe on "
        f"{say.quoted(scope.reference.name)}, it is "
        f"{say.differs(cheaper.change, say.noun(scope, scope.goal.name))}."
    )


def _curve(scope: Scope) -> _Curve:
    sizes = [*(size for size in _SIZES if size < scope.n_models), scope.n_models]
    draws = {size: _subsets(scope.n_models, size) for size in sizes}
    # This sweep fills all the memory that it is given, so a quarter is left for what other sections keep.
    machine: dict[str, Any] = scope.machine | {"memory": scope.resources.memory * 3 // 4}
    result = evaluate(
        scope.store,
        [members for size in sizes for members in draws[size]],
        splits=list(dict.fromkeys([scope.fit.name, scope.reference.name])),
        metrics=_METRICS,
        **machine,
    )
    nll = _means(result, scope.fit.name, scope.pooling)["nll"]
    excess = nll - nll[scope.n_models]
    enough = int((excess <= max((1 - _ENOUGH) * excess[1], SHARE_OF_LOSS * nll[scope.n_models])).idxmax())

    everyone = scope.average_scores

    def from_all(size: int, name: str, sign: int) -> Change:
        scores = result[name].sel(split=scope.reference.name, pooling=scope.pooling)
        drawn = of_sampled_subsets(draws[size], scores.values[result["size"].values == size], scope.n_models)
        after, before = (by_size[size][name], everyone[name])[::sign]
        return Change.paired(name, after, before, scope.design, drawn)

    by_size = {size: mean_scores(scope, pooled(draws[size], scope.pooling)) for size in {enough, sizes[-2]}}
    return _Curve(
        enough,
        _means(result, scope.reference.name, scope.pooling),
        Change.paired("nll", everyone["nll"], scope.member_scores["nll"], scope.design),
        {name: from_all(enough, name, 1) for name in _METRICS},
        from_all(sizes[-2], "nll", -1),
        result.sel(split=[scope.reference.name]),
    )


def _subsets(n_models: int, size: int) -> list[np.ndarray]:
    """Draw ensembles so that each model is in equally many, and no size gets better models by chance."""
    if math.comb(n_models, size) <= max(_DRAWS, n_models):
        return [np.array(members) for members in combinations(range(n_models), size)]
    rng = np.random.default_rng(size)
    windows = (np.arange(n_models)[:, None] + np.arange(size)) % n_models
    return [
        row for _ in range(max(round(_DRAWS / n_models), 1)) for row in rng.permutation(n_models)[windows]
    ]


def _means(result: xr.Dataset, split: str, pooling: str) -> pd.DataFrame:
    table = result.sel(split=split, pooling=pooling).to_dataframe()
    return table.groupby("size")[["accuracy", "nll"]].mean()


def _at_random(scope: Scope, found: _Curve) -> Answer:
    total, enough = scope.n_models, found.enough
    figure = Figure(
        "NLL by number of members",
        "The band is the spread between ensembles of one size, not an interval. “single” is their members' "
        "mean.",
        plot.size_curve,
        found.result,
        {"metric": "nll", "by": []},
    )
    sentences = [
        f"Compared with the average model, all {total:,} together are {say.differs(found.whole_gain)}."
    ]
    if found.whole_gain.verdict != Verdict.BETTER:
        is_flat = found.whole_gain.verdict == Verdict.NEGLIGIBLE
        return Answer("One is enough." if is_flat else "These data cannot tell.", sentences, figures=[figure])

    if enough == total:
        headline = f"A plain average needs all {total:,}."
        sentences.append(f"Compared with {found.means.index[-2]:,}, they are {say.differs(found.last_step)}.")
    else:
        headline = f"About {enough} give {found.share(enough):.0%} of the gain in NLL of all {total:,}."
        if enough == 1:
            headline = "One comes close to all."
        sentences.append(
            f"Using {enough} of them gives {found.share(enough):.0%} of that gain. Compared with all "
            f"{total:,}, that is {say.differs(found.shortfall['accuracy'])}, and "
            f"{say.differs(found.shortfall['nll'])}."
        )
    if found.last_step.verdict == Verdict.BETTER and not found.last_step.is_slight:
        sentences.append(
            "The curve has not levelled off, so more models would probably help such an average."
        )
    where = say.quoted(scope.fit.name) if scope.has_own_fit else "the scored examples"
    basis = (
        f"That is the smallest size tried that, on {where}, has {_ENOUGH:.0%} of the gain in NLL or comes "
        f"within {SHARE_OF_LOSS:.0%} of the NLL of all."
    )
    if len(scope.groups) > 1:
        basis += " Members are drawn across the families."
    return Answer(headline, sentences, basis, tables=[_table(scope, found)], figures=[figure])


def _table(scope: Scope, found: _Curve) -> ReportTable:
    rows = [
        [
            Cell(f"{size:,}"),
            Cell(say.percent(accuracy)),
            Cell(f"{nll:.3f}"),
            Cell(f"{found.share(size):z.0%}"),
        ]
        for size, accuracy, nll in found.means.itertuples()
    ]
    return ReportTable(
        f"Means over ensembles of each size, averaging {say.AVERAGED[scope.pooling]}. Every model is drawn "
        "equally often.",
        ["Members", "Accuracy", "NLL", "Share of the gain"],
        rows,
    )
