"""`LogitStore` and `open_store`, the public interface of the store."""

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
from ensemble_diag.store.admission import admit
from ensemble_diag.store.backend import Backend, MemoryBackend
from ensemble_diag.store.saving import open_backend, save_copy
from ensemble_diag.store.views import RowView
from ensemble_diag.validation.axes import axis_names
from ensemble_diag.validation.labels import positive_name
from ensemble_diag.validation.meta import checked_train_counts, model_table


class LogitStore:
    """Logits of several models, as float32 arrays of (model, example, class) for each named split.

    Make a store in memory with `from_arrays`, `from_files`, `from_xarray` or `from_estimators`, or on disk
    with `open_store`. `LogitStore()` is an empty store in memory.

    Examples
    --------
    >>> store = ed.LogitStore()
    >>> store.add("net", [[2.0, -1.0], [-0.5, 1.5]], labels=[0, 1], classes=["cat", "dog"])
    >>> store.splits, store.classes
    (['test'], ['cat', 'dog'])
    """

    def __init__(self) -> None:
        self._backend: Backend = MemoryBackend()
        self._selection: tuple[list[str], list[str]] | None = None  # A view's models and splits.
        self._table: tuple[int, pd.DataFrame] | None = None  # The backend's revision, and `models` for it.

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
        """Make a store in memory from arrays or tables, which are copied.

        Parameters
        ----------
        logits : array, list, dict or table
            A (model, example, class) array, a list of each model's scores, a dict of name to scores, or one
            long table. Without names, the models are `model0`, `model1` and so on.
        labels : array or table, optional
            The true classes, as column numbers, class names, booleans or one-hot rows.
        kind : str or dict
            "logits", "probs", "log_probs", "percent", or "auto" to detect it. A dict gives each model's
            kind, with "*" for the others.
        split : str, optional
            The name of the split. The default is "test", or the splits that a table's `split` column names.
        models : list of str, optional
            The models' names.
        meta : DataFrame or dict of columns, optional
            How each model was made, such as `{"seed": [0, 1]}`.
        classes : array, optional
            The names of the columns.
        positive_class : str, int or bool, optional
            The positive class of a binary task, which precision, recall and a single score column refer to.
        example_ids : array, optional
            The id of each row, by which other models are matched.
        train_counts : array or dict, optional
            The number of training examples in each class.
        label_base : int, optional
            The label of the first column, which is 1 for labels from R or MATLAB.
        axes : str, optional
            Another order of the axes, such as "example,class,model". "example,model" means two classes,
            with a column for each model. An array that shows signs of another order is refused.
        **columns
            For tables, the options of `add_files` that name columns, such as `model_column`.

        Returns
        -------
        LogitStore
            A new store in memory.

        Examples
        --------
        >>> probs = {"a": [[0.9, 0.1], [0.2, 0.8]], "b": [[0.6, 0.4], [0.3, 0.7]]}
        >>> ed.LogitStore.from_arrays(probs, [0, 1]).models.index.tolist()
        ['a', 'b']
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
        """Make a store in memory from files of predictions.

        Parameters
        ----------
        paths : path or list of paths
            Files, folders or globs.
        split : str, optional
            The name of the split. The default is "test", or the splits that a table's `split` column names.
        **options
            The other options of `add_files`.

        Returns
        -------
        LogitStore
            A new store in memory.

        Examples
        --------
        >>> pd.DataFrame({"cat": [0.9, 0.2], "dog": [0.1, 0.8], "label": ["cat", "dog"]}).to_csv("net.csv")
        >>> ed.LogitStore.from_files("*.csv", split="val").classes
        ['cat', 'dog']
        """
        store = cls()
        store.add_files(paths, split=split, **options)
        return store

    @classmethod
    def from_xarray(cls, dataset: xr.Dataset | xr.DataArray, **options: Any) -> Self:
        """Make a store in memory from an xarray Dataset.

        Parameters
        ----------
        dataset : Dataset or DataArray
            It has `logits(model, example, class)`, and may have `labels(example)`. Coordinates give model
            names, example ids and class names. Other variables along `model` are meta columns, and those
            along `example` are example columns.
        **options
            The options of `from_arrays`, which override what the Dataset says.

        Returns
        -------
        LogitStore
            A new store in memory.

        Notes
        -----
        The labels that `to_xarray` writes follow their classes by name, so `dataset.sel({"class": order})`
        reorders the classes safely. Rename classes in a separate step. An example whose class was left out is
        an error. Labels from any other source are positions in the current order of the columns.

        Examples
        --------
        >>> dataset = ed.demo_store().to_xarray("val")
        >>> len(ed.LogitStore.from_xarray(dataset.isel(model=[0, 1])).models)
        2
        """
        arguments = xarray_arguments(dataset, options)
        arguments = {**display.positive_option(dataset, arguments["classes"]), **arguments}
        store = cls.from_arrays(**arguments)
        selecting.annotate(store._backend, store.splits[0], xarray_columns(dataset))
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
        """Make a store in memory from the probabilities of fitted scikit-learn classifiers.

        Parameters
        ----------
        estimators : classifier, list or dict
            The fitted classifiers. A forest or bagging classifier on its own gives its members. Columns
            follow each one's `classes_`, and a class that it never saw gets probability 0.
        X : array or DataFrame
            The examples to predict.
        y : array, optional
            Their true classes.
        split : str
            The name of the split.
        models : list of str, optional
            The models' names.
        meta : DataFrame or dict of columns, optional
            How each model was made, such as `{"seed": [0, 1]}`.
        classes : array, optional
            The names of the columns.
        positive_class : str, int or bool, optional
            The positive class of a binary task, which precision, recall and a single score column refer to.
        example_ids : array, optional
            The id of each row, by which other models are matched.
        train_counts : array or dict, optional
            The number of training examples in each class.

        Returns
        -------
        LogitStore
            A new store in memory.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.linear_model import LogisticRegression
        >>> X, y = load_iris(return_X_y=True)
        >>> fitted = LogisticRegression(max_iter=500).fit(X[::2], y[::2])
        >>> ed.LogitStore.from_estimators({"linear": fitted}, X[1::2], y[1::2]).classes
        ['0', '1', '2']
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
        """Add one model's scores on one split. Bad input leaves the store as it was.

        Parameters
        ----------
        name : str
            The model's name.
        logits : array or table
            Its scores, with a row for each example and a column for each class.
        labels : array or table, optional
            Column numbers, class names, booleans or one-hot rows. A split needs them only once.
        split : str, optional
            The split to add to. The default is "test", or the splits that a table's `split` column names.
        kind : str
            "logits", "probs" (at any scale), "log_probs", "percent", or "auto" to detect it.
        meta : dict, optional
            How the model was made, such as `{"loss": "focal", "seed": 0}`. None keeps its existing meta.
        classes, example_ids : array, optional
            The names of these columns and rows, by which they are put in the store's order.
        positive_class : str, int or bool, optional
            Which of two classes is the positive one. A store needs it only once.
        overwrite : bool
            Whether to replace logits that the model already has on this split.
        label_base : int, optional
            The label of the first column, which is 1 for labels from R or MATLAB.
        axes : str, optional
            Another order of the axes, such as "class,example".
        **columns
            For a table, the options of `add_files` that name columns, such as `score_columns`.

        Examples
        --------
        >>> store = ed.LogitStore()
        >>> store.add("net", [[2.0, -1.0], [-0.5, 1.5]], labels=[0, 1], split="val", meta={"seed": 0})
        >>> store.models["seed"].to_dict()
        {'net': 0}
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

        A model that the split already has with exactly these scores is skipped, so an interrupted call can be
        repeated to finish it.

        Parameters
        ----------
        paths : path or list of paths
            Files, folders or globs. A model is named after its file.
        split : str, optional
            The split to add to, which is "test" by default. A table with a `split` column fills each split
            that it names, or only this one if it is given.
        labels, classes, example_ids, train_counts : path or array, optional
            The true classes, the names of the columns, the ids of the rows, and the number of training
            examples in each class.
        pattern : str, optional
            A pattern such as "{loss}-seed{seed}", which reads meta columns out of file names. `{model}` in
            it sets the name.
        kind : str or dict
            "logits", "probs", "log_probs", "percent" or "auto", or a dict of these by model.
        models, meta : optional
            The models' names, and a DataFrame or a dict of columns that says how each was made.
        positive_class : str, int or bool, optional
            The positive class of a binary task, which precision, recall and a single score column refer to.
        overwrite : bool
            Whether to replace logits that a model already has on the split.
        label_base : int, optional
            The label of the first column, which is 1 for labels from R or MATLAB.
        key : str or int, optional
            The array, sheet or file that holds the scores. With a `*`, each match is a model.
        label_column, id_column : str or int, optional
            The column (a name, or a position from 0) or the array that holds them, or "" for none.
        score_columns : str, list or slice, optional
            Names or positions, or text such as "11-20" (both ends included) or "prob_*".
        model_column, split_column : str or int, optional
            The columns of a long table that tell its models and its splits apart, or "" for none. By
            default they are those headed `model`, `run`, `seed` or `epoch`, and `split`.
        group_column, weight_column, fold_column, example_columns : str or int, optional
            Columns or arrays that describe the examples, as in `annotate`. They may be in the files of
            scores or of labels, and each is also kept under its own heading.
        axes : str, optional
            The axes of a stacked array, such as "model,example,class" or "batch,example,class".
            "example,model" means two classes, with a column for each model.
        join, average : str, optional
            A field of `pattern`, such as "fold". Files that differ only in it are one model. `join` puts
            their rows end to end, as for out-of-fold predictions, and makes the field the split's folds.
            `average` takes the mean of their probabilities, as for each fold's model on the test set.
        header : bool, optional
            Whether the first row of a text file names the columns.
        encoding : str, optional
            The encoding of text files, such as "cp1252". The default is UTF-8.
        allow_pickle : bool
            Whether to load pickles, which can run any code.

        Examples
        --------
        >>> np.save("focal-seed3.npy", [[2.0, -1.0], [-0.5, 1.5]])
        >>> store = ed.LogitStore()
        >>> store.add_files("*.npy", labels=[0, 1], pattern="{loss}-seed{seed}")
        >>> store.models.to_dict("index")
        {'focal-seed3': {'loss': 'focal', 'seed': 3}}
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
        with files.advice_on_folds():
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
        """The class that precision, recall and similar metrics refer to, or None for more than two classes.

        It is the first of these that applies: the class given as `positive_class=`; the class that the first
        models' single columns of scores were for; the class named true, yes, positive or 1; the second class.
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
        """Add columns that describe a split's examples. Bad input changes nothing.

        Each argument has a value for each example: an array in the split's order, or a Series or dict by id.

        Parameters
        ----------
        split : str
            The split to annotate. Its other columns stay as they are.
        groups : optional
            Marks examples that are not independent, such as one patient's. Intervals and folds keep each
            group together.
        sample_weight : optional
            How much each example counts in every mean and fit. A weight is 0 or more.
        folds : optional
            The folds that all cross-validation uses.
        **columns
            Any other columns, for `per=` and `sel(example=...)`. They may hold text, numbers, booleans or
            dates, and may have missing values. Names that results use, such as `label`, are refused.

        Notes
        -----
        A Series or dict may cover other examples too. A Series with the default index 0, 1, 2, ... is taken
        by position if the split has no ids, and is refused if it has other ids. The rows of joined folds are
        in fold order, which is not that of the training table.

        Examples
        --------
        >>> store = ed.demo_store()
        >>> store.annotate("val", site=np.repeat(["north", "south"], 1000))
        >>> store.examples("val").columns.tolist()
        ['label', 'site']
        """
        backend = self._writable_backend()
        check_name("split", split, self.splits)
        special = {GROUPS: groups, SAMPLE_WEIGHT: sample_weight, OWN_FOLDS: folds}
        selecting.annotate(backend, split, special | columns)

    def drop_columns(self, split: str, names: str | Iterable[str]) -> None:
        """Remove columns that describe a split's examples.

        Parameters
        ----------
        split : str
            The split that has them.
        names : str or list of str
            The columns to remove, such as "sample_weight".

        Examples
        --------
        >>> store = ed.demo_store()
        >>> store.annotate("val", sample_weight=np.ones(2000))
        >>> store.drop_columns("val", "sample_weight")
        >>> store.examples("val").columns.tolist()
        ['label']
        """
        backend = self._writable_backend()
        check_name("split", split, self.splits)
        known = backend.columns(split)
        backend.set_columns(split, dict.fromkeys(checked_names("example column", names, known)))

    def examples(self, split: str) -> pd.DataFrame:
        """Return a table of a split's examples.

        Parameters
        ----------
        split : str
            The name of the split.

        Returns
        -------
        DataFrame
            The `label` and the columns from `annotate`, indexed by example id.

        Examples
        --------
        >>> ed.demo_store().examples("val").shape
        (2000, 1)
        """
        return selecting.example_table(self._split_data(split), self._label_names())

    def sel(
        self,
        model: str | Iterable[str] | None = None,
        split: str | Iterable[str] | None = None,
        *,
        example: Any = None,
        **meta: Any,
    ) -> Self:
        """Select some models, splits and examples, without copying any logits.

        Parameters
        ----------
        model, split : str or list of str, optional
            The names to keep.
        example : list, boolean array or dict, optional
            A list of ids, which are kept in that order; a mask over one split; or a dict of column (or
            "label") to the values to keep, in which None matches a missing value. If a split has no ids,
            give its row numbers. A split that has none of the examples is left out.
        **meta
            The value, or the list of values, to keep in a meta column.

        Returns
        -------
        LogitStore
            A read-only view.

        Examples
        --------
        >>> ed.demo_store().sel(loss="erm", seed=[0, 1]).models.index.tolist()
        ['erm-seed0', 'erm-seed1']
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
        """Cut a split in two, so that `val` becomes `val-fit` and `val-held`.

        A recipe is then chosen on `val-fit`, and its thresholds are fitted on `val-held`.

        Parameters
        ----------
        split : str
            The split to cut.
        share : float
            The share to hold out. If the split has groups, whole groups are drawn at random. Otherwise it
            is the last block of each class's rows, so that rows in order of site or time stay together.
            Rows that are sorted by a model's score are drawn at random.
        seed : int
            The seed that determines which groups, or which block of rows, are held out.

        Returns
        -------
        LogitStore
            A read-only view.

        Examples
        --------
        >>> ed.demo_store().hold_out("val").splits
        ['val-fit', 'val-held', 'test', 'noisy']
        """
        parts = selecting.cut_in_two(self._backend, self.splits, self._split_data(split), share, seed)
        return self._over(parts, (self._names, list(parts.splits)))

    def to_xarray(self, split: str) -> xr.Dataset:
        """Copy one split to an xarray Dataset.

        Parameters
        ----------
        split : str
            The name of the split.

        Returns
        -------
        Dataset
            `logits(model, example, class)` of the models that have the split, and `labels(example)`.

        Examples
        --------
        >>> ed.demo_store().to_xarray("val")["logits"].shape
        (15, 2000, 10)
        """
        axes = self._backend.axes(None)
        return display.to_dataset(self._split_data(split), self.models, axes, self.train_counts)

    def save(self, path: PathLike) -> None:
        """Copy the store, or this view of it, to disk.

        Parameters
        ----------
        path : path
            A new folder, or a new single file if it ends in .h5 or .nc.

        Examples
        --------
        >>> ed.demo_store().sel(seed=0, split="val").save("zoo.h5")
        >>> len(ed.open_store("zoo.h5").models)
        3
        """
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
        """Return the classes as the user knows them: by name, or by label if those do not count from 0."""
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
    """Open a store on disk, without reading its logits.

    Parameters
    ----------
    path : path
        A folder, or a single .h5 or .nc file.
    mode : {"r", "a"}
        "r" reads the store. "a" creates or extends a folder, which several jobs may do at once.

    Returns
    -------
    LogitStore
        The store, whose logits are read when an analysis needs them.

    Examples
    --------
    >>> ed.open_store("zoo", mode="a").add("net", [[2.0, -1.0], [-0.5, 1.5]], labels=[0, 1])
    >>> ed.open_store("zoo").splits
    ['test']
    """
    check_name("mode", mode, ["r", "a"])
    return LogitStore._over(open_backend(path, writable=mode == "a"))
