"""Delimited text as a DataFrame: where it starts, what parts its cells, and whether it has a header."""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.store.readers.layout import ID_NAMES, LABEL_NAMES, ROW_NUMBER_NAMES, plain
from ensemble_diag.store.readers.tables.columns import MISSING, has_role

Row = list[str]

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEADINGS = (*ID_NAMES, *LABEL_NAMES, *ROW_NUMBER_NAMES, "filename")
_WHOLE = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)


def read_text(
    file: Path, *, header: bool | None, spelled: Iterable[object] = (), scores: bool = True
) -> pd.DataFrame:
    """The table in a file. Columns that may hold ids or labels stay text, to keep their spelling.

    So do those that `spelled` names or numbers, and all in a file without `scores`. Without a header, the
    columns are numbered and `attrs["headerless"]` is set. `attrs["blank"]` lists the first empty row.
    """
    with text_stream(file) as stream:
        return _read(stream, file, header, {str(column).lower() for column in spelled}, scores)


@contextmanager
def text_stream(file: Path) -> Iterator[Any]:
    try:
        with _OPENERS.get(file.suffix.lower(), open)(file, "rt", encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}). Save it again in UTF-8.") from error
    except (OSError, EOFError, csv.Error, zlib.error, lzma.LZMAError, pd.errors.ParserError) as error:
        raise ValueError(
            f"{file} cannot be read as a table ({str(error).strip()}). Check that it is complete, "
            "that every row has the same number of cells, and that no quote is left open."
        ) from error


def _read(stream: Any, file: Path, header: bool | None, spelled: set[str], scores: bool) -> pd.DataFrame:
    lines = [*stream.readlines(2**20), *islice(stream, 5)][:200]  # few will do if they are long
    separator = _separator(lines)
    rows = {number: row for number, row in enumerate(_split(lines, separator)) if any(row)}
    if not rows:
        raise ValueError(f"{file} is empty. Save it again, with a row for each example.")
    usual = _commonest(map(len, rows.values()))
    for number, row in list(rows.items())[:-1]:
        if not _is_title(row, usual, rows.get(number + 1, [])):
            break
        del rows[number]
    first, *body = rows.values()
    first = _without_comment_mark(first, usual)
    first = [""] * (len(first) == usual - 1 and not any(map(_is_fraction, first))) + first  # R's row names
    if (
        header is None
        and not scores
        and any(cell.lower() in spelled for cell in first if not _WHOLE.fullmatch(cell))
    ):
        header = True  # among words, only the options can tell
    named = _is_header(first, body, file, scores) if header is None else header
    if named and not body:
        raise ValueError(
            f"{file} has a header, but no rows under it. If that is a row, pass {option('header', False)}."
        )
    start, width = list(rows)[named], len(body[0] if named else first)
    if separator == " " and usual == 1:  # in a lone column, a space parts nothing
        separator, width = "\x1f", 1
    if any(first[width:]):
        raise ValueError(f"The header of {file} has {len(first)} cells, but the next row {width}. Mend it.")
    names = (first + [""] * width)[:width] if named else list(map(str, range(width)))
    as_text = {
        at: str
        for at, name in enumerate(names)
        if not scores or at == 0 or has_role(name) or {name.lower(), str(at), str(at - width)} & spelled
    }
    stream.seek(0)
    frame = pd.read_csv(
        stream,
        sep=r"\s+" if separator == " " else separator,
        names=range(width),
        skiprows=start,
        converters=as_text,
        keep_default_na=False,  # "NA" and "None" are class names too
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    ).copy()  # which joins the columns into blocks, so that thousands of them are quick to handle
    for at in frame.select_dtypes(exclude=["number", "bool"]):
        frame[at] = frame[at].map(lambda cell: str(cell).strip() or None, na_action="ignore")
        _check_quotes(frame[at], r"[^\S\n]+" if separator == " " else re.escape(separator), width, file)
    missing = frame.isna().to_numpy()
    empty, blank = missing.all(axis=0), missing.all(axis=1)
    gaps = np.flatnonzero(blank)
    padding = empty & (np.array(names) == "") if named else np.logical_and.accumulate(empty[::-1])[::-1]
    frame = frame.set_axis(names, axis=1).loc[~blank, ~padding].reset_index(drop=True)
    frame.attrs.update(
        headerless=not named, blank=[0] if start and start - 1 not in rows else gaps[:1].tolist()
    )
    return frame


def _check_quotes(cells: pd.Series, separator: str, width: int, file: Path) -> None:
    """Two stray quotes make one cell of the rows between them. Honest text seldom has just their commas."""
    long = {row: cell for row, cell in enumerate(cells.tolist()) if isinstance(cell, str) and "\n" in cell}
    breaks = [(len(re.findall(separator, cell)), len(re.findall("\n+", cell))) for cell in long.values()]
    if long and all(n_separators == (width - 1) * n_lines for n_separators, n_lines in breaks):
        raise ValueError(
            f"{file} has a quote in row {min(long):,} (counted from 0) that closes only on a later line, "
            f"which makes one cell of several rows: {long[min(long)][:60]!r}. Remove the stray quotes."
        )


def _split(lines: list[str], separator: str) -> list[Row]:
    lines = [" ".join(line.split()) for line in lines] if separator == " " else lines
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: list[str]) -> str:
    """A comma comes late because it may be a decimal mark, and a space counts only between numbers."""
    last = [line for line in re.sub(r'"[^"]*"', "x", "".join(lines)).split("\n") if line.strip()][-20:]
    for separator in "\t;|,":
        if _commonest(line.count(separator) for line in last):
            return separator
    numeric = sum(
        any(map(_is_fraction, row)) or all(map(_WHOLE.fullmatch, row)) for row in map(str.split, last)
    )
    return " " if 2 * numeric >= len(last) else ","


def _commonest(counts: Iterable[int]) -> int:
    """A tie goes to the later rows, which are no titles."""
    return max(Counter(reversed(list(counts))).most_common(1), default=(0, 0))[0]


def _without_comment_mark(row: Row, width: int) -> Row:
    """`np.savetxt` starts its header with "# "."""
    return row[1:] if row[0] == "#" and len(row) > width else [row[0].removeprefix("# "), *row[1:]]


def _is_title(row: Row, width: int, following: Row) -> bool:
    if _NUMBER.fullmatch(row[0]) or any(map(_is_fraction, row[1:] if len(row) == width else [])):
        return False
    if width == 1:
        return len(row) > 1 or not any(following) or plain(following[0]) in LABEL_NAMES
    cells = _without_comment_mark(row, width)
    if len(cells) == width:
        return bool(cells[0]) and not any(cells[1:])
    over_row_names = any(map(_is_fraction, following)) and not _is_fraction(following[0])
    is_short_header = len(cells) == width - 1 > 1 and all(cells) and over_row_names
    return not is_short_header and not any(map(_is_fraction, row))


def _is_fraction(cell: str) -> bool:
    return not _WHOLE.fullmatch(cell) and _NUMBER.fullmatch(cell) is not None


def _is_header(first: Row, body: list[Row], file: Path, scores: bool) -> bool:
    full = [row for row in body[:50] if len(row) >= len(first)]
    columns = list(zip(first, zip(*full, strict=False), strict=False))
    has_fractions = any(_is_fraction(cell) and cell.lower() not in ("nan", "inf") for cell in first)
    values = (*MISSING, "True", "False") if has_fractions or not scores else ()  # elsewhere, class names
    has_words = any(
        (plain(cell) in _HEADINGS and cell not in below)
        or (not _NUMBER.fullmatch(cell) and 2 * sum(map(bool, map(_NUMBER.fullmatch, below))) > len(below))
        for cell, below in columns
        if cell and cell not in values
    )
    if has_fractions:
        unclear = has_words
    elif (
        has_words or not first[0] or (not body and len(first) > 1 and not any(map(_NUMBER.fullmatch, first)))
    ):
        return True
    else:  # pandas heads unnamed columns 0, 1, 2, but a sure prediction may be written 0, 1 too
        over_fractions = [cell for cell, below in columns if any(map(_is_fraction, below))]
        cells = over_fractions or first
        distinct = all(map(_WHOLE.fullmatch, cells)) and len(set(cells)) == len(cells)
        numbers = sorted(map(float, cells)) if distinct else []
        if len(numbers) > 2 and numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1:
            return True
        unclear = distinct and bool(over_fractions)
    if unclear and scores:
        raise ValueError(
            f"The first row of {file}, {', '.join(first[:12])!r}, could be class names or scores. Pass "
            f"{option('header', True)} if it names the columns, or {option('header', False)} if it is an "
            "example."
        )
    return False
