"""Find the columns of a table and read their cells, and convert the tables of other libraries to pandas."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, suggestion
from ensemble_diag.readers.layout import (
    ID_NAMES,
    ID_ROLES,
    LABEL_NAMES,
    SCORE_NAMES,
    Column,
    column_advice,
    plain_name,
    role_of,
)
from ensemble_diag.records import ID_NAME
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.scores.conversion import SLACK, SUM_TOLERANCE
from ensemble_diag.scores.detection import ENOUGH_ROWS

Found = TypeVar("Found")

MISSING = ("NA", "N/A", "n/a", "#N/A", "nan", "NaN", "None", "null", "NULL", "?", "-")


class Table:
    """A DataFrame whose columns are addressed by position, because a header may repeat a name or be absent.

    `numeric` marks the columns whose cells are all numbers, even if they were read as text. `fractional`
    marks those of them that hold a number that is not whole. `plain` holds the `plain_name` of each heading,
    and `where` names the table in messages.
    """

    def __init__(self, frame: pd.DataFrame, where: str) -> None:
        if frame.empty:
            raise ValueError(f"{where} is empty: its shape is {frame.shape}. Give a row for each example.")
        self.frame, self.where = frame, where
        self.has_header = not frame.attrs.get("headerless")
        self.names = [str(name) for name in frame.columns]
        self.plain = [plain_name(name) for name in self.names]
        self.roles = [role_of(name) for name in self.names]
        for at in (at for at, name in enumerate(self.plain) if name == "id"):
            if re.fullmatch(r"Fold\d+", str(frame.iloc[0, at])):  # This is how tidymodels writes folds.
                self.roles[at] = "fold"
        self.numeric = np.array([dtype.kind in "fiub" for dtype in frame.dtypes])
        self.fractional = np.array([dtype.kind == "f" for dtype in frame.dtypes])
        self._is_text = ~self.numeric
        self._scores: tuple[list[int] | None, np.ndarray] = None, np.empty(0)
        # The first rows nearly always show that a column has fractions.
        floats = np.flatnonzero(self.fractional)
        unsure = floats[~_have_fractions(_as_floats(frame.iloc[:100, floats]))].tolist()
        self.fractional[unsure] = _have_fractions(self.numbers(unsure))
        for at in np.flatnonzero(self._is_text).tolist():
            if not self.holds_lists(at):
                numbers = as_numbers(_factorize(self.cells(at))[1])
                self.numeric[at] = not np.isnan(numbers).any()
                self.fractional[at] = self.numeric[at] and _have_fractions(numbers)
        for at in self._classes_with_role_headings():
            self.roles[at] = None

    def _classes_with_role_headings(self) -> tuple[int, ...]:
        """Find the columns of 0 and 1 that have a role's heading, but that the rows need to sum to 1.

        A decision tree gives such probabilities, and its classes may be called "Y", "target" or "correct".
        """
        headed = [at for at, role in enumerate(self.roles) if role and not self.fractional[at]]
        flags, rows = [], set(range(min(ENOUGH_ROWS, len(self.frame))))
        for at in headed:
            is_telling = self.numeric[at] and (len(self.frame) >= ENOUGH_ROWS or self.has_decimals(at))
            if is_telling and np.isin(as_numbers(self.cells(at).iloc[:ENOUGH_ROWS]), (0, 1)).all():
                flags.append(at)
                rows.update(np.flatnonzero(self.numbers([at]))[:ENOUGH_ROWS].tolist())  # It may be rare.
        if not flags:
            return ()
        sample = self.frame.iloc[sorted(rows)]
        values = {at: as_numbers(sample.iloc[:, at]) for at in np.flatnonzero(self.numeric).tolist()}
        others = [at for at in values if at not in headed]
        classes = [at for at in others if ((values[at] >= 0) & (values[at] <= 1)).all()]
        has_logits = any(self.fractional[at] and not self.roles[at] for at in set(others) - set(classes))
        if not classes or has_logits:
            return ()
        flags.sort(key=lambda at: not self.has_decimals(at))  # Labels may equal a class's column.
        total = sum(values[at] for at in classes)
        choices = (choice for count in range(4) for choice in combinations(flags[:8], count))
        return next(
            (c for c in choices if np.abs(total + sum(values[at] for at in c) - 1).max() <= SLACK), ()
        )

    def numbers(self, positions: list[int]) -> np.ndarray:
        """Return some columns as float64, with NaN where a cell is not a number. It may be a view."""
        is_text = self._is_text[positions]
        if not is_text.any():
            return _as_floats(self.frame.iloc[:, positions])
        values = np.full((len(self.frame), len(positions)), np.nan, order="F")
        values[:, ~is_text] = _as_floats(self.frame.iloc[:, np.compress(~is_text, positions)])
        for column in np.flatnonzero(is_text).tolist():
            if not self.holds_lists(positions[column]):
                codes, distinct = _factorize(self.cells(positions[column]))
                values[:, column] = np.append(as_numbers(distinct), np.nan)[codes]
        return values

    def select_rows(self, rows: np.ndarray, where: str) -> "Table":
        frame = self.frame.iloc[rows]
        return Table(frame.reset_index(drop=True) if is_default_index(self.frame.index) else frame, where)

    def cells(self, at: int) -> pd.Series:
        return self.frame.iloc[:, at]

    def has_decimals(self, at: int) -> bool:
        """Return whether a column is written with decimals, as in 0.0, even if its numbers are whole."""
        cells = self.cells(at)
        return bool(self.numeric[at] and (cells.dtype.kind == "f" or re.search("[.,]", str(cells.iloc[0]))))

    def position(self, column: Column) -> int:
        """Find a column by its name in any letter case, or else by its position, counted from 0."""
        if isinstance(column, str):
            for spell in (str, str.lower):
                if found := [at for at, name in enumerate(self.names) if spell(name) == spell(column)]:
                    return found[0]
        if re.fullmatch(r"-?\d+", str(column)) and -len(self.names) <= int(column) < len(self.names):
            return int(column) % len(self.names)
        numbering = f"They are 0 to {len(self.names) - 1}."
        advice = suggestion(column, self.names) if self.has_header else numbering
        raise ValueError(f"{self.where} has no column {column!r}. {advice}")

    def positions(self, columns: Column | Iterable[Column] | slice) -> list[int]:
        """Find several columns. Text may hold commas, a range such as "11-20", or a * as in "prob_*"."""
        if isinstance(columns, slice):
            return list(range(len(self.names))[columns])
        known: dict[Column, int] = {name: at for at, name in reversed(list(enumerate(self.names)))}
        if isinstance(columns, str) and columns not in known:
            columns = [name for part in columns.split(",") for name in self._expanded(part.strip())]
            if not set(columns) <= set(known) and all(str(name).isdigit() for name in columns):
                columns = [int(name) for name in columns]
        listed = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
        return [known[column] if column in known else self.position(column) for column in listed]

    def _expanded(self, part: str) -> list[str]:
        """Expand a range or a wildcard into the names or numbers of columns."""
        if (ends := re.fullmatch(r"(\d+)-(\d+)", part)) and part not in self.names:
            last = min(int(ends[2]), int(ends[1]) + len(self.names))
            return [str(number) for number in range(int(ends[1]), last + 1)] or [part]
        return ("*" in part and [name for name in self.names if fnmatchcase(name, part)]) or [part]

    def named(self, names: Iterable[str]) -> list[int]:
        """Return the columns whose plain heading is one of `names`, whatever they hold."""
        wanted = set(names)
        return [at for at, name in enumerate(self.plain) if name in wanted]

    def with_role(self, *roles: str) -> list[int]:
        """Return the columns whose headings imply these roles. A column of fractions may be a class."""
        found = (at for role in roles for at, own in enumerate(self.roles) if own == role)
        return [at for at in found if not self.fractional[at]]

    def label_columns(self) -> list[int]:
        """Return the columns that are headed like labels.

        A column of fractions holds the scores of a class, unless its values are the headings of other
        columns.
        """
        letters = {"x", "z"} <= set(self.plain)  # Then "y" is a class among other letters.
        named = self.named(name for name in LABEL_NAMES if not (letters and name == "y"))
        found = [at for at in named if self.roles[at] == "label"]
        return [at for at in found if not self.fractional[at] or self.cells(at).isin(self.names).all()]

    def id_columns(self) -> list[list[int]]:
        """Return the columns that may hold ids, in groups from the most likely to the least."""
        headed = [at for at, name in enumerate(self.plain) if name or at == 0 or self.plain.count("") == 1]
        ranks = ([at for at in headed if self.roles[at] == role] for role in ID_ROLES)
        return [[at for at in rank if not self._could_be_class(at)] for rank in ranks]

    def likeliest_ids(self, excluded: Collection[int] = ()) -> list[int]:
        """Return the most likely group of id columns, apart from the `excluded` columns."""
        groups = ([at for at in group if at not in excluded] for group in self.id_columns())
        return next(filter(None, groups), [])

    def choose(self, given: Column | None, likely: list[int], what: str, option_name: str) -> int | None:
        """Return the column that an option gives, or else the only likely one. "" means none."""
        if given is not None:
            return None if given == "" else self.position(given)
        return at_most_one(
            likely, f"The {what} of {self.where}", self.show(likely), f"Choose with {option(option_name)}."
        )

    def heading(self, at: int) -> str:
        return self.names[at] if self.has_header else f"column_{at}"

    def unused_headings(self, unused: Iterable[int]) -> list[str]:
        """Name the `unused` columns that divide the rows into groups, as a site or a patient does."""
        return [
            self.names[at]
            for at in unused
            if self.has_header
            and self.roles[at] in (None, "other id")
            and not (self.fractional[at] or self.holds_lists(at))
            and 1 < self.cells(at).nunique() < len(self.frame)
        ]

    def _could_be_class(self, at: int) -> bool:
        """Return whether a column headed like ids holds scores. For example, "id" is a language code."""
        if not self.fractional[at]:
            return False
        values = self.numbers([at])[:, 0]
        mostly = np.mean(np.isfinite(values) & ~is_whole(values)) > 0.5
        return bool(look_like_scores(values) or np.nanmax(values) <= 1 + SUM_TOLERANCE or (at > 0 and mostly))

    def check_filled(self, at: int, optional: np.ndarray | bool = False) -> None:
        """Refuse an empty cell in a column, except in the `optional` rows."""
        if (blank := self.cells(at).isna().to_numpy() & ~np.asarray(optional)).any():
            raise ValueError(
                f"{self.where} has an empty cell in {self.show([at])}, row {blank.argmax():,} (counted from "
                "0). Fill it in, or leave the row out."
            )

    def unlabelled_rows(self, label: int | None, split: int | None) -> np.ndarray:
        """Mark the rows of the splits that have no labels at all, as a competition's test set has none."""
        if label is None:
            return np.ones(len(self.frame), bool)
        labelled = self.cells(label).notna().to_numpy()
        if split is None or labelled.all():
            return np.zeros(len(labelled), bool)
        return ~self.cells(split).isin(self.cells(split)[labelled].unique()).to_numpy()

    def filled(self, at: int, optional: np.ndarray | bool = False) -> np.ndarray:
        """Return a column of labels. Only the `optional` rows may be empty; their values are arbitrary."""
        self.check_filled(at, optional)
        cells = self.cells(at)
        if self.holds_lists(at):
            return cell_array(cells)
        codes, distinct = _factorize(cells)
        return cell_array(pd.Series(distinct))[codes]

    def ids(self, at: int | None) -> pd.Index | None:
        """Return the ids in a column, or with None those in the index, unless it is the default one."""
        if at is None:
            index = self.frame.index
            return None if is_default_index(index) else index if index.dtype.kind in "iuf" else index.map(str)
        self.check_filled(at)
        name = self.names[at] if self.has_header else ""
        if self.cells(at).dtype == np.int64:
            return pd.Index(self.cells(at).to_numpy(), name=name, copy=False)
        codes, distinct = _factorize(self.cells(at))
        ids = pd.Index(cell_array(pd.Series(distinct)), name=name)
        are_plain = ids.inferred_type == "string" and ids.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
        return (ids.astype(np.int64) if are_plain else ids)[codes]

    def holds_lists(self, at: int) -> bool:
        cells = self.cells(at)
        return cells.dtype == object and not pd.api.types.is_hashable(cells.iloc[cells.notna().argmax()])

    def lists(self, at: int, rows: int | None = None) -> list[Any] | None:
        """Return a column's lists of numbers, perhaps written as "[0.6, -0.7]", or None if it has none."""
        cells = self.cells(at).iloc[:rows]
        if self.holds_lists(at):
            if not _are_numbers(cells.iloc[cells.notna().argmax()]):
                return None
            self.check_filled(at)
            return cells.tolist()
        if not _are_numbers(_parsed_list(cells.iloc[0])):
            return None
        lists = [_parsed_list(cell) for cell in cells.tolist()]
        if (row := next((row for row, each in enumerate(lists) if not _are_numbers(each)), None)) is not None:
            raise ValueError(
                f"{self.where} has {str(cells.iloc[row])[:60]!r} in {self.show([at])}, row {row:,} (counted "
                "from 0), where a list of scores should be. Fix that row."
            )
        return lists

    def matrix(self, positions: list[int]) -> np.ndarray:
        """Return the columns of scores as float64, and refuse any cell that is not a number."""
        if positions == self._scores[0]:  # They are read once to be recognised, and again to be kept.
            return self._scores[1]
        values = self.numbers(positions)
        if (faults := np.isnan(values)).any():
            column = faults.any(axis=0).argmax()
            at, row = positions[column], faults[:, column].argmax()
            cell = self.frame.iloc[row, at]
            raise ValueError(
                f"{self.where} has {'NaN or an empty cell' if pd.isna(cell) is True else repr(cell)} in "
                f"{self.show([at])}, row {row:,} (counted from 0), where a score should be. Fix that row, "
                f"or name the scores with {option('score_columns')}, and any labels and ids with "
                f"{option('label_column')} and {option('id_column')}. {column_advice()}"
            )
        self._scores = list(positions), values
        return values

    def show(self, positions: list[int]) -> str:
        """Name some columns for a message."""
        shown = listing(self.names[at] for at in positions) if self.has_header else as_ranges(positions)
        return f"column {shown}" if len(positions) == 1 else f"columns {shown}"


def _factorize(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each cell's code, or -1 if it is empty, and the distinct values that occur."""
    if cells.dtype != "category":
        codes, distinct = pd.factorize(cells)
        return codes, distinct
    codes, distinct = cells.cat.codes.to_numpy(), cells.cat.categories
    occurs = np.zeros(len(distinct) + 1, bool)  # The last entry is for the code -1.
    occurs[codes] = True
    if occurs[:-1].all():
        return codes, distinct
    return np.append(occurs[:-1].cumsum() - 1, -1)[codes], distinct[occurs[:-1]]


def factorize_text(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Do what `pd.factorize` does for a vector of text, but hash fewer strings.

    Very short texts, such as class numbers, are hashed as integers. Otherwise each run of equal cells, as the
    keys of a long table have, is hashed once.
    """
    if texts.dtype != object and texts.itemsize in (4, 8):
        codes, distinct = pd.factorize(texts.view(f"u{texts.itemsize}"))
        return codes, distinct.view(texts.dtype)
    starts = np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))
    codes, distinct = pd.factorize(texts[starts])
    return codes.repeat(np.diff(starts, append=len(texts))), distinct


def _as_floats(frame: pd.DataFrame) -> np.ndarray:
    return np.asarray(frame.to_numpy(np.float64, na_value=np.nan))


def _have_fractions(values: np.ndarray) -> np.ndarray:
    return np.asarray((~is_whole(values) & ~np.isnan(values)).any(axis=0))


def _parsed_list(cell: Any) -> list[float]:
    """Read a list as Python, NumPy or torch prints it. Anything that is no number becomes NaN."""
    inside = re.fullmatch(r"(?:\w+\()?\[([^][]*)\][^][]*", str(cell))
    return list(map(_number, re.findall(r"[^\s,()]+", re.sub(r"np\.\w+", "", inside[1])))) if inside else []


def _are_numbers(cell: Any) -> bool:
    values = np.asarray(cell if np.ndim(cell[:1] if isinstance(cell, list) else cell) == 1 else [])
    return values.size > 0 and values.dtype.kind in "fi" and not np.isnan(values).any()


def look_like_scores(values: np.ndarray) -> np.ndarray:
    """Mark the columns whose numbers are negative or too precise to have been chosen as ids."""
    small = np.nan_to_num(values).clip(-1, 100)
    return np.any((small < 0) | (small != small.round(3)), axis=0)


def at_most_one(found: Sequence[Found], what: str, places: str, advice: str) -> Found | None:
    """Return the only candidate for a role, or None if there is none. Several candidates are an error."""
    if len(found) > 1:
        raise ValueError(f"{what} could be in {places}. {advice}")
    return found[0] if found else None


def as_ranges(positions: list[int]) -> str:
    """Write positions in the form that `score_columns=` takes, such as "0-9,20"."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run))


def as_numbers(cells: Any) -> np.ndarray:
    """Convert cells to numbers, accepting a decimal point or comma. Other cells become NaN."""
    return np.array([_number(cell) for cell in cells.tolist()])


def _number(cell: Any) -> float:
    try:
        return float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (ValueError, TypeError, OverflowError):
        return np.nan


# Converting other tables to pandas, and reading an index as ids.


def as_table(given: Any) -> pd.DataFrame | None:
    """Convert a table of any library, or a list of records, to a DataFrame. Return None for anything else."""
    table = as_pandas(given)
    return table if isinstance(table, pd.DataFrame) else None


def as_pandas(given: Any) -> Any:
    """Convert a table, a column or a list of records to pandas, and return anything else as it is."""
    if given is None or isinstance(given, pd.DataFrame | pd.Series | np.ndarray):
        return given
    if are_records(given):
        table = pd.json_normalize([{str(key): _cell(cell) for key, cell in row.items()} for row in given])
        orders = {tuple(row) for row in given if row.keys() == given[0].keys()}
        return table.sort_index(axis=1) if len(orders) > 1 else table  # No one row decides the order.
    if type(given).__module__.startswith("pyarrow") and hasattr(given, "to_pandas"):
        return given.to_pandas(integer_object_nulls=True)  # Floats would round large integers.
    found = nw.from_native(given, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        raise ValueError(
            f"A {type(given).__name__} is a lazy table, whose rows are not computed yet. "
            "Compute them first, as with .collect() in polars, and pass the result."
        )
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({column.name: as_pandas(column) for column in found.iter_columns()})
    if not isinstance(found, nw.Series):
        return given
    if isinstance(found.dtype, nw.Enum):
        values = pd.Categorical(found.to_list(), found.dtype.categories, ordered=True)
    elif found.dtype.is_integer() and found.null_count():
        values = np.array(found.to_list(), object)
    else:
        values = found.to_numpy()  # The `to_pandas` of polars would need pyarrow.
    return pd.Series(list(values) if values.ndim > 1 else values, name=found.name or None)


def are_records(given: Any) -> bool:
    """Return whether this is a list with a dict for each example, rather than for each batch."""
    if not isinstance(given, list | tuple) or not given or not all(isinstance(x, Mapping) for x in given):
        return False
    named = [
        np.array(_cell(cell), object) for key, cell in given[0].items() if plain_name(key) in SCORE_NAMES
    ]
    if any(getattr(cell, "ndim", 0) > 1 for cell in named or given[0].values()):
        return False
    keys = [key for key in given[0] if plain_name(key) in (*LABEL_NAMES, *ID_NAMES)]
    cells = (_cell(row.get(key)) for key in keys for row in given)
    # A list of labels or ids marks a batch, unless it is a one-hot label.
    return not any(isinstance(cell, list) and np.count_nonzero(cell) != 1 for cell in cells)


def _cell(value: Any) -> Any:
    """Convert an array or a tensor to Python values, and unpack a list that holds only one."""
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return _cell(value[0]) if isinstance(value, list) and len(value) == 1 else value


def id_name(ids: Any) -> dict[str, str]:
    """Return the provenance that records the heading of some ids, unless pandas made that heading up."""
    name = getattr(ids, "name", None)
    return {} if name in (None, "", "Unnamed: 0", "__index_level_0__") else {ID_NAME: str(name)}


def cell_array(cells: pd.DataFrame | pd.Series) -> np.ndarray:
    """Convert cells to an array of their natural type. Lists of different lengths remain objects."""
    try:
        return np.array(cells.to_numpy(dtype=object).tolist())
    except ValueError:
        return cells.to_numpy()


def is_default_index(index: pd.Index) -> bool:
    """Return whether this is pandas' default index, which identifies nothing."""
    return bool(index.name is None and index.equals(pd.RangeIndex(len(index))))


def index_ids(table: Any) -> np.ndarray | None:
    """Return the index of a pandas object as example ids, or None if it is the default or has repeats."""
    if not isinstance(table, pd.DataFrame | pd.Series) or table.index.equals(pd.RangeIndex(len(table))):
        return None
    index = table.index
    return (index if index.dtype.kind in "iu" else index.map(str)).to_numpy() if index.is_unique else None
