"""Delimited text as a DataFrame: where it starts, what parts its cells, and whether it has a header."""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag.store.readers.layout import ID_NAMES, LABEL_NAMES, ROW_NUMBER_NAMES, plain

Row = list[str]

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SAMPLE_LINES = 200
_WHOLE = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)$")


def read_text(file: Path, *, header: bool | None) -> pd.DataFrame:
    """The table in a file. Only fractions are parsed, so that ids and labels keep their spelling.

    Without a header, the columns are numbered and `attrs["headerless"]` is set.
    """
    try:
        with _OPENERS.get(file.suffix.lower(), open)(file, "rt", encoding="utf-8-sig") as stream:
            return _read(stream, file, header)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}). Save it again as CSV in UTF-8.") from error
    except (OSError, EOFError, csv.Error, zlib.error, lzma.LZMAError, pd.errors.ParserError) as error:
        raise ValueError(
            f"{file} cannot be read as a table ({str(error).strip()}). Check that it is complete, "
            "and that every row has the same number of cells."
        ) from error


def _read(stream: Any, file: Path, header: bool | None) -> pd.DataFrame:
    lines = list(islice(stream, _SAMPLE_LINES))
    separator = _separator(lines)
    rows = {number: row for number, row in enumerate(_split(lines, separator)) if any(row)}
    width = _usual_width(list(rows.values()))
    for number, row in list(rows.items())[:-1]:
        if not _is_title(row, width, rows.get(number + 1, [])):
            break
        del rows[number]
    if not rows:
        raise ValueError(f"{file} is empty.")
    first, *body = rows.values()
    first = _without_comment_mark(first, width)
    first = [""] * (len(first) == width - 1 and not any(map(_is_fraction, first))) + first  # R's row names
    named = _is_header(first, body, file) if header is None else header
    if named and not body:
        raise ValueError(f"{file} has a header, but no rows under it.")
    sample = body if named else [first, *body]
    stream.seek(0)
    frame = _parse(stream, separator, list(rows)[named], sample)
    if named:
        if any(first[frame.shape[1] :]):
            raise ValueError(
                f"The header of {file} has {len(first)} cells, but its rows have {frame.shape[1]}."
            )
        frame.columns = (first + [""] * frame.shape[1])[: frame.shape[1]]
    empty = frame.isna().all().to_numpy()
    padding = empty & (frame.columns == "") if named else np.logical_and.accumulate(empty[::-1])[::-1]
    frame = frame.loc[:, ~padding].dropna(how="all").reset_index(drop=True)
    frame.attrs["headerless"] = not named
    return frame


def _parse(stream: Any, separator: str, skipped: int, sample: list[Row]) -> pd.DataFrame:
    fractional = {position for row in sample[:20] for position, cell in enumerate(row) if _is_fraction(cell)}
    texts = [position for position in range(len(sample[0])) if position not in fractional]
    commas = any(_DECIMAL_COMMA.match(cell) for row in sample[:20] for cell in row)
    frame = pd.read_csv(
        stream,
        sep=r"\s+" if separator == " " else separator,
        header=None,
        skiprows=skipped,
        dtype=dict.fromkeys(texts, str),
        decimal="," if commas and separator != "," else ".",
        keep_default_na=False,  # "NA" and "None" are class names too
        na_values=[""],
        skipinitialspace=True,
        low_memory=False,
    )
    for position in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[position].str.strip()
        frame[position] = cells.str.replace(_DECIMAL_COMMA, r"\1.\2", regex=True) if commas else cells
    return frame


def _split(lines: list[str], separator: str) -> list[Row]:
    lines = [" ".join(line.split()) for line in lines] if separator == " " else lines
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: list[str]) -> str:
    """A comma comes late because it may be a decimal mark, and a space counts only between numbers."""
    last = [line for line in lines if line.strip()][-20:]
    for separator in "\t;|,":
        if _usual_width(_split(last, separator)) > 1:
            return separator
    numeric = sum(any(map(_is_fraction, row)) or all(map(_WHOLE.fullmatch, row)) for row in _split(last, " "))
    return " " if 2 * numeric >= len(last) else ","


def _usual_width(rows: list[Row]) -> int:
    return max(Counter(map(len, reversed(rows))).most_common(1), default=(0, 0))[0]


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


def _is_header(first: Row, body: list[Row], file: Path) -> bool:
    columns = list(
        zip(first, zip(*(row for row in body[:50] if len(row) >= len(first)), strict=False), strict=False)
    )
    over_numbers = [
        cell for cell, below in columns if 2 * sum(bool(_NUMBER.fullmatch(x)) for x in below) > len(below)
    ]
    has_words = any(cell and not _NUMBER.fullmatch(cell) for cell in over_numbers)
    if any(_is_fraction(cell) and cell.lower() not in ("nan", "inf") for cell in first):
        if has_words:
            raise _unclear_header(first, file)
        return False
    roles = (*ID_NAMES, *LABEL_NAMES, *ROW_NUMBER_NAMES)
    if not body and len(first) > 1 and not any(map(_NUMBER.fullmatch, first)):
        return True
    if has_words or (not first[0] and any(first)):
        return True
    if any(cell and plain(cell) in roles and cell not in below for cell, below in columns):
        return True
    over_fractions = [cell for cell, below in columns if any(map(_is_fraction, below))]
    return _numbers_are_names(over_fractions, first, file)


def _numbers_are_names(over_fractions: Row, first: Row, file: Path) -> bool:
    """pandas heads unnamed columns 0, 1, 2, but a sure prediction may be written 0, 1 too."""
    cells = over_fractions or first
    if not all(map(_WHOLE.fullmatch, cells)) or len(set(cells)) < len(cells):
        return False
    numbers = sorted(map(int, cells))
    if len(numbers) > 2 and numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1:
        return True
    if over_fractions:
        raise _unclear_header(first, file)
    return False


def _unclear_header(first: Row, file: Path) -> ValueError:
    return ValueError(
        f"The first row of {file}, {', '.join(first[:12])!r}, could be class names or scores. "
        "Pass header=True if it names the columns, or header=False if it is an example."
    )
