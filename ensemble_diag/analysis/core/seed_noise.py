"""The variance of a mean over ensembles: over the examples, and over the seeds of the models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag.analysis.core.context import check_room
from ensemble_diag.analysis.core.design import value_and_variance
from ensemble_diag.analysis.core.sampling import COPIES, Sampler
from ensemble_diag.analysis.core.scoring import member_shares
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors

_LEAST_FREEDOM = 10  # that must be left if the models' effects are fitted


class Spread(NamedTuple):
    """What the differences between seeds say of their mean."""

    variance: Any = 0.0
    noise: Any = 0.0  # the part of it that is due to the examples
    freedom: Any = 1


@dataclass(frozen=True)
class Mean:
    """Ensembles whose scores are averaged. A *unit* is a model, or models that are always together."""

    ensembles: np.ndarray
    holds: Any = None  # sparse (unit, ensemble), if each unit can be left out in turn

    @classmethod
    def of(cls, everyone: Predictors, rows: np.ndarray) -> "Mean":
        if len(rows) == 1:
            return cls(rows)
        own = everyone.take(rows)
        holds = (member_shares(own, own.distinct_models).T > 0).astype(float).tocsr()
        if holds.sum(1).max() == len(rows):
            return cls(rows)
        holds.sort_indices()
        units = {
            holds.indices[start:stop].tobytes(): row
            for row, (start, stop) in enumerate(pairwise(holds.indptr))
        }
        return cls(rows, holds[sorted(units.values())])

    @property
    def n_sums(self) -> int:
        return 1 if self.holds is None else 1 + self.holds.shape[0]

    def summands(self) -> Any:
        """Sparse (sum, ensemble): all the ensembles, then those that hold each unit."""
        from scipy import sparse

        everyone = sparse.coo_array(np.ones((1, len(self.ensembles))))
        return everyone if self.holds is None else sparse.vstack([everyone, self.holds])

    def samples(self, sums: np.ndarray) -> np.ndarray:
        """From the samples of those sums."""
        return sums[0] / len(self.ensembles)

    def spread(self, sums: np.ndarray) -> Spread:
        if self.holds is None:
            return Spread()
        moves, noise = value_and_variance(self._left_out(sums))
        freedom = min(self.holds.shape) - 1
        return Spread(self._scale * np.sum(moves**2), self._scale * np.sum(noise), freedom)

    def _left_out(self, sums: np.ndarray) -> np.ndarray:
        without = (sums[0] - sums[1:]) / (len(self.ensembles) - self.holds.sum(1))[:, None]
        return without - without.mean(0)

    @cached_property
    def _scale(self) -> float:
        """What makes the squared moves unbiased if each unit adds an effect of its own to its ensembles.

        For all subsets of S models, or for S ensembles that share none, it is the jackknife's (S - 1) / S.
        Between the two, the jackknife would count an ensemble once for each of its members.
        """
        effects = (self.summands() @ self.holds.T).toarray()
        return float(np.sum(self.samples(effects) ** 2) / np.sum(self._left_out(effects) ** 2))


def of_sampled_subsets(subsets: Sequence[np.ndarray], scores: np.ndarray, n_models: int) -> Spread:
    """How far the mean score of some subsets may lie from that of all the subsets of their size.

    Each model must be in equally many. Its own effect then cancels, and what such effects leave is counted.
    """
    unseen = max(1 - len(subsets) / math.comb(n_models, len(subsets[0])), 0)
    holds = np.zeros((len(subsets), n_models))
    np.put_along_axis(holds, np.array(subsets), 1, axis=1)
    if len(subsets) < n_models + _LEAST_FREEDOM:
        holds = np.ones((len(subsets), 1))
    effects, _, rank, _ = np.linalg.lstsq(holds, scores, rcond=None)
    freedom = max(len(subsets) - int(rank), 1)
    return Spread(unseen * np.sum((scores - holds @ effects) ** 2) / freedom / len(subsets), 0.0, freedom)


def check_sums(sampler: Sampler, means: Sequence[Mean]) -> None:
    """Refuse what cannot be held: a mean is never cut in parts."""
    size = max(mean.n_sums for mean in means) * sampler.bytes_each
    check_room(size, "Ask for fewer metrics, or groups of fewer models.", copies=COPIES)


def sums_of_means(
    sampler: Sampler, predictors: Predictors, scores: Any, means: Sequence[Mean]
) -> Iterator[tuple[int, Arrays]]:
    """Each mean that the split can score, with the samples of its sums. A sweep takes as many as fit.

    `scores` is sparse (ensemble, predictor), and makes each ensemble's score or difference.
    """
    from scipy import sparse

    absent = np.ones(len(predictors))
    absent[predictors.within(sampler.split.present)] = 0
    lacks = abs(scores) @ absent
    numbers = np.flatnonzero([not lacks[mean.ensembles].any() for mean in means])
    room = max(sampler.resources.memory // (COPIES * sampler.bytes_each), 1)
    chunk_of = np.cumsum([means[number].n_sums for number in numbers.tolist()]) // room
    for chunk in (numbers[chunk_of == each].tolist() for each in np.unique(chunk_of)):
        summands = sparse.block_diag([means[number].summands() for number in chunk], "csr")
        own = scores[np.concatenate([means[number].ensembles for number in chunk])]
        used = np.unique(own.indices)
        samples = sampler.samples(predictors.take(used), summands @ own[:, used])
        stop = 0
        for number in chunk:
            start, stop = stop, stop + means[number].n_sums
            yield number, {name: values[start:stop] for name, values in samples.items()}
