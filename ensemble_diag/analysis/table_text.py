"""The `Summary` table, and its export as plain text, Markdown, LaTeX and CSV, with marks and notes."""

import html
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._atomic_write import replacing, write_text
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.latex_layout import fitted_latex
from ensemble_diag.analysis.metrics import METRICS

UNMARKED, TIED, BEST = range(3)
SCORE = "score"
COUNT = "ensembles"  # The column that says how many ensembles a row averages.
SPREAD = "{}_std"  # The name of the column that holds a mean's standard deviation.
DIRECTIONS = "directions"  # The attribute that says whether higher or lower is better for a user's metric.
INTERVAL = f"{1 - LEVEL:.0%} interval"

_DIGITS = 4
_PANDAS_FORMATS = {"float_format", "floatfmt", "formatters"}
_PANDAS_LAYOUTS = ("column_format", "longtable", "index", "formatters")  # These keep pandas' own layout.
_TITLES = {"group": "Name", "n_models": "Models", "r2": "R squared", "mse": "MSE", "fpr_at_95": "FPR at 95%"}


@dataclass(frozen=True)
class TableSemantics:
    """What a summary's columns and rows mean, which decides the cells that are marked.

    Columns and row labels are known by the names that `summary` gave them. `origins` maps new names to those.
    """

    higher_is_better: Mapping[Hashable, bool] = field(default_factory=dict)
    rivals: tuple[Hashable, ...] = ()  # The row labels along which rows compete for the best value.
    labels: tuple[Hashable, ...] = ()  # All the row labels.
    board: pd.DataFrame | None = None  # For a leaderboard, each row's `score` and `mark`.
    has_interval: bool = False  # Whether `ci_low` and `ci_high` are written as one cell.
    origins: Mapping[Hashable, Hashable] = field(default_factory=dict)
    decimals: Mapping[Hashable, int] = field(default_factory=dict)  # For rounded columns.
    is_derived: bool = False  # Whether the table has been rearranged since `summary` made it.

    def origin(self, name: Hashable) -> Hashable:
        return self.origins.get(name, name)

    def columns(self, table: pd.DataFrame) -> dict[Hashable, Hashable]:
        """Map the original name of each column to its current name."""
        return {self.origin(name): name for name in table.columns}

    def renamed(self, before: list[Hashable], after: list[Hashable]) -> "TableSemantics":
        if len(before) != len(after):  # The index was replaced by one with another number of levels.
            return replace(self, is_derived=True)
        origins = {new: self.origin(old) for old, new in zip(before, after, strict=True)}
        return replace(self, origins=origins, is_derived=True)

    def rounded(self, table: pd.DataFrame, decimals: Any = 0) -> "TableSemantics":
        each = dict(decimals) if hasattr(decimals, "keys") else dict.fromkeys(table.columns, decimals)
        now = {self.origin(name): max(int(count), 0) for name, count in each.items()}
        return replace(self, decimals={**self.decimals, **now}, is_derived=True)

    def digits(self, name: Hashable, asked: int) -> int:
        """Limit the decimals shown to those that a rounded column still has."""
        return min(asked, self.decimals.get(self.origin(name), asked))

    def blocks(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the row labels, such as the split, across which rows are never compared."""
        labels = self._row_labels(table)
        return labels[[name for name in labels if name not in self.rivals]]

    def marks(self, table: pd.DataFrame, name: Hashable, digits: int) -> np.ndarray:
        """Return the mark of each cell in a column: UNMARKED, TIED or BEST."""
        origin = self.origin(name)
        if origin not in self.higher_is_better or table[name].dtype.kind != "f":
            return np.full(len(table), UNMARKED)
        if self.board is not None:
            return self._standings(table, table[name].to_numpy(), self.board)
        printed = pd.Series([float(f"{value:.{digits}f}") for value in table[name]], dtype=float)
        keys = [pd.factorize(values.to_numpy())[0] for _, values in self.blocks(table).items()]
        rivals = printed.groupby(keys or np.zeros(len(table)))
        best = rivals.transform("max" if self.higher_is_better[origin] else "min")
        return np.where((printed == best) & (rivals.transform("count") > 1), BEST, UNMARKED)

    def _row_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        """Collect the row labels from the index, or from the columns that `reset_index` made of it."""
        labels = {self.origin(name): table[name].array for name in table if self.origin(name) in self.labels}
        for level, name in enumerate(table.index.names):
            if name is not None:
                labels[self.origin(name)] = table.index.get_level_values(level).array
        return pd.DataFrame(labels, index=range(len(table)))

    def _standings(self, table: pd.DataFrame, scores: np.ndarray, board: pd.DataFrame) -> np.ndarray:
        """Look up each row's mark in the full leaderboard, so that it does not depend on the rows shown."""
        columns = self.columns(table)
        if "rank" in columns and "tied" in columns:
            return standings(table[columns["rank"]], table[columns["tied"]])
        labels, found = self._row_labels(table), np.full(len(table), UNMARKED)
        known: dict[Any, Any] = {name: board.index.get_level_values(name) for name in board.index.names}
        for row, score in enumerate(scores):
            fits = [known[name] == labels[name].iloc[row] for name in labels if name in known]
            same = board[np.all([np.ones(len(board), bool), *(fit for fit in fits if fit.any())], axis=0)]
            # If row labels were dropped or renamed, the score identifies the row, unless it was rounded.
            if same["mark"].nunique() > 1:
                same = same[same[SCORE] == score]
            if same["mark"].nunique() == 1:
                found[row] = same["mark"].iloc[0]
        return found


def standings(rank: pd.Series, tied: pd.Series) -> np.ndarray:
    """Mark the rows of rank 1 as BEST, and the other tied rows as TIED."""
    return np.select([(rank == 1).to_numpy(), (tied == 1).to_numpy()], [BEST, TIED], UNMARKED)


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
    | {"`": r"\textasciigrave{}", '"': r'\string"'}  # The babel package makes the quote a command.
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
_QUOTED = re.compile(r"(?<![^ (])'([^']+)'")  # LaTeX opens a quotation with a backtick.
# Underscores within a word are never markup, and stay legible.
_MARKDOWN_SPECIALS = re.compile(r"((?<=[^\W_])_+(?=[^\W_]))|[\\`*_<\[&$~^@{]")


class _Markup(NamedTuple):
    """How a markup language writes plain text, a marked cell and a metric's direction."""

    escape: Callable[[object], str]
    marks: tuple[str, str, str]  # Templates for a cell that is unmarked, tied and best.
    arrows: tuple[str, str]  # For metrics where lower is better, and where higher is.


def _markdown(text: object) -> str:
    escaped = _MARKDOWN_SPECIALS.sub(lambda match: match[1] or f"\\{match[0]}", _one_line(text))
    return escaped.replace("|", "&#124;")


def _latex(text: object) -> str:
    return _LIGATURE.sub(r"\1{}", _one_line(text).translate(_LATEX_ESCAPES))


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


_AS_MARKDOWN = _Markup(_markdown, ("{}", "<ins>{}</ins>", "**{}**"), ("↓", "↑"))
_AS_LATEX = _Markup(_latex, ("{}", r"\underline{{{}}}", r"\textbf{{{}}}"), (r"$\downarrow$", r"$\uparrow$"))


class _Export(NamedTuple):
    cells: pd.DataFrame
    headings: dict[Hashable, str]  # Keyed by each column's name, both plain and escaped.
    key: list[str]  # Sentences that explain the marks.


class Summary(pd.DataFrame):
    """A DataFrame of numbers that exports each cell as ``mean ± standard deviation``.

    It remains a `Summary` when it is sorted, filtered, rounded or renamed. Any table that is computed from it
    is a plain DataFrame.
    """

    _metadata = ["_meaning"]  # noqa: RUF012
    _meaning = TableSemantics()

    @property
    def note(self) -> str:
        """The settings that are needed to read the numbers, such as the family rule. It may be empty."""
        directions = [f"For {name}, {words}." for name, words in self.attrs.get(DIRECTIONS, {}).items()]
        macro = [MACRO_F1] if "f1" in self.attrs else []
        return " ".join(_settings_notes(self.attrs) + macro + directions)

    def as_text(self, *, digits: int = _DIGITS) -> pd.DataFrame:
        """Format the table as text, joining each mean and its standard deviation in one column."""
        columns = self._meaning.columns(self)
        spreads = {name: columns.get(SPREAD.format(self._meaning.origin(name))) for name in self.columns}
        beside = set(spreads.values())
        cells = {name: self._cells(name, spreads[name], digits) for name in spreads if name not in beside}
        return pd.DataFrame(cells, index=self.index)

    def to_markdown(
        self, buf: Any = None, *, digits: int | None = None, marks: bool = True, **options: Any
    ) -> str | None:
        """Write Markdown as pandas does, with `digits` decimals, and with the note below the table.

        With `marks`, each metric has an arrow, the best value is bold, and those tied with it are underlined.
        """
        if self._is_formatted_by_pandas(digits, options):
            return pd.DataFrame(self).to_markdown(buf=buf, **options)
        export = self._export(digits, _AS_MARKDOWN, marks)
        table = export.cells.to_markdown(**{"index": False, "disable_numparse": True} | options)
        notes = _markdown(" ".join([*self._spread_note(), *export.key, self.note]))
        text = f"{table}\n\n{notes}" if notes else table
        return _return_or_write(text, buf, write_text)

    def to_latex(
        self, buf: Any = None, *, digits: int | None = None, marks: bool = True, **options: Any
    ) -> str | None:
        """Write LaTeX for booktabs as pandas does, with `digits` decimals and all text escaped.

        The table has readable headings and fits a page, unless you lay it out yourself with an option such
        as `column_format`. If it has settings or standard deviations, a caption explains them.
        ``caption=True`` always writes that caption, and ``caption=None`` gives a bare ``tabular``.
        """
        if self._is_formatted_by_pandas(digits, options):
            return pd.DataFrame(self).to_latex(buf, **options)
        encoding = options.pop("encoding", None) or "utf-8"
        text = self._latex(self._export(digits, _AS_LATEX, marks), options)

        def write(path: Any, text: str) -> None:
            with replacing(Path(path).expanduser()) as draft:
                draft.write_text(text, encoding=encoding)

        return _return_or_write(text, buf, write)

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """Write CSV as pandas does, with an apostrophe before text that a spreadsheet would run."""
        if options.get("columns") is not None:
            options["columns"] = list(map(inert, options["columns"]))
        return inert_table(self._plain()).to_csv(*arguments, **options)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.note}".rstrip("\n")

    def _repr_html_(self) -> str | None:
        page = super()._repr_html_()
        return page and f"{page}<p>{html.escape(self.note)}</p>"

    # Pandas builds every result with `_constructor` and passes it to `__finalize__`. A selection of the cells
    # keeps its meaning. After a computation such as `1 - table` a mark could be wrong, so the result is
    # plain.

    @property
    def _constructor(self) -> type["Summary"]:
        return Summary

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> Any:
        super().__finalize__(other, method, **options)
        plain = self._plain()
        if isinstance(other, Summary):
            if method == "rename":  # This covers add_prefix and add_suffix.
                self._meaning = other._meaning.renamed(_names(other), _names(self))
            if method == "rename" or _is_selection(plain, other._plain(), is_sorted=method == "sort_values"):
                self._meaning = replace(self._meaning, is_derived=True)
                return self
        return plain

    def assign(self, **columns: Any) -> pd.DataFrame:
        return self._plain().assign(**columns)

    def round(self, decimals: Any = 0, *arguments: Any, **options: Any) -> "Summary":
        rounded = self._plain().round(decimals, *arguments, **options)
        return summary_of(rounded, self.attrs, self._meaning.rounded(self, decimals))

    def rename(self, *arguments: Any, **options: Any) -> Any:
        return self._renamed(super().rename, arguments, options)

    def rename_axis(self, *arguments: Any, **options: Any) -> Any:
        return self._renamed(super().rename_axis, arguments, options)

    def set_axis(self, *arguments: Any, **options: Any) -> Any:
        return self._renamed(super().set_axis, arguments, options)

    def _renamed(self, method: Callable[..., Any], arguments: Any, options: Any) -> Any:
        """Call a method that renames, perhaps in place, and record the original name of each column."""
        meaning, before = self._meaning, _names(self)
        result = method(*arguments, **options)
        table = self if result is None else result
        if not table.columns.is_unique and result is not None:
            return table._plain()
        table._meaning = meaning.renamed(before, _names(table))
        return result

    def _plain(self) -> pd.DataFrame:
        table = pd.DataFrame(self)
        table.attrs = self.attrs
        return table

    def _is_formatted_by_pandas(self, digits: int | None, options: dict[str, Any]) -> bool:
        """Tell whether a rearranged table was given one of pandas' formats, which need the raw numbers."""
        return self._meaning.is_derived and digits is None and bool(_PANDAS_FORMATS & options.keys())

    def _latex(self, export: _Export, options: dict[str, Any]) -> str:
        """Caption and lay out exported cells. Notes that are not in the caption become comments."""
        settings, spread = _settings_notes(self.attrs), self._spread_note()
        # A caption turns a bare tabular into a float, so the marks alone do not add one.
        has_our_caption = options.get("caption", bool(settings or spread)) is True
        cells, notes = export.cells, [self.note] if options.get("caption") is True else settings
        if options.get("columns") is not None:
            cells = cells[[export.headings.get(name, name) for name in options.pop("columns")]]
        else:
            constants = self._constant_columns(export, has_our_caption)
            cells, notes = cells.drop(columns=list(constants)), [*notes, *constants.values()]
        notes = [_QUOTED.sub(r"`\1'", _latex(note)) for note in [*spread, *notes, *export.key] if note]
        if has_our_caption:
            options["caption"] = " ".join(notes) or None
        if isinstance(formatters := options.get("formatters"), dict):
            options["formatters"] = {export.headings.get(name, name): how for name, how in formatters.items()}

        options = {"index": False} | options | {"escape": False}
        if any(options.get(name) for name in _PANDAS_LAYOUTS) or options.get("header", True) is not True:
            text = cells.to_latex(**options)
        else:
            numeric = {export.headings.get(name) for name in self.select_dtypes("number")}
            alignment = "".join("r" if heading in numeric else "l" for heading in cells)
            names = [
                *self.index.names,
                *(name for name in self if self._meaning.origin(name) in self._meaning.labels),
            ]
            labels = {export.headings.get(name) for name in names}
            n_labels = len(list(takewhile(labels.__contains__, cells)))
            text = fitted_latex(cells, n_labels, alignment, options)
        return text if has_our_caption else text + "".join(f"% {note}\n" for note in notes)

    def _constant_columns(self, export: _Export, has_caption: bool) -> dict[str, str]:
        """Map the headings of columns that only repeat one value to a sentence that replaces each."""
        value = {
            name: export.cells[heading].iloc[0]
            for name in (COUNT, "split", "seed_noise")
            if list(export.cells).count(heading := export.headings.get(name, "")) == 1
            and export.cells[heading].nunique() == 1
        }
        notes = {}
        if COUNT in value and (value[COUNT] == "1" or (has_caption and self._spread_note())):
            notes[COUNT] = ""
        if has_caption and "split" in value and "split" in self.index.names:
            notes["split"] = f"All results are on split {self.index.get_level_values('split')[0]}."
        if has_caption and "seed_noise" in value:
            covers = " and" if value["seed_noise"] == "True" else ", not"
            notes["seed_noise"] = f"Intervals cover the choice of examples{covers} retraining."
        if len(notes) == export.cells.shape[1]:
            return {}
        return {export.headings[name]: note for name, note in notes.items()}

    def _spread_note(self) -> list[str]:
        """Say what follows the ±, if any cell has one."""
        columns = self._meaning.columns(self)
        spreads = [columns[spread] for name in columns if (spread := SPREAD.format(name)) in columns]
        if not any(self[name].notna().any() for name in spreads):
            return []
        counts = self[columns[COUNT]].unique() if COUNT in columns else []
        over = f"{counts[0]:,} ensembles" if len(counts) == 1 else "each row's ensembles"
        return [f"Cells show the mean ± the sample standard deviation over {over}, not a standard error."]

    def _cells(self, name: Hashable, spread: Hashable, digits: int) -> list[str]:
        """Format one column, with the standard deviations in the column `spread` if that is not None."""
        values, origin = self[name], self._meaning.origin(name)
        if values.dtype.kind != "f":
            return [str(value) for value in values]
        asked, digits = digits, self._meaning.digits(name, digits)
        if self._meaning.board is not None and origin == "rank":
            digits = 0
        if self._meaning.has_interval and origin == "p_value":
            # With fewer than three digits, a reader could not tell whether p is below 0.05.
            digits = self._meaning.digits(name, max(asked, 3))
            least = 10**-digits
            return [f"<{least:.{digits}f}" if p < least else _cell(p, np.nan, digits) for p in values]
        spreads = np.full(len(self), np.nan) if spread is None else self[spread]
        return [_cell(mean, spread, digits) for mean, spread in zip(values, spreads, strict=True)]

    def _export(self, digits: int | None, markup: _Markup, marks: bool) -> _Export:
        """Format, escape and mark all the cells, with the row labels as the first columns."""
        digits, meaning = _DIGITS if digits is None else digits, self._meaning
        text, columns = self.as_text(digits=digits).map(markup.escape), meaning.columns(self)
        headings = {name: self._heading(name, markup, marks) for name in text.columns}
        if markup is _AS_LATEX:  # A hyphen is not a minus sign.
            for name in text.columns.intersection(self.select_dtypes("number").columns):
                text[name] = [re.sub("^-", "$-$", cell) for cell in text[name]]
        is_marked = False
        for name in text.columns if marks else ():
            if (found := meaning.marks(self, name, digits)).any():
                text[name] = [markup.marks[m].format(cell) for m, cell in zip(found, text[name], strict=True)]
                is_marked = True
        if meaning.has_interval and {"ci_low", "ci_high"} <= columns.keys():
            low, high = columns["ci_low"], columns["ci_high"]
            text[low] = [f"{start} to {end}" for start, end in zip(text[low], text.pop(high), strict=True)]
            headings.pop(high)
            headings[low] = markup.escape(INTERVAL)
        if is_marked and meaning.board is not None and "tied" in columns:
            del text[columns["tied"]]
        labels = pd.DataFrame(index=self.index).reset_index(drop=not any(self.index.names))
        label_headings = {name: self._heading(name, markup, marks=False) for name in labels}
        labels = labels.map(markup.escape)
        if markup is _AS_LATEX and "metric" in labels:
            labels["metric"] = [
                _latex(self._title(name)) if name in METRICS else _latex(name)
                for name in self.index.get_level_values("metric")
            ]
        labels, headings = labels.rename(columns=label_headings), label_headings | headings
        cells = pd.concat([labels, text.reset_index(drop=True).rename(columns=headings)], axis=1)
        headings = {markup.escape(name): heading for name, heading in headings.items()} | headings
        return _Export(cells, headings, [self._key()] if is_marked else [])

    def _heading(self, name: Hashable, markup: _Markup, marks: bool) -> str:
        higher = self._meaning.higher_is_better.get(self._meaning.origin(name))
        is_renamed = self._meaning.origin(name) != name
        if name == SCORE and self._meaning.board is not None:
            name = self.attrs.get("metric", name)
        if markup is not _AS_LATEX or is_renamed:
            heading = markup.escape(name)
        else:
            heading = "$p$" if name == "p_value" else _latex(self._title(str(name)))
        return heading + (f" {markup.arrows[higher]}" if marks and higher is not None else "")

    def _title(self, name: str) -> str:
        """Spell the name of a column or a metric as a paper would."""
        if name == "f1" and "f1" not in self.attrs:  # Broken down by class, it is not the macro F1.
            return "F1"
        if name in METRICS:
            title = METRICS[name].label.removesuffix(" (nats)")
            return title[0].upper() + title[1:]
        words = re.sub(r"_r2$", "_R squared", name).replace("_", " ")
        return _TITLES.get(name, words[:1].upper() + words[1:] if name.islower() else name)

    def _key(self) -> str:
        """Explain the marks."""
        if self._meaning.board is not None:
            p = "a p" if "cheapest" in self.attrs else "an adjusted p"  # A frontier's are not adjusted.
            return f"Bold: the leader. Underlined: tied with it, at {p} of {LEVEL} or more."
        blocks = " and ".join(map(str, self._meaning.blocks(self)))
        return (
            f"Bold: the best of the rows shown{f' for each {blocks}' if blocks else ''}, and any equal to it "
            "as printed. It is not a significance test."
        )


def summary_of(
    rows: pd.DataFrame, attrs: Mapping[Any, Any], meaning: TableSemantics | None = None
) -> Summary:
    """Make a `Summary` from its numbers, the attributes of its result, and the meaning of its columns."""
    table = Summary(rows)
    table.attrs, table._meaning = dict(attrs), meaning or TableSemantics()
    return table


def _is_selection(part: pd.DataFrame, whole: object, *, is_sorted: bool) -> bool:
    """Tell whether `part` holds only cells of `whole`, under their own column names."""
    if not isinstance(whole, pd.DataFrame) or not (part.columns.is_unique and whole.columns.is_unique):
        return False
    if not set(part.columns) <= set(_names(whole)):
        return False
    has_same_rows = not is_sorted and part.index.equals(whole.index)
    return all(
        part[name].equals(whole[name]) if has_same_rows else part[name].dropna().isin(whole[name]).all()
        for name in set(part.columns) & set(whole.columns)
    )


def _names(table: pd.DataFrame) -> list[Hashable]:
    return [*table.index.names, *table.columns]


def _return_or_write(text: str, buf: Any, write: Callable[[Any, str], object]) -> str | None:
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


# Notes on the settings behind a table's numbers. Each is used if the result has all the attributes in its
# key.

MACRO_F1 = "f1 is the macro F1: the mean over classes."

_SETTINGS = {
    ("loss", "estimator", "family"): "Loss: {loss}. Estimator: {estimator}. A family is {family}.",
    ("fit", "order"): "Temperatures were fitted on split {fit!r}. Order: {order}.",
    ("comparison",): "A difference is {comparison}.",
    ("tau",): "Logits are adjusted for the training class mix, with tau {tau:g}.",
    ("reference",): "The reference split is {reference!r}.",
    ("x", "y"): "Each line is of {y} on {x}.",
    ("metric", "pooling"): "Metric: {metric}. Pooling: {pooling}.",
    ("members", "contribution"): "The ensemble is {members}.",
    ("metric", "method", "fit"): "Metric: {metric}, cross-fitted on split {fit!r}. Method: {method}.",
    ("cost_unit",): "Unit of cost: {cost_unit}.",
    ("best", "cheapest"): (
        "A difference is from the best, at budget {best:g}, and paired. The cheapest that ties with it is at "
        "budget {cheapest:g}."
    ),
    ("cascades",): "{cascades}",
    ("split", "pooling", "size"): "Split: {split}. Pooling: {pooling}. Members: {size:,}.",
    ("pairs",): "Up to {pairs} of the most confused pairs are listed. A share is of the class's examples.",
    ("guarantee",): "{guarantee}",
    ("ranking",): "{ranking}",
    ("contribution",): "{contribution}",
    ("shapley",): "Shapley values ({shapley}) add up to the gain over the uniform prediction.",
}
_DESIGN = {
    ("positive_class",): "The positive class is {positive_class!r}.",
    ("recipes",): "A recipe ({recipes}) is scored as it is served, under every pooling but single.",
    ("in_sample",): "A recipe was fitted on {in_sample}, so its scores there are in-sample, and optimistic.",
    ("sample_weight",): "Results use the examples' weights ({sample_weight}).",
    ("groups",): "Any interval or fold keeps groups of examples whole on: {groups}.",
    ("clusters",): (
        "The examples are not independent, so intervals and p-values treat these clusters as groups: "
        "{clusters}. Setting the true groups, with store.annotate(split, groups=...) or --group-column, is "
        "more reliable."
    ),
    ("folds",): "Folds: {folds}.",
    ("rivals",): "{rivals}",
    ("floor",): "{floor}",
    ("correction",): (
        "P-values and verdicts are adjusted by Holm's method over a split's comparisons; intervals are not."
    ),
    ("target_prior", "order"): (
        "Temperatures were fitted with the examples weighted to the target prior ({target_prior}). The "
        "scores are not weighted to it."
    ),
    ("target_prior", "method"): "Scores are weighted to the target prior ({target_prior}).",
}


def _settings_notes(attrs: Mapping[Hashable, Any]) -> list[str]:
    return _filled(_SETTINGS, attrs) + design_notes(attrs)


def design_notes(attrs: Mapping[Any, Any]) -> list[str]:
    """Describe the positive class, recipes, weights, groups, folds, prior and correction that were used."""
    return _filled(_DESIGN, attrs)


def _filled(notes: Mapping[Any, str], attrs: Mapping[Any, Any]) -> list[str]:
    return [note.format_map(attrs) for keys, note in notes.items() if attrs.keys() >= set(keys)]


# Escaping users' text in a table that a spreadsheet may open.

_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@\t\r]")  # A negative number is not a formula.


def looks_like_formula(value: object) -> bool:
    return isinstance(value, str) and _FORMULA.match(value) is not None


def inert(value: object) -> object:
    """Put an apostrophe before a formula, so that a spreadsheet reads it as text."""
    return f"'{value}" if looks_like_formula(value) else value


def inert_table(table: pd.DataFrame) -> pd.DataFrame:
    """Escape every cell, row label and heading that a spreadsheet would run as a formula."""
    text = table.select_dtypes(exclude=["number", "bool", "boolean"]).columns
    safe = pd.DataFrame(table).copy(deep=False)
    safe[text] = safe[text].map(inert)
    if not isinstance(safe.index, pd.RangeIndex):
        safe = safe.rename(index=inert)
    return safe.rename(columns=inert).rename_axis(index=list(map(inert, safe.index.names)))
