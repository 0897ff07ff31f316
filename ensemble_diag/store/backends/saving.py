"""Copying a store to a new folder or a new single file: all or nothing, one model in memory at a time."""

import io
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ensemble_diag.store.backends import disk, drafts, hdf5
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.backends.folder import FolderBackend
from ensemble_diag.store.backends.version import FORMAT, VERSION
from ensemble_diag.store.records import Axes, Columns


def save_folder(source: Backend, models: list[str], splits: list[str], path: Path) -> None:
    """Build the copy under a hidden name, so that a failure leaves no half of a store."""
    taken = ValueError(
        f"{path} already exists. Save to a new or empty folder, "
        'or extend a store with open_store(path, mode="a").'
    )
    if path.exists() and not _is_empty_folder(path):
        raise taken
    if not disk.nearest_existing(path).is_dir():
        raise ValueError(f"A store is a folder, but a file is in the way of {path}.")
    with drafts.draft_of(path) as draft:
        _fill_folder(source, models, splits, FolderBackend(draft, writable=True))
        if (path.exists() and not _is_empty_folder(path)) or not drafts.install_store(
            draft, path, joinable=False
        ):
            raise taken


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(re.fullmatch(disk.TEMPORARY, entry.name) for entry in path.iterdir())


def _fill_folder(source: Backend, models: list[str], splits: list[str], target: Backend) -> None:
    for split in splits:
        target.settle(split, source.axes(split))
        target.set_columns(split, source.columns(split))
    for model in models:
        for split in splits:
            if model in source.splits[split]:
                provenance = source.logits(split, model).provenance
                with target.stage(split, model, _whole(source, split, model), provenance) as staged:
                    target.publish(split, model, staged, source.models[model], overwrite=False)
    target.set_train_counts(source.train_counts)


def _whole(source: Backend, split: str, model: str) -> np.ndarray:
    logits = np.empty(source.axes(split).shape, dtype="<f4")
    source.logits(split, model).read_into(0, len(logits), logits)
    return logits


def save_file(source: Backend, models: list[str], splits: list[str], path: Path) -> None:
    taken = ValueError(f"{path} already exists. Save under a new name, or delete that file first.")
    if path.exists():
        raise taken
    with drafts.draft_of(path) as temporary:
        with _Draft(temporary, "x+") as draft:
            with h5py.File(draft, "w", libver=hdf5.LIBVER) as file:
                _fill_file(source, _catalogue(source, models, splits), file, draft)
            draft.check()
            with disk.naming(path):
                disk.sync_file(draft.fileno())
        with disk.naming(path), disk.folder_for(path):
            if not disk.publish(temporary, path):
                raise taken


class _Draft(io.FileIO):
    """Holds back a failed write until `check`, because HDF5 cannot close a file once a write has failed."""

    _failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return 0

    def check(self) -> None:
        if self._failure:
            with disk.naming(Path(str(self.name))):
                raise self._failure


def _catalogue(source: Backend, models: list[str], splits: list[str]) -> dict[str, Any]:
    records = []
    for number, split in enumerate(splits):
        axes, present = source.axes(split), [model for model in models if model in source.splits[split]]
        records.append(
            {
                "name": split,
                "group": f"split{number}",
                "n_examples": axes.n_examples,
                "has_example_ids": axes.example_ids is not None,
                "has_labels": axes.labels is not None,
                "models": present,
                "provenance": [source.logits(split, model).provenance for model in present],
            }
        )
    kept = [model for model in models if any(model in source.splits[split] for split in splits)]
    return {
        **source.axes(None).of_classes,
        "train_counts": None if source.train_counts is None else source.train_counts.tolist(),
        "models": [{"name": model, "meta": source.models[model]} for model in kept],
        "splits": records,
    }


def _fill_file(source: Backend, catalogue: dict[str, Any], file: h5py.File, draft: _Draft) -> None:
    hdf5.set_text(file, format=FORMAT)
    file.attrs["version"] = VERSION
    columns = {record["name"]: source.columns(record["name"]) for record in catalogue["splits"]}
    for record in catalogue["splits"]:
        if columns[record["name"]]:
            record["columns"] = list(columns[record["name"]])
    file["catalogue"] = np.bytes_(disk.encode_record(catalogue))
    for record in catalogue["splits"]:
        split, group = record["name"], file.create_group(record["group"])
        _lay_out(group, split, record["models"], source.axes(split), columns[split])
        for position, model in enumerate(record["models"]):
            logits = _whole(source, split, model)
            group["logits"][position], group["crc32"][position] = logits, hdf5.run_checksums(logits)
            del logits  # make room before the next model is read
            draft.check()


def _lay_out(group: h5py.Group, split: str, models: list[str], axes: Axes, columns: Columns) -> None:
    hdf5.set_text(group, split=split)
    for name, values in {"model": models, "example": axes.example_ids, "class": axes.class_names}.items():
        if values is not None:
            hdf5.add_column(group, name, np.asarray(values))
    if axes.labels is not None:
        hdf5.name_axes(hdf5.add_column(group, "labels", axes.labels), "example")
        group["labels"].attrs["label_base"] = 0
    for name, column in columns.items():
        hdf5.name_axes(hdf5.add_column(group, name, column), "example")
    logits = group.create_dataset("logits", (len(models), *axes.shape), dtype="<f4")
    hdf5.name_axes(logits, "model", "example", "class")
    hdf5.set_text(logits, kind="logits")
    run_rows = hdf5.rows_per_run(axes.shape[1])
    checksums = group.create_dataset(
        "crc32", (len(models), len(range(0, axes.shape[0], run_rows))), dtype="<u4"
    )
    hdf5.name_axes(checksums, "model", "run")
    checksums.attrs["run_rows"] = run_rows
