"""Text and tables for a terminal. Nothing is read as markup, and no number is cut short."""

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
from ensemble_diag.analysis.summaries import COUNT, widest_shapes
from ensemble_diag.analysis.table_text import INTERVAL, Summary, design_notes, inert_table
from ensemble_diag.records import ID_NAME

MOST_ROWS = 100
REST = "--out writes them all."
_GAP = 2


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a name cannot steer the terminal."""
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
    """Print a table, in parts if it is too wide. Each part repeats the index.

    With `more`, which says where to find the rest, only the first rows are printed.
    """
    shown = table.head(MOST_ROWS) if more else table
    cells = shown.reset_index(allow_duplicates=True).map(printable).rename(columns=printable)
    widths = [max(map(cell_len, [name, *column])) for name, column in cells.items()]
    n_labels = table.index.nlevels
    console = Console()
    for part in _parts(widths, n_labels, console.width):
        # Labels fold to make room. In a terminal too narrow even so, lines run over and are not cropped.
        needed = sum(widths[column] + _GAP for column in part) + n_labels * (4 + _GAP)
        grid = _grid(cells.iloc[:, [*range(n_labels), *part]], n_labels)
        Console(width=max(console.width, needed)).print(grid)
        say()
    if len(shown) < len(table):
        say(f"{len(table) - len(shown):,} more rows are not shown. {more}")


def print_by_split(cells: pd.DataFrame, remarks: Mapping[str, str] | None = None) -> None:
    """Print a table one split at a time, with any remark on a split in its heading."""
    for split, rows in cells.groupby(level="split", sort=False):
        remark = (remarks or {}).get(str(split))
        say(f"Split {split}: {remark}" if remark else f"Split {split}", style="bold")
        print_table(rows.droplevel("split") if rows.index.nlevels > 1 else rows, more=REST)


def summary_cells(table: Summary) -> pd.DataFrame:
    """A summary as text, with the number of ensembles only if it differs between rows."""
    cells = table.as_text()
    return cells[[*([COUNT] if table[COUNT].nunique() > 1 else []), *cells.columns.drop(COUNT)]]


def print_summary(table: Summary, remarks: Mapping[str, str] | None = None) -> None:
    """Print a summary, one split at a time, and say what its cells mean."""
    print_by_split(summary_cells(table), remarks)
    counts = table[COUNT].unique()
    if counts.max() > 1:
        over = f"{counts[0]:,} ensembles" if len(counts) == 1 else "each row's ensembles"
        say(f"Mean ± sample standard deviation over {over}.")
    if table.note:
        say(table.note)


def interval_cells(text: pd.DataFrame) -> dict[str, pd.Series]:
    return {INTERVAL: text["ci_low"] + " to " + text["ci_high"]}


def say_design(result: xr.Dataset) -> None:
    """The weights, groups, folds and correction, under a table that is printed without its note."""
    if notes := design_notes(result.attrs):
        say(" ".join(notes))


def number_text(value: float, form: str = "z.4f") -> str:
    return "NaN" if pd.isna(value) else format(value, form)


def p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else number_text(p_value, ".3f")


def spread_out(cells: pd.Series, level: str) -> pd.DataFrame:
    """A column for each value of one level. Unlike `unstack`, this keeps the order of rows and columns."""
    return pd.DataFrame(
        {name: column.droplevel(level) for name, column in cells.groupby(level=level, sort=False)}
    )


def _parts(widths: list[int], n_labels: int, room: int) -> Iterator[list[int]]:
    """Runs of columns that fit beside the labels, which are given at most two thirds of the room."""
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


# Results as files.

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


# Errors and warnings as single plain lines, in the words of the command line.

# Python's names that are not simply the flag with underscores.
_RENAMED = {
    "n_jobs": "jobs",
    "n": "sample",
    "splits": "split",
    "metrics": "metric",
    "poolings": "pooling",
    "models": "model",
    "losses": "loss",
    "architectures": "architecture",
    "fractions": "fraction",
    "shuffles": "heterogeneous",
}


class ErrorPrinter:
    """Writes to standard error, and knows the program's flag for each of Python's options."""

    def __init__(self, program: Any) -> None:
        commands = program.commands.values()
        self._flags = {flag for command in commands for option in command.params for flag in option.opts}
        self._warned: set[str] = set()

    def warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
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
        """Python's option as it is typed here, if any command has it. A value of `...` is left out."""
        flag = "--" + _RENAMED.get(name, name).replace("_", "-")
        if flag not in self._flags:
            return None
        if value is ... or value is True:
            return flag
        if value is False:
            return f"--no-{flag[2:]}"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"{flag} {text if text.replace('_', '').isalnum() else repr(text)}"
