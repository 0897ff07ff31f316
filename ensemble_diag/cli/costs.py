"""What --cost says: a meta column, NAME=NUMBER pairs, or a table."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import listing
from ensemble_diag.cli.options import Source, names
from ensemble_diag.store.readers.tables.text import read_text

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

    def of(self, store: ed.LogitStore, source: Source) -> str | dict[str, float] | None:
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
