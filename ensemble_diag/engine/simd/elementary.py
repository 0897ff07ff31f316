"""exp and log on float32 lanes, each right to about 2e-7."""

import math

from ensemble_diag.engine.simd.jit import inline
from ensemble_diag.engine.simd.lanes import Lanes, bits_of, floats, fma, from_bits, maximum

_LN2 = math.log(2)
_MANTISSA_BITS = 23
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves its exponent in the low bits
_BITS_OF_ROOT_HALF = 0x3F3504F3


@inline
def exp(x: Lanes) -> Lanes:
    """For x up to 88. Below -88 the result is exactly 0."""
    x = maximum(x, -88.0)
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    r = fma(rounded - _ROUNDER, -_LN2, x)
    series = fma(fma(fma(r, 0.0083124777, 0.0418905504), r, 0.1666711569), r, 0.4999922812)  # a minimax fit
    return fma(fma(series, r, 1.0), r, 1.0) * from_bits(bits_of(rounded) << _MANTISSA_BITS)


@inline
def log(x: Lanes) -> Lanes:
    """For positive, normal x."""
    exponent = (bits_of(x) - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    mantissa = from_bits(bits_of(x) - (exponent << _MANTISSA_BITS))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    twice_atanh = s * fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(floats(exponent), _LN2, twice_atanh)
