"""A store kept as a folder, as docs/store-format.md specifies it."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_diag.store import disk, hdf5
from ensemble_diag.store.arrays import frozen
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.records import Axes, Logits, Meta, Provenance

FORMAT = "ensemble-diag store"
VERSION = 1


class FolderBackend(Backend):
    """Lists the models that were there when it was opened, and those added through it."""

    path: Path

    def __init__(self, path: Path, *, writable: bool) -> None:
        super().__init__()
        self.path, self.writable = path, writable
        self._fixed: dict[Path, Any] = {}  # files that are written once, as they were read
        self._files: dict[tuple[str, str], tuple[str, tuple[int, int]]] = {}  # path and shape of the logits
        self._latest = 0
        if writable and not _visible(path, "*"):
            self._create()
        self._check_format()
        self._read_catalogue()

    def _create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError) as error:
            raise ValueError(f"A store is a folder, but a file is in the way of {self.path}.") from error
        self._write(self.path / "store.json", json.dumps({"format": FORMAT, "version": VERSION}).encode())

    def _check_format(self) -> None:
        marker = self.path / "store.json"
        if not self.path.exists():
            raise ValueError(f'There is no store at {self.path}. Check the path; mode="a" creates a store.')
        if not marker.is_file():
            raise ValueError(
                f"{self.path} is not a store: a store is a folder with a store.json. Read loose files "
                "with LogitStore.from_files, and start a new store in a new or empty folder."
            )
        try:
            stated = json.loads(marker.read_bytes())
            ours, newer = stated["format"] == FORMAT, stated["version"] > VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise disk.damaged(marker, error) from error
        if not ours:
            raise ValueError(f"{self.path} is not a store: its store.json belongs to another program.")
        if newer:
            raise ValueError(
                f"The store {self.path} has format version {stated['version']}, newer than the version "
                f"{VERSION} that this release reads. Upgrade ensemble-diag."
            )

    def _read_catalogue(self) -> None:
        """Logits are published last, so they decide what exists: a killed writer's records are ignored."""
        held = {folder: _visible(folder / "logits", "*.h5") for folder in _visible(self.path / "splits", "*")}
        keys = dict.fromkeys(file.stem for files in held.values() for file in files)
        models = {key: disk.read_record(self.path / "models" / f"{key}.json") for key in keys}
        splits = {folder: disk.read_record(folder / "split.json") for folder, files in held.items() if files}
        self.models = {models[key]["name"]: models[key]["meta"] for key in _in_order_added(models)}
        for folder in _in_order_added(splits):
            split = splits[folder]["name"]
            self.splits[split] = {models[file.stem]["name"] for file in held[folder]}
        self._latest = max((record["added"] for record in [*models.values(), *splits.values()]), default=0)
        if self.splits:
            self._read_once(self.path / "n_classes.json")
        if (self.path / "train_counts.json").exists():
            self.train_counts = frozen(np.array(disk.read_record(self.path / "train_counts.json")))

    def axes(self, split: str | None) -> Axes:
        n_classes = self._read_if_there(self.path / "n_classes.json")
        class_names = self._read_if_there(self.path / "class_names.json")
        record = None if split is None else self._read_if_there(self._folder(split) / "split.json")
        if split is None or record is None:
            return Axes(n_classes, class_names)
        ids, labels = (
            self._read_if_there(
                self._folder(split) / f"{name}.h5", _column_reader(name, record["n_examples"])
            )
            for name in ("example_ids", "labels")
        )
        return Axes(n_classes, class_names, record["n_examples"], ids, labels)

    def has(self, split: str, model: str) -> bool:
        return self._logits_path(split, model).exists()

    def logits(self, split: str, model: str) -> Logits:
        if (split, model) not in self._files:
            n_examples = self._read_once(self._folder(split) / "split.json")["n_examples"]
            shape = n_examples, self._read_once(self.path / "n_classes.json")
            self._files[split, model] = str(self._logits_path(split, model)), shape
        path, shape = self._files[split, model]
        return hdf5.LogitFile.look_at(path, split, model, shape)

    def stage(
        self, split: str, model: str, logits: np.ndarray, provenance: Provenance
    ) -> AbstractContextManager[Path]:
        return disk.temporary_file(self.path, hdf5.encode_logits(split, model, logits, provenance))

    def settle(self, split: str, axes: Axes) -> bool:
        """Each field gives the next its meaning, so a writer stops at the first that it loses."""
        for name, value in {"n_classes": axes.n_classes, "class_names": axes.class_names}.items():
            if value is not None and self._claim(self.path / f"{name}.json", value) != value:
                return False
        record = {"name": split, "n_examples": axes.n_examples, "added": self._now()}
        n_examples = self._claim(self._folder(split) / "split.json", record)["n_examples"]
        if n_examples != axes.n_examples:
            return False
        for name, column in {"example_ids": axes.example_ids, "labels": axes.labels}.items():
            if column is not None:
                path = self._folder(split) / f"{name}.h5"
                held = self._claim(
                    path, column, partial(hdf5.encode_column, name), _column_reader(name, n_examples)
                )
                if not np.array_equal(held, column):
                    return False
        return True

    def publish(self, split: str, model: str, staged: Path, meta: Meta | None, overwrite: bool) -> bool:
        path = self.path / "models" / f"{disk.file_key(model)}.json"
        if not path.exists():
            self._write(path, disk.encode_record({"name": model, "meta": meta or {}, "added": self._now()}))
        record = disk.read_record(path)
        if not disk.publish(staged, self._logits_path(split, model), overwrite=overwrite):
            return False
        if meta is not None and json.dumps(meta) != json.dumps(record["meta"]):  # as text, 1 is not True
            record["meta"] = meta
            self._write(path, disk.encode_record(record), overwrite=True)
        self._enrol(split, model, record["meta"])
        return True

    def set_train_counts(self, counts: np.ndarray | None) -> None:
        path = self.path / "train_counts.json"
        if counts is None:
            path.unlink(missing_ok=True)
        else:
            self._write(path, disk.encode_record(counts.tolist()), overwrite=True)
        self.train_counts = counts

    def _folder(self, split: str) -> Path:
        return self.path / "splits" / disk.file_key(split)

    def _logits_path(self, split: str, model: str) -> Path:
        return self._folder(split) / "logits" / f"{disk.file_key(model)}.h5"

    def _now(self) -> int:
        """The time, but always later than the last addition, however coarse or wrong the clock."""
        self._latest = max(time.time_ns(), self._latest + 1)
        return self._latest

    def _write(self, path: Path, content: bytes | memoryview, *, overwrite: bool = False) -> None:
        with disk.temporary_file(self.path, content) as temporary:
            disk.publish(temporary, path, overwrite=overwrite)

    def _read_once(self, path: Path, read: Callable[[Path], Any] = disk.read_record) -> Any:
        if path not in self._fixed:
            self._fixed[path] = read(path)
        return self._fixed[path]

    def _read_if_there(self, path: Path, read: Callable[[Path], Any] = disk.read_record) -> Any:
        return self._read_once(path, read) if path in self._fixed or path.exists() else None

    def _claim(
        self,
        path: Path,
        value: Any,
        encode: Callable[[Any], bytes | memoryview] = disk.encode_record,
        read: Callable[[Path], Any] = disk.read_record,
    ) -> Any:
        """Write a file unless another writer has, and return what it then holds."""
        if not path.exists():
            self._write(path, encode(value))
        return self._read_once(path, read)


def _column_reader(name: str, n_examples: int) -> Callable[[Path], np.ndarray]:
    return partial(hdf5.read_column, name=name, n_examples=n_examples)


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Entries of a folder, without temporary files and those that file managers leave."""
    return [path for path in folder.glob(pattern) if not path.name.startswith(".")]


def _in_order_added(records: dict[Any, dict[str, Any]]) -> list[Any]:
    return sorted(records, key=lambda key: (records[key]["added"], records[key]["name"]))
