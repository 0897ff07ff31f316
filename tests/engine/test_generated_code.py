import re

import numpy as np
from numba import njit

from ensemble_diag.engine.kernels.pooling import Quad, find_peak
from ensemble_diag.engine.kernels.simd import store
from ensemble_diag.engine.kernels.tiles import PRODUCT, TileLayout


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
