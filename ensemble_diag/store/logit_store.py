"""The store as users see it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from ensemble_diag._messages import check_name, checked_names, option, warnings_once
from ensemble_diag.readers.estimators import estimator_predictions
from ensemble_diag.readers.file_names import Naming
from ensemble_diag.readers.files import FilePredictions
from ensemble_diag.readers.layout import FileLayout, table_layout
from ensemble_diag.readers.objects import array_predictions, read_object, xarray_arguments, xarray_columns
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT, PathLike, Predictions, SplitData
from ensemble_diag.scores.conversion import Kind, check_kind
from ensemble_diag.store import display, selecting
from ensemble_diag.store import display as export
from ensemble_diag.store import selecting as annotating
from ensemble_diag.store.admission import admit
from ensemble_diag.store.backend import Backend, MemoryBackend
from ensemble_diag.store.saving import open_backend, save_copy
from ensemble_diag.store.selecting import RowView
from ensemble_diag.validation.alignment import axis_names
from ensemble_diag.validation.labels import positive_name
from ensemble_diag.validation.meta import checked_train_counts, model_table


class LogitStore:
    """Finite float32 logits, model x example x class, for each of several named splits.

    Make one in memory with `from_arrays`, `from_files`, `from_xarray` or `from_estimators`, or on disk with
    `open_store`. `LogitStore()` is an empty store in memory.
    """

    def __init__(self) -> None:
        self._backend: Backend = MemoryBackend()
        self._selection: tuple[list[str], list[str]] | None = None  # a view's models and splits
        self._table: tuple[int, pd.DataFrame] | None = None  # `models`, as of a revision of the backend

    @classmethod
    def _over(cls, backend: Backend, selection: tuple[list[str], list[str]] | None = None) -> Self:
        store = cls()
        store._backend, store._selection = backend, selection
        return store

    @classmethod
    def from_arrays(
        cls,
        logits: ArrayLike | Mapping[str, ArrayLike],
        labels: ArrayLike | None = None,
        *,
        kind: Kind = "auto",
        split: str | None = None,
        models: Sequence[str] | None = None,
        meta: pd.DataFrame | Mapping[str, Any] | None = None,
        classes: ArrayLike | None = None,
        positive_class: str | int | bool | None = None,
        example_ids: ArrayLike | None = None,
        train_counts: ArrayLike | Mapping[str, int] | None = None,
        label_base: int | None = None,
        axes: str | Sequence[str] | None = None,
        **columns: Any,
    ) -> Self:
        """A store in memory, from a (model, example, class) array, a list, or a dict of name to array.

        `meta` is a DataFrame or a dict of columns, with a row for each model. `axes` gives another order,
        such as "example,class,model"; "example,model" is two classes, with a column for each model.
        `kind` may be a dict of model name to kind, with "*" for the others. See `add` for the rest.

        A table is read as its file would be, and takes the options of `add_files` that name columns, such as
        `model_column`. One long table may stand for all the models. `split` is "test" by default.

        The models of a list or an array are `model0`, `model1`, ... unless `models` names them. The store
        copies what it is given. An array that shows signs of another order of axes is refused or warned of.
        """
        store = cls()
        shared = Predictions(None, logits, kind, labels, label_base, classes, example_ids, meta)
        with warnings_once():
            given = array_predictions(shared, models, table_layout(columns, axes, split))
        admit(store._backend, split, given, train_counts=train_counts, positive_class=positive_class)
        return store

    @classmethod
    def from_files(
        cls, paths: PathLike | Iterable[PathLike], *, split: str | None = None, **options: Any
    ) -> Self:
        """A store in memory, from paths or a glob. `add_files` lists the options."""
        store = cls()
        store.add_files(paths, split=split, **options)
        return store

    @classmethod
    def from_xarray(cls, dataset: xr.Dataset | xr.DataArray, **options: Any) -> Self:
        """A store in memory, from `logits(model, example, class)` and, if it is there, `labels(example)`.

        Coordinates give model names, example ids and class names, and other variables along `model` give
        meta, and those along `example` are columns, as from `annotate`. The options are those of
        `from_arrays`, and take the place of what the Dataset says.

        The labels of `to_xarray` follow its classes, so `from_xarray(dataset.sel({"class": order}))`
        reorders them.

        That is by name, since the attribute `classes` of the labels lists what they count, so rename classes
        in a separate step. An example whose class was left out is an error. Labels without that attribute
        count the columns as they stand.
        """
        arguments = xarray_arguments(dataset, options)
        arguments = {**export.positive_option(dataset, arguments["classes"]), **arguments}
        store = cls.from_arrays(**arguments)
        annotating.annotate(store._backend, store.splits[0], xarray_columns(dataset))
        return store

    @classmethod
    def from_estimators(
        cls,
        estimators: Any,
        X: Any,
        y: ArrayLike | None = None,
        *,
        split: str = "test",
        models: Sequence[str] | None = None,
        meta: pd.DataFrame | Mapping[str, Any] | None = None,
        classes: ArrayLike | None = None,
        positive_class: str | int | bool | None = None,
        example_ids: ArrayLike | None = None,
        train_counts: ArrayLike | Mapping[str, int] | None = None,
    ) -> Self:
        """A store in memory, from the probabilities that fitted scikit-learn classifiers give on `X`.

        `estimators` is a list, a dict of name to classifier, or one classifier; a forest or bagger on its
        own gives its members. Columns follow each one's `classes_`, and a class that it never saw gets
        probability 0. The options are those of `from_arrays`.
        """
        store = cls()
        shared = Predictions(None, X, "probs", y, None, classes, example_ids, meta)
        given = estimator_predictions(estimators, shared, models)
        admit(store._backend, split, given, train_counts=train_counts, positive_class=positive_class)
        return store

    def add(
        self,
        name: str,
        logits: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        split: str | None = None,
        kind: str = "auto",
        meta: Mapping[str, Any] | None = None,
        classes: ArrayLike | None = None,
        positive_class: str | int | bool | None = None,
        example_ids: ArrayLike | None = None,
        overwrite: bool = False,
        label_base: int | None = None,
        axes: str | Sequence[str] | None = None,
        **columns: Any,
    ) -> None:
        """Add one model's (example, class) scores on one split. Bad input leaves the store as it was.

        Parameters
        ----------
        labels
            Column numbers, class names, booleans or one-hot rows. A split needs them only once.
        kind
            "logits", "probs" (at any scale), "log_probs", "percent", or "auto" to tell from the whole array.
        meta
            How the model was made, such as `{"loss": "focal", "seed": 0}`. None keeps what it has.
        classes, example_ids
            Names of these columns and rows, by which they are put in the store's order.
        positive_class
            Which of two classes is the positive one. A store needs it only once. See `positive_class`.
        overwrite
            Whether to replace logits that the model already has on this split.
        label_base
            The label of the first column: 1 for labels from R or MATLAB.
        axes
            The order of the axes, such as "class,example".
        split
            The split to add to: "test" by default, or those that a table's `split` column names.
        **columns
            For a table, the options of `add_files` that name columns, such as `score_columns`.
        """
        if "model" in axis_names(axes):
            raise ValueError(f"add takes one model. Give {option('axes', axes)} to from_arrays or add_files.")
        check_kind(kind, [name])
        given = Predictions(name, logits, kind, labels, label_base, classes, example_ids, meta)
        backend = self._writable_backend()
        parts = read_object(given, table_layout(columns, axes, split))
        admit(backend, split, parts, overwrite=overwrite, positive_class=positive_class)

    def add_files(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        split: str | None = None,
        labels: PathLike | ArrayLike | None = None,
        pattern: str | None = None,
        kind: Kind = "auto",
        models: Sequence[str] | None = None,
        meta: pd.DataFrame | Mapping[str, Any] | None = None,
        classes: PathLike | ArrayLike | None = None,
        positive_class: str | int | bool | None = None,
        example_ids: PathLike | ArrayLike | None = None,
        train_counts: PathLike | ArrayLike | Mapping[str, int] | None = None,
        overwrite: bool = False,
        label_base: int | None = None,
        key: str | int | None = None,
        label_column: str | int | None = None,
        id_column: str | int | None = None,
        score_columns: str | Iterable[str | int] | slice | None = None,
        axes: str | Sequence[str] | None = None,
        header: bool | None = None,
        allow_pickle: bool = False,
        join: str | None = None,
        average: str | None = None,
        group_column: str | int | None = None,
        weight_column: str | int | None = None,
        fold_column: str | int | None = None,
        example_columns: str | Sequence[str | int] | None = None,
        model_column: str | int | Sequence[str | int] | None = None,
        split_column: str | int | None = None,
        encoding: str | None = None,
    ) -> None:
        """Add the models in some files or folders. If one file is bad, none is added.

        A model that the split already has, with these very scores, is passed over: an interrupted call can
        be made again to finish.

        A model is named after its file. `pattern`, such as "{loss}-seed{seed}", reads meta columns out of
        file names, and `{model}` in it sets the name. The other options are those of `from_arrays` and
        `add`; `labels`, `classes`, `example_ids` and `train_counts` may also be paths.

        Parameters
        ----------
        split
            The split to add to, which is "test" by default. A table with a `split` column fills each split
            that it names, or only this one if it is given.
        model_column, split_column
            The columns of a long table that tell its models and its splits apart; "" for none. By default
            they are those headed `model`, `run`, `seed` or `epoch`, and `split`.
        encoding
            The encoding of text files, such as "cp1252". The default is UTF-8.
        key
            The array, group or file of a folder that holds the scores. With a `*`, each match is a model.
        label_column, id_column
            The column (a name, or a position from 0) or the array that holds them; "" for none.
        group_column, weight_column, fold_column, example_columns
            Columns or arrays, of the scores' files or the labels', that describe the examples: see
            `annotate`. Each is also kept under its own heading.
        score_columns
            Names or positions, or text such as "11-20" (both ends included) or "prob_*".
        axes
            The axes of a stacked array, such as "model,example,class" or "batch,example,class".
            "example,model" is two classes, with a column for each model.
        join, average
            A field of `pattern`, such as "fold". Files that differ only in it are one model: `join` puts
            their rows end to end, as for out-of-fold predictions, and `average` takes the mean of their
            probabilities, as for each fold's model on the test set. A joined field gives the split's folds.
        header
            Whether the first row of a text file names the columns.
        allow_pickle
            Whether to load pickles, which can run any code.
        """
        backend = self._writable_backend()
        shared = Predictions(None, None, kind, labels, label_base, classes, example_ids, meta)
        describing = group_column, weight_column, fold_column, example_columns
        layout = FileLayout(
            key,
            label_column,
            id_column,
            score_columns,
            axes,
            header,
            allow_pickle,
            *describing,
            model_column,
            split_column,
            split,
            encoding,
        )
        files = FilePredictions(
            paths, shared, layout, Naming(pattern, models, join, average), train_counts=train_counts
        )
        with files.advising():
            admit(
                backend,
                split,
                files,
                overwrite=overwrite,
                train_counts=files.train_counts,
                resume=True,
                positive_class=positive_class,
            )

    @property
    def models(self) -> pd.DataFrame:
        """The meta columns, indexed by model name, in the order that the models were added."""
        if self._table is None or self._table[0] != self._backend.revision:
            meta = {name: self._backend.models[name] for name in self._names}
            self._table = self._backend.revision, model_table(meta)
        return self._table[1].copy()

    @property
    def splits(self) -> list[str]:
        """The names of the splits, in the order that they were added."""
        return list(self._selection[1] if self._selection else self._backend.splits)

    @property
    def classes(self) -> list[str]:
        """The class names in column order: "0", "1", ... if none were given."""
        return list(self._backend.axes(None).classes)

    @property
    def positive_class(self) -> str | None:
        """The one of two `classes` that precision, recall and the like refer to. None for more classes.

        It is `positive_class=` if that was given, or else the class that the first models' lone columns of
        scores were for, or else the class called true, yes, positive or 1, or else the second class.
        """
        return positive_name(self._backend.axes(None))

    @property
    def train_counts(self) -> np.ndarray | None:
        """Training examples in each class, or None. Set it to a list, or to a dict by class name."""
        return self._backend.train_counts

    @train_counts.setter
    def train_counts(self, counts: ArrayLike | Mapping[str, int] | None) -> None:
        backend = self._writable_backend()
        backend.set_train_counts(None if counts is None else checked_train_counts(counts, self.classes))

    def annotate(
        self, split: str, *, groups: Any = None, sample_weight: Any = None, folds: Any = None, **columns: Any
    ) -> None:
        """Describe a split's examples. Other columns stay as they are, and bad input changes nothing.

        Each argument has a value for each example: an array in the split's order, or a Series or dict by id.

        Parameters
        ----------
        groups
            Examples that are not independent, such as one patient's. Intervals and folds keep them together.
        sample_weight
            How much each example counts in every mean and fit: 0 or more.
        folds
            The folds that every cross-fit uses.
        **columns
            Anything else, for `per=` and `sel(example=...)`. These may have missing values.

        Notes
        -----
        A Series or dict may cover other examples too. A Series with the default index 0, 1, 2, ... goes by
        position if the split has no ids, and is refused if it has other ids. Joined folds are in fold order,
        which is not that of the training table.

        Other columns may hold text, numbers, booleans or dates. Names that results use, such as `label`,
        `class` and `model`, are refused. A column that came from a file under two names, such as `groups` and
        `patient`, is two columns. `save`, `to_xarray` and `from_xarray` keep them all.
        """
        backend = self._writable_backend()
        check_name("split", split, self.splits)
        special = {GROUPS: groups, SAMPLE_WEIGHT: sample_weight, OWN_FOLDS: folds}
        annotating.annotate(backend, split, special | columns)

    def drop_columns(self, split: str, names: str | Iterable[str]) -> None:
        """Remove columns that `annotate` gave a split, such as "sample_weight"."""
        backend = self._writable_backend()
        check_name("split", split, self.splits)
        known = backend.columns(split)
        backend.set_columns(split, dict.fromkeys(checked_names("example column", names, known)))

    def examples(self, split: str) -> pd.DataFrame:
        """A table of the split's examples, by id: the `label`, and the columns from `annotate`."""
        return annotating.example_table(self._split_data(split), self._label_names())

    def sel(
        self,
        model: str | Iterable[str] | None = None,
        split: str | Iterable[str] | None = None,
        *,
        example: Any = None,
        **meta: Any,
    ) -> Self:
        """A read-only view of some models, splits and rows, as in `store.sel(loss="focal", seed=[0, 1])`.

        `example` is a list of ids, a boolean mask over one split, or a dict of column (or "label") to a
        value or a list of them. A split that has none of those examples is left out.

        In a dict, None matches a missing value. Ids give their rows in that order; where there are none, they
        are one split's row numbers, which the view keeps as ids.
        """
        names = self._names if model is None else checked_names("model", model, dict.fromkeys(self._names))
        splits = self.splits if split is None else checked_names("split", split, self.splits)
        for column, wanted in meta.items():
            selecting.refuse_example_columns(column, self.models.columns, self._backend, splits)
            matching = selecting.models_with(self.models, column, wanted)
            names = [name for name in names if name in matching]
        splits = [name for name in splits if not self._backend.splits[name].isdisjoint(names)]
        if not splits:
            asked = {"model": model, "split": split, **meta}
            terms = " and ".join(f"{key}={value!r}" for key, value in asked.items() if value is not None)
            raise ValueError(f"No model has {terms or 'been added'}. Print the store to see what it holds.")
        if example is None:
            return self._over(self._backend, (names, splits))
        rows = selecting.chosen_rows(self._backend, splits, example, self._label_names())
        return self._over(RowView(self._backend, rows), (names, list(rows)))

    def hold_out(self, split: str, *, share: float = 0.5, seed: int = 0) -> Self:
        """Return a read-only view with a split cut in two: `val` becomes `val-fit` and `val-held`.

        Choose a recipe with `fit="val-fit"`; thresholds are then fitted on `val-held`. It has `share` of the
        groups, drawn at random. Without groups it has the last `share` of each class's rows, so that rows in
        order of site or time are held out together; another `seed` holds out another block. Rows that are
        sorted by a model's score are drawn at random.
        """
        parts = selecting.cut_in_two(self._backend, self.splits, self._split_data(split), share, seed)
        return self._over(parts, (self._names, list(parts.splits)))

    def to_xarray(self, split: str) -> xr.Dataset:
        """A copy of one split: `logits(model, example, class)` of the models that have it, and `labels`."""
        axes = self._backend.axes(None)
        return export.to_dataset(self._split_data(split), self.models, axes, self.train_counts)

    def save(self, path: PathLike) -> None:
        """Copy the store, or this view, to a new folder, or to one file if the path ends in .h5 or .nc."""
        save_copy(self._backend, self._names, self.splits, path)

    def __repr__(self) -> str:
        return display.as_text(self._backend, self.models, self.splits)

    def _repr_html_(self) -> str:
        return display.as_html(self._backend, self.models, self.splits)

    @property
    def _names(self) -> list[str]:
        return list(self._selection[0] if self._selection else self._backend.models)

    def _split_data(self, split: str) -> SplitData:
        check_name("split", split, self.splits)
        backend, axes = self._backend, self._backend.axes(split)
        sources = [
            backend.logits(split, name) if name in backend.splits[split] else None for name in self._names
        ]
        present = np.array([source is not None for source in sources])
        on_disk, columns = backend.path is not None, backend.columns(split)
        stored = SplitData(
            str(split), axes.labels, axes.example_ids, *axes.shape, present, on_disk, sources, columns
        )
        return replace(stored, stored=stored)

    def _label_names(self) -> list[Any] | None:
        """The classes as the user knows them: by name, or as the labels numbered them if not from 0."""
        axes = self._backend.axes(None)
        if axes.class_names is not None:
            return axes.class_names
        known = (each for split in self.splits for each in islice(self._split_data(split).provenances(), 5))
        first = next((each["first_label"] for each in known if "first_label" in each), None)
        if first is None:
            return None
        return [-1, 1] if first == -1 else list(range(first, first + len(axes.classes)))

    def _writable_backend(self) -> Backend:
        if self._selection:
            raise ValueError("A view made by sel is read-only. Change the store that it came from.")
        if not self._backend.writable:
            raise ValueError(
                f'The store {self._backend.path} is read-only. Open it with mode="a" to change it.'
            )
        return self._backend


def open_store(path: PathLike, mode: str = "r") -> LogitStore:
    """Open a store without reading its logits: "r" to read it, "a" to create or extend a folder."""
    check_name("mode", mode, ["r", "a"])
    return LogitStore._over(open_backend(path, writable=mode == "a"))
