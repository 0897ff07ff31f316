import numpy as np
from numba import njit

from ensemble_diag.engine.kernels.simd import exp, load, log, store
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
