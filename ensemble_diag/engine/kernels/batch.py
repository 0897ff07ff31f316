"""The tuned path: each block goes to the kernels, a group of like predictors at a time."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from ensemble_diag.engine.batch import Batch, BlockShape, LogitBlock, Walk
from ensemble_diag.engine.kernels import counting, jit, moments, pooling, scans, sets, tiles
from ensemble_diag.engine.kernels import tiles as routes
from ensemble_diag.engine.kernels.pooling import KernelAdjustment, Scratch
from ensemble_diag.engine.kernels.scoring import rescore, score_narrow, score_wide, top_classes, vote
from ensemble_diag.engine.kernels.tiles import BALLOT, KernelGroup, TileLayout, kernel_groups
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import Tallies

_MOST_KERNEL_WORK = 70_000_000  # logits pooled in one call of a kernel, so that Ctrl-C is heard soon


class TunedBatch(Batch):
    scans = scans
    choose_routes = staticmethod(routes.choose_routes)

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        super().__init__(walk, rows, predictors, routes, workers)
        self._layout = layout = TileLayout.choose(walk.block.models, walk.source.n_classes)
        most_members = _MOST_KERNEL_WORK // (layout.rows * layout.classes * walk.passes)
        self._groups = kernel_groups(predictors, routes, self.models, max(most_members, 1))
        self._adjustment = KernelAdjustment.of(predictors.adjustment, layout, walk.source.n_examples)
        self._local = threading.local()

    @staticmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape:
        layout = TileLayout.choose(models, classes)
        return BlockShape(models, layout.rows, 8 * (models + 1) * layout.rows * classes, layout.class_type)

    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        layout, adjustment, scratch = self._layout, self._adjustment, self._scratch()
        tallies, at, kernel = (
            tallies._replace(sums=sums),
            _addressed(block),
            score_wide if layout.wide else score_narrow,
        )
        for group in self._turns(block):
            if group.route != BALLOT:
                if inexact := kernel(layout, at, group, adjustment, scratch, tallies):
                    rescore(at, group, adjustment, scratch.inexact[:inexact], scratch.row, tallies)
            elif len(tallies.predictions):  # a vote has nothing else; those of one sweep share a tau
                bias = None if adjustment is None else adjustment.taus[group.rows[0], 0] * adjustment.tilt
                ballots = top_classes(at, layout.classes, group.models, bias)
                vote(ballots, block.start, block.size, group, np.zeros(layout.classes), tallies.predictions)

    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        at, scratch = _addressed(block), self._scratch()
        for group in self._turns(block):
            moments.add_moments(self._layout, at, group, self._adjustment, labels, masks, scratch, sums)

    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        predictions = top_classes(_addressed(block), self._layout.classes, np.arange(len(self.models)))
        counting.count_pairs(
            predictions,
            block.start,
            block.size,
            self.pairs,
            tallies.labels,
            tallies.cells,
            tallies.masks,
            counts,
        )
        self.advance(len(self), block)

    def set_counter(
        self, tallies: Tallies, thresholds: np.ndarray
    ) -> Callable[[LogitBlock, np.ndarray], None]:
        prepared = sets.Thresholds.of(thresholds)

        def count(block: LogitBlock, sums: np.ndarray) -> None:
            at, own = _addressed(block), tallies._replace(sums=sums)
            for group in self._turns(block):
                sets.count_sets(self._layout, at, group, prepared, self._scratch(), own)

        return count

    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        for group in self._turns(block):
            pooling.write_log_probs(_addressed(block), group, self._scratch().row, out)

    def _turns(self, block: LogitBlock) -> Iterator[KernelGroup]:
        for group in self._groups:
            yield group
            self.advance(len(group.rows), block)

    def _scratch(self) -> Scratch:
        """The calling thread's own."""
        if not hasattr(self._local, "scratch"):
            largest = max(len(group.rows) for group in self._groups)
            self._local.scratch = Scratch.allocate(self._layout, len(self.models), largest)
        return self._local.scratch


def is_compiled(kernel: str, predictors: Predictors, classes: int) -> bool:
    """Whether the large kernels behind a `SweepJob.kernel` are ready. The small ones compile in a moment."""
    wide = TileLayout.choose(len(predictors.distinct_models), classes).wide
    needed = {
        "score": score_wide if wide else score_narrow,
        "moments": moments.add_moments,
        "pairs": counting.count_pairs,
        "sets": sets.count_sets,
        "log_probs": pooling.write_log_probs,
    }[kernel]
    # Scoring at a temperature is compiled apart, which as a rule happens just after the temperature's fit.
    return jit.is_ready(needed) and (predictors.adjustment is None or jit.is_ready(moments.add_moments))


def cache_folder() -> str | None:
    return jit.cache_folder(score_narrow)


def _addressed(block: LogitBlock) -> tiles.TiledBlock:
    return tiles.TiledBlock(block.addresses, block.first, block.start, block.size)
