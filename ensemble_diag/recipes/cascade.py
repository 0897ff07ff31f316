"""Serving a cascade, in which an example skips the remaining members once its prediction is clear enough.

Each early stage estimates the whole recipe's probabilities from the members so far. An example leaves if the
margin of that estimate reaches the stage's threshold. The last stage is the whole recipe. This module needs
only NumPy; `cascade_fitting` chooses the stages.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag.recipes.arithmetic import Blend, Stack, StackPart

LEAST_TERM = 1e-30  # The lower bound on both terms of a margin's ratio, which keeps the margin finite.


class Stage(NamedTuple):
    """One stage. Members are given by their positions in the recipe."""

    added: np.ndarray  # The members that this stage runs.
    members: np.ndarray  # All the members that `blend` takes, in its order.
    blend: Blend
    margin: float | None  # An example exits if its margin is at least this. It is None for the last stage.


@dataclass(frozen=True, eq=False)
class Cascade:
    """The stages of a recipe. A recipe without a cascade has a single stage."""

    stages: Sequence[Stage]
    regrets: np.ndarray | None = None  # The decision rule that margins refer to; see `margins`.

    @classmethod
    def of(
        cls, fields: Mapping[str, Any] | None, names: Sequence[str], blend: Blend, masking: np.ndarray
    ) -> "Cascade":
        """Build the stages from a recipe's field `cascade`. `masking` tells which members have masks."""
        position_of, so_far, stages = {name: place for place, name in enumerate(names)}, np.empty(0, int), []
        for stage in fields["stages"][:-1] if fields else ():
            added = np.array([position_of[name] for name in stage["members"]])
            so_far = np.append(so_far, added)
            estimate = stage_blend(blend, masking, so_far, StackPart.from_fields(stage["part"]))
            stages.append(Stage(added, so_far, estimate, stage["margin"]))
        everyone = np.arange(len(names))
        stages.append(Stage(np.setdiff1d(everyone, so_far), everyone, blend, None))
        regrets = fields["regrets"] if fields else None
        return cls(stages, None if regrets is None else np.array(regrets, float))

    def serve(
        self, logits: np.ndarray, fill: Callable[[np.ndarray, np.ndarray], None] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of (member, example, class) logits, and the stage that gave each row.

        If the logits are not known yet, `fill(members, rows)` must write those that a stage needs.
        """
        probabilities, stage_of = np.empty(logits.shape[1:]), np.zeros(logits.shape[1], np.int64)
        rows = np.arange(logits.shape[1])
        for number, stage in enumerate(self.stages):
            if not len(rows):
                break
            if fill:
                fill(stage.added, rows)
            found = stage.blend.probabilities(logits[stage.members[:, None], rows])
            probabilities[rows], stage_of[rows] = found, number
            if stage.margin is not None:
                rows = rows[margins(found, self.regrets) < stage.margin]
        return probabilities, stage_of

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Compute the logarithm of what `serve` gives, without underflow."""
        found, stage_of = self.serve(logits)
        for number, stage in enumerate(self.stages):
            if len(rows := np.flatnonzero(stage_of == number)):
                found[rows] = stage.blend.log_probabilities(logits[stage.members[:, None], rows])
        return found


def stage_blend(whole: Blend, masking: np.ndarray, members: np.ndarray, part: StackPart) -> Blend:
    """Build an early stage's estimate. It shares the recipe's temperature and offsets."""
    return replace(
        whole,
        pooling=Stack([part]),
        shares=part.weights[:, None, None],
        log_floors=whole.log_floors[members],
        masks=bool(masking[members].any()),
    )


def margins(probabilities: np.ndarray, regrets: np.ndarray | None) -> np.ndarray:
    """Measure how far each example is from being predicted as another class, in nats.

    The margin is the log of the ratio of the example's two highest probabilities. Under a threshold or a cost
    matrix, it is the log of the ratio of its two lowest expected regrets. `regrets` holds the (true,
    predicted) costs, minus the smallest cost in each row.
    """
    if regrets is None:
        pair = np.partition(probabilities, -2, axis=1)[:, -2:]
    else:
        pair = np.partition(np.einsum("nc,cp->np", probabilities, regrets), 1, axis=1)[:, :2]
    logs = np.log(np.maximum(pair, LEAST_TERM))
    return logs[:, 1] - logs[:, 0]
