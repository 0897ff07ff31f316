"""The HDF5 files of a store, as docs/store-format.md specifies them.

Files are built in memory, so that a full disk is an ordinary error from an ordinary write. Logits are read
by file offset, because h5py holds one lock for the whole process and plain reads hold none.
"""

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np

from ensemble_diag.store.arrays import frozen
from ensemble_diag.store.disk import damaged
from ensemble_diag.store.records import Provenance

RUN_BYTES = 1 << 16
_LIBVER = ("v108", "v108")  # the oldest form of HDF5 that checksums its own metadata
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."  # netCDF's own marker


def encode_logits(split: str, model: str, logits: np.ndarray, provenance: Provenance) -> memoryview:
    """The file of one model on one split."""
    # A power of two, so that blocks of examples tend to begin and end where runs do.
    run_rows = 1 << max((RUN_BYTES // logits[0].nbytes).bit_length() - 1, 0)
    logits = np.ascontiguousarray(logits, dtype="<f4")
    checksums = [zlib.crc32(logits[row : row + run_rows].data) for row in range(0, len(logits), run_rows)]
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=_LIBVER) as file:
        for name, text in {"split": split, "model": model, "provenance": json.dumps(provenance)}.items():
            file.attrs[name] = _utf8(np.array(text))
        _add_variable(file, "logits", logits, ["example", "class"])
        _add_variable(file, "crc32", np.array(checksums, dtype="<u4"), ["run"]).attrs["run_rows"] = run_rows
    return buffer.getbuffer()


def encode_column(name: str, values: np.ndarray) -> memoryview:
    """The file of a split's labels or example ids."""
    stored = _utf8(values) if values.dtype.kind == "U" else values
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=_LIBVER) as file:
        _add_variable(file, name, stored, ["example"]).attrs["crc32"] = zlib.crc32(stored.tobytes())
    return buffer.getbuffer()


def read_column(path: Path, name: str, n_examples: int) -> np.ndarray:
    with _opened(path) as file:
        _expect("shape", file[name].shape, (n_examples,))
        values = file[name][()]
        _expect("checksum", zlib.crc32(values.tobytes()), int(file[name].attrs["crc32"]))
    return frozen(np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values)


def _utf8(text: np.ndarray) -> np.ndarray:
    """Fixed-length strings: HDF5 keeps the other sort in a heap that no checksum covers."""
    encoded = np.strings.encode(text, "utf-8")
    return encoded.astype(h5py.string_dtype("utf-8", encoded.itemsize))


def _add_variable(group: h5py.Group, name: str, values: np.ndarray, dimensions: list[str]) -> h5py.Dataset:
    dataset = group.create_dataset(name, data=values)
    for axis, (dimension, size) in enumerate(zip(dimensions, values.shape, strict=True)):
        scale = group.create_dataset(dimension, (size,), dtype="f4")  # never written, so it takes no space
        scale.make_scale(f"{_BARE_DIMENSION}{size:10}")
        dataset.dims[axis].attach_scale(scale)
    return dataset


@contextmanager
def _opened(path: str | Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:  # published files never change
            yield file
    except PermissionError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, error) from error


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"its {what} is {found!r}, not {expected!r}")


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True, slots=True)
class LogitFile:
    """One model's file as it was when it was looked at. It holds no data and keeps nothing open."""

    path: str
    identity: tuple[int, int, int] | None
    split: str
    model: str
    shape: tuple[int, int]

    @classmethod
    def look_at(cls, path: str, split: str, model: str, shape: tuple[int, int]) -> "LogitFile":
        try:
            return cls(path, _identity(os.stat(path)), split, model, shape)  # noqa: PTH116 (a Path is slower)
        except FileNotFoundError:  # an error only for those who go on to read this model
            return cls(path, None, split, model, shape)

    @property
    def provenance(self) -> Provenance:
        with _opened(self.path) as file:
            return dict(json.loads(file.attrs["provenance"]))

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if start == stop:
            return
        row_bytes = 4 * self.shape[1]
        wanted = out.data.cast("B")
        with self._open() as file:
            offset, run_rows, checksums = _layout(self)
            first, last = start // run_rows, (stop - 1) // run_rows
            file.seek(offset + first * run_rows * row_bytes)
            # A checksum covers a whole run, so the rest of the first and last runs is read too.
            before = file.read((start - first * run_rows) * row_bytes)
            complete = file.readinto(wanted) == (stop - start) * row_bytes
            after = file.read((min((last + 1) * run_rows, self.shape[0]) - stop) * row_bytes)
        for run in range(first, last + 1):
            begin = (run * run_rows - start) * row_bytes
            checksum = zlib.crc32(before) if run == first else 0
            checksum = zlib.crc32(wanted[max(begin, 0) : begin + run_rows * row_bytes], checksum)
            if run == last:
                checksum = zlib.crc32(after, checksum)
            if not complete or checksum != checksums[run]:
                raise damaged(
                    self.path, f"the logits of {self.model!r} from row {run * run_rows:,} on have changed"
                )

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        try:
            with open(self.path, "rb") as file:  # noqa: PTH123 (a Path is slower)
                if _identity(os.fstat(file.fileno())) != self.identity:
                    raise ValueError(
                        f"The file {self.path}, with {self.model!r} on split {self.split!r}, was overwritten "
                        "while it was in use. Run the call again once the writer has finished."
                    )
                yield file
        except FileNotFoundError as error:
            raise damaged(self.path, "it is missing") from error


@lru_cache(maxsize=1 << 15)
def _layout(logits: LogitFile) -> tuple[int, int, np.ndarray]:
    """Where the logits start in the file, how many rows a run has, and each run's checksum."""
    with _opened(logits.path) as file:
        _expect("split", file.attrs["split"], logits.split.encode())
        _expect("model", file.attrs["model"], logits.model.encode())
        values, checksums = file["logits"], file["crc32"]
        _expect("shape", values.shape, logits.shape)
        _expect("type", values.dtype, np.dtype("<f4"))
        run_rows = int(checksums.attrs["run_rows"])
        _expect("number of checksums", checksums.shape, (len(range(0, logits.shape[0], run_rows)),))
        return int(values.id.get_offset()), run_rows, checksums[()]
