"""How a block of logits is laid out for the lanes, and prepared once for all its ensembles.

A *tile* is a run of vectors that a kernel walks from first to last. With few classes, each vector holds
one class of sixteen examples. With many (a *wide* layout), it holds sixteen classes of one example. The
same loops serve both: a wide tile only needs its lanes combined at the end.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.elementary import exp
from ensemble_diag.engine.jit import inline, kernel
from ensemble_diag.engine.lanes import (
    LANES,
    Lanes,
    doubles,
    floats,
    gather,
    ints,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    padded,
    splat,
    store,
    total,
)

LOGS, ROOTS, PROBS = range(3)  # what a tile holds: z - max z, exp(power * that), or softmax z

NEVER = -1e30  # a log-probability that is finite, so that a weight of 0 can multiply it
STRETCH = 128 * LANES  # float32 sums restart this often, so their error does not grow with the classes

_CACHE_BYTES = 600_000  # the share of a core's L2 cache that a block's tiles may fill
MOST_ROWS = 512


class Layout(NamedTuple):
    wide: bool
    classes: int
    width: int  # numbers in one model's tile
    rows: int  # examples in a block

    @classmethod
    def choose(cls, models: int, classes: int) -> "Layout":
        rows = _CACHE_BYTES // (4 * models * classes) // LANES * LANES
        if classes > 256 or (classes > 48 and rows == 0):
            return cls(True, classes, padded(classes), LANES)
        return cls(False, classes, classes * LANES, min(max(rows, LANES), MOST_ROWS))

    @property
    def tiles(self) -> int:
        return self.rows if self.wide else self.rows // LANES

    def spread(self, by_class: np.ndarray, fill: float) -> np.ndarray:
        """A value for each class, as a tile."""
        values = by_class.astype(np.float32)
        if self.wide:
            return np.pad(values, (0, self.width - self.classes), constant_values=fill)
        return np.repeat(values, LANES)


class Block(NamedTuple):
    """Some neighbouring examples, inside the slab of logits that was last read."""

    logits: np.ndarray  # (model, example, class)
    first: int  # the block's first row in the slab
    start: int  # and in the split
    size: int


@inline
def tile_count(layout: Layout, block: Block) -> int:
    return block.size if layout.wide else -(-block.size // LANES)


@inline
def examples_of(layout: Layout, tile: int) -> Lanes:
    """The example in each lane of a tile, counted from the start of the block."""
    return ints(tile) if layout.wide else lane_numbers() + tile * LANES


@inline
def row_max(layout: Layout, lanes: Lanes) -> Lanes:
    return floats(largest(lanes)) if layout.wide else lanes


@inline
def row_sum(layout: Layout, lanes: Lanes) -> Lanes:
    return floats(total(lanes)) if layout.wide else floats(lanes)


@inline
def by_example(layout: Layout, values: np.ndarray, start: int, tile: int) -> Lanes:
    """A value for each lane's example, from an array whose element `start` is the block's first example."""
    return splat(values, start + tile) if layout.wide else load(values, start + tile * LANES)


@inline
def at_label(layout: Layout, values: np.ndarray, at: int, labels: np.ndarray, start: int, tile: int) -> Lanes:
    """Each lane's value at its example's true class, in the tile that begins at `at`."""
    if layout.wide:
        return splat(values, at + labels[start + tile])
    return gather(values, at, load(labels, start + tile * LANES) * LANES + lane_numbers())


@inline
def _copy_in(layout: Layout, block: Block, model: int, tile: int, tiles: np.ndarray, at: int) -> Lanes:
    """Copy one model's logits into a tile, and return each lane's row maximum."""
    classes, top = layout.classes, floats(-np.inf)
    origin = (model * block.logits.shape[1] + block.first) * classes
    if layout.wide:
        origin += tile * classes
        whole = classes - classes % LANES
        store(tiles, at + layout.width - LANES, -np.inf)
        for c in range(0, classes, LANES):
            c = c if c < whole else classes - LANES  # the last vector overlaps the one before
            z = load(block.logits, origin + c)
            store(tiles, at + c, z)
            top = maximum(top, z)
    else:
        rows = minimum(examples_of(layout, tile), block.size - 1) * classes  # spare lanes repeat the last row
        for c in range(classes):
            z = gather(block.logits, origin + c, rows)
            store(tiles, at + c * LANES, z)
            top = maximum(top, z)
    return row_max(layout, top)


@inline
def exponentiate(
    layout: Layout, tiles: np.ndarray, at: int, top: Lanes, power: Lanes, out: np.ndarray, to: int
) -> Lanes:
    """Write exp(power * (z - top)) of one tile to `out`, and return each lane's row sum."""
    mass = doubles(0.0)
    for stretch in range(at, at + layout.width, STRETCH):
        part = floats(0.0)
        for i in range(stretch, min(stretch + STRETCH, at + layout.width), LANES):
            value = exp((load(tiles, i) - top) * power)
            store(out, to + i - at, value)
            part += value
        mass += doubles(part)
    return row_sum(layout, mass)


@kernel
def prepare(
    layout: Layout, block: Block, models: np.ndarray, form: int, power: float, tiles: np.ndarray
) -> None:
    """Fill `tiles` (tile, slot, width) with a slot for each of `models`, and a last slot of ones."""
    width, slots = layout.width, len(models) + 1
    for tile in range(tile_count(layout, block)):
        for slot in range(len(models)):
            at = (tile * slots + slot) * width
            top = _copy_in(layout, block, models[slot], tile, tiles, at)
            if form == LOGS:
                for i in range(at, at + width, LANES):
                    store(tiles, i, maximum(load(tiles, i) - top, NEVER))
                continue
            mass = exponentiate(layout, tiles, at, top, floats(power), tiles, at)
            if form == PROBS:
                scale = 1.0 / mass
                for i in range(at, at + width, LANES):
                    store(tiles, i, load(tiles, i) * scale)
        ones = (tile * slots + len(models)) * width
        for i in range(ones, ones + width, LANES):
            store(tiles, i, 1.0)
