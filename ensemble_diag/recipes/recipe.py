"""The recipe as users see it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ensemble_diag._atomic_write import write_text
from ensemble_diag.poolings import Pooling, checked_pooling, is_built_in
from ensemble_diag.recipes import files, thresholds
from ensemble_diag.recipes import files as schema
from ensemble_diag.recipes.arithmetic import Blend, Stack, StackPart
from ensemble_diag.recipes.inputs import ArrayReader, by_member, is_labelled, warn_if_overruled
from ensemble_diag.scores.conversion import LOG_FLOOR, Kind, Reading, check_kind

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from ensemble_diag.recipes.classifier import RecipeClassifier
    from ensemble_diag.store import StoreLike


class _LazyTableField:
    """A field that may be given as rows, and is a DataFrame when read: loading a recipe needs no pandas."""

    def __get__(self, recipe: Recipe | None, owner: type) -> pd.DataFrame:
        if recipe is None:
            raise AttributeError("scores")  # which tells `dataclass` that there is no default
        if isinstance(rows := vars(recipe)["scores"], Mapping):
            import pandas as pd

            vars(recipe)["scores"] = pd.DataFrame.from_dict(rows, orient="index", dtype=float)
        return vars(recipe)["scores"]

    def __set__(self, recipe: Recipe, table: pd.DataFrame | Mapping[str, Any]) -> None:
        vars(recipe)["scores"] = table


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe:
    """A blend of models, as chosen by `select`. It predicts `softmax(l / temperature + offsets)`.

    Here l is the pooled log-probabilities of the members.

    Attributes
    ----------
    members, weights, pooling
        The models, their weights, and how they are pooled. If `pooling` is "stack", l is the mixture of
        `parts`, and `weights` only summarises how much each member counts.
    temperature, offsets
        The temperature, and a number that is added to the score of each class.
    classes, labels
        The class names. If the classes have no names and their labels did not count from 0, `labels` holds
        what `predict` calls them.
    positive_class, positive_source
        The positive one of two `classes`, as in `LogitStore.positive_class`, and what decided it: "option",
        "column", "name" or "position". Both are None for more classes, and in a recipe of an older format,
        which takes the second class.
    class_mix
        The share of each class among the examples that the recipe is for, or None if that is unknown.
    class_mix_examples
        The effective number of examples from which `class_mix` was estimated, or None if it is a declared
        target prior.
    fit, scores, note
        The split that the recipe was chosen on, a DataFrame of its cross-fitted scores there beside those
        of its rivals, and a description of what was chosen.
    readings
        How each member's scores were read at the fit. New scores are read in the same way.
    sets, abstention
        The thresholds that `with_sets` and `with_abstention` fitted.
    """

    members: list[str]
    weights: list[float]
    pooling: str | Pooling
    temperature: float
    classes: list[str]
    offsets: list[float]
    class_mix: list[float] | None = None
    class_mix_examples: float | None = None
    fit: str
    scores: _LazyTableField = _LazyTableField()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    labels: list[str] | None = None
    positive_class: str | None = None
    positive_source: str | None = None
    note: str = ""
    parts: list[dict[str, Any]] | None = None
    sets: dict[str, Any] | None = None
    abstention: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        schema.check_blend(vars(self))

    def apply(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Probabilities, with a row for each example and a column for each of `classes`.

        A row's result depends on that row alone. A bad row is a `ValueError` that names its model.

        Parameters
        ----------
        scores
            A dict of model name to scores, in which other models are ignored, or a stack in the order of
            `members`. An array's columns are in the order of `classes`. Those of a table are matched by
            name, and so is a dict of class to score, or a list of such dicts.
        kind
            A dict of model name to kind, for members that give another kind than they did at the fit; or one
            kind for all.
        """
        return self._applied(scores, kind)[0]

    def predict(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """The name of each example's likeliest class. It takes what `apply` takes."""
        probabilities, classes = self._applied(scores, kind)
        return np.asarray(self.labels if self.labels and classes == self.classes else classes)[
            probabilities.argmax(axis=1)
        ]

    def predict_proba(
        self, scores: StoreLike | Mapping[str, Any], *, kind: Kind = "auto", split: str | None = None
    ) -> xr.DataArray:
        """Probabilities with example ids and class names, from a store or a dict of model name to scores.

        A dict is read exactly as `apply` reads it. For a store, `split` names the split to predict.
        """
        import xarray as xr

        from ensemble_diag.recipes import labelled

        self._check_kind(kind, scores)
        if isinstance(scores, xr.Dataset) or not isinstance(scores, Mapping):
            return labelled.of_store(self, scores, split)
        given = dict(zip(self.members, by_member(scores, self.members), strict=True))
        return labelled.of_objects(self, given, kind, split or "test")

    def with_sets(
        self,
        store: StoreLike,
        *,
        alpha: float = 0.1,
        by_class: bool = False,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """A copy with the thresholds of `conformal`, for `predict_set`.

        The guarantee is for the recipe's `class_mix`. Where it does not hold, there is a warning, and
        `sets["void"]` says why.
        """
        from ensemble_diag.recipes.guarantees import fitted_sets

        sets = fitted_sets(self, store, alpha, by_class, fit=fit, one_per_group=one_per_group, seed=seed)
        return replace(self, scores=vars(self)["scores"], sets=sets)

    def with_abstention(
        self,
        store: StoreLike,
        *,
        max_error: float,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """A copy with the threshold of `abstain`, for `answers`.

        The guarantee is for the recipe's `class_mix`. Where it does not hold, there is a warning, and
        `abstention["void"]` says why.
        """
        from ensemble_diag.recipes.guarantees import fitted_abstention

        found = fitted_abstention(self, store, max_error, fit=fit, one_per_group=one_per_group, seed=seed)
        return replace(self, scores=vars(self)["scores"], abstention=found)

    def predict_set(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Whether each of `classes` is in each example's set, as booleans. It takes what `apply` takes."""
        return self._in_sets(self.apply(scores, kind=kind))

    def answers(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """For each example, True to answer and False to refuse. It takes what `apply` takes."""
        return self._answered(self.apply(scores, kind=kind))

    def _in_sets(self, probabilities: np.ndarray) -> np.ndarray:
        if self.sets is None:
            raise ValueError("This recipe has no thresholds for sets. Use the one that with_sets returns.")
        reached: np.ndarray = probabilities >= np.asarray(self.sets["thresholds"])
        return reached & (probabilities > 0) if self._blend.masks else reached

    def _answered(self, probabilities: np.ndarray) -> np.ndarray:
        if self.abstention is None:
            raise ValueError("This recipe has no threshold to refuse by. Use what with_abstention returns.")
        threshold = self.abstention["threshold"]
        return probabilities.max(axis=1) >= (np.inf if threshold is None else threshold)

    def to_sklearn(
        self, estimators: Mapping[str, Any], *, response_method: str | Mapping[str, str] | None = None
    ) -> RecipeClassifier:
        """Wrap the recipe and its members' fitted estimators as one fitted scikit-learn classifier.

        Parameters
        ----------
        estimators
            A dict of model name to fitted classifier.
        response_method
            "predict_proba", "predict_log_proba" or "decision_function", or a dict of model name to one of
            these. By default each estimator is asked for the kind of output that the recipe was fitted on.
            If the recipe does not record that, a `ValueError` asks for this option.
        """
        from ensemble_diag.recipes.classifier import RecipeClassifier

        return RecipeClassifier(self, estimators, response_method=response_method)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as JSON. An earlier file is replaced only by a complete one."""
        write_text(path, self.to_json())

    def to_json(self) -> str:
        """The text that `save` writes."""
        if isinstance(self.pooling, Pooling) and not is_built_in(self.pooling):
            raise ValueError(
                f"A recipe with your own pooling {self.pooling.name!r} cannot be saved, since its file "
                f"holds no "
                "code. Apply it in this program, or select with named poolings."
            )
        content = {name: vars(self)[name] for name in files.FIELDS}
        readings = {name: asdict(self.readings[name]) for name in self.members if name in self.readings}
        content |= {"pooling": self._pooling_name, "scores": self._score_rows(), "readings": readings}
        return files.as_text(
            content | {name: vars(self)[name] for name in files.OPTIONAL if vars(self)[name]}
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        return cls._of(files.read(path))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Read what `to_json` gave, such as a point of a frontier."""
        return cls._of(files.parse(text.item() if hasattr(text, "item") else text))

    @classmethod
    def _of(cls, content: dict[str, Any]) -> Self:
        readings = {
            name: Reading(*(reading[each.name] for each in fields(Reading)))
            for name, reading in content.pop("readings").items()
        }
        return cls(**content, readings=readings)

    def __repr__(self) -> str:
        return as_text(self._heading(), self._weight_rows(), self.fit, self._score_rows(), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self._weight_rows(), self.fit, self._score_rows(), self._notes())

    def _promises(self) -> list[str]:
        stated = (thresholds.of_sets, self.sets), (thresholds.of_abstention, self.abstention)
        return [in_words(fields) for in_words, fields in stated if fields]

    def _notes(self) -> str:
        return "\n".join(filter(None, [self.note, *self._promises()]))

    def _heading(self) -> str:
        if self.parts:
            return f"Recipe: a stack of {len(self.members):,} models in {len(self.parts)} parts"
        offsets = ", with class offsets" if any(self.offsets) else ""
        return f"Recipe: {self._pooling_name} pooling, temperature {self.temperature:.3f}{offsets}"

    def _weight_rows(self) -> list[tuple[str, float]]:
        return list(zip(self.members, self.weights, strict=True))

    @property
    def _positive(self) -> int | None:
        """The position of the positive class, if one is recorded."""
        return None if self.positive_class is None else list(self.classes).index(self.positive_class)

    @property
    def _pooling_name(self) -> str:
        return self.pooling if isinstance(self.pooling, str) else self.pooling.name

    def _score_rows(self) -> Mapping[Any, Any]:
        table = vars(self)["scores"]
        if isinstance(table, Mapping):
            return table
        rows = zip(table.index, table.to_numpy(float, na_value=np.nan).tolist(), strict=True)
        return {
            row: {
                name: None if np.isnan(value) else value
                for name, value in zip(table.columns, values, strict=True)
            }
            for row, values in rows
        }

    def _check_kind(self, kind: Kind, scores: Any) -> None:
        """A dict of kinds may name the other models of a dict of scores, which are ignored."""
        check_kind(kind, dict.fromkeys([*self.members, *(scores if isinstance(scores, Mapping) else ())]))
        warn_if_overruled(kind, self.readings)

    def _applied(self, scores: Any, kind: Kind) -> tuple[np.ndarray, list[str]]:
        if kind != "auto":
            self._check_kind(kind, scores)
        arrays = by_member(scores, self.members)
        if hasattr(scores, "columns"):  # a column for each model: its heading names no class
            arrays = [np.asarray(column)[:, None] for column in arrays]
        if any(map(is_labelled, arrays)):
            from ensemble_diag.recipes import labelled

            found = labelled.of_objects(self, dict(zip(self.members, arrays, strict=True)), kind, "test")
            return found.to_numpy(), found["class"].to_numpy().tolist()
        return self._blend.probabilities(self._reader.logits(arrays, kind)), self.classes

    @cached_property
    def _reader(self) -> ArrayReader:
        return ArrayReader(self.members, self.readings, self.classes, self._positive)

    @cached_property
    def _blend(self) -> Blend:
        weights = np.array(self.weights, dtype=float)
        floors = [
            self.readings[name].log_floor if name in self.readings else LOG_FLOOR for name in self.members
        ]
        return Blend(
            Stack([*map(StackPart.from_fields, self.parts)]) if self.parts else checked_pooling(self.pooling),
            (weights / weights.sum())[:, None, None],
            np.array(floors)[:, None, None],
            self.temperature,
            np.array(self.offsets, dtype=float),
            masks=any(self.readings[name].masks for name in self.members if name in self.readings),
        )


# A recipe in a terminal and in a notebook, with NumPy alone.

_SHOWN_MEMBERS = 30
_GAP = "gap is the recipe's score minus that row's, with its 95% interval. Each rival has a temperature."


def as_text(
    heading: str, weights: Sequence[tuple[str, float]], fit: str, scores: Mapping[Any, Any], note: str
) -> str:
    lines = [
        heading,
        _aligned(_of_weights(weights)),
        "",
        f"Cross-fitted on {fit!r}:",
        _aligned(_of_scores(scores)),
    ]
    return "\n".join([*lines, *_notes(scores, note)])


def as_html(
    heading: str, weights: Sequence[tuple[str, float]], fit: str, scores: Mapping[Any, Any], note: str
) -> str:
    tables = {
        f"Cross-fitted on {fit!r}": _of_scores(scores),
        "Members": [["", "weight"], *_of_weights(weights)],
    }
    notes = "".join(f"<p>{escape(each)}</p>" for each in _notes(scores, note))
    # The classes keep a notebook from reading the names' dollar signs as mathematics.
    opening = f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(heading)}</b></p>'
    return f"{opening}{notes}{''.join(_table(*each) for each in tables.items())}</div>"


def _notes(scores: Mapping[Any, Any], note: str) -> list[str]:
    return [each for each in (note, _GAP * any("gap" in row for row in scores.values())) if each]


def _of_weights(weights: Sequence[tuple[str, float]]) -> list[list[str]]:
    rows = [[name, f"{weight:.3f}"] for name, weight in weights[:_SHOWN_MEMBERS]]
    hidden = len(weights) - len(rows)
    return rows + [[f"and {hidden:,} more", ""]] * bool(hidden)


def _of_scores(scores: Mapping[Any, Any]) -> list[list[str]]:
    metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))

    def cell(row: Mapping[Any, Any], metric: Any) -> str:
        if row.get(metric) is None:
            return "" if metric in ("gap", "ci_low", "ci_high") else "NaN"
        return f"{row[metric]:.4f}"

    return [
        ["", *map(str, metrics)],
        *([str(name), *(cell(row, each) for each in metrics)] for name, row in scores.items()),
    ]


def _aligned(rows: list[list[str]]) -> str:
    """Names to the left, and numbers to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows
    )


def _table(caption: str, rows: list[list[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in rows[1:]
    )
    return f"<table><caption>{escape(caption)}</caption><tr>{head}</tr>{body}</table>"
