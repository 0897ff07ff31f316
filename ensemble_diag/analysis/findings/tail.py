"""How the classes with the fewest training examples fare."""

from dataclasses import dataclass

import numpy as np

from ensemble_diag.analysis.core.long_tail import FREQUENCIES, class_mix, frequency_groups, train_counts
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Change, Estimate, Verdict
from ensemble_diag.analysis.findings.examples import ensemble_scores, mean_scores, member_scores, pooled
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.engine.jobs import Arrays


@dataclass(frozen=True)
class Band:
    """Classes of like frequency. Each counts equally in an accuracy, however many examples it has."""

    classes: list[str]
    train_counts: np.ndarray
    accuracy: Estimate  # of the recipe, or without one of all models together
    over_members: Change
    recipe: Change | None  # over all models together
    families: dict[str, Estimate]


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


def find(scope: Scope, blend: Blend | None) -> Tail | Lack:
    if lack := scope.lack(Lack.TRAIN_COUNTS, Lack.SKEW, Lack.LABELS):
        return lack
    labels, store = scope.reference.labels, scope.store
    assert labels is not None
    thirds = [classes for classes in frequency_groups(store, "thirds") if len(classes)]
    names = FREQUENCIES if len(thirds) == 3 else ("head", "tail")
    support, _ = class_mix(scope.reference)
    if not (support[thirds[0]].any() and support[thirds[-1]].any()):
        return Lack.TAIL_EXAMPLES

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
            Estimate.of_rate((blend.held_out if blend else everyone)["accuracy"][rows], design),
            change(everyone, members),
            change(blend.held_out, everyone) if blend else None,
            {name: Estimate.of_rate(own["accuracy"][rows], design) for name, own in families.items()},
        )

    bands = {name: band(some) for name, some in zip(names, thirds, strict=True) if support[some].any()}
    return Tail(bands, Change.between(bands["tail"].accuracy, bands["head"].accuracy))
