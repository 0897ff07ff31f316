"""What the general path does with each block."""

from collections.abc import Callable, Iterator

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, PROB_CODE, VOTE_CODE
from ensemble_diag.engine.batch import Batch, BlockShape, Walk
from ensemble_diag.engine.general import scans
from ensemble_diag.engine.general.pooling import Alike, Members, grouped
from ensemble_diag.engine.general.scoring import Scored, mixture_moments, moments
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Block
from ensemble_diag.engine.tallies import COVERED, IN_BETA, SET_SIZE, Tallies
from ensemble_diag.engine.workers import Workers
from ensemble_diag.poolings import code_of, log_softmax, softmax

_VALUES = 2**17  # in one array: enough to spread the cost of a NumPy call, and few enough to stay in cache
_ARRAYS = 10  # of that size, at once


class GeneralBatch(Batch):
    scans = scans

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

    def score(self, tallies: Tallies, block: Block, sums: np.ndarray) -> None:
        members, labels = Members(block), tallies.labels[block.examples]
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

    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: Block, sums: np.ndarray) -> None:
        members, adjustment = Members(block), self.predictors.adjustment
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

    def count_pairs(self, tallies: Tallies, block: Block, counts: np.ndarray) -> None:
        predictions = Members(block).logits.argmax(axis=2)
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

    def set_counter(self, tallies: Tallies, thresholds: np.ndarray) -> Callable[[Block, np.ndarray], None]:
        def count(block: Block, sums: np.ndarray) -> None:
            members, labels = Members(block), tallies.labels[block.examples]
            for alike in self._turns(block):
                probabilities = softmax(members.pooled(alike)).reshape(len(alike.rows), block.size, -1)
                sets = probabilities >= thresholds[alike.rows, None]
                _add(sums[:, COVERED], alike.rows, sets[:, np.arange(block.size), labels], tallies, block)
                _add(sums[:, SET_SIZE], alike.rows, sets.sum(axis=2), tallies, block)

        return count

    def write_log_probs(self, block: Block, out: np.ndarray) -> None:
        members = Members(block)
        for alike in self._turns(block):
            out[alike.rows, block.examples] = log_softmax(members.pooled(alike)).reshape(
                len(alike.rows), block.size, -1
            )

    def _turns(self, block: Block) -> Iterator[Alike]:
        for alike in self._groups:
            yield alike
            self.advance(len(alike.rows), block)

    def _adjusted(
        self, members: Members, alike: Alike, block: Block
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

    def _vote_bias(self, alike: Alike) -> np.ndarray | float:
        """The votes of one sweep share a tau."""
        adjustment = self.predictors.adjustment
        return 0.0 if adjustment is None else adjustment.taus[alike.rows[0], 0] * adjustment.tilt


def _add(sums: np.ndarray, rows: np.ndarray, values: np.ndarray, tallies: Tallies, block: Block) -> None:
    """Add a block's (predictor, example) values to (predictor, cell) sums."""
    masks, cells = tallies.masks[:, block.examples], tallies.cells[block.examples]
    weighted = (np.where(mask > 0, values, 0) * mask for mask in masks)  # a loss may be infinite
    for place, terms in enumerate(weighted if len(masks) else [values]):
        if len(cells):
            np.add.at(sums, (rows[:, None], cells), terms.astype(float))
        else:
            sums[rows, place] += terms.sum(axis=1)
