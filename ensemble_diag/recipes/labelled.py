"""Applying a recipe to scores that carry class names and example ids: tables, files and stores.

`of_objects`, `of_files` and `of_store` match the members' scores by example id and class name, and return
labelled probabilities. `BoundRecipe` lets the analyses read a recipe's output as if it were a stored model.

A binary model may give a single column of scores, for one of the two classes. The store and the recipe may
have assigned that column to different classes, in which case the two classes are swapped when it is read.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.readers.files import FilePredictions
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.objects import array_predictions
from ensemble_diag.recipes.base import BaseRecipe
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
from ensemble_diag.store.access import names_its_classes, positive_class_of
from ensemble_diag.store.default_splits import chosen_split
from ensemble_diag.store.ingestion import class_names, ingested, reading_of, zeros_below
from ensemble_diag.validation.alignment import check_header_only_counts
from ensemble_diag.validation.labels import named_class

_VALUES_PER_BLOCK = 1 << 21  # Blending this many logits at once takes about 100 MB.
_BYTES_PER_VALUE = 48  # This covers a member's logit and the float64 copies that blending makes of it.


def of_objects(recipe: BaseRecipe, given: Sequence[Any], kind: Kind, split: str) -> xr.DataArray:
    """Predict from the members' arrays, tables or Series, which are given in the order of the members."""
    scores = dict(zip(recipe.members, given, strict=True))
    return _predict(recipe, _as_predictions(recipe, scores, kind, split), split)


def logits_of_object(recipe: BaseRecipe, name: str, scores: Any, kind: Kind) -> np.ndarray:
    """Read one member's table or Series as (example, class) logits, in the recipe's order of classes."""
    axes, logits, provenances = _aligned(
        recipe, _as_predictions(recipe, {name: scores}, kind, "test"), "test"
    )
    return logits[name][
        :, _class_positions(recipe, axes.classes, axes.class_names is not None, provenances)[0]
    ]


def _as_predictions(
    recipe: BaseRecipe, given: Mapping[str, Any], kind: Kind, split: str
) -> Iterable[Predictions]:
    scores = {name: _as_table_or_rows(recipe, name, each) for name, each in given.items()}
    kinds = {name: kind_of(kind, name) for name in scores}
    counts = {name: count for name, count in _column_counts(recipe).items() if name in scores}
    return array_predictions(Predictions(None, scores, kinds), None, FileLayout(split=split), counts)


def of_files(
    recipe: BaseRecipe, paths: Iterable[PathLike], split: str, options: dict[str, Any]
) -> xr.DataArray:
    """Predict from files, using the options of `from_files`. Only members are read."""
    files = FilePredictions.of(paths, options | {"split": split}, only=_column_counts(recipe))
    how = f", with the {option('pattern')} that it was imported with, or with {option('models')}"
    check_members(recipe.members, files.names, how)
    warn_if_overruled(files.shared.kind, recipe.readings)
    with files.advice_on_folds():
        return _predict(recipe, files, split)


def of_store(
    recipe: BaseRecipe,
    scores: StoreLike,
    split: str | None,
    memory: int | None = None,
    *,
    in_store_order: bool = False,
) -> xr.DataArray:
    """Predict one split of a store, reading it in blocks that fit in `memory` bytes.

    The classes are in the recipe's order, or in the store's order if `in_store_order` is true.
    """
    store = as_store(scores)
    data = chosen_split(store, split)
    check_members(recipe.members, store.models.index[data.present])
    bound = BoundRecipe.of(recipe, store, data, memory)
    provenances = map(data.provenance, bound.models)
    found = _as_data_array(
        recipe, bound.probabilities(), bound.classes, data.example_ids, data.name, provenances
    )
    order = np.argsort(bound.columns)
    return found[:, order] if in_store_order and (np.diff(order) < 0).any() else found


def _column_counts(recipe: BaseRecipe) -> dict[str, int | None]:
    return {name: n_columns(recipe.readings.get(name), len(recipe.classes)) for name in recipe.members}


def _as_table_or_rows(recipe: BaseRecipe, name: str, scores: Any) -> Any:
    """Convert one member's scores to a table if they have class names, and to an array otherwise."""
    if isinstance(scores, pd.Series) and sorted(map(str, scores.index)) == sorted(recipe.classes):
        reading = recipe.readings.get(name)
        if scores.index.dtype.kind not in "iu" or len(scores) > 2 or (reading and reading.columns == "all"):
            return scores.to_frame().T.reset_index(drop=True)  # The Series is one row of a table.
    if is_labelled(scores) and not isinstance(scores, xr.DataArray):
        return scores
    if isinstance(scores, xr.DataArray) and scores.ndim == 2 and "class" in scores.coords:
        return scores.transpose(..., "class").to_pandas()
    return as_rows(scores, name, recipe.readings.get(name), recipe.classes)


def _aligned(
    recipe: BaseRecipe, models: Iterable[Predictions], split: str
) -> tuple[Axes, dict[str, np.ndarray], dict[str, Provenance]]:
    """Convert the members' predictions to logits that are aligned by example id and class name."""
    positions = [str(position) for position in range(len(recipe.classes))]
    axes = Axes() if recipe.classes == positions else Axes(len(positions), list(recipe.classes))
    logits, provenances = {}, {}
    for given in models:
        if given.classes is None and isinstance(given.scores, np.ndarray) and given.scores.ndim == 2:
            given = replace(
                given, scores=with_padding(given.scores, recipe.readings.get(given.name), len(positions))
            )
        found = ingested(given, axes, split, partial(_reading, recipe), serving=True)
        if found.doubt:  # Suspicious scores cause only a warning, so that a service keeps running.
            warn(found.doubt)
        axes, logits[given.name], provenances[given.name] = found.axes, found.logits, found.given.provenance
    return axes, logits, provenances


def _predict(recipe: BaseRecipe, models: Iterable[Predictions], split: str) -> xr.DataArray:
    """Align the members' predictions, and blend them."""
    axes, logits, provenances = _aligned(recipe, models, split)
    check_members(recipe.members, logits)
    columns, classes = _class_positions(recipe, axes.classes, axes.class_names is not None, provenances)
    probabilities = np.empty(axes.shape)
    for rows in _blocks(0, axes.shape[0], _block_rows(recipe)):
        block = np.stack([logits[name][rows] for name in recipe.members])
        probabilities[rows] = recipe._probabilities(block[..., columns])
    return _as_data_array(recipe, probabilities, classes, axes.example_ids, split, provenances.values())


def _reading(recipe: BaseRecipe, values: np.ndarray, given: Predictions, owner: ModelLabel) -> Reading:
    """Choose how to read one member's scores, after checking that they are for the recipe's classes."""
    names = class_names(given)
    _class_positions(
        recipe, names or [str(position) for position in range(max(values.shape[1], 2))], bool(names), {}
    )
    reading = chosen_reading(values, recipe.readings.get(given.name), given.own_kind, owner)
    if values.shape[1] == 1:
        reading = for_lone_column(reading, recipe._positive)
    swapped = reading.is_one_column and names == recipe.classes[::-1]
    return reading.swapped() if swapped else reading


@dataclass(frozen=True, eq=False)
class BoundRecipe:
    """A recipe matched to one split of a store, so that the engine can read its logits like a model's."""

    recipe: BaseRecipe
    split: SplitData
    models: np.ndarray  # The members' positions in the store.
    zeros_below: list[float | None]  # For each member, stored log-probabilities below this were exact zeros.
    swapped: list[bool]  # For each member, whether its single column was stored under the wrong class.
    columns: np.ndarray  # The position of each of the recipe's classes among the store's.
    classes: list[str]  # The class names, in the recipe's order.
    block_rows: int
    decides: bool = False  # Whether `read_into` gives all the probability to the predicted class.

    @classmethod
    def of(cls, recipe: BaseRecipe, store: LogitStore, split: SplitData, memory: int | None = None) -> Self:
        """Match the recipe's members and classes to the store's. `memory` limits one block, in bytes."""
        check_members(recipe.members, store.models.index)
        models = store.models.index.get_indexer(pd.Index(recipe.members))
        provenances = dict(zip(recipe.members, map(split.provenance, models), strict=True))
        _warn_of_other_kinds(recipe, provenances, split)
        named = names_its_classes(store)
        columns, classes = _class_positions(recipe, store.classes, named, provenances)
        # The store may have assigned a single column to the wrong class in two cases. Without class names,
        # it could not interpret a heading such as "prob_cat". With class names, it could not know of a
        # positive_class= that only the recipe was given.
        store_has_option = positive_class_of(store).source == "option"
        may_swap = not named or (recipe.positive_source == "option" and store.classes == classes)
        swapped = [may_swap and _is_swapped(recipe, *each, store_has_option) for each in provenances.items()]
        floors = list(map(zeros_below, provenances.values()))
        return cls(recipe, split, models, floors, swapped, columns, classes, _block_rows(recipe, memory))

    @property
    def is_complete(self) -> bool:
        """Whether the split has every member."""
        return bool(self.split.present[self.models].all())

    @property
    def provenance(self) -> Provenance:
        return {}

    def probabilities(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Compute probabilities for the sorted `rows` (by default all), in the recipe's class order."""
        rows = np.arange(self.split.n_examples) if rows is None else rows
        found, stop = np.empty((len(rows), self.split.n_classes)), 0
        for logits in self.member_blocks(rows):
            start, stop = stop, stop + logits.shape[1]
            found[start:stop] = self.recipe._probabilities(logits)
        return found

    def member_blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the (member, example, class) logits of the sorted `rows`, one block at a time."""
        for block in _blocks(0, self.split.n_examples, self.block_rows):
            start, stop = np.searchsorted(rows, [block.start, block.stop])
            if start < stop:
                yield self._member_logits(block).take(rows[start:stop] - block.start, axis=1)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        """Write the recipe's logits for rows `start` to `stop` into `out`, in the store's class order."""
        for rows in _blocks(start, stop, self.block_rows):
            members = self._member_logits(rows)
            if self.decides:
                predicted = self.recipe._predicted(self.recipe._probabilities(members))
                logits = np.where(predicted[:, None] == np.arange(len(self.classes)), 0, -np.inf)
            else:
                logits = self.recipe._log_probabilities(members)
                # Subtracting the maximum keeps float32 from rounding two close logits to a tie.
                logits -= logits.max(1, keepdims=True)
            out[rows.start - start : rows.stop - start, self.columns] = finite_logits(logits)

    def _member_logits(self, rows: slice) -> np.ndarray:
        """Read (member, example, class) logits in the recipe's order, with zeros restored as -inf."""
        block = np.empty((len(self.models), rows.stop - rows.start, self.split.n_classes), np.float32)
        self.split.read(self.models, rows.start, rows.stop, block)
        for logits, below in zip(block, self.zeros_below, strict=True):
            if below is not None:
                restore_zeros(logits, below)
        block[self.swapped] = block[self.swapped, :, ::-1]
        return block[..., self.columns]


def _block_rows(recipe: BaseRecipe, memory: int | None = None) -> int:
    values = _VALUES_PER_BLOCK if memory is None else min(_VALUES_PER_BLOCK, memory // _BYTES_PER_VALUE)
    return max(values // (len(recipe.members) * len(recipe.classes)), 1)


def _blocks(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _is_swapped(recipe: BaseRecipe, member: str, provenance: Provenance, store_has_option: bool) -> bool:
    """Check whether the store assigned a member's single column of scores to the wrong class.

    If the column's heading names a class, that class is the right one. Otherwise it is the class that the
    column had when the recipe was fitted, unless the store was given its own `positive_class`.
    """
    stored, fitted = reading_of(provenance), recipe.readings.get(member)
    if not stored.is_one_column:
        return False
    if (position := named_class(provenance.get("column_name"), recipe.classes)) is not None:
        return stored.columns != COLUMNS[1 + position]
    expected = for_lone_column(fitted or Reading(stored.kind), recipe._positive)
    return not store_has_option and expected.is_one_column and expected.columns != stored.columns


def _warn_of_other_kinds(recipe: BaseRecipe, provenances: dict[str, Provenance], data: SplitData) -> None:
    """Warn if the store detected a kind of scores that differs from the kind the recipe was fitted on."""
    for name, provenance in provenances.items():
        fitted, found = recipe.readings.get(name), reading_of(provenance)
        if fitted and provenance.get("kind_detected") and not found.agrees_with(fitted):
            warn(
                f"The scores of {name!r} on split {data.name!r} were read as {in_words(found.kind)}, but the "
                f"recipe was fitted on {in_words(fitted.kind)}. If that is wrong, add them again with "
                f"{for_model(name, fitted.kind)}."
            )


def _class_positions(
    recipe: BaseRecipe, given: list[str], named: bool, provenances: dict[str, Provenance]
) -> tuple[np.ndarray, list[str]]:
    """Return the position in `given` of each of the recipe's classes, and the class names for the output.

    Classes are matched by name if both sides have names, and by position if either side has none.
    """
    classes, positions = list(recipe.classes), [str(position) for position in range(len(recipe.classes))]
    if named and set(given) == set(classes):
        return pd.Index(given).get_indexer(pd.Index(classes)), classes
    if given == positions:
        for name, provenance in provenances.items():
            check_header_only_counts(provenance, classes, repr(name))
        return np.arange(len(given)), classes
    if classes == positions and len(given) == len(positions) and set(given).isdisjoint(positions):
        return np.arange(len(given)), given  # The recipe's classes have no names.
    raise ValueError(
        f"The recipe is for the {len(classes):,} classes {listing(classes)}, but the scores "
        f"have the {len(given):,} classes {listing(given)}. Give scores for the same classes."
    )


def _as_data_array(
    recipe: BaseRecipe,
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
