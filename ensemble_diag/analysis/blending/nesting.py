"""Folds within folds, so that the examples which score a recipe took no part in any of its choices."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.folds import cut, held_out
from ensemble_diag.store.records import OWN_FOLDS, SAMPLE_WEIGHT

_INNER = 4  # folds, where the outer ones are too few to serve


class Round(NamedTuple):
    """One making of a recipe: on all the examples, or without one fold."""

    mask: int  # the examples that it may use
    inner: np.ndarray  # for each of them, the mask of a fit that did without it as well; -1 for the others


@dataclass(frozen=True)
class Nesting:
    masks: np.ndarray  # (mask, example): all, then without each fold, then the inner ones
    rounds: list[Round]  # in the same order

    @classmethod
    def flat(cls, problem: Problem) -> "Nesting":
        """Use no inner folds. A choice among a few simple blends can be made on their own examples."""
        masks = np.vstack([np.ones(len(problem.fold_of), bool), ~held_out(problem.fold_of)])
        return cls(masks, [Round(place, np.where(mask, place, -1)) for place, mask in enumerate(masks)])

    @classmethod
    def nested(cls, problem: Problem) -> "Nesting":
        fold_of, count = problem.fold_of, int(problem.fold_of.max()) + 1
        masks = [np.ones(len(fold_of), bool), *(fold_of != fold for fold in range(count))]
        rounds = [Round(0, 1 + fold_of)]
        if count >= _INNER:  # a fit without two folds is an inner one for both
            shared = np.full((count, count), -1)
            for pair in combinations(range(count), 2):
                shared[pair] = shared[pair[::-1]] = len(masks)
                masks.append(~np.isin(fold_of, pair))
            return cls(
                np.array(masks), rounds + [Round(1 + fold, shared[fold, fold_of]) for fold in range(count)]
            )

        split = problem.split
        columns = {name: values for name, values in split.columns.items() if name != OWN_FOLDS}
        for fold in range(count):
            seen = fold_of != fold
            weighted = replace(split, columns=columns | {SAMPLE_WEIGHT: Design.of(split).shares * seen})
            inner = cut(weighted, _INNER, problem.seed)
            rounds.append(Round(1 + fold, np.where(seen, len(masks) + inner, -1)))
            masks += [seen & (inner != each) for each in range(inner.max() + 1)]
        return cls(np.array(masks), rounds)
