"""Laying out a LaTeX table so that it fits a page, with no package other than booktabs.

A table that is too wide gets a smaller font, or is cut into parts that repeat the row labels. Names that
leave no room for the numbers are wrapped. A table that is too long continues in further floats.

Sizes are those of the standard `article` class at 10 points, which is narrower than most.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

_TEXT_WIDTH = 345  # In points.
_COLUMN_GAP = 7  # In points. LaTeX's default of 12 wastes a column in a typical table of results.
_FONTS = {r"\small": 0.93, r"\footnotesize": 0.86}  # Their widths, relative to normal text.
_BOLD = 1.16  # The width of bold text, relative to normal text.
_PAGE_LINES = 40  # Lines of \small tables that fit on a page beside a long caption.
_RULE_LINES = 3  # Lines that the headings and rules of each part take.

# Widths of characters in Computer Modern, in points, rounded up. Any other is at most as wide as a W.
_WIDTHS = {
    character: width
    for characters, width in (
        (" .,:;-'!ijlfI", 3.4),
        ("rst()", 4),
        ("0123456789acegoz/_*", 5),
        ("bdhknpquvxy", 5.6),
        ("ABCDEFGHJKLNOPQRSTUVXYZw=+", 7.8),
        ("m%&#", 8.4),
    )
    for character in characters
}
_WIDEST = 10.3

# A wrapped cell is a nested tabular, since a p column would justify its text without the array package.
_OPEN, _BREAK, _CLOSE = r"\begin{tabular}[t]{@{}l@{}}", r"\tabularnewline{}\quad{}", r"\end{tabular}"
_INDENT = 10  # The width of \quad, in points.
_NARROWEST = 50  # No column is wrapped to fewer points than this.
# One escaped character, and a run of up to 12 of them that ends where a line may break.
_CHARACTER = r"\$[^$]*\$|\\[a-z]+\{\}|\\string.|\\.|\{.\}|.(?:\{\})?"
_WORD = re.compile(rf"(?>{_CHARACTER}){{1,12}}?(?:(?<=[ /_+-])|$)|(?>{_CHARACTER})")


def fitted_latex(cells: pd.DataFrame, n_labels: int, alignment: str, options: dict[str, Any]) -> str:
    """Write escaped `cells` as LaTeX that fits a page.

    The first `n_labels` columns are row labels. `alignment` has an l or an r for each column, and `options`
    are those of `DataFrame.to_latex`.
    """
    is_float = any(options.get(name) for name in ("caption", "label", "position"))
    fonts = _FONTS if is_float else {"": 1.0}
    cells = _wrapped(cells, n_labels, alignment, min(fonts.values()))
    widths = _column_widths(cells)
    layouts = {font: list(_column_runs(widths * scale, n_labels)) for font, scale in fonts.items()}
    too_wide = {
        font: any(_run_width(widths * fonts[font], run) > _TEXT_WIDTH for run in runs)
        for font, runs in layouts.items()
    }
    font = min(fonts, key=lambda each: (too_wide[each], len(layouts[each])))
    row_lines = 1 + max((cell.count(_BREAK) for cell in cells.to_numpy().flat), default=0)
    step = max((_PAGE_LINES - _RULE_LINES) // row_lines, 1)
    pages: list[list[str]] = [[]]
    lines = 0
    for start in range(0, max(len(cells), 1), step):
        for run in layouts[font]:
            part = cells.iloc[start : start + step, run]
            height = len(part) * row_lines + _RULE_LINES
            if lines and lines + height > _PAGE_LINES:
                pages.append([])
                lines = 0
            lines += height
            columns = "@{}" + rf"@{{\hspace{{{_COLUMN_GAP}pt}}}}".join(alignment[at] for at in run) + "@{}"
            bare = options | {"caption": None, "label": None, "position": None, "column_format": columns}
            pages[-1].append(part.to_latex(**bare))

    bodies = ["\\par\\medskip\\noindent\n".join(page) for page in pages]
    if not is_float:
        return "\\par\\medskip\\noindent\n".join(bodies)
    # Pandas writes the start of the float, with its caption, label and position.
    opening = cells.head(0).to_latex(**options).partition("\\begin{tabular}")[0]
    continued = "\\begin{table}[p]\n\\centerline{\\tablename~\\thetable{} (continued)}\n"
    return "".join(
        f"{continued if number else opening}\\medskip\\centering{font}\n{body}\\end{{table}}\n"
        for number, body in enumerate(bodies)
    )


def _width(cell: str) -> float:
    """Estimate the width of a cell in points, erring on the wide side."""
    if cell.startswith(_OPEN):
        first, *others = map(_width, cell.removeprefix(_OPEN).removesuffix(_CLOSE).split(_BREAK))
        return max(first, _INDENT + max(others))
    text = re.sub(r"\\textbf|\\underline|[{}$]", "", re.sub(r"\$-\$", "+", cell))
    text = re.sub(r"\\[a-z]+", "+", text).replace("\\", "")  # A command such as \pm makes one symbol.
    return sum(_WIDTHS.get(character, _WIDEST) for character in text) * (_BOLD if "\\textbf" in cell else 1)


def _column_widths(cells: pd.DataFrame) -> np.ndarray:
    return np.array([max(map(_width, [heading, *column])) for heading, column in cells.items()])


def _wrapped(cells: pd.DataFrame, n_labels: int, alignment: str, scale: float) -> pd.DataFrame:
    """Wrap the longest text, so that any one column fits on the page beside the row labels."""
    widths = _column_widths(cells)
    # Neither numbers nor headings are wrapped.
    least = np.where(np.array(list(alignment)) == "l", _column_widths(cells.head(0)), widths)
    runs = [[*range(n_labels), column] for column in range(n_labels, len(widths))]
    limit = widths.max(initial=0)
    while limit > _NARROWEST and any(
        _run_width(widths.clip(max=limit).clip(least) * scale, run) > _TEXT_WIDTH for run in runs
    ):
        limit -= 1
    wrapped = cells.copy()
    for column, width in enumerate(least.clip(limit)):
        wrapped.isetitem(column, [_wrapped_cell(cell, width) for cell in cells.iloc[:, column]])
    return wrapped


def _wrapped_cell(cell: str, limit: float) -> str:
    if _width(cell) <= limit:
        return cell
    lines = [""]
    for word in _WORD.findall(cell):
        if lines[-1] and _width(lines[-1] + word) > limit - _INDENT * (len(lines) > 1):
            lines.append("")
        lines[-1] += word
    return _OPEN + _BREAK.join(lines) + _CLOSE if len(lines) > 1 else cell


def _run_width(widths: np.ndarray, run: list[int]) -> float:
    return float(widths[run].sum()) + _COLUMN_GAP * (len(run) - 1)


def _column_runs(widths: np.ndarray, n_labels: int) -> Iterator[list[int]]:
    """Divide the columns into runs that fit the page. Each run starts with the row labels."""
    run = labels = list(range(n_labels))
    for column in range(n_labels, len(widths)):
        if len(run) > n_labels and _run_width(widths, [*run, column]) > _TEXT_WIDTH:
            yield run
            run = labels
        run = [*run, column]
    yield run
