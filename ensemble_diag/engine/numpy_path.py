"""What the general path does with each block."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, PROB_CODE, VOTE_CODE
from ensemble_diag.engine import numpy_scans
from ensemble_diag.engine.batch import Batch, BlockShape, LogitBlock, Walk
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import (
    COVERED,
    IN_BETA,
    PROBABILITY_TIE,
    SET_SIZE,
    TINY_CODE,
    TINY_SURENESS,
    TINY_SURENESS_BITS,
    VOTE_TIE,
    Tallies,
)
from ensemble_diag.poolings import LOGIT, PROB, Pooling, code_of, log_softmax, pooled_by, softmax

# Pooling one block. Predictors that are alike are pooled at once, with their examples end to end.

_FEW_CLASSES = 48
_SMALLEST = 1e-290  # below this, a sum of probabilities may have lost terms to underflow


class PredictorGroup(NamedTuple):
    """Predictors with one pooling and the same weights."""

    rows: np.ndarray  # in the batch
    pooling: Pooling
    members: np.ndarray  # (member, predictor): places among the models that are read
    weights: np.ndarray  # not normalised, so that sums of repeats stay exact

    @property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @property
    def tie(self) -> float:
        """The distance within which two pooled log-scores are equal."""
        return 0.0 if code_of(self.pooling) == LOGIT_CODE else PROBABILITY_TIE


def grouped(predictors: Predictors, models: np.ndarray, most_members: int) -> list[PredictorGroup]:
    predictors = predictors.merged()
    members = np.split(np.searchsorted(models, predictors.models), predictors.offsets[1:-1])
    weights = np.split(predictors.weights, predictors.offsets[1:-1])
    rows_of: dict[tuple[Pooling, bytes], list[int]] = {}
    for row, (pooling, own) in enumerate(zip(predictors.poolings, weights, strict=True)):
        plain = len(own) == 1 and code_of(pooling) in (PROB_CODE, JOINT_CODE)  # so that they agree to the bit
        rows_of.setdefault((LOGIT if plain else pooling, own.tobytes()), []).append(row)
    found = []
    for (pooling, _), rows in rows_of.items():
        own = weights[rows[0]]
        own = np.ldexp(own, -np.frexp(own.max())[1])  # exact, and keeps any weights from overflowing a sum
        step = max(most_members // len(own), 1)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            found.append(
                PredictorGroup(np.array(some), pooling, np.transpose([members[row] for row in some]), own)
            )
    return found


class MemberBlock:
    """A block of every model, as (model, example, class), in each form that a pooling asks for."""

    def __init__(self, block: LogitBlock) -> None:
        logits = np.array([array[block.first : block.first + block.size] for array in block.arrays])
        # NumPy is slow along a short last axis, so with few classes they are the outermost in memory.
        self._axes = (2, 0, 1) if logits.shape[2] <= _FEW_CLASSES else (0, 1, 2)
        self.logits = np.array(logits.transpose(self._axes), float, order="C").transpose(
            np.argsort(self._axes)
        )

    @cached_property
    def log_probs(self) -> np.ndarray:
        return log_softmax(self.logits)

    @cached_property
    def probs(self) -> np.ndarray:
        return softmax(self.logits)

    def of(self, alike: PredictorGroup, form: np.ndarray) -> np.ndarray:
        """The members' values, as (member, predictor and example, class)."""
        if self._axes[0] == 0:
            return form[alike.members].reshape(len(alike.members), -1, form.shape[2])
        taken = form.transpose(self._axes).take(alike.members, axis=1)
        return taken.reshape(*taken.shape[:2], -1).transpose(1, 2, 0)

    def mean_probs(self, alike: PredictorGroup) -> np.ndarray:
        return _weighted_sum(self.of(alike, self.probs), alike.shares)

    def pooled(self, alike: PredictorGroup, betas: np.ndarray | None = None) -> np.ndarray:
        """Log-scores as (predictor and example, class), at the temperatures `1 / betas` of those rows."""
        if code_of(alike.pooling) == JOINT_CODE:
            logits = self.of(alike, self.logits)
            return PROB.function(log_softmax(logits if betas is None else logits * betas), alike.shares)
        if code_of(alike.pooling) == LOGIT_CODE:
            scores = _weighted_sum(self.of(alike, self.logits), alike.weights)
            scores /= alike.weights.sum()
        elif code_of(alike.pooling) == PROB_CODE:
            scores = self.mean_probs(alike)
            lost = scores.min(axis=1) < _SMALLEST
            np.log(np.maximum(scores, _SMALLEST, out=scores), out=scores)
            if lost.any():
                scores[lost] = PROB.function(self.of(alike, self.log_probs)[:, lost], alike.shares)
        else:
            scores = pooled_by(alike.pooling, self.of(alike, self.log_probs), alike.shares)
        return scores if betas is None else scores * betas

    def vote(self, alike: PredictorGroup, bias: np.ndarray | float) -> np.ndarray:
        """The class with the most weight, by (predictor, example)."""
        ballots = (self.logits + bias).argmax(axis=2)[alike.members].reshape(len(alike.weights), -1)
        support = np.zeros((ballots.shape[1], self.logits.shape[2]))
        for choices, weight in zip(ballots, alike.weights, strict=True):
            support[np.arange(len(choices)), choices] += weight
        winners = (support >= support.max(axis=1, keepdims=True) * (1 - VOTE_TIE)).argmax(axis=1)
        return winners.reshape(len(alike.rows), -1)


def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over the first axis of an array that may be overwritten."""
    if np.ptp(weights) == 0:
        return values.sum(axis=0) * weights[0]
    values *= weights[:, None, None]
    return values.sum(axis=0)


# What the general path does with each block.

_VALUES = 2**17  # in one array: enough to spread the cost of a NumPy call, and few enough to stay in cache
_ARRAYS = 10  # of that size, at once


class GeneralBatch(Batch):
    scans = numpy_scans

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        super().__init__(walk, rows, predictors, routes, workers)
        self._most = max(_VALUES // (walk.block.rows * walk.source.n_classes), 1)  # members in one array
        self._groups = grouped(predictors, self.models, self._most)

    @staticmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape:
        rows = min(max(_VALUES // (models * classes), 1), examples)
        scratch = 8 * _ARRAYS * max(_VALUES, models * classes)
        return BlockShape(models, rows, scratch, np.min_scalar_type(classes - 1))

    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        members, labels = MemberBlock(block), tallies.labels[block.examples]
        wants_more = bool(sums.shape[1] or len(tallies.sort_keys) or len(tallies.predictions))
        for alike in self._turns(block):
            rows, shape = alike.rows, (len(alike.rows), block.size)
            if code_of(alike.pooling) == VOTE_CODE:  # it has predictions and nothing else
                if len(tallies.predictions):
                    tallies.predictions[rows, block.examples] = members.vote(alike, self._vote_bias(alike))
                if len(tallies.probabilities):
                    tallies.probabilities[rows, block.examples] = np.nan
                continue
            if not wants_more and code_of(alike.pooling) == PROB_CODE and self.predictors.adjustment is None:
                tallies.probabilities[rows, block.examples] = members.mean_probs(alike).reshape(*shape, -1)
                continue
            scores, tie = self._adjusted(members, alike, block)
            if len(tallies.probabilities):
                tallies.probabilities[rows, block.examples] = softmax(scores).reshape(*shape, -1)
            if not wants_more:
                continue
            scored = Scored(scores, np.tile(labels, len(rows)), tie)
            if len(tallies.predictions):
                tallies.predictions[rows, block.examples] = scored.predictions.reshape(shape)
            if len(tallies.sort_keys):
                tallies.sort_keys[rows, block.examples] = scored.sort_keys().reshape(shape)
            for loss, values in enumerate(scored.losses(sums.shape[1])):
                _add(sums[:, loss], rows, values.reshape(shape), tallies, block)

    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        members, adjustment = MemberBlock(block), self.predictors.adjustment
        assert adjustment is not None
        tilt = adjustment.tilt if sums.shape[2] > IN_BETA else None
        for alike in self._turns(block):
            is_joint, own = (
                code_of(alike.pooling) == JOINT_CODE,
                np.tile(labels[block.examples], len(alike.rows)),
            )
            scores = members.of(alike, members.logits) if is_joint else members.pooled(alike)
            for fit, mask in enumerate(masks[:, block.examples]):
                betas, taus = (
                    np.repeat(values[alike.rows, fit], block.size)[:, None]
                    for values in (adjustment.betas, adjustment.taus)
                )
                found = moments(scores, own, betas, taus, tilt)
                found = mixture_moments(found, alike.shares) if is_joint else found
                sums[alike.rows, fit] += (
                    (np.reshape(found, (len(found), -1, block.size)) * mask).sum(axis=2).T
                )

    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        predictions = MemberBlock(block).logits.argmax(axis=2)
        wrong = predictions != tallies.labels[block.examples]
        for start in range(0, len(self), self._most):
            rows = np.arange(start, min(start + self._most, len(self)))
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
            members, labels = MemberBlock(block), tallies.labels[block.examples]
            for alike in self._turns(block):
                probabilities = softmax(members.pooled(alike)).reshape(len(alike.rows), block.size, -1)
                sets = probabilities >= thresholds[alike.rows, None]
                _add(sums[:, COVERED], alike.rows, sets[:, np.arange(block.size), labels], tallies, block)
                _add(sums[:, SET_SIZE], alike.rows, sets.sum(axis=2), tallies, block)

        return count

    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        members = MemberBlock(block)
        for alike in self._turns(block):
            out[alike.rows, block.examples] = log_softmax(members.pooled(alike)).reshape(
                len(alike.rows), block.size, -1
            )

    def _turns(self, block: LogitBlock) -> Iterator[PredictorGroup]:
        for alike in self._groups:
            yield alike
            self.advance(len(alike.rows), block)

    def _adjusted(
        self, members: MemberBlock, alike: PredictorGroup, block: LogitBlock
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """The pooled log-scores with the adjustment of each example's fold, and the distance of a tie."""
        if (adjustment := self.predictors.adjustment) is None:
            return members.pooled(alike), alike.tie
        folds = np.zeros(block.size, int) if adjustment.folds is None else adjustment.folds[block.examples]
        betas, taus = (
            values[alike.rows][:, folds].reshape(-1, 1) for values in (adjustment.betas, adjustment.taus)
        )
        scores = members.pooled(alike, betas)
        if taus.any():
            scores += taus * adjustment.tilt
        return scores, alike.tie * betas

    def _vote_bias(self, alike: PredictorGroup) -> np.ndarray | float:
        """The votes of one sweep share a tau."""
        adjustment = self.predictors.adjustment
        return 0.0 if adjustment is None else adjustment.taus[alike.rows[0], 0] * adjustment.tilt


def _add(sums: np.ndarray, rows: np.ndarray, values: np.ndarray, tallies: Tallies, block: LogitBlock) -> None:
    """Add a block's (predictor, example) values to (predictor, cell) sums."""
    masks, cells = tallies.masks[:, block.examples], tallies.cells[block.examples]
    weighted = (np.where(mask > 0, values, 0) * mask for mask in masks)  # a loss may be infinite
    for place, terms in enumerate(weighted if len(masks) else [values]):
        if len(cells):
            np.add.at(sums, (rows[:, None], cells), terms.astype(float))
        else:
            sums[rows, place] += terms.sum(axis=1)


# What follows from (example, class) log-scores: predictions, losses, sort keys, and moments for a fit.

_NEVER = -1e100  # stands for -inf, so that a probability of 0 can multiply it, and its square
_FARTHEST = 1e70  # its fourth power is finite


class Scored:
    """Everything is taken relative to the top class, so that a confidence near 1 keeps its digits."""

    def __init__(self, scores: np.ndarray, labels: np.ndarray, tie: np.ndarray | float) -> None:
        self._gaps = np.maximum(scores - scores.max(axis=1, keepdims=True), _NEVER)
        self._labels, self._tie, self._rows = labels, tie, np.arange(len(labels))
        self.predictions = (self._gaps >= -tie).argmax(axis=1)

    def losses(self, count: int) -> list[np.ndarray]:
        """The first few, in the order of `tallies.NLL` and those after it."""
        return [loss() for loss in (self._nll, self._brier, self._right, self._top5, self._entropy)[:count]]

    def sort_keys(self) -> np.ndarray:
        sureness = np.minimum(self._log_mass - self._log_odds, np.finfo(np.float32).max)
        codes = np.where(
            sureness < TINY_SURENESS,
            np.exp(-sureness).astype(np.float32).view(np.int32),
            TINY_CODE + TINY_SURENESS_BITS - sureness.astype(np.float32).view(np.int32),
        )
        return 2 * codes + (self.predictions != self._labels)

    @cached_property
    def _log_odds(self) -> np.ndarray:
        """Of all the other classes against the predicted one."""
        others = self._gaps.copy(order="K")
        others[self._rows, self.predictions] = -np.inf
        second = others.max(axis=1)
        return second + np.log(np.exp(others - second[:, None]).sum(axis=1))

    @cached_property
    def _log_mass(self) -> np.ndarray:
        return np.log1p(np.exp(self._log_odds))

    def _nll(self) -> np.ndarray:
        true = self._gaps[self._rows, self._labels]
        return np.where(true > _NEVER, self._log_mass - true, np.inf)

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


def moments(
    scores: np.ndarray, labels: np.ndarray, betas: np.ndarray, taus: np.ndarray, tilt: np.ndarray | None
) -> list[np.ndarray]:
    """`tallies.MOMENTS` for each row; without a `tilt`, those in beta. The last axis is the class."""
    scores = np.maximum(scores, _NEVER)
    leads = scores - scores[..., np.arange(len(labels)), labels, None]
    tilts = None if tilt is None else tilt - tilt[labels, None]
    adjusted = leads * betas if tilts is None else leads * betas + tilts * taus
    top = adjusted.max(axis=-1, keepdims=True)
    odds = np.exp(adjusted - top)
    mass = odds.sum(axis=-1, keepdims=True)

    def mean(values: np.ndarray) -> np.ndarray:
        return (odds * values).sum(axis=-1, keepdims=True) / mass

    slope = mean(leads)
    beaten, behind = (np.max(side, axis=-1, keepdims=True) > 0 for side in (leads, -leads))
    centred = np.clip(leads - slope, -_FARTHEST, _FARTHEST)
    squares = centred * centred
    curvature, third, fourth = mean(squares), mean(squares * centred), mean(squares * squares)
    found = [top + np.log(mass), slope, curvature, third, fourth - 3 * curvature**2, beaten, beaten | behind]
    if tilts is not None:
        tau_slope = mean(tilts)
        found += [tau_slope, mean((tilts - tau_slope) ** 2), mean((tilts - tau_slope) * centred)]
    return [values[..., 0] for values in found]


def mixture_moments(members: list[np.ndarray], shares: np.ndarray) -> list[np.ndarray]:
    """From the members' own moments in beta. Each counts by the probability that it gives the true class."""
    nll, slope, curvature, _, _, beaten, uneven = members
    best = nll.min(axis=0)
    weights = shares[:, None] * np.exp(best - nll)
    mass = weights.sum(axis=0)
    mean = (weights * slope).sum(axis=0) / mass
    bend = (weights * (curvature - (slope - mean) ** 2)).sum(axis=0) / mass
    unknown = np.full_like(mean, np.nan)
    return [best - np.log(mass), mean, bend, unknown, unknown, beaten.max(axis=0), uneven.max(axis=0)]
