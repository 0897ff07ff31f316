"""Uncertainty and correctness packed into one int32, so that one integer sort ranks the examples.

Uncertainty is `1 - confidence`. A positive float32 orders as its bits do, so those bits are the key's high
part, its *code*; the lowest bit is set for a mistake. Values too small for a float32 get the codes below,
from the bits of `-log(uncertainty)`: margins of 900 and 901 still come out in order.
"""

import math

import numpy as np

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

_TINY = 2.0**-100
_TINY_CODE = int(np.float32(_TINY).view(np.int32))
_TINY_SURENESS = -math.log(_TINY)
_TINY_SURENESS_BITS = int(np.float32(_TINY_SURENESS).view(np.int32))


@inline
def key_of(uncertainty: Lanes, wrong: Lanes) -> Lanes:
    return (bits_of(uncertainty) << 1) | ints(wrong)


@inline
def key_of_sureness(sureness: float, wrong: bool) -> int:
    """The key of one example, from `-log(uncertainty)`."""
    if sureness < _TINY_SURENESS:
        code = first_lane(bits_of(floats(math.exp(-sureness))))
    else:
        code = _TINY_CODE + _TINY_SURENESS_BITS - first_lane(bits_of(floats(sureness)))
    return 2 * code + wrong


@inline
def uncertainty_of(keys: Lanes) -> Lanes:
    codes = keys >> 1
    return where(codes > _TINY_CODE, from_bits(maximum(codes, _TINY_CODE)), 0.0)


def last_keys(uncertainties: np.ndarray) -> np.ndarray:
    """For each uncertainty, the largest key of an example that has no more."""
    rounded = uncertainties.astype(np.float32)
    return 2 * (rounded.view(np.int32) - (rounded > uncertainties)) + 1
