"""A table of means and spreads as text: on a screen, in Markdown and in LaTeX."""

import html
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._destinations import replacing, write_text

SPREAD = "{}_std"  # the column beside a mean
DIRECTIONS = "directions"  # the attribute that says which way each of a user's metrics is better

MACRO_F1 = "f1 is the macro F1: the mean over classes."

_NOTES = {
    ("loss", "estimator", "family"): "Loss: {loss}. Estimator: {estimator}. A family is {family}.",
    ("fit", "order"): "Temperatures were fitted on split {fit!r}. Order: {order}.",
    ("comparison",): "A difference is {comparison}.",
    ("reference",): "The reference split is {reference!r}.",
    ("x", "y"): "Each line is of {y} on {x}.",
}

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
    | {"`": r"\textasciigrave{}", '"': r'\string"'}  # babel makes a command of the quote
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
# Underscores within a word are never markup, and stay legible.
_MARKDOWN = re.compile(r"((?<=[^\W_])_+(?=[^\W_]))|[\\`*_<\[&$~^@{]")


class Summary(pd.DataFrame):
    """What `summary` returns: a DataFrame of numbers that exports each cell as ``mean ± spread``.

    Whatever is selected or computed from it is a plain DataFrame.
    """

    @property
    def note(self) -> str:
        """The settings without which the numbers could be misread, such as the family rule; or empty."""
        directions = [f"For {name}, {words}." for name, words in self.attrs.get(DIRECTIONS, {}).items()]
        return " ".join(self._settings() + [MACRO_F1] * ("f1" in self.attrs) + directions)

    def as_text(self, *, digits: int = 4) -> pd.DataFrame:
        """The same rows, with one column of text for each variable."""
        spreads = {SPREAD.format(name) for name in self.columns}
        cells = {name: self._cells(name, digits) for name in self.columns if name not in spreads}
        return pd.DataFrame(cells, index=self.index)

    def to_markdown(self, buf: Any = None, *, digits: int = 4, **options: Any) -> str | None:
        """As pandas' method, with `digits` decimals, a column for each row label, and the note below."""
        table = self._flat(digits, _markdown).to_markdown(
            **{"index": False, "disable_numparse": True} | options
        )
        text = f"{table}\n\n{_markdown(self.note)}".rstrip("\n")
        if buf is None:
            return text
        if hasattr(buf, "write"):
            buf.write(text)
        else:
            write_text(buf, text)
        return None

    def to_latex(self, buf: Any = None, *, digits: int = 4, **options: Any) -> str | None:
        """As pandas' method, with `digits` decimals, all text escaped, and the settings as the caption."""
        defaults = {"index": False, "caption": _latex(" ".join(self._settings())) or None}
        table, options = self._flat(digits, _latex), defaults | options | {"escape": False}
        if "f1" in self.attrs:  # said in place: a caption would make a float of a bare tabular
            said = {"f1": "f1 (macro)"}
            table = table.rename(columns=said).replace({"metric": said})
            if options.get("columns") is not None:
                options["columns"] = [said.get(name, name) for name in options["columns"]]
        if buf is None or hasattr(buf, "write"):
            return table.to_latex(buf, **options)
        with replacing(Path(buf).expanduser()) as draft:
            return table.to_latex(draft, **options)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.note}".rstrip("\n")

    def _repr_html_(self) -> str | None:
        page = super()._repr_html_()
        return page and f"{page}<p>{html.escape(self.note)}</p>"

    def _settings(self) -> list[str]:
        return [
            note.format_map(self.attrs) for keys, note in _NOTES.items() if self.attrs.keys() >= set(keys)
        ]

    def _cells(self, name: str, digits: int) -> list[str]:
        if self[name].dtype.kind != "f":
            return [str(value) for value in self[name]]
        spreads = self.get(SPREAD.format(name), np.full(len(self), np.nan))
        return [_cell(mean, spread, digits) for mean, spread in zip(self[name], spreads, strict=True)]

    def _flat(self, digits: int, escape: Callable[[object], str]) -> pd.DataFrame:
        table = self.as_text(digits=digits).reset_index(drop=not any(self.index.names), allow_duplicates=True)
        return table.map(escape).rename(columns=escape)


def _cell(mean: float, spread: float, digits: int) -> str:
    if np.isnan(mean):
        return "NaN"
    return f"{mean:z.{digits}f}" + ("" if np.isnan(spread) else f" ± {spread:.{digits}f}")


def _markdown(text: object) -> str:
    escaped = _MARKDOWN.sub(lambda match: match[1] or f"\\{match[0]}", _one_line(text))
    return escaped.replace("|", "&#124;")


def _latex(text: object) -> str:
    return _LIGATURE.sub(r"\1{}", _one_line(text).translate(_LATEX))


def _one_line(text: object) -> str:
    return " ".join(str(text).split())
