"""The kernel of `jobs.CountSets`, which finds the classes of each pooled row that reach their thresholds.

Probabilities q are compared as odds, `q / (1 - q)`, which lose no precision near 1.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ensemble_diag.engine.kernels.jit import ONE, ZERO, helper, inline, kernel
from ensemble_diag.engine.kernels.pooling import (
    FIELDS,
    READY,
    Scratch,
    carry_over,
    find_peak,
    last_quad,
    pool_exactly,
    pooled_value,
)
from ensemble_diag.engine.kernels.scoring import add_losses, load_summary, store_summary
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    doubles,
    flags,
    floats,
    gather,
    item,
    lane_numbers,
    load,
    splat,
    store,
    where,
)
from ensemble_diag.engine.kernels.tiles import (
    KernelGroup,
    TiledBlock,
    TileLayout,
    origin_of,
    prepare,
    row_sum,
    tile_count,
)
from ensemble_diag.engine.tallies import COVERED, LANES, SET_SIZE, Tallies, padded

# Below these values, underflow in float32 could change a comparison, so the row needs float64.
_MIN_TOP, _MIN_THRESHOLD = 1e-12, 1e-20


class Thresholds(NamedTuple):
    """Probability thresholds in the form that the kernel takes."""

    exact: np.ndarray  # (predictor, class)
    odds: np.ndarray  # The same as float32 odds, padded with infinite thresholds.
    min_top: np.ndarray  # For each predictor, the smallest top value at which float32 is accurate enough.

    @classmethod
    def of(cls, exact: np.ndarray) -> Self:
        odds = np.full((len(exact), padded(exact.shape[1])), np.inf, np.float32)
        odds[:, : exact.shape[1]] = exact / (1 - exact)
        tiny = ((exact > 0) & (exact < _MIN_THRESHOLD)).any(axis=1)
        return cls(exact, odds, np.where(tiny, np.inf, _MIN_TOP).astype(np.float32))


@kernel
def count_sets(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    thresholds: Thresholds,
    scratch: Scratch,
    tallies: Tallies,
) -> None:
    """Add a block's coverage and set sizes to the tallies. Narrow tiles are prepared all at once."""
    tiles = tile_count(layout, block)
    step = ONE if layout.wide else tiles
    for first in range(0, tiles, step):
        for tile in range(first, first + step):
            prepare(layout, block, tile, group.models, group.form, group.power, tallies.labels, scratch.tiles)
        for index in range(len(group.rows)):
            _summarise_sets(
                layout, block, group, index, first, first + step, thresholds, scratch, tallies.labels
            )
            if first + step == tiles:
                _add_sets(layout, block, group, index, thresholds.exact, scratch, tallies)


@inline
def _reaches(value: Lanes, top: Lanes, rest: Lanes, odds: Lanes) -> Lanes:
    """Return whether a pooled value's odds against the rest of its row reach `odds`."""
    return value >= odds * where(value == top, rest, top - value + rest)


@inline
def _summarise_sets(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    first: int,
    last: int,
    thresholds: Thresholds,
    scratch: Scratch,
    labels: np.ndarray,
) -> None:
    """Store each row's coverage and set size. A size of -1 marks a row that needs float64."""
    tiles, carry, pooled, odds = scratch.tiles, scratch.carry, scratch.pooled, thresholds.odds
    quad, row, route = last_quad(layout, group, index), item(group.rows, index), group.route
    own = row * odds.shape[1]
    for tile in range(first, last):
        if quad.carried and not group.resumes[index]:
            carry_over(layout, group, index, tiles, tile, carry)
        at, carried_at = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
        for i in range(0, layout.width + LANES, LANES):
            store(pooled, i, pooled_value(route, quad, tiles, at + i, carry, carried_at + i))
        peak, size = find_peak(READY, layout, quad, pooled, ZERO, carry, carried_at), floats(0.0)
        for i in range(0, layout.width, LANES):
            needed = load(odds, own + i) if layout.wide else splat(odds, own + i // LANES)
            size = where(_reaches(load(pooled, i), peak.top, peak.rest, needed), size + 1.0, size)
        if layout.wide:
            needed = splat(odds, own + item(labels, block.start + tile))
        else:
            needed = gather(odds, own, load(labels, block.start + tile * LANES))
        covered = where(_reaches(peak.true, peak.top, peak.rest, needed), floats(1.0), 0.0)
        size = where(peak.top < splat(thresholds.min_top, row), -1.0, row_sum(layout, doubles(size)))
        place = (tile * len(group.rows) + index) * FIELDS if layout.wide else tile * FIELDS * LANES
        store_summary(layout, scratch.summaries, place, COVERED, covered)
        store_summary(layout, scratch.summaries, place, SET_SIZE, size)


@inline
def _add_sets(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    thresholds: np.ndarray,
    scratch: Scratch,
    tallies: Tallies,
) -> None:
    """Add one predictor's summaries to its sums, after recounting the marked rows in float64."""
    losses, row = scratch.losses, item(group.rows, index)
    for i in range(0, block.size, LANES):
        source, real = (layout, scratch.summaries, len(group.rows), index, i), lane_numbers() < block.size - i
        size = load_summary(*source, SET_SIZE)
        store(losses, COVERED * layout.rows + i, where(real, load_summary(*source, COVERED), 0.0))
        store(losses, SET_SIZE * layout.rows + i, where(real, size, 0.0))
        if flags(real & (size < 0.0)):
            for example in range(i, min(i + LANES, block.size)):
                if losses[SET_SIZE, example] < 0:
                    label = tallies.labels[block.start + example]
                    _count_exactly(block, example, group, index, label, thresholds[row], scratch)
    add_losses(block.start, block.size, losses, tallies.cells, tallies.masks, tallies.sums[row])


@helper
def _count_exactly(
    block: TiledBlock,
    example: int,
    group: KernelGroup,
    index: int,
    label: int,
    thresholds: np.ndarray,
    scratch: Scratch,
) -> None:
    pool_exactly(block, example, group, index, 1.0, scratch.row)
    logs, top, mass, size = scratch.row.logs, -np.inf, 0.0, 0
    for c in range(len(logs)):
        top = max(top, logs[c])
    for c in range(len(logs)):
        logs[c] = math.exp(logs[c] - top)
        mass += logs[c]
    for c in range(len(logs)):
        size += logs[c] / mass >= thresholds[c]
    scratch.losses[COVERED, example] = logs[label] / mass >= thresholds[label]
    scratch.losses[SET_SIZE, example] = size
