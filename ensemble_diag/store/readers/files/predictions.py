"""From paths to one `Predictions` for each model, read one model at a time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.scores.declaring import check_kind
from ensemble_diag.store.readers.descriptions import has_column, is_position
from ensemble_diag.store.readers.files.companions import LabelsFile, read_ids, read_labels, read_list
from ensemble_diag.store.readers.files.containers import container_predictions, member_names
from ensemble_diag.store.readers.files.folders import files_beside, scores_file
from ensemble_diag.store.readers.files.folds import fold_advice, joined, missing_folds
from ensemble_diag.store.readers.files.formats import Contents, opened
from ensemble_diag.store.readers.files.names import Naming, Source, find_files
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.readers.tables.combining import combined, typed_labels
from ensemble_diag.store.readers.tables.roles import table_predictions
from ensemble_diag.store.records import AVERAGED, COUNTING_HEADER, GIVEN_LABELS, PathLike, Predictions
from ensemble_diag.store.validation.alignment import OtherRowsError
from ensemble_diag.store.validation.limits import check_limits
from ensemble_diag.store.validation.meta import counts_by_name, meta_rows, model_names

_READERS = {"labels": read_labels, "example_ids": read_ids, "classes": read_list, "train_counts": read_list}


class FilePredictions:
    """The models in some files or folders. `shared` holds the options that apply to all of them.

    With `only`, the files of other models are not read. It gives each model's number of columns, if known.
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
        self.companions = {
            name: _one_file(options[name], name)
            for name in _READERS
            if isinstance(options[name], str | os.PathLike)
        }
        found = find_files(paths)  # a glob such as "*.npy" finds the labels too
        files = [path for path in found if not any(map(path.samefile, self.companions.values()))] or found[:1]
        if only is not None and naming.models is None:
            files = list(filter(naming.matches, files)) or files  # if none does, the pattern's error says how
        self.layout, self.naming, self.only = layout, naming, only
        self.fold_advice = fold_advice(files, naming)
        self.sources = naming.sources(files)
        self.missing_folds = missing_folds(self.sources, naming)
        if naming.average and self.missing_folds:
            warn(f"{self.missing_folds} It is the average of those that it has.")
        self._found_elsewhere: dict[str, bool] = {}
        loaded = self._loaded = _read_companions(self.companions, layout)
        self.members = self._names_and_meta(shared.meta)
        check_kind(shared.kind, dict.fromkeys([*self.names, *(only or ())]))
        self.train_counts = typed_labels(loaded.pop("train_counts", train_counts), None, None)
        self.shared = replace(
            shared, axes_given=bool(layout.axis_names), among_others=len(self.names) > 1, **loaded
        )
        self.train_counts = counts_by_name(self.train_counts, self.shared.classes)

    @classmethod
    def of(
        cls,
        paths: PathLike | Iterable[PathLike],
        options: dict[str, Any],
        only: Mapping[str, int | None] | None = None,
    ) -> Self:
        """From the options of `add_files`, by name."""
        shared, layout, naming = (
            {each.name: options[each.name] for each in fields(part) if each.name in options}
            for part in (Predictions, FileLayout, Naming)
        )
        counts = options.get("train_counts")
        return cls(
            paths,
            Predictions(None, None, **shared),
            FileLayout(**layout),
            Naming(**naming),
            train_counts=counts,
            only=only,
        )

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Adds what the files' names suggest to an error about rows that do not match."""
        try:
            yield
        except OtherRowsError as error:
            raise ValueError(f"{error} {self.fold_advice or self.missing_folds}".strip()) from None

    @property
    def names(self) -> list[str]:
        return [name for members in self.members for name in members]

    def __iter__(self) -> Iterator[Predictions]:
        unchecked = bool(self.fold_advice) and self.naming.models is None and self.shared.labels is None
        for source, members in zip(self.sources, self.members, strict=True):
            if self.only is not None and not any(name in self.only for name in members):
                continue
            n_columns = self.only.get(next(iter(members))) if self.only and not self.layout.axes else None
            readers = {fold: self._read(file, n_columns) for fold, file in source.files.items()}
            for name, meta in members.items():
                model = self._whole({fold: next(reader) for fold, reader in readers.items()})
                if unchecked and model.example_ids is None:
                    warn(f"Each file was taken for a model of the same examples. {self.fold_advice}")
                    unchecked = False
                if self.only is None or name in self.only:
                    yield replace(model, name=name, meta=meta)
                del model  # make room before the next is read
            for reader in readers.values():
                next(reader, None)  # closes the file

    def _whole(self, by_fold: dict[str, Predictions]) -> Predictions:
        parts = [joined(by_fold)] if self.naming.join else by_fold.values()
        first, *others = (_completed(part, self.shared, self.layout) for part in parts)
        counted = {AVERAGED: len(by_fold)} if self.naming.average else {}
        labelled = bool(self.naming.join) and all(part.labels is not None for part in by_fold.values())
        first = replace(first, labelled_by_fold=labelled)
        return replace(first, averaged=tuple(others), provenance=first.provenance | counted)

    def _read(self, path: Path, n_columns: int | None) -> Iterator[Predictions]:
        file, layout = scores_file(path, self.layout)
        own = self._kept_beside(path, file, layout)
        with opened(file, layout) as contents:
            layout = self._for_scores(layout, contents, own.labels)
            if isinstance(contents, pd.DataFrame):
                models: Iterable[Predictions] = _table_models(file, contents, layout, n_columns).values()
            else:
                n_labels = _count(own.labels) or _count(self.shared.labels)
                models = container_predictions(file, contents, layout, n_labels)
            # Unlike a loop, `map` does not hold on to one model while the next is read.
            yield from map(lambda model: _joined(model, own, layout), models)  # noqa: C417

    def _kept_beside(self, path: Path, file: Path, layout: FileLayout) -> Predictions:
        """What a model's own folder holds, other than the files that the options name."""
        beside = files_beside(path, file, layout).items()
        own = {role: each for role, each in beside if not any(map(each.samefile, self.companions.values()))}
        ids = None if self.naming.join else self.shared.example_ids
        loaded: dict[str, Any] = {"example_ids": ids, **_read_companions(own, layout)}
        return Predictions(None, None, **loaded)

    def _for_scores(self, layout: FileLayout, contents: Contents, own_labels: Any = None) -> FileLayout:
        """The options without any column name that is meant for other files instead."""
        for field, companion in (("label_column", "labels"), ("id_column", "example_ids")):
            column = getattr(layout, field)
            if column in (None, "") or has_column(contents, column):
                continue
            if (companion in self.companions and not is_position(column)) or self._some_file_has(column):
                layout = replace(layout, **{field: None})  # type: ignore[arg-type]
        files = [each for each in (own_labels, self._loaded.get("labels")) if isinstance(each, LabelsFile)]
        beside = [column for file in files for column in file.columns]
        # One that no file has stays, so that the error lists this file's columns.
        return layout.only_describing(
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

    def _names_and_meta(self, meta: Any) -> list[dict[str, Any]]:
        """For each source, the name and the meta of each model in it."""
        owners = [(at, name) for at, source in enumerate(self.sources) for name in self._members(source)]
        check_limits("The input", models=len(owners))
        given = self.naming.models
        names = [name for _, name in owners] if given is None else model_names(given, len(owners))
        _check_names_differ(names, [self.sources[at] for at, _ in owners], self.fold_advice, self.naming)
        members: list[dict[str, Any]] = [{} for _ in self.sources]
        for (at, _), name, extra in zip(owners, names, meta_rows(meta, names), strict=True):
            members[at][name] = (self.sources[at].meta | (extra or {})) or None
        return members

    def _members(self, source: Source) -> list[str]:
        if not self.layout.has_many_models:
            return [source.name]
        listings = set()
        for path in source.files.values():
            file, layout = scores_file(path, self.layout)
            with opened(file, layout) as contents:
                if is_table := isinstance(contents, pd.DataFrame):
                    listings.add(tuple(_table_models(file, contents, self._for_scores(layout, contents))))
                else:
                    listings.add(tuple(member_names(file, contents, layout)))
        if len(listings) > 1:
            raise ValueError(
                f"The files {listing(source.files.values())} hold different models. Save them alike."
            )
        members = list(listings.pop())
        self_named = "*" in str(layout.key) or (is_table and not all(map(str.isdigit, members)))
        return (
            members
            if self_named and len(self.sources) == 1
            else [f"{source.name}-{each}" for each in members]
        )


def _table_models(
    file: Path, frame: pd.DataFrame, layout: FileLayout, n_columns: int | None = None
) -> dict[str, Predictions]:
    """A table's one model, or with "example,model" the model of each column, under its heading."""
    axes = layout.axis_names
    if len(axes) > 2:
        raise ValueError(f"{file} is a table, with two axes. Give {option('axes')} two names or none.")
    model = table_predictions(frame, str(file), layout, n_columns)
    model = replace(model, provenance={"source": str(file), **model.provenance})
    if axes[1:] == ["example"]:  # the table's ids name what its rows are, and its header counts the examples
        if model.descriptions:
            raise ValueError(
                f"The rows of {file} are no examples, so its {model.descriptions[0].heading!r} cannot "
                f"describe them. Put that in the file of {option('labels')}."
            )
        across = Predictions(None, np.transpose(model.scores), provenance={"source": str(file)})
        model = replace(across, classes=model.example_ids)
    if "model" not in axes:
        return {"": model}
    names = range(model.scores.shape[1]) if model.classes is None else model.classes
    each = replace(
        model, classes=None, column_name=None, provenance=model.provenance | {COUNTING_HEADER: False}
    )
    return {str(name): replace(each, scores=model.scores[:, at]) for at, name in enumerate(names)}


def _joined(model: Predictions, given: Predictions, layout: FileLayout) -> Predictions:
    where, labels = model.provenance["source"], given.labels
    if isinstance(labels, LabelsFile):
        unlabelled = combined(model, replace(given, labels=None), where)
        given = replace(
            given, labels=labels.attached(unlabelled, layout), provenance={"labels_from": labels.file.name}
        )
        whole = combined(model, given, where)
        return replace(whole, descriptions=whole.descriptions + labels.described(unlabelled))
    if labels is not None:
        given = replace(given, provenance={"labels_from": GIVEN_LABELS})
    return combined(model, given, where)


def _completed(model: Predictions, shared: Predictions, layout: FileLayout) -> Predictions:
    model = _joined(model, shared, layout)
    return replace(model, labels=typed_labels(model.labels, model.classes, model.label_base))


def _read_companions(files: dict[str, Path], layout: FileLayout) -> dict[str, Any]:
    return {name: _READERS[name](file, layout) for name, file in files.items()}


def _count(labels: Any) -> int | None:
    values = labels.values if isinstance(labels, LabelsFile) else labels
    return len(values) if isinstance(values, Sized) else None


def _check_names_differ(names: list[str], sources: list[Source], fold_advice: str, naming: Naming) -> None:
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
    first, *others = find_files(path)
    if others:
        raise ValueError(
            f"{option(name)} names one file, but {str(path)!r} matches {listing([first, *others])}."
        )
    if first.is_dir():
        raise ValueError(f"{option(name)} names one file, but {first} is a folder.")
    return first
