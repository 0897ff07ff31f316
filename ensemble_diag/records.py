"""The plain records that pass between the readers, the store and the analyses."""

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
Columns = Mapping[str, np.ndarray]  # Each column has a value for each example of a split.
Changes = Mapping[str, np.ndarray | None]  # These are changes to columns, in which None removes one.
PathLike = str | os.PathLike[str]

# Keys of a model's provenance.
COUNTING_HEADER = "counting_header"  # Whether the table's columns were headed 0, 1, 2, ...
UNSCORED = "unscored"  # How many of the labels that were given by id have no scores.
ID_NAME = "id_name"  # The heading of the ids, as the user spelled it.
FOLDS = "folds"  # The name and the number of rows of each fold that was joined.
AVERAGED = "averaged"  # How many files were averaged.
COLUMN_ROLES = "column_roles"  # The columns of the table that had each role.
UNUSED_COLUMNS = "unused_columns"  # The headings of columns that could group the examples, but were not read.
GIVEN_LABELS = "the labels given"  # This is the value of "labels_from" if the labels came from no file.

MODEL_KEY, SPLIT_KEY = "model key", "split key"  # These are the roles of the key columns of a long table.
GROUPS, SAMPLE_WEIGHT, OWN_FOLDS = "groups", "sample_weight", "folds"  # Every analysis uses these columns.
SPECIAL_COLUMNS = (GROUPS, SAMPLE_WEIGHT, OWN_FOLDS)
# All splits of a store share these fields, which are written in this order.
CLASS_FIELDS = ("n_classes", "positive_by_name", "class_names", "positive_given", "positive_scored")


def id_attributes(provenances: Iterable[Provenance]) -> dict[str, str]:
    """Return the attributes of a coordinate of example ids, which record their original heading."""
    return {ID_NAME: next((each[ID_NAME] for each in islice(provenances, 5) if ID_NAME in each), "")}


@dataclass(frozen=True, eq=False)
class ExampleColumn:
    """A column that describes examples, with its cells as the file has them."""

    role: str | None  # The special column or the key that it serves as, if any.
    heading: str
    cells: Any  # A Series, whose index is ignored.
    file: str


@dataclass(frozen=True, eq=False)
class TablePart:
    """The model and split that some predictions belong to, within a table or file that holds several."""

    name: str = ""  # The model's name within its file.
    names_itself: bool = False  # Whether that name is enough without the file's. "seed0" is not.
    meta: Meta = field(default_factory=dict)
    split: str | None = None
    keys: tuple[str, ...] = ()  # The headings of the key columns.
    rows: np.ndarray | None = None  # The positions of its rows in the whole table.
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
    trained_here: bool = False  # If so, a poor accuracy does not suggest rows or columns out of order.
    column_name: str | None = None  # The heading of a single column of scores, which may name its class.
    predicted: Any = None  # The raw cells of a table's column of predicted classes.
    axes_given: bool = False  # Whether the user has stated what the rows and columns are.
    among_others: bool = False  # Whether the same call reads other models.
    n_columns: int | None = None  # The number of score columns that a recipe expects.
    categories: tuple[str, ...] = ()  # The order of Categorical labels, unless `classes=` was given.
    labelled_by_fold: bool = False  # Whether each joined file had the labels of its own rows.
    extra_columns: tuple[ExampleColumn, ...] = ()  # The example columns, in the order of these rows.
    positive_class: Any = None  # The option as the call gave it. `admit` sets this field.
    part: TablePart = field(default_factory=TablePart)
    averaged: tuple["Predictions", ...] = ()  # Other predictions of the same rows, to average with these.

    @property
    def own_kind(self) -> str:
        """The kind that was declared for this model, or "auto"."""
        return kind_of(self.kind, self.name)


@dataclass(frozen=True, eq=False)
class Axes:
    """The meaning of a split's rows and columns. A field is None until a model fixes its value."""

    n_classes: int | None = None
    class_names: list[str] | None = None
    n_examples: int | None = None
    example_ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    positive_given: int | None = None  # The position of the class that `positive_class=` named.
    positive_scored: int | None = None  # The position of the class that the first single columns scored.
    positive_by_name: bool | None = None  # Whether class names may decide it. Older stores lack this field.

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
        """The examples' weights, if any. They are finite and non-negative float64 with a positive sum."""
        return self.columns.get(SAMPLE_WEIGHT)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each example's group, counted from 0, or None if there are no groups."""
        return self._numbered(GROUPS)

    @cached_property
    def folds(self) -> np.ndarray | None:
        """Each example's fold, counted from 0, or None if the user gave no folds."""
        return self._numbered(OWN_FOLDS)

    def _numbered(self, column: str) -> np.ndarray | None:
        return np.unique(self.columns[column], return_inverse=True)[1] if column in self.columns else None

    def provenance(self, model: int) -> Provenance:
        source = self.sources[model]
        return {} if source is None else source.provenance

    def provenances(self) -> Iterator[Provenance]:
        """Yield the provenance of each model that has this split, reading one at a time."""
        return (source.provenance for source in self.sources if source is not None)

    def resident(self, models: np.ndarray) -> list[np.ndarray] | None:
        """Return these models' own C-contiguous float32 arrays, or None unless all are in memory."""
        arrays = [getattr(self.sources[model], "values", None) for model in models]
        usable = [
            array
            for array in arrays
            if array is not None and array.flags.c_contiguous and array.dtype == np.float32
        ]
        return usable if len(usable) == len(arrays) else None

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out[i, :stop - start]` with those rows of the model `models[i]`. This is thread-safe."""
        if not 0 <= start <= stop <= self.n_examples:
            raise IndexError(f"Rows {start} to {stop} are not among the {self.n_examples} of {self.name!r}.")
        for slot, model in enumerate(models):
            source = self.sources[model]
            if source is None:
                raise IndexError(f"Model number {model} has no logits on split {self.name!r}.")
            source.read_into(start, stop, out[slot, : stop - start])
