"""A recipe in a terminal and in a notebook, with NumPy alone."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_SHOWN_MEMBERS = 30
_GAP = "gap is the recipe's score minus that row's, with its 95% interval. Each rival has a temperature."


def as_text(
    heading: str, weights: Sequence[tuple[str, float]], fit: str, scores: Mapping[Any, Any], note: str
) -> str:
    lines = [
        heading,
        _aligned(_of_weights(weights)),
        "",
        f"Cross-fitted on {fit!r}:",
        _aligned(_of_scores(scores)),
    ]
    return "\n".join([*lines, *_notes(scores, note)])


def as_html(
    heading: str, weights: Sequence[tuple[str, float]], fit: str, scores: Mapping[Any, Any], note: str
) -> str:
    tables = {
        f"Cross-fitted on {fit!r}": _of_scores(scores),
        "Members": [["", "weight"], *_of_weights(weights)],
    }
    notes = "".join(f"<p>{escape(each)}</p>" for each in _notes(scores, note))
    # The classes keep a notebook from reading the names' dollar signs as mathematics.
    opening = f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(heading)}</b></p>'
    return f"{opening}{notes}{''.join(_table(*each) for each in tables.items())}</div>"


def _notes(scores: Mapping[Any, Any], note: str) -> list[str]:
    return [each for each in (note, _GAP * any("gap" in row for row in scores.values())) if each]


def _of_weights(weights: Sequence[tuple[str, float]]) -> list[list[str]]:
    rows = [[name, f"{weight:.3f}"] for name, weight in weights[:_SHOWN_MEMBERS]]
    hidden = len(weights) - len(rows)
    return rows + [[f"and {hidden:,} more", ""]] * bool(hidden)


def _of_scores(scores: Mapping[Any, Any]) -> list[list[str]]:
    metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))

    def cell(row: Mapping[Any, Any], metric: Any) -> str:
        if row.get(metric) is None:
            return "" if metric in ("gap", "ci_low", "ci_high") else "NaN"
        return f"{row[metric]:.4f}"

    return [
        ["", *map(str, metrics)],
        *([str(name), *(cell(row, each) for each in metrics)] for name, row in scores.items()),
    ]


def _aligned(rows: list[list[str]]) -> str:
    """Names to the left, and numbers to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows
    )


def _table(caption: str, rows: list[list[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in rows[1:]
    )
    return f"<table><caption>{escape(caption)}</caption><tr>{head}</tr>{body}</table>"
