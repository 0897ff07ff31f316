"""From paths to one `Predictions` for each model, read one model at a time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from ensemble_diag._messages import listing
from ensemble_diag.store.file_names import PathLike, find_files, names_and_meta
from ensemble_diag.store.in_memory import model_names
from ensemble_diag.store.limits import check_limits
from ensemble_diag.store.meta import counts_by_name, meta_rows
from ensemble_diag.store.readers.combining import combined, typed_labels
from ensemble_diag.store.readers.companions import LabelsFile, read_ids, read_labels, read_list
from ensemble_diag.store.readers.containers import container_predictions, member_names
from ensemble_diag.store.readers.folders import files_beside, scores_file
from ensemble_diag.store.readers.formats import Contents, opened
from ensemble_diag.store.readers.layout import Layout
from ensemble_diag.store.readers.tables import table_predictions
from ensemble_diag.store.records import Predictions

_READERS = {"labels": read_labels, "example_ids": read_ids, "classes": read_list, "train_counts": read_list}


class FilePredictions:
    """The models in some files or folders. `shared` holds the options that apply to all of them."""

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        shared: Predictions,
        layout: Layout,
        *,
        pattern: str | None = None,
        models: Any = None,
        train_counts: Any = None,
    ) -> None:
        options = vars(shared) | {"train_counts": train_counts}
        companions = {
            option: _one_file(options[option], option)
            for option in _READERS
            if isinstance(options[option], str | os.PathLike)
        }
        found = find_files(paths)  # a glob such as "*.npy" finds the labels too
        self.paths = [path for path in found if not any(map(path.samefile, companions.values()))] or found[:1]
        self.layout, self.companions = layout, companions
        self.names, self.meta = self._names_and_meta(pattern, models, shared.meta)
        loaded = _read_companions(companions, layout)
        self.train_counts = typed_labels(loaded.pop("train_counts", train_counts), None, None)
        self.shared = replace(shared, **loaded)
        self.train_counts = counts_by_name(self.train_counts, self.shared.classes)

    def __iter__(self) -> Iterator[Predictions]:
        models = chain.from_iterable(map(self._read, self.paths))
        for name, meta in zip(self.names, self.meta, strict=True):
            yield replace(next(models), name=name, meta=meta)
        next(models, None)  # closes the last file

    def _read(self, path: Path) -> Iterator[Predictions]:
        file, layout = scores_file(path, self.layout)
        own = self._kept_beside(path, file, layout)
        with opened(file, layout) as contents:
            layout = self._for_scores(layout, contents)
            if isinstance(contents, pd.DataFrame):
                models: Iterable[Predictions] = [_table_model(file, contents, layout)]
            else:
                n_labels = _count(own.labels) or _count(self.shared.labels)
                models = container_predictions(file, contents, layout, n_labels)
            # Unlike a loop, `map` does not hold on to one model while the next is read.
            yield from map(lambda model: _completed(model, [own, self.shared], layout), models)  # noqa: C417

    def _kept_beside(self, path: Path, file: Path, layout: Layout) -> Predictions:
        """What a model's own folder holds, other than the files that the options name."""
        beside = files_beside(path, file, layout).items()
        own = {role: each for role, each in beside if not any(map(each.samefile, self.companions.values()))}
        loaded = {"example_ids": self.shared.example_ids} | _read_companions(own, layout)
        return Predictions(None, None, **loaded)

    def _for_scores(self, layout: Layout, contents: Contents) -> Layout:
        """The options without any column name that is meant for the file of labels or of ids instead."""
        present = {str(name).rpartition("/")[2].lower() for name in contents}
        for option, companion in (("label_column", "labels"), ("id_column", "example_ids")):
            name = str(getattr(layout, option)).rpartition("/")[2].lower()
            if companion in self.companions and name not in present and name.strip("-0123456789"):
                layout = replace(layout, **{option: None})  # type: ignore[arg-type]
        return layout

    def _names_and_meta(self, pattern: str | None, models: Any, meta: Any) -> tuple[list[str], list[Any]]:
        names, paths, rows = [], [], []
        for path, name, row in zip(self.paths, *names_and_meta(self.paths, pattern), strict=True):
            members = self._members(path, name)
            names += members
            paths += [path] * len(members)
            rows += [row] * len(members)
        check_limits("The input", models=len(names))
        names = names if models is None else model_names(models, len(names))
        _check_names_differ(names, paths)
        given = meta_rows(meta, names)
        return names, [(row | (extra or {})) or None for row, extra in zip(rows, given, strict=True)]

    def _members(self, path: Path, name: str) -> list[str]:
        if not self.layout.has_many_models:
            return [name]
        file, layout = scores_file(path, self.layout)
        with opened(file, layout) as contents:
            if isinstance(contents, pd.DataFrame):
                raise ValueError(f"{file} is a table, which holds one model. Leave out axes= and key=.")
            members = member_names(file, contents, layout)
        named_by_key = "*" in str(layout.key) and len(self.paths) == 1
        return members if named_by_key else [f"{name}-{member}" for member in members]


def _table_model(file: Path, frame: pd.DataFrame, layout: Layout) -> Predictions:
    if layout.key is not None or layout.axis_names not in ([], ["example", "class"]):
        raise ValueError(f"{file} is a table, with a row for each example. Leave out axes= and key=.")
    model = table_predictions(frame, str(file), layout)
    return replace(model, provenance={"source": str(file), **model.provenance})


def _joined(model: Predictions, given: Predictions, layout: Layout) -> Predictions:
    where, labels = model.provenance["source"], given.labels
    if isinstance(labels, LabelsFile):
        unlabelled = combined(model, replace(given, labels=None), where)
        given = replace(
            given, labels=labels.attached(unlabelled, layout), provenance={"labels_from": labels.file.name}
        )
    elif labels is not None:
        given = replace(given, provenance={"labels_from": "the labels given"})
    return combined(model, given, where)


def _completed(model: Predictions, additions: list[Predictions], layout: Layout) -> Predictions:
    for given in additions:
        model = _joined(model, given, layout)
    return replace(model, labels=typed_labels(model.labels, model.classes, model.label_base))


def _read_companions(files: dict[str, Path], layout: Layout) -> dict[str, Any]:
    return {option: _READERS[option](file, layout) for option, file in files.items()}


def _count(labels: Any) -> int | None:
    values = labels.values if isinstance(labels, LabelsFile) else labels
    return len(values) if isinstance(values, Sized) else None


def _check_names_differ(names: list[str], paths: list[Path]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            files = [path for path, other in zip(paths, names, strict=True) if other == name]
            raise ValueError(
                f"The files {listing(files)} would all be the model {name!r}. Name them with models=, "
                f"or by their folders with a pattern such as '{{model}}/{files[0].stem}'."
            )


def _one_file(path: PathLike, option: str) -> Path:
    first, *others = find_files(path)
    if others:
        raise ValueError(f"{option}= names one file, but {str(path)!r} matches {listing([first, *others])}.")
    if first.is_dir():
        raise ValueError(f"{option}= names one file, but {first} is a folder.")
    return first
