"""Sort keys, as `tallies` describes them, on lanes."""

import math

from ensemble_diag.engine.simd.jit import inline
from ensemble_diag.engine.simd.lanes import (
    Lanes,
    bits_of,
    first_lane,
    floats,
    from_bits,
    ints,
    maximum,
    where,
)
from ensemble_diag.engine.tallies import TINY_CODE, TINY_SURENESS, TINY_SURENESS_BITS


@inline
def key_of(uncertainty: Lanes, wrong: Lanes) -> Lanes:
    return (bits_of(uncertainty) << 1) | ints(wrong)


@inline
def key_of_sureness(sureness: float, wrong: bool) -> int:
    """The key of one example, from `-log(uncertainty)`."""
    if sureness < TINY_SURENESS:
        code = first_lane(bits_of(floats(math.exp(-sureness))))
    else:
        code = TINY_CODE + TINY_SURENESS_BITS - first_lane(bits_of(floats(sureness)))
    return 2 * code + wrong


@inline
def uncertainty_of(keys: Lanes) -> Lanes:
    codes = keys >> 1
    return where(codes > TINY_CODE, from_bits(maximum(codes, TINY_CODE)), 0.0)
