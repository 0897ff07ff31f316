"""Everything that a command outputs: text and tables on the terminal, result files, errors and warnings.

Text is never interpreted as markup, and no number is truncated.
"""

import io
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5netcdf
import pandas as pd
import xarray as xr
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ensemble_diag._atomic_write import check_writable, replacing
from ensemble_diag.analysis.summaries import widest_shapes
from ensemble_diag.analysis.table_text import COUNT, INTERVAL, Summary, design_notes, inert_table
from ensemble_diag.records import ID_NAME

SEE_OUT = "--out writes them all."
_MAX_ROWS = 100  # Longer tables are cut short on the screen.
_GAP = 2  # Spaces between columns.
_MIN_LABEL_WIDTH = 4


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot control the terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in str(text)
    )


def say(text: str = "", *, style: str = "") -> None:
    """Print a paragraph."""
    console = Console()
    for line in Text(printable(text), style=style).wrap(console, console.width):
        line.rstrip()
        console.print(line)


def print_table(table: pd.DataFrame, *, more: str = "") -> None:
    """Print a table, in several parts that each repeat the index if it is too wide.

    If `more` is given, only the first rows are printed, and `more` says where to find the rest.
    """
    shown = table.head(_MAX_ROWS) if more else table
    cells = shown.reset_index(allow_duplicates=True).map(printable).rename(columns=printable)
    widths = [max(map(cell_len, [name, *column])) for name, column in cells.items()]
    n_labels = table.index.nlevels
    console = Console()
    for part in _column_runs(widths, n_labels, console.width):
        # Row labels wrap to make room. If the terminal is still too narrow, lines overflow it.
        needed = sum(widths[column] + _GAP for column in part) + n_labels * (_MIN_LABEL_WIDTH + _GAP)
        grid = _grid(cells.iloc[:, [*range(n_labels), *part]], n_labels)
        Console(width=max(console.width, needed)).print(grid)
        say()
    if len(shown) < len(table):
        say(f"{len(table) - len(shown):,} more rows are not shown. {more}")


def print_by_split(cells: pd.DataFrame, remarks: Mapping[str, str] | None = None) -> None:
    """Print a table one split at a time, adding any remark on a split to its heading."""
    for split, rows in cells.groupby(level="split", sort=False):
        remark = (remarks or {}).get(str(split))
        say(f"Split {split}: {remark}" if remark else f"Split {split}", style="bold")
        print_table(rows.droplevel("split") if rows.index.nlevels > 1 else rows, more=SEE_OUT)


def summary_cells(table: Summary) -> pd.DataFrame:
    """Format a summary as text. The number of ensembles is shown only if it differs between rows."""
    cells = table.as_text()
    return cells[[*([COUNT] if table[COUNT].nunique() > 1 else []), *cells.columns.drop(COUNT)]]


def print_summary(table: Summary, remarks: Mapping[str, str] | None = None) -> None:
    """Print a summary one split at a time, followed by a note on what its cells mean."""
    print_by_split(summary_cells(table), remarks)
    counts = table[COUNT].unique()
    if counts.max() > 1:
        over = f"{counts[0]:,} ensembles" if len(counts) == 1 else "each row's ensembles"
        say(f"Mean ± sample standard deviation over {over}.")
    if table.note:
        say(table.note)


def estimate_cells(table: Summary, columns: list[str], *, digits: int = 4) -> pd.DataFrame:
    """Format a table of estimates, keeping those of `columns` that it has.

    Beside the table's own columns, there are `INTERVAL`, ``p``, and ``floor``, which marks the rows whose
    verdict depends on the floor under zero probabilities.
    """
    cells = table.as_text(digits=digits)
    if "ci_low" in table:
        cells[INTERVAL] = cells["ci_low"] + " to " + cells["ci_high"]
    if "p_value" in table:
        cells["p"] = ["<0.001" if p < 0.001 else number_text(p, ".3f") for p in table["p_value"]]
    if "floor_decides" in table and table["floor_decides"].any():
        cells["floor"] = (table["floor_decides"] > 0).map({True: "decides", False: ""})
    return cells.filter(columns)


def say_design(result: xr.Dataset) -> None:
    """Print the weights, groups, folds and correction used, under a table that is shown without its note."""
    if notes := design_notes(result.attrs):
        say(" ".join(notes))


def number_text(value: float, form: str = "z.4f") -> str:
    return "NaN" if pd.isna(value) else format(value, form)


def pivot_level(cells: pd.Series, level: str) -> pd.DataFrame:
    """Make a column for each value of an index level. Unlike `unstack`, this does not sort."""
    return pd.DataFrame(
        {name: column.droplevel(level) for name, column in cells.groupby(level=level, sort=False)}
    )


def _column_runs(widths: list[int], n_labels: int, room: int) -> Iterator[list[int]]:
    """Divide the columns into runs that fit beside the row labels, which get at most 2/3 of the width."""
    room -= min(sum(widths[:n_labels]) + _GAP * (n_labels - 1), room * 2 // 3)
    part: list[int] = []
    for column in range(n_labels, len(widths)):
        if part and sum(widths[each] + _GAP for each in [*part, column]) > room:
            yield part
            part = []
        part.append(column)
    yield part


def _grid(cells: pd.DataFrame, n_labels: int) -> Table:
    labels = [Column(Text(name), overflow="fold") for name in cells.columns[:n_labels]]
    values = [Column(Text(name), justify="right", no_wrap=True) for name in cells.columns[n_labels:]]
    grid = Table(*labels, *values, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for row in cells.itertuples(index=False):
        grid.add_row(*map(Text, row))
    return grid


# Writing results to files.

_SUFFIXES = (".csv", ".json", ".nc")


def check_destination(
    path: Path, inputs: Iterable[Path], suffixes: Collection[str] = _SUFFIXES, flag: str = "--out"
) -> None:
    """Refuse an output file that cannot be written or would overwrite an input."""
    check_writable(path, suffixes, flag)
    if any(path.resolve().is_relative_to(given.resolve()) for given in inputs):
        raise ValueError(f"{flag} {str(path)!r} would write over or into an input. Choose another place.")


def write_result(result: xr.Dataset, path: Path) -> None:
    """Write every value of a result as NetCDF, JSON or CSV, according to the path's suffix."""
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
    """Write a table's columns as CSV, escaping text that a spreadsheet would run as a formula."""
    inert_table(table).to_csv(path, index=False)


def _netcdf(result: xr.Dataset) -> memoryview:
    """Serialise a result in memory, because HDF5 crashes the process when a write to disk fails."""
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        result.dump_to_store(xr.backends.H5NetCDFStore(file))
    return buffer.getbuffer()


def _rows(result: xr.Dataset) -> pd.DataFrame:
    """Flatten a result to a row for each cell, with its labels, its variables and the result's attributes.

    Unrelated dimensions, such as bin and fraction, get separate runs of rows.
    """
    runs = [_rows_over(result, dims) for dims in widest_shapes(result)]
    table = pd.concat(runs, ignore_index=True)
    id_name = result["example"].attrs.get(ID_NAME) if "example" in result.coords else None
    if id_name and id_name not in table.columns:  # This lets the user join it to their own table.
        table.insert(table.columns.get_loc("example") + 1, id_name, table["example"])
    labels = [name for name in table.columns if name not in result.data_vars]
    settings = {f"setting_{name}": str(value) for name, value in result.attrs.items()}
    return table[[*labels, *result.data_vars]].assign(**settings)


def _rows_over(result: xr.Dataset, dims: tuple[Hashable, ...]) -> pd.DataFrame:
    """Flatten the variables whose dimensions are all among `dims`."""
    table = result.drop_dims(set(result.dims) - set(dims)).to_dataframe(dim_order=dims).reset_index()
    # Nullable types stop integers and booleans from becoming floats when other rows leave them empty.
    nullable = {"i": "Int64", "b": "boolean"}
    return table.astype({name: nullable.get(dtype.kind, dtype) for name, dtype in table.dtypes.items()})


# Printing errors and warnings.

# The Python options whose flags have a different name.
_FLAG_NAMES = {
    "n_jobs": "jobs",
    "n": "sample",
    "splits": "split",
    "metrics": "metric",
    "poolings": "pooling",
    "models": "model",
    "losses": "loss",
    "architectures": "architecture",
    "fractions": "fraction",
    "max_changes": "max_change",
    "shuffles": "heterogeneous",
}


class ErrorPrinter:
    """Prints errors and warnings as single lines on standard error, naming options by their flags."""

    def __init__(self, program: Any) -> None:
        commands = program.commands.values()
        self._flags = {flag for command in commands for option in command.params for flag in option.opts}
        self._warned: set[str] = set()

    def warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Print a warning once. The signature is that of `warnings.showwarning`."""
        if str(message) not in self._warned:
            self._warned.add(str(message))
            self._write("Warning", str(message))

    def error(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.strerror and error.filename:
            self._write("Error", f"{error.strerror}: {str(error.filename)!r}.")
        elif isinstance(error, MemoryError):
            self._write("Error", f"Out of memory. Ask for fewer ensembles or less detail. {error}")
        else:
            self._write("Error", str(error))

    def _write(self, level: str, message: str) -> None:
        print(f"{level}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)

    def as_flag(self, name: str, value: object) -> str | None:
        """Spell a Python option as a flag, or return None if no command has it. `...` means no value."""
        flag = "--" + _FLAG_NAMES.get(name, name).replace("_", "-")
        if flag not in self._flags:
            return None
        if value is ... or value is True:
            return flag
        if value is False:
            return f"--no-{flag[2:]}"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"{flag} {text if text.replace('_', '').isalnum() else repr(text)}"
