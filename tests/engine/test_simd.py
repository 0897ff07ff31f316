"""The SIMD functions are accurate, and compile to vector instructions."""

import re

import numpy as np
from numba import njit

from ensemble_diag.engine.kernels.pooling import Quad, find_peak
from ensemble_diag.engine.kernels.simd import exp, load, log, store
from ensemble_diag.engine.kernels.tiles import PRODUCT, TileLayout
from ensemble_diag.engine.tallies import LANES


def apply(function, values):
    @njit
    def loop(values, out):
        for i in range(0, len(values), LANES):
            store(out, i, function(load(values, i)))

    out = np.empty_like(values)
    loop(values, out)
    return out


def test_exp_is_right_down_to_underflow_and_zero_past_it():
    x = np.concatenate([np.linspace(-87, 0, 16_000), [-88, -1e30, -np.inf, 0] * 4]).astype(np.float32)
    got = apply(exp, x)
    np.testing.assert_allclose(got[:-16], np.exp(x[:-16].astype(float)), rtol=5e-7)
    assert got[-4:].tolist() == [0, 0, 0, 1]


def test_log_is_right_over_all_normal_numbers():
    x = np.concatenate([np.geomspace(2e-38, 1e38, 16_000), np.linspace(0.5, 2, 1600)]).astype(np.float32)
    np.testing.assert_allclose(apply(log, x), np.log(x.astype(float)), rtol=3e-7)


def test_the_inner_loop_works_on_whole_vectors():
    @njit
    def peak(layout, quad, tiles, carry, out):
        found = find_peak(PRODUCT, layout, quad, tiles, 0, carry, 0)
        for place in range(len(found)):
            store(out, 16 * place, found[place])

    tiles = np.full((4, 3, 16), 0.5, np.float32)
    tiles[:, 1] = 1
    out = np.empty((6, 16), np.float32)
    quad = Quad((0, 48, 96, 144), (np.float32(0),) * 4, False)
    peak(TileLayout(False, 2, 32, 16), quad, tiles, np.zeros(48), out)
    assert out[:, 0].tolist() == [1, 1, 1 / 16, 1 / 16, 1 / 256, 1 / 16]

    [code] = peak.inspect_llvm().values()
    assert set(re.findall(r"= fmul (\S+(?: x \S+)?) ", code)) == {"<16 x float>"}
    assert "reach outside" not in code  # the checked mode's message
