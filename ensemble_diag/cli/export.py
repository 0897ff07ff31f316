"""Results as files."""

import io
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path

import h5netcdf
import pandas as pd
import xarray as xr

from ensemble_diag._destinations import check_writable, replacing
from ensemble_diag.analysis.tables.spreadsheets import inert_table
from ensemble_diag.analysis.tables.summaries import widest_shapes
from ensemble_diag.store.records import ID_NAME

SUFFIXES = (".csv", ".json", ".nc")


def check_destination(
    path: Path, inputs: Iterable[Path], suffixes: Collection[str] = SUFFIXES, flag: str = "--out"
) -> None:
    """Refuse, before any work, a file that could not or should not be written."""
    check_writable(path, suffixes, flag)
    if any(path.resolve().is_relative_to(given.resolve()) for given in inputs):
        raise ValueError(f"{flag} {str(path)!r} would write over or into an input. Choose another place.")


def write_result(result: xr.Dataset, path: Path) -> None:
    """Write every value of a result."""
    with replacing(path) as draft:
        if path.suffix.lower() == ".nc":
            draft.write_bytes(_netcdf(result))
        elif path.suffix.lower() == ".json":
            _rows(result).to_json(
                draft, orient="records", double_precision=15, date_format="iso", date_unit="us", indent=1
            )
        else:
            write_csv(_rows(result), draft)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns of a table, with no cell that a spreadsheet would run."""
    inert_table(table).to_csv(path, index=False)


def _netcdf(result: xr.Dataset) -> memoryview:
    """Made in memory, since HDF5 crashes the process when a write to disk fails."""
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        result.dump_to_store(xr.backends.H5NetCDFStore(file))
    return buffer.getbuffer()


def _rows(result: xr.Dataset) -> pd.DataFrame:
    """A row for each cell of the result: its labels, its variables, then the result's attributes.

    Unrelated dimensions, such as bin and fraction, get separate runs of rows.
    """
    runs = [_run_of_rows(result, dims) for dims in widest_shapes(result)]
    table = pd.concat(runs, ignore_index=True)
    id_name = result["example"].attrs.get(ID_NAME) if "example" in result.coords else None
    if id_name and id_name not in table.columns:  # so that the table joins with the user's own
        table.insert(table.columns.get_loc("example") + 1, id_name, table["example"])
    labels = [name for name in table.columns if name not in result.data_vars]
    settings = {f"setting_{name}": str(value) for name, value in result.attrs.items()}
    return table[[*labels, *result.data_vars]].assign(**settings)


def _run_of_rows(result: xr.Dataset, dims: tuple[Hashable, ...]) -> pd.DataFrame:
    table = result.drop_dims(set(result.dims) - set(dims)).to_dataframe(dim_order=dims).reset_index()
    # These types keep whole numbers and booleans as they are beside the empty cells of other runs.
    nullable = {"i": "Int64", "b": "boolean"}
    return table.astype({name: nullable.get(dtype.kind, dtype) for name, dtype in table.dtypes.items()})
