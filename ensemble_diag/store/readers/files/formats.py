"""Opening a file of any format, as a table or as named arrays that are not read yet."""

import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import h5py
import numpy as np
import pandas as pd

from ensemble_diag._extras import require
from ensemble_diag._messages import option
from ensemble_diag.store.readers.files.entries import Entry, flattened
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.readers.tables.frames import as_table
from ensemble_diag.store.readers.tables.text import read_text
from ensemble_diag.store.validation.limits import check_fits, check_limits

Contents: TypeAlias = pd.DataFrame | dict[str, Entry]

TEXT = (".csv", ".tsv", ".txt", ".dat", ".tab", ".gz", ".bz2", ".xz")
PICKLES = (".pkl", ".pickle", ".p")
_DAMAGE = (OSError, ValueError, EOFError, OverflowError, TokenError, zipfile.BadZipFile, zlib.error)


@contextmanager
def opened(file: Path, layout: FileLayout, *, scores: bool = True) -> Iterator[Contents]:
    """What a file holds. The entries can be read until the block ends. Text without `scores` stays text."""
    suffix = file.suffix.lower()
    with ExitStack() as closing:
        if suffix in _BINARY:
            yield _BINARY[suffix](file, layout, closing)
        elif suffix in PICKLES or _starts_like_a_pickle(file):
            yield _pickle(file, layout)
        elif suffix in TEXT or not suffix:
            named = (layout.id_column, layout.label_column, *(column for _, column in layout.describing))
            spelled = (column for column in named if column is not None)
            yield read_text(file, header=layout.header, spelled=spelled, scores=scores)
        else:
            raise ValueError(
                f"{file} is not in a format that can be read: .npy, .npz, .csv, .tsv, .txt, .parquet, .h5, "
                ".pt or a pickle. Save it as one of these, or load it yourself and pass it to from_arrays."
            )


def is_data_file(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in (*_BINARY, *TEXT, *PICKLES) and file.name[0] != "."


@contextmanager
def _parsing(file: Path, form: str, errors: Any = _DAMAGE) -> Iterator[None]:
    try:
        yield
    except errors as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{file} cannot be read as {form} ({reason}). Check that it is complete, and in that format."
        ) from error


def _npy(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    with _parsing(file, "a NumPy array"), file.open("rb") as stream:
        shape, dtype = _npy_header(stream)
    if dtype.hasobject:
        _check_pickle_allowed(f"{file} holds Python objects, so it", layout)
        with _parsing(file, "a NumPy array", Exception):
            loaded = np.load(file, allow_pickle=True)
        return _objects(loaded.tolist(), layout)
    mapped = _parsing(file, "a NumPy array")(partial(np.lib.format.open_memmap, file, mode="r"))
    return {"": Entry(shape, dtype.kind, mapped)}


def _npy_header(stream: Any) -> tuple[tuple[int, ...], np.dtype]:
    first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


def _npz(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    def load(member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        check_fits(f"{member!r} in {file}", shape, dtype.itemsize)
        if dtype.hasobject:
            _check_pickle_allowed(f"{member!r} in {file} holds Python objects, so it", layout)
        with _parsing(file, "a NumPy archive"), archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=layout.allow_pickle)

    entries = {}
    with _parsing(file, "a NumPy archive"):
        archive = closing.enter_context(zipfile.ZipFile(file))
        for member in archive.namelist():
            with archive.open(member) as stream:
                shape, dtype = _npy_header(stream)
            entries[member.removesuffix(".npy")] = Entry(
                shape, dtype.kind, partial(load, member, shape, dtype)
            )
    return entries


def _hdf5(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    entries = {}

    def note(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            entries[key] = Entry(item.shape, item.dtype.kind, lambda: item)

    with _parsing(file, "HDF5", (*_DAMAGE, RuntimeError, KeyError)):
        closing.enter_context(h5py.File(file, "r")).visititems(note)
    closing.enter_context(_parsing(file, "HDF5", OSError))  # damage may show only when a dataset is read
    return entries


def _parquet(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    parquet = require("pyarrow.parquet", extra="parquet", to=f"read {file}")
    with _parsing(file, "Parquet"):
        claimed = parquet.read_metadata(file)
    check_limits(str(file), examples=claimed.num_rows, classes=claimed.num_columns)
    check_fits(str(file), (claimed.num_rows, claimed.num_columns), 8)
    with _parsing(file, "Parquet"):
        return pd.read_parquet(file)


def _torch(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    torch = require("torch", extra="torch", to=f"read {file}")
    try:
        with _parsing(file, "a PyTorch file", Exception):  # unpickling damaged bytes can raise anything
            mapped = zipfile.is_zipfile(file)  # the format before PyTorch 1.6 cannot be mapped
            loaded = torch.load(file, map_location="cpu", weights_only=not layout.allow_pickle, mmap=mapped)
    except ValueError as error:
        if isinstance(error.__cause__, pickle.UnpicklingError):
            subject = f"{file} is damaged or holds more than tensors (NumPy arrays, say). If intact, it"
            _check_pickle_allowed(subject, layout)
        raise
    return _objects(loaded, layout)


def _starts_like_a_pickle(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(1) == pickle.PROTO


def _pickle(file: Path, layout: FileLayout) -> Contents:
    _check_pickle_allowed(str(file), layout)
    with _parsing(file, "a pickle", Exception):
        loaded = pd.read_pickle(file)
    return _objects(loaded, layout)


def _objects(loaded: Any, layout: FileLayout) -> Contents:
    if (table := as_table(loaded)) is not None:
        return table
    return flattened(loaded, as_pieces=bool({"batch", "model"} & set(layout.axis_names)))


def _check_pickle_allowed(subject: str, layout: FileLayout) -> None:
    if not layout.allow_pickle:
        raise ValueError(
            f"{subject} is a pickle, and loading a pickle can run any code that its author put in it. If you "
            f"trust the file, pass {option('allow_pickle', True)}."
        )


_BINARY = {
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc"), _hdf5),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    **dict.fromkeys((".pt", ".pth", ".th"), _torch),
}
