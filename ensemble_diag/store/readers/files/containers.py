"""The models in a container of arrays: one matrix, a stack of them, or a list of batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.scores.arrays import as_array, is_ragged
from ensemble_diag.store.readers.descriptions import of_array
from ensemble_diag.store.readers.files.entries import Entry
from ensemble_diag.store.readers.files.keys import Keys
from ensemble_diag.store.readers.layout import SCORE_NAMES, FileLayout, plain
from ensemble_diag.store.readers.tables.columns import Table
from ensemble_diag.store.records import Predictions
from ensemble_diag.store.validation.axis_order import by_example, check_axes
from ensemble_diag.store.validation.limits import check_fits, check_limits


def member_names(file: Path, entries: dict[str, Entry], layout: FileLayout) -> list[str]:
    """What tells a file's models apart: their keys, their places in a stack, or both."""
    names = []
    for scores in _find_scores(Keys(file, entries, layout), layout):
        parts = [part for part in scores.key.split("/") if plain(part) not in SCORE_NAMES] or [scores.key]
        own = ["/".join(parts)] if "*" in str(layout.key) else []
        places = [[str(place)] for place in range(scores.n_models)] if "model" in scores.axes else [[]]
        names += ["-".join(own + place) for place in places]
    return names


def container_predictions(
    file: Path | str, entries: dict[str, Entry], layout: FileLayout, n_labels: int | None
) -> Iterator[Predictions]:
    """Each model of a file, read when its turn comes. `n_labels` counts labels that are kept elsewhere."""
    keys = Keys(file, entries, layout)
    for scores in _find_scores(keys, layout):
        labels = keys.labels(scores.key, layout.label_column)
        scores = _with_pieces_settled(scores, entries[labels] if labels is not None else None, n_labels)
        found = {"labels": labels, "example_ids": keys.ids(scores.key, layout.id_column)}
        provenance = {"source": scores.where} | ({} if labels is None else {"labels_from": f"key {labels!r}"})
        describing = [(role, str(keys.chosen(scores.key, column))) for role, column in layout.describing]
        named = keys.classes(scores.key)
        classes = None if named is None else entries[named].read(f"{named!r} in {file}")
        array = None if scores.is_list_of_models else scores.entry.open()
        for place in range(scores.n_models):
            read = partial(scores.read_beside, keys, place)
            own: dict[str, Any] = {role: read(key) for role, key in found.items() if key is not None}
            own["descriptions"] = tuple(of_array(role, key, read(key), file) for role, key in describing)
            yield _narrowed(
                Predictions(None, scores.read(array, place), classes=classes, provenance=provenance, **own),
                layout,
            )


def _narrowed(model: Predictions, layout: FileLayout) -> Predictions:
    """Only the columns that `score_columns=` names, as when column 0 is a "background" class."""
    if layout.score_columns is None or np.ndim(model.scores[0]) != 1:
        return model
    model = replace(model, scores=as_array(model.scores, f"The scores of {model.provenance['source']}"))
    first_row = pd.DataFrame(model.scores[:1], columns=model.classes)
    kept = Table(first_row, model.provenance["source"]).positions(layout.score_columns)
    classes = None if model.classes is None else model.classes[kept]
    return replace(model, scores=model.scores[:, kept], classes=classes)


@dataclass(frozen=True, eq=False)
class _Scores:
    """An array of scores, and what its axes mean."""

    key: str
    where: str
    entry: Entry
    axes: list[str]

    @property
    def is_list_of_models(self) -> bool:
        return bool(self.entry.pieces) and self.axes[:1] == ["model"]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes or ["example", "class"], self.shape, strict=False))

    @property
    def shape(self) -> tuple[int, ...]:
        pieces = self.entry.pieces
        return (len(pieces), *pieces[0].shape) if self.is_list_of_models else self.entry.shape

    @property
    def n_models(self) -> int:
        return self.sizes.get("model", 1)

    def check(self) -> None:
        check_axes(self.shape, self.axes, self.where)
        if not self.axes and len(self.shape) > 2:
            raise ValueError(
                f"{self.where} has shape {self.shape}, which does not tell models from examples. Name its "
                f"axes in order, as in {option('axes', 'model,example,class')}, 'example,class,model', "
                "'model,class,example' or 'batch,example,class'."
            )
        sizes = self.sizes
        n_examples = sizes.get("example", 0) * sizes.get("batch", 1)
        check_limits(self.where, models=self.n_models, examples=n_examples, classes=sizes.get("class", 1))
        check_fits(self.where, (n_examples, sizes.get("class", 1)))
        if self.entry.kind in "iubU" and self.entry.is_column:
            raise ValueError(
                f"{self.where} holds one class for each example, not a score for each class. If these are "
                f"the true classes, pass the file as {option('labels')}. Predicted classes alone cannot be "
                "pooled."
            )

    def read(self, array: Any, place: int) -> Any:
        if is_ragged(array) and self.axes in ([], ["example", "class"]):
            return array  # it is padded once its kind is known
        if self.is_list_of_models:
            values = self.entry.pieces[place].read(self.where)
        else:
            index = tuple(place if axis == "model" else slice(None) for axis in self.axes)
            values = as_array(array[index] if "model" in self.axes else array, f"The scores of {self.where}")
        return by_example(values, self.axes, self.where)

    def read_beside(self, keys: Keys, place: int, key: str) -> np.ndarray:
        """Labels or ids, which may be divided into models or batches as the scores are."""
        entry, where = keys.entries[key], f"{key!r} in {keys.file}"
        if self.is_list_of_models and len(entry.pieces) == self.n_models:
            return entry.pieces[place].read(where)
        values = entry.read(where)
        rows = [axis for axis in self.axes if axis != "class"]
        if len(rows) < 2 or values.shape != tuple(self.sizes[axis] for axis in rows):
            return values
        values = values if rows[1] == "example" else values.T
        return values[place] if "model" in rows else values.ravel()


def _find_scores(keys: Keys, layout: FileLayout) -> list[_Scores]:
    found = []
    for key in keys.scores(layout.key):
        entry = keys.entries[key]
        axes = [axis for axis in layout.axis_names if not (entry.pieces and axis == "batch")]  # now joined
        if axes == ["example", "class"] == layout.axis_names and len(entry.shape) == 1 and entry.pieces:
            entry = _as_rows(entry)
        found.append(_Scores(key, f"{keys.file}[{key}]" if key else str(keys.file), entry, axes))
        found[-1].check()
    return found


def _with_pieces_settled(scores: _Scores, labels: Entry | None, n_labels: int | None) -> _Scores:
    """Decide whether a list of arrays holds batches, models or examples. The number of labels often tells."""
    pieces = scores.entry.pieces
    if scores.axes or len(pieces) < 2:
        return scores
    lengths = [piece.shape[0] for piece in pieces]
    if labels is not None:
        lists = [piece.read(scores.where) for piece in labels.pieces]
        repeated = bool(lists) and all(np.array_equal(each, lists[0]) for each in lists)
        n_labels = None if repeated else labels.shape[0]
    if len(scores.shape) == 1 and are_examples(lengths, n_labels):
        return replace(scores, entry=_as_rows(scores.entry))
    if len(set(lengths)) == 1 and n_labels != sum(lengths):
        raise ValueError(
            f"{scores.where} is a list of {len(pieces):,} arrays of shape {pieces[0].shape}. If each is a "
            f"batch, pass {option('axes', 'batch,example,class')}. If each is a model, pass "
            f"{option('axes', 'model,example,class')}; if an example, {option('axes', 'example,class')}."
        )
    return scores


def are_examples(lengths: list[int], n_labels: int | None) -> bool:
    """Return whether vectors of these lengths are examples' scores, rather than batches of binary scores."""
    if n_labels is not None:
        return n_labels == len(lengths) < sum(lengths)
    return len(set(lengths[:-1])) > 1 and len(lengths) > min(lengths)  # only a last batch is shorter


def _as_rows(entry: Entry) -> Entry:
    rows = [piece.open() for piece in entry.pieces]
    return Entry((len(rows), max(map(len, rows))), entry.kind, lambda: rows)
