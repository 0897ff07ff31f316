"""The options that say what a command reads: a store or files, a selection from them, and costs."""

import os
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.cli.options import (
    ExampleColumns,
    FoldColumn,
    GroupColumn,
    WeightColumn,
    given,
    names,
    names_option,
)
from ensemble_diag.readers.file_names import find_files
from ensemble_diag.readers.layout import ROLES
from ensemble_diag.readers.text import read_text
from ensemble_diag.scores.conversion import OTHERS
from ensemble_diag.store import split_data
from ensemble_diag.store.default_splits import is_for_fitting
from ensemble_diag.store.saving import is_store


@dataclass(frozen=True)
class ReadOptions:
    """How to read prediction files. Each field is the option of `from_files` with the same name."""

    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A file with the true class of each example.")
    ] = None
    pattern: Annotated[
        str | None, Option(help="Read meta columns from the file names, as in '{loss}-seed{seed}'.")
    ] = None
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]KIND",
            help="What the files hold: logits, probs, log_probs, percent or auto (the default). Repeat it "
            "for models of different kinds.",
        ),
    ] = None
    label_base: Annotated[int | None, Option(help="Set this to 1 if the labels count from 1.")] = None
    key: Annotated[
        str | None, Option(help="The array or group that holds the scores. With a *, each match is a model.")
    ] = None
    label_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of labels, by name or by position from 0.")
    ] = None
    id_column: Annotated[str | None, Option(metavar="COLUMN", help="The column of example ids.")] = None
    score_columns: Annotated[
        str | None,
        Option(metavar="COLUMNS", help="The columns of scores, as in cat,dog or 11-20 or 'prob_*'."),
    ] = None
    model_column: Annotated[
        list[str] | None,
        names_option("The columns that identify the models of a long table, or '' for none.", "COLUMNS"),
    ] = None
    split_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column that names each row's split, or '' for none."),
    ] = None
    group_column: GroupColumn = None
    weight_column: WeightColumn = None
    fold_column: FoldColumn = None
    example_columns: ExampleColumns = None
    axes: Annotated[
        str | None, Option(help="The axes of a stacked array, as in model,example,class or example,model.")
    ] = None
    join: Annotated[
        str | None,
        Option(
            metavar="FIELD", help="Concatenate files whose names differ only in this field, such as fold."
        ),
    ] = None
    average: Annotated[
        str | None,
        Option(
            metavar="FIELD", help="Average the probabilities of files whose names differ only in this field."
        ),
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a text file's first row names its columns.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of text files (default: UTF-8).")
    ] = None
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Load pickles, which can run any code.")] = (
        False
    )
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help="Name the models in the files, in order. With a store, this acts as --only.",
        ),
    ] = None
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES|FILE",
            help="The class names, as in none,mild,severe, or a file with one name on each line.",
        ),
    ] = None
    positive_class: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="With two classes, the one that precision, recall and a single score column refer to.",
        ),
    ] = None
    example_ids: Annotated[Path | None, Option(metavar="FILE", help="A file with the id of each row.")] = None
    train_counts: Annotated[
        Path | None, Option(metavar="FILE", help="A file with the number of training examples in each class.")
    ] = None

    def options(self) -> dict[str, Any]:
        """Return the keyword arguments for `from_files`."""
        parsed = {
            "models": names(self.models),
            "allow_pickle": self.allow_pickle or None,
            "kind": kinds(self.kind),
        }
        listed = {
            "example_columns": names(self.example_columns),
            "model_column": names(self.model_column),
            "classes": self._classes,
        }
        return given(**asdict(self) | parsed | listed)

    @property
    def _classes(self) -> Path | list[str] | None:
        """Parse --classes. A single word is a file name, because there are always several classes."""
        first, *others = self.classes or [""]
        is_file = first and not others and ("," not in first or _is_file(first))
        return Path(first) if is_file else names(self.classes) or None


def kinds(texts: list[str] | None) -> str | dict[str, str] | None:
    """Convert --kind to one kind for all models, or to a dict of model name to kind."""
    parts = (text.rpartition("=") for text in texts or [])
    by_model = {name or OTHERS: kind for name, _, kind in parts}
    return by_model if set(by_model) - {OTHERS} else by_model.get(OTHERS)


@dataclass(frozen=True)
class InputOptions:
    """Where the predictions come from, and which models, examples and splits to use."""

    paths: Annotated[
        list[Path],
        Argument(metavar="STORE | FILE...", help="A store, or files of predictions with --labels."),
    ]
    reading: ReadOptions
    split: Annotated[
        list[str] | None,
        names_option("The splits of a store to use (default: all), or the name of the files' split."),
    ] = None
    only: Annotated[list[str] | None, names_option("Use only these models.")] = None
    where: Annotated[
        list[str] | None,
        names_option(
            "Use only the models or examples that have this value, as in loss=erm,focal.", "COLUMN=VALUE"
        ),
    ] = None

    @property
    def splits(self) -> list[str] | None:
        return names(self.split)

    @property
    def picks_models(self) -> bool:
        return bool(self._only or self.where)

    @property
    def _only(self) -> list[str]:
        """The models to keep. A store's models already have names, so there --model selects them."""
        models = self.reading.models if self.reading.models and self.is_store() else []
        return [*(self.only or []), *models]

    def open(self) -> ed.LogitStore:
        """Open the store or read the files, and apply --only and --where."""
        store = self._open_whole()
        return _select(store, self._only, self.where or [], self.splits) if self.picks_models else store

    def _open_whole(self) -> ed.LogitStore:
        if self.is_store():
            if unused := [name for name in self.reading.options() if name != "models"]:
                is_annotation = unused[0] in (*ROLES, "example_columns")
                instead = (
                    "and use `ensemble-diag annotate`" if is_annotation else "or name the files themselves"
                )
                raise ValueError(
                    f"{option(unused[0])} is for prediction files, but {str(self.paths[0])!r} is a store. "
                    f"Leave the option out, {instead}."
                )
            return ed.open_store(find_files(self.paths)[0])
        split, *others = self.splits or [""]
        store = ed.LogitStore.from_files(
            self.paths, split=None if others else split or None, **self.reading.options()
        )
        if others and len(store.splits) == 1:
            raise ValueError("These files make one split. For several, import each into a store first.")
        return store

    def open_for_fitting(self, fit: str | None) -> ed.LogitStore:
        """Open the chosen splits and the split to fit on, for a call that has no `splits=`."""
        store = self.open()
        if not self.splits:
            return store
        to_fit = [name for name in store.splits if name == fit or (fit is None and is_for_fitting(name))]
        return store.sel(split=[*self.splits, *to_fit])

    def inputs(self) -> Iterator[Path]:
        """List every file that is read, so that no output overwrites one."""
        yield from find_files(self.paths)
        yield from (value for value in self.reading.options().values() if isinstance(value, Path))

    def is_store(self) -> bool:
        first, *others = find_files(self.paths)
        return not others and is_store(first)


# Selecting models and examples with --only and --where.


def _select(
    store: ed.LogitStore, only: list[str], where: list[str], splits: list[str] | None
) -> ed.LogitStore:
    """Return a view of the models named in `only`, or all of them, that meet the conditions in `where`."""
    meta = store.models
    store, where = _select_examples(store, where, splits)
    named = [name for text in only for name in _split_values(text, meta.index) if name]
    kept = store.sel(named).models.index if only else meta.index
    for column, values in _meta_conditions(meta, where).items():
        matching = store.sel(**{column: values}).models.index
        if not kept.isin(matching).any():
            raise ValueError(
                f"No model is left: --where {column} keeps {listing(matching, most=4)}, and the other "
                f"conditions keep {listing(kept, most=4)}. A model must meet them all, so leave one out."
            )
        kept = kept[kept.isin(matching)]
    return store.sel(kept.tolist())


def _select_examples(
    store: ed.LogitStore, where: list[str], splits: list[str] | None
) -> tuple[ed.LogitStore, list[str]]:
    """Apply the conditions on example columns. Return the view and the remaining conditions."""
    columns = {split: split_data(store, split).columns for split in store.splits}
    wanted: dict[str, list[Any]] = {}
    others = []
    for condition in where:
        column, equals, text = condition.partition("=")
        column = column.strip()
        held = [own[column] for own in columns.values() if column in own]
        if not equals or not held or column in store.models.columns:
            others.append(condition)
            continue
        values = np.unique(np.concatenate(held))
        known = {str(value): value for value in (values if values.dtype.kind == "M" else values.tolist())}
        wanted.setdefault(column, []).extend(
            _matching_value(part, known) for part in _split_values(text, known)
        )
    if not wanted:
        return store, others
    # A split that was not asked for, such as the one to fit on, stays if it can be narrowed too.
    kept = [
        name for name, own in columns.items() if not splits or name in splits or own.keys() >= set(wanted)
    ]
    view = store.sel(split=kept, example=wanted)
    if lost := [name for name in splits or store.splits if name in kept and name not in view.splits]:
        warn(f"--where leaves no example of {listing(lost)}.")
    return view, others


def _meta_conditions(meta: pd.DataFrame, where: list[str]) -> dict[str, list[Any]]:
    """Parse conditions of the form COLUMN=VALUE into the accepted values of each meta column."""
    wanted: dict[str, list[Any]] = {}
    for condition in where:
        column, equals, text = condition.partition("=")
        column = column.strip()
        if not column or not equals:
            raise ValueError(f"--where {condition!r} must be COLUMN=VALUE, as in seed=0 or loss=erm,focal.")
        if column in ("model", "split"):
            flag = "--only" if column == "model" else "--split"
            raise ValueError(f"--where takes a meta column, which {column!r} is not. Use {flag}.")
        if meta.columns.empty:
            raise ValueError(
                f"--where {condition!r} needs meta columns, and these models have none. Read them out of "
                "the files' names with --pattern, or name the models with --only."
            )
        check_name("meta column", column, list(meta.columns))
        known = {str(value): value for value in meta[column].dropna().tolist()}
        wanted.setdefault(column, []).extend(
            _matching_value(part, known) for part in _split_values(text, known)
        )
    return wanted


def _split_values(text: str, known: Container[str]) -> list[str]:
    """Split text at commas, unless the whole text is a known value."""
    return [text] if text in known else [part.strip() for part in text.split(",")]


def _matching_value(text: str, known: dict[str, Any]) -> Any:
    """Find the column's value that `text` spells: 1e-3 is 0.001, true is True, and '' is missing."""
    if text in known or not text:
        return known.get(text)
    for spelling, value in known.items():
        if isinstance(value, bool) and text.lower() == spelling.lower():
            return value
        with suppress(ValueError):
            if float(text) == value:
                return value
    return text


# Reading --cost, which is a meta column, NAME=NUMBER pairs or a table.

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Costs:
    """The cost of running each model."""

    cost: Annotated[
        list[str] | None,
        Option(
            metavar="WHAT",
            help="Each model's cost (default: 1): a meta column, pairs as in small=1,large=8, or a file with "
            "a column of models and one of costs.",
        ),
    ] = None

    def inputs(self) -> Iterator[Path]:
        """List the file of costs, if there is one."""
        return (Path(text) for text in self.cost or [] if _is_file(text))

    def resolve(self, store: ed.LogitStore, source: InputOptions) -> str | dict[str, float] | None:
        """Convert --cost to the value that `cost=` takes."""
        if not self.cost:
            return None
        first, is_alone = self.cost[0], len(self.cost) == 1
        if is_alone and first in store.models.columns:
            return first
        if is_alone and (_is_file(first) or Path(first).suffix.lower() in _TABLE_SUFFIXES):
            costs = _checked_costs(_cost_rows(Path(first), store), f"--cost {first!r}")
        elif is_alone and "=" not in first:
            return first  # The library's error suggests the column that was meant.
        else:
            costs = _checked_costs([_cost_pair(text) for text in names(self.cost) or []], "--cost")
        if source.picks_models:  # Costs may also be listed for the models that were left out.
            return {name: cost for name, cost in costs.items() if name in store.models.index}
        return costs


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113 - Path.is_file raises on text that is too long for a name.


def _cost_pair(text: str) -> list[str]:
    name, _, number = text.rpartition("=")
    if not name:
        raise ValueError(
            f"--cost {text!r} is not a pair such as small=1. Give pairs, one column or one file."
        )
    return [name.strip(), number]


def _cost_rows(path: Path, store: ed.LogitStore) -> list[list[str]]:
    """Read the (model, cost) rows of a table, without its header if it has one."""
    table = read_text(path, header=False, scores=False)
    if table.shape[1] != 2:
        raise ValueError(f"--cost {str(path)!r} must have two columns in each row: a model, and its cost.")
    rows: list[list[str]] = table.fillna("").to_numpy().tolist()
    name, number = rows[0]
    return rows[1:] if name not in store.models.index and (not name or _number(number) is None) else rows


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _checked_costs(pairs: list[list[str]], where: str) -> dict[str, float]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{where} has several costs for {listing(twice)}. Give each model one.")
    costs = {}
    for name, text in pairs:
        if (number := _number(text)) is None:
            raise ValueError(f"{where} gives {name!r} the cost {text!r}. Give a number, with no unit.")
        costs[name] = number
    return costs
