"""The members' probabilities, laid out for fits that pass over them many times.

The size of the features depends only on the shape of the split, so `memory` never changes a result. A long
split is subsampled, and with many classes each example keeps a weighted sample of them. A *slot* is one of
the classes that an example keeps. Examples are the last axis, which makes sums over classes fast.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.masks import masked_classes
from ensemble_diag.blending.held_out import class_major, read_rows
from ensemble_diag.blending.problem import Problem
from ensemble_diag.poolings import log_softmax

# With more than `_MAX_CLASSES` classes, an example keeps its true class, the likeliest others, and a few
# that are drawn from the rest (a sampled softmax).
_MAX_CLASSES, _LIKELIEST, _DRAWN = 40, 15, 8
# A blend has few parameters, so rows beyond these limits cost time and gain very little.
_MAX_ROWS, _MIN_ROWS = 40_000, 2_000
_MAX_SCORES = 400_000  # The limit on rows times slots.
_MAX_TRUE_PROBS = 2**21  # The limit on rows times models.
_SCORES_PER_BLOCK, _VALUES_PER_BLOCK = 2**14, 2**19  # A block's temporary arrays then stay in the cache.
_MAX_MEAN_REPEATS = 10  # Whole weights with a higher mean are taken for survey weights, not for repeats.
_MIN_LOG_PROB = -160.0  # The square root of this probability is still a normal float32.
_MIN_LOG_ODDS = -14  # With this floor, a Hessian does not vanish where a blend is certain.
_MASKED = -1e4  # The log count of a slot that stands for no class.


class Spool(AbstractContextManager["Spool"]):
    """A sequence of arrays that is written once and read many times, in memory or in a temporary file."""

    def __init__(self, *, in_memory: bool) -> None:
        self._file = None if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self._arrays: list[np.ndarray] = []
        self._length = 0

    def append(self, values: np.ndarray) -> None:
        self._length += 1
        if self._file:
            np.save(self._file, values)
        else:
            self._arrays.append(values)

    def __iter__(self) -> Iterator[np.ndarray]:
        if not self._file:
            return iter(self._arrays)
        self._file.seek(0)
        return (np.load(self._file) for _ in range(self._length))

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()


class Slots(NamedTuple):
    """The classes that the slots of one block of examples stand for."""

    rows: slice  # The block's place among the sampled examples.
    true: np.ndarray  # Each example's true class, as an index into a flattened (slot, example) array.
    one_hot: np.ndarray  # The same, as a (slot, example) array that is 1 at the true class.
    classes: np.ndarray  # (slot, example), or a single column if all examples keep all classes.
    log_counts: np.ndarray  # The logarithm of the number of classes that a slot stands for, shaped likewise.

    def at_true(self, scores: np.ndarray) -> np.ndarray:
        """Pick the true class from (..., slot, example) scores."""
        return scores.reshape(*scores.shape[:-2], -1).take(self.true, axis=-1)

    def softmax(self, scores: np.ndarray) -> np.ndarray:
        """Turn (slot, example) scores into the probabilities at which a Hessian is taken."""
        scores = scores + self.log_counts
        odds = np.exp(np.maximum(scores - scores.max(0), _MIN_LOG_ODDS))
        return odds / odds.sum(0)


class Features(AbstractContextManager["Features"]):
    """The square roots of the models' probabilities on a sample of the fit split.

    Iterating gives each block's `Slots` and its (model, slot, example) roots. A class that the split lacks
    is masked wherever classes get parameters of their own, so that no fit learns that it never occurs.

    Attributes
    ----------
    rows, weights, labels
        The sampled rows of the split, how many examples each counts for, and their labels.
    true_probs
        The (model, example) probabilities of the true class.
    """

    def __init__(self, problem: Problem, same_rows_as: "Features | None" = None) -> None:
        split, rng, models = problem.split, np.random.default_rng(problem.seed), problem.models
        self.n_models, self.n_classes = len(models), split.n_classes
        self.has_all_classes = split.n_classes <= _MAX_CLASSES
        self.n_slots = split.n_classes if self.has_all_classes else 1 + _LIKELIEST + _DRAWN
        self.rows: np.ndarray
        self.weights: np.ndarray
        if same_rows_as is None:
            size = max(min(_MAX_ROWS, _MAX_SCORES // self.n_slots, _MAX_TRUE_PROBS // len(models)), _MIN_ROWS)
            self.rows, self.weights = subsample(problem.labels, example_counts(problem), size, rng)
        else:
            self.rows, self.weights = same_rows_as.rows, same_rows_as.weights
        self.labels = problem.labels[self.rows]
        self.seen = ~np.isin(np.arange(split.n_classes), problem.unseen)
        self.true_probs = np.empty((len(models), len(self.rows)), np.float32)
        self.slots: list[Slots] = []
        self._memory = problem.resources.memory
        self._roots = self.spool(len(models))

        step = max(min(_SCORES_PER_BLOCK, _VALUES_PER_BLOCK // len(models)) // self.n_slots, 1)
        for start in range(0, len(self.rows), step):
            self._read_block(problem, slice(start, start + step), rng)

    def __iter__(self) -> Iterator[tuple[Slots, np.ndarray]]:
        return zip(self.slots, self._roots, strict=True)

    def __exit__(self, *error: object) -> None:
        self._roots.__exit__(*error)

    def spool(self, count: int) -> Spool:
        """Make room for `count` values in each slot, in memory if they take up to a quarter of it."""
        return Spool(in_memory=4 * count * self.n_slots * len(self.rows) <= self._memory // 4)

    def _read_block(self, problem: Problem, rows: slice, rng: np.random.Generator) -> None:
        split, models, labels = problem.split, problem.models, self.labels[rows]
        pieces = []
        for places, logits in read_rows(split, models, self.rows[rows]):
            log_probs, log_counts = log_softmax(class_major(logits)), np.zeros(logits.shape[1:], np.float32)
            if (masked := masked_classes(split, models, logits)) is not None:
                log_counts[masked] = _MASKED
            if self.has_all_classes:
                log_counts[:, ~self.seen] = _MASKED
                classes = np.arange(self.n_classes)[None]
            else:
                classes, sampled_counts = _sample_classes(log_probs, labels[places], rng)
                log_counts = sampled_counts + np.take_along_axis(log_counts, classes, 1)
                log_probs = np.take_along_axis(log_probs, classes[None], 2)
            pieces.append((log_probs.transpose(0, 2, 1), classes.T, log_counts.T))
        logs, classes, log_counts = (np.concatenate(each, -1) for each in zip(*pieces, strict=True))
        roots = np.exp(np.maximum(logs, _MIN_LOG_PROB) / 2, order="C")

        true = np.arange(len(labels))  # A sample of classes has the true one in its first slot.
        if self.has_all_classes:
            true, classes = true + labels.astype(int) * len(labels), classes[:, :1]
        one_hot = np.zeros(roots.shape[1:], np.float32)
        one_hot.flat[true] = 1
        slots = Slots(rows, true, one_hot, classes, log_counts if log_counts.any() else log_counts[:, :1])
        self.true_probs[:, rows] = slots.at_true(roots) ** 2
        if self.has_all_classes and 1 < self.seen.sum() < self.n_classes:
            self.true_probs[:, rows] /= np.square(roots[:, self.seen]).sum(1) + 1e-12
        self.slots.append(slots)
        self._roots.append(roots)


def _sample_classes(
    log_probs: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Choose each example's slots, and return their (example, slot) classes and log counts.

    Classes are drawn by systematic sampling, in proportion to the square root of their mean probability. The
    root flattens the distribution, as a fitted temperature may.
    """
    rows = np.arange(len(labels))[:, None]
    chances = np.sqrt(np.exp(log_probs).mean(0, dtype=float)) + 1e-8
    chances[rows, labels[:, None]] = 0
    certain = np.column_stack([labels, np.argpartition(-chances, _LIKELIEST)[:, :_LIKELIEST]])
    chances[rows, certain] = 0
    chances /= chances.sum(1, keepdims=True)
    points = (np.arange(_DRAWN) + rng.uniform(1e-9, 1 - 1e-9, rows.shape)) / _DRAWN
    drawn = (chances.cumsum(1)[:, None] < points[..., None]).sum(2)
    log_counts = np.hstack([np.zeros(certain.shape), -np.log(_DRAWN * chances[rows, drawn])])
    return np.hstack([certain, drawn]), log_counts.astype(np.float32)


def example_counts(problem: Problem) -> np.ndarray:
    """Scale the split's weights to numbers of examples, which is what a ridge penalty is weighed against."""
    weights, design = problem.split.weights, Design.of(problem.split)
    if weights is not None and not (weights % 1).any() and weights[weights > 0].mean() <= _MAX_MEAN_REPEATS:
        return weights
    return design.shares * design.effective_size


def subsample(
    labels: np.ndarray, weights: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw at most `size` rows, and return them in order with their new weights.

    Only the more common classes lose rows. Their remaining rows weigh more, which keeps the class mix.
    """
    rows = np.flatnonzero(weights > 0)
    if len(rows) <= size:
        return rows, weights[rows]
    rows = rng.permutation(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    rank_in_class = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    kept = np.sort(rows[np.argpartition(rank_in_class + rng.random(len(rows)), size)[:size]])
    before, after = (np.bincount(labels[some], weights[some])[labels[kept]] for some in (rows, kept))
    return kept, weights[kept] * before / after * size / len(rows)
