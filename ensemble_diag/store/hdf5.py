"""The HDF5 side of a store: its datasets, checksummed reads of logits, and the single-file backend.

docs/store-format.md specifies the format. Every store is written in the current version. Version 1 is version
2 without example columns, so the same code reads both, and `FolderBackend._migrate` upgrades a folder before
it gets its first column.
"""

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import h5py
import numpy as np

from ensemble_diag._machine import machine_id
from ensemble_diag._messages import as_loose_files
from ensemble_diag.records import CLASS_FIELDS, Axes, Changes, Columns, Logits, Provenance
from ensemble_diag.scores.arrays import frozen
from ensemble_diag.store import disk
from ensemble_diag.store.backend import ReadOnlyBackend
from ensemble_diag.store.disk import DamagedFileError
from ensemble_diag.validation.meta import check_limits

FORMAT = "ensemble-diag store"
VERSION = 2


def check_version(path: Path, stated: object) -> None:
    """Refuse a version that cannot be read. `path` is the file that states it."""
    if not isinstance(stated, int) or stated < 1:
        raise DamagedFileError(path, f"its format version is {stated!r}")
    if stated > VERSION:
        raise ValueError(
            f"{path} states format version {stated}, newer than the version {VERSION} that this release "
            "reads. Upgrade ensemble-diag."
        )


# Datasets. A folder's files are built in memory, so that a full disk gives an ordinary write error.

RUN_BYTES = 1 << 16  # Logits have one checksum for each run of rows of about this size.
LIBVER = ("v108", "v108")  # This is the oldest HDF5 format that checksums its own metadata.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."  # netCDF's own marker
_SINCE = {
    unit: f"{prefix}seconds since 1970-01-01"
    for unit, prefix in {"s": "", "ms": "milli", "us": "micro", "ns": "nano"}.items()
}


def encode_logits(split: str, model: str, logits: np.ndarray, provenance: Provenance) -> memoryview:
    """Build the file of one model on one split."""
    logits = np.ascontiguousarray(logits, dtype="<f4")
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBVER) as file:
        set_text(file, split=split, model=model, provenance=json.dumps(provenance))
        name_axes(file.create_dataset("logits", data=logits), "example", "class")
        name_axes(file.create_dataset("crc32", data=run_checksums(logits)), "run")
        file["crc32"].attrs["run_rows"] = rows_per_run(logits.shape[1])
    return buffer.getbuffer()


def encode_column(split: str, name: str, values: np.ndarray) -> memoryview:
    """Build the file of a split's labels or example ids."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBVER) as file:
        set_text(file, split=split)
        name_axes(add_column(file, name, values), "example")
    return buffer.getbuffer()


def read_column_file(path: Path, split: str, n_examples: int) -> np.ndarray:
    with opened(path) as file:
        expect("split", file.attrs["split"].decode(), split)
        expect("shape", file[path.stem].shape, (n_examples,))
        return read_column(file[path.stem])


def encode_changes(split: str, changes: Changes) -> memoryview:
    """Build the file of one change to the columns that describe a split's examples."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBVER) as file:
        set_text(file, split=split, columns=json.dumps(list(changes)))
        for name, values in changes.items():
            if values is not None:
                name_axes(add_column(file, name, values), "example")
    return buffer.getbuffer()


def read_changes(path: Path, split: str, n_examples: int) -> Changes:
    with opened(path) as file:
        expect("split", file.attrs["split"].decode(), split)
        names, held = json.loads(file.attrs["columns"]), list(file)  # `in file` would hide damage.
        return {name: read_example_column(file, name, n_examples) if name in held else None for name in names}


def read_example_column(group: h5py.Group, name: str, n_examples: int) -> np.ndarray:
    expect(f"shape of {name}", group[name].shape, (n_examples,))
    return read_column(group[name])


def rows_per_run(n_classes: int) -> int:
    """Return how many rows share a checksum. It is a power of two, to line up with the engine's blocks."""
    return 1 << max((RUN_BYTES // (4 * n_classes)).bit_length() - 1, 0)


def run_checksums(logits: np.ndarray) -> np.ndarray:
    rows = rows_per_run(logits.shape[1])
    return np.array([zlib.crc32(logits[row : row + rows].data) for row in range(0, len(logits), rows)], "<u4")


def add_column(group: h5py.Group, name: str, values: np.ndarray) -> h5py.Dataset:
    """Add a one-dimensional dataset, with one checksum for all its bytes."""
    kind = values.dtype.kind
    stored = utf8(values) if kind == "U" else values.view({"b": "i1", "M": "i8"}.get(kind, values.dtype))
    dataset = group.create_dataset(name, data=stored)
    dataset.attrs["crc32"] = zlib.crc32(stored.tobytes())
    if kind == "U":  # xarray uses these attributes to restore the type.
        # h5netcdf needs this one, but with netCDF4 xarray would decode the text twice. So its type is
        # an HDF5 array, which netCDF4 skips.
        dataset.attrs.create("_Encoding", np.array([b"utf-8"]), dtype=np.dtype(("S5", (1,))))
    elif kind == "b":
        set_text(dataset, dtype="bool")
    elif kind == "M":
        set_text(dataset, units=_SINCE[np.datetime_data(values.dtype)[0]])
    return dataset


def read_column(dataset: h5py.Dataset) -> np.ndarray:
    """Read a dataset that `add_column` wrote, and check its checksum."""
    offset_of(dataset)
    values = dataset[...]
    expect(f"checksum of {dataset.name}", zlib.crc32(values.tobytes()), int(dataset.attrs["crc32"]))
    if "units" in dataset.attrs:
        unit = {since: unit for unit, since in _SINCE.items()}[dataset.attrs["units"].decode()]
        values = values.view(f"datetime64[{unit}]")
    elif "dtype" in dataset.attrs:
        values = values.astype(bool)
    return frozen(np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values)


def offset_of(dataset: h5py.Dataset) -> int:
    """Return where a dataset's bytes begin. Refuse a header that claims more than its file holds."""
    offset = dataset.id.get_offset()
    if offset is None or offset + dataset.nbytes > dataset.file.id.get_filesize():
        raise ValueError(f"it does not hold the {dataset.nbytes:,} bytes of {dataset.name} in one piece")
    return int(offset)


def set_text(owner: h5py.HLObject, **attributes: str) -> None:
    for name, text in attributes.items():
        owner.attrs[name] = utf8(np.array(text))


def utf8(text: np.ndarray) -> np.ndarray:
    """Encode text as fixed-length strings, because HDF5 keeps other strings where no checksum covers them."""
    encoded = np.strings.encode(text, "utf-8")
    width = max(encoded.itemsize, 2)  # netCDF would join one-byte strings into one word
    return encoded.astype(h5py.string_dtype("utf-8", width))


def name_axes(dataset: h5py.Dataset, *dimensions: str) -> None:
    """Attach a scale to each axis: the group's dataset of that name, or else a bare dimension."""
    group = dataset.parent
    for axis, (dimension, size) in enumerate(zip(dimensions, dataset.shape, strict=True)):
        if dimension not in group:  # This dataset is never written, so it takes no space.
            group.create_dataset(dimension, (size,), dtype="f4").make_scale(f"{_BARE_DIMENSION}{size:10}")
        elif not group[dimension].is_scale:
            group[dimension].make_scale(dimension)
        dataset.dims[axis].attach_scale(group[dimension])


@contextmanager
def opened(path: str | Path) -> Iterator[h5py.File]:
    """Open a store's HDF5 file, and report whatever goes wrong with it as damage."""
    try:
        # Given a Python file object, HDF5 takes no lock, so it cannot conflict with the user's own handle.
        with Path(path).open("rb") as raw, h5py.File(raw, "r") as file:
            yield file
    except (PermissionError, DamagedFileError):
        raise
    except FileNotFoundError as error:
        raise DamagedFileError(path, "it is missing") from error
    except (
        OSError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise DamagedFileError(path, error) from error


def expect(what: str, found: object, expected: object) -> None:
    """Raise `ValueError` unless a file's property has the expected value."""
    if found != expected:
        raise ValueError(f"its {what} is {found!r}, not {expected!r}")


# Logits are read by file offset, because h5py holds one lock for the whole process and plain reads hold none.


class Identity(NamedTuple):
    """The properties that distinguish a file from a later one with the same name."""

    machine: str
    device: int
    inode: int
    size: int
    modified: int  # in nanoseconds


def identity_of(file: str | os.PathLike[str] | int) -> Identity | None:
    """Return a file's identity, or None if it is missing."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except FileNotFoundError:
        return None
    return Identity(machine_id(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def is_unchanged(file: str | os.PathLike[str] | int, then: Identity | None) -> bool:
    now = identity_of(file)
    if now is None or then is None or (now.machine, now.device) == (then.machine, then.device):
        return now == then
    # Another machine or mount has inode numbers of its own, and may keep only whole seconds.
    return (now.size, now.modified // 10**9) == (then.size, then.modified // 10**9)


@dataclass(frozen=True, slots=True)
class LogitFile:
    """A handle to one model's file, which notices if it is overwritten. It keeps nothing open."""

    path: str
    identity: Identity | None
    split: str
    model: str
    shape: tuple[int, int]

    @property
    def provenance(self) -> Provenance:
        with opened(self.path) as file:
            return dict(json.loads(file.attrs["provenance"]))

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if start == stop:
            return
        row_bytes = 4 * self.shape[1]
        wanted = out.data.cast("B")
        try:
            with open(self.path, "rb") as file:  # noqa: PTH123 (a Path is slower)
                if not is_unchanged(file.fileno(), self.identity):
                    raise self._overwritten()
                offset, run_rows, checksums = _layout(self)
                first, last = start // run_rows, (stop - 1) // run_rows
                file.seek(offset + first * run_rows * row_bytes)
                # A checksum covers a whole run, so the rest of the first and last runs is read too.
                before = file.read((start - first * run_rows) * row_bytes)
                complete = file.readinto(wanted) == (stop - start) * row_bytes
                after = file.read((min((last + 1) * run_rows, self.shape[0]) - stop) * row_bytes)
        except FileNotFoundError as error:
            raise DamagedFileError(self.path, f"it is missing, and held {self._whose}") from error
        for run in range(first, last + 1):
            begin = (run * run_rows - start) * row_bytes
            checksum = zlib.crc32(before) if run == first else 0
            checksum = zlib.crc32(wanted[max(begin, 0) : begin + run_rows * row_bytes], checksum)
            if run == last:
                checksum = zlib.crc32(after, checksum)
            if not complete or checksum != checksums[run]:
                raise DamagedFileError(
                    self.path, f"{self._whose} have changed at row {run * run_rows:,} or later"
                )

    def locate(self, file: h5py.File) -> tuple[int, int, np.ndarray]:
        """Return the offset of the logits in the file, the rows in a run, and each run's checksum."""
        expect("split", file.attrs["split"].decode(), self.split)
        expect("model", file.attrs["model"].decode(), self.model)
        offset, run_rows = _checked_layout(file, self.shape)
        return offset, run_rows, file["crc32"][()]

    @property
    def _whose(self) -> str:
        return f"the logits of {self.model!r} on split {self.split!r}"

    def _overwritten(self) -> ValueError:
        return ValueError(
            f"The file {self.path}, with {self._whose}, was overwritten while it was in use. "
            "Open the store again once the writer has finished."
        )


@dataclass(frozen=True, slots=True)
class LogitSlice(LogitFile):
    """One model's part of a single-file store."""

    group: str
    position: int
    provenance_json: str = "{}"

    @property
    def provenance(self) -> Provenance:
        return dict(json.loads(self.provenance_json))

    def locate(self, file: h5py.File) -> tuple[int, int, np.ndarray]:
        group = file[self.group]
        offset, run_rows = _checked_layout(group, (len(group["model"]), *self.shape))
        offset += self.position * 4 * self.shape[0] * self.shape[1]
        return offset, run_rows, group["crc32"][self.position]


def _checked_layout(group: h5py.Group, shape: tuple[int, ...]) -> tuple[int, int]:
    logits, checksums = group["logits"], group["crc32"]
    expect("shape", logits.shape, shape)
    expect("type", logits.dtype, np.dtype("<f4"))
    run_rows = int(checksums.attrs["run_rows"])
    expect("number of checksums", checksums.shape, (*shape[:-2], len(range(0, shape[-2], run_rows))))
    return offset_of(logits), run_rows


@lru_cache(maxsize=1 << 17)  # This exceeds the limit on a store's models, which analyses read in turn.
def _layout(logits: LogitFile) -> tuple[int, int, np.ndarray]:
    with opened(logits.path) as file:
        return logits.locate(file)


# The single-file form of a store


def states_format(file: h5py.File) -> bool:
    stated = file.attrs.get("format")
    return isinstance(stated, bytes) and stated == FORMAT.encode()


def check_format(path: Path) -> None:
    with opened(path) as file:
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


class SingleFileBackend(ReadOnlyBackend):
    """A read-only store in one HDF5 file. Opening it reads the catalogue, but no labels or logits."""

    path: Path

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
        with opened(self.path) as file:
            group = file[record["group"]]
            expect("shape", group["logits"].shape, (len(record["models"]), *axes.shape))
            expect("list of models", read_column(group["model"]).tolist(), record["models"])
            columns = {}
            for field, name in {"example_ids": "example", "labels": "labels"}.items():
                if record[f"has_{field}"]:
                    columns[field] = read_example_column(group, name, axes.shape[0])
            self._columns[record["name"]] = {
                name: read_example_column(group, name, axes.shape[0]) for name in record.get("columns", ())
            }
        return replace(axes, example_ids=columns.get("example_ids"), labels=columns.get("labels"))

    def columns(self, split: str) -> Columns:
        self.axes(split)  # This also reads the columns.
        return self._columns.get(split, {})

    def logits(self, split: str, model: str) -> Logits:
        record, position = self._records[split], self._positions[split][model]
        provenance = json.dumps(record["provenance"][position])
        shape = self.axes(split).shape
        return LogitSlice(
            str(self.path), self._identity, split, model, shape, record["group"], position, provenance
        )


def _read_catalogue(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        offset_of(file["catalogue"])
        catalogue: dict[str, Any] = disk.decode_record(file["catalogue"][()])
        n_models, n_classes = len(catalogue["models"]), catalogue["n_classes"] or 0
        shapes = [(len(split["models"]), split["n_examples"]) for split in catalogue["splits"]]
    n_examples = max((rows for _, rows in shapes), default=0)
    check_limits(f"The store {path}", models=n_models, examples=n_examples, classes=n_classes)
    claimed = sum(4 * models * rows * n_classes for models, rows in shapes)
    if claimed > path.stat().st_size:
        raise disk.DamagedFileError(path, f"it is smaller than the {claimed:,} bytes of logits that it lists")
    return catalogue
