"""The layout of logits in SIMD vectors, and the grouping of predictors that can share the prepared logits.

A *tile* is a run of vectors that holds one model's values, and is prepared once for all ensembles. In the
*narrow* layout, for few classes, each vector holds one class of sixteen examples. In the *wide* layout it
holds sixteen classes of one example. The same loops serve both, except that the lanes of a wide tile are
combined at the end. One more vector follows each tile, with its examples' values at their true classes.
"""

from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, PROB_CODE, VOTE_CODE
from ensemble_diag.engine.kernels.jit import helper, inline
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    columns,
    doubles,
    exp,
    floats,
    floats_at,
    gather,
    item,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    store_all,
    total,
)
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.tallies import LANES, codes, padded

# The forms that a tile can hold: z - max(z), exp(power * (z - max(z))), or softmax(z).
LOGS, ROOTS, PROBS = codes(3)

LOG_ZERO = -1e30  # This stands for log(0). It is finite, so that multiplying it by a weight of 0 gives 0.
STRETCH = 128 * LANES  # float32 sums restart this often, so their error does not grow with the classes.

_CACHE_BYTES = 600_000  # A block's tiles may fill this much of a core's L2 cache.
_MAX_ROWS = 1024


class TileLayout(NamedTuple):
    """The shape of the tiles and blocks of a sweep."""

    wide: bool
    classes: int
    width: int  # The number of values in one model's tile, without the vector of true classes.
    rows: int  # The number of examples in a block.

    @classmethod
    def choose(cls, models: int, classes: int) -> "TileLayout":
        """Choose the narrow layout, unless there are many classes or a block would not fit in cache."""
        rows = _CACHE_BYTES // (4 * models * (classes + 1)) // LANES * LANES
        if classes > 256 or (classes > 48 and rows == 0):
            return cls(True, classes, padded(classes), LANES)
        return cls(False, classes, classes * LANES, min(max(rows, LANES), _MAX_ROWS))

    @property
    def tiles(self) -> int:
        """The number of tiles that each model has at once. Wide tiles are prepared one by one."""
        return 1 if self.wide else self.rows // LANES

    @property
    def class_type(self) -> np.dtype:
        """A small integer type for predictions. Each type costs a compilation, so a layout rarely has two."""
        return np.dtype(np.int32 if self.classes > 2**16 else np.uint16 if self.wide else np.uint8)

    def spread(self, by_class: np.ndarray, fill: float) -> np.ndarray:
        """Lay out one value for each class as a tile."""
        values = by_class.astype(np.float32)
        if self.wide:
            return np.pad(values, (0, self.width - self.classes), constant_values=fill)
        return np.repeat(values, LANES)


class TiledBlock(NamedTuple):
    """A `LogitBlock` in the form that kernels take."""

    addresses: np.ndarray  # The address of each model's (example, class) float32 array.
    first: int  # The block's first row in those arrays.
    start: int  # The block's first row in the split.
    size: int


@inline
def logits_of(block: TiledBlock, classes: int, model: int, example: int) -> Any:
    """Return a pointer to one example's logits. Those of the block's later examples follow them."""
    address = item(block.addresses, model) + 4 * (block.first + example) * classes
    return floats_at(address, (block.size - example) * classes)


@inline
def origin_of(layout: TileLayout, slots: int, tile: int) -> int:
    """Return the position of a tile for the first of `slots` models. The other models' tiles follow it."""
    return 0 if layout.wide else tile * slots * (layout.width + LANES)


@inline
def tile_count(layout: TileLayout, block: TiledBlock) -> int:
    return block.size if layout.wide else -(-block.size // LANES)


@inline
def row_max(layout: TileLayout, lanes: Lanes) -> Lanes:
    return floats(largest(lanes)) if layout.wide else lanes


@inline
def row_sum(layout: TileLayout, lanes: Lanes) -> Lanes:
    return floats(total(lanes)) if layout.wide else floats(lanes)


@inline
def by_example(layout: TileLayout, values: np.ndarray, start: int, tile: int) -> Lanes:
    """Load a value for each lane's example. `values[start]` belongs to the block's first example."""
    return splat(values, start + tile) if layout.wide else load(values, start + tile * LANES)


@inline
def at_label(
    layout: TileLayout, values: np.ndarray, at: int, labels: np.ndarray, start: int, tile: int
) -> Lanes:
    """Load each lane's value at its example's true class, from the tile that begins at `at`."""
    if layout.wide:
        return splat(values, at + item(labels, start + tile))
    return gather(values, at, load(labels, start + tile * LANES) * LANES + lane_numbers())


@inline
def stretches(layout: TileLayout) -> int:
    """Return the number of parts in which a sum over a tile is taken. See `STRETCH`."""
    return -(-layout.width // STRETCH) if layout.wide else 1


@inline
def stretch_end(layout: TileLayout, stretch: int) -> int:
    return (stretch + 1) * STRETCH if stretch + 1 < stretches(layout) else layout.width


@inline
def _copy_in(layout: TileLayout, logits: Any, examples: int, tiles: np.ndarray, at: int) -> Lanes:
    """Copy one model's logits into a tile, and return each lane's row maximum."""
    classes, top = layout.classes, floats(-np.inf)
    if layout.wide:
        store(tiles, at + layout.width - LANES, -np.inf)
        for c in range(0, classes, LANES):
            c = c if c + LANES <= classes else classes - LANES  # The last vector overlaps the one before.
            z = load(logits, c)
            store(tiles, at + c, z)
            top = maximum(top, z)
        return floats(largest(top))
    rows = minimum(lane_numbers(), examples - 1) * classes  # Spare lanes repeat the last row.
    for c in range(0, classes, LANES):  # This spills into tiles that are yet to be filled.
        store_all(tiles, at + c * LANES, columns(logits, c, rows, classes - c))
    for i in range(0, layout.width, LANES):
        top = maximum(top, load(tiles, at + i))
    return top


@inline
def exponentiate(
    layout: TileLayout,
    tiles: np.ndarray,
    at: int,
    top: Lanes,
    power: Lanes,
    out: np.ndarray,
    to: int,
    upcoming: Any,
) -> Lanes:
    """Write exp(power * (z - top)) of one tile to `out`, and return each lane's row sum.

    Meanwhile, the same number of values is prefetched from `upcoming`.
    """
    mass = doubles(0.0)
    for stretch in range(stretches(layout)):
        part = floats(0.0)
        for i in range(stretch * STRETCH, stretch_end(layout, stretch), LANES):
            prefetch(upcoming, i)
            value = exp((load(tiles, at + i) - top) * power)
            store(out, to + i, value)
            part += value
        mass += doubles(part)
    return row_sum(layout, mass)


@helper
def prepare(
    layout: TileLayout,
    block: TiledBlock,
    tile: int,
    models: np.ndarray,
    form: int,
    power: float,
    labels: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Fill a tile for each of `models`, and then a tile of ones, which pads the last quad."""
    width, example = layout.width, tile if layout.wide else tile * LANES
    at = origin_of(layout, len(models) + 1, tile)
    for slot in range(len(models)):
        logits = logits_of(block, layout.classes, item(models, slot), example)
        if layout.wide:  # The next model's row is needed next. A narrow tile ends too soon for that to help.
            upcoming = logits_of(block, layout.classes, item(models, min(slot + 1, len(models) - 1)), example)
        else:
            upcoming = logits_of(block, layout.classes, item(models, slot), example + LANES)
        top = _copy_in(layout, logits, block.size - example, tiles, at)
        if form == LOGS:
            for i in range(0, width, LANES):
                prefetch(upcoming, i)
                store(tiles, at + i, maximum(load(tiles, at + i) - top, LOG_ZERO))
        else:
            scale = 1.0 / exponentiate(layout, tiles, at, top, floats(power), tiles, at, upcoming)
            for i in range(0, width if form == PROBS else 0, LANES):
                store(tiles, at + i, load(tiles, at + i) * scale)
        store(tiles, at + width, at_label(layout, tiles, at, labels, block.start, tile))
        at += width + LANES
    for i in range(0, width + LANES, LANES):
        store(tiles, at + i, 1.0)


# A predictor's *route* is the arithmetic that pools it. Predictors on one route share their tiles.

# SUM: prob pooling, a weighted sum of probabilities.
# PRODUCT: logit pooling with equal weights, a product of M-th roots with no exp.
# LOG_SUM: any logit pooling, the exp of a weighted sum of logits.
# MIXTURE: prob pooling of members that are first given the predictor's temperature.
# VOTE: a vote.
SUM, PRODUCT, LOG_SUM, MIXTURE, VOTE = codes(5)

QUAD = 4  # Members are pooled this many at a time.
_MAX_FACTORS = 16  # A longer product accumulates too much rounding error.
_ROUTES = {LOGIT_CODE: LOG_SUM, PROB_CODE: SUM, VOTE_CODE: VOTE, JOINT_CODE: MIXTURE}
_FORMS = {SUM: PROBS, PRODUCT: ROOTS, LOG_SUM: LOGS, VOTE: LOGS, MIXTURE: LOGS}


class KernelGroup(NamedTuple):
    """Predictors on one route, in the form that kernels take. Members are padded to whole quads."""

    route: int
    form: int  # What the tiles hold: LOGS, ROOTS or PROBS.
    power: float
    models: np.ndarray  # For each slot, the index of its model among those that are read.
    rows: np.ndarray  # For each predictor, its row in the outputs.
    poolings: np.ndarray
    # For each predictor, whether all quads but its last equal those of the previous one, whose carry it then
    # reuses.
    resumes: np.ndarray
    offsets: np.ndarray
    slots: np.ndarray  # For each member, the slot of its tile. Padding points to the tile of ones.
    weights: np.ndarray  # The unnormalised float64 weights. Padding has the weight 0.
    shares: np.ndarray  # The normalised float32 weights.


def choose_routes(predictors: Predictors) -> np.ndarray:
    """Choose a route for each predictor. This is done once per sweep, so batching changes no result."""
    sizes, weights, poolings = predictors.sizes, predictors.weights, predictors.codes
    routes = np.array([_ROUTES[code] for code in poolings.tolist()])
    # A single model takes the same route under every pooling, so that the results are identical.
    alone = (sizes == 1) & (routes != VOTE)
    if predictors.adjustment:
        return np.where(alone, LOG_SUM, routes)
    routes[alone | (routes == MIXTURE)] = SUM
    logit = routes == LOG_SUM
    equal = predictors.over_members(np.minimum, weights) == predictors.over_members(np.maximum, weights)
    for size in np.unique(sizes[logit & equal & (sizes <= _MAX_FACTORS)]):
        alike = logit & equal & (sizes == size)
        # Roots cost an exp for each model, and save one for each predictor.
        if alike.sum() >= len(predictors.take(np.flatnonzero(alike)).distinct_models):
            routes[alike] = PRODUCT
    return routes


def kernel_groups(
    predictors: Predictors, routes: np.ndarray, read_models: np.ndarray, max_members: int
) -> list[KernelGroup]:
    """Group predictors by the tiles they need. `read_models` are the sorted models that will be read."""
    factors = np.where(routes == PRODUCT, predictors.sizes, 1)
    kinds = routes * (_MAX_FACTORS + 1) + factors
    # Neighbours that share their first members find those tiles in the nearest cache.
    first, last = predictors.offsets[:-1], predictors.offsets[1:] - 1
    order = np.lexsort((predictors.models[np.minimum(first + 1, last)], predictors.models[first], kinds))
    found = []
    for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        parts = min(-(-predictors.sizes[alike].sum() // max_members), len(alike))
        route, power = int(routes[alike[0]]), 1 / int(factors[alike[0]])
        found += [
            _group(predictors, rows, route, power, read_models) for rows in np.array_split(alike, parts)
        ]
    return found


def _group(
    batch: Predictors, rows: np.ndarray, route: int, power: float, read_models: np.ndarray
) -> KernelGroup:
    """Pack some predictors of a batch for the kernels."""
    predictors = batch.take(rows)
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
    """Find the predictors that differ from the previous one only in their last quad."""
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
