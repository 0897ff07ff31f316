"""The HDF5 datasets of both forms of store, as docs/store-format.md specifies them.

A folder's files are built in memory, so that a full disk is an ordinary error from an ordinary write.
"""

import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from ensemble_diag.scores.arrays import frozen
from ensemble_diag.store.backends.disk import DamagedFileError
from ensemble_diag.store.records import Changes, Provenance

RUN_BYTES = 1 << 16
LIBVER = ("v108", "v108")  # the oldest form of HDF5 that checksums its own metadata
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."  # netCDF's own marker
_SINCE = {
    unit: f"{prefix}seconds since 1970-01-01"
    for unit, prefix in {"s": "", "ms": "milli", "us": "micro", "ns": "nano"}.items()
}


def encode_logits(split: str, model: str, logits: np.ndarray, provenance: Provenance) -> memoryview:
    """The file of one model on one split."""
    logits = np.ascontiguousarray(logits, dtype="<f4")
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBVER) as file:
        set_text(file, split=split, model=model, provenance=json.dumps(provenance))
        name_axes(file.create_dataset("logits", data=logits), "example", "class")
        name_axes(file.create_dataset("crc32", data=run_checksums(logits)), "run")
        file["crc32"].attrs["run_rows"] = rows_per_run(logits.shape[1])
    return buffer.getbuffer()


def encode_column(split: str, name: str, values: np.ndarray) -> memoryview:
    """The file of a split's labels or example ids."""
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
    """The file of one change to the columns that describe a split's examples."""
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
        names, held = json.loads(file.attrs["columns"]), list(file)  # a list: `in file` hides damage
        return {name: read_example_column(file, name, n_examples) if name in held else None for name in names}


def read_example_column(group: h5py.Group, name: str, n_examples: int) -> np.ndarray:
    expect(f"shape of {name}", group[name].shape, (n_examples,))
    return read_column(group[name])


def rows_per_run(n_classes: int) -> int:
    """A power of two, so that blocks of examples tend to begin and end where runs do."""
    return 1 << max((RUN_BYTES // (4 * n_classes)).bit_length() - 1, 0)


def run_checksums(logits: np.ndarray) -> np.ndarray:
    rows = rows_per_run(logits.shape[1])
    return np.array([zlib.crc32(logits[row : row + rows].data) for row in range(0, len(logits), rows)], "<u4")


def add_column(group: h5py.Group, name: str, values: np.ndarray) -> h5py.Dataset:
    """A dataset with one checksum for all its bytes."""
    kind = values.dtype.kind
    stored = utf8(values) if kind == "U" else values.view({"b": "i1", "M": "i8"}.get(kind, values.dtype))
    dataset = group.create_dataset(name, data=stored)
    dataset.attrs["crc32"] = zlib.crc32(stored.tobytes())
    if kind == "U":  # these attributes are the ones that xarray goes by
        # h5netcdf needs this one, but with netCDF4 xarray would decode the text twice. So its type is
        # an HDF5 array, which netCDF4 skips.
        dataset.attrs.create("_Encoding", np.array([b"utf-8"]), dtype=np.dtype(("S5", (1,))))
    elif kind == "b":
        set_text(dataset, dtype="bool")
    elif kind == "M":
        set_text(dataset, units=_SINCE[np.datetime_data(values.dtype)[0]])
    return dataset


def read_column(dataset: h5py.Dataset) -> np.ndarray:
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
    """Where a dataset's bytes begin. A header that claims more than its file holds is refused."""
    offset = dataset.id.get_offset()
    if offset is None or offset + dataset.nbytes > dataset.file.id.get_filesize():
        raise ValueError(f"it does not hold the {dataset.nbytes:,} bytes of {dataset.name} in one piece")
    return int(offset)


def set_text(owner: h5py.HLObject, **attributes: str) -> None:
    for name, text in attributes.items():
        owner.attrs[name] = utf8(np.array(text))


def utf8(text: np.ndarray) -> np.ndarray:
    """Fixed-length strings: HDF5 keeps the other sort in a heap that no checksum covers."""
    encoded = np.strings.encode(text, "utf-8")
    width = max(encoded.itemsize, 2)  # netCDF would join one-byte strings into one word
    return encoded.astype(h5py.string_dtype("utf-8", width))


def name_axes(dataset: h5py.Dataset, *dimensions: str) -> None:
    """Attach a scale to each axis: the group's dataset of that name, or else a bare dimension."""
    group = dataset.parent
    for axis, (dimension, size) in enumerate(zip(dimensions, dataset.shape, strict=True)):
        if dimension not in group:  # never written, so it takes no space
            group.create_dataset(dimension, (size,), dtype="f4").make_scale(f"{_BARE_DIMENSION}{size:10}")
        elif not group[dimension].is_scale:
            group[dimension].make_scale(dimension)
        dataset.dims[axis].attach_scale(group[dimension])


@contextmanager
def opened(path: str | Path) -> Iterator[h5py.File]:
    """A file of a store. Whatever goes wrong while it is open is reported as damage to it."""
    try:
        # Through a Python file HDF5 takes no lock, and does not clash with the user's own open handle.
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
    if found != expected:
        raise ValueError(f"its {what} is {found!r}, not {expected!r}")
