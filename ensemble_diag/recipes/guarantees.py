"""Fitting a recipe's thresholds on held-out examples, and deciding whether they carry a guarantee.

Each `fitted_` function returns one field of the recipe. `FitExamples` chooses the examples and checks the
assumptions of the guarantee, for these functions and for the analyses `conformal` and `abstain`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ensemble_diag._messages import advice_for, checked_count, counted, listing, option, warn
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.base import BaseRecipe, call_name
from ensemble_diag.recipes.inputs import check_members
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store
from ensemble_diag.store.clusters import find_clusters
from ensemble_diag.store.default_splits import TEST, VALIDATION, fit_split, labelled_splits
from ensemble_diag.store.selecting import HELD_PART, share_examples

_MIX_P_VALUE = 1e-3  # Below this p-value, two splits are taken to have different class mixes.
_LEAST_EXPECTED = 5  # Classes with a lower expected count are merged for that test.
_LEAST_TO_JUDGE = 10  # A class with fewer examples may be poorly covered by chance.


def fitted_sets(
    recipe: BaseRecipe, store: StoreLike, alpha: float, by_class: bool | None, **options: Any
) -> dict[str, Any]:
    """Fit the thresholds of prediction sets. `options` are those of `FitExamples.of`."""
    alpha = thresholds.checked_share("alpha", alpha)
    is_default = by_class is None
    by_class = recipe._has_rule if by_class is None else by_class
    examples = FitExamples.of(as_store(store), recipes=[recipe], **options).for_sets(recipe, by_class)
    probabilities, labels, columns = held_out_predictions(recipe, examples)
    with np.errstate(divide="ignore"):
        losses = -np.log(probabilities[np.arange(len(labels)), labels])[None]
    found = thresholds.thresholds_for_sets(
        losses, examples.labels, len(columns), alpha, by_class, examples.prior
    )[0]
    found = found[columns] if by_class else found.repeat(len(recipe.classes))
    if shortage := examples.shortage_for_sets(alpha, by_class):
        warn(shortage)
    own = {"alpha": alpha, "by_class": bool(by_class), "thresholds": found.tolist()}
    covered = np.exp(-losses[0]) >= found[labels]
    if recipe._has_rule:
        covered |= recipe._predicted(probabilities) == labels
    coverage, counts = _coverage_of_classes(recipe, covered, labels)
    worst = np.lexsort([coverage, counts == 0])[0]
    own["worst_class"] = {
        "class": recipe.classes[worst],
        "coverage": float(coverage[worst]),
        "n_examples": int(counts[worst]),
    }
    missed = (coverage < (1 - alpha) / 2) & (counts >= _LEAST_TO_JUDGE)
    if is_default and not by_class and missed.any():
        warn(
            f"The sets cover {1 - alpha:.0%} of all examples, but only "
            f"{np.average(coverage[missed], weights=counts[missed]):.1%} of those of "
            f"{listing(recipe._labels[missed])}. To cover every class, fit them with "
            f"{option('by_class', True)}."
        )
    return own | origin_of(examples, examples.flaws(recipe, by_class=by_class))


def _coverage_of_classes(
    recipe: BaseRecipe, covered: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's coverage and count, ignoring classes that have no share in the recipe's mix."""
    if recipe.class_mix is not None and (is_wanted := np.array(recipe.class_mix)[labels] > 0).any():
        covered, labels = covered[is_wanted], labels[is_wanted]
    counts = np.bincount(labels, minlength=len(recipe.classes))
    return np.bincount(labels, covered, len(counts)) / np.maximum(counts, 1), counts


def fitted_abstention(
    recipe: BaseRecipe, store: StoreLike, max_error: float, **options: Any
) -> dict[str, Any]:
    """Fit the confidence threshold of abstention. `options` are those of `FitExamples.of`."""
    max_error = thresholds.checked_share("max_error", max_error)
    examples = FitExamples.of(as_store(store), recipes=[recipe], **options).for_abstention(recipe)
    probabilities, labels, _ = held_out_predictions(recipe, examples)
    confidence, wrong = recipe._confidence(probabilities), recipe._predicted(probabilities) != labels
    places = thresholds.candidate_places(len(labels))
    candidates = thresholds.confidence_thresholds(np.sort(1 - confidence)[places])
    passed = confidence >= candidates[:, None]
    counts = passed.sum(axis=1), (passed & wrong).sum(axis=1)
    found = float(thresholds.safest_threshold(candidates, *counts, max_error))
    if never := found == thresholds.NEVER:
        needed = float(thresholds.examples_for_abstention(*counts, max_error))
        warn(f"The recipe will answer nothing. {examples.shortage_for_abstention(max_error, needed)}")
    own = {"max_error": max_error, "threshold": None if never else found}
    return own | origin_of(examples, examples.flaws(recipe))


def held_out_predictions(
    recipe: BaseRecipe, examples: FitExamples
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return probabilities and labels in the recipe's order, and each class's position in the store."""
    check_members(recipe.members, examples.store.models.index[examples.split.present])
    bound = BoundRecipe.of(recipe, examples.store, examples.split)
    return bound.probabilities(examples.rows), np.argsort(bound.columns)[examples.labels], bound.columns


def origin_of(examples: FitExamples, flaws: list[str]) -> dict[str, Any]:
    """Record what thresholds were fitted on, and warn if they have no guarantee."""
    if flaws:
        warn(" ".join(["There is no guarantee.", *flaws]))
    return {
        "fit": examples.split.name,
        "n_examples": len(examples.rows),
        "one_per_group": bool(examples.one_per_group),
        "reweighted": examples.prior is not None,
        "void": " ".join(flaws) or None,
    }


@dataclass(frozen=True, eq=False)
class FitExamples:
    """The examples on which thresholds are fitted, and the class mix that they are to hold under."""

    store: LogitStore
    split: SplitData
    rows: np.ndarray  # The positions of the examples in the split, in ascending order.
    labels: np.ndarray  # The labels of those rows.
    one_per_group: bool
    seed: int
    prior: np.ndarray | None = None  # A declared target prior, in the store's order of classes.
    lacking: tuple[str, ...] = ()  # The classes that are in the prior but have no example.

    @classmethod
    def of(
        cls,
        store: LogitStore,
        fit: str | None,
        recipes: Collection[BaseRecipe],
        one_per_group: bool,
        seed: int,
    ) -> Self:
        """Choose the examples of split `fit` or, by default, of a split that no recipe was chosen on."""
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
        return cls(store, split, rows, labels[rows], one_per_group, seed)

    def for_sets(self, recipe: BaseRecipe, by_class: bool) -> Self:
        """Attach the recipe's target prior, if any. Sets by class need none, as they hold under any mix."""
        return self if by_class else replace(self, prior=self._target_prior(recipe))

    def for_abstention(self, recipe: BaseRecipe) -> Self:
        """Draw the largest stratified sample that follows the recipe's target prior, if it has one."""
        prior, counts = self._target_prior(recipe), self._counts
        if prior is None:
            return self
        if lacking := np.array(self.store.classes)[(prior > 0) & (counts == 0)].tolist():
            return replace(self, lacking=tuple(lacking))
        rng, size = np.random.default_rng(self.seed), np.min(counts[prior > 0] / prior[prior > 0])
        # Systematic rounding gives each class exactly its share on average.
        wanted = np.diff(np.floor(np.append(0, size * prior.cumsum()) + rng.random()))
        order = rng.permutation(len(self.rows))
        order = order[np.argsort(self.labels[order], kind="stable")]
        labels = self.labels[order]
        kept = np.sort(order[np.arange(len(order)) - np.searchsorted(labels, labels) < wanted[labels]])
        return replace(self, rows=self.rows[kept], labels=self.labels[kept], prior=prior)

    def flaws(self, recipe: BaseRecipe | None = None, *, by_class: bool = False) -> list[str]:
        """List each reason why there is no guarantee, with what to do."""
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
        if clusters := find_clusters(split):
            found.append(
                f"The examples of split {split.name!r} are alike within {clusters.description}, so they are "
                "not independent. Annotate the split with its groups, such as sites or days, and fit with "
                f"{option('one_per_group', True)}."
            )
        if split.weights is not None and np.ptp(weights := split.weights[self.rows]) > 1e-12 * weights.max():
            found.append(
                f"The examples of split {split.name!r} have weights, which the thresholds ignore. Fit on "
                "a split that is drawn as new examples will be, with no weights."
            )
        if recipe and not by_class and (mismatch := self._mismatch_of_mix(recipe)):
            found.append(mismatch)
        return found

    def shortage_for_sets(self, alpha: float, by_class: bool) -> str:
        """Explain that there are too few examples for `alpha`, or return an empty string."""
        needed, name = thresholds.examples_for_sets(alpha), self.split.name
        start = f"{option('alpha', alpha)} needs {counted(needed, 'example')}"
        if self.prior is not None:
            if thresholds.reserved_share(self._counts, self.prior) <= alpha + 1e-12:
                return ""
            rare = np.array(self.store.classes)[self._counts * alpha < self.prior]
            return (
                f"Under the target prior, {option('alpha', alpha)} needs more examples of "
                f"{listing(rare) or 'the rare classes'} than split {name!r} gives, so every set holds every "
                "class."
            )
        if not by_class:
            message = f"{start}, and split {name!r} gives {len(self.rows):,}, so every set holds every class."
            return message if len(self.rows) < needed else ""
        rare = np.array(self.store.classes)[self._counts < needed]
        message = f"{start} of a class. Split {name!r} gives fewer of {listing(rare)}: every set holds those."
        return message if len(rare) else ""

    def shortage_for_abstention(self, max_error: float, needed: float) -> str:
        """Explain why no threshold meets `max_error`, given how many examples it would take."""
        start = f"No threshold can guarantee {option('max_error', max_error)}"
        if np.isinf(needed):
            return (
                f"{start}: even the most confident 5% of split {self.split.name!r} err that often. "
                "Allow a higher error."
            )
        unit = "group" if self.one_per_group else "example"
        drawn = "" if self.prior is None else " that follow the target prior"
        return (
            f"{start} from the {counted(len(self.rows), unit)} of split {self.split.name!r}{drawn}. At the "
            f"same rates of error it would take about {needed:,.0f}."
        )

    @property
    def _counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.split.n_classes)

    def _mix_of(self, recipe: BaseRecipe) -> np.ndarray:
        """Return the recipe's class mix, in the store's order of classes."""
        mix, classes = np.array(recipe.class_mix, float), self.store.classes
        if set(classes) == set(recipe.classes):
            by_name = dict(zip(recipe.classes, mix, strict=True))
            mix = np.array([by_name[name] for name in classes])
        return mix / mix.sum()

    def _target_prior(self, recipe: BaseRecipe) -> np.ndarray | None:
        return self._mix_of(recipe) if recipe._has_declared_mix else None

    def _mismatch_of_mix(self, recipe: BaseRecipe) -> str:
        """Say why the thresholds may not hold under the recipe's class mix, if there is a reason."""
        if recipe.class_mix is None:
            return thresholds.UNKNOWN_MIX
        mix, split = self._mix_of(recipe), self.split
        assert split.labels is not None
        if recipe.class_mix_examples is None:
            if not self.lacking:
                return ""
            return (
                f"The recipe's target prior includes {listing(self.lacking)}, of which split {split.name!r} "
                "gives no example. Fit on a split that has every class."
            )
        counts = np.bincount(split.labels, split.weights, len(mix))
        sizes = np.array([recipe.class_mix_examples, split.n_examples], float)
        if split.groups is not None:  # A group's examples may all be of one class.
            sizes *= split.n_examples / np.sum(np.bincount(split.groups) ** 2.0)
        if not _are_different_mixes(np.stack([mix, counts / counts.sum()]), sizes):
            return ""
        return (
            f"The recipe is for the class mix of split {recipe.fit!r}, and split {split.name!r} has another. "
            f"Declare the mix of new examples with {call_name('with_prior')}, or select with "
            f"{option('target_prior')}. Sets by class, and a target for the recall or the false positive "
            "rate, hold under any mix."
        )


def _are_different_mixes(mixes: np.ndarray, sizes: np.ndarray) -> bool:
    """Apply Pearson's test of homogeneity to two class mixes, estimated from `sizes` examples."""
    from scipy.special import chdtrc

    pooled = sizes @ mixes / sizes.sum()
    order = np.argsort(pooled, kind="stable")
    expected = pooled[order] * sizes.min()
    # Rare classes are merged with their neighbours in frequency, and every other class is a cell of its own.
    cells = np.unique(np.floor(expected.cumsum() / _LEAST_EXPECTED).clip(1), return_inverse=True)[1]
    gaps, shares = np.bincount(cells, (mixes[0] - mixes[1])[order]), np.bincount(cells, pooled[order])
    statistic = np.sum(gaps**2 / shares) / np.sum(1 / sizes)
    return len(shares) > 1 and bool(chdtrc(len(shares) - 1, statistic) < _MIX_P_VALUE)


def _unseen_split(store: LogitStore, recipes: Collection[BaseRecipe]) -> str | None:
    """Find a held-out, validation or test split that no recipe was chosen on.

    Other splits are never chosen by default, since they may hold shifted data.
    """
    labelled = labelled_splits(store)
    usual = [name for name in labelled if name.endswith(HELD_PART)]
    usual += [name for name in (*VALIDATION, TEST) if name in labelled and (recipes or usual)]
    unseen = (name for name in usual if not any(share_examples(each.fit, name) for each in recipes))
    return next(unseen, usual[0] if usual else None)
