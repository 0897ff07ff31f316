"""The bridge between a sweep and the kernels. It passes each block to them, one group of predictors at a
time.
"""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from ensemble_diag.engine.batch import Batch, BlockShape, LogitBlock, Scans, Walk
from ensemble_diag.engine.kernels import counting, jit, moments, pooling, sets, tiles
from ensemble_diag.engine.kernels.pooling import KernelAdjustment, Scratch
from ensemble_diag.engine.kernels.scoring import rescore, score_narrow, score_wide, top_classes, vote
from ensemble_diag.engine.kernels.tiles import VOTE, KernelGroup, TileLayout, kernel_groups
from ensemble_diag.engine.numpy_path import NumpyScans
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import Tallies, carry_weights

_MAX_KERNEL_WORK = 70_000_000  # A kernel call pools at most this many logits, so Ctrl-C acts quickly.


class TunedBatch(Batch):
    """A batch that is scored by compiled kernels."""

    choose_routes = staticmethod(tiles.choose_routes)

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        super().__init__(walk, rows, predictors, routes, workers)
        self._layout = layout = TileLayout.choose(walk.block.models, walk.source.n_classes)
        max_members = _MAX_KERNEL_WORK // (layout.rows * layout.classes * walk.passes)
        self._groups = kernel_groups(predictors, routes, self.models, max(max_members, 1))
        self._adjustment = KernelAdjustment.of(predictors.adjustment, layout, walk.source.n_examples)
        self._local = threading.local()

    @property
    def scans(self) -> Scans:
        return _KernelScans()

    @staticmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape:
        layout = TileLayout.choose(models, classes)
        return BlockShape(models, layout.rows, 8 * (models + 1) * layout.rows * classes, layout.class_type)

    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        layout, adjustment, scratch = self._layout, self._adjustment, self._scratch()
        tallies, at = tallies._replace(sums=sums), _addressed(block)
        kernel = score_wide if layout.wide else score_narrow
        for group in self._each_group(block):
            if group.route != VOTE:
                if inexact := kernel(layout, at, group, adjustment, scratch, tallies):
                    rescore(at, group, adjustment, scratch.inexact[:inexact], scratch.row, tallies)
            elif len(tallies.predictions):  # A vote has only predictions. All votes have the same tau.
                bias = (
                    None
                    if adjustment is None
                    else adjustment.taus[group.rows[0], 0] * adjustment.class_offsets
                )
                ballots = top_classes(at, layout.classes, group.models, bias)
                vote(ballots, block.start, block.size, group, np.zeros(layout.classes), tallies.predictions)

    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        at, scratch = _addressed(block), self._scratch()
        for group in self._each_group(block):
            moments.add_moments(self._layout, at, group, self._adjustment, labels, masks, scratch, sums)

    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        predictions = top_classes(_addressed(block), self._layout.classes, np.arange(len(self.models)))
        examples = tallies.labels, tallies.cells, tallies.masks
        counting.count_pairs(predictions, block.start, block.size, self.pairs, examples, counts)
        self.advance(len(self), block)

    def set_counter(
        self, tallies: Tallies, thresholds: np.ndarray
    ) -> Callable[[LogitBlock, np.ndarray], None]:
        prepared = sets.Thresholds.of(thresholds)

        def count(block: LogitBlock, sums: np.ndarray) -> None:
            at, own = _addressed(block), tallies._replace(sums=sums)
            for group in self._each_group(block):
                sets.count_sets(self._layout, at, group, prepared, self._scratch(), own)

        return count

    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        for group in self._each_group(block):
            pooling.write_log_probs(_addressed(block), group, self._scratch().row, out)

    def _each_group(self, block: LogitBlock) -> Iterator[KernelGroup]:
        """Yield each group of predictors, and report progress after it."""
        for group in self._groups:
            yield group
            self.advance(len(group.rows), block)

    def _scratch(self) -> Scratch:
        """Return the calling thread's scratch space."""
        if not hasattr(self._local, "scratch"):
            largest = max(len(group.rows) for group in self._groups)
            self._local.scratch = Scratch.allocate(self._layout, len(self.models), largest)
        return self._local.scratch


class _KernelScans:
    """The compiled implementation of `Scans`. Keys with and without weights have separate kernels."""

    count_mistakes = staticmethod(counting.count_mistakes)

    def scan_ranks(self, keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
        scan = counting.scan_weighted_ranks if carry_weights(keys) else counting.scan_ranks
        scan(keys, bounds, with_risk, out)

    def fill_bins(self, keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
        fill = counting.fill_weighted_bins if carry_weights(keys) else counting.fill_bins
        fill(keys, bounds, last_keys, out)

    def errors_among_most_confident(
        self, keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray
    ) -> None:
        (NumpyScans if carry_weights(keys) else counting).errors_among_most_confident(keys, size, counts, out)


def is_compiled(kernel: str, predictors: Predictors, classes: int) -> bool:
    """Return whether the main kernel of a job is ready. Its small kernels compile quickly."""
    wide = TileLayout.choose(len(predictors.distinct_models), classes).wide
    needed = {
        "score": score_wide if wide else score_narrow,
        "moments": moments.add_moments,
        "pairs": counting.count_pairs,
        "sets": sets.count_sets,
        "log_probs": pooling.write_log_probs,
    }[kernel]
    # Scoring with a temperature is compiled separately, usually just after the kernel that fits it.
    return jit.is_ready(needed) and (predictors.adjustment is None or jit.is_ready(moments.add_moments))


def cache_folder() -> str | None:
    """Return the folder in which compiled kernels are cached, or None if none can be written."""
    return jit.cache_folder(score_narrow)


def _addressed(block: LogitBlock) -> tiles.TiledBlock:
    return tiles.TiledBlock(block.addresses, block.first, block.start, block.size)
