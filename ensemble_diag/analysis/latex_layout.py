"""Laying out a LaTeX table so that it fits a page, with no package other than booktabs.

A table that is too wide is cut into parts that repeat the row labels, and one that is too long continues in
further floats. Sizes are those of the standard `article` class at 10 points, which is narrower than most.
"""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

_TEXT_WIDTH = 345  # In points.
_COLUMN_GAP = 7  # In points. LaTeX's default of 12 wastes a column in a typical table of results.
_SMALL = 0.93  # The width of \small text, relative to normal text.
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


def fitted_latex(cells: pd.DataFrame, n_labels: int, alignment: str, options: dict[str, Any]) -> str:
    """Write escaped `cells` as LaTeX that fits a page.

    The first `n_labels` columns are row labels. `alignment` has an l or an r for each column, and `options`
    are those of `DataFrame.to_latex`.
    """
    is_float = any(options.get(name) for name in ("caption", "label", "position"))
    widths = [max(map(_width, [heading, *column])) for heading, column in cells.items()]
    runs = list(_column_runs([width * (_SMALL if is_float else 1) for width in widths], n_labels))
    step = _PAGE_LINES - _RULE_LINES
    pages: list[list[str]] = [[]]
    lines = 0
    for start in range(0, max(len(cells), 1), step):
        for run in runs:
            part = cells.iloc[start : start + step, run]
            if lines + len(part) + _RULE_LINES > _PAGE_LINES:
                pages.append([])
                lines = 0
            lines += len(part) + _RULE_LINES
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
        f"{continued if number else opening}\\medskip\\centering\\small\n{body}\\end{{table}}\n"
        for number, body in enumerate(bodies)
    )


def _width(cell: str) -> float:
    """Estimate the width of a cell in points, erring on the wide side."""
    text = re.sub(r"\\textbf|\\underline|[{}$]", "", re.sub(r"\$-\$", "+", cell))
    text = re.sub(r"\\[a-z]+", "+", text).replace("\\", "")  # A command such as \pm makes one symbol.
    return sum(_WIDTHS.get(character, _WIDEST) for character in text) * (_BOLD if "\\textbf" in cell else 1)


def _column_runs(widths: list[float], n_labels: int) -> Iterator[list[int]]:
    """Divide the columns into runs that fit the page. Each run starts with the row labels."""
    run = labels = list(range(n_labels))
    for column in range(n_labels, len(widths)):
        needed = sum(widths[each] + _COLUMN_GAP for each in run) + widths[column]
        if len(run) > n_labels and needed > _TEXT_WIDTH:
            yield run
            run = labels
        run = [*run, column]
    yield run
