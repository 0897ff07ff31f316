"""Pooling with a temperature and a logit adjustment, which both act on log-probabilities."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.elementary import exp, log
from ensemble_diag.engine.exact import Row, pool_exactly
from ensemble_diag.engine.jit import NO, ONE, helper, inline
from ensemble_diag.engine.lanes import (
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
from ensemble_diag.engine.pooling import carry_over, combined, last_quad
from ensemble_diag.engine.predictors import Adjustment
from ensemble_diag.engine.routes import LOG_SUM, MIXTURE, Crew
from ensemble_diag.engine.tiles import NEVER, Block, Layout, by_example, exponentiate, origin_of, row_max

_LEAST_NORMAL = 1.2e-38
_LEAST_TRUSTED = 1e-32  # below this, a sum of probabilities may have lost terms to underflow


class Tuning(NamedTuple):
    """An `Adjustment` as kernels take it."""

    betas: np.ndarray
    taus: np.ndarray
    folds: np.ndarray
    tilt: np.ndarray  # shifted to end at 0
    tilt_tile: np.ndarray
    lowest_tilt: float

    @classmethod
    def of(cls, adjustment: Adjustment | None, layout: Layout, n_examples: int) -> "Tuning | None":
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
def tilted(tuning: Tuning, tau: Lanes, tilt: Lanes) -> Lanes:
    """`tau * tilt`, less its largest value, so that exp cannot overflow."""
    return fma(tau, tilt, minimum(tau * -tuning.lowest_tilt, 0.0))


@helper
def pool_logs(
    layout: Layout, crew: Crew, index: int, tiles: np.ndarray, tile: int, carry: np.ndarray, logs: np.ndarray
) -> Lanes:
    """Fill `logs` with pooled log-probabilities, none above 0. Return 1 where a row underflowed, else 0."""
    quad, adding = last_quad(layout, crew, index), NO
    at, carried_at = origin_of(layout, len(crew.models) + 1, tile), origin_of(layout, ONE, tile)
    if quad.carried and not crew.resumes[index]:
        carry_over(layout, crew, index, tiles, tile, carry)
    if crew.route == LOG_SUM:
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
    layout: Layout,
    block: Block,
    crew: Crew,
    index: int,
    tiles: np.ndarray,
    tile: int,
    tuning: Tuning,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Fill `pooled` in proportion to the adjusted probabilities, or with 0 to ask for the exact path."""
    first, folds = (
        crew.rows[index] * tuning.betas.shape[1],
        by_example(layout, tuning.folds, block.start, tile),
    )
    beta, tau = floats(gather(tuning.betas, first, folds)), floats(gather(tuning.taus, first, folds))
    if crew.route == MIXTURE:
        _mix(layout, crew, index, tiles, tile, beta, carry, pooled)
        return
    # What underflowed stays negligible, unless a high temperature lifts it.
    lost = (pool_logs(layout, crew, index, tiles, tile, carry, pooled) > 0.0) & (beta < 1.0)
    for i in range(0, layout.width, LANES):
        value = exp(fma(load(pooled, i), beta, tilted(tuning, tau, load(tuning.tilt_tile, i))))
        store(pooled, i, where(lost, 0.0, value))


@helper
def _mix(
    layout: Layout,
    crew: Crew,
    index: int,
    tiles: np.ndarray,
    tile: int,
    beta: Lanes,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    for i in range(0, layout.width, LANES):
        store(carry, i, 0.0)
    origin = origin_of(layout, len(crew.models) + 1, tile)
    for member in range(crew.offsets[index], crew.offsets[index + 1]):
        if crew.weights[member] > 0:
            at = origin + crew.slots[member] * (layout.width + LANES)
            scale = crew.shares[member] / exponentiate(
                layout, tiles, at, floats(0.0), beta, pooled, 0, pooled
            )
            for i in range(0, layout.width, LANES):
                store(carry, i, load(carry, i) + doubles(load(pooled, i) * scale))
    for i in range(0, layout.width, LANES):
        store(pooled, i, load(carry, i))


@helper
def adjust_exactly(
    block: Block, example: int, crew: Crew, index: int, tuning: Tuning | None, row: Row
) -> float:
    """As `pool_exactly`, with the adjustment of the example's fold."""
    if tuning is None:
        return pool_exactly(block, example, crew, index, 1.0, row)
    place = crew.rows[index], tuning.folds[block.start + example]
    tie = pool_exactly(block, example, crew, index, tuning.betas[place], row)
    for c in range(len(row.logs)):
        row.logs[c] += tuning.taus[place] * tuning.tilt[c]
    return tie
