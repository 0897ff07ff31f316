"""The options that commands share. A command takes a group by naming its class as a parameter's type."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.analysis.metrics import DEFAULT_METRICS, METRICS
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.readers.file_names import find_files
from ensemble_diag.readers.layout import ROLES
from ensemble_diag.readers.text import read_text
from ensemble_diag.scores.conversion import OTHERS, Kind
from ensemble_diag.store import split_data
from ensemble_diag.store.access import is_for_fitting
from ensemble_diag.store.saving import is_store


def names_option(description: str, metavar: str = "NAME") -> Any:
    """An option that takes several names; read it with `names`."""
    return Option(metavar=metavar, help=f"{description} Repeat it, or use commas.")


def names(texts: list[str] | None) -> list[str] | None:
    """The names in a repeatable, comma-separated option: None if it is absent, and [] if it is ''."""
    return [name.strip() for text in texts for name in text.split(",") if name.strip()] if texts else None


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that every default is the library's own."""
    return {name: value for name, value in options.items() if value is not None}


def class_mix(text: str | None) -> str | list[float] | None:
    """What --target-prior says, as `target_prior=` takes it."""
    if text is None or text == "uniform":
        return text
    try:
        return [float(share) for share in text.split(",")]
    except ValueError:
        raise ValueError(
            f"--target-prior {text!r} must be uniform, or a share for each class, as in 0.5,0.3,0.2."
        ) from None


Metrics = Annotated[list[str] | None, names_option(f"From {', '.join(METRICS)}; or all.")]
POOLED = f"{', '.join(POOLINGS)}, or a power mean such as 'power(0.5)'"
Poolings = Annotated[list[str] | None, names_option(f"From single, vote, {POOLED}.")]
SoftPoolings = Annotated[list[str] | None, names_option(f"From single, {POOLED}.")]
Loss = Annotated[str | None, Option(metavar="NAME", help="nll (the default), brier or zero_one.")]
Family = Annotated[
    list[str] | None,
    names_option("Meta columns that make a family (default: all but seed); '' for one family.", "COLUMN"),
]
Fit = Annotated[
    str | None,
    Option(metavar="SPLIT", help="The split to fit on (default: val, or else test or the only one)."),
]
Folds = Annotated[int | None, Option(metavar="N", help="Folds of the cross-fitting (default: 5).")]
Resamples = Annotated[int | None, Option(metavar="N", help="Resamples of the examples (default: 1000).")]
TargetPrior = Annotated[
    str | None, Option(metavar="MIX", help="The class mix to fit for: uniform, or shares as in 0.5,0.3,0.2.")
]


GroupColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="Says which examples belong together, such as a patient's.")
]
WeightColumn = Annotated[str | None, Option(metavar="COLUMN", help="Says how much each example counts.")]
FoldColumn = Annotated[str | None, Option(metavar="COLUMN", help="Each example's fold, for cross-fitting.")]
ExampleColumns = Annotated[list[str] | None, names_option("Other columns to keep, for --per.", "COLUMNS")]


@dataclass(frozen=True)
class Breakdown:
    """Values for parts of a split, in place of one for the whole."""

    per: Annotated[
        str | None,
        Option(
            metavar="WHAT",
            help="A value for each class, example, frequency (head, medium, tail), or value of a column.",
        ),
    ] = None
    frequency: Annotated[
        str | None,
        Option(
            metavar="RULE", help="With --per frequency: thirds (the default), or thresholds (100 and 20)."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.frequency is not None and self.per != "frequency":
            raise ValueError("--frequency says how classes are grouped, so it needs --per frequency.")

    def options(self) -> dict[str, Any]:
        return given(**asdict(self))

    def metrics(self, asked: list[str] | None) -> list[str] | None:
        """Those asked for, or else the defaults that have this breakdown: others would only be repeated."""
        per = "class" if self.per == "frequency" else self.per
        return names(asked) or [name for name in DEFAULT_METRICS if per in METRICS[name].per] or None


@dataclass(frozen=True)
class ReadOptions:
    """How to read files of predictions. Each field is the option of `from_files` with that name."""

    labels: Annotated[Path | None, Option(metavar="FILE", help="The true class of each example.")] = None
    pattern: Annotated[
        str | None, Option(help="Reads meta columns out of file names, as in '{loss}-seed{seed}'.")
    ] = None
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]KIND",
            help="What the files hold: logits, probs, log_probs, percent or auto (the default). Repeat it "
            "for models of different kinds.",
        ),
    ] = None
    label_base: Annotated[int | None, Option(help="1 if the labels count from 1.")] = None
    key: Annotated[
        str | None, Option(help="The array or group that holds the scores. With a *, each match is a model.")
    ] = None
    label_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Where the labels are: a name, or a position from 0.")
    ] = None
    id_column: Annotated[str | None, Option(metavar="COLUMN", help="Where the example ids are.")] = None
    score_columns: Annotated[
        str | None,
        Option(metavar="COLUMNS", help="Where the scores are, as in cat,dog or 11-20 or 'prob_*'."),
    ] = None
    model_column: Annotated[
        list[str] | None,
        names_option("The columns of a long table that tell its models apart; '' for none.", "COLUMNS"),
    ] = None
    split_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column that tells a table's splits apart; '' for none."),
    ] = None
    group_column: GroupColumn = None
    weight_column: WeightColumn = None
    fold_column: FoldColumn = None
    example_columns: ExampleColumns = None
    axes: Annotated[
        str | None, Option(help="A stacked array's axes, as in model,example,class or example,model.")
    ] = None
    join: Annotated[
        str | None,
        Option(
            metavar="FIELD", help="Files that differ only in this field, such as fold, are one model's rows."
        ),
    ] = None
    average: Annotated[
        str | None,
        Option(metavar="FIELD", help="Such files hold the same rows, and their probabilities are averaged."),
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
            "--model", metavar="NAME", help="Names the files' models, in order. For a store's, as --only."
        ),
    ] = None
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES|FILE", help="The class names, as in none,mild,severe; or a file of one to a line."
        ),
    ] = None
    positive_class: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Which of two classes precision, recall and a lone score column are for."
        ),
    ] = None
    example_ids: Annotated[Path | None, Option(metavar="FILE", help="The id of each row.")] = None
    train_counts: Annotated[
        Path | None, Option(metavar="FILE", help="How many training examples each class had.")
    ] = None

    def options(self) -> dict[str, Any]:
        parsed = {"models": names(self.models), "allow_pickle": self.allow_pickle or None, "kind": self._kind}
        listed = {
            "example_columns": names(self.example_columns),
            "model_column": names(self.model_column),
            "classes": self._classes,
        }
        return given(**asdict(self) | parsed | listed)

    @property
    def _classes(self) -> Path | list[str] | None:
        """There are always several classes, so one word is a file, as is a path that has a comma."""
        first, *others = self.classes or [""]
        is_file = first and not others and ("," not in first or os.path.exists(first))  # noqa: PTH110
        return Path(first) if is_file else names(self.classes) or None  # Path.exists fails on a long list

    @property
    def _kind(self) -> Kind | None:
        parts = (text.rpartition("=") for text in self.kind or [])
        kinds = {name or OTHERS: kind for name, _, kind in parts}
        return kinds if set(kinds) - {OTHERS} else kinds.get(OTHERS)


@dataclass(frozen=True)
class InputOptions:
    """Where predictions come from: one store, or loose files."""

    paths: Annotated[
        list[Path],
        Argument(metavar="STORE | FILE...", help="A store, or files of predictions with --labels."),
    ]
    reading: ReadOptions
    split: Annotated[
        list[str] | None, names_option("A store's splits to use (default: all), or the files' split.")
    ] = None
    only: Annotated[list[str] | None, names_option("Use only these models.")] = None
    where: Annotated[
        list[str] | None,
        names_option(
            "Only the models, or the examples, with this value, as in loss=erm,focal.", "COLUMN=VALUE"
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
        """A store's models have their names, so there --model picks them."""
        models = self.reading.models if self.reading.models and self.is_store() else []
        return [*(self.only or []), *models]

    def open(self) -> ed.LogitStore:
        store = self._open_whole()
        return picked(store, self._only, self.where or [], self.splits) if self.picks_models else store

    def _open_whole(self) -> ed.LogitStore:
        if self.is_store():
            if stray := [name for name in self.reading.options() if name != "models"]:
                describes = stray[0] in (*ROLES, "example_columns")
                instead = "and use `ensemble-diag annotate`" if describes else "or name the files themselves"
                raise ValueError(
                    f"{option(stray[0])} is for loose files, but {str(self.paths[0])!r} is a store. "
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

    def narrowed(self, fit: str | None) -> ed.LogitStore:
        """The chosen splits and the one to fit on, for a function that has no `splits=`."""
        store = self.open()
        if not self.splits:
            return store
        return store.sel(
            split=[
                *self.splits,
                *(name for name in store.splits if name == fit or (fit is None and is_for_fitting(name))),
            ]
        )

    def inputs(self) -> Iterator[Path]:
        yield from find_files(self.paths)
        yield from (value for value in self.reading.options().values() if isinstance(value, Path))

    def is_store(self) -> bool:
        first, *others = find_files(self.paths)
        return not others and is_store(first)


# Some of a store's models and examples, picked by --only and --where.


def picked(
    store: ed.LogitStore, only: list[str], where: list[str], splits: list[str] | None
) -> ed.LogitStore:
    """The view of the models that `only` names, if it is given, and that meet `where`."""
    meta = store.models
    store, where = _of_examples(store, where, splits)
    named = [name for text in only for name in _parts(text, meta.index) if name]
    kept = store.sel(named).models.index if only else meta.index
    for column, values in _wanted(meta, where).items():
        matching = store.sel(**{column: values}).models.index
        if not kept.isin(matching).any():
            raise ValueError(
                f"No model is left: --where {column} keeps {listing(matching, most=4)}, and the other "
                f"choices keep {listing(kept, most=4)}. A model must meet them all, so leave one out."
            )
        kept = kept[kept.isin(matching)]
    return store.sel(kept.tolist())


def _of_examples(
    store: ed.LogitStore, where: list[str], splits: list[str] | None
) -> tuple[ed.LogitStore, list[str]]:
    """The view of the examples that meet the conditions on their columns, and the other conditions."""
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
        wanted.setdefault(column, []).extend(_value(part, known) for part in _parts(text, known))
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


def _wanted(meta: pd.DataFrame, where: list[str]) -> dict[str, list[Any]]:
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
        wanted.setdefault(column, []).extend(_value(part, known) for part in _parts(text, known))
    return wanted


def _parts(text: str, known: Container[str]) -> list[str]:
    """Commas separate values, unless one value is spelled with them."""
    return [text] if text in known else [part.strip() for part in text.split(",")]


def _value(text: str, known: dict[str, Any]) -> Any:
    """The column's own value that `text` spells: 1e-3 is 0.001, true is True, and nothing is no value."""
    if text in known or not text:
        return known.get(text)
    for spelling, value in known.items():
        if isinstance(value, bool) and text.lower() == spelling.lower():
            return value
        with suppress(ValueError):
            if float(text) == value:
                return value
    return text


# Dataclasses as groups of options, so that each option is declared once for all commands.


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each dataclass parameter replaced by that class's fields."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        _call(command, values)

    parameters = list(_parameters(command))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(target: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(target).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call(target: Any, values: dict[str, Any]) -> Any:
    arguments = {
        name: _call(parameter.annotation, values) if is_dataclass(parameter.annotation) else values[name]
        for name, parameter in inspect.signature(target).parameters.items()
    }
    return target(**arguments)


# What --cost says: a meta column, NAME=NUMBER pairs, or a table.

_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Costs:
    """What each model costs to run."""

    cost: Annotated[
        list[str] | None,
        Option(
            metavar="WHAT",
            help="Each model's cost (default: 1): a meta column, pairs as in small=1,large=8, or a file with "
            "a column of models and one of costs.",
        ),
    ] = None

    def inputs(self) -> Iterator[Path]:
        return (Path(text) for text in self.cost or [] if _is_file(text))

    def of(self, store: ed.LogitStore, source: InputOptions) -> str | dict[str, float] | None:
        """As `cost=` takes it."""
        if not self.cost:
            return None
        first, is_alone = self.cost[0], len(self.cost) == 1
        if is_alone and first in store.models.columns:
            return first
        if is_alone and (_is_file(first) or Path(first).suffix.lower() in _SUFFIXES):
            costs = _numbers(_rows(Path(first), store), f"--cost {first!r}")
        elif is_alone and "=" not in first:
            return first  # the library suggests the column that was meant
        else:
            costs = _numbers([_pair(text) for text in names(self.cost) or []], "--cost")
        if source.picks_models:  # the others' costs are no mistake
            return {name: cost for name, cost in costs.items() if name in store.models.index}
        return costs


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113 - unlike Path's, it allows text that is too long for a name


def _pair(text: str) -> list[str]:
    name, _, number = text.rpartition("=")
    if not name:
        raise ValueError(
            f"--cost {text!r} is not a pair such as small=1. Give pairs, one column or one file."
        )
    return [name.strip(), number]


def _rows(path: Path, store: ed.LogitStore) -> list[list[str]]:
    """Without the header, if there is one."""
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


def _numbers(pairs: list[list[str]], where: str) -> dict[str, float]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{where} has several costs for {listing(twice)}. Give each model one.")
    costs = {}
    for name, text in pairs:
        if (number := _number(text)) is None:
            raise ValueError(f"{where} gives {name!r} the cost {text!r}. Give a number, with no unit.")
        costs[name] = number
    return costs
