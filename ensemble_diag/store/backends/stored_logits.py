"""Checksummed reads of one model's logits, in either form of store.

They are read by file offset, because h5py holds one lock for the whole process and plain reads hold none.
"""

import json
import os
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import h5py
import numpy as np

from ensemble_diag._machine import machine_id
from ensemble_diag.store.backends import hdf5
from ensemble_diag.store.backends.disk import DamagedFileError
from ensemble_diag.store.records import Provenance


class Identity(NamedTuple):
    """What tells a file from one that later takes its name."""

    machine: str
    device: int
    inode: int
    size: int
    modified: int  # in nanoseconds


def identity_of(file: str | os.PathLike[str] | int) -> Identity | None:
    """None if the file is missing."""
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
    """One model's file as it was when it was looked at. It holds no data and keeps nothing open."""

    path: str
    identity: Identity | None
    split: str
    model: str
    shape: tuple[int, int]

    @property
    def provenance(self) -> Provenance:
        with hdf5.opened(self.path) as file:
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
        """Where the logits start in the file, how many rows a run has, and each run's checksum."""
        hdf5.expect("split", file.attrs["split"].decode(), self.split)
        hdf5.expect("model", file.attrs["model"].decode(), self.model)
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
    hdf5.expect("shape", logits.shape, shape)
    hdf5.expect("type", logits.dtype, np.dtype("<f4"))
    run_rows = int(checksums.attrs["run_rows"])
    hdf5.expect("number of checksums", checksums.shape, (*shape[:-2], len(range(0, shape[-2], run_rows))))
    return hdf5.offset_of(logits), run_rows


@lru_cache(maxsize=1 << 17)  # above the most models of a store, which an analysis goes through in turn
def _layout(logits: LogitFile) -> tuple[int, int, np.ndarray]:
    with hdf5.opened(logits.path) as file:
        return logits.locate(file)
