"""The jobs of `detect`: how far the uncertainties of two runs of examples lie apart."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag.engine.batch import Batch, BlockShape
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.padding import aligned, pad_examples
from ensemble_diag.engine.read_ahead import Block
from ensemble_diag.engine.tallies import (
    ENTROPY,
    MISTAKES,
    ORDERED_PAIRS,
    RIGHTS,
    RISK,
    TINY_CODE,
    Tallies,
    unpacked,
    weighted_keys,
)
from ensemble_diag.store import SplitData

SCORES = ("confidence", "entropy", "mutual_information")
PASSING = 0.95  # of the reference

_LOSSES = Needs.ENTROPY.losses
_LOWERED = 5 << 23  # off a float32's bits, divides it by 32. Below 1, they leave room for one more bit
_FAINT = 2e-6  # nats. The kernels' entropies cannot order values below this
_MOST_FAINT_PAIRS = 2e-3  # of all pairs, beyond which a predictor needs float64
_ROUNDING = 1e-6  # a mutual information below this share of the entropy is none
_CHUNK = 100_000  # values that are worked on in one go, while they are in cache


@dataclass(frozen=True)
class Joined:
    """Two splits end to end, for a sweep."""

    first: SplitData
    second: SplitData

    @property
    def n_examples(self) -> int:
        return self.first.n_examples + self.second.n_examples

    @property
    def n_classes(self) -> int:
        return self.first.n_classes

    @property
    def on_disk(self) -> bool:
        return self.first.on_disk and self.second.on_disk

    @property
    def weights(self) -> np.ndarray | None:
        """Each split's have a mean of 1."""
        splits = self.first, self.second
        if all(split.weights is None for split in splits):
            return None
        own = (np.ones(split.n_examples) if split.weights is None else split.weights for split in splits)
        return np.concatenate([each / each.mean() for each in own])

    def resident(self, models: np.ndarray) -> None:
        return None

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        seam = self.first.n_examples
        if start < seam:
            self.first.read(models, start, min(stop, seam), out)
        if stop > seam:
            self.second.read(models, max(start - seam, 0), stop - seam, out[:, max(seam - start, 0) :])


@dataclass(frozen=True)
class Entropies(SweepJob):
    """Each predictor's entropy on each example."""

    labels: np.ndarray  # any will do
    in_float64: bool

    @property
    def kernel(self) -> str | None:
        return None if self.in_float64 else "score"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * n_examples + 8 * _LOSSES * block.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        return {"entropies": self._uncertainties(batch)[1]}

    def _uncertainties(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Sort keys and entropies. Each example of a block has a cell, so that its sum is its own value."""
        labels, rows, local = pad_examples(self.labels.astype(np.int32)), batch.block.rows, threading.local()
        tallies = Tallies(
            labels=labels,
            cells=np.arange(len(self.labels), dtype=np.int32) % np.int32(rows),
            masks=np.empty((0, len(labels))),
            sums=np.empty((0, _LOSSES, rows)),
            sort_keys=aligned((len(batch), len(labels)), np.int32),
            predictions=aligned((0, len(labels)), batch.block.class_type),
            probabilities=np.empty((0, len(self.labels), batch.source.n_classes)),
        )

        def work(block: Block, out: np.ndarray) -> None:
            if not hasattr(local, "sums"):
                local.sums = np.zeros((len(batch), _LOSSES, rows))
            batch.score(tallies, block, local.sums)
            out[:, block.examples] = local.sums[:, ENTROPY, : block.size]
            local.sums[:, ENTROPY] = 0  # the other sums are never read

        entropies = np.empty((len(batch), len(self.labels)), np.float32)
        batch.visit(work, entropies)
        return tallies.sort_keys[:, : len(self.labels)], entropies


@dataclass(frozen=True)
class Separate(Entropies):
    """Gives `areas` as (predictor, score, ROC area or share that passes), and `needs_float64`.

    The examples before the `seam` are the reference's.
    """

    seam: int
    weights: np.ndarray | None
    shares: Any  # sparse, (predictor, model). A row that is empty gets no mutual information
    of_models: np.ndarray  # their `Entropies`

    def __call__(self, batch: Batch) -> Arrays:
        keys, entropies = self._uncertainties(batch)
        areas, faint = np.full((len(batch), len(SCORES), 2), np.nan), np.zeros(len(batch))
        shares, step = self.shares[batch.rows], max(_CHUNK // len(self.labels), 1)
        is_pool, rank = np.diff(shares.indptr) > 0, self._ranker(batch)

        def work(rows: np.ndarray) -> None:
            codes, entropy = keys[rows] >> 1, entropies[rows]
            own = _codes(entropy)
            if self.in_float64:  # too small for a float32, an entropy follows the confidence
                own = np.where(codes > TINY_CODE, own, codes)
            areas[rows, 0], areas[rows, 1], faint[rows] = rank(codes), rank(own), self._faint_pairs(entropy)
            if is_pool[rows[0]]:
                information = entropy - shares[rows] @ self.of_models
                information *= information > _ROUNDING * entropy
                faint[rows], areas[rows, 2] = self._faint_pairs(information), rank(_codes(information))

        kinds = np.flatnonzero(is_pool), np.flatnonzero(~is_pool)
        batch.workers.run(work, [own[at : at + step] for own in kinds for at in range(0, len(own), step)])
        return {"areas": areas, "needs_float64": faint > _MOST_FAINT_PAIRS}

    def _faint_pairs(self, values: np.ndarray) -> np.ndarray:
        """The share of the pairs of examples, one from each side, whose order is not to be trusted."""
        faint, seam = values < _FAINT, self.seam
        if self.weights is not None:
            faint = faint * self.weights
            return faint[:, :seam].mean(1) * faint[:, seam:].mean(1)
        pairs = [np.count_nonzero(row[:seam]) * np.count_nonzero(row[seam:]) for row in faint]
        return np.array(pairs, float) / (seam * (len(self.labels) - seam))

    def _ranker(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        """From codes that rise with a score, which it overwrites. The other split's are keyed as mistakes."""
        seam, size, bounds = self.seam, len(self.labels), np.array([0, len(self.labels)])
        side = (np.arange(size) >= seam).astype(np.int32)
        weights = None if self.weights is None else pad_examples(self.weights.astype(np.float32))
        width, last = len(pad_examples(side)), int(np.ceil(PASSING * seam - 1e-9)) - 1

        def rank(codes: np.ndarray) -> np.ndarray:
            keys = np.empty((len(codes), width), np.int32)
            np.bitwise_or(np.left_shift(codes, 1, out=codes), side, out=keys[:, :size])
            keys = keys if weights is None else weighted_keys(keys, weights)
            keys[:, :size].sort()
            sums = np.zeros((len(keys), 1, RISK + 1))
            batch.scans.scan_ranks(keys, bounds, False, sums)
            if weights is None:
                passed = [_count_passed(row, seam, last) / (size - seam) for row in keys[:, :size]]
            else:
                passed = [_weight_passed(*unpacked(row)) for row in keys[:, :size]]
            area = sums[:, 0, ORDERED_PAIRS] / (sums[:, 0, RIGHTS] * sums[:, 0, MISTAKES])
            return np.column_stack([area, passed])

        return rank


def _codes(nats: np.ndarray) -> np.ndarray:
    """Integers in the same order. What rounding took below zero is zero."""
    codes = np.maximum(nats.view(np.int32), _LOWERED)
    codes -= _LOWERED
    return codes


def _count_passed(keys: np.ndarray, seam: int, last: int) -> int:
    """The others that are no higher than the reference's key of rank `last`, which cannot lie before that."""
    own = np.flatnonzero(keys[last:] & 1 == 0)
    end = keys.searchsorted(keys[last + own[last - seam]] | np.int32(1), "right")
    return int(end - seam + len(own) - own.searchsorted(end - last))


def _weight_passed(keys: np.ndarray, weights: np.ndarray) -> float:
    other = weights * (keys & 1)
    so_far = (weights - other).cumsum()
    last = keys[np.searchsorted(so_far, PASSING * so_far[-1] * (1 - 1e-7))]  # the weights are float32
    return other[: np.searchsorted(keys, last | 1, "right")].sum() / other.sum()
