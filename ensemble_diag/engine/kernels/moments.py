"""The kernel of `jobs.Differentiate`, which computes the derivatives of the NLL for temperature fits.

The derivatives of the NLL of `softmax(beta * l + tau * offsets)` are moments of the log-probabilities l and
of the class offsets under that softmax, so one pass over the classes yields all of them.
"""

from typing import Any, NamedTuple

import numpy as np

from ensemble_diag.engine.kernels.jit import NO, YES, ZERO, helper, inline, kernel
from ensemble_diag.engine.kernels.pooling import (
    KernelAdjustment,
    Scratch,
    pool_exactly,
    pool_logs,
    scaled_offset,
)
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    doubles,
    exp,
    first_flag,
    first_lane,
    flags,
    floats,
    fma,
    lane_numbers,
    load,
    log,
    maximum,
    minimum,
    total,
    where,
)
from ensemble_diag.engine.kernels.tiles import (
    LOG_ZERO,
    MIXTURE,
    STRETCH,
    KernelGroup,
    TiledBlock,
    TileLayout,
    at_label,
    by_example,
    origin_of,
    prepare,
    row_max,
    row_sum,
    stretch_end,
    stretches,
    tile_count,
)
from ensemble_diag.engine.tallies import IN_BETA, LANES


class _Moments(NamedTuple):
    """The values of `tallies.MOMENTS`, in the same order, for each lane's example."""

    nll: Lanes
    slope: Lanes
    curvature: Lanes
    third: Lanes
    fourth: Lanes
    beaten: Lanes
    uneven: Lanes
    tau_slope: Lanes
    tau_curvature: Lanes
    cross: Lanes


_CHUNK = 128  # The sums of this many predictors stay in cache while the tiles of a block are processed.


@kernel
def add_moments(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    adjustment: Any,
    labels: np.ndarray,
    masks: np.ndarray,
    scratch: Scratch,
    sums: np.ndarray,
) -> None:
    """Add a block's moments to `sums` (predictor, fit, moment). Fits at the same point share the work."""
    in_tau, tiles = sums.shape[2] > IN_BETA, scratch.tiles
    chunk = len(group.rows) if layout.wide else _CHUNK
    for first in range(0, len(group.rows), chunk):
        for tile in range(tile_count(layout, block)):
            if first == 0:
                prepare(layout, block, tile, group.models, group.form, group.power, labels, tiles)
            true_offset = at_label(layout, adjustment.offset_tile, ZERO, labels, block.start, tile)
            for index in range(first, min(first + chunk, len(group.rows))):
                row, betas, taus = group.rows[index], adjustment.betas, adjustment.taus
                if group.route != MIXTURE:
                    underflow = pool_logs(layout, group, index, tiles, tile, scratch.carry, scratch.pooled)
                    lost = flags(underflow > 0.0)
                    if lost:
                        _repool_exactly(lost, layout, block, group, index, tile, scratch)
                    logs = _summarise_logs(layout, scratch.pooled, ZERO, labels, block.start, tile)
                for fit in range(len(masks)):
                    beta, tau = floats(betas[row, fit]), floats(taus[row, fit])
                    if (
                        fit == 0
                        or betas[row, fit] != betas[row, fit - 1]
                        or taus[row, fit] != taus[row, fit - 1]
                    ):
                        if group.route == MIXTURE:
                            found = _mixture_moments(
                                layout, block, group, index, tiles, tile, labels, beta, adjustment
                            )
                        elif in_tau:
                            found = _row_moments(
                                YES, layout, scratch.pooled, logs, beta, tau, true_offset, adjustment
                            )
                        else:
                            found = _row_moments(
                                NO, layout, scratch.pooled, logs, beta, tau, true_offset, adjustment
                            )
                    weights = by_example(layout, masks, fit * masks.shape[1] + block.start, tile)
                    for moment in range(sums.shape[2]):
                        term = found[moment] * weights
                        sums[row, fit, moment] += first_lane(term) if layout.wide else total(term)


class _Logs(NamedTuple):
    """The position of a tile of log-probabilities, with what all fits need to know of its rows."""

    at: int
    top: Lanes
    true: Lanes  # The true class's value minus the top value.
    uneven: Lanes


@inline
def _summarise_logs(
    layout: TileLayout, logs: np.ndarray, at: int, labels: np.ndarray, start: int, tile: int
) -> _Logs:
    top, bottom = floats(-np.inf), floats(np.inf)
    filled = layout.classes if layout.wide else layout.width
    for i in range(0, layout.width, LANES):
        value = load(logs, at + i)
        top, bottom = maximum(value, top), where(lane_numbers() < filled - i, minimum(value, bottom), bottom)
    top = row_max(layout, top)
    true = at_label(layout, logs, at, labels, start, tile) - top
    return _Logs(at, top, true, row_max(layout, floats(bottom < top)))


@inline
def _row_moments(
    in_tau: bool,
    layout: TileLayout,
    values: np.ndarray,
    logs: _Logs,
    beta: Lanes,
    tau: Lanes,
    true_offset: Lanes,
    adjustment: KernelAdjustment,
) -> _Moments:
    """Compute the moments of one tile of log-probabilities at the given beta and tau."""
    mass = sum_l = sum_t = doubles(0.0)
    # These only set the size of a Newton step, so float32 is enough.
    sum_ll = sum_l3 = sum_l4 = sum_tt = sum_lt = floats(0.0)
    for stretch in range(stretches(layout)):
        some_mass = some_l = some_t = floats(0.0)
        for i in range(stretch * STRETCH, stretch_end(layout, stretch), LANES):
            gap, offset = load(values, logs.at + i) - logs.top, load(adjustment.offset_tile, i)
            weight = exp(fma(gap, beta, scaled_offset(adjustment, tau, offset)) if in_tau else gap * beta)
            weighted = weight * gap
            twice = weighted * gap
            some_mass, some_l, sum_ll = some_mass + weight, some_l + weighted, sum_ll + twice
            sum_l3, sum_l4 = fma(twice, gap, sum_l3), fma(twice * gap, gap, sum_l4)
            if in_tau:
                some_t = fma(weight, offset, some_t)
                sum_tt, sum_lt = (fma(weight * offset, offset, sum_tt), fma(weighted, offset, sum_lt))
        mass, sum_l, sum_t = mass + doubles(some_mass), sum_l + doubles(some_l), sum_t + doubles(some_t)
    normaliser = row_sum(layout, mass)
    scale = 1.0 / normaliser
    mean_l, mean_t = row_sum(layout, sum_l) * scale, row_sum(layout, sum_t) * scale
    square = mean_l * mean_l
    variance = row_sum(layout, sum_ll) * scale - square
    third = row_sum(layout, sum_l3) * scale - mean_l * fma(variance, 3.0, square)
    lower_terms = third * mean_l * 4.0 + variance * fma(square, 6.0, variance * 3.0) + square * square
    return _Moments(
        log(normaliser) - fma(logs.true, beta, scaled_offset(adjustment, tau, true_offset)),
        mean_l - logs.true,
        variance,
        third,
        row_sum(layout, sum_l4) * scale - lower_terms,
        floats(logs.true < 0.0),
        logs.uneven,
        mean_t - true_offset,
        row_sum(layout, sum_tt) * scale - mean_t * mean_t,
        row_sum(layout, sum_lt) * scale - mean_l * mean_t,
    )


@helper
def _mixture_moments(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    labels: np.ndarray,
    beta: Lanes,
    adjustment: KernelAdjustment,
) -> _Moments:
    """Combine the members' moments, each weighted by its probability of the true class.

    The weights are kept relative to the best member so far, so that they cannot all underflow.
    """
    zero, best = floats(0.0), floats(np.inf)
    mass = slope = curvature = beaten = uneven = zero
    for member in range(group.offsets[index], group.offsets[index + 1]):
        if group.weights[member] > 0:
            at = origin_of(layout, len(group.models) + 1, tile) + group.slots[member] * (layout.width + LANES)
            logs = _summarise_logs(layout, tiles, at, labels, block.start, tile)
            own = _row_moments(NO, layout, tiles, logs, beta, zero, zero, adjustment)
            rescale, best = exp(minimum(own.nll, best) - best), minimum(own.nll, best)
            share = exp(best - own.nll) * group.shares[member]
            mass, slope = fma(mass, rescale, share), fma(slope, rescale, share * own.slope)
            curvature = fma(curvature, rescale, share * own.curvature - share * own.slope * own.slope)
            beaten, uneven = maximum(beaten, own.beaten), maximum(uneven, own.uneven)
    slope, unknown = slope / mass, floats(np.nan)
    nll, curvature = best - log(mass), fma(slope, slope, curvature / mass)
    return _Moments(nll, slope, curvature, unknown, unknown, beaten, uneven, zero, zero, zero)


@helper
def _repool_exactly(
    lanes: int,
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    tile: int,
    scratch: Scratch,
) -> None:
    """Recompute the pooled log-probabilities of the flagged lanes in float64."""
    lanes = 1 if layout.wide else lanes
    while lanes:
        lane = first_flag(lanes)
        lanes &= lanes - 1
        example = tile if layout.wide else min(tile * LANES + lane, block.size - 1)
        pool_exactly(block, example, group, index, 1.0, scratch.row)
        for c in range(layout.classes):
            scratch.pooled[c if layout.wide else c * LANES + lane] = max(scratch.row.logs[c], LOG_ZERO)
