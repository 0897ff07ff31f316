"""The folder form of a store, which several jobs can fill at once. docs/store-format.md specifies it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._messages import advice_for, as_loose_files
from ensemble_diag.records import CLASS_FIELDS, Axes, Changes, Columns, Logits, Meta, Provenance
from ensemble_diag.scores.arrays import frozen
from ensemble_diag.store import disk, hdf5
from ensemble_diag.store.backend import Backend, changed
from ensemble_diag.store.disk import Receipts
from ensemble_diag.store.hdf5 import FORMAT, VERSION, LogitFile, check_version, identity_of
from ensemble_diag.validation.meta import check_limits

COLUMNS = ("example_ids", "labels")
_SPARE_BYTES = 1 << 15
_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode()  # the content of store.json


def looks_like_store(path: Path) -> bool:
    """Return whether a folder is a store, even a half-copied one that lacks its store.json."""
    return (path / "store.json").is_file() or (path / "n_classes.json").is_file()


def check_format(path: Path) -> int:
    """Return the store's format version, or raise if the folder is not a store that can be read."""
    if not path.exists():
        creator = advice_for(python='mode="a"', command="`ensemble-diag import`")
        raise ValueError(f"There is no store at {path}. Check the path; {creator} creates a store.")
    if not looks_like_store(path):
        raise ValueError(
            f"{path} is not a store: a store is a folder with a store.json, or a .h5 or .nc file. Read loose "
            f"files {as_loose_files()}, and start a new store in a new or empty folder."
        )
    with disk.parsing(path / "store.json") as content:
        stated = json.loads(content)
        hdf5.expect("format", stated["format"], FORMAT)
        version: int = stated["version"]
    check_version(path / "store.json", version)
    return version


def logit_keys(path: Path) -> dict[str, set[str]]:
    """Map the key of each split to the keys of its models. A lost file with a receipt still counts."""
    keys: dict[str, set[str]] = {}
    for file in Receipts(path).files():
        if file.parts[-2] == "logits":
            keys.setdefault(file.parts[-3], set()).add(file.stem)
    for split in disk.names_in(path / "splits", disk.KEY):
        for name in disk.names_in(path / "splits" / split / "logits", rf"{disk.KEY}\.h5"):
            keys.setdefault(split, set()).add(name.removesuffix(".h5"))
    return keys


def read_named(path: Path, key: str) -> dict[str, Any]:
    """Read the record of a model or split, and check that its name matches its file key."""
    with disk.parsing(path) as content:
        record: dict[str, Any] = disk.decode_record(content)
        hdf5.expect("key", disk.file_key(record["name"]), key)
    return record


def change_files(store: Path, split_folder: Path) -> list[Path]:
    """List the files of changes to a split's columns, oldest first, including any that were lost."""
    folder, receipts = split_folder / "columns", Receipts(store)
    count = max((int(name[:-3]) for name in disk.names_in(folder, r"[0-9]{6}\.h5")), default=0)
    while receipts.expects(_change_file(split_folder, count + 1)):
        count += 1
    return [_change_file(split_folder, number) for number in range(1, count + 1)]


def _change_file(split_folder: Path, number: int) -> Path:
    return split_folder / "columns" / f"{number:06}.h5"


class _Staged(NamedTuple):
    logits: Path
    spare: Path  # This reserves space for the model's record, so the disk cannot fill between two models.


class FolderBackend(Backend):
    """A folder store. It lists the models that existed when it was opened, and those that it has added."""

    path: Path

    def __init__(self, path: Path, *, writable: bool) -> None:
        super().__init__()
        self.path, self.writable = path, writable
        self._receipts = Receipts(path)
        self._fixed: dict[Path, Any] = {}  # A cache of the files that are written only once.
        self._files: dict[tuple[str, str], tuple[str, tuple[int, int]]] = {}  # The logits' path and shape.
        self._columns: dict[str, tuple[int, Columns]] = {}  # The number of changes read, and their result.
        self._latest = 0
        if writable and not disk.names_in(path, r"[^.].*"):
            self._create()
        check_format(path)
        self._read_catalogue()

    def _create(self) -> None:
        try:
            disk.make_folder(self.path)
        except (FileExistsError, NotADirectoryError) as error:
            raise ValueError(f"A store is a folder, but a file is in the way of {self.path}.") from error
        self._write(self.path / "store.json", _HEADER)

    def _read_catalogue(self) -> None:
        """List the models and splits that have logits, ignoring the records of killed writers."""
        held = logit_keys(self.path)
        keys = set().union(*held.values())
        models = {key: read_named(self.path / "models" / f"{key}.json", key) for key in keys}
        splits = {key: read_named(self.path / "splits" / key / "split.json", key) for key in held}
        self.models = {record["name"]: record["meta"] for _, record in _in_order_added(models)}
        for split, record in _in_order_added(splits):
            self.splits[record["name"]] = {models[key]["name"] for key in held[split]}
        self._latest = max((record["added"] for record in [*models.values(), *splits.values()]), default=0)
        if splits:
            n_examples = max(record["n_examples"] for record in splits.values())
            n_classes = self._read_once(self.path / "n_classes.json")
            check_limits(f"The store {self.path}", examples=n_examples, classes=n_classes)
        if self._receipts.expects(self.path / "train_counts.json"):
            self.train_counts = frozen(np.array(disk.read_record(self.path / "train_counts.json")))

    def axes(self, split: str | None) -> Axes:
        # Read in the reverse of the order of writing, so that any file found has its prerequisites too.
        record = None if split is None else self._read_if_there(self._folder(split) / "split.json")
        ids = labels = None
        if split is not None and record is not None:
            read = partial(hdf5.read_column_file, split=split, n_examples=record["n_examples"])
            labels = self._read_if_there(self._folder(split) / "labels.h5", read)
            ids = self._read_if_there(self._folder(split) / "example_ids.h5", read)
        shared = {name: self._read_if_there(self.path / f"{name}.json") for name in reversed(CLASS_FIELDS)}
        return Axes(n_examples=record and record["n_examples"], example_ids=ids, labels=labels, **shared)

    def columns(self, split: str) -> Columns:
        count, columns = self._columns.get(split, (0, {}))
        for path in change_files(self.path, self._folder(split))[count:]:
            n_examples = self._read_once(self._folder(split) / "split.json")["n_examples"]
            count, columns = count + 1, changed(columns, hdf5.read_changes(path, split, n_examples))
        self._columns[split] = count, columns
        return columns

    def change_columns(self, split: str, changes: Changes) -> bool:
        count, _ = self._columns.get(split, (0, {}))
        with disk.temporary_file(self.path, hdf5.encode_changes(split, changes)) as draft:
            self._migrate()
            return self._publish(draft, _change_file(self._folder(split), count + 1))

    def _migrate(self) -> None:
        """Upgrade a format 1 folder, which cannot hold example columns. Only store.json has to change."""
        if check_format(self.path) < VERSION:
            with disk.temporary_file(self.path, _HEADER) as draft:
                disk.publish(draft, self.path / "store.json", overwrite=True)

    def has(self, split: str, model: str) -> bool:
        return self._logits_path(split, model).exists()

    def logits(self, split: str, model: str) -> Logits:
        if (split, model) not in self._files:
            n_examples = self._read_once(self._folder(split) / "split.json")["n_examples"]
            shape = n_examples, self._read_once(self.path / "n_classes.json")
            self._files[split, model] = str(self._logits_path(split, model)), shape
        path, shape = self._files[split, model]
        return LogitFile(path, identity_of(path), split, model, shape)

    @contextmanager
    def stage(self, split: str, model: str, logits: np.ndarray, provenance: Provenance) -> Iterator[_Staged]:
        with (
            disk.temporary_file(self.path, hdf5.encode_logits(split, model, logits, provenance)) as file,
            disk.temporary_file(self.path, bytes(_SPARE_BYTES), sync=False) as spare,
        ):
            del logits  # Many models may be staged at once, so their logits must not stay in memory.
            yield _Staged(file, spare)

    def settle(self, split: str, axes: Axes) -> bool:
        """Publish the new fields of `axes` in order, and stop at the first that another writer has set."""
        record = {"name": split, "n_examples": axes.n_examples, "added": self._now()}
        values = {
            **{self.path / f"{name}.json": value for name, value in axes.of_classes.items()},
            self._folder(split) / "split.json": record,
            **{self._folder(split) / f"{name}.h5": getattr(axes, name) for name in COLUMNS},
        }
        claims = {path: value for path, value in values.items() if value is not None}
        with ExitStack() as drafting:  # Write all before publishing any, in case the disk fills.
            drafts = {
                path: drafting.enter_context(disk.temporary_file(self.path, _encoded(path, split, value)))
                for path, value in claims.items()
                if not path.exists()
            }
            disk.make_folder(self._folder(split) / "logits")
            for path, value in claims.items():
                if path in drafts:
                    self._publish(drafts[path], path)
                if not self._holds(path, value, split, axes.shape[0]):
                    return False
        return True

    def _holds(self, path: Path, value: Any, split: str, n_examples: int) -> bool:
        """Return whether a write-once file has this value."""
        if path.suffix == ".h5":
            read = partial(hdf5.read_column_file, split=split, n_examples=n_examples)
            return np.array_equal(self._read_once(path, read), value)
        held = self._read_once(path)
        return bool(held["n_examples"] == n_examples if path.name == "split.json" else held == value)

    def publish(self, split: str, model: str, staged: _Staged, meta: Meta | None, overwrite: bool) -> bool:
        key = disk.file_key(model)
        path = self.path / "models" / f"{key}.json"
        staged.spare.unlink()
        if not path.exists():
            self._write(path, disk.encode_record({"name": model, "meta": meta or {}, "added": self._now()}))
        record = read_named(path, key)
        with ExitStack() as drafting:
            revised = None
            if meta is not None and json.dumps(meta) != json.dumps(record["meta"]):  # In JSON, 1 is not True.
                record["meta"] = meta
                revised = drafting.enter_context(disk.temporary_file(self.path, disk.encode_record(record)))
            if not self._publish(staged.logits, self._logits_path(split, model), overwrite=overwrite):
                return False
            if revised:
                disk.publish(revised, path, overwrite=True)
        self._enrol(split, model, record["meta"])
        return True

    def set_train_counts(self, counts: np.ndarray | None) -> None:
        path = self.path / "train_counts.json"
        if counts is None:
            self._receipts.withdraw(path)
            path.unlink(missing_ok=True)
        else:
            with disk.temporary_file(self.path, disk.encode_record(counts.tolist())) as draft:
                self._publish(draft, path, overwrite=True)
        self.train_counts = counts

    def _folder(self, split: str) -> Path:
        return self.path / "splits" / disk.file_key(split)

    def _logits_path(self, split: str, model: str) -> Path:
        return self._folder(split) / "logits" / f"{disk.file_key(model)}.h5"

    def _now(self) -> int:
        """Return the time, made later than the last addition however coarse or wrong the clock is."""
        self._latest = max(time.time_ns(), self._latest + 1)
        return self._latest

    def _write(self, path: Path, content: bytes) -> None:
        """Write a file unless it already exists. It needs no receipt, because its loss is always noticed."""
        with disk.temporary_file(self.path, content) as draft:
            disk.publish(draft, path)

    def _publish(self, draft: Path, path: Path, *, overwrite: bool = False) -> bool:
        published = disk.publish(draft, path, overwrite=overwrite)
        self._receipts.issue(path)
        return published

    def _read_once(self, path: Path, read: Callable[[Path], Any] = disk.read_record) -> Any:
        if path not in self._fixed:
            self._fixed[path] = read(path)
        return self._fixed[path]

    def _read_if_there(self, path: Path, read: Callable[[Path], Any] = disk.read_record) -> Any:
        return self._read_once(path, read) if path in self._fixed or self._receipts.expects(path) else None


def _encoded(path: Path, split: str, value: Any) -> bytes | memoryview:
    return hdf5.encode_column(split, path.stem, value) if path.suffix == ".h5" else disk.encode_record(value)


def _in_order_added(records: dict[str, dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    return sorted(records.items(), key=lambda item: (item[1]["added"], item[1]["name"]))
