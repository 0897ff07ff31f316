"""Read delimited text as a DataFrame, detecting its separator, its title lines and its header."""

import csv
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable
from functools import partial
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.readers.layout import (
    ID_NAMES,
    ID_ROLES,
    LABEL_NAMES,
    ROW_NUMBER_NAMES,
    plain_name,
    role_of,
)
from ensemble_diag.readers.tables import MISSING, factorize_text

Row = list[str]

# Parsers and decompressors raise these errors on a damaged file.
DAMAGE = (OSError, EOFError, ValueError, OverflowError, TokenError, zlib.error, LZMAError, BadZipFile)

_ID_BYTES, _LABEL_BYTES = "S16", "S8"  # A column with a longer cell is read again as Python strings.
_ROWS_IN_CACHE = 2**14  # Ids are converted this many at a time.
# pandas 3.1 parses chunks in parallel. Older versions may overlook a surplus cell in a chunk's first row.
_IN_CHUNKS = [int(part) for part in pd.__version__.split(".")[:2]] >= [3, 1]
_NO_SEPARATOR = "\x1f"
_HEADINGS = (*ID_NAMES, *LABEL_NAMES, *ROW_NUMBER_NAMES, "filename")
_TEXT_ROLES = ("label", "model", "split", *ID_ROLES)
_WHOLE = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)


def read_text(
    file: Path,
    *,
    header: bool | None,
    as_text: Iterable[object] = (),
    scores: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read the table in a text file.

    Columns that may hold ids, labels or keys remain text, to keep their spelling. So do the columns that
    `as_text` names or numbers, and all the columns of a file without `scores`. Without a header, the columns
    are numbered and `attrs["headerless"]` is set. `attrs["blank"]` lists the first empty row.
    """
    lines, as_text = read_lines(file, encoding, 100), {str(column).lower() for column in as_text}
    separator = _separator(lines)
    rows, usual = _rows_below_titles(_split(lines, separator), file)
    first, *body = rows.values()
    first = _without_comment_mark(first, usual)
    if len(first) == usual - 1 and not any(map(_is_fraction, first)):
        first = ["", *first]  # R writes no heading over its row names.
    has_named_column = any(cell.lower() in as_text for cell in first if not _WHOLE.fullmatch(cell))
    if header is None and not scores and has_named_column:
        header = True  # If the rows hold words too, only the options can show that this is a header.
    has_header = _is_header(first, body, file, scores) if header is None else header
    if has_header and not body:
        raise ValueError(
            f"{file} has a header, but no rows under it. If that is a row, pass {option('header', False)}."
        )
    examples = body if has_header else [first, *body]
    start, width = list(rows)[-len(examples)], len(examples[0])
    if separator == " " and usual == 1:  # In a single column, a space is part of the cell.
        separator, width = _NO_SEPARATOR, 1
    if any(first[width:]):
        raise ValueError(f"The header of {file} has {len(first)} cells, but a row has {width}. Fix that row.")
    names = (first + [""] * width)[:width] if has_header else list(map(str, range(width)))
    dtypes = {}
    for at, name in enumerate(names):
        is_named = {name.lower(), str(at), str(at - width)} & as_text or role_of(name) in _TEXT_ROLES
        if is_named or not scores or (at == 0 and not _is_fraction(examples[0][0])):
            cells = [row[at] for row in examples if row[at:]]
            dtypes[at] = _text_dtype(cells, are_ids=role_of(name) in ID_ROLES) if scores else object
    frame = _read_body(file, encoding, separator, start, width, dtypes)
    frame, blank = _without_blanks(frame if scores else frame.astype(object), names, has_header)
    frame.attrs.update(headerless=not has_header, blank=[0] if start and start - 1 not in rows else blank[:1])
    return frame


def _rows_below_titles(lines: list[Row], file: Path) -> tuple[dict[int, Row], int]:
    """Return the rows of the table by their line numbers, and their usual number of cells."""
    rows = {number: row for number, row in enumerate(lines) if any(row)}
    if not rows:
        raise ValueError(f"{file} is empty. Save it again, with a row for each example.")
    usual = _commonest(map(len, rows.values()))
    for number, row in list(rows.items())[:-1]:
        if not _is_title(row, usual, rows.get(number + 1, [])):
            break
        del rows[number]
    return rows, usual


def _without_blanks(
    frame: pd.DataFrame, names: list[str], has_header: bool
) -> tuple[pd.DataFrame, list[int]]:
    """Name the columns, and drop empty rows and padding columns. Also return the empty rows' positions."""
    missing = frame.isna().to_numpy()
    empty, blank = missing.all(axis=0), missing.all(axis=1)
    padding = empty & (np.array(names) == "") if has_header else np.logical_and.accumulate(empty[::-1])[::-1]
    frame = frame.set_axis(names, axis=1)
    if blank.any() or padding.any():
        frame = frame.loc[~blank, ~padding].reset_index(drop=True)
    return frame, np.flatnonzero(blank).tolist()


def _text_dtype(cells: list[str], *, are_ids: bool) -> Any:
    """Choose the dtype of a column of text from its first cells.

    Millions of numeric ids or labels are far quicker to read as bytes than as Python strings.
    """
    if not all(map(str.isdigit, cells)):
        return object
    return _ID_BYTES if are_ids else _LABEL_BYTES


def read_lines(file: Path, encoding: str | None, most: int | None = None) -> list[str]:
    """Return the first lines of a text file, which may be compressed."""
    options = {"sep": _NO_SEPARATOR, "quoting": csv.QUOTE_NONE, "dtype": str, "na_filter": False}
    return [f"{line}\n" for line in _read_csv(file, encoding, names=[0], nrows=most, **options)[0]]


def _read_csv(file: Path, encoding: str | None, **options: Any) -> Any:
    try:
        return pd.read_csv(file, encoding=encoding, skip_blank_lines=False, **options)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{file} cannot be read as {encoding or 'UTF-8'} text ({error}). Name its encoding, as in "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}, or save it in UTF-8."
        ) from error
    except DAMAGE as error:
        raise ValueError(
            f"{file} cannot be read as a table ({str(error).strip()}). Check that it is complete, "
            "that every row has the same number of cells, and that no quote is left open."
        ) from error


def _read_body(
    file: Path, encoding: str | None, separator: str, start: int, width: int, dtypes: dict[int, Any]
) -> pd.DataFrame:
    """Parse the rows from line `start` on. Text is stripped of spaces, and is returned as categories."""
    read = partial(
        _read_csv,
        file,
        encoding,
        sep=r"\s+" if separator == " " else separator,
        names=range(width),
        skiprows=start,
        keep_default_na=False,  # "NA" and "None" may be class names.
        na_values=[""],
        skipinitialspace=True,
    )
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            frame = read(dtype=dtypes, low_memory=_IN_CHUNKS)
    except pd.errors.DtypeWarning:  # The chunks disagree about a column's type.
        frame = read(dtype=dtypes, low_memory=False)
    for at, dtype in dtypes.items():
        if dtype is not object:
            convert = _plain_integers if dtype == _ID_BYTES else _short_texts
            cells = convert(np.ascontiguousarray(frame[at].to_numpy(dtype)))
            frame[at] = read(dtype=object, usecols=[at])[at] if cells is None else cells
    if width > 100:
        frame = frame.copy()  # This joins the columns into blocks, so that thousands are quick to handle.
    for at in frame.select_dtypes(exclude=["number", "bool", "category"]):
        frame[at] = _stripped(*factorize_text(np.asarray(frame[at])))
        if "\n" in "".join(frame[at].cat.categories.tolist()):
            _check_quotes(frame[at], r"[^\S\n]+" if separator == " " else re.escape(separator), width, file)
    return frame


def _stripped(codes: np.ndarray, texts: np.ndarray) -> pd.Categorical:
    """Build a column from its codes and distinct texts, without spaces around them. Blanks become missing."""
    stripped = np.array([str(text).strip() or None for text in texts.tolist()], object)
    renumbered, names = pd.factorize(stripped)
    return pd.Categorical.from_codes(np.append(renumbered, -1).astype(np.int32)[codes], names)


def _short_texts(cells: np.ndarray) -> pd.Categorical | None:
    """Convert bytes to text, or return None unless every cell is one line of ASCII that was not cut short."""
    codes, texts = factorize_text(cells)
    if all(len(text) < cells.itemsize and text.isascii() and b"\n" not in text for text in texts.tolist()):
        return _stripped(codes, texts.astype(str))
    return None


def _plain_integers(cells: np.ndarray) -> np.ndarray | None:
    """Convert bytes to integers, or return None if a spelling would be lost, as that of 007 would."""
    lengths = np.strings.str_len(cells)
    if lengths.min() == 0 or (longest := lengths.max()) == cells.itemsize:  # A full cell may have been cut.
        return None
    all_letters = cells.view(np.uint8).reshape(len(cells), -1)[:, :longest]
    all_numbers = np.zeros(len(cells), np.int64)
    for start in range(0, len(cells), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        letters, numbers = all_letters[rows].T.copy(), all_numbers[rows]
        is_filled, digits = letters > 0, letters - np.uint8(ord("0"))
        if (is_filled & (digits > 9)).any() or ((digits[0] == 0) & (lengths[rows] > 1)).any():
            return None
        # This is Horner's rule. Past the end of a cell, it multiplies by 1 and adds 0.
        for base, digit in zip(1 + np.uint8(9) * is_filled, digits * is_filled, strict=True):
            numbers *= base
            numbers += digit
    return all_numbers


def _check_quotes(cells: pd.Series, separator: str, width: int, file: Path) -> None:
    """Refuse cells that two stray quotes have made of several rows.

    Real text with line breaks seldom has exactly as many separators as those rows would have.
    """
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
    """Detect the separator. A comma may be a decimal mark, so it is tried after the other punctuation.

    A space is accepted only if it separates numbers.
    """
    last = [line for line in re.sub(r'"[^"]*"', "x", "".join(lines)).split("\n") if line.strip()][-20:]
    for separator in "\t;|,":
        if _commonest(line.count(separator) for line in last):
            return separator
    numeric = sum(
        any(map(_is_fraction, row)) or all(map(_WHOLE.fullmatch, row)) for row in map(str.split, last)
    )
    return " " if 2 * numeric >= len(last) else ","


def _commonest(counts: Iterable[int]) -> int:
    """Return the most common count. A tie goes to the later rows, because titles come first."""
    return max(Counter(reversed(list(counts))).most_common(1), default=(0, 0))[0]


def _without_comment_mark(row: Row, width: int) -> Row:
    """Remove the "# " with which `np.savetxt` starts a header."""
    return row[1:] if row[0] == "#" and len(row) > width else [row[0].removeprefix("# "), *row[1:]]


def _is_title(row: Row, width: int, following: Row) -> bool:
    """Return whether a leading row is a title or a comment, rather than the header or an example."""
    if _NUMBER.fullmatch(row[0]) or any(map(_is_fraction, row[1:] if len(row) == width else [])):
        return False
    if width == 1:
        return len(row) > 1 or not any(following) or plain_name(following[0]) in LABEL_NAMES
    cells = _without_comment_mark(row, width)
    if len(cells) == width:
        return bool(cells[0]) and not any(cells[1:])
    over_row_names = any(map(_is_fraction, following)) and not _is_fraction(following[0])
    is_short_header = len(cells) == width - 1 > 1 and all(cells) and over_row_names
    return not is_short_header and not any(map(_is_fraction, row))


def _is_fraction(cell: str) -> bool:
    return not _WHOLE.fullmatch(cell) and _NUMBER.fullmatch(cell) is not None


def _is_header(first: Row, body: list[Row], file: Path, scores: bool) -> bool:
    """Return whether the first row is a header. In a file of scores, an unclear case is an error."""
    full = [row for row in body[:50] if len(row) >= len(first)]
    columns = list(zip(first, zip(*full, strict=False), strict=False))
    has_fractions = any(_is_fraction(cell) and cell.lower() not in ("nan", "inf") for cell in first)
    values = (*MISSING, "True", "False") if has_fractions or not scores else ()  # They may be classes.
    has_words = any(
        (plain_name(cell) in _HEADINGS and cell not in below)
        or (not _NUMBER.fullmatch(cell) and 2 * sum(map(bool, map(_NUMBER.fullmatch, below))) > len(below))
        for cell, below in columns
        if cell and cell not in values
    )
    is_lone_row_of_words = not body and len(first) > 1 and not any(map(_NUMBER.fullmatch, first))
    if has_fractions:
        unclear = has_words
    elif has_words or not first[0] or is_lone_row_of_words:
        return True
    else:  # pandas names columns 0, 1, 2, but a fully confident prediction may also be written as 0, 1.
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
