"""Read objects in memory, such as arrays, tables, lists of batches and xarray Datasets."""

import json
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.companions import LabelsFile, labels_in_memory
from ensemble_diag.readers.containers import are_examples, container_predictions
from ensemble_diag.readers.example_columns import has_column, is_column_name
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.lazy_arrays import find_arrays
from ensemble_diag.readers.long_tables import pivot
from ensemble_diag.readers.merging import align_labels, align_labels_to_ids, with_companions
from ensemble_diag.readers.roles import column_models, table_predictions
from ensemble_diag.readers.tables import are_records, as_pandas, as_table, index_ids, is_default_index
from ensemble_diag.records import COLUMN_ROLES, ID_NAME, Axes, Predictions
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.scores.conversion import check_kind
from ensemble_diag.validation.axes import by_example, check_axes, check_models_come_first
from ensemble_diag.validation.labels import category_order, warn_of_renaming
from ensemble_diag.validation.meta import check_limits, is_named, meta_rows, model_names

DIMENSIONS = ("model", "example", "class")
LABEL_CLASSES = "classes"  # This attribute of a Dataset's labels lists, as JSON, the classes that they index.


def array_predictions(
    shared: Predictions, models: Any, layout: FileLayout, n_columns: Mapping[str, int | None] | None = None
) -> list[Predictions]:
    """Divide the scores and meta in `shared` by model. Its other options apply to all.

    `n_columns` gives each model's number of score columns, where a recipe knows them.
    """
    scores, order = shared.scores, layout.axis_names
    table = as_table(scores) if order in ([], ["example", "model"]) else None
    if table is not None and (found := _models_of_table(replace(shared, scores=table), models, layout)):
        return found
    if isinstance(scores, Mapping):
        if models is not None:
            raise ValueError(f"The keys of the dict already name the models. Leave out {option('models')}.")
        if "model" in order[1:]:
            raise ValueError(
                f"The dict has an entry for each model, so {option('axes')} needs only the axes of an entry."
            )
        models, arrays = list(scores), _divide_by_model(tuple(scores.values()))
    elif order:
        arrays = _divide_by_axes(scores, order)
    else:
        arrays = _divide_by_model(scores)
        check_models_come_first(scores, shared.labels, named=models is not None or shared.meta is not None)
    if models is None:
        models = _names_in_meta(shared.meta)
    names = [f"model{n}" for n in range(len(arrays))] if models is None else model_names(models, len(arrays))
    _check_row_numbers(arrays, names)
    check_kind(shared.kind, names)
    shared = replace(shared, among_others=len(names) > 1)
    return [
        part
        for name, array, meta in zip(names, arrays, meta_rows(shared.meta, names), strict=True)
        for part in read_object(
            replace(shared, name=name, scores=array, meta=meta, n_columns=(n_columns or {}).get(name)), layout
        )
    ]


def _models_of_table(shared: Predictions, models: Any, layout: FileLayout) -> list[Predictions]:
    """Read the models in the keys or the columns of one table. Return none if it has neither."""
    if layout.axis_names:
        tables = _table_parts(replace(shared, classes=None), layout)
        columns = (each for table in tables for each in column_models(table))
        parts = [replace(each, classes=shared.classes, axes_given=True) for each in columns]
    elif layout.has_key_options or any(
        map(layout.may_be_key, [*shared.scores.columns, *shared.scores.index.names])
    ):
        parts = _table_parts(shared, layout)
    else:
        return []
    own = list(dict.fromkeys(each.part.name for each in parts))
    if models is None and not parts[0].part.names_itself:
        models = _names_in_meta(shared.meta)
    if models is None:
        names = [name if name and not name.isdigit() else f"model{name or 0}" for name in own]
    else:
        names = model_names(models, len(own))
    check_kind(shared.kind, names)
    named = dict(zip(own, zip(names, meta_rows(shared.meta, names), strict=True), strict=True))
    return [
        replace(each, name=name, meta=(each.part.meta | (meta or {})) or None, among_others=len(own) > 1)
        for each in parts
        for name, meta in [named[each.part.name]]
    ]


def _names_in_meta(meta: Any) -> pd.Index | None:
    """Return the index of a table of meta, if it holds names."""
    return meta.index if isinstance(meta, pd.DataFrame) and is_named(meta) else None


def read_object(model: Predictions, layout: FileLayout) -> list[Predictions]:
    """Read one named array or table. A long table gives a model for each key, named after both."""
    found = []
    for each in _table_parts(_with_axes(model, layout.axis_names), replace(layout, axes=None)):
        part = each.part
        meta = part.meta | dict({} if model.meta is None else model.meta) if part.meta else model.meta
        name = part.full_name(model.name, may_stand_alone=False)
        found.append(replace(each, name=name, kind=model.own_kind if part.name else model.kind, meta=meta))
    return found


def _with_axes(model: Predictions, order: list[str]) -> Predictions:
    """Rearrange one model's scores to (example, class), following `axes=`."""
    if not order:
        return model
    if [axis for axis in order if axis != "model"] in (["example", "class"], ["example"]):
        return replace(model, axes_given=True)
    if order[:2] == ["batch", "example"] and isinstance(model.scores, list | tuple):
        return _joined_batches(replace(model, axes_given=True), repr(model.name))
    where = f"The array of {model.name!r}"
    if (table := as_table(model.scores)) is not None and order[-2:] == ["class", "example"]:
        return replace(model, scores=table.T, axes_given=True)
    return replace(model, scores=by_example(as_array(model.scores, where), order, where), axes_given=True)


def _divide_by_axes(scores: Any, order: list[str]) -> list[Any]:
    """Divide scores into one array for each model, following `axes=`."""
    listed = isinstance(scores, list | tuple)
    if "model" not in order:  # The axes are those of one model, or of each model in a list.
        several = listed and len(scores) > 0 and _depth(scores[0]) == len(order)
        return list(scores) if several else [scores]
    if listed and order[0] == "model":
        return list(scores)
    values = as_array(scores, "The logits")
    check_axes(values.shape, order, "The array of logits")
    check_limits("The input", models=values.shape[order.index("model")])
    return list(np.moveaxis(values, order.index("model"), 0))


def _depth(scores: Any) -> int:
    """Count the axes of an array, or of nested lists that may be ragged. A tuple is one batch's outputs."""
    return 1 + _depth(scores[0]) if isinstance(scores, list) and scores else len(getattr(scores, "shape", ()))


def _check_row_numbers(arrays: list[Any], names: list[str]) -> None:
    """Refuse a shuffled row index beside a default one, which gives no ids to align it with."""
    numbered = {
        name: table.index.is_monotonic_increasing
        for name, table in zip(names, arrays, strict=True)
        if isinstance(table, pd.DataFrame | pd.Series) and _is_row_numbering(table.index)
    }
    if len(set(numbered.values())) > 1:
        shuffled = [name for name, in_order in numbered.items() if not in_order]
        raise ValueError(
            f"The index of {listing(shuffled)} numbers the rows in another order than the other tables do. "
            "Use .sort_index() if the index tells which row is which, or .reset_index(drop=True) if the rows "
            "already line up."
        )


def _is_row_numbering(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and index.sort_values().equals(pd.RangeIndex(len(index)))


def _divide_by_model(scores: Any) -> list[Any]:
    """Divide scores with no declared axes into one array for each model."""
    expected = "Give a (model, example, class) array, or a list or dict of (example, class) arrays"
    if isinstance(scores, xr.DataArray | xr.Dataset):
        raise ValueError(
            "Pass labelled arrays to LogitStore.from_xarray, which follows their dimension names."
        )
    first = scores[0] if isinstance(scores, list) and scores else None
    if _is_prediction_output(scores) or isinstance(first, Mapping):
        return [scores]
    if isinstance(first, list) and all(map(np.isscalar, first[:1])):
        raise ValueError(
            f"The logits are a list of lists of numbers. {expected}; for one model, [logits]. "
            "For one-column binary scores, make each model's column an array."
        )
    if hasattr(scores, "shape") and len(scores.shape) != 3:
        raise ValueError(
            f"The logits have shape {tuple(scores.shape)}. {expected}; for one model, [logits]. For two "
            f"classes and a column for each model, pass {option('axes', 'example,model')}; for a row, "
            f"{option('axes', 'model,example')}."
        )
    if isinstance(scores, str) or not isinstance(scores, Iterable):
        raise ValueError(f"The logits are a {type(scores).__name__}. {expected}. Files go to from_files.")
    if isinstance(scores, Sized):
        check_limits("The input", models=len(scores))
    return list(scores)


# Objects that hold more than scores: tables, lists of batches, and what a Hugging Face trainer predicts.


def _is_prediction_output(given: Any) -> bool:
    """Return whether this is the output of a Hugging Face `Trainer.predict`."""
    return isinstance(given, tuple) and hasattr(given, "predictions") and hasattr(given, "label_ids")


def _table_parts(given: Predictions, layout: FileLayout) -> list[Predictions]:
    """Read scores or labels that are a table as their file would be read, with a part for each key."""
    where = "The DataFrame" if given.name is None else f"The DataFrame of {given.name!r}"
    scores, labels = given.scores, labels_in_memory(given.labels, layout)
    if isinstance(scores, list | tuple) and scores and all(isinstance(each, pd.DataFrame) for each in scores):
        scores = _joined_batches(given, where).scores
    elif isinstance(scores, list) and all(isinstance(each, list) and are_records(each) for each in scores):
        scores = _joined_records(scores, repr(given.name))
    if (frame := as_table(scores)) is not None:
        given = replace(given, labels=as_pandas(labels), example_ids=as_pandas(given.example_ids))
        models = _frame_parts(frame, given, layout, where)
    elif named := [column for column in (layout.score_columns, layout.model_column) if column is not None]:
        raise ValueError(
            f"The scores of {given.name!r} are not a table, so they have no column {named[0]!r}."
        )
    elif isinstance(labels, LabelsFile):
        model = unpack_objects(replace(given, labels=None), repr(given.name))
        given = replace(given, labels=labels, example_ids=None, classes=None)
        models = [with_companions(model, given, layout, f"The array of {given.name!r}")]
    else:
        return [given]
    return [part for model in models for part in pivot(model, layout.split)]


def _frame_parts(
    frame: pd.DataFrame, given: Predictions, layout: FileLayout, where: str
) -> list[Predictions]:
    """Read a DataFrame of scores, and add the labels and ids that were given separately."""
    if isinstance(given.labels, LabelsFile):
        layout = layout.keeping_columns(
            lambda column: has_column(frame, column) or column not in given.labels.columns
        )
        if layout.label_column and not has_column(frame, layout.label_column):
            layout = replace(layout, label_column=None)
    try:
        parts = table_predictions(frame, where, layout, given.n_columns)
    except ValueError as error:
        advice = " A recipe takes no such options, so pass it only the ids and the scores."
        raise ValueError(f"{error}{advice if given.n_columns and '=' in str(error) else ''}") from None
    has_id_column = "id" in parts[0].provenance[COLUMN_ROLES]
    if given.example_ids is not None and not has_id_column:  # The caller's ids override an index.
        parts = [replace(part, example_ids=None) for part in parts]
    if isinstance(given.labels, pd.Series) and given.labels.index.equals(frame.index):
        given = replace(given, labels=given.labels.array)
    if not is_default_index(frame.index) and (parts[0].part.rows is None or frame.index.is_unique):
        given = align_labels(given, frame.index)
    return [with_companions(part, given, layout, where) for part in parts]


def unpack_objects(given: Predictions, owner: str, *, axes: Axes | None = None) -> Predictions:
    """Move what the given objects carry, such as an index or a trainer's labels, into separate fields."""
    axes = axes or Axes()
    if _is_prediction_output(given.scores):
        given = _from_prediction_output(given, owner)
    fields = ("scores", "labels", "example_ids")
    given = replace(given, **{field: as_pandas(getattr(given, field)) for field in fields})
    is_list_in_memory = isinstance(given.scores, list | tuple) and "source" not in given.provenance
    if is_list_in_memory and _are_batches(given, axes):
        given = _joined_batches(given, owner, axes.n_examples)
    if given.classes is None:
        given = replace(given, categories=category_order(given.labels) or given.categories)
    if isinstance(given.scores, pd.Series):
        given = _from_series(given.scores, given)
    return align_labels_to_ids(given)


def _joined_records(batches: list[list[Any]], owner: str) -> list[Any]:
    """Concatenate batches of records."""
    records = [record for batch in batches for record in batch]
    if records and records[0].keys() == {"label", "score"} and isinstance(records[0]["label"], str):
        raise ValueError(
            f"The scores of {owner} seem to have a record for each class, as a Hugging Face pipeline gives. "
            "Make one record of each row, with {each['label']: each['score'] for each in row}."
        )
    return records


def _are_batches(given: Predictions, axes: Axes) -> bool:
    """Return whether a list holds the outputs for batches, rather than a row of scores for each example."""
    items = given.scores
    first = find_arrays(items[0]) if items and not given.axes_given else {}
    if not first or not all(isinstance(item, Sized) for item in items):
        return False
    if list(first) != [""] or first[""].shape[1:]:
        return True
    if (axes.n_classes or 0) > 2:  # Only binary scores can come in batches that are vectors.
        return False
    lengths, n_rows = [len(item) for item in items], _n_labels(given) or axes.n_examples
    if n_rows is not None:
        return n_rows == sum(lengths) > len(items)
    return hasattr(items[0], "shape") and len(set(lengths)) > 1 and not are_examples(lengths, None)


def _n_labels(given: Predictions) -> int | None:
    """Count the labels, which may be in batches too."""
    return next((entry.shape[0] for entry in find_arrays(given.labels).values()), None)


def _joined_batches(given: Predictions, owner: str, n_rows: int | None = None) -> Predictions:
    """Join one model's list of batches end to end, as if it had been read from a file."""
    if all(isinstance(batch, pd.DataFrame | pd.Series) for batch in given.scores):
        counting = all(is_default_index(batch.index) for batch in given.scores)
        return replace(given, scores=pd.concat(given.scores, ignore_index=counting))
    where, entries = f"The list of {owner}", find_arrays(given.scores, as_pieces=True)
    if not all(entry.pieces for entry in entries.values()):
        raise ValueError(
            f"{where} holds batches that differ in their keys, columns or types. Give all the same form."
        )
    if isinstance(labels := given.labels, list) and len(labels) == len(given.scores) and np.ndim(labels[0]):
        given = replace(given, labels=np.concatenate([as_array(each, "The labels") for each in labels]))
    n_rows = next((each.shape[0] for each in entries.values()), None) if given.axes_given else n_rows
    found = next(container_predictions(where, entries, FileLayout(), _n_labels(given) or n_rows))
    return replace(with_companions(found, given, FileLayout(), where), provenance=given.provenance)


def _from_series(scores: pd.Series, given: Predictions) -> Predictions:
    """Take the ids from a Series' index, and the heading of its scores from its name."""
    if given.example_ids is None and (ids := index_ids(scores)) is not None:
        given = replace(given, example_ids=pd.Index(ids, name=scores.index.name))
    if len(scores) and isinstance(scores.iloc[0], list | np.ndarray):
        return replace(given, scores=scores.tolist())
    return replace(given, column_name=None if scores.name is None else str(scores.name))


def _from_prediction_output(given: Predictions, owner: str) -> Predictions:
    """Take the scores and labels from a trainer's output, and check any labels given beside it."""
    scores, labels = given.scores.predictions, given.scores.label_ids
    scores = scores[0] if isinstance(scores, tuple) else scores  # Hidden states may follow the logits.
    if given.labels is None or labels is None:
        return replace(given, scores=scores, labels=given.labels if labels is None else labels)
    stated = as_array(given.labels, f"The labels of {owner}")
    if stated.dtype.kind != "U" and stated.shape == np.shape(labels):
        different = (stated - (given.label_base or 0) != labels).reshape(len(stated), -1).any(axis=1)
        if different.any():
            raise ValueError(
                f"The label_ids of {owner} differ from {option('labels')} in {count_rows(different)}. If the "
                f"rows are in another order, give {option('example_ids')}; to use {option('labels')} as they "
                "are, pass only .predictions."
            )
    return replace(given, scores=scores)


# xarray Datasets.


def xarray_arguments(given: xr.Dataset | xr.DataArray, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `from_arrays` for a labelled array. Those in `options` take precedence."""
    if not isinstance(given, xr.Dataset | xr.DataArray):
        raise ValueError(f"Expected an xarray Dataset or DataArray, not a {type(given).__name__}.")
    dataset = given.to_dataset(name="logits") if isinstance(given, xr.DataArray) else given
    if "logits" not in dataset:
        raise ValueError(
            "The Dataset needs a variable logits(model, example, class), "
            f"but has {listing(dataset.data_vars) or 'no variables'}."
        )
    logits = dataset["logits"]
    if set(logits.dims) != set(DIMENSIONS):
        raise ValueError(
            f"The logits need the dimensions {listing(DIMENSIONS)}, but have {listing(logits.dims)}. "
            "Use .rename() or .expand_dims()."
        )
    along_models = {name: values for name, values in dataset.variables.items() if values.dims == ("model",)}
    names = along_models.pop("model", None)
    classes = _values(dataset, "class", "class")
    if classes is not None and options.get("classes") is not None:
        own, new = (as_array(each, "The class names").astype(str) for each in (classes, options["classes"]))
        warn_of_renaming(
            own.tolist(), new.ravel().tolist(), "To reorder them, pass dataset.sel({'class': order})."
        )
    return {
        "logits": logits.transpose(*DIMENSIONS).to_numpy(),
        "axes": DIMENSIONS,
        "kind": logits.attrs.get("kind", "auto"),
        "split": dataset.attrs.get("split", "test"),
        "models": None if names is None else [str(name) for name in names.to_numpy()],
        "meta": {name: values.to_numpy() for name, values in along_models.items()},
        "classes": classes,
        "example_ids": _ids(dataset),
        "train_counts": _values(dataset, "train_counts", "class"),
        **_labels(dataset, replaced="labels" in options),
        **options,
    }


def xarray_columns(given: xr.Dataset | xr.DataArray) -> dict[str, np.ndarray]:
    """Return the variables that describe examples."""
    variables = given.variables if isinstance(given, xr.Dataset) else given.coords.variables
    return {
        str(name): values.to_numpy()
        for name, values in variables.items()
        if values.dims == ("example",) and is_column_name(name)
    }


def _values(dataset: xr.Dataset, name: str, dimension: str) -> np.ndarray | None:
    if name not in dataset.variables:
        return None
    if dataset[name].dims != (dimension,):
        raise ValueError(f"{name!r} needs the one dimension {dimension!r}, but has {dataset[name].dims}.")
    return dataset[name].to_numpy()


def _ids(dataset: xr.Dataset) -> Any:
    ids = _values(dataset, "example", "example")
    name = None if ids is None else dataset["example"].attrs.get(ID_NAME)
    return pd.Index(ids, name=name) if name else ids


def _labels(dataset: xr.Dataset, *, replaced: bool) -> dict[str, Any]:
    """Return the arguments that give a Dataset's labels. `replaced` is true if an option overrides them."""
    if "labels" not in dataset.variables:
        return {}
    if set(dataset["labels"].dims) == {"example", "class"}:
        return {"labels": dataset["labels"].transpose("example", "class").to_numpy()}
    base = dataset["labels"].attrs.get("label_base")
    labels = _values(dataset, "labels", "example")
    return {"labels": labels if replaced else _renumbered_labels(dataset, labels), "label_base": base}


def _renumbered_labels(dataset: xr.Dataset, labels: Any) -> Any:
    """Renumber labels from `to_xarray` to follow the Dataset's classes, which may have been reordered."""
    try:
        counted = list(json.loads(dataset["labels"].attrs[LABEL_CLASSES]))
    except (KeyError, TypeError, ValueError):  # The labels did not come from `to_xarray`.
        return labels
    now = pd.Index(dataset["class"].to_numpy().astype(str))
    if labels.dtype.kind not in "iuf" or not now.is_unique or not now.isin(counted).all():
        return labels  # Renamed classes keep their positions.
    positions = pd.Index(pd.Index(counted).get_indexer(now)).get_indexer(labels)
    if (lost := (positions < 0) & ~np.isnan(labels)).any():
        raise ValueError(
            f"The Dataset's labels are of a class that it does not have in {count_rows(lost)}. Keep every "
            "class, or drop those rows first."
        )
    return np.where(positions < 0, labels, positions)
