"""The members' probabilities as a stack's fits go over them, again and again: in blocks, with examples last.

The cost of a fit is bounded by the shape of the split alone, so that memory changes no result. A long split
is thinned, and of many classes each example keeps a sample.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.blending.held_out import gathered
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.masks import masked_classes
from ensemble_diag.poolings import log_softmax
from ensemble_diag.recipes.stacking import smoothed_logs

_MOST_CLASSES, _LIKELIEST, _DRAWN = 40, 15, 8  # of more classes: the true one, the likeliest, and some others
_MOST_ROWS, _LEAST_ROWS = 40_000, 2_000
_MOST_SCORES, _MOST_TRUE = 400_000, 2**21  # examples times slots, and times models
_SCORES_PER_BLOCK, _VALUES_PER_BLOCK = 8_192, 2**20
_MOST_REPEATS = (
    10  # whole weights with a higher mean are a survey's, and count no more examples than there are
)
_LEAST_LOG = -160.0  # whose root a float32 holds
_MASKED = -1e4  # the log count of a masked slot, which stands for no class


class Block(NamedTuple):
    """A *slot* is a class: all of them in order, or an example's own sample."""

    rows: slice  # among the examples that are used
    values: np.ndarray  # (2 model, slot, example): the smoothed logs, then the square roots
    true: np.ndarray  # each example's slot
    classes: np.ndarray  # (slot, example), or one column for all
    log_counts: np.ndarray  # likewise: how many classes each slot stands for

    @property
    def roots(self) -> np.ndarray:
        return self.values[len(self.values) // 2 :]

    def at_true(self, scores: np.ndarray) -> np.ndarray:
        return scores[..., self.true, np.arange(len(self.true))]


class Features:
    """Blocks are held in memory if they fit in half of it, and otherwise in a temporary file.

    Where classes get parameters of their own, a class that the split lacks is left out of the softmax. The
    fit then learns nothing about it, rather than learning that it never occurs.
    """

    def __init__(self, problem: Problem, cleanup: ExitStack, same_rows: "Features | None" = None) -> None:
        split, rng, models = problem.split, np.random.default_rng(problem.seed), problem.models
        self.n_models, self.n_classes = len(models), split.n_classes
        self.has_all_classes = split.n_classes <= _MOST_CLASSES
        slots = split.n_classes if self.has_all_classes else 1 + _LIKELIEST + _DRAWN
        most = max(min(_MOST_ROWS, _MOST_SCORES // slots, _MOST_TRUE // len(models)), _LEAST_ROWS)
        self.rows: np.ndarray
        self.weights: np.ndarray
        if same_rows is None:
            self.rows, self.weights = _thinned(problem.labels, in_examples(problem), most, rng)
        else:
            self.rows, self.weights = same_rows.rows, same_rows.weights
        self.seen = ~np.isin(np.arange(split.n_classes), problem.unseen)
        self.labels = problem.labels[self.rows]
        in_memory = 8 * len(models) * slots * len(self.rows) <= problem.resources.memory // 2
        self._file = None if in_memory else cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._blocks: list[Block] = []
        self._kept: np.ndarray | slice = slice(None)
        self.true_probs = np.empty((len(models), len(self.rows)), np.float32)

        step = max(min(_SCORES_PER_BLOCK // slots, _VALUES_PER_BLOCK // (2 * len(models) * slots)), 1)
        for rows in (slice(start, start + step) for start in range(0, len(self.rows), step)):
            labels = self.labels[rows]
            pieces = [
                self._slots(log_softmax(logits), masked_classes(split, models, logits), labels[places], rng)
                for places, logits in gathered(split, models, self.rows[rows])
            ]
            logs, true, classes, log_counts = (np.concatenate(each, -1) for each in zip(*pieces, strict=True))
            if self.has_all_classes:
                classes, log_counts = classes[:, :1], log_counts if log_counts.any() else log_counts[:, :1]
            roots = np.exp(np.maximum(logs, _LEAST_LOG) / 2)
            values = np.ascontiguousarray(np.concatenate([smoothed_logs(roots**2, split.n_classes), roots]))
            block = Block(rows, values, true, classes, log_counts)
            self.true_probs[:, rows] = block.at_true(block.roots) ** 2
            if self.has_all_classes and 1 < self.seen.sum() < self.n_classes:
                self.true_probs[:, rows] /= np.square(roots[:, self.seen]).sum(1) + 1e-12
            if self._file:
                np.save(self._file, values)
            self._blocks.append(block._replace(values=np.empty(0)) if self._file else block)

    def __iter__(self) -> Iterator[Block]:
        if self._file:
            self._file.seek(0)
        for block in self._blocks:
            yield block._replace(values=(np.load(self._file) if self._file else block.values)[self._kept])

    def keep(self, places: np.ndarray) -> None:
        """From now on, give only these of the models."""
        if len(places) < self.n_models:
            self._kept, self.n_models = np.append(places, self.n_models + places), len(places)
            self.true_probs = self.true_probs[places]

    def _slots(
        self, logs: np.ndarray, masked: np.ndarray | None, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        """A piece of a block: log-probabilities (model, slot, example), and the rest of its fields."""
        penalties = np.zeros(logs.shape[1:], np.float32)
        if masked is not None:
            penalties[masked] = _MASKED
        if self.has_all_classes:
            penalties[:, ~self.seen] = _MASKED
            return logs.transpose(0, 2, 1), labels, np.arange(self.n_classes)[:, None], penalties.T
        rows = np.arange(len(labels))[:, None]
        chances = np.sqrt(np.exp(logs).mean(0, dtype=float)) + 1e-8  # flatter, as a temperature may make them
        chances[rows, labels[:, None]] = 0
        certain = np.column_stack([labels, np.argpartition(-chances, _LIKELIEST)[:, :_LIKELIEST]])
        chances[rows, certain] = 0
        chances /= chances.sum(1, keepdims=True)
        points = (np.arange(_DRAWN) + rng.uniform(1e-9, 1 - 1e-9, rows.shape)) / _DRAWN
        drawn = (chances.cumsum(1)[:, None] < points[..., None]).sum(2)
        classes = np.hstack([certain, drawn])
        log_counts = np.hstack([np.zeros(certain.shape), -np.log(_DRAWN * chances[rows, drawn])]).astype(
            np.float32
        )
        log_counts += penalties[rows, classes]
        return logs[:, rows, classes].transpose(0, 2, 1), 0 * labels, classes.T, log_counts.T


def in_examples(problem: Problem) -> np.ndarray:
    """The split's weights, on the scale against which a fit's prior is weighed: that of whole examples."""
    weights, design = problem.split.weights, Design.of(problem.split)
    if weights is not None and not (weights % 1).any() and weights[weights > 0].mean() <= _MOST_REPEATS:
        return weights
    return design.shares * design.effective_size


def _thinned(
    labels: np.ndarray, weights: np.ndarray, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """At most so many rows, with their weights. Only the commoner classes lose any, and weigh more for it."""
    rows = np.flatnonzero(weights > 0)
    if len(rows) <= most:
        return rows, weights[rows]
    rows = rng.permutation(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    turns = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    kept = np.sort(rows[np.argsort(turns + rng.random(len(rows)))[:most]])
    before, after = (np.bincount(labels[some], weights[some])[labels[kept]] for some in (rows, kept))
    return kept, weights[kept] * before / after * most / len(rows)
