"""Users' text in a table that a spreadsheet may open."""

import re

import pandas as pd

_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@\t\r]")  # a negative number is none


def looks_like_formula(value: object) -> bool:
    return isinstance(value, str) and _FORMULA.match(value) is not None


def inert(value: object) -> object:
    """Spreadsheets read a cell that starts with an apostrophe as text, never as a formula."""
    return f"'{value}" if looks_like_formula(value) else value


def inert_table(table: pd.DataFrame) -> pd.DataFrame:
    """With no cell, label or heading that a spreadsheet would run."""
    text = table.select_dtypes(exclude=["number", "bool", "boolean"]).columns
    safe = pd.DataFrame(table).copy(deep=False)
    safe[text] = safe[text].map(inert)
    if not isinstance(safe.index, pd.RangeIndex):
        safe = safe.rename(index=inert)
    return safe.rename(columns=inert).rename_axis(index=list(map(inert, safe.index.names)))
