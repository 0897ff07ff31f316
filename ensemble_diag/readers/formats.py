"""Open a file of any supported format, as a table or as named arrays that have not been read yet.

To add a binary format, write a function like `_npz` and list its suffixes in `_BINARY`.
"""

import csv
import json
import pickle
import re
import zipfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import h5py
import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from ensemble_diag._extras import require
from ensemble_diag._messages import listing, option
from ensemble_diag.readers.layout import LABEL_NAMES, SCORE_NAMES, FileLayout, plain_name
from ensemble_diag.readers.lazy_arrays import LazyArray, find_arrays
from ensemble_diag.readers.tables import are_records, as_pandas, as_table
from ensemble_diag.readers.text import DAMAGE, read_text
from ensemble_diag.validation.meta import check_fits, check_limits

Contents: TypeAlias = pd.DataFrame | dict[str, LazyArray]

_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_TEXT = (".csv", ".tsv", ".txt", ".dat", ".tab", *_COMPRESSED)
_PICKLES = (".pkl", ".pickle", ".p")
_JSON = (".json", ".jsonl", ".ndjson")


@contextmanager
def opened(file: Path, layout: FileLayout, *, scores: bool = True) -> Iterator[Contents]:
    """Yield the contents of a file. Its arrays can be read until the block ends.

    For a file without `scores`, delimited text is left as text.
    """
    suffix = _suffix(file)
    with ExitStack() as closing:
        if suffix in _BINARY:
            contents = _BINARY[suffix](file, layout, closing)
        elif suffix in _JSON:
            contents = _objects(file, _json(file), layout)
        elif suffix == ".xlsx":
            contents = _workbook(file, layout, scores)
        elif suffix in _PICKLES or _starts_like_a_pickle(file):
            _check_pickle_allowed(str(file), layout)
            with _parsing(file, "a pickle", Exception):
                loaded = pd.read_pickle(file)
            contents = _objects(file, loaded, layout)
        elif suffix in _TEXT or not suffix:
            contents = _text(file, layout, scores)
        else:
            raise ValueError(
                f"{file} is not in a format that can be read: .npy, .npz, .csv, .tsv, .txt, .json, .jsonl, "
                ".xlsx, .parquet, .feather, .h5, .pt, .safetensors or a pickle. Save it as one of these, or "
                "load it yourself and pass it to from_arrays."
            )
        if isinstance(contents, pd.DataFrame) and layout.key is not None and "key" not in contents.attrs:
            raise ValueError(f"{file} is a single table. Leave out {option('key')}.")
        yield contents


def is_data_file(file: Path) -> bool:
    """Return whether a file in a model's folder may hold its predictions, rather than settings or weights."""
    known = [*_BINARY, *_TEXT, *_PICKLES, ".xlsx", ".jsonl", ".ndjson"]
    if plain_name(file.name.partition(".")[0]) not in (*SCORE_NAMES, *LABEL_NAMES):
        known = [suffix for suffix in known if suffix not in (*_JSON, ".xlsx", ".safetensors")]
    return file.is_file() and _suffix(file) in known and file.name[0] != "."


def _suffix(file: Path) -> str:
    """Return the suffix that gives the format, looking through the compression of a JSON file."""
    inner = Path(file.stem).suffix.lower()
    return inner if inner in _JSON and file.suffix.lower() in _COMPRESSED else file.suffix.lower()


@contextmanager
def _parsing(file: Path, form: str, errors: Any = DAMAGE) -> Iterator[None]:
    """Turn a parser's errors into a ValueError that names the file."""
    try:
        yield
    except errors as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{file} cannot be read as {form} ({reason}). Check that it is complete, and in that format."
        ) from error


def _text(file: Path, layout: FileLayout, scores: bool) -> pd.DataFrame:
    return read_text(
        file, header=layout.header, as_text=layout.named_columns, scores=scores, encoding=layout.encoding
    )


def _json(file: Path) -> Any:
    """Parse JSON, or JSON Lines as a list."""
    with _parsing(file, "JSON", (*DAMAGE, RecursionError)):
        with get_handle(file, "rb", compression="infer", is_text=False) as stream:
            text = stream.handle.read()
        if _suffix(file) != ".json":  # Line breaks are kept, so that an error names the right line.
            text = b"[%b]" % re.sub(rb"(?<=\S)(?=[ \t\r]*\n\s*\S)", b",", text.removeprefix(BOM_UTF8))
        return json.loads(text)


def _workbook(file: Path, layout: FileLayout, scores: bool) -> Contents:
    """Read a sheet as delimited text, which has the rules for titles, headers and blank rows."""
    require("openpyxl", extra="excel", to=f"read {file}")
    with _parsing(file, "an Excel workbook", Exception):
        sheets = pd.read_excel(file, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    key = _chosen_table(file, [name for name, sheet in sheets.items() if sheet.size], layout)
    with TemporaryDirectory() as folder:
        copy = Path(folder, "sheet.csv")
        cells = sheets[key].loc[:, sheets[key].ne("").any()]
        cells.to_csv(copy, header=False, index=False, quoting=csv.QUOTE_NONNUMERIC)
        try:
            table = _text(copy, replace(layout, encoding=None), scores)
        except ValueError as error:
            raise ValueError(str(error).replace(str(copy), str(file))) from None
    table.attrs["key"] = key
    return table


def _chosen_table(file: Path, names: list[str], layout: FileLayout) -> str:
    """Return the sheet or table that `key=` names, or else the only one."""
    found = [name for name in names if layout.key is None or name == str(layout.key)]
    if len(found) != 1:
        advice = f"Choose one with {option('key')}, or save it alone." if names else "Save it again."
        raise ValueError(f"{file} holds the tables {listing(names) or 'none'}, where one is needed. {advice}")
    return found[0]


def _npy(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    with _parsing(file, "a NumPy array"), file.open("rb") as stream:
        shape, dtype = _npy_header(stream)
    if dtype.hasobject:
        _check_pickle_allowed(f"{file} holds Python objects, so it", layout)
        with _parsing(file, "a NumPy array", Exception):
            loaded = np.load(file, allow_pickle=True)
        return _objects(file, loaded.tolist(), layout)
    mapped = _parsing(file, "a NumPy array")(partial(np.lib.format.open_memmap, file, mode="r"))
    return {"": LazyArray(shape, dtype.kind, mapped)}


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
            entries[member.removesuffix(".npy")] = LazyArray(
                shape, dtype.kind, partial(load, member, shape, dtype)
            )
    return entries


def _hdf5(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    entries = {}

    def note(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            entries[key] = LazyArray(item.shape, item.dtype.kind, lambda: item)

    with _parsing(file, "HDF5", (*DAMAGE, RuntimeError, KeyError)):
        closing.enter_context(h5py.File(file, "r")).visititems(note)
    closing.enter_context(_parsing(file, "HDF5", OSError))  # Damage may show only when data is read.
    return entries


def _parquet(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    parquet = require("pyarrow.parquet", extra="parquet", to=f"read {file}")
    with _parsing(file, "Parquet"):
        claimed = parquet.read_metadata(file)
    check_limits(str(file), examples=claimed.num_rows, classes=claimed.num_columns)
    check_fits(str(file), (claimed.num_rows, claimed.num_columns), 8)
    with _parsing(file, "Parquet"):
        return as_table(parquet.read_table(file))


def _feather(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    ipc = require("pyarrow.ipc", extra="parquet", to=f"read {file}")
    with _parsing(file, "an Arrow file"), file.open("rb") as stream:
        read = ipc.open_file if stream.peek().startswith(b"ARROW1") else ipc.open_stream
        return as_table(read(stream).read_all())


def _safetensors(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    safetensors = require("safetensors", extra="safetensors", to=f"read {file}")

    def load(key: str, dtype: str) -> Any:
        if needs_torch := dtype.startswith(("BF", "F8")):  # NumPy lacks these types.
            require("torch", extra="torch", to=f"read the {dtype} numbers of {file}")
        with safetensors.safe_open(file, "pt" if needs_torch else "np") as tensors:
            return tensors.get_tensor(key)

    with _parsing(file, "safetensors", Exception), safetensors.safe_open(file, "np") as tensors:
        parts = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118 - It is not a dict.
        headers = [(key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()]
    return {
        key: LazyArray(shape, "f" if "F" in dtype else "i", partial(load, key, dtype))
        for key, shape, dtype in headers
        if shape
    }


def _torch(file: Path, layout: FileLayout, closing: ExitStack) -> Contents:
    torch = require("torch", extra="torch", to=f"read {file}")
    try:
        with _parsing(file, "a PyTorch file", Exception):  # Damaged bytes can raise any error.
            mapped = zipfile.is_zipfile(file)  # The format before PyTorch 1.6 cannot be mapped.
            loaded = torch.load(file, map_location="cpu", weights_only=not layout.allow_pickle, mmap=mapped)
    except ValueError as error:
        if isinstance(error.__cause__, pickle.UnpicklingError):
            subject = f"{file} is damaged or holds more than tensors (NumPy arrays, say). If intact, it"
            _check_pickle_allowed(subject, layout)
        raise
    return _objects(file, loaded, layout)


def _starts_like_a_pickle(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(1) == pickle.PROTO


def _objects(file: Path, loaded: Any, layout: FileLayout) -> Contents:
    """Interpret loaded Python objects as a table or as named arrays."""
    if (table := as_table(loaded)) is not None:
        return table
    if isinstance(loaded, dict) and (layout.key is None or are_records(loaded.get(layout.key))):
        records = {str(key): part for key, part in loaded.items() if are_records(part)}
        if records and not any(plain_name(key) in SCORE_NAMES for key in loaded if str(key) not in records):
            table = as_pandas(records[key := _chosen_table(file, list(records), layout)])
            table.attrs["key"] = key
            return table
    return find_arrays(loaded, as_pieces=bool({"batch", "model"} & set(layout.axis_names)))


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
    **dict.fromkeys((".feather", ".arrow"), _feather),
    ".safetensors": _safetensors,
    **dict.fromkeys((".pt", ".pth", ".th"), _torch),
}
