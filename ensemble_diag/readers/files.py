"""Read files and folders into one `Predictions` for each model and split, one model at a time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.readers.companions import LabelsFile, labels_in_memory, read_ids, read_labels, read_list
from ensemble_diag.readers.containers import (
    companion_files,
    container_parts,
    container_predictions,
    scores_file,
)
from ensemble_diag.readers.example_columns import has_column, is_position
from ensemble_diag.readers.file_names import ModelFiles, Naming, find_files, fold_advice, missing_folds
from ensemble_diag.readers.folds import join_folds
from ensemble_diag.readers.formats import Contents, opened
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.lazy_arrays import LazyArray
from ensemble_diag.readers.long_tables import keys_of_arrays, pivot
from ensemble_diag.readers.merging import typed_labels, with_companions
from ensemble_diag.readers.roles import column_models, table_predictions
from ensemble_diag.records import AVERAGED, Meta, PathLike, Predictions, TablePart
from ensemble_diag.scores.conversion import check_kind
from ensemble_diag.validation.ids import OtherRowsError
from ensemble_diag.validation.meta import check_limits, counts_by_name, meta_rows, model_names

_READERS = {"labels": read_labels, "example_ids": read_ids, "classes": read_list, "train_counts": read_list}

# This maps the name of each model within a source to its full name and its meta.
_ModelNames = dict[str, tuple[str, Meta]]


class FilePredictions:
    """An iterable over the models in some files or folders.

    `shared` holds the options that apply to every model. If `only` is given, just the models that it names
    are read. It maps each name to the model's number of score columns, or to None if that is unknown.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        shared: Predictions,
        layout: FileLayout,
        naming: Naming,
        *,
        train_counts: Any = None,
        only: Mapping[str, int | None] | None = None,
    ) -> None:
        options = vars(shared) | {"train_counts": train_counts}
        given_as_files = [name for name in _READERS if isinstance(options[name], str | os.PathLike)]
        self.companions = {name: _one_file(options[name], name) for name in given_as_files}
        found = find_files(paths)  # A glob such as "*.npy" may find the labels too.
        files = [path for path in found if not any(map(path.samefile, self.companions.values()))] or found[:1]
        if only is not None and naming.models is None:
            files = list(filter(naming.matches, files)) or files  # If none matches, the error comes later.
        self.layout, self.naming, self.only = layout, naming, only
        self.fold_advice = fold_advice(files, naming)
        self.sources = naming.sources(files)
        self.missing_folds = missing_folds(self.sources, naming)
        if naming.average and self.missing_folds:
            warn(f"{self.missing_folds} It is the average of those that it has.")
        self._found_elsewhere: dict[str, bool] = {}
        loaded = self._loaded = _read_companions(self.companions, layout)
        loaded["labels"] = labels_in_memory(loaded.get("labels", shared.labels), layout)
        self.train_counts = typed_labels(loaded.pop("train_counts", train_counts), None, None)
        self.shared = replace(shared, axes_given=bool(layout.axis_names), **loaded)
        # Only a table's keys show that it holds several models, so reading it twice is the last resort.
        try:
            self.members = self._names_and_meta(shared, look_inside=layout.has_many_models)
            is_settled = set(only or ()) <= set(self.names)
        except ValueError:
            is_settled = False
        if not is_settled:
            self.members = self._names_and_meta(shared, look_inside=True)
        self.shared = replace(self.shared, among_others=len(self.names) > 1)
        self.train_counts = counts_by_name(self.train_counts, self.shared.classes)

    @classmethod
    def of(
        cls,
        paths: PathLike | Iterable[PathLike],
        options: dict[str, Any],
        only: Mapping[str, int | None] | None = None,
    ) -> Self:
        """Build the reader from a dict with the options of `add_files`."""
        shared, layout, naming = (
            {each.name: options[each.name] for each in fields(part) if each.name in options}
            for part in (Predictions, FileLayout, Naming)
        )
        given, counts = Predictions(None, None, **shared), options.get("train_counts")
        return cls(paths, given, FileLayout(**layout), Naming(**naming), train_counts=counts, only=only)

    @contextmanager
    def advice_on_folds(self) -> Iterator[None]:
        """Add what the file names suggest about folds to any error about rows that do not match."""
        try:
            yield
        except OtherRowsError as error:
            raise ValueError(f"{error} {self.fold_advice or self.missing_folds}".strip()) from None

    @property
    def names(self) -> list[str]:
        return [name for members in self.members for name, _ in members.values()]

    def __iter__(self) -> Iterator[Predictions]:
        unchecked = bool(self.fold_advice) and self.naming.models is None and self.shared.labels is None
        for source, members in zip(self.sources, self.members, strict=True):
            names = [name for name, _ in members.values()]
            if self.only is not None and not any(name in self.only for name in names):
                continue
            n_columns = self.only.get(names[0]) if self.only and not self.layout.axes else None
            readers = {fold: self._read(file, n_columns) for fold, file in source.files.items()}
            while models := self._next_models(readers, source, members):
                if unchecked and models[0].example_ids is None:
                    warn(f"Each file was taken for a model of the same examples. {self.fold_advice}")
                    unchecked = False
                yield from (model for model in models if self.only is None or model.name in self.only)
                del models  # Free the memory before the next model is read.

    def _next_models(
        self, readers: dict[str, Iterator[Predictions]], source: ModelFiles, members: _ModelNames
    ) -> list[Predictions]:
        """Read a source's next model from the file of each fold. Its labels may divide it into splits."""
        by_fold = {fold: model for fold, reader in readers.items() if (model := next(reader, None))}
        if not by_fold:
            return []
        parts = {(each.part.name, each.part.split) for each in by_fold.values()}
        if len(by_fold) < len(readers) or len(parts) > 1:
            files = listing(source.files.values())
            raise ValueError(f"The files {files} hold different models or splits. Each needs the same ones.")
        part = next(iter(by_fold.values())).part
        name, meta = members.get(part.name) or members[""]
        if part.name not in members:
            alone = self._names_may_stand_alone and self.naming.models is None
            name = part.full_name(name, may_stand_alone=alone)
        labelled = bool(self.naming.join) and all(each.labels is not None for each in by_fold.values())
        folds = [join_folds(by_fold)] if self.naming.join else by_fold.values()
        by_split = zip(*(pivot(self._with_shared(fold), self.layout.split) for fold in folds), strict=False)
        return [
            replace(
                first,
                name=name,
                meta=(part.meta | (meta or {})) or None,
                among_others=first.among_others or bool(part.name),
                labelled_by_fold=labelled,
                averaged=tuple(others),
                provenance=first.provenance | ({AVERAGED: len(by_fold)} if self.naming.average else {}),
            )
            for first, *others in by_split
        ]

    def _with_shared(self, model: Predictions) -> Predictions:
        """Add the labels, ids and class names that apply to every model."""
        model = _with_given(self.shared, self.layout, model)
        return replace(model, labels=typed_labels(model.labels, model.classes, model.label_base))

    @property
    def _names_may_stand_alone(self) -> bool:
        """Whether a model's name within its file is enough, without the name of the file."""
        return len(self.sources) == 1 or self.layout.has_key_options

    def _read(self, path: Path, n_columns: int | None = None) -> Iterator[Predictions]:
        """Yield the models in one file or in one model's folder."""
        file, layout = scores_file(path, self.layout)
        own = self._folder_companions(path, file, layout)
        with opened(file, layout) as contents:
            layout = self._layout_for_file(layout, contents, own.labels)
            if isinstance(contents, pd.DataFrame):
                in_order = bool(self.naming.fold_field)
                models = iter(_table_models(file, contents, layout, n_columns, in_order=in_order))
            else:
                n_labels = _count(own.labels) or _count(self.shared.labels)
                models = _array_models(file, contents, layout, n_labels)
            # Unlike a loop, `map` does not hold on to one model while the next is read.
            yield from map(partial(_with_given, own, layout), models)

    def _folder_companions(self, path: Path, file: Path, layout: FileLayout) -> Predictions:
        """Read the labels, ids and class names in a model's folder, unless options name those files."""
        beside = companion_files(path, file, layout).items()
        own = {role: each for role, each in beside if not any(map(each.samefile, self.companions.values()))}
        ids = None if self.naming.join else self.shared.example_ids
        loaded: dict[str, Any] = {"example_ids": ids, **_read_companions(own, layout)}
        return Predictions(None, None, **loaded)

    def _layout_for_file(self, layout: FileLayout, contents: Contents, own_labels: Any = None) -> FileLayout:
        """Drop from the options any column name that is meant for other files than this one."""
        for field, companion in (("label_column", "labels"), ("id_column", "example_ids")):
            column = getattr(layout, field)
            if column in (None, "") or has_column(contents, column):
                continue
            if (companion in self.companions and not is_position(column)) or self._some_file_has(column):
                layout = replace(layout, **{field: None})  # type: ignore[arg-type]
        files = [each for each in (own_labels, self._loaded.get("labels")) if isinstance(each, LabelsFile)]
        beside = [column for file in files for column in file.columns]
        # A column that no file has is kept, so that the error lists this file's columns.
        return layout.keeping_columns(
            lambda column: (
                has_column(contents, column) or not (column in beside or self._some_file_has(column))
            )
        )

    def _some_file_has(self, column: Any) -> bool:
        def has(path: Path) -> bool:
            with opened(*scores_file(path, self.layout)) as contents:
                return has_column(contents, column)

        if column not in self._found_elsewhere:
            paths = (path for source in self.sources for path in source.files.values())
            self._found_elsewhere[column] = any(map(has, paths))
        return self._found_elsewhere[column]

    def _names_and_meta(self, shared: Predictions, *, look_inside: bool) -> list[_ModelNames]:
        """Name the models of each source. Without `look_inside`, each source is taken to hold one."""
        parts = [self._parts(source) if look_inside else [TablePart()] for source in self.sources]
        owners = [(at, part) for at, own in enumerate(parts) for part in own]
        check_limits("The input", models=len(owners))
        if self.naming.models is None:
            alone = self._names_may_stand_alone
            names = [part.full_name(self.sources[at].name, may_stand_alone=alone) for at, part in owners]
        else:
            names = model_names(self.naming.models, len(owners))
        _check_names_differ(names, [self.sources[at] for at, _ in owners], self.fold_advice, self.naming)
        check_kind(shared.kind, dict.fromkeys([*names, *(self.only or ())]))
        members: list[_ModelNames] = [{} for _ in self.sources]
        for (at, part), name, extra in zip(owners, names, meta_rows(shared.meta, names), strict=True):
            members[at][part.name] = name, self.sources[at].meta | (extra or {})
        return members

    def _parts(self, source: ModelFiles) -> list[TablePart]:
        """List the models in a source's first file."""
        path = next(iter(source.files.values()))
        try:
            file, layout = scores_file(path, self.layout)
            with opened(file, layout) as contents:
                if layout.has_many_models and not isinstance(contents, pd.DataFrame):
                    return container_parts(file, contents, layout)
            return list({model.part.name: model.part for model in self._read(path)}.values())
        except ValueError:
            if self.layout.has_many_models:
                raise
            return [TablePart()]  # The error is raised again if the file is needed.


def _with_given(given: Predictions, layout: FileLayout, model: Predictions) -> Predictions:
    return with_companions(model, given, layout, model.provenance["source"])


def _array_models(
    file: Path, entries: dict[str, LazyArray], layout: FileLayout, n_labels: int | None
) -> Iterator[Predictions]:
    """Read the models of a file of named arrays, which may have keys as a table does."""
    models = container_predictions(file, entries, layout, n_labels)
    for part in container_parts(file, entries, layout):
        model = replace(next(models), part=part)
        keys = keys_of_arrays(file, entries, layout, len(model.scores))
        yield from pivot(replace(model, extra_columns=model.extra_columns + keys), layout.split)
        del model


def _table_models(
    file: Path, frame: pd.DataFrame, layout: FileLayout, n_columns: int | None, *, in_order: bool
) -> list[Predictions]:
    """Read the models of a table. With `in_order` they are sorted, so that several folds' files line up."""
    axes = layout.axis_names
    if len(axes) > 2:
        raise ValueError(f"{file} is a table, with two axes. Give {option('axes')} two names or none.")
    source = {"source": str(file)}
    parts = table_predictions(frame, str(file), layout, n_columns)
    models = [replace(each, provenance=source | each.provenance) for each in parts]
    if axes[1:] == ["example"]:  # The table is transposed: its ids name the classes or the models.
        model = models[0]
        if headings := [each.heading for each in model.extra_columns] + list(model.part.keys):
            raise ValueError(
                f"The rows of {file} are not examples, so its {headings[0]!r} cannot describe them. Put that "
                f"in the file of {option('labels')}."
            )
        models = [Predictions(None, np.transpose(model.scores), classes=model.example_ids, provenance=source)]
    if in_order:
        models.sort(key=lambda model: (model.part.name, model.part.split or ""))
    return [each for model in models for each in column_models(model)] if "model" in axes else models


def _read_companions(files: dict[str, Path], layout: FileLayout) -> dict[str, Any]:
    return {name: _READERS[name](file, layout) for name, file in files.items()}


def _count(labels: Any) -> int | None:
    values = labels.values if isinstance(labels, LabelsFile) else labels
    return len(values) if isinstance(values, Sized) else None


def _check_names_differ(
    names: list[str], sources: list[ModelFiles], fold_advice: str, naming: Naming
) -> None:
    """Refuse files that would give two models the same name."""
    for name, count in Counter(names).most_common(1):
        if count > 1:
            alike = [each for each, other in zip(sources, names, strict=True) if other == name]
            files, pattern = [min(each.files.values()) for each in alike], naming.pattern or ""
            advice = fold_advice or (
                f"Name them with {option('models')}, or by their folders with a pattern such as "
                f"'{{model}}/{files[0].stem}'."
            )
            differ = alike[0].meta != alike[1].meta and naming.models is None
            if differ and "{model}" in pattern and "{method}" not in pattern and not fold_advice:
                advice = (
                    "{model} is a model's whole name. For a part of it, use any other word, which becomes a "
                    f"meta column: {option('pattern', pattern.replace('{model}', '{method}'))}."
                )
            raise ValueError(f"The files {listing(files)} would all be the model {name!r}. {advice}")


def _one_file(path: PathLike, name: str) -> Path:
    """Resolve the path or glob of the option `name` to exactly one file."""
    first, *others = find_files(path)
    if others:
        raise ValueError(
            f"{option(name)} names one file, but {str(path)!r} matches {listing([first, *others])}."
        )
    if first.is_dir():
        raise ValueError(f"{option(name)} names one file, but {first} is a folder.")
    return first
