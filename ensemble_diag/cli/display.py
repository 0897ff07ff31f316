"""Text and tables for a terminal. Nothing is read as markup, and no number is cut short."""

from collections.abc import Iterator, Mapping

import pandas as pd
import xarray as xr
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ensemble_diag.analysis.tables.notes import design_notes
from ensemble_diag.analysis.tables.summaries import COUNT
from ensemble_diag.analysis.tables.text import INTERVAL, Summary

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
