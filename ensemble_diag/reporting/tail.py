"""How do the classes with the fewest training examples fare?"""

from dataclasses import dataclass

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
from ensemble_diag.reporting.scope import MissingInput, Scope, mean_scores, pooled

QUESTION = "How do the rare classes fare?"

_MOST_PAIRED = 40  # The number of pairs grows with the square of the number of models.


_TERMS = {
    "Head, medium, tail": "The classes by falling number of training examples, cut in three. A group's "
    "accuracy is the mean of its classes' accuracies. Classes also differ in how hard they are, so a gap "
    "between groups is not due to rarity alone.",
}


@dataclass(frozen=True)
class _Band:
    """The results for a group of classes of similar frequency. Accuracies weight each class equally."""

    classes: list[str]
    train_counts: np.ndarray
    accuracy: ReportedValue  # The recipe's accuracy, or the plain average's if there is no recipe.
    over_members: Change  # The plain average against its members.
    recipe: Change | None  # The recipe against the plain average.
    families: dict[str, ReportedValue]


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Compare the accuracy on the rarest, middle and commonest thirds of the classes."""
    if lack := scope.lack(MissingInput.TRAIN_COUNTS, MissingInput.SKEW, MissingInput.LABELS):
        return lack
    bands = _bands(scope, blend if isinstance(blend, Recommendation) else None)
    if not {"head", "tail"} <= bands.keys():
        return MissingInput.TAIL_EXAMPLES
    head, tail, medium = bands["head"], bands["tail"], bands.get("medium")
    subject, gap = (
        "the recipe" if tail.recipe else say.whole(scope),
        Change.between(tail.accuracy, head.accuracy),
    )
    between = f", {say.rate(medium.accuracy)} in between," if medium else ""
    sentences = [
        f"{subject.capitalize()} gets {say.rate(tail.accuracy)} right in {_extent(tail, 'rarest')}"
        f"{between} and {say.rate(head.accuracy)} in {_extent(head, 'commonest')}.",
    ]
    if scope.n_models > 1:
        ends = _at_both_ends(tail.over_members, head.over_members)
        sentences.append(f"Compared with the average model, a plain average is {ends}.")
    if tail.recipe and head.recipe and (tail.recipe.is_clear or head.recipe.is_clear):
        rival = "that average" if scope.n_models > 1 else "the model as it is"
        sentences.append(f"Compared with {rival}, the recipe is {_at_both_ends(tail.recipe, head.recipe)}.")
        if medium and medium.recipe and medium.recipe.is_clear:
            sentences.append(f"In the classes between, it is {say.differs(medium.recipe)}.")
    return Answer(
        _headline(gap, bands),
        sentences,
        f"Each class counts equally. The rarest classes are {say.differs(gap)}.",
        tables=[_table(scope, subject, bands), *([_family_table(scope, bands)] if tail.families else [])],
        figures=[_figure(scope)] if scope.n_models > 1 else [],
        terms=_TERMS,
    )


def _bands(scope: Scope, blend: Recommendation | None) -> dict[str, _Band]:
    """Score each third of the classes that has examples."""
    labels, store = scope.reference.labels, scope.store
    assert labels is not None
    thirds = [classes for classes in frequency_groups(store, "thirds") if len(classes)]
    names = FREQUENCIES if len(thirds) == 3 else ("head", "tail")
    support, _ = class_mix(scope.reference)
    everyone, members = scope.average_scores, scope.member_scores
    families = {
        name: mean_scores(scope, pooled([store.models.index.get_indexer(list(models))], scope.pooling))
        for name, models in [*scope.shown.items()][1:]
    }

    def band(classes: np.ndarray) -> _Band:
        rows = np.isin(labels, classes) & (scope.design.shares > 0)
        design = scope.design.take(rows, 1 / support[labels[rows]])

        def change(after: Arrays, before: Arrays) -> Change:
            return Change.paired("accuracy", after["accuracy"][rows], before["accuracy"][rows], design)

        return _Band(
            [store.classes[position] for position in classes],
            train_counts(store, "The tail")[classes],
            ReportedValue.of_rate((blend.held_out if blend else everyone)["accuracy"][rows], design),
            change(everyone, members),
            change(blend.held_out, everyone) if blend else None,
            {name: ReportedValue.of_rate(own["accuracy"][rows], design) for name, own in families.items()},
        )

    return {name: band(some) for name, some in zip(names, thirds, strict=True) if support[some].any()}


def _at_both_ends(tail: Change, head: Change) -> str:
    return f"{say.differs(tail, 'the rare classes')}, and {say.differs(head, 'the common ones')}"


def _headline(gap: Change, bands: dict[str, _Band]) -> str:
    points = f"{100 * abs(gap.value):.1f} points"
    headline = {
        Verdict.WORSE: f"Accuracy is {points} lower on rare classes than on common ones",
        Verdict.BETTER: f"Accuracy is {points} higher on rare classes than on common ones",
        Verdict.NEGLIGIBLE: "Accuracy is about equal on rare and common classes",
        Verdict.UNCLEAR: "These data show no clear gap between rare and common classes",
    }[gap.verdict]
    if "medium" in bands and all(
        Change.between(bands["medium"].accuracy, bands[end].accuracy).verdict == Verdict.WORSE
        for end in ("head", "tail")
    ):
        return f"{headline}, but it is lowest on the classes in between."
    return f"{headline}."


def _extent(band: _Band, which: str) -> str:
    classes = f"{which} class" if len(band.classes) == 1 else f"{len(band.classes):,} {which} classes"
    least, most = band.train_counts.min(), band.train_counts.max()
    counts = ("" if least == most else f"{least:,} to ") + counted(most, "training example")
    return f"the {classes} ({counts}{' each' if len(band.classes) > 1 else ''})"


def _table(scope: Scope, subject: str, bands: dict[str, _Band]) -> ReportTable:
    rows = []
    for name, band in bands.items():
        row = [Cell(name, say.series(band.classes)), say.rate_cell(band.accuracy)]
        row += [say.change_cell(band.over_members)] if scope.n_models > 1 else []
        rows.append(row + ([say.change_cell(band.recipe)] if band.recipe else []))
    columns = ["Classes", "Accuracy", *(["Average against members"] if scope.n_models > 1 else [])]
    return ReportTable(
        f"The accuracy of {subject} by class frequency. Differences are in points.",
        columns + (["Recipe against average"] if bands["tail"].recipe else []),
        rows,
    )


def _family_table(scope: Scope, bands: dict[str, _Band]) -> ReportTable:
    return ReportTable(
        f"Each family's ensemble, averaging {say.AVERAGED[scope.pooling]}.{say.families_shown(scope)}",
        ["Ensemble", *(name.capitalize() for name in bands)],
        [
            [
                say.group_cell(scope, name),
                *(say.rate_cell(band.families[name]) for band in bands.values()),
            ]
            for name in bands["tail"].families
        ],
    )


def _figure(scope: Scope) -> Figure:
    groups = scope.shown[1:] if len(scope.shown) > 1 else scope.shown
    some = f" Each line uses at most {_MOST_PAIRED} models." if groups.sizes.max() > _MOST_PAIRED else ""
    ensembles = {name: list(members)[:: -(-len(members) // _MOST_PAIRED)] for name, members in groups.items()}
    return Figure(
        "Disagreement, from the commonest class to the rarest",
        f"It shows how often two members predict different classes, for each true class.{some}",
        plot.class_disagreement,
        diversity(scope.store, ensembles, per="class", **scope.options),
        {"by": "ensemble"},
    )
