"""Which arithmetic pools each predictor, and the packing of predictors for the kernels.

Predictors on one route share the tiles that are prepared for it.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, PROB_CODE, VOTE_CODE
from ensemble_diag.engine.kernels.tiles import LOGS, PROBS, ROOTS
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.tallies import codes

# SUM: prob pooling, a weighted sum of probabilities.
# PRODUCT: logit pooling with equal weights, a product of M-th roots with no exp.
# LOG_SUM: any logit pooling, the exp of a weighted sum of logits.
# MIXTURE: prob pooling of members that are first given the predictor's temperature.
# BALLOT: a vote.
SUM, PRODUCT, LOG_SUM, MIXTURE, BALLOT = codes(5)

QUAD = 4  # members are pooled this many at a time
_MOST_FACTORS = 16  # a longer product gathers too much rounding
_ROUTES = {LOGIT_CODE: LOG_SUM, PROB_CODE: SUM, VOTE_CODE: BALLOT, JOINT_CODE: MIXTURE}
_FORMS = {SUM: PROBS, PRODUCT: ROOTS, LOG_SUM: LOGS, BALLOT: LOGS, MIXTURE: LOGS}


class KernelGroup(NamedTuple):
    """The predictors of one route, as kernels take them. Members are padded to whole quads."""

    route: int
    form: int  # of the tiles
    power: float
    models: np.ndarray  # for each slot of a tile, its model's place among those read
    rows: np.ndarray  # for each predictor, its row in the outputs
    poolings: np.ndarray
    resumes: np.ndarray  # whether all but its last quad is as in the predictor before, and so already pooled
    offsets: np.ndarray
    slots: np.ndarray  # for each member; padding points to the slot of ones
    weights: np.ndarray  # as given, in float64; padding has 0
    shares: np.ndarray  # normalised, in float32


def choose_routes(predictors: Predictors) -> np.ndarray:
    """A route for each predictor. Chosen once for a whole sweep, so batches cannot change a result."""
    sizes, weights, poolings = predictors.sizes, predictors.weights, predictors.codes
    routes = np.array([_ROUTES[code] for code in poolings.tolist()])
    alone = (sizes == 1) & (routes != BALLOT)  # one way under every pooling, so that they agree to the bit
    if predictors.adjustment:
        return np.where(alone, LOG_SUM, routes)
    routes[alone | (routes == MIXTURE)] = SUM
    logit = routes == LOG_SUM
    equal = predictors.over_members(np.minimum, weights) == predictors.over_members(np.maximum, weights)
    for size in np.unique(sizes[logit & equal & (sizes <= _MOST_FACTORS)]):
        alike = logit & equal & (sizes == size)
        # Roots cost an exp for each model, and save one for each predictor.
        if alike.sum() >= len(predictors.take(np.flatnonzero(alike)).distinct_models):
            routes[alike] = PRODUCT
    return routes


def kernel_groups(
    predictors: Predictors, routes: np.ndarray, read_models: np.ndarray, most_members: int
) -> list[KernelGroup]:
    """Group predictors by the tiles they need. `read_models` are the sorted models that will be read."""
    factors = np.where(routes == PRODUCT, predictors.sizes, 1)
    kinds = routes * (_MOST_FACTORS + 1) + factors
    # Neighbours that share their first members find those tiles in the nearest cache.
    first, last = predictors.offsets[:-1], predictors.offsets[1:] - 1
    order = np.lexsort((predictors.models[np.minimum(first + 1, last)], predictors.models[first], kinds))
    found = []
    for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        parts = min(-(-predictors.sizes[alike].sum() // most_members), len(alike))
        route, power = int(routes[alike[0]]), 1 / int(factors[alike[0]])
        found += [
            _group(predictors, rows, route, power, read_models) for rows in np.array_split(alike, parts)
        ]
    return found


def _group(
    everyone: Predictors, rows: np.ndarray, route: int, power: float, read_models: np.ndarray
) -> KernelGroup:
    predictors = everyone.take(rows)
    sizes = predictors.sizes
    models, member_slots = np.unique(predictors.models, return_inverse=True)

    offsets = np.concatenate([[0], np.cumsum(-(-sizes // QUAD) * QUAD)])
    places = np.arange(len(member_slots)) + np.repeat(offsets[:-1] - predictors.offsets[:-1], sizes)
    slots, weights = np.full(offsets[-1], len(models)), np.zeros(offsets[-1])
    slots[places], weights[places] = member_slots, predictors.weights
    # Dividing by a power of two is exact, and keeps any weights from overflowing a sum.
    _, exponents = np.frexp(np.maximum.reduceat(weights, offsets[:-1]))
    weights = np.ldexp(weights, -np.repeat(exponents, np.diff(offsets)))
    shares = weights / np.repeat(np.add.reduceat(weights, offsets[:-1]), np.diff(offsets))
    return KernelGroup(
        route,
        int(_FORMS[route]),
        power,
        np.searchsorted(read_models, models),
        rows,
        predictors.codes,
        _resumes(offsets, slots, shares),
        offsets,
        slots,
        weights,
        shares.astype(np.float32),
    )


def _resumes(offsets: np.ndarray, slots: np.ndarray, shares: np.ndarray) -> np.ndarray:
    lengths = np.diff(offsets)
    resumes = (lengths > QUAD) & (lengths == np.roll(lengths, 1))
    resumes[0] = False
    if resumes.any():
        members = np.arange(len(slots))
        before = members - np.repeat(lengths, lengths)
        in_last_quad = members >= np.repeat(offsets[1:] - QUAD, lengths)
        alike = in_last_quad | ((slots == slots[before]) & (shares == shares[before]))
        resumes &= np.logical_and.reduceat(alike, offsets[:-1])
    return resumes
