"""Applying a recipe to scores that have class names and ids: tables, files and stores."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.readers.files import FilePredictions
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.objects import array_predictions
from ensemble_diag.recipes.arithmetic import Blend
from ensemble_diag.recipes.inputs import (
    as_rows,
    check_members,
    chosen_reading,
    for_lone_column,
    is_labelled,
    n_columns,
    warn_if_overruled,
    with_padding,
)
from ensemble_diag.records import Axes, PathLike, Predictions, Provenance, id_attributes
from ensemble_diag.scores.conversion import (
    COLUMNS,
    Kind,
    ModelLabel,
    Reading,
    finite_logits,
    for_model,
    in_words,
    kind_of,
    restore_zeros,
)
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store
from ensemble_diag.store.access import chosen_split, names_its_classes, positive_class_of
from ensemble_diag.store.ingestion import class_names, ingested, reading_of, zeros_below
from ensemble_diag.validation.alignment import check_header_only_counts
from ensemble_diag.validation.labels import named_class

if TYPE_CHECKING:
    from ensemble_diag.recipes.recipe import Recipe

_VALUES_PER_BLOCK = 1 << 21
_BYTES_PER_VALUE = 48  # of a member's logit, and the float64 copies that blending makes of it


def of_objects(recipe: "Recipe", given: Mapping[str, Any], kind: Kind, split: str) -> xr.DataArray:
    """From the arrays, tables or Series of exactly the members."""
    scores = {name: _shaped(recipe, name, each) for name, each in given.items()}
    kinds = {name: kind_of(kind, name) for name in scores}
    models = array_predictions(
        Predictions(None, scores, kinds), None, FileLayout(split=split), _widths(recipe)
    )
    return of_predictions(recipe, models, split)


def _widths(recipe: "Recipe") -> dict[str, int | None]:
    return {name: n_columns(recipe.readings.get(name), len(recipe.classes)) for name in recipe.members}


def _shaped(recipe: "Recipe", name: str, scores: Any) -> Any:
    if isinstance(scores, pd.Series) and sorted(map(str, scores.index)) == sorted(recipe.classes):
        reading = recipe.readings.get(name)
        if scores.index.dtype.kind not in "iu" or len(scores) > 2 or (reading and reading.columns == "all"):
            return scores.to_frame().T.reset_index(drop=True)  # one row of a table
    if is_labelled(scores) and not isinstance(scores, xr.DataArray):
        return scores
    if isinstance(scores, xr.DataArray) and scores.ndim == 2 and "class" in scores.coords:
        return scores.transpose(..., "class").to_pandas()
    return as_rows(scores, name, recipe.readings.get(name), recipe.classes)


def of_predictions(recipe: "Recipe", models: Iterable[Predictions], split: str) -> xr.DataArray:
    """From predictions as the readers give them, which are lined up by id and by class name."""

    positions = [str(position) for position in range(len(recipe.classes))]
    axes = Axes() if recipe.classes == positions else Axes(len(positions), list(recipe.classes))
    logits, provenances = {}, {}
    for given in models:
        if given.classes is None and isinstance(given.scores, np.ndarray) and given.scores.ndim == 2:
            given = replace(
                given, scores=with_padding(given.scores, recipe.readings.get(given.name), len(positions))
            )
        found = ingested(given, axes, split, partial(_reading, recipe), serving=True)
        if found.doubt:  # A doubtful batch must not stop a service.
            warn(found.doubt)
        axes, logits[given.name], provenances[given.name] = found.axes, found.logits, found.given.provenance
    check_members(recipe.members, logits)
    columns, classes = _columns(recipe, axes.classes, axes.class_names is not None, provenances)
    probabilities = np.empty(axes.shape)
    for rows in _blocks(0, axes.shape[0], _block_rows(recipe)):
        block = np.stack([logits[name][rows] for name in recipe.members])
        probabilities[rows] = recipe._blend.probabilities(block[..., columns])
    return _labelled(recipe, probabilities, classes, axes.example_ids, split, provenances.values())


def _reading(recipe: "Recipe", values: np.ndarray, given: Predictions, whose: ModelLabel) -> Reading:
    names = class_names(given)
    _columns(recipe, names or [str(position) for position in range(max(values.shape[1], 2))], bool(names), {})
    reading = chosen_reading(values, recipe.readings.get(given.name), given.own_kind, whose)
    if values.shape[1] == 1:
        reading = for_lone_column(reading, recipe._positive)
    turned = reading.is_one_column and names == recipe.classes[::-1]
    return reading.turned() if turned else reading


def of_files(
    recipe: "Recipe", paths: Iterable[PathLike], split: str, options: dict[str, Any]
) -> xr.DataArray:
    """From files, read with the options of `from_files`. Those of other models are left alone."""
    files = FilePredictions.of(paths, options | {"split": split}, only=_widths(recipe))
    how = f", with the {option('pattern')} that it was imported with, or with {option('models')}"
    check_members(recipe.members, files.names, how)
    warn_if_overruled(files.shared.kind, recipe.readings)
    with files.advising():
        return of_predictions(recipe, files, split)


def of_store(
    recipe: "Recipe",
    scores: StoreLike,
    split: str | None,
    memory: int | None = None,
    *,
    in_store_order: bool = False,
) -> xr.DataArray:
    store = as_store(scores)
    data = chosen_split(store, split)
    check_members(recipe.members, store.models.index[data.present])
    bound = BoundRecipe.of(recipe, store, data, memory)
    provenances = map(data.provenance, bound.models)
    found = _labelled(recipe, bound.probabilities(), bound.classes, data.example_ids, data.name, provenances)
    order = np.argsort(bound.columns)
    return found[:, order] if in_store_order and (np.diff(order) < 0).any() else found


@dataclass(frozen=True, eq=False)
class BoundRecipe:
    """A recipe on one split of a store that has its members. It can be read as any model's logits are."""

    blend: Blend
    split: SplitData
    models: np.ndarray  # the members' positions in the store
    zeros_below: list[float | None]  # by member
    turned: list[bool]  # likewise
    columns: np.ndarray  # where each of the recipe's classes is among the store's
    classes: list[str]  # in the recipe's order
    block_rows: int

    @classmethod
    def of(cls, recipe: "Recipe", store: LogitStore, split: SplitData, memory: int | None = None) -> Self:
        """`memory` is the bytes that one reader may use."""
        check_members(recipe.members, store.models.index)
        models = store.models.index.get_indexer(pd.Index(recipe.members))
        provenances = dict(zip(recipe.members, map(split.provenance, models), strict=True))
        _warn_of_other_kinds(recipe, provenances, split)
        named = names_its_classes(store)
        columns, classes = _columns(recipe, store.classes, named, provenances)
        # A store without class names could not tell which class a heading such as "prob_cat" is for.
        # Nor could one with names tell which class a lone column is for, if only the recipe was told.
        was_told = positive_class_of(store).source == "option"
        may_turn = not named or (recipe.positive_source == "option" and store.classes == classes)
        turned = [may_turn and _is_turned(recipe, *each, was_told) for each in provenances.items()]
        floors = list(map(zeros_below, provenances.values()))
        return cls(
            recipe._blend, split, models, floors, turned, columns, classes, _block_rows(recipe, memory)
        )

    @property
    def is_complete(self) -> bool:
        """Whether the split has every member."""
        return bool(self.split.present[self.models].all())

    @property
    def provenance(self) -> Provenance:
        return {}

    def probabilities(self) -> np.ndarray:
        """(example, class), with the classes in the recipe's order."""
        found = np.empty((self.split.n_examples, self.split.n_classes))
        for rows in _blocks(0, len(found), self.block_rows):
            found[rows] = self.blend.probabilities(self._members(rows))
        return found

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        """Logits, with the classes in the store's order."""
        for rows in _blocks(start, stop, self.block_rows):
            logs = self.blend.log_probabilities(self._members(rows))
            # Measured from the likeliest class, float32 cannot make a tie of a narrow lead.
            logits = finite_logits(logs - logs.max(1, keepdims=True))
            out[rows.start - start : rows.stop - start, self.columns] = logits

    def _members(self, rows: slice) -> np.ndarray:
        block = np.empty((len(self.models), rows.stop - rows.start, self.split.n_classes), np.float32)
        self.split.read(self.models, rows.start, rows.stop, block)
        for logits, below in zip(block, self.zeros_below, strict=True):
            if below is not None:
                restore_zeros(logits, below)
        block[self.turned] = block[self.turned, :, ::-1]
        return block[..., self.columns]


def _block_rows(recipe: "Recipe", memory: int | None = None) -> int:
    values = _VALUES_PER_BLOCK if memory is None else min(_VALUES_PER_BLOCK, memory // _BYTES_PER_VALUE)
    return max(values // (len(recipe.members) * len(recipe.classes)), 1)


def _blocks(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _is_turned(recipe: "Recipe", member: str, provenance: Provenance, was_told: bool) -> bool:
    """Whether a lone column was stored for the other class than it names, or than it was for at the fit."""
    stored, fitted = reading_of(provenance), recipe.readings.get(member)
    if not stored.is_one_column:
        return False
    if (position := named_class(provenance.get("column_name"), recipe.classes)) is not None:
        return stored.columns != COLUMNS[1 + position]
    expected = for_lone_column(fitted or Reading(stored.kind), recipe._positive)
    return not was_told and expected.is_one_column and expected.columns != stored.columns


def _warn_of_other_kinds(recipe: "Recipe", provenances: dict[str, Provenance], data: SplitData) -> None:
    for name, provenance in provenances.items():
        fitted, found = recipe.readings.get(name), reading_of(provenance)
        if fitted and provenance.get("kind_detected") and not found.agrees_with(fitted):
            warn(
                f"The scores of {name!r} on split {data.name!r} were read as {in_words(found.kind)}, but the "
                f"recipe was fitted on {in_words(fitted.kind)}. If that is wrong, add them again with "
                f"{for_model(name, fitted.kind)}."
            )


def _columns(
    recipe: "Recipe", given: list[str], named: bool, provenances: dict[str, Provenance]
) -> tuple[np.ndarray, list[str]]:
    """Where each of the recipe's classes is among those given, and what to call them."""
    classes, positions = list(recipe.classes), [str(position) for position in range(len(recipe.classes))]
    if named and set(given) == set(classes):
        return pd.Index(given).get_indexer(pd.Index(classes)), classes
    if given == positions:
        for name, provenance in provenances.items():
            check_header_only_counts(provenance, classes, repr(name))
        return np.arange(len(given)), classes
    if classes == positions and len(given) == len(positions) and set(given).isdisjoint(positions):
        return np.arange(len(given)), given  # the recipe's classes have none
    raise ValueError(
        f"The recipe is for the {len(classes):,} classes {listing(classes)}, but the scores "
        f"have the {len(given):,} classes {listing(given)}. Give scores for the same classes."
    )


def _labelled(
    recipe: "Recipe",
    probabilities: np.ndarray,
    classes: list[str],
    ids: np.ndarray | None,
    split: str,
    provenances: Iterable[Provenance],
) -> xr.DataArray:
    shares = dict(zip(recipe.members, recipe._blend.shares.ravel().tolist(), strict=True))
    examples = np.arange(len(probabilities)) if ids is None else ("example", ids, id_attributes(provenances))
    return xr.DataArray(
        probabilities,
        dims=("example", "class"),
        coords={"example": examples, "class": classes},
        name="probability",
        attrs={"split": split, "pooling": recipe.pooling, "members": json.dumps(shares, ensure_ascii=False)},
    )
