"""Delimited text as a DataFrame: where it starts, what parts its cells, and whether it has a header."""

import csv
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.readers.layout import ID_NAMES, ID_ROLES, LABEL_NAMES, ROW_NUMBER_NAMES, plain, role_of
from ensemble_diag.readers.tables import MISSING

Row = list[str]

_ID_BYTES = "S16"  # Longer ids are read as text.
_NO_SEPARATOR = "\x1f"
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_HEADINGS = (*ID_NAMES, *LABEL_NAMES, *ROW_NUMBER_NAMES, "filename")
_WHOLE = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)


def read_lines(file: Path, encoding: str | None, most: int | None = None) -> list[str]:
    """Return the first lines of a text file, which may be compressed."""
    whole = _read_csv(
        file,
        encoding,
        sep=_NO_SEPARATOR,
        names=[0],
        nrows=most,
        dtype=str,
        quoting=csv.QUOTE_NONE,
        na_filter=False,
    )
    return [f"{line}\n" for line in whole[0]]


def _read_csv(file: Path, encoding: str | None, **options: Any) -> Any:
    try:
        return pd.read_csv(file, encoding=encoding, skip_blank_lines=False, **options)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{file} cannot be read as {encoding or 'UTF-8'} text ({error}). Name its encoding, as in "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}, or save it in UTF-8."
        ) from error
    except _DAMAGE as error:
        raise ValueError(
            f"{file} cannot be read as a table ({str(error).strip()}). Check that it is complete, "
            "that every row has the same number of cells, and that no quote is left open."
        ) from error


def read_text(
    file: Path,
    *,
    header: bool | None,
    spelled: Iterable[object] = (),
    scores: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """The table in a file. Columns that may hold ids or labels stay text, to keep their spelling.

    So do those that `spelled` names or numbers, and all in a file without `scores`. Without a header, the
    columns are numbered and `attrs["headerless"]` is set. `attrs["blank"]` lists the first empty row.
    """
    lines, spelled = read_lines(file, encoding, 100), {str(column).lower() for column in spelled}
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
        separator, width = _NO_SEPARATOR, 1
    if any(first[width:]):
        raise ValueError(f"The header of {file} has {len(first)} cells, but the next row {width}. Fix it.")
    names = (first + [""] * width)[:width] if named else list(map(str, range(width)))
    may_be_ids = not _is_fraction((body[0] if named else first)[0])
    as_text = {
        at: object
        for at, name in enumerate(names)
        if not scores
        or (at == 0 and may_be_ids)
        or role_of(name) in ("label", *ID_ROLES)
        or {name.lower(), str(at), str(at - width)} & spelled
    }
    read = partial(
        _read_csv,
        file,
        encoding,
        sep=r"\s+" if separator == " " else separator,
        names=range(width),
        skiprows=start,
        keep_default_na=False,  # "NA" and "None" are class names too
        na_values=[""],
        skipinitialspace=True,
        low_memory=False,
    )
    # Millions of ids are far quicker to read as bytes than as Python strings.
    counting = [
        at
        for at in as_text
        if scores and role_of(names[at]) in ID_ROLES and all(row[at:] and row[at].isdigit() for row in body)
    ]
    frame = read(dtype=as_text | dict.fromkeys(counting, _ID_BYTES))
    for at in counting:
        numbers = _plain_integers(frame[at].to_numpy(_ID_BYTES))
        frame[at] = read(dtype=object, usecols=[at])[at] if numbers is None else numbers
    if width > 100:
        frame = frame.copy()  # which joins the columns into blocks, so that thousands are quick to handle
    for at in frame.select_dtypes(exclude=["number", "bool"]):  # as categories, to handle each text once
        codes, texts = pd.factorize(np.asarray(frame[at]))
        renumbered, texts = pd.factorize(
            np.array([str(text).strip() or None for text in texts.tolist()], object)
        )
        cells = pd.Categorical.from_codes(np.append(renumbered, -1)[codes], texts)
        frame[at] = cells if scores else cells.astype(object)
        if "\n" in "".join(texts):
            _check_quotes(frame[at], r"[^\S\n]+" if separator == " " else re.escape(separator), width, file)
    missing = frame.isna().to_numpy()
    empty, blank = missing.all(axis=0), missing.all(axis=1)
    gaps = np.flatnonzero(blank)
    padding = empty & (np.array(names) == "") if named else np.logical_and.accumulate(empty[::-1])[::-1]
    frame = frame.set_axis(names, axis=1)
    if blank.any() or padding.any():
        frame = frame.loc[~blank, ~padding].reset_index(drop=True)
    frame.attrs.update(
        headerless=not named, blank=[0] if start and start - 1 not in rows else gaps[:1].tolist()
    )
    return frame


def _plain_integers(cells: np.ndarray) -> np.ndarray | None:
    """Convert bytes to integers, or return None if a spelling would be lost, as that of 007 would."""
    letters = np.ascontiguousarray(cells).view(np.uint8).reshape(len(cells), -1)
    if (
        letters[:, -1].any()
        or not letters[:, 0].all()
        or ((letters[:, 0] == ord("0")) & (letters[:, 1] > 0)).any()
    ):
        return None
    numbers = np.zeros(len(cells), np.int64)
    for column in letters.T:
        column = column.copy()
        if not (is_filled := column > 0).any():
            break
        if ((digits := column - np.uint8(ord("0")))[is_filled] > 9).any():
            return None
        np.multiply(numbers, 10, out=numbers, where=is_filled)
        np.add(numbers, digits, out=numbers, where=is_filled)
    return numbers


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
