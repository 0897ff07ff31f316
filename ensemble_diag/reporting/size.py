"""How many members are enough, when they are picked at random."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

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
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import (
    MEASURES,
    MissingInput,
    Scope,
    changes,
    ensemble_scores,
    mean_scores,
    member_scores,
    pooled,
)

QUESTION = "How many members does it take?"

ENOUGH = 0.9  # of the fall in NLL from one model to all
_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
_DRAWS = 40


@dataclass(frozen=True)
class Size:
    enough: int  # read off the fit split
    means: pd.DataFrame  # accuracy and nll by size
    whole_gain: Change  # in NLL, from one model to all
    shortfall: Changes  # of ensembles of `enough`, from that of all
    last_step: Change  # in NLL, from the size before to all
    result: xr.Dataset

    def share(self, size: int) -> float:
        """Of the whole gain."""
        return (self.means["nll"][size] - self.whole_gain.before) / self.whole_gain.value


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    made = blend if isinstance(blend, Recommendation) else None
    found = find(scope)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found, made), figures=list(_figures(scope, found)))


def find(scope: Scope) -> Size | MissingInput:
    if lack := scope.lack(MissingInput.THIRD_MODEL, MissingInput.LABELS):
        return lack
    sizes = [*(size for size in _SIZES if size < scope.n_models), scope.n_models]
    draws = {size: _subsets(scope.n_models, size) for size in sizes}
    result = evaluate(
        scope.store,
        [members for size in sizes for members in draws[size]],
        splits=[scope.fit.name, scope.reference.name],
        metrics=MEASURES,
        **scope.machine,
    )
    nll = _means(result, scope.fit.name, scope.pooling)["nll"]
    excess = nll - nll[scope.n_models]
    enough = int((excess <= max((1 - ENOUGH) * excess[1], SHARE_OF_LOSS * nll[scope.n_models])).idxmax())

    everyone = ensemble_scores(scope, scope.pooling)

    def from_all(size: int, name: str, sign: int) -> Change:
        scores = result[name].sel(split=scope.reference.name, pooling=scope.pooling)
        drawn = of_sampled_subsets(draws[size], scores.values[result["size"].values == size], scope.n_models)
        after, before = (by_size[size][name], everyone[name])[::sign]
        return Change.paired(name, after, before, scope.design, drawn)

    by_size = {size: mean_scores(scope, pooled(draws[size], scope.pooling)) for size in {enough, sizes[-2]}}
    return Size(
        enough,
        _means(result, scope.reference.name, scope.pooling),
        changes(scope, everyone, member_scores(scope))["nll"],
        {name: from_all(enough, name, 1) for name in MEASURES},
        from_all(sizes[-2], "nll", -1),
        result.sel(split=[scope.reference.name]),
    )


def _subsets(n_models: int, size: int) -> list[np.ndarray]:
    """Each model is in equally many, so that no size looks better for drawing the better models."""
    if math.comb(n_models, size) <= max(_DRAWS, n_models):
        return [np.array(members) for members in combinations(range(n_models), size)]
    rng = np.random.default_rng(size)
    windows = (np.arange(n_models)[:, None] + np.arange(size)) % n_models
    return [row for _ in range(math.ceil(_DRAWS / n_models)) for row in rng.permutation(n_models)[windows]]


def _means(result: xr.Dataset, split: str, pooling: str) -> pd.DataFrame:
    table = result.sel(split=split, pooling=pooling).to_dataframe()
    return table.groupby("size")[["accuracy", "nll"]].mean()


def write(scope: Scope, found: Size, blend: Recommendation | None) -> Answer:
    """The headline is of the recipe, whose members are chosen. The rest is of members picked at random."""
    answer = _at_random(scope, found)
    if blend is None:
        return answer
    count = len(blend.recipe.members)
    some = "all" if count == scope.n_models else f"{count:,} of the"
    headline = f"The recipe takes {some} {scope.n_models:,}"
    if blend.cheaper:
        fares = "comes close" if blend.cheaper.change.verdict == Verdict.WORSE else "ties with it"
        headline += f", and a cheaper blend of {len(blend.cheaper.recipe.members):,} {fares}"
    opening = "Members that are picked at random, and plainly averaged, tell how the gain grows."
    return replace(answer, headline=f"{headline}.", sentences=[opening, *answer.sentences])


def _at_random(scope: Scope, found: Size) -> Answer:
    total, enough = scope.n_models, found.enough
    if found.whole_gain.verdict != Verdict.BETTER:
        is_flat = found.whole_gain.verdict == Verdict.NEGLIGIBLE
        sentence = f"Going from one model to all {total:,} {say.moves(found.whole_gain)}."
        return Answer("One is enough." if is_flat else "These data cannot tell.", [sentence])

    still_helps = found.last_step.verdict == Verdict.BETTER and not say.is_slight(found.last_step)
    whole = f"Going from one model to all {total:,} {say.moves(found.whole_gain)}."
    if enough == total:
        headline = f"Use all {total:,}."
        step = f"The step from {found.means.index[-2]:,} members to {total:,}"
        sentences = [whole, f"{step} {say.moves(found.last_step)}."]
    else:
        headline = f"About {enough}: they give {found.share(enough):.0%} of the NLL gain of all {total:,}."
        if enough == 1:
            headline = "One comes close to all."
        sentences = [
            whole,
            f"Using {enough} of them gives {found.share(enough):.0%} of that gain: in place of all "
            f"{total:,}, it "
            f"{say.all_move(found.shortfall['accuracy'], found.shortfall['nll'])}.",
        ]
    if still_helps:
        sentences.append("The curve has not levelled off, so further models would probably help too.")
    where = say.quoted(scope.fit.name) if scope.has_own_fit else "the scored examples"
    basis = (
        f"That is the smallest size tried that, on {where}, has {ENOUGH:.0%} of the gain in NLL or "
        f"comes within "
        f"{SHARE_OF_LOSS:.0%} of the NLL of all."
    )
    if len(scope.groups) > 1:
        basis += " Members are drawn across the families."
    return Answer(headline, sentences, basis, tables=[_table(scope, found)])


def _table(scope: Scope, found: Size) -> ReportTable:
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


def _figures(scope: Scope, found: Size) -> Iterator[Figure]:
    for metric, name in (("nll", "NLL"), ("accuracy", "Accuracy")):
        yield Figure(
            f"{name} by number of members",
            "The band is the spread between ensembles of one size, not an interval; “single” is their "
            "members' mean.",
            plot.size_curve,
            found.result,
            {"metric": metric, "by": []},
        )
