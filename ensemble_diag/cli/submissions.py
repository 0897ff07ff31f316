"""The command `predict`: pooled probabilities as a table that is fit to submit."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._atomic_write import replacing
from ensemble_diag._messages import check_name, counted, listing, warn
from ensemble_diag.analysis.table_text import inert, looks_like_formula
from ensemble_diag.cli.options import InputOptions, given, names, names_option
from ensemble_diag.cli.output import check_destination, print_table, say, write_csv
from ensemble_diag.readers.formats import opened
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.tables import MISSING, Table, as_numbers
from ensemble_diag.recipes import labelled
from ensemble_diag.records import ID_NAME
from ensemble_diag.store.access import class_labels, positive_class_of
from ensemble_diag.validation.labels import (
    PositiveClass,
    checked_positive,
    conventional_positive,
    named_class,
)

_SHOWN_ROWS, _SHOWN_COLUMNS = 5, 6
_ANSWERED = "answered"


def predict(
    source: InputOptions,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .csv to write.")],
    recipe: Annotated[Path | None, Option(metavar="FILE", help="What select --out saved.")] = None,
    pooling: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Without --recipe, pool all by logit (the default) or prob (if some have zeros).",
        ),
    ] = None,
    top_class: Annotated[
        str | None, Option(metavar="COLUMN", help="Write only the likeliest class, in a column of this name.")
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="FILE", help="A sample submission, whose header, ids and order are kept.")
    ] = None,
    probability: Annotated[
        list[str] | None,
        names_option(
            "With --like, the column for the positive class's probability, or one for each class.", "COLUMNS"
        ),
    ] = None,
    keep: Annotated[list[str] | None, names_option("With --like, columns to copy.", "COLUMNS")] = None,
) -> None:
    """Write a blend's predictions, with your ids and class names.

    With a store, --id-column gives the column of ids another name. With --like, --positive-class says
    which class a lone column is for. A recipe with thresholds also gives its sets and its refusals.
    """
    check_destination(out, [*source.inputs(), *filter(None, [like])], [".csv"])
    if recipe and pooling:
        raise ValueError("A recipe has its own pooling. Leave out --pooling or --recipe.")
    splits = source.splits or []
    if len(splits) > 1:
        raise ValueError("predict writes one table. Give one --split.")
    if (probability or keep) and not like:
        raise ValueError(
            "--probability and --keep name columns of a sample submission. Give one with --like."
        )
    sample = (
        SampleSubmission(like, SampleRoles(top_class, names(probability) or [], names(keep) or []))
        if like
        else None
    )
    blend = ed.Recipe.load(recipe) if recipe else None
    found, labels, positive, how = _predicted(source, blend, pooling)

    has_ids = ID_NAME in found["example"].attrs
    probabilities = found.to_pandas().rename_axis(index=_id_name(source, found), columns=None)
    by_label = probabilities.set_axis(labels or probabilities.columns, axis=1)
    if (asked := source.reading.positive_class) is not None:
        positive = PositiveClass(checked_positive(asked, by_label.columns.tolist()), "option")
    if sample:
        table, what = sample.filled(by_label, positive, has_ids=has_ids)
        how = f"{what} from {how}"
    else:
        values = by_label.idxmax(axis=1).to_frame(top_class) if top_class else probabilities
        decisions = _decisions(blend, by_label) if blend else {}
        if top_class and _ANSWERED in decisions:
            values[top_class] = values[top_class].where(decisions[_ANSWERED], "")
        table, how = _table(values, decisions), f"from {how}"
    with replacing(out) as draft:
        if sample:  # whose text is copied exactly, since a program will match it
            table.to_csv(draft, index=False)
        else:
            write_csv(table, draft)

    first = table.iloc[:_SHOWN_ROWS, : 1 + _SHOWN_COLUMNS].map(
        lambda x: f"{x:.4f}" if isinstance(x, float) else x
    )
    print_table(first.set_index(first.columns[0]))
    say(
        f"Wrote {out}: {len(table):,} rows and {table.shape[1]:,} columns, {how} on split "
        f"{found.attrs['split']}."
    )
    if blend and (promises := blend._promises()):
        if sample:
            warn(
                "The sample has no column for the recipe's sets or refusals. Leave out --like to write them."
            )
        else:
            say(" ".join(promises))
    if not has_ids and not sample:
        say("The predictions have no ids, so the rows are numbered from 0.")
    texts = [*table.columns, *table.select_dtypes(exclude="number").to_numpy().ravel()]
    if not (formulas := listing(dict.fromkeys(filter(looks_like_formula, texts)), most=3)):
        return
    if sample:
        say(f"A spreadsheet would take {formulas} for a formula, so do not open the file in one.")
    else:
        warn(
            f"A spreadsheet would run {formulas}, so each is written after an apostrophe. For a submission, "
            "pass --like, which copies the sample's ids exactly."
        )


def _predicted(
    source: InputOptions, recipe: ed.Recipe | None, pooling: str | None
) -> tuple[xr.DataArray, list[str] | None, PositiveClass, str]:
    """Return the probabilities, the labels' spelling of the classes, the positive one, and a description."""
    split = next(iter(source.splits or []), None)
    if source.is_store():
        source = replace(source, reading=replace(source.reading, id_column=None, positive_class=None))
    if recipe is None:
        store = source.open()
        found = ed.predict(store, **given(pooling=pooling, split=split))
        n_models = len(store.models)
        models = (
            f"the {counted(n_models, 'picked model')}" if source.picks_models else f"all {n_models:,} models"
        )
        how = f"{found.attrs['pooling']} pooling of {models}"
        return found, class_labels(store), positive_class_of(store), how
    if source.picks_models:
        kept = source.open().models.index
        if lacking := [name for name in recipe.members if name not in kept]:
            raise ValueError(
                f"The recipe needs {listing(lacking)}, which the picked models do not include. A recipe "
                "names its own models, so leave out --only and --where."
            )
    if source.is_store():
        found = recipe.predict_proba(source.open(), split=split)
    else:
        found = labelled.of_files(recipe, source.paths, split or "test", source.reading.options())
    labels = recipe.labels if found["class"].to_numpy().tolist() == recipe.classes else None
    positive = PositiveClass(1 if recipe._positive is None else recipe._positive, recipe.positive_source)
    return found, labels, positive, f"the recipe's {counted(len(recipe.members), 'model')}"


def _id_name(source: InputOptions, found: xr.DataArray) -> str:
    """For a store, --id-column outranks the ids' own heading. For files it says where they are."""
    column = source.reading.id_column
    asked = None if column is None or re.fullmatch(r"-?\d+", column) else column
    own = found["example"].attrs.get(ID_NAME)
    return (asked or own if source.is_store() else own or asked) or "id"


def _decisions(recipe: ed.Recipe, probabilities: pd.DataFrame) -> dict[str, Any]:
    """The columns that a recipe's thresholds add."""
    values, classes = probabilities.to_numpy(), probabilities.columns.to_numpy()
    columns: dict[str, Any] = {}
    if recipe.sets:
        sets = recipe._in_sets(values)
        columns["prediction_set"] = [
            json.dumps(classes[held][np.argsort(-row[held], kind="stable")].tolist(), ensure_ascii=False)
            for row, held in zip(values, sets, strict=True)
        ]
        columns["set_size"] = sets.sum(axis=1)
    if recipe.abstention:
        columns[_ANSWERED] = recipe._answered(values)
    return columns


def _table(values: pd.DataFrame, decisions: dict[str, Any]) -> pd.DataFrame:
    if taken := [name for name in decisions if name in values.columns]:
        raise ValueError(
            f"The recipe's thresholds need the name {taken[0]!r} for a column of their own. Write the "
            "likeliest class under another name, with --top-class."
        )
    values = values.assign(**decisions)
    if values.index.name in values.columns:
        raise ValueError(
            f"Two columns would be named {values.index.name!r}. Choose another name with --top-class or, for "
            "the ids of a store, --id-column."
        )
    return values.reset_index()


# Predictions in the shape of a competition's sample file: its header, its ids and its order of rows.

_PROBABILITY = re.compile(r"(?<![a-z])(p|prob|probs|probas?|probability|probabilities)(?![a-z])")
_PREDICTION = re.compile(r"(?<![a-z])(y|target|label|class|category|score|expected|pred[a-z]*)(?![a-z])")
_WORD_PAIRS = ("0 1", "-1 1", "-1 +1", "false true", "no yes", "n y", "f t", "neg pos", "negative positive")
# The ways in which a sample may spell the negative and the positive class.
_SPELLINGS = [case(pair).split() for pair in _WORD_PAIRS for case in (str.lower, str.title, str.upper)]

Filling = tuple[pd.Series, str]  # a column's values, and what they are in words


@dataclass(frozen=True)
class SampleRoles:
    """The headings that `--top-class`, `--probability` and `--keep` name."""

    top_class: str | None
    probability: Sequence[str]
    keep: Sequence[str]

    @property
    def headings(self) -> list[str]:
        return [*([] if self.top_class is None else [self.top_class]), *self.probability, *self.keep]


@dataclass(frozen=True)
class SampleColumn:
    """A column of the sample, with the distinct values that it shows in place of predictions."""

    position: int
    heading: str
    shown: frozenset[str]

    @property
    def numbers(self) -> np.ndarray:
        """The values as numbers, with NaN for text."""
        return as_numbers(np.array(sorted(self.shown)))

    @property
    def could_be_probability(self) -> bool:
        return bool(((self.numbers >= 0) & (self.numbers <= 1)).all())

    @property
    def shows_probability(self) -> bool:
        """Tell whether it has fractions, or one value that is written with decimals, such as 0.0."""
        is_decimal = len(self.shown) == 1 and not min(self.shown).isdigit()
        return self.could_be_probability and (is_decimal or bool((self.numbers % 1).any()))

    def shows_only(self, names: Sequence[str]) -> bool:
        return all(value in names or value.removesuffix(".0") in names for value in self.shown)


class SampleSubmission:
    """A sample submission."""

    def __init__(self, file: Path, roles: SampleRoles) -> None:
        if not file.is_file():
            raise ValueError(f"--like {str(file)!r} is not a file. Name the sample submission.")
        with opened(file, FileLayout(header=True), scores=False) as contents:
            if not isinstance(contents, pd.DataFrame) or contents.shape[1] < 2:
                raise ValueError(
                    f"--like takes a table with a column of ids and one for predictions, unlike {file}."
                )
        self.file, self.table, self.roles = file, Table(contents, str(file)), roles
        headings = pd.Index(self.table.names)
        if headings.has_duplicates:
            raise ValueError(
                f"{file} repeats the headings {listing(headings[headings.duplicated()])}. Keep one of each."
            )
        for heading in roles.headings:
            check_name(f"column in {file} named", heading, self.table.names)
        if len(set(roles.headings)) < len(roles.headings):
            raise ValueError("Name each column only once among --top-class, --probability and --keep.")

    def filled(
        self, probabilities: pd.DataFrame, positive: PositiveClass, *, has_ids: bool
    ) -> tuple[pd.DataFrame, str]:
        """Return the sample with predictions in place of its examples, and what they are in words."""
        id_at = self._id_column(probabilities.index if has_ids else None)
        if self.table.names[id_at] in set(self.roles.headings) - set(self.roles.keep):
            raise ValueError(
                f"Column {self.table.names[id_at]!r} of {self.file} holds the ids. Name another column with "
                "--top-class or --probability."
            )
        ids = pd.Index(self.table.filled(id_at).astype(str))
        rows = probabilities.iloc[self._rows(ids, probabilities.index, has_ids)]
        placeholders = set(MISSING) - set(rows.columns)
        columns = [
            SampleColumn(
                at, heading, frozenset(self.table.cells(at).dropna().astype(str).unique()) - placeholders
            )
            for at, heading in enumerate(self.table.names)
            if at != id_at and heading not in self.roles.keep
        ]
        fillings = _Filler(rows, positive, self.file).fill(columns, self.roles)
        table = self.table.frame.set_axis(self.table.names, axis=1).copy()
        for column, (values, _) in fillings.items():
            table[column.heading] = values.to_numpy()
        return table, " and ".join(dict.fromkeys(words for _, words in fillings.values()))

    def _id_column(self, ids: pd.Index | None) -> int:
        """Find the column with the predictions' ids. Headings break a tie, and decide if there are no ids."""
        own = [at for at, name in enumerate(self.table.names) if ids is not None and name == ids.name]
        usual = [at for rank in self.table.id_columns() for at in rank]
        ranked = list(dict.fromkeys([*own, *usual, *range(len(self.table.names))]))
        known = None if ids is None else set(ids.astype(str))
        for at in ranked[:1] if own or usual else ranked:
            cells = self.table.cells(at).astype(str)
            if cells.is_unique and (known is None or set(cells) == known):
                return at
        return ranked[0]

    def _rows(self, wanted: pd.Index, ids: pd.Index, has_ids: bool) -> np.ndarray:
        if not wanted.is_unique:
            raise ValueError(
                f"{self.file} repeats the ids {listing(wanted[wanted.duplicated()], most=5)}. Keep one of "
                "each."
            )
        if not has_ids:
            if len(wanted) != len(ids):
                raise ValueError(
                    f"{self.file} has {len(wanted):,} rows, but the predictions have {len(ids):,}, and no "
                    "ids. Check that the two belong together."
                )
            warn(f"The predictions have no ids, so their rows are taken to be in the order of {self.file}.")
            return np.arange(len(ids))
        known = ids.astype(str)
        rows = known.get_indexer(wanted)
        if len(wanted) != len(known) or rows.min() < 0:
            raise ValueError(
                f"The ids of {self.file} are not those of the predictions. "
                f"Without a prediction: {listing(wanted[rows < 0], most=5) or 'none'}. "
                f"Not in that file: {listing(known[~known.isin(wanted)], most=5) or 'none'}. "
                "Check that the two are of the same split, and spell their ids alike."
            )
        return rows


class _Filler:
    """Decides which of a sample's columns are for predictions, and what kind of value each gets."""

    def __init__(self, probabilities: pd.DataFrame, positive: PositiveClass, file: Path) -> None:
        self.probabilities, self.positive, self.file = probabilities, positive, file
        self.classes: list[str] = probabilities.columns.tolist()

    def fill(self, columns: list[SampleColumn], roles: SampleRoles) -> dict[SampleColumn, Filling]:
        """Return the values of the columns that are for predictions. The others are to be copied."""
        by_heading = {column.heading: column for column in columns}
        fillings = self._asked_probabilities([by_heading[heading] for heading in roles.probability])
        if roles.top_class is not None:
            fillings[by_heading[roles.top_class]] = self._top_class(by_heading[roles.top_class])
        undecided = [each for each in columns if each not in fillings and self._may_be_predicted(each)]
        if not roles.probability:
            named = self._class_columns(undecided)
            fillings |= self._probabilities(named)
            undecided = [each for each in undecided if each not in named]
        if roles.probability or roles.top_class is not None:
            return fillings
        if len(undecided) == 1 and (self._shows_classes(undecided[0]) or not fillings):
            return fillings | {undecided[0]: self._as_shown(undecided[0])}
        if undecided or not fillings:
            raise self._question(undecided or columns)
        return fillings

    def _question(self, columns: list[SampleColumn]) -> ValueError:
        shown = sorted({value for column in columns for value in column.shown})
        one = "the positive class's probability, or for " if len(self.classes) == 2 else ""
        return ValueError(
            f"It is unclear what to write under {listing(column.heading for column in columns)} in "
            f"{self.file}. The sample shows {listing(shown, most=3) or 'nothing'} there, but the classes are "
            f"{listing(self.classes)}. Pass --top-class COLUMN for the likeliest class, --probability "
            f"COLUMNS for {one}each class's probability in that order, or --keep COLUMNS to copy a column."
        )

    def _may_be_predicted(self, column: SampleColumn) -> bool:
        heading = column.heading.lower()
        return (
            column.could_be_probability
            or column.heading in self.classes
            or self._shows_classes(column)
            or bool(_PREDICTION.search(heading) or _PROBABILITY.search(heading))
        )

    def _spelling(self, column: SampleColumn) -> list[str] | None:
        """Return the words for the negative and the positive class, if the column shows such a pair."""
        return next(filter(column.shows_only, _SPELLINGS), None) if len(self.classes) == 2 else None

    def _shows_classes(self, column: SampleColumn) -> bool:
        """Tell whether the values are classes. A constant 0 or 1 may also stand for a probability."""
        if column.could_be_probability and (len(column.shown) < 2 or not column.shows_only(["0", "1"])):
            return False
        return column.shows_only(self.classes) or self._spelling(column) is not None

    def _as_shown(self, column: SampleColumn) -> Filling:
        """Fill the one column for predictions with the kind of value that it shows."""
        if len(self.classes) > 2:
            if column.shows_only(self.classes) and not _PROBABILITY.search(column.heading.lower()):
                return self._top_class(column)
        elif column.could_be_probability and _PROBABILITY.search(column.heading.lower()):
            return self._one_probability(column)
        elif self._shows_classes(column):
            return self._top_class(column)
        elif column.shows_probability:
            return self._one_probability(column)
        raise self._question([column])

    def _class_columns(self, columns: list[SampleColumn]) -> dict[SampleColumn, int]:
        """Find the columns that hold a probability for each class, and return the position of each class."""
        columns = [column for column in columns if column.could_be_probability]
        every = list(range(len(self.classes)))
        by_name = {each: position for each in columns if (position := self._named(each.heading)) is not None}
        if sorted(by_name.values()) == every:
            return by_name
        # Headings such as class_1, class_2, ... count the classes, unless those have names of their own.
        first = 1 if self.classes[0] == "1" else 0
        numbered = {
            each: match for each in columns if (match := re.fullmatch(r"(\D*)(\d{1,9})", each.heading))
        }
        numbers = {each: int(match[2]) for each, match in numbered.items()}
        stems, lowest = {match[1] for match in numbered.values()}, min(numbers.values(), default=0)
        if len(stems) != 1 or lowest > 1 or sorted(number - lowest for number in numbers.values()) != every:
            return {}
        if len(every) == 2 and named_class(f"{min(stems)}1", None) is None:  # as with fold1 and fold2
            return {}
        if self.classes == [str(first + position) for position in every]:
            return {column: number - lowest for column, number in numbers.items()}
        if len(every) == 2 and lowest == 0:
            return {each: self._side() if number else 1 - self._side() for each, number in numbers.items()}
        return {}

    def _named(self, heading: str) -> int | None:
        """Return the position of the class whose name a heading holds, as prob_cat does."""
        if heading in self.classes:
            return self.classes.index(heading)
        position = named_class(heading, self.classes)
        if position is None:
            return None
        # A heading that only counts the classes, such as prob_1, points elsewhere once they are moved.
        is_by_name = named_class(heading, self.classes[-1:] + self.classes[:-1]) != position
        return position if is_by_name or self.classes == ["0", "1"] else None

    def _asked_probabilities(self, columns: list[SampleColumn]) -> dict[SampleColumn, Filling]:
        if len(columns) == 1 and len(self.classes) == 2:
            return {columns[0]: self._one_probability(columns[0])}
        if len(columns) not in (0, len(self.classes)):
            raise ValueError(
                f"--probability names {len(columns):,} of the sample's columns, but the classes are "
                f"{listing(self.classes)}. Name a column for each, in that order."
            )
        named = {column: self._named(column.heading) for column in columns}
        if set(named.values()) == set(range(len(self.classes))):
            return self._probabilities({each: at for each, at in named.items() if at is not None})
        return self._probabilities({column: position for position, column in enumerate(columns)})

    def _probabilities(self, positions: dict[SampleColumn, int]) -> dict[SampleColumn, Filling]:
        words = "each class's probability"
        return {column: (self.probabilities.iloc[:, at], words) for column, at in positions.items()}

    def _one_probability(self, column: SampleColumn) -> Filling:
        if (position := self._named(column.heading)) is None:
            position = 1 - self._side() if named_class(column.heading, None) == 0 else self._side()
        return self.probabilities.iloc[:, position], f"the probability of class {self.classes[position]}"

    def _top_class(self, column: SampleColumn) -> Filling:
        """Return the likeliest class, spelled as the sample spells classes."""
        names, words = self.classes, "the likeliest class"
        if not column.shows_only(names) and (spelling := self._spelling(column)):
            signs = self._named(column.heading), conventional_positive(names)
            side = next((each for each in signs if each is not None), None)
            side = self._side() if side is None else side
            names = spelling if side else spelling[::-1]
            words += f" ({names[side]} for {self.classes[side]})"
        elif new := [name for name in names if looks_like_formula(name) and not _is_safe(name, column)]:
            warn(f"A spreadsheet would run {listing(new, most=3)}, so each is written after an apostrophe.")
            names = [str(inert(name)) if name in new else name for name in names]
        return pd.Series(np.array(names)[self.probabilities.to_numpy().argmax(axis=1)]), words

    def _side(self) -> int:
        """Return the position of the class that a column such as `target` is for, or refuse to guess.

        Class names such as 0 and 1 outrank a lone column of scores, which may be the complement, `prob_0`.
        """
        (position, source), by_name = self.positive, conventional_positive(self.classes)
        if source == "option" or by_name == position:
            return position
        if by_name is not None and source is not None:
            return by_name
        if by_name is None and source == "column":
            return position
        if by_name is None and source is None:
            warn(
                f"The store or recipe records no positive class, so {self.classes[position]!r} is taken for "
                "it. Pass --positive-class to confirm that, or to name the other."
            )
            return position
        raise ValueError(
            f"{self.file} does not say which of the classes {listing(self.classes)} it asks about. Name that "
            "class with --positive-class."
        )


def _is_safe(name: str, column: SampleColumn) -> bool:
    """Tell whether the sample holds this class name already, or it is only a number or a sign."""
    return name in column.shown or re.fullmatch(r"[-+]\d*(\.\d+)?", name) is not None
