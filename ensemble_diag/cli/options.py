"""The options that commands share. A command takes a group by naming its class as a parameter's type."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import xarray as xr
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import listing, warn
from ensemble_diag.cli.display import print_summary, say
from ensemble_diag.cli.export import check_destination, write_result
from ensemble_diag.store import split_data
from ensemble_diag.store.file_names import find_files
from ensemble_diag.store.opening import is_store


def names_option(description: str, metavar: str = "NAME") -> Any:
    """An option that takes several names; read it with `names`."""
    return Option(metavar=metavar, help=f"{description} Repeat it, or use commas.")


def names(given: list[str] | None) -> list[str] | None:
    """The names in a repeatable, comma-separated option: None if it is absent, and [] if it is ''."""
    return [name.strip() for text in given for name in text.split(",") if name.strip()] if given else None


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that every default is the library's own."""
    return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class Reading:
    """How to read files of predictions. Each field is the option of `from_files` with that name."""

    labels: Annotated[Path | None, Option(metavar="FILE", help="The true class of each example.")] = None
    pattern: Annotated[
        str | None, Option(help="Reads meta columns out of file names, as in '{loss}-seed{seed}'.")
    ] = None
    kind: Annotated[
        str | None, Option(help="What the files hold: logits, probs, log_probs or auto (the default).")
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
    axes: Annotated[str | None, Option(help="A stacked array's axes, as in model,example,class.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a text file's first row names its columns.")
    ] = None
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Load pickles, which can run any code.")] = (
        False
    )
    models: Annotated[
        list[str] | None,
        Option("--model", metavar="NAME", help="Names the models, in the order of the files."),
    ] = None
    classes: Annotated[Path | None, Option(metavar="FILE", help="The class names, one to a line.")] = None
    example_ids: Annotated[Path | None, Option(metavar="FILE", help="The id of each row.")] = None
    train_counts: Annotated[
        Path | None, Option(metavar="FILE", help="How many training examples each class had.")
    ] = None

    def options(self) -> dict[str, Any]:
        return given(
            **asdict(self) | {"models": names(self.models), "allow_pickle": self.allow_pickle or None}
        )


@dataclass(frozen=True)
class Source:
    """Where predictions come from: one store, or loose files."""

    paths: Annotated[
        list[Path],
        Argument(metavar="STORE | FILE...", help="A store, or files of predictions with --labels."),
    ]
    reading: Reading
    split: Annotated[
        list[str] | None, names_option("A store's splits to use (default: all), or the files' split.")
    ] = None

    @property
    def splits(self) -> list[str] | None:
        return names(self.split)

    def open(self) -> ed.LogitStore:
        if self._is_store():
            if stray := self.reading.options():
                raise ValueError(
                    f"{next(iter(stray))}= is for loose files, but {str(self.paths[0])!r} is a store. "
                    "Leave the option out, or name the files themselves."
                )
            return ed.open_store(self.paths[0])
        split, *others = self.splits or ["test"]
        if others:
            raise ValueError("Loose files make one split. For several, import each into a store first.")
        return ed.LogitStore.from_files(self.paths, split=split, **self.reading.options())

    def inputs(self) -> Iterator[Path]:
        yield from find_files(self.paths)
        yield from (value for value in self.reading.options().values() if isinstance(value, Path))

    def _is_store(self) -> bool:
        first, *others = find_files(self.paths)
        return not others and is_store(first)


@dataclass(frozen=True)
class Choice:
    """Which ensembles to make."""

    size: Annotated[
        list[str] | None, names_option("Make every subset of this size, such as 4 or 2-5.", "N")
    ] = None
    by: Annotated[
        list[str] | None, names_option("Meta columns that an ensemble's members share.", "COLUMN")
    ] = None
    sample: Annotated[
        int | None, Option(metavar="N", help="With --size: at most N random subsets for each size and group.")
    ] = None
    seed: Annotated[int, Option(help="Seeds whatever is drawn at random.")] = 0

    def ensembles(self, store: ed.LogitStore, *, family: list[str] | None = None) -> ed.Ensembles:
        by = names(self.by)
        if not self.size:
            if self.sample is not None:
                raise ValueError("--sample draws subsets, so it needs --size.")
            return ed.ensembles.families(store, family=family if by is None else by)
        sizes = chain.from_iterable(self._size_ranges())
        if self.sample is None:
            return ed.ensembles.subsets(store, sizes, by=by)
        return ed.ensembles.sample(store, sizes, self.sample, by=by, seed=self.seed)

    def rows(self) -> list[str]:
        """What a table keeps apart. Only subsets of one size and group are averaged."""
        return [*(names(self.by) or []), "size"] if self.size else ["ensemble"]

    def _size_ranges(self) -> Iterator[range]:
        for text in names(self.size) or [""]:
            match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
            sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
            if not sizes:
                raise ValueError(f"--size {text!r} is not a number such as 4, or a rising range such as 2-5.")
            yield sizes


@dataclass(frozen=True)
class Analysis:
    """Everything that the commands of all analyses have in common."""

    source: Source
    choice: Choice
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Write every ensemble's values: .csv, .json or .nc."),
    ] = None
    jobs: Annotated[int | None, Option(metavar="N", help="Threads to use (default: all cores).")] = None
    memory: Annotated[str | None, Option(metavar="SIZE", help="Working memory, such as 500MB or 4GB.")] = None

    def __post_init__(self) -> None:
        if self.out:
            check_destination(self.out, self.source.inputs())

    def options(self, **own: Any) -> dict[str, Any]:
        """The keyword options of an analysis: the shared ones and the command's own, where they are set."""
        return given(splits=self.source.splits, n_jobs=self.jobs, memory=self.memory, **own)

    def deliver(self, store: ed.LogitStore, result: xr.Dataset) -> None:
        """Write the file before printing, so that a closed pipe loses nothing."""
        if self.out:
            write_result(result, self.out)
        print_summary(ed.summary(result, by=self.choice.rows()))
        if self.out:
            say(f"Wrote {self.out}")
        if bare := [split for split in result["split"].values if split_data(store, split).labels is None]:
            warn(f"Without labels, whatever needs them is NaN on {listing(bare)}. Give the files --labels.")
