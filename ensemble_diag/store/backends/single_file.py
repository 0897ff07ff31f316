"""A store kept as one read-only HDF5 file, as docs/store-format.md specifies it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import h5py
import numpy as np

from ensemble_diag._messages import as_loose_files
from ensemble_diag.scores.arrays import frozen
from ensemble_diag.store.backends import disk, hdf5
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.backends.stored_logits import LogitSlice, identity_of, is_unchanged
from ensemble_diag.store.backends.version import FORMAT, check_version
from ensemble_diag.store.records import CLASS_FIELDS, Axes, Columns, Logits
from ensemble_diag.store.validation.limits import check_limits


def states_format(file: h5py.File) -> bool:
    stated = file.attrs.get("format")
    return isinstance(stated, bytes) and stated == FORMAT.encode()


def check_format(path: Path) -> None:
    with hdf5.opened(path) as file:
        ours = states_format(file)
        version = int(file.attrs["version"]) if ours else None
    if not ours:
        raise ValueError(f"{path} is an HDF5 file, but not a store. Read it {as_loose_files()}.")
    check_version(path, version)


def refuse_writing(path: Path) -> NoReturn:
    raise ValueError(
        f"{path} names a single-file store, which is read-only. Add models to a folder, then save that "
        "as one file. open_store(file).save(folder) turns a file into a folder."
    )


class SingleFileBackend(Backend):
    """Opening reads the catalogue, and no labels or logits."""

    path: Path
    writable = False

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._identity = path, identity_of(path)
        check_format(path)
        catalogue = _read_catalogue(path)
        self.models = {model["name"]: model["meta"] for model in catalogue["models"]}
        self._records = {split["name"]: split for split in catalogue["splits"]}
        self._positions = {
            split: {model: position for position, model in enumerate(record["models"])}
            for split, record in self._records.items()
        }
        self.splits = {split: set(models) for split, models in self._positions.items()}
        shared: dict[str, Any] = {name: catalogue.get(name) for name in CLASS_FIELDS}
        self._axes: dict[str | None, Axes] = {None: Axes(**shared)}
        self._columns: dict[str, Columns] = {}
        if catalogue["train_counts"] is not None:
            self.train_counts = frozen(np.array(catalogue["train_counts"]))

    def axes(self, split: str | None) -> Axes:
        if split not in self._axes and split in self._records:
            self._axes[split] = self._read_axes(self._records[split])
        return self._axes.get(split, self._axes[None])

    def _read_axes(self, record: dict[str, Any]) -> Axes:
        if not is_unchanged(self.path, self._identity):
            raise ValueError(f"The file {self.path} was overwritten while it was in use. Open it again.")
        axes = replace(self._axes[None], n_examples=record["n_examples"])
        with hdf5.opened(self.path) as file:
            group = file[record["group"]]
            hdf5.expect("shape", group["logits"].shape, (len(record["models"]), *axes.shape))
            hdf5.expect("list of models", hdf5.read_column(group["model"]).tolist(), record["models"])
            columns = {}
            for field, name in {"example_ids": "example", "labels": "labels"}.items():
                if record[f"has_{field}"]:
                    columns[field] = hdf5.read_example_column(group, name, axes.shape[0])
            self._columns[record["name"]] = {
                name: hdf5.read_example_column(group, name, axes.shape[0])
                for name in record.get("columns", ())
            }
        return replace(axes, example_ids=columns.get("example_ids"), labels=columns.get("labels"))

    def columns(self, split: str) -> Columns:
        self.axes(split)  # reads them
        return self._columns.get(split, {})

    def logits(self, split: str, model: str) -> Logits:
        record, position = self._records[split], self._positions[split][model]
        provenance = json.dumps(record["provenance"][position])
        shape = self.axes(split).shape
        return LogitSlice(
            str(self.path), self._identity, split, model, shape, record["group"], position, provenance
        )

    def stage(self, *_: Any, **__: Any) -> NoReturn:
        refuse_writing(self.path)

    settle = publish = change_columns = stage


def _read_catalogue(path: Path) -> dict[str, Any]:
    with hdf5.opened(path) as file:
        hdf5.offset_of(file["catalogue"])
        catalogue: dict[str, Any] = disk.decode_record(file["catalogue"][()])
        n_models, n_classes = len(catalogue["models"]), catalogue["n_classes"] or 0
        shapes = [(len(split["models"]), split["n_examples"]) for split in catalogue["splits"]]
    n_examples = max((rows for _, rows in shapes), default=0)
    check_limits(f"The store {path}", models=n_models, examples=n_examples, classes=n_classes)
    claimed = sum(4 * models * rows * n_classes for models, rows in shapes)
    if claimed > path.stat().st_size:
        raise disk.DamagedFileError(path, f"it is smaller than the {claimed:,} bytes of logits that it lists")
    return catalogue
