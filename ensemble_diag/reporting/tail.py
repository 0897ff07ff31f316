"""How the classes with the fewest training examples fare."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag import plot
from ensemble_diag._messages import counted
from ensemble_diag.analysis.disagreement import diversity
from ensemble_diag.analysis.long_tail import FREQUENCIES, class_mix, frequency_groups, train_counts
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Change, ReportedValue, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import (
    MissingInput,
    Scope,
    ensemble_scores,
    mean_scores,
    member_scores,
    pooled,
)

QUESTION = "How do the rare classes fare?"

_MOST_PAIRED = 40  # The number of pairs grows with the square of the number of models.


@dataclass(frozen=True)
class Band:
    """Classes of like frequency. Each counts equally in an accuracy, however many examples it has."""

    classes: list[str]
    train_counts: np.ndarray
    accuracy: ReportedValue  # of the recipe, or without one of all models together
    over_members: Change
    recipe: Change | None  # over all models together
    families: dict[str, ReportedValue]


@dataclass(frozen=True)
class Tail:
    bands: dict[str, Band]
    gap: Change  # the tail's accuracy minus the head's

    @property
    def medium_is_worst(self) -> bool:
        if "medium" not in self.bands:
            return False
        medium, ends = self.bands["medium"], (self.bands["head"], self.bands["tail"])
        return all(Change.between(medium.accuracy, end.accuracy).verdict == Verdict.WORSE for end in ends)


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    made = blend if isinstance(blend, Recommendation) else None
    found = find(scope, made)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope, blend: Recommendation | None) -> Tail | MissingInput:
    if lack := scope.lack(MissingInput.TRAIN_COUNTS, MissingInput.SKEW, MissingInput.LABELS):
        return lack
    labels, store = scope.reference.labels, scope.store
    assert labels is not None
    thirds = [classes for classes in frequency_groups(store, "thirds") if len(classes)]
    names = FREQUENCIES if len(thirds) == 3 else ("head", "tail")
    support, _ = class_mix(scope.reference)
    if not (support[thirds[0]].any() and support[thirds[-1]].any()):
        return MissingInput.TAIL_EXAMPLES

    everyone, members = ensemble_scores(scope, scope.pooling), member_scores(scope)
    families = {
        name: mean_scores(scope, pooled([store.models.index.get_indexer(list(models))], scope.pooling))
        for name, models in [*scope.shown.items()][1:]
    }

    def band(classes: np.ndarray) -> Band:
        rows = np.isin(labels, classes) & (scope.design.shares > 0)
        design = scope.design.take(rows, 1 / support[labels[rows]])

        def change(after: Arrays, before: Arrays) -> Change:
            return Change.paired("accuracy", after["accuracy"][rows], before["accuracy"][rows], design)

        return Band(
            [store.classes[position] for position in classes],
            train_counts(store, "The tail")[classes],
            ReportedValue.of_rate((blend.held_out if blend else everyone)["accuracy"][rows], design),
            change(everyone, members),
            change(blend.held_out, everyone) if blend else None,
            {name: ReportedValue.of_rate(own["accuracy"][rows], design) for name, own in families.items()},
        )

    bands = {name: band(some) for name, some in zip(names, thirds, strict=True) if support[some].any()}
    return Tail(bands, Change.between(bands["tail"].accuracy, bands["head"].accuracy))


_CLEAR = {Verdict.BETTER, Verdict.WORSE}
_TERMS = {
    "Head, medium, tail": "The classes by falling number of training examples, cut in three. A group's "
    "accuracy is the mean of its classes' accuracies. Classes also differ in how hard they are, so a gap "
    "between groups is not due to rarity alone.",
}


def write(scope: Scope, found: Tail) -> Answer:
    head, tail = found.bands["head"], found.bands["tail"]
    medium = found.bands.get("medium")
    between = f", {say.rate(medium.accuracy)} in between," if medium else ""
    sentences = [
        f"{_subject(scope, found).capitalize()} gets {say.rate(tail.accuracy)} right in "
        f"{_extent(tail, 'rarest')}"
        f"{between} and {say.rate(head.accuracy)} in {_extent(head, 'commonest')}.",
    ]
    if scope.n_models > 1:
        sentences.append(f"Plain averaging {_at_both_ends(tail.over_members, head.over_members)}.")
    if tail.recipe and head.recipe and {tail.recipe.verdict, head.recipe.verdict} & _CLEAR:
        start = "Beyond that, the" if scope.n_models > 1 else "The"
        sentences.append(f"{start} recipe {_at_both_ends(tail.recipe, head.recipe)}.")
        if medium and medium.recipe and medium.recipe.verdict in _CLEAR:
            sentences.append(f"In the classes between, it {say.moves(medium.recipe, 'accuracy')}.")
    tables = [_table(scope, found), *([_family_table(scope, found)] if tail.families else [])]
    basis = f"The rarest classes minus the commonest: {say.signed(found.gap)}. Each class counts equally."
    return Answer(_headline(found), sentences, basis, tables=tables, terms=_TERMS)


def _subject(scope: Scope, found: Tail) -> str:
    return "the recipe" if found.bands["tail"].recipe else say.whole(scope)


def _at_both_ends(tail: Change, head: Change) -> str:
    link = " and" if tail.verdict in _CLEAR else "; it"
    rare, common = say.moves(tail, "the rare classes' accuracy"), say.moves(head, "the common ones'")
    return f"{rare}{link} {common}"


def _headline(found: Tail) -> str:
    points = f"{100 * abs(found.gap.value):.1f} points"
    return {
        Verdict.WORSE: f"They trail the common classes by {points}",
        Verdict.BETTER: f"They lead the common classes by {points}",
        Verdict.NEGLIGIBLE: "As well as the common classes",
        Verdict.UNCLEAR: "These data show no clear gap from the common classes",
    }[found.gap.verdict] + (", but the classes in between fare worst." if found.medium_is_worst else ".")


def _extent(band: Band, which: str) -> str:
    classes = f"{which} class" if len(band.classes) == 1 else f"{len(band.classes):,} {which} classes"
    least, most = band.train_counts.min(), band.train_counts.max()
    counts = ("" if least == most else f"{least:,} to ") + counted(most, "training example")
    return f"the {classes} ({counts}{' each' if len(band.classes) > 1 else ''})"


def _table(scope: Scope, found: Tail) -> ReportTable:
    rows = []
    for name, band in found.bands.items():
        row = [Cell(name, say.series(band.classes)), say.rate_cell(band.accuracy)]
        row += [say.change_cell(band.over_members)] if scope.n_models > 1 else []
        rows.append(row + ([say.change_cell(band.recipe)] if band.recipe else []))
    columns = ["Classes", "Accuracy", *(["From averaging"] if scope.n_models > 1 else [])]
    return ReportTable(
        f"The accuracy of {_subject(scope, found)} by class frequency. Changes are in points.",
        columns + (["Recipe adds"] if found.bands["tail"].recipe else []),
        rows,
    )


def _family_table(scope: Scope, found: Tail) -> ReportTable:
    return ReportTable(
        f"Each family's ensemble, averaging {say.AVERAGED[scope.pooling]}.{say.families_shown(scope)}",
        ["Ensemble", *(name.capitalize() for name in found.bands)],
        [
            [
                say.group_cell(scope, name),
                *(say.rate_cell(band.families[name]) for band in found.bands.values()),
            ]
            for name in found.bands["tail"].families
        ],
    )


def _figures(scope: Scope, found: object) -> Iterator[Figure]:
    if scope.n_models > 1:
        groups = scope.shown[1:] if len(scope.shown) > 1 else scope.shown
        some = f" Each line uses at most {_MOST_PAIRED} models." if groups.sizes.max() > _MOST_PAIRED else ""
        ensembles = {name: _spread(members) for name, members in groups.items()}
        yield Figure(
            "Disagreement, from the commonest class to the rarest",
            f"How often two members predict different classes, by true class.{some}",
            plot.class_disagreement,
            diversity(scope.store, ensembles, per="class", **scope.options),
            {"by": "ensemble"},
        )


def _spread(models: Iterable[str]) -> list[str]:
    names = list(models)
    return names[:: -(-len(names) // _MOST_PAIRED)]
