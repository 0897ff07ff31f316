"""The general path of the engine, in float64 NumPy.

It needs no compilation, and supports every job and pooling, including a user's own. `GeneralBatch` pools each
block with `_MemberBlock`, scores it with `_ScoredRows`, and reduces the outcomes with `NumpyScans`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, PROB_CODE, VOTE_CODE
from ensemble_diag.engine.batch import Batch, BlockShape, LogitBlock, Scans, Walk
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import (
    COVERED,
    ERROR_PRECISION,
    EXAMPLES,
    IN_BETA,
    LOST_PRECISION,
    MISSED,
    MISTAKEN,
    MISTAKES,
    ORDERED_PAIRS,
    PROBABILITY_TIE,
    RIGHTS,
    RISK,
    SET_SIZE,
    SQUARED_DISTANCE,
    TINY_CODE,
    TINY_SURPRISAL,
    TINY_SURPRISAL_BITS,
    UNCERTAINTY,
    VOTE_TIE,
    WRONG,
    Tallies,
    uncertainties_of,
    unpacked,
)
from ensemble_diag.poolings import LOGIT, PROB, Pooling, code_of, log_softmax, pooled_by, softmax

_VALUES = 2**17  # An array of this many values amortises the cost of a NumPy call, and still fits in cache.
_ARRAYS = 10  # The number of such arrays that are alive at once.


class GeneralBatch(Batch):
    """A batch that is scored with NumPy."""

    @property
    def scans(self) -> Scans:
        return NumpyScans()

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        super().__init__(walk, rows, predictors, routes, workers)
        self._max_members = max(_VALUES // (walk.block.rows * walk.source.n_classes), 1)
        self._groups = _group_predictors(predictors, self.models, self._max_members)

    @staticmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape:
        rows = min(max(_VALUES // (models * classes), 1), examples)
        scratch = 8 * _ARRAYS * max(_VALUES, models * classes)
        return BlockShape(models, rows, scratch, np.min_scalar_type(classes - 1))

    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        members, labels = _MemberBlock(block), tallies.labels[block.examples]
        needs_scores = bool(sums.shape[1] or len(tallies.sort_keys) or len(tallies.predictions))
        for group in self._each_group(block):
            rows, shape = group.rows, (len(group.rows), block.size)
            if code_of(group.pooling) == VOTE_CODE:  # A vote has predictions but no scores.
                if len(tallies.predictions):
                    tallies.predictions[rows, block.examples] = members.vote(group, self._vote_bias(group))
                if len(tallies.probabilities):
                    tallies.probabilities[rows, block.examples] = np.nan
                continue
            if (
                not needs_scores
                and code_of(group.pooling) == PROB_CODE
                and self.predictors.adjustment is None
            ):
                tallies.probabilities[rows, block.examples] = members.mean_probs(group).reshape(*shape, -1)
                continue
            scores, tie = self._adjusted(members, group, block)
            if len(tallies.probabilities):
                tallies.probabilities[rows, block.examples] = softmax(scores).reshape(*shape, -1)
            if not needs_scores:
                continue
            scored = _ScoredRows(scores, np.tile(labels, len(rows)), tie)
            if len(tallies.predictions):
                tallies.predictions[rows, block.examples] = scored.predictions.reshape(shape)
            if len(tallies.sort_keys):
                tallies.sort_keys[rows, block.examples] = scored.sort_keys().reshape(shape)
            for loss, values in enumerate(scored.losses(sums.shape[1])):
                _add(sums[:, loss], rows, values.reshape(shape), tallies, block)

    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        members, adjustment = _MemberBlock(block), self.predictors.adjustment
        assert adjustment is not None
        class_offsets = adjustment.class_offsets if sums.shape[2] > IN_BETA else None
        for group in self._each_group(block):
            is_joint = code_of(group.pooling) == JOINT_CODE
            own = np.tile(labels[block.examples], len(group.rows))
            scores = members.of(group, members.logits) if is_joint else members.pooled(group)
            for fit, mask in enumerate(masks[:, block.examples]):
                betas, taus = (
                    np.repeat(values[group.rows, fit], block.size)[:, None]
                    for values in (adjustment.betas, adjustment.taus)
                )
                found = _moments(scores, own, betas, taus, class_offsets)
                found = _mixture_moments(found, group.shares) if is_joint else found
                by_example = np.reshape(found, (len(found), -1, block.size))
                sums[group.rows, fit] += (by_example * mask).sum(axis=2).T

    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        predictions = _MemberBlock(block).logits.argmax(axis=2)
        wrong = predictions != tallies.labels[block.examples]
        for start in range(0, len(self), self._max_members):
            rows = np.arange(start, min(start + self._max_members, len(self)))
            first, second = self.pairs[rows].T
            kinds = (
                predictions[first] != predictions[second],
                wrong[first],
                wrong[second],
                wrong[first] & wrong[second],
            )
            for kind, values in enumerate(kinds):
                _add(counts[:, kind], rows, values, tallies, block)
            self.advance(len(rows), block)

    def set_counter(
        self, tallies: Tallies, thresholds: np.ndarray
    ) -> Callable[[LogitBlock, np.ndarray], None]:
        def count(block: LogitBlock, sums: np.ndarray) -> None:
            members, labels = _MemberBlock(block), tallies.labels[block.examples]
            for group in self._each_group(block):
                probabilities = softmax(members.pooled(group)).reshape(len(group.rows), block.size, -1)
                sets = probabilities >= thresholds[group.rows, None]
                _add(sums[:, COVERED], group.rows, sets[:, np.arange(block.size), labels], tallies, block)
                _add(sums[:, SET_SIZE], group.rows, sets.sum(axis=2), tallies, block)

        return count

    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        members = _MemberBlock(block)
        for group in self._each_group(block):
            log_probs = log_softmax(members.pooled(group))
            out[group.rows, block.examples] = log_probs.reshape(len(group.rows), block.size, -1)

    def _each_group(self, block: LogitBlock) -> Iterator[_PredictorGroup]:
        """Yield each group of predictors, and report progress after it."""
        for group in self._groups:
            yield group
            self.advance(len(group.rows), block)

    def _adjusted(
        self, members: _MemberBlock, group: _PredictorGroup, block: LogitBlock
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the log-scores, adjusted for each example's fold, and the tolerance for a tie."""
        if (adjustment := self.predictors.adjustment) is None:
            return members.pooled(group), group.tie
        folds = np.zeros(block.size, int) if adjustment.folds is None else adjustment.folds[block.examples]
        betas, taus = (
            values[group.rows][:, folds].reshape(-1, 1) for values in (adjustment.betas, adjustment.taus)
        )
        scores = members.pooled(group, betas)
        if taus.any():
            scores += taus * adjustment.class_offsets
        return scores, group.tie * betas

    def _vote_bias(self, group: _PredictorGroup) -> np.ndarray | float:
        """Return the class offsets that are added before voting. All votes of a sweep have the same tau."""
        adjustment = self.predictors.adjustment
        return 0.0 if adjustment is None else adjustment.taus[group.rows[0], 0] * adjustment.class_offsets


def _add(sums: np.ndarray, rows: np.ndarray, values: np.ndarray, tallies: Tallies, block: LogitBlock) -> None:
    """Add a block's (predictor, example) values to (predictor, cell) sums."""
    masks, cells = tallies.masks[:, block.examples], tallies.cells[block.examples]
    weighted = (np.where(mask > 0, values, 0) * mask for mask in masks)  # A loss may be infinite.
    for place, terms in enumerate(weighted if len(masks) else [values]):
        if len(cells):
            np.add.at(sums, (rows[:, None], cells), terms.astype(float))
        else:
            sums[rows, place] += terms.sum(axis=1)


# Pooling a block. Predictors with the same pooling and weights are pooled together, their examples
# concatenated.

_FEW_CLASSES = 48  # Up to this many, NumPy is faster with the classes as the outermost axis.
_SMALLEST = 1e-290  # Below this, a sum of probabilities may have lost terms to underflow.


class _PredictorGroup(NamedTuple):
    """Predictors that have the same pooling and the same weights."""

    rows: np.ndarray  # The predictors' indices in the batch.
    pooling: Pooling
    members: np.ndarray  # The (member, predictor) indices into the models that are read.
    weights: np.ndarray  # The weights are not normalised, so that sums of repeated members stay exact.

    @property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @property
    def tie(self) -> float:
        """The tolerance within which two pooled log-scores count as equal."""
        return 0.0 if code_of(self.pooling) == LOGIT_CODE else PROBABILITY_TIE


def _group_predictors(predictors: Predictors, models: np.ndarray, max_members: int) -> list[_PredictorGroup]:
    """Group predictors by pooling and weights, with at most about `max_members` members in a group."""
    predictors = predictors.merged()
    members = np.split(np.searchsorted(models, predictors.models), predictors.offsets[1:-1])
    weights = np.split(predictors.weights, predictors.offsets[1:-1])
    rows_of: dict[tuple[Pooling, bytes], list[int]] = {}
    for row, (pooling, own) in enumerate(zip(predictors.poolings, weights, strict=True)):
        # A single model is scored the same way under every pooling, so that the results are identical.
        plain = len(own) == 1 and code_of(pooling) in (PROB_CODE, JOINT_CODE)
        rows_of.setdefault((LOGIT if plain else pooling, own.tobytes()), []).append(row)
    found = []
    for (pooling, _), rows in rows_of.items():
        own = weights[rows[0]]
        # Scaling by a power of two is exact, and keeps the weights from overflowing a sum.
        own = np.ldexp(own, -np.frexp(own.max())[1])
        step = max(max_members // len(own), 1)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            found.append(
                _PredictorGroup(np.array(some), pooling, np.transpose([members[row] for row in some]), own)
            )
    return found


class _MemberBlock:
    """One block of every model as (model, example, class) logits, log-probabilities and probabilities."""

    def __init__(self, block: LogitBlock) -> None:
        logits = np.array([array[block.first : block.first + block.size] for array in block.arrays])
        # NumPy is slow along a short last axis, so a few classes are laid out as the outermost axis.
        self._axes = (2, 0, 1) if logits.shape[2] <= _FEW_CLASSES else (0, 1, 2)
        laid_out = np.array(logits.transpose(self._axes), float, order="C")
        self.logits = laid_out.transpose(np.argsort(self._axes))

    @cached_property
    def log_probs(self) -> np.ndarray:
        return log_softmax(self.logits)

    @cached_property
    def probs(self) -> np.ndarray:
        return softmax(self.logits)

    def of(self, group: _PredictorGroup, form: np.ndarray) -> np.ndarray:
        """Gather a group's members from `form`, with shape (member, predictor * example, class)."""
        if self._axes[0] == 0:
            return form[group.members].reshape(len(group.members), -1, form.shape[2])
        taken = form.transpose(self._axes).take(group.members, axis=1)
        return taken.reshape(*taken.shape[:2], -1).transpose(1, 2, 0)

    def mean_probs(self, group: _PredictorGroup) -> np.ndarray:
        return _weighted_sum(self.of(group, self.probs), group.shares)

    def pooled(self, group: _PredictorGroup, betas: np.ndarray | None = None) -> np.ndarray:
        """Return (predictor * example, class) log-scores, scaled by each row's inverse temperature."""
        if code_of(group.pooling) == JOINT_CODE:
            logits = self.of(group, self.logits)
            return PROB.function(log_softmax(logits if betas is None else logits * betas), group.shares)
        if code_of(group.pooling) == LOGIT_CODE:
            scores = _weighted_sum(self.of(group, self.logits), group.weights)
            scores /= group.weights.sum()
        elif code_of(group.pooling) == PROB_CODE:
            scores = self.mean_probs(group)
            lost = scores.min(axis=1) < _SMALLEST
            np.log(np.maximum(scores, _SMALLEST, out=scores), out=scores)
            if lost.any():
                scores[lost] = PROB.function(self.of(group, self.log_probs)[:, lost], group.shares)
        else:
            scores = pooled_by(group.pooling, self.of(group, self.log_probs), group.shares)
        return scores if betas is None else scores * betas

    def vote(self, group: _PredictorGroup, bias: np.ndarray | float) -> np.ndarray:
        """Return the (predictor, example) classes with the most weight. A tie goes to the first class."""
        ballots = (self.logits + bias).argmax(axis=2)[group.members].reshape(len(group.weights), -1)
        support = np.zeros((ballots.shape[1], self.logits.shape[2]))
        for choices, weight in zip(ballots, group.weights, strict=True):
            support[np.arange(len(choices)), choices] += weight
        winners = (support >= support.max(axis=1, keepdims=True) * (1 - VOTE_TIE)).argmax(axis=1)
        return winners.reshape(len(group.rows), -1)


def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum over the first axis. `values` may be overwritten."""
    if np.ptp(weights) == 0:
        return values.sum(axis=0) * weights[0]
    values *= weights[:, None, None]
    return values.sum(axis=0)


# Scoring (example, class) log-scores: predictions, losses, sort keys, and the derivatives for a fit.

_LOG_ZERO = -1e100  # This stands for -inf. It and its square give 0 when multiplied by a probability of 0.
_MAX_DEVIATION = 1e70  # The fourth power of this is still finite.


class _ScoredRows:
    """The predictions, losses and sort keys of (example, class) log-scores.

    Everything is computed relative to the top class, so that a confidence near 1 loses no precision.
    """

    def __init__(self, scores: np.ndarray, labels: np.ndarray, tie: np.ndarray | float) -> None:
        self._gaps = np.maximum(scores - scores.max(axis=1, keepdims=True), _LOG_ZERO)
        self._labels, self._tie, self._rows = labels, tie, np.arange(len(labels))
        self.predictions = (self._gaps >= -tie).argmax(axis=1)

    def losses(self, count: int) -> list[np.ndarray]:
        """Return the first `count` losses of each example, in the order that `tallies` lists them."""
        return [loss() for loss in (self._nll, self._brier, self._right, self._top5, self._entropy)[:count]]

    def sort_keys(self) -> np.ndarray:
        surprisal = np.minimum(self._log_mass - self._log_odds, np.finfo(np.float32).max)
        codes = np.where(
            surprisal < TINY_SURPRISAL,
            np.exp(-surprisal).astype(np.float32).view(np.int32),
            TINY_CODE + TINY_SURPRISAL_BITS - surprisal.astype(np.float32).view(np.int32),
        )
        return 2 * codes + (self.predictions != self._labels)

    @cached_property
    def _log_odds(self) -> np.ndarray:
        """The log-odds of all the other classes against the predicted one."""
        others = self._gaps.copy(order="K")
        others[self._rows, self.predictions] = -np.inf
        second = others.max(axis=1)
        return second + np.log(np.exp(others - second[:, None]).sum(axis=1))

    @cached_property
    def _log_mass(self) -> np.ndarray:
        return np.log1p(np.exp(self._log_odds))

    def _nll(self) -> np.ndarray:
        true = self._gaps[self._rows, self._labels]
        return np.where(true > _LOG_ZERO, self._log_mass - true, np.inf)

    def _brier(self) -> np.ndarray:
        errors = np.exp(self._gaps - self._log_mass[:, None])
        errors[self._rows, self._labels] = np.expm1(-self._nll())
        return np.square(errors, out=errors).sum(axis=1)

    def _right(self) -> np.ndarray:
        return self.predictions == self._labels

    def _top5(self) -> np.ndarray:
        lead = self._gaps - self._gaps[self._rows, self._labels, None]
        earlier = np.arange(lead.shape[1]) < self._labels[:, None]
        return np.where(earlier, lead >= -self._tie, lead > self._tie).sum(axis=1) < 5

    def _entropy(self) -> np.ndarray:
        log_probs = self._gaps - self._log_mass[:, None]
        return -(np.exp(log_probs) * log_probs).sum(axis=1)


def _moments(
    scores: np.ndarray,
    labels: np.ndarray,
    betas: np.ndarray,
    taus: np.ndarray,
    class_offsets: np.ndarray | None,
) -> list[np.ndarray]:
    """Compute `tallies.MOMENTS` for each row. Without `class_offsets`, those in tau are left out."""
    scores = np.maximum(scores, _LOG_ZERO)
    leads = scores - scores[..., np.arange(len(labels)), labels, None]
    offset_gaps = None if class_offsets is None else class_offsets - class_offsets[labels, None]
    adjusted = leads * betas if offset_gaps is None else leads * betas + offset_gaps * taus
    top = adjusted.max(axis=-1, keepdims=True)
    odds = np.exp(adjusted - top)
    mass = odds.sum(axis=-1, keepdims=True)

    def mean(values: np.ndarray) -> np.ndarray:
        return (odds * values).sum(axis=-1, keepdims=True) / mass

    slope = mean(leads)
    beaten, behind = (np.max(side, axis=-1, keepdims=True) > 0 for side in (leads, -leads))
    centred = np.clip(leads - slope, -_MAX_DEVIATION, _MAX_DEVIATION)
    squares = centred * centred
    curvature, third, fourth = mean(squares), mean(squares * centred), mean(squares * squares)
    found = [top + np.log(mass), slope, curvature, third, fourth - 3 * curvature**2, beaten, beaten | behind]
    if offset_gaps is not None:
        tau_slope = mean(offset_gaps)
        found += [tau_slope, mean((offset_gaps - tau_slope) ** 2), mean((offset_gaps - tau_slope) * centred)]
    return [values[..., 0] for values in found]


def _mixture_moments(members: list[np.ndarray], shares: np.ndarray) -> list[np.ndarray]:
    """Combine the members' moments in beta, each weighted by its probability of the true class."""
    nll, slope, curvature, _, _, beaten, uneven = members
    best = nll.min(axis=0)
    weights = shares[:, None] * np.exp(best - nll)
    mass = weights.sum(axis=0)
    mean = (weights * slope).sum(axis=0) / mass
    mixed_curvature = (weights * (curvature - (slope - mean) ** 2)).sum(axis=0) / mass
    unknown = np.full_like(mean, np.nan)
    return [
        best - np.log(mass),
        mean,
        mixed_curvature,
        unknown,
        unknown,
        beaten.max(axis=0),
        uneven.max(axis=0),
    ]


class NumpyScans:
    """The NumPy implementation of `batch.Scans`, for keys with or without weights."""

    @staticmethod
    def count_mistakes(
        predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, out: np.ndarray
    ) -> None:
        for own, sums in zip(predictions[:, :size], out, strict=True):
            wrong = np.flatnonzero(own != labels[:size])
            true, taken, mass = (
                labels[wrong],
                own[wrong],
                weights[wrong] if len(weights) else np.ones(len(wrong)),
            )
            sums[MISSED] = np.bincount(true, mass, out.shape[2])
            sums[MISTAKEN] = np.bincount(taken, mass, out.shape[2])
            sums[SQUARED_DISTANCE] = np.bincount(true, mass * (true - 1.0 * taken) ** 2, out.shape[2])

    @staticmethod
    def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
        for ranked, sums in _cells(keys, bounds, out):
            hits, errors = _tie_groups(ranked)
            right, wrong = _cumulative(hits), _cumulative(errors)
            seen = right + wrong
            error_rate = np.append(0, wrong[1:] / seen[1:])
            sums[RIGHTS], sums[MISTAKES] = right[-1], wrong[-1]
            sums[ORDERED_PAIRS] = np.sum(errors * (right[:-1] + hits / 2))
            sums[LOST_PRECISION] = np.sum(hits * (error_rate[:-1] + error_rate[1:])) / 2
            if with_risk:
                from scipy.special import digamma

                steps, backwards = hits + errors, errors[::-1]
                sums[ERROR_PRECISION] = np.sum(backwards * backwards.cumsum() / steps[::-1].cumsum())
                inverses = np.diff(digamma(seen + 1))  # This is the sum of 1 / rank over each group.
                sums[RISK] = np.sum(errors + (wrong[:-1] - errors * seen[:-1] / steps) * inverses)

    @staticmethod
    def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
        for packed, bins in _cells(keys, bounds, out):
            ranked, weights = unpacked(packed)
            bin_of, uncertainty = np.searchsorted(last_keys, ranked), uncertainties_of(ranked)
            contents = {EXAMPLES: 1, WRONG: ranked & 1, UNCERTAINTY: uncertainty}
            for content, values in contents.items():
                bins[:, content] = np.bincount(bin_of, weights * values, len(last_keys))

    @staticmethod
    def errors_among_most_confident(keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
        for row, ranked in enumerate(keys[:, :size]):
            hits, errors = _tie_groups(ranked)
            out[row] = np.interp(counts, _cumulative(hits + errors), _cumulative(errors))


def _cells(keys: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the sorted keys of each predictor and cell, with their part of `out`."""
    for row, own in enumerate(keys):
        for cell, (start, stop) in enumerate(pairwise(bounds)):
            yield own[start:stop], out[row, cell]


def _tie_groups(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the right and the wrong examples in each group of equal confidence."""
    ranked, weights = unpacked(packed)
    starts = np.flatnonzero(np.diff(ranked >> 1, prepend=(ranked[:1] >> 1) - 1))
    hits, errors = (np.add.reduceat(weights * (ranked & 1 == wrong), starts) for wrong in (0, 1))
    return hits[hits + errors > 0], errors[hits + errors > 0]


def _cumulative(steps: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(steps))


def sum_log_mixtures(true_probs: np.ndarray, pool: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with `log(pool + true_probs) @ weights`, in float32 and a few models at a time."""
    step = max(_VALUES // len(pool), 1)
    for start in range(0, len(out), step):
        sums = true_probs[start : start + step] + pool
        np.log(sums, out=sums)
        out[start : start + step] = np.multiply(sums, weights, out=sums).sum(axis=1)
