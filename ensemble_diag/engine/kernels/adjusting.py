"""Pooling with a temperature and a logit adjustment, which both act on log-probabilities."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.kernels.exact import Row, pool_exactly
from ensemble_diag.engine.kernels.pooling import carry_over, combined, last_quad
from ensemble_diag.engine.kernels.routes import LOG_SUM, MIXTURE, KernelGroup
from ensemble_diag.engine.kernels.tiles import (
    NEVER,
    Block,
    TileLayout,
    by_example,
    exponentiate,
    origin_of,
    row_max,
)
from ensemble_diag.engine.predictors import Adjustment
from ensemble_diag.engine.simd.elementary import exp, log
from ensemble_diag.engine.simd.jit import NO, ONE, helper, inline
from ensemble_diag.engine.simd.lanes import (
    LANES,
    Lanes,
    doubles,
    floats,
    fma,
    gather,
    lane_numbers,
    load,
    maximum,
    minimum,
    pad_examples,
    store,
    where,
)

_LEAST_NORMAL = 1.2e-38
_LEAST_TRUSTED = 1e-32  # below this, a sum of probabilities may have lost terms to underflow


class KernelAdjustment(NamedTuple):
    """An `Adjustment` as kernels take it."""

    betas: np.ndarray
    taus: np.ndarray
    folds: np.ndarray
    tilt: np.ndarray  # shifted to end at 0
    tilt_tile: np.ndarray
    lowest_tilt: float

    @classmethod
    def of(
        cls, adjustment: Adjustment | None, layout: TileLayout, n_examples: int
    ) -> "KernelAdjustment | None":
        if adjustment is None:
            return None
        folds = np.zeros(n_examples) if adjustment.folds is None else adjustment.folds
        tilt = adjustment.tilt - adjustment.tilt.max()
        betas, taus = (
            np.array(values, np.float64, order="C") for values in (adjustment.betas, adjustment.taus)
        )
        return cls(
            betas, taus, pad_examples(folds.astype(np.int32)), tilt, layout.spread(tilt, 0), tilt.min()
        )


@inline
def tilted(adjustment: KernelAdjustment, tau: Lanes, tilt: Lanes) -> Lanes:
    """`tau * tilt`, less its largest value, so that exp cannot overflow."""
    return fma(tau, tilt, minimum(tau * -adjustment.lowest_tilt, 0.0))


@helper
def pool_logs(
    layout: TileLayout,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    carry: np.ndarray,
    logs: np.ndarray,
) -> Lanes:
    """Fill `logs` with pooled log-probabilities, none above 0. Return 1 where a row underflowed, else 0."""
    quad, adding = last_quad(layout, group, index), NO
    at, carried_at = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
    if quad.carried and not group.resumes[index]:
        carry_over(layout, group, index, tiles, tile, carry)
    if group.route == LOG_SUM:
        for i in range(0, layout.width, LANES):
            store(logs, i, combined(adding, quad, tiles, at + i, carry, carried_at + i))
        return floats(0.0)
    least, filled = floats(1.0), layout.classes if layout.wide else layout.width
    for i in range(0, layout.width, LANES):
        prob, real = combined(adding, quad, tiles, at + i, carry, carried_at + i), lane_numbers() < filled - i
        least = where(real, minimum(prob, least), least)
        store(logs, i, where(real, log(maximum(prob, _LEAST_NORMAL)), NEVER))
    return row_max(layout, floats(least < _LEAST_TRUSTED))


@helper
def adjust(
    layout: TileLayout,
    block: Block,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    adjustment: KernelAdjustment,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Fill `pooled` in proportion to the adjusted probabilities, or with 0 to ask for the exact path."""
    first, folds = (
        group.rows[index] * adjustment.betas.shape[1],
        by_example(layout, adjustment.folds, block.start, tile),
    )
    beta, tau = floats(gather(adjustment.betas, first, folds)), floats(gather(adjustment.taus, first, folds))
    if group.route == MIXTURE:
        _mix(layout, group, index, tiles, tile, beta, carry, pooled)
        return
    # What underflowed stays negligible, unless a high temperature lifts it.
    lost = (pool_logs(layout, group, index, tiles, tile, carry, pooled) > 0.0) & (beta < 1.0)
    for i in range(0, layout.width, LANES):
        value = exp(fma(load(pooled, i), beta, tilted(adjustment, tau, load(adjustment.tilt_tile, i))))
        store(pooled, i, where(lost, 0.0, value))


@helper
def _mix(
    layout: TileLayout,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    beta: Lanes,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    for i in range(0, layout.width, LANES):
        store(carry, i, 0.0)
    origin = origin_of(layout, len(group.models) + 1, tile)
    for member in range(group.offsets[index], group.offsets[index + 1]):
        if group.weights[member] > 0:
            at = origin + group.slots[member] * (layout.width + LANES)
            scale = group.shares[member] / exponentiate(
                layout, tiles, at, floats(0.0), beta, pooled, 0, pooled
            )
            for i in range(0, layout.width, LANES):
                store(carry, i, load(carry, i) + doubles(load(pooled, i) * scale))
    for i in range(0, layout.width, LANES):
        store(pooled, i, load(carry, i))


@helper
def adjust_exactly(
    block: Block, example: int, group: KernelGroup, index: int, adjustment: KernelAdjustment | None, row: Row
) -> float:
    """As `pool_exactly`, with the adjustment of the example's fold."""
    if adjustment is None:
        return pool_exactly(block, example, group, index, 1.0, row)
    place = group.rows[index], adjustment.folds[block.start + example]
    tie = pool_exactly(block, example, group, index, adjustment.betas[place], row)
    for c in range(len(row.logs)):
        row.logs[c] += adjustment.taus[place] * adjustment.tilt[c]
    return tie
