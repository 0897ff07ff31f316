"""A table of means and spreads as text: on a screen, in Markdown and in LaTeX."""

import html
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._destinations import replacing, write_text
from ensemble_diag.analysis.core.inference import LEVEL
from ensemble_diag.analysis.tables.marks import SCORE, Meaning
from ensemble_diag.analysis.tables.markup import LATEX, MARKDOWN, Markup
from ensemble_diag.analysis.tables.notes import MACRO_F1, settings_notes
from ensemble_diag.analysis.tables.spreadsheets import inert, inert_table

SPREAD = "{}_std"  # the column beside a mean
DIRECTIONS = "directions"  # the attribute that says which way each of a user's metrics is better
INTERVAL = f"{1 - LEVEL:.0%} interval"

_DIGITS = 4
_PANDAS_FORMATS = {"float_format", "floatfmt", "formatters"}
# These move, drop or name cells. After any other method, such as `1 - table`, a mark could be wrong.
_SELECTING = (
    *("__getitem__", "copy", "drop", "drop_duplicates", "droplevel", "dropna", "filter", "head", "nlargest"),
    *("nsmallest", "query", "reindex", "reorder_levels", "reset_index", "round", "sample", "set_index"),
    *("sort_index", "sort_values", "swaplevel", "tail", "take", "xs"),
)
_RENAMING = ("add_prefix", "add_suffix", "rename", "rename_axis", "set_axis")


class _Export(NamedTuple):
    cells: pd.DataFrame
    headings: dict[Hashable, str]  # by the column's name, plain or escaped
    key: list[str]  # what the marks mean


class Summary(pd.DataFrame):
    """What `summary` returns: a DataFrame of numbers that exports each cell as ``mean ± spread``.

    It stays one when it is sorted, filtered, rounded or renamed. What is computed from it is plain.
    """

    _metadata = ["_meaning"]  # noqa: RUF012
    _meaning = Meaning()

    @property
    def note(self) -> str:
        """The settings without which the numbers could be misread, such as the family rule; or empty."""
        directions = [f"For {name}, {words}." for name, words in self.attrs.get(DIRECTIONS, {}).items()]
        return " ".join(settings_notes(self.attrs) + [MACRO_F1] * ("f1" in self.attrs) + directions)

    @property
    def loc(self) -> Any:
        return _Indexer(self, super().loc)

    @property
    def iloc(self) -> Any:
        return _Indexer(self, super().iloc)

    def as_text(self, *, digits: int = _DIGITS) -> pd.DataFrame:
        """The same rows, with one column of text for each variable."""
        columns = self._meaning.columns(self)
        spreads = {name: columns.get(SPREAD.format(self._meaning.origin(name))) for name in self.columns}
        beside = set(spreads.values())
        cells = {name: self._cells(name, spreads[name], digits) for name in spreads if name not in beside}
        return pd.DataFrame(cells, index=self.index)

    def to_markdown(
        self, buf: Any = None, *, digits: int | None = None, marks: bool = True, **options: Any
    ) -> str | None:
        """As pandas' method, with `digits` decimals, a column for each row label, and the note below.

        With `marks`, a metric has its arrow, the best is bold, and those tied with it are underlined.
        """
        if self._is_formatted_by_pandas(digits, options):
            return pd.DataFrame(self).to_markdown(buf=buf, **options)
        export = self._export(digits, MARKDOWN, marks)
        table = export.cells.to_markdown(**{"index": False, "disable_numparse": True} | options)
        text = f"{table}\n\n{MARKDOWN.escape(' '.join([*export.key, self.note]))}".rstrip("\n")
        return _delivered(text, buf, write_text)

    def to_latex(
        self, buf: Any = None, *, digits: int | None = None, marks: bool = True, **options: Any
    ) -> str | None:
        """As pandas' method, for booktabs, with `digits` decimals, all text escaped, and `marks` as above.

        The caption is by default the settings, if there are any, and with ``caption=True`` the whole note.
        """
        if self._is_formatted_by_pandas(digits, options):
            return pd.DataFrame(self).to_latex(buf, **options)
        export, settings = self._export(digits, LATEX, marks), settings_notes(self.attrs)
        # A caption makes a float of a bare tabular, so the marks alone do not bring one.
        caption = LATEX.escape(" ".join(settings + export.key)) if settings else None
        if options.get("caption") is True:
            options["caption"] = caption = LATEX.escape(" ".join([self.note, *export.key])) or None
        if self._meaning.board is not None and not options.get("index"):  # or it is wider than an article
            count = len(export.cells.columns if options.get("columns") is None else options["columns"])
            options.setdefault("column_format", "@{}" + r"@{\hspace{7pt}}".join("l" * count) + "@{}")
        options = {"index": False, "caption": caption} | options | {"escape": False}
        if options.get("columns") is not None:
            options["columns"] = [export.headings.get(name, name) for name in options["columns"]]
        if isinstance(formatters := options.get("formatters"), dict):
            options["formatters"] = {export.headings.get(name, name): how for name, how in formatters.items()}
        table = export.cells.replace({"metric": {"f1": "f1 (macro)"}}) if "f1" in self.attrs else export.cells
        encoding, text = options.pop("encoding", None) or "utf-8", table.to_latex(**options)
        if self._meaning.board is not None and text.startswith("\\begin{table}"):  # whose end undoes it
            text = text.replace("\n\\begin{tabular}", "\n\\small\n\\begin{tabular}", 1)
        if caption is None or options["caption"] != caption:
            text += "".join(f"% {LATEX.escape(line)}\n" for line in settings + export.key)

        def write(path: Any, text: str) -> None:
            with replacing(Path(path).expanduser()) as draft:
                draft.write_text(text, encoding=encoding)

        return _delivered(text, buf, write)

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """As pandas' method, but text that a spreadsheet would run as a formula gets an apostrophe."""
        if options.get("columns") is not None:
            options["columns"] = list(map(inert, options["columns"]))
        return inert_table(self).to_csv(*arguments, **options)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.note}".rstrip("\n")

    def _repr_html_(self) -> str | None:
        page = super()._repr_html_()
        return page and f"{page}<p>{html.escape(self.note)}</p>"

    def _is_formatted_by_pandas(self, digits: int | None, options: dict[str, Any]) -> bool:
        """Pandas' own formats need the numbers themselves."""
        return self._meaning.is_derived and digits is None and bool(_PANDAS_FORMATS & options.keys())

    def _kept(self, part: Any, meaning: Meaning | None = None) -> Any:
        if not isinstance(part, pd.DataFrame) or not part.columns.is_unique:
            return part
        table = Summary(part)
        table.attrs, table._meaning = part.attrs, replace(meaning or self._meaning, is_derived=True)
        return table

    def _cells(self, name: Hashable, spread: Hashable, digits: int) -> list[str]:
        values, origin = self[name], self._meaning.origin(name)
        if values.dtype.kind != "f":
            return [str(value) for value in values]
        asked, digits = digits, self._meaning.digits(name, digits)
        if self._meaning.board is not None and origin == "rank":
            digits = 0
        if self._meaning.board is not None and origin == "p_value":
            digits = self._meaning.digits(
                name, max(asked, 3)
            )  # fewer would hide which side of the level it is on
            least = 10**-digits
            return [f"<{least:.{digits}f}" if p < least else _cell(p, np.nan, digits) for p in values]
        spreads = np.full(len(self), np.nan) if spread is None else self[spread]
        return [_cell(mean, spread, digits) for mean, spread in zip(values, spreads, strict=True)]

    def _export(self, digits: int | None, markup: Markup, marks: bool) -> _Export:
        digits, meaning = _DIGITS if digits is None else digits, self._meaning
        text, columns = self.as_text(digits=digits).map(markup.escape), meaning.columns(self)
        headings = {name: self._heading(name, markup, marks) for name in text.columns}
        is_marked = False
        for name in text.columns if marks else ():
            if (found := meaning.marks(self, name, digits)).any():
                text[name] = [markup.marks[m].format(cell) for m, cell in zip(found, text[name], strict=True)]
                is_marked = True
        if meaning.has_interval and {"ci_low", "ci_high"} <= columns.keys():
            low, high = columns["ci_low"], columns["ci_high"]
            text[low] = [f"{start} to {end}" for start, end in zip(text[low], text.pop(high), strict=True)]
            headings[low] = markup.escape(INTERVAL)
        if is_marked and meaning.board is not None and "tied" in columns:
            del text[columns["tied"]]
        labels = pd.DataFrame(index=self.index).reset_index(drop=not any(self.index.names))
        labels = labels.map(markup.escape).rename(columns=markup.escape)
        if meaning.board is not None and markup is LATEX and "group" in labels and "name" not in text:
            labels, headings["group"] = labels.rename(columns={"group": "name"}), "name"
        cells = pd.concat([labels, text.reset_index(drop=True).rename(columns=headings)], axis=1)
        headings = {markup.escape(name): heading for name, heading in headings.items()} | headings
        return _Export(cells, headings, [self._key()] * is_marked)

    def _heading(self, name: Hashable, markup: Markup, marks: bool) -> str:
        higher = self._meaning.higher_is_better.get(self._meaning.origin(name))
        if name == SCORE and self._meaning.board is not None:
            name = self.attrs.get("metric", name)
        if name == "p_value" and self._meaning.board is not None and markup is LATEX:
            return "$p$"
        if name == "f1" and "f1" in self.attrs and markup is LATEX:  # there may be no caption to say it
            name = "f1 (macro)"
        return markup.escape(name) + (f" {markup.arrows[higher]}" if marks and higher is not None else "")

    def _key(self) -> str:
        if self._meaning.board is not None:
            p = "a p" if "cheapest" in self.attrs else "an adjusted p"  # a frontier's are not adjusted
            return f"Bold: the leader. Underlined: tied with it, at {p} of {LEVEL} or more."
        blocks = " and ".join(map(str, self._meaning.blocks(self)))
        return (
            f"Bold: the best of the rows shown{f' for each {blocks}' if blocks else ''}, and any equal to it "
            "as printed. It is not a significance test."
        )


class _Indexer:
    """`loc` or `iloc`, whose tables are summaries still."""

    def __init__(self, table: Summary, indexer: Any) -> None:
        self._table, self._indexer = table, indexer

    def __getitem__(self, key: Any) -> Any:
        return self._table._kept(self._indexer[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._indexer[key] = value

    def __call__(self, axis: Any = None) -> "_Indexer":
        return _Indexer(self._table, self._indexer(axis))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)


def _keeping(method: Callable[..., Any], renames: bool) -> Callable[..., Any]:
    @wraps(method)
    def keeping(table: Summary, /, *arguments: Any, **options: Any) -> Any:
        if method.__name__ == "query":  # @name is looked up in the caller's frame
            options["level"] = options.get("level", 0) + 1
        before, meaning = _names(table) if renames else [], table._meaning
        part = method(table, *arguments, **options)
        if renames and len(after := _names(table if part is None else part)) == len(before):
            meaning = meaning.renamed(before, after)
        if method.__name__ == "round":
            meaning = meaning.rounded(table, arguments[0] if arguments else options.get("decimals", 0))
        if part is None:  # in place
            table._meaning = meaning
        return table._kept(part, meaning)

    return keeping


for _name in (*_SELECTING, *_RENAMING):
    setattr(Summary, _name, _keeping(getattr(pd.DataFrame, _name), _name in _RENAMING))


def _names(table: pd.DataFrame) -> list[Hashable]:
    return [*table.index.names, *table.columns]


def _delivered(text: str, buf: Any, write: Callable[[Any, str], object]) -> str | None:
    if buf is None:
        return text
    if hasattr(buf, "write"):
        buf.write(text)
    else:
        write(buf, text)
    return None


def _cell(mean: float, spread: float, digits: int) -> str:
    if np.isnan(mean):
        return "NaN"
    return f"{mean:z.{digits}f}" + ("" if np.isnan(spread) else f" ± {spread:.{digits}f}")
