"""Score exactly the examples that the float32 kernels could not vouch for."""

import numpy as np

from ensemble_diag.engine.kernels.adjusting import KernelAdjustment, adjust_exactly
from ensemble_diag.engine.kernels.exact import Row, judge
from ensemble_diag.engine.kernels.routes import KernelGroup
from ensemble_diag.engine.kernels.sort_keys import key_of_sureness
from ensemble_diag.engine.kernels.tiles import Block
from ensemble_diag.engine.simd.jit import kernel
from ensemble_diag.engine.simd.lanes import LANES
from ensemble_diag.engine.tallies import Tallies


@kernel
def rescore(
    block: Block,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    inexact: np.ndarray,
    room: Row,
    tallies: Tallies,
) -> None:
    cells, masks, sums = tallies.cells, tallies.masks, tallies.sums
    for entry in range(len(inexact) * LANES):
        flagged, lane = inexact[entry // LANES], entry % LANES
        if not flagged[2] >> lane & 1:
            continue
        index, i = flagged[0], flagged[1] + lane
        row, example = group.rows[index], block.start + i
        label = tallies.labels[example]
        verdict = judge(room.logs, adjust_exactly(block, i, group, index, adjustment, room), label)
        wrong = verdict.prediction != label
        losses = verdict.nll, verdict.brier, 1.0 - wrong, 1.0 * (verdict.ahead < 5), verdict.entropy
        for loss in range(sums.shape[1]):
            for mask in range(max(len(masks), 1)):
                weight = masks[mask, example] if len(masks) else 1.0
                sums[row, loss, cells[example] if len(cells) else mask] += losses[loss] * weight
        if flagged[3] >> lane & 1 and len(tallies.sort_keys):
            tallies.sort_keys[row, example] = key_of_sureness(verdict.sureness, wrong)
        if len(tallies.predictions):
            tallies.predictions[row, example] = verdict.prediction
