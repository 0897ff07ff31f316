"""Printing a recipe as text in a terminal and as HTML in a notebook, with NumPy alone."""

from collections.abc import Mapping
from html import escape
from typing import Any

from ensemble_diag._messages import listing
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.base import BaseRecipe

_SHOWN_MEMBERS = 30  # Further members are only counted, so that the scores stay on the screen.
_GAP = "gap is the recipe's score minus that row's, with its 95% interval. Each rival has a temperature."


def as_text(recipe: BaseRecipe) -> str:
    """Format the recipe's members, scores and notes as aligned text."""
    members, scores = _aligned(_member_cells(recipe)), _aligned(_score_cells(recipe._score_rows()))
    cascade = [f"\n{caption}:\n{_aligned(rows)}" for caption, rows in cascade_tables(recipe).items()]
    return "\n".join(
        [_heading(recipe), members, "", f"Cross-fitted on {recipe.fit!r}:", scores, *cascade, *_notes(recipe)]
    )


def as_html(recipe: BaseRecipe) -> str:
    """Format the recipe's notes, scores and members as an HTML fragment."""
    notes = "".join(f"<p>{escape(note)}</p>" for note in _notes(recipe))
    scores = _html_table(f"Cross-fitted on {recipe.fit!r}", _score_cells(recipe._score_rows()))
    scores += "".join(_html_table(*each) for each in cascade_tables(recipe).items())
    members = _html_table("Members", [["", "weight"], *_member_cells(recipe)])
    # These CSS classes stop a notebook from reading dollar signs in names as mathematics.
    opening = f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(_heading(recipe))}</b></p>'
    return f"{opening}{notes}{scores}{members}</div>"


def guarantees(recipe: BaseRecipe) -> list[str]:
    """Describe the recipe's decision rule and thresholds, and what they guarantee."""
    found = []
    if recipe.operating_point:
        positive = str(recipe._labels[recipe._positive_or_second])
        found.append(thresholds.of_operating_point(recipe.operating_point, positive))
        if recipe._has_declared_mix and recipe.operating_point["precision"] is not None:
            found[-1] += " That precision is for the recipe's class mix."
    if recipe.cost_matrix is not None:
        found.append("It predicts the class with the least expected cost under its cost matrix.")
    if recipe.sets:
        found.append(thresholds.of_sets(recipe.sets))
        if recipe._has_rule:
            found[-1] += " Every set holds the predicted class."
    if recipe.abstention:
        found.append(thresholds.of_abstention(recipe.abstention))
    if recipe.cascade:
        found.append(thresholds.of_cascade(recipe.cascade))
    return found


def cascade_tables(recipe: BaseRecipe) -> dict[str, list[list[str]]]:
    """Tabulate a cascade's stages and its held-out scores, as a dict of caption to rows."""
    if not recipe.cascade:
        return {}
    stages = [
        [listing(stage["members"], most=3), f"{stage['share']:.1%}", f"{stage['cost']:.4g}"]
        for stage in recipe.cascade["stages"]
    ]
    return {
        "Cascade": [["runs", "leave", "cost so far"], *stages],
        f"Held out on {recipe.cascade['fit']!r}": _score_cells(recipe.cascade["scores"]),
    }


def _heading(recipe: BaseRecipe) -> str:
    if recipe.parts:
        return f"Recipe: a stack of {len(recipe.members):,} models in {len(recipe.parts)} parts"
    offsets = ", with class offsets" if any(recipe.offsets) else ""
    return f"Recipe: {recipe._pooling_name} pooling, temperature {recipe.temperature:.3f}{offsets}"


def _notes(recipe: BaseRecipe) -> list[str]:
    notes = [recipe.note, *guarantees(recipe)]
    if recipe._has_rule and recipe._score_rows():
        notes.append(
            "The cross-fitted scores are for the most probable class. ed.evaluate follows the decision rule."
        )
    if any("gap" in row for row in recipe._score_rows().values()):
        notes.append(_GAP)
    return [note for note in notes if note]


def _member_cells(recipe: BaseRecipe) -> list[list[str]]:
    rows = [[name, f"{weight:.3f}"] for name, weight in zip(recipe.members, recipe.weights, strict=True)]
    if len(rows) > _SHOWN_MEMBERS:
        rows[_SHOWN_MEMBERS:] = [[f"and {len(rows) - _SHOWN_MEMBERS:,} more", ""]]
    return rows


def _score_cells(scores: Mapping[Any, Any]) -> list[list[str]]:
    metrics = list(dict.fromkeys(metric for row in scores.values() for metric in row))
    return [
        ["", *map(str, metrics)],
        *([str(name), *(_cell(each, row.get(each)) for each in metrics)] for name, row in scores.items()),
    ]


def _cell(metric: str, value: float | None) -> str:
    if value is None:  # The recipe's own row has no gap.
        return "" if metric in ("gap", "ci_low", "ci_high") else "NaN"
    return f"{value:.4f}"


def _aligned(rows: list[list[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows
    )


def _html_table(caption: str, rows: list[list[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in rows[1:]
    )
    return f"<table><caption>{escape(caption)}</caption><tr>{head}</tr>{body}</table>"
