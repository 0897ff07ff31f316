"""Read models from a container of named arrays, such as an .npz file, a dict, or a folder of arrays.

The scores may be one matrix, a stack of matrices, or a list of batches.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import as_loose_files, listing, option, suggestion
from ensemble_diag.readers.example_columns import array_column
from ensemble_diag.readers.file_names import stem
from ensemble_diag.readers.formats import is_data_file
from ensemble_diag.readers.layout import (
    CLASS_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    ROW_NUMBER_NAMES,
    SCORE_NAMES,
    Column,
    FileLayout,
    plain_name,
)
from ensemble_diag.readers.lazy_arrays import LazyArray
from ensemble_diag.readers.tables import Table, at_most_one
from ensemble_diag.records import Predictions, TablePart
from ensemble_diag.scores.arrays import as_array, is_ragged
from ensemble_diag.validation.axes import by_example, check_axes
from ensemble_diag.validation.meta import check_fits, check_limits

ID_KEYS = (*ID_NAMES, *filter(None, ROW_NUMBER_NAMES), "filenames", "paths")
_SCORE_WORD = re.compile(rf"(?<![a-z])({'|'.join(SCORE_NAMES)})(?![a-z])", re.IGNORECASE)


def container_parts(file: Path, entries: dict[str, LazyArray], layout: FileLayout) -> list[TablePart]:
    """List the models within a file, named by their keys, their positions in a stack, or both."""
    if not layout.has_many_models:
        return [TablePart()]
    names, has_wildcard = [], "*" in str(layout.key)
    for scores in _find_scores(ArrayRoles(file, entries, layout), layout):
        parts = [part for part in scores.key.split("/") if plain_name(part) not in SCORE_NAMES] or [
            scores.key
        ]
        own = ["/".join(parts)] if has_wildcard else []
        places = [[str(place)] for place in range(scores.n_models)] if "model" in scores.axes else [[]]
        names += ["-".join(own + place) for place in places]
    return [TablePart(name, names_itself=has_wildcard) for name in names]


def container_predictions(
    file: Path | str, entries: dict[str, LazyArray], layout: FileLayout, n_labels: int | None
) -> Iterator[Predictions]:
    """Yield each model of a container, reading one at a time.

    `n_labels` is the number of labels, if they are kept outside the container.
    """
    keys = ArrayRoles(file, entries, layout)
    for scores in _find_scores(keys, layout):
        labels = keys.labels(scores.key, layout.label_column)
        scores = _resolve_list_axis(scores, entries[labels] if labels is not None else None, n_labels)
        found = {"labels": labels, "example_ids": keys.ids(scores.key, layout.id_column)}
        provenance = {"source": scores.where} | ({} if labels is None else {"labels_from": f"key {labels!r}"})
        described = [(role, str(keys.chosen(scores.key, column))) for role, column in layout.column_options]
        named = keys.classes(scores.key)
        classes = None if named is None else entries[named].read(f"{named!r} in {file}")
        array = None if scores.is_list_of_models else scores.entry.open()
        for place in range(scores.n_models):
            read = partial(scores.read_companion, keys, place)
            own: dict[str, Any] = {role: read(key) for role, key in found.items() if key is not None}
            own["extra_columns"] = tuple(array_column(role, key, read(key), file) for role, key in described)
            own |= {"classes": classes, "provenance": provenance}
            yield _with_score_columns(Predictions(None, scores.read(array, place), **own), layout)


def _with_score_columns(model: Predictions, layout: FileLayout) -> Predictions:
    """Keep the columns that `score_columns=` names, for example to drop a background class."""
    if layout.score_columns is None or np.ndim(model.scores[0]) != 1:
        return model
    model = replace(model, scores=as_array(model.scores, f"The scores of {model.provenance['source']}"))
    first_row = pd.DataFrame(model.scores[:1], columns=model.classes)
    kept = Table(first_row, model.provenance["source"]).positions(layout.score_columns)
    classes = None if model.classes is None else model.classes[kept]
    return replace(model, scores=model.scores[:, kept], classes=classes)


@dataclass(frozen=True, eq=False)
class _ScoreArray:
    """An array of scores with the names of its axes."""

    key: str
    where: str
    entry: LazyArray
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
        """Refuse an array whose axes are unclear, that is too large, or that holds classes and not scores."""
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
        """Read the scores of the model at `place`, as (example, class)."""
        if is_ragged(array) and self.axes in ([], ["example", "class"]):
            return array  # It is padded once its kind is known.
        if self.is_list_of_models:
            values = self.entry.pieces[place].read(self.where)
        else:
            index = tuple(place if axis == "model" else slice(None) for axis in self.axes)
            values = as_array(array[index] if "model" in self.axes else array, f"The scores of {self.where}")
        return by_example(values, self.axes, self.where)

    def read_companion(self, keys: "ArrayRoles", place: int, key: str) -> np.ndarray:
        """Read labels or ids, which may be divided into models or batches in the same way as the scores."""
        entry, where = keys.entries[key], f"{key!r} in {keys.file}"
        if self.is_list_of_models and len(entry.pieces) == self.n_models:
            return entry.pieces[place].read(where)
        values = entry.read(where)
        rows = [axis for axis in self.axes if axis != "class"]
        if len(rows) < 2 or values.shape != tuple(self.sizes[axis] for axis in rows):
            return values
        values = values if rows[1] == "example" else values.T
        return values[place] if "model" in rows else values.ravel()


def _find_scores(keys: "ArrayRoles", layout: FileLayout) -> list[_ScoreArray]:
    found = []
    for key in keys.scores(layout.key):
        entry = keys.entries[key]
        axes = [axis for axis in layout.axis_names if not (entry.pieces and axis == "batch")]
        if axes == ["example", "class"] == layout.axis_names and len(entry.shape) == 1 and entry.pieces:
            entry = _as_rows(entry)
        found.append(_ScoreArray(key, f"{keys.file}[{key}]" if key else str(keys.file), entry, axes))
        found[-1].check()
    return found


def _resolve_list_axis(scores: _ScoreArray, labels: LazyArray | None, n_labels: int | None) -> _ScoreArray:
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
    return len(set(lengths[:-1])) > 1 and len(lengths) > min(lengths)  # Only the last batch is shorter.


def _as_rows(entry: LazyArray) -> LazyArray:
    """Treat each piece of a list as one example's scores."""
    rows = [piece.open() for piece in entry.pieces]
    return LazyArray((len(rows), max(map(len, rows))), entry.kind, lambda: rows)


# Which arrays of a container are the scores, the labels, the ids and the class names.


class ArrayRoles:
    """The arrays of one container, with the rules that find the key of each role."""

    def __init__(self, file: Path | str, entries: dict[str, LazyArray], layout: FileLayout) -> None:
        if not entries:
            raise ValueError(
                f"{file} holds no arrays. Save the scores as an (example, class) array, or as one list with "
                "a record for each example, as pandas does with orient='records'."
            )
        self.file, self.entries = file, entries
        self._column_names = [_name(str(column)) for _, column in layout.column_options]

    def scores(self, key: str | int | None) -> list[str]:
        """Return the key of each model's scores. `key` names an array or a group, or with a * several."""
        if key is None:
            return [self._scores_among(list(self.entries))]
        wanted = str(key).strip("/")
        depth = wanted.count("/") + 1
        heads = dict.fromkeys("/".join(name.split("/")[:depth]) for name in self.entries)
        found = [head for head in heads if head == wanted]
        if "*" in wanted:
            found = [head for head in heads if fnmatchcase(head, wanted) and not self._has_other_role(head)]
        if not found:
            raise ValueError(
                f"{self.file} has no key {wanted!r}. {suggestion(wanted, filter(None, self.entries))}"
            )
        return [head if head in self.entries else self._scores_among(self._under(head)) for head in found]

    def labels(self, scores: str, chosen: Column | None) -> str | None:
        """Return the key of the labels that belong to `scores`, or None."""
        if chosen is not None:
            return self.chosen(scores, chosen)
        found = self._nearest(scores, LABEL_NAMES)
        if not found and _is_unnamed(scores):
            found = [key for key in self._siblings(scores) if _is_unnamed(key) and self._may_be_labels(key)]
        return self._only(found, "labels", "label_column")

    def ids(self, scores: str, chosen: Column | None) -> str | None:
        """Return the key of the example ids that belong to `scores`, or None."""
        if chosen is not None:
            return self.chosen(scores, chosen)
        found = [key for key in self._nearest(scores, ID_KEYS) if self.entries[key].is_column]
        return self._only(found, "example ids", "id_column")

    def classes(self, scores: str) -> str | None:
        """Return the key of the class names that belong to `scores`, or None."""
        return next(iter(self._nearest(scores, CLASS_NAMES)), None)

    def _only(self, found: list[str], what: str, option_name: str) -> str | None:
        return at_most_one(
            found, f"The {what} of {self.file}", listing(found), f"Choose with {option(option_name)}."
        )

    def _scores_among(self, keys: list[str]) -> str:
        """Choose the scores, preferring floats, then a name such as "logits", then a matrix."""
        if any(key.endswith(".weight") for key in keys):
            raise ValueError(
                f"{self.file} holds a network's weights, not its predictions. Run it, and save its outputs."
            )
        free = [key for key in keys if not self._has_other_role(key)]
        real = [key for key in free if self.entries[key].kind == "f"]
        matrices = [key for key in real if not self.entries[key].is_column]
        named = [key for key in real if _SCORE_WORD.search(_name(key))]
        found = [key for key in named if key in matrices] or named or matrices or real or free
        if len({_group(key) for key in found}) == 1 and all(_name(key) in SCORE_NAMES for key in found):
            found = [key for key in found if _name(key) == "logits"] or found  # Prefer logits.
        if len(found) == 1:
            return found[0]
        shapes = ", ".join(f"{key!r} {self.entries[key].shape}" for key in keys[:12])
        raise ValueError(
            f"It is not clear which array of {self.file} holds the scores: it has {shapes}. Choose one, as "
            f"in {option('key', (found or keys)[-1])}, or make a model of each with a *, as in "
            f"{option('key', '*')}."
        )

    def _has_other_role(self, key: str) -> bool:
        return key in self.entries and _name(key) in (
            *LABEL_NAMES,
            *ID_KEYS,
            *CLASS_NAMES,
            *self._column_names,
        )

    def _may_be_labels(self, key: str) -> bool:
        entry = self.entries[key]
        return _name(key) not in self._column_names and (entry.is_column or entry.kind in "iub")

    def _under(self, group: str) -> list[str]:
        return [key for key in self.entries if key.startswith(f"{group}/")]

    def _siblings(self, scores: str) -> list[str]:
        return [key for key in self.entries if _group(key) == _group(scores) and key != scores]

    def _nearest(self, scores: str, names: tuple[str, ...]) -> list[str]:
        """Return the nearest keys with one of `names`.

        A matching name comes first, such as "val_labels" for "val_logits". Then each enclosing group is
        searched.
        """
        twins = {_SCORE_WORD.sub(name, _name(scores)) for name in names}
        found = [key for key in self._siblings(scores) if _name(key) in twins]
        group = scores
        while group and not found:
            group = _group(group)
            found = [key for key in self.entries if _group(key) == group and _name(key) in names]
        return [key for key in found if key != scores]

    def chosen(self, scores: str, chosen: Column) -> str | None:
        """Return the key that an option names, looking first in the group of the scores. "" means none."""
        if chosen == "":
            return None
        for key in (f"{_group(scores)}/{chosen}".lstrip("/"), str(chosen)):
            if key in self.entries:
                return key
        raise ValueError(
            f"{self.file} has no array {str(chosen)!r}. {suggestion(chosen, filter(None, self.entries))}"
        )


def _group(key: str) -> str:
    return key.rpartition("/")[0]


def _name(key: str) -> str:
    return plain_name(key.rpartition("/")[2])


def _is_unnamed(key: str) -> bool:
    return re.fullmatch(r"(arr_)?\d+", _name(key)) is not None


# A folder for each model, with fixed file names such as scores.npy and targets.npy.

_ROLES = {"labels": LABEL_NAMES, "example_ids": ID_KEYS, "classes": CLASS_NAMES}


def scores_file(path: Path, layout: FileLayout) -> tuple[Path, FileLayout]:
    """Return the file that holds a model's scores, and the options that still apply to it."""
    if not path.is_dir():
        return path, layout
    files = _data_files(path)
    if chosen := [file for file in files if layout.key in (file.name, stem(file))]:
        found, layout = chosen, replace(layout, key=None)
    else:
        free = [file for file in files if not any(_is_named(file, names) for names in _ROLES.values())]
        found = [file for file in free if _is_named(file, SCORE_NAMES)] or free
    if len(found) != 1:
        raise ValueError(
            f"{path} is a folder, but not a store, and it is not clear which file has one model's scores: it "
            f"holds {listing(file.name for file in files) or 'no data files'}. If each file is a model, "
            f"read them {as_loose_files()}. If the folder is one model, name its file with {option('key')}."
        )
    return found[0], layout


def companion_files(path: Path, scores: Path, layout: FileLayout) -> dict[str, Path]:
    """Find the files of labels, ids and class names in a model's folder.

    `path` is that folder, or the file of scores in it.
    """
    if not path.is_dir() and not _is_named(scores, SCORE_NAMES):
        return {}
    files, beside = [file for file in _data_files(scores.parent) if file != scores], {}
    for role, names in _ROLES.items():
        ignored = {"labels": layout.label_column, "example_ids": layout.id_column}.get(role) == ""
        found = [] if ignored else [file for file in files if _is_named(file, names)]
        names_found = listing(file.name for file in found)
        if file := at_most_one(
            found, f"The {role} of {scores}", names_found, "Keep one of them in the folder."
        ):
            beside[role] = file
    return beside


def _data_files(folder: Path) -> list[Path]:
    return sorted(filter(is_data_file, folder.iterdir()))


def _is_named(file: Path, names: tuple[str, ...]) -> bool:
    return plain_name(stem(file)) in names
