"""Results as files."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
import xarray as xr

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a file that `write_result` could not or should not write."""
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"--out {str(path)!r} must end in one of {', '.join(_WRITERS)}.")
    if path.is_dir():
        raise ValueError(f"--out {str(path)!r} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise ValueError(f"--out {str(path)!r} is in a folder that does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"--out {str(path)!r} is in a folder that cannot be written to. Choose another.")
    if any(path.resolve().is_relative_to(given.resolve()) for given in inputs):
        raise ValueError(f"--out {str(path)!r} would write over or into an input. Choose another place.")


def write_result(result: xr.Dataset, path: Path) -> None:
    """Write every value of a result. An older file is replaced only by a complete one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ensemble-diag-") as folder:
        draft = Path(folder, path.name)
        _WRITERS[path.suffix.lower()](result, draft)
        draft.replace(path)


def _rows(result: xr.Dataset) -> pd.DataFrame:
    """A row for each cell of the result: its labels, its variables, then the result's attributes."""
    table = result.to_dataframe().reset_index()
    labels = [name for name in table.columns if name not in result.data_vars]
    settings = {f"setting_{name}": str(value) for name, value in result.attrs.items()}
    return table[[*labels, *result.data_vars]].assign(**settings)


def _inert(value: object) -> object:
    """Spreadsheets read a cell that starts with an apostrophe as text, never as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _write_csv(result: xr.Dataset, path: Path) -> None:
    table = _rows(result)
    text = table.select_dtypes(exclude=["number", "bool"]).columns
    table[text] = table[text].map(_inert)
    table.rename(columns=_inert).to_csv(path, index=False)


def _write_json(result: xr.Dataset, path: Path) -> None:
    _rows(result).to_json(path, orient="records", double_precision=15, indent=1)


def _write_netcdf(result: xr.Dataset, path: Path) -> None:
    result.to_netcdf(path, engine="h5netcdf")


_WRITERS: dict[str, Callable[[xr.Dataset, Path], None]] = {
    ".csv": _write_csv,
    ".json": _write_json,
    ".nc": _write_netcdf,
}
