"""A stack's arithmetic: a mixture of parts, each a softmax of terms in the members' probabilities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ensemble_diag.poolings import log_softmax

STACK = "stack"
SMOOTHING = 1e-3  # trees and neighbours give exact zeros, which would veto a class


def smoothed_logs(probs: np.ndarray, n_classes: int) -> np.ndarray:
    return np.log((1 - SMOOTHING) * probs + SMOOTHING / n_classes)


@dataclass(frozen=True, eq=False)
class Part:
    """As docs/serving.md specifies it."""

    share: float
    pooling: str  # "prob" or "logit"
    weights: np.ndarray  # by member, summing to 1
    floor: float  # of the pooled probability, or under logit pooling of each member's
    power: float
    logs: np.ndarray  # by member
    roots: np.ndarray  # by member
    bias: np.ndarray  # by class
    crossed: np.ndarray | None  # (class, member and class)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Part":
        given = {name: fields[name] for name in cls.__dataclass_fields__}
        arrays: dict[str, Any] = {
            name: np.array(given[name], float)
            for name in given
            if isinstance(given[name], list | tuple | np.ndarray)
        }
        return cls(**given | arrays)

    def fields(self) -> dict[str, Any]:
        return {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in asdict(self).items()
        }


@dataclass(frozen=True, eq=False)
class Stack:
    """All parts are computed at once. `einsum` adds in one order whatever the batch, which BLAS need not."""

    parts: Sequence[Part]

    def __call__(self, log_probs: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        """(example, class) log-probabilities, from those by (member, example, class)."""
        table, roots = self._table, np.exp(log_probs / 2)
        probs = roots * roots
        pooled = np.log(np.maximum(_weighted(table["weights"], probs), table["floor"][:, None, None]))
        for own, part in zip(pooled, self.parts, strict=True):
            if part.pooling == "logit":
                own[:] = _weighted(part.weights[None], np.maximum(log_probs, math.log(part.floor)))[0]
        scores = table["power"][:, None, None] * pooled + table["bias"][:, None]
        scores += _weighted(table["logs"], smoothed_logs(probs, probs.shape[2])) + _weighted(
            table["roots"], roots
        )
        for own, part in zip(scores, self.parts, strict=True):
            if part.crossed is not None:
                own += np.einsum("nd,cd->nc", roots.transpose(1, 0, 2).reshape(len(own), -1), part.crossed)
        if masked is not None:
            scores[:, masked] = -np.inf
        shares = np.log(table["share"] / table["share"].sum())
        return np.logaddexp.reduce(log_softmax(scores) + shares[:, None, None], axis=0)

    @cached_property
    def _table(self) -> dict[str, np.ndarray]:
        names = (name for name in Part.__dataclass_fields__ if name != "crossed")
        return {name: np.array([getattr(part, name) for part in self.parts]) for name in names}


def _weighted(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("pm,mnc->pnc", weights, values)
