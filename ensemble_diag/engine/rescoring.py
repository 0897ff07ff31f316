"""Score exactly the examples that the float32 kernels left in doubt."""

import numpy as np

from ensemble_diag.engine.desk import Tallies
from ensemble_diag.engine.exact import Row, judge
from ensemble_diag.engine.jit import kernel
from ensemble_diag.engine.keys import key_of_sureness
from ensemble_diag.engine.lanes import LANES
from ensemble_diag.engine.routes import Crew
from ensemble_diag.engine.tiles import Block
from ensemble_diag.engine.tuning import Tuning, adjust_exactly


@kernel
def rescore(
    block: Block, crew: Crew, tuning: Tuning | None, doubts: np.ndarray, scratch: Row, tallies: Tallies
) -> None:
    cells, masks, sums = tallies.cells, tallies.masks, tallies.sums
    for entry in range(len(doubts) * LANES):
        doubt, lane = doubts[entry // LANES], entry % LANES
        if not doubt[2] >> lane & 1:
            continue
        index, i = doubt[0], doubt[1] + lane
        row, example = crew.rows[index], block.start + i
        label = tallies.labels[example]
        verdict = judge(scratch.logs, adjust_exactly(block, i, crew, index, tuning, scratch), label)
        wrong = verdict.guess != label
        losses = verdict.nll, verdict.brier, 1.0 - wrong, 1.0 * (verdict.ahead < 5), verdict.entropy
        for loss in range(sums.shape[1]):
            for cell in range(len(masks)):
                sums[row, loss, cell] += losses[loss] * masks[cell, example]
            if not len(masks):
                sums[row, loss, cells[example] if len(cells) else 0] += losses[loss]
        if doubt[3] >> lane & 1 and len(tallies.keys):
            tallies.keys[row, example] = key_of_sureness(verdict.sureness, wrong)
        if len(tallies.guesses):
            tallies.guesses[row, example] = verdict.guess
