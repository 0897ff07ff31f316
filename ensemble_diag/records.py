"""The plain records that the parts of the store pass to each other."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import numpy as np

from ensemble_diag.scores.conversion import Kind, kind_of

Meta = dict[str, str | int | float | bool]
Provenance = dict[str, Any]
Columns = Mapping[str, np.ndarray]  # each has a value for each example of a split
Changes = Mapping[str, np.ndarray | None]  # to columns: None removes one
PathLike = str | os.PathLike[str]

COUNTING_HEADER = "counting_header"  # in provenance: a table's columns were headed 0, 1, 2, ...
UNSCORED = "unscored"  # in provenance: how many of the labels given by id have no scores
GIVEN_LABELS = "the labels given"  # in provenance, as "labels_from": they came from no file
ID_NAME = "id_name"  # in provenance: the heading of the ids, as the user spelled it
FOLDS = "folds"  # in provenance: the name and the number of rows of each file that was joined
AVERAGED = "averaged"  # in provenance: how many files were averaged
COLUMN_ROLES = "column_roles"  # in provenance: the columns of a table that had each role

MODEL_KEY, SPLIT_KEY = "model key", "split key"  # the roles of the columns that make a table a long one
GROUPS, SAMPLE_WEIGHT, OWN_FOLDS = "groups", "sample_weight", "folds"  # columns that every analysis uses
SPECIAL_COLUMNS = (GROUPS, SAMPLE_WEIGHT, OWN_FOLDS)
# What all splits of a store share, in the order of writing.
CLASS_FIELDS = ("n_classes", "positive_by_name", "class_names", "positive_given", "positive_scored")


def id_attributes(provenances: Iterable[Provenance]) -> dict[str, str]:
    """For a coordinate of example ids: the heading that they came with, or "" if they had none."""
    return {ID_NAME: next((each[ID_NAME] for each in islice(provenances, 5) if ID_NAME in each), "")}


@dataclass(frozen=True, eq=False)
class ExampleColumn:
    """A column of a file that describes examples, as the file has it."""

    role: str | None  # one of the special columns or keys, if it is to be one
    heading: str
    cells: Any  # a Series, taken by position
    file: str


@dataclass(frozen=True, eq=False)
class TablePart:
    """Which model and split some predictions are, of a table or file that holds several."""

    name: str = ""  # of the model, within its file
    names_itself: bool = False  # whether that name means something without the file's, as "seed0" does not
    meta: Meta = field(default_factory=dict)
    split: str | None = None
    keys: tuple[str, ...] = ()  # the headings of the key columns
    rows: np.ndarray | None = None  # positions among all the rows of the table
    n_table_rows: int = 0

    def full_name(self, source: str, *, may_stand_alone: bool) -> str:
        """Return the model's name in the store, given that of its file or table."""
        if not self.name:
            return source
        return self.name if self.names_itself and may_stand_alone else f"{source}-{self.name}"


@dataclass(frozen=True, eq=False)
class Predictions:
    """One model's outputs on one split, as the user gave them. Nothing here is checked yet."""

    name: Any
    scores: Any
    kind: Kind = "auto"
    labels: Any = None
    label_base: int | None = None
    classes: Any = None
    example_ids: Any = None
    meta: Any = None
    provenance: Provenance = field(default_factory=dict)
    trained_here: bool = False  # then a poor accuracy is no sign of rows or columns out of order
    column_name: str | None = None  # the heading of a lone column of scores, which may name its class
    predicted: Any = None  # a table's column of predicted classes: its raw cells, in the order of the rows
    axes_given: bool = False  # then the user has vouched for what the rows and columns are
    among_others: bool = False  # whether the call has other models
    n_columns: int | None = None  # of scores, where a recipe knows how many to expect
    categories: tuple[str, ...] = ()  # of labels that are an ordered Categorical, unless `classes=` was given
    labelled_by_fold: bool = False  # whether each joined file had the labels of its own rows
    descriptions: tuple[ExampleColumn, ...] = ()  # in the order of these rows
    positive_class: Any = None  # as the call gave it; set by `admit`
    part: TablePart = field(default_factory=TablePart)
    averaged: tuple["Predictions", ...] = ()  # more predictions of the same rows, to average with these

    @property
    def own_kind(self) -> str:
        return kind_of(self.kind, self.name)


@dataclass(frozen=True, eq=False)
class Axes:
    """What the rows and columns of a split mean. A field is None until a model brings it, then fixed."""

    n_classes: int | None = None
    class_names: list[str] | None = None
    n_examples: int | None = None
    example_ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    positive_given: int | None = None  # of two classes, the position of the one that `positive_class=` named
    positive_scored: int | None = None  # and of the one that the lone columns of the first models were for
    positive_by_name: bool | None = None  # whether the class names may decide; older stores lack it

    @property
    def of_classes(self) -> dict[str, Any]:
        """The fields that all splits of a store share."""
        return {name: getattr(self, name) for name in CLASS_FIELDS}

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_examples or 0, self.n_classes or 0

    @property
    def classes(self) -> list[str]:
        return self.class_names or [str(position) for position in range(self.n_classes or 0)]


class Logits(Protocol):
    """One model's logits on one split, wherever they are kept."""

    @property
    def provenance(self) -> Provenance: ...

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        """Copy rows into `out`, a C-contiguous float32 array of exactly their shape."""


@dataclass(frozen=True, eq=False)
class SplitData:
    """One split as the analyses read it. `present` and `sources` follow the rows of `store.models`."""

    name: str
    labels: np.ndarray | None
    example_ids: np.ndarray | None
    n_examples: int
    n_classes: int
    present: np.ndarray
    on_disk: bool
    sources: list[Logits | None] = field(repr=False)
    columns: Columns = field(default_factory=dict, repr=False)
    # The split as the store gave it, which stays the same when an analysis replaces the sources or weights.
    stored: "SplitData | None" = field(default=None, repr=False)

    @property
    def weights(self) -> np.ndarray | None:
        """Float64, finite and not negative, with a positive sum."""
        return self.columns.get(SAMPLE_WEIGHT)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each example's group, counting from 0."""
        return self._numbered(GROUPS)

    @cached_property
    def folds(self) -> np.ndarray | None:
        return self._numbered(OWN_FOLDS)

    def _numbered(self, column: str) -> np.ndarray | None:
        return np.unique(self.columns[column], return_inverse=True)[1] if column in self.columns else None

    def provenance(self, model: int) -> Provenance:
        source = self.sources[model]
        return {} if source is None else source.provenance

    def provenances(self) -> Iterator[Provenance]:
        """Of the models that have this split, each read when its turn comes."""
        return (source.provenance for source in self.sources if source is not None)

    def resident(self, models: np.ndarray) -> list[np.ndarray] | None:
        """These models' own C-contiguous float32 arrays, if they are in memory and need not be read."""
        arrays = [getattr(self.sources[model], "values", None) for model in models]
        usable = [
            array
            for array in arrays
            if array is not None and array.flags.c_contiguous and array.dtype == np.float32
        ]
        return usable if len(usable) == len(arrays) else None

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out[i, :stop - start]` with those rows of model `models[i]`. Safe in any thread."""
        if not 0 <= start <= stop <= self.n_examples:
            raise IndexError(f"Rows {start} to {stop} are not among the {self.n_examples} of {self.name!r}.")
        for slot, model in enumerate(models):
            source = self.sources[model]
            if source is None:
                raise IndexError(f"Model number {model} has no logits on split {self.name!r}.")
            source.read_into(start, stop, out[slot, : stop - start])
