"""Pooling one block. Predictors that are alike are pooled at once, with their examples end to end."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, PROB_CODE
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Block
from ensemble_diag.engine.tallies import PROBABILITY_TIE, VOTE_TIE
from ensemble_diag.poolings import LOGIT, PROB, Pooling, code_of, log_softmax, pooled_by, softmax

_FEW_CLASSES = 48
_SMALLEST = 1e-290  # below this, a sum of probabilities may have lost terms to underflow


class Alike(NamedTuple):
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


def grouped(predictors: Predictors, models: np.ndarray, most_members: int) -> list[Alike]:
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
            found.append(Alike(np.array(some), pooling, np.transpose([members[row] for row in some]), own))
    return found


class Members:
    """A block of every model, as (model, example, class), in each form that a pooling asks for."""

    def __init__(self, block: Block) -> None:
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

    def of(self, alike: Alike, form: np.ndarray) -> np.ndarray:
        """The members' values, as (member, predictor and example, class)."""
        if self._axes[0] == 0:
            return form[alike.members].reshape(len(alike.members), -1, form.shape[2])
        taken = form.transpose(self._axes).take(alike.members, axis=1)
        return taken.reshape(*taken.shape[:2], -1).transpose(1, 2, 0)

    def mean_probs(self, alike: Alike) -> np.ndarray:
        return _weighted_sum(self.of(alike, self.probs), alike.shares)

    def pooled(self, alike: Alike, betas: np.ndarray | None = None) -> np.ndarray:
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

    def vote(self, alike: Alike, bias: np.ndarray | float) -> np.ndarray:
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
