"""The examples that thresholds are fitted on, and whether a guarantee follows from them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ensemble_diag._messages import advice_for, checked_count, counted, listing, option
from ensemble_diag.recipes import thresholds
from ensemble_diag.store import LogitStore, SplitData
from ensemble_diag.store.default_splits import TEST, VAL, fit_split, labelled_splits
from ensemble_diag.store.selecting import HELD_PART, share_examples

if TYPE_CHECKING:
    from ensemble_diag.recipes.recipe import Recipe

_OTHER_MIX = 1e-3  # the p-value below which labels were not drawn from a prior


@dataclass(frozen=True, eq=False)
class FitExamples:
    store: LogitStore
    split: SplitData
    rows: np.ndarray  # of the split, ascending
    labels: np.ndarray  # of those rows
    one_per_group: bool

    @classmethod
    def of(
        cls, store: LogitStore, fit: str | None, recipes: Collection["Recipe"], one_per_group: bool, seed: int
    ) -> Self:
        checked_count("seed", seed, 0)
        split, labels = fit_split(store, _unseen_split(store, recipes) if fit is None else fit)
        rows = np.arange(len(labels)) if split.weights is None else np.flatnonzero(split.weights)
        if one_per_group:
            if split.groups is None:
                raise ValueError(
                    f"Split {split.name!r} has no groups to draw from. Annotate them, or leave out "
                    f"{option('one_per_group')}."
                )
            rows = np.random.default_rng(seed).permutation(rows)
            rows = np.sort(rows[np.unique(split.groups[rows], return_index=True)[1]])
        return cls(store, split, rows, labels[rows], one_per_group)

    def flaws(self, recipe: "Recipe | None" = None, *, by_class: bool = False) -> list[str]:
        """Each reason why there is no guarantee, with what to do."""
        split, found = self.split, []
        if recipe and share_examples(recipe.fit, split.name):
            cut = advice_for(python="store.hold_out(split)", command="`ensemble-diag hold-out`")
            found.append(
                f"The recipe was chosen on split {recipe.fit!r}, so it has seen the examples of "
                f"{split.name!r}. Name another split with {option('fit')}, or hold some back with {cut} and "
                "select again."
            )
        if split.groups is not None and np.bincount(split.groups[self.rows]).max() > 1:
            found.append(
                f"The examples of split {split.name!r} come in groups, so they are not independent. "
                f"{option('one_per_group', True)} fits on one from each."
            )
        if split.weights is not None and np.ptp(weights := split.weights[self.rows]) > 1e-12 * weights.max():
            found.append(
                f"The examples of split {split.name!r} have weights, which the thresholds ignore. Fit on a "
                "split that is drawn as new examples will be, with no weights."
            )
        if recipe and not by_class and self._is_for_another_mix(recipe):
            found.append(
                f"The recipe is for a target prior, which split {split.name!r} is not known to follow. Fit "
                "on a split with that mix of classes, or use sets by class, which hold under any mix."
            )
        return found

    def shortage_for_sets(self, alpha: float, by_class: bool) -> str:
        """Empty if there are enough examples."""
        needed, name = thresholds.examples_for_sets(alpha), self.split.name
        start = f"{option('alpha', alpha)} needs {counted(needed, 'example')}"
        if not by_class:
            have = f"{start}, and split {name!r} gives {len(self.rows):,}, so every set holds every class."
            return have if len(self.rows) < needed else ""
        rare = np.array(self.store.classes)[np.bincount(self.labels, minlength=self.split.n_classes) < needed]
        have = f"{start} of a class. Split {name!r} gives fewer of {listing(rare)}: every set holds those."
        return have if len(rare) else ""

    def shortage_for_abstention(self, max_error: float, needed: float) -> str:
        start = f"No threshold can promise {option('max_error', max_error)}"
        if np.isinf(needed):
            return f"{start}: even the surest 5% of split {self.split.name!r} err that often. Allow more."
        unit = "group" if self.one_per_group else "example"
        return (
            f"{start} from the {counted(len(self.rows), unit)} of split {self.split.name!r}. At the "
            f"same rates of error it would take about {needed:,.0f}."
        )

    def _is_for_another_mix(self, recipe: "Recipe") -> bool:
        return recipe.class_mix_examples is None


def _unseen_split(store: LogitStore, recipes: Collection["Recipe"]) -> str | None:
    """What was held out, `val` or `test`, if no recipe saw it. Any other split may be a shifted one."""
    labelled = labelled_splits(store)
    usual = [name for name in labelled if name.endswith(HELD_PART)]
    usual += [name for name in (VAL, TEST) if name in labelled and (recipes or usual)]
    unseen = (name for name in usual if not any(share_examples(each.fit, name) for each in recipes))
    return next(unseen, usual[0] if usual else None)
