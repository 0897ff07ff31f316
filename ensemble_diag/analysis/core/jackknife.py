"""What leaving out each model does to the NLL of a family's centroid, from one running sum of its logits."""

from dataclasses import dataclass

import numpy as np

from ensemble_diag.engine.batch import Batch, BlockShape
from ensemble_diag.engine.examples import Examples
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.read_ahead import Block
from ensemble_diag.poolings import log_softmax

_VALUES = 2**20  # in a block; with many models, a smaller one spends its time on slicing their arrays
_BYTES_PER_VALUE = 40
_LONGEST_MOVE = 2.0  # of a logit, that float32 is trusted with


@dataclass(frozen=True)
class LeaveOneOut(SweepJob):
    """Each predictor is a family. Gives `rise` as (family, cell): the mean of that change over its models.

    Without one of S models the mean logits c move by `(c - z) / (S - 1)`. These moves sum to zero, so the
    true class's own cancel, and only the normaliser's change is left. It needs no labels.
    """

    examples: Examples
    memory: int

    kernel = None

    def block_shape(self, path: type[Batch], models: int, examples: int, classes: int) -> BlockShape:
        shape = path.block_shape(models, examples, classes)
        values = min(_VALUES, self.memory // (8 * _BYTES_PER_VALUE))
        rows = min(max(values // (models * classes), 1), examples)
        return shape._replace(rows=rows, scratch_bytes=_BYTES_PER_VALUE * rows * models * classes)

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * n_examples + 16 * self.examples.n_cells

    def __call__(self, batch: Batch) -> Arrays:
        families = np.split(
            np.searchsorted(batch.models, batch.predictors.models), batch.predictors.offsets[1:-1]
        )

        def work(block: Block, out: np.ndarray) -> None:
            rows = slice(block.first, block.first + block.size)
            for family, into in zip(families, out, strict=True):
                into[block.examples] = _rise(
                    np.array([block.arrays[model][rows] for model in family.tolist()])
                )
            batch.advance(len(families), block)

        rise = np.empty((len(batch), batch.source.n_examples))
        batch.visit(work, rise)
        with np.errstate(invalid="ignore"):  # a cell with no examples
            return {"rise": np.array([self.examples.sums(own) for own in rise]) / self.examples.mass}


def _rise(logits: np.ndarray) -> np.ndarray:
    """By example, from a (model, example, class) array that may be overwritten."""
    mean, others = logits.mean(0, dtype=float), len(logits) - 1
    log_probs = log_softmax(mean)
    # Far apart, logits may overflow float32, and a class that is too rare for it may come to matter.
    far = np.flatnonzero((logits.max(0).astype(float) - logits.min(0)).max(1) > _LONGEST_MOVE * others)
    moved = log_probs[far] + (mean[far] - logits[:, far]) / others
    top = moved.max(2, keepdims=True)
    exact = (top[..., 0] + np.log(np.exp(moved - top).sum(2))).mean(0)

    rounded = mean.astype(np.float32)
    logits[:, far] = rounded[far]
    moves = np.subtract(rounded, logits, out=logits)
    moves += (mean - rounded).astype(np.float32)
    moves *= np.float32(1 / others)
    # The change is tiny and will be multiplied by S, so it is never taken as a difference of two losses.
    probs = np.exp(log_probs).astype(np.float32)
    growth = np.matmul(np.expm1(moves, out=moves).transpose(1, 0, 2), probs[..., None])[..., 0]
    rise = np.log1p(growth).mean(1, dtype=float)
    rise[far] = exact
    return rise
