"""The fields of a recipe, and the steps from its members' logits to probabilities and decisions.

The other modules of this package take a `BaseRecipe`. `Recipe` adds the public methods, which call them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ensemble_diag._messages import advice_for, warn
from ensemble_diag.poolings import Pooling, checked_pooling
from ensemble_diag.recipes import files
from ensemble_diag.recipes.arithmetic import Blend, Stack, StackPart
from ensemble_diag.recipes.cascade import Cascade
from ensemble_diag.recipes.inputs import ArrayReader
from ensemble_diag.scores.conversion import LOG_FLOOR, Reading

if TYPE_CHECKING:
    import pandas as pd

# The fields that hold thresholds with a guarantee, and the method that fits each.
FITTED_BY = {
    "cascade": "with_cascade",
    "operating_point": "with_threshold",
    "sets": "with_sets",
    "abstention": "with_abstention",
}

_COMMANDS = {
    "with_cascade": "cascade",
    "with_threshold": "thresholds",
    "with_sets": "thresholds --alpha",
    "with_abstention": "thresholds --max-error",
    "with_cost_matrix": "adjust --cost-matrix",
    "with_prior": "adjust --prior",
    "estimate_prior": "estimate-prior",
}


def call_name(method: str) -> str:
    """Name a recipe's method in a message or, on the command line, the command that calls it."""
    return advice_for(python=method, command=f"`ensemble-diag {_COMMANDS[method]}`")


class _LazyTableField:
    """A field that may be set to a dict of rows and reads as a DataFrame, so that loading needs no pandas."""

    def __get__(self, recipe: BaseRecipe | None, owner: type) -> pd.DataFrame:
        if recipe is None:
            raise AttributeError("scores")  # This tells `dataclass` that the field has no default.
        if isinstance(rows := vars(recipe)["scores"], Mapping):
            import pandas as pd

            vars(recipe)["scores"] = pd.DataFrame.from_dict(rows, orient="index", dtype=float)
        return vars(recipe)["scores"]

    def __set__(self, recipe: BaseRecipe, table: pd.DataFrame | Mapping[str, Any]) -> None:
        vars(recipe)["scores"] = table


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseRecipe:
    """The validated fields of a recipe. `Recipe` describes each of them."""

    members: list[str]
    weights: list[float]
    pooling: str | Pooling
    temperature: float
    classes: list[str]
    offsets: list[float]
    class_mix: list[float] | None = None
    class_mix_examples: float | None = None
    recalibration: dict[str, Any] | None = None
    fit: str
    scores: pd.DataFrame = _LazyTableField()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    labels: list[str] | None = None
    label_type: str | None = None
    positive_class: str | None = None
    positive_source: str | None = None
    note: str = ""
    parts: list[dict[str, Any]] | None = None
    sets: dict[str, Any] | None = None
    abstention: dict[str, Any] | None = None
    operating_point: dict[str, Any] | None = None
    cost_matrix: list[list[float]] | None = None
    cascade: dict[str, Any] | None = None
    rivals: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        files.check_blend(vars(self))

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, without importing pandas for `scores`."""
        return replace(self, scores=vars(self)["scores"], **changes)

    def _voided(self, names: Iterable[str], reason: str) -> Self:
        """Return a copy in which the named thresholds have lost their guarantee, and warn if any had one."""
        held = {name: fitted for name in names if (fitted := getattr(self, name)) and not fitted["void"]}
        if not held:
            return self
        void = {name: f"{reason} Use {call_name(FITTED_BY[name])} again." for name in held}
        calls = " and ".join(call_name(FITTED_BY[name]) for name in held)
        warn(f"There is no guarantee any more for the thresholds of {calls}. {reason} Fit them again.")
        return self._replace(**{name: fitted | {"void": void[name]} for name, fitted in held.items()})

    def _check_one_rule(self, other: str) -> None:
        """Refuse a new decision rule if the field `other` holds one of the other kind."""
        if getattr(self, other) is not None:
            made_by = call_name("with_cost_matrix" if other == "cost_matrix" else "with_threshold")
            raise ValueError(
                "A threshold and a cost matrix cannot be combined, since each sets the rule by which a class "
                f"is predicted. Start from the recipe as it was before {made_by}."
            )

    def _with_rule(self, **rule: Any) -> Self:
        """Return a copy with a new decision rule, voiding the guarantees that depend on the old rule."""
        reason = "The decision rule was changed after the fit."
        return self._replace(**rule)._voided(["cascade", "abstention"], reason)

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Compute the served probabilities from (member, example, class) logits, in which a zero is -inf.

        Every prediction uses this method, whether its scores come from arrays, tables, files or a store.
        """
        return self._cascade.serve(logits)[0] if self.cascade else self._blend.probabilities(logits)

    def _log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Compute the logarithm of `_probabilities` without underflow, for the analyses to score."""
        return (self._cascade if self.cascade else self._blend).log_probabilities(logits)

    def _predicted(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the position of each example's predicted class, by the decision rule if there is one."""
        if self.operating_point:
            positive = self._positive_or_second
            is_positive = probabilities[:, positive] >= self.operating_point["threshold"]
            return np.where(is_positive, positive, 1 - positive)
        if self.cost_matrix is None:
            return probabilities.argmax(axis=1)
        costs = np.einsum("nc,cp->np", probabilities, self._costs)
        if self._blend.has_exact_zeros:
            costs[probabilities == 0] = np.inf
        return costs.argmin(axis=1)

    def _confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of each example's predicted class."""
        return probabilities[np.arange(len(probabilities)), self._predicted(probabilities)]

    def _in_sets(self, probabilities: np.ndarray) -> np.ndarray:
        """Return whether each class is in each example's set. A decision rule's prediction always is."""
        if self.sets is None:
            raise ValueError("This recipe has no thresholds for sets. Use the one that with_sets returns.")
        reached: np.ndarray = probabilities >= np.asarray(self.sets["thresholds"])
        if self._has_rule:
            reached[np.arange(len(reached)), self._predicted(probabilities)] = True
        return reached & (probabilities > 0) if self._blend.has_exact_zeros else reached

    def _answered(self, probabilities: np.ndarray) -> np.ndarray:
        """Return whether each example is confident enough to be answered."""
        if self.abstention is None:
            raise ValueError(
                "This recipe has no threshold for abstention. Use the one that with_abstention returns."
            )
        threshold = self.abstention["threshold"]
        return self._confidence(probabilities) >= (np.inf if threshold is None else threshold)

    @property
    def _positive(self) -> int | None:
        """The position of the positive class, if one is recorded."""
        return None if self.positive_class is None else list(self.classes).index(self.positive_class)

    @property
    def _positive_or_second(self) -> int:
        return 1 if self._positive is None else self._positive

    @property
    def _has_rule(self) -> bool:
        """Whether the prediction may differ from the most probable class."""
        return self.operating_point is not None or self.cost_matrix is not None

    @property
    def _has_declared_mix(self) -> bool:
        """Whether the class mix is a target prior, and not an estimate from the fit split."""
        return self.class_mix is not None and self.class_mix_examples is None

    @property
    def _pooling_name(self) -> str:
        return self.pooling if isinstance(self.pooling, str) else self.pooling.name

    def _score_rows(self) -> Mapping[Any, Any]:
        """Return `scores` as a dict of rows, with None for a missing value."""
        table = vars(self)["scores"]
        if isinstance(table, Mapping):
            return table
        values = table.to_numpy(float, na_value=np.nan)
        rows = np.where(np.isnan(values), np.array(None), values).tolist()
        return {
            name: dict(zip(table.columns, row, strict=True))
            for name, row in zip(table.index, rows, strict=True)
        }

    @cached_property
    def _costs(self) -> np.ndarray:
        return np.array(self.cost_matrix, dtype=float)

    @cached_property
    def _labels(self) -> np.ndarray:
        """The label that `predict` returns for each class."""
        return files.typed_labels(self.labels or self.classes, self.label_type)

    @cached_property
    def _reader(self) -> ArrayReader:
        return ArrayReader(self.members, self.readings, self.classes, self._positive)

    @cached_property
    def _member_readers(self) -> dict[str, ArrayReader]:
        return {
            name: ArrayReader([name], self.readings, self.classes, self._positive) for name in self.members
        }

    @cached_property
    def _masking(self) -> np.ndarray:
        """For each member, whether its zeros are masks."""
        return np.array([name in self.readings and self.readings[name].masks for name in self.members])

    @cached_property
    def _cascade(self) -> Cascade:
        return Cascade.of(self.cascade, self.members, self._blend, self._masking)

    @cached_property
    def _blend(self) -> Blend:
        weights = np.array(self.weights, dtype=float)
        floors = [
            self.readings[name].log_floor if name in self.readings else LOG_FLOOR for name in self.members
        ]
        is_zero = np.array(self.class_mix) == 0
        return Blend(
            Stack([*map(StackPart.from_fields, self.parts)]) if self.parts else checked_pooling(self.pooling),
            (weights / weights.sum())[:, None, None],
            np.array(floors)[:, None, None],
            self.temperature,
            np.array(self.offsets, dtype=float),
            masks=bool(self._masking.any()),
            ruled_out=is_zero if self._has_declared_mix and is_zero.any() else None,
        )
