"""What the commands of all analyses have in common: their options, and how a result is handed over."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._extras import require
from ensemble_diag._messages import listing, warn
from ensemble_diag.analysis.table_text import Summary
from ensemble_diag.cli.options import InputOptions, given, names, names_option
from ensemble_diag.cli.output import check_destination, say, write_result
from ensemble_diag.ensembles.builders import family_advice
from ensemble_diag.ensembles.collection import distinct
from ensemble_diag.store import split_data
from ensemble_diag.store.access import GIVE_LABELS, first_to_fit, labelled_splits

# The options that choose ensembles.

_DRAWS_FROM_A_BIN = 100


class Chosen(NamedTuple):
    """Ensembles, and the coordinate that tells their kinds apart if the store's meta cannot."""

    ensembles: ed.Ensembles | dict[str, ed.Recipe]
    tag: str | None = None
    kinds: tuple[str, ...] = ()  # each ensemble's value of the tag
    note: str = ""

    def tagged(self, result: xr.Dataset) -> xr.Dataset:
        if self.tag is None:
            return result
        return result.assign_coords({self.tag: ("ensemble", np.array(self.kinds, dtype=object))})

    def by_kind(self) -> Iterator[tuple[str, slice]]:
        """Each kind and its ensembles, which are always neighbours."""
        for kind in dict.fromkeys(self.kinds):
            start = self.kinds.index(kind)
            yield kind, slice(start, start + self.kinds.count(kind))


@dataclass(frozen=True)
class EnsembleOptions:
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
    bins: Annotated[
        int | None, Option(metavar="N", help="With --size: draw within N bins of models of like accuracy.")
    ] = None
    heterogeneous: Annotated[
        int | None, Option(metavar="N", help="The families (like), and N shuffles of their models (mixed).")
    ] = None
    recipe: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A saved recipe, in place of the families. Repeat it for several."),
    ] = None
    seed: Annotated[int, Option(help="Seeds whatever is drawn at random.")] = 0

    def __post_init__(self) -> None:
        flags = {"--size": self.size, "--sample": self.sample, "--bins": self.bins}
        drawing = [flag for flag, value in flags.items() if value not in (None, [])]
        if self.recipe and (drawing or self.heterogeneous is not None):
            other = drawing[0] if drawing else "--heterogeneous"
            raise ValueError(f"--recipe and {other} are two ways to choose ensembles. Give one.")
        if self.heterogeneous is not None and drawing:
            raise ValueError(f"--heterogeneous keeps the families' sizes. Leave out {' and '.join(drawing)}.")
        if self.bins is not None and self.by:
            raise ValueError("--bins and --by are two ways to group models. Give one.")
        if drawing and not self.size:
            raise ValueError(f"{drawing[0]} draws subsets, so it needs --size.")

    def chosen(self, store: ed.LogitStore, *, family: list[str] | None = None) -> Chosen:
        by = names(self.by)
        if self.recipe:
            if by:
                raise ValueError("A recipe names its own models, so --by has none to group. Leave it out.")
            return Chosen(self.recipes())
        family = family if by is None else by
        if self.heterogeneous is not None:
            return self._like_and_mixed(store, self.heterogeneous, family)
        if not self.size:
            return Chosen(ed.ensembles.families(store, family=family))
        if self.bins is not None:
            return self._binned(store, self.bins)
        if self.sample is None:
            return Chosen(ed.ensembles.subsets(store, self._sizes(), by=by))
        return Chosen(ed.ensembles.sample(store, self._sizes(), self.sample, by=by, seed=self.seed))

    def recipes(self) -> dict[str, ed.Recipe]:
        """Each is named for its file."""
        paths = self.recipe or []
        return dict(zip(distinct([path.stem for path in paths]), map(ed.Recipe.load, paths), strict=True))

    def rows(self, chosen: Chosen) -> list[str]:
        """What a table keeps apart. Only ensembles of one size, and one group or kind, are averaged."""
        if chosen.tag:
            return [chosen.tag, "size"]
        return [*(names(self.by) or []), "size"] if self.size else ["ensemble"]

    def _like_and_mixed(self, store: ed.LogitStore, shuffles: int, family: list[str] | None) -> Chosen:
        like = dict(list(ed.ensembles.families(store, family=family).items())[:-1])  # the last is `all`
        if len(like) < 2:
            raise ValueError(
                f"--heterogeneous needs two or more families of several models, and there are {len(like)}. "
                + family_advice(store, "by")
            )
        drawn = ed.ensembles.heterogeneous(store, shuffles=shuffles, seed=self.seed, family=family)
        families = set(map(frozenset, like.values()))
        mixed = {name: members for name, members in drawn.items() if frozenset(members) not in families}
        if not mixed:
            raise ValueError("Every shuffle gave the families again. Ask --heterogeneous for more.")
        kinds = ("like",) * len(like) + ("mixed",) * len(mixed)
        note = "A like ensemble is a family; a mixed one is drawn from all the families' models."
        return Chosen(ed.Ensembles(like) + ed.Ensembles(mixed), "ensemble_kind", kinds, note)

    def _binned(self, store: ed.LogitStore, bins: int) -> Chosen:
        if not (labelled := labelled_splits(store)):
            raise ValueError(f"--bins needs a split with labels, and there is none. {GIVE_LABELS}")
        split = first_to_fit(labelled)
        n = _DRAWS_FROM_A_BIN if self.sample is None else self.sample
        drawn = ed.ensembles.binned(store, self._sizes(), bins=bins, n=n, split=split, seed=self.seed)
        kinds = tuple(name.partition("/")[0] for name in drawn.names)
        note = f"Models are binned by their accuracy on split {split!r}; bin0 is the least accurate."
        return Chosen(drawn, "accuracy_bin", kinds, note)

    def _sizes(self) -> Iterator[int]:
        return chain.from_iterable(map(_size_range, names(self.size) or [""]))


def _size_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not sizes:
        raise ValueError(f"--size {text!r} is not a number such as 4, or a rising range such as 2-5.")
    return sizes


# What the commands of all analyses have in common: their options, and how a result is handed over.


@dataclass(frozen=True)
class Machine:
    """How much of the machine to use."""

    jobs: Annotated[int | None, Option(metavar="N", help="Threads to use (default: all cores).")] = None
    memory: Annotated[str | None, Option(metavar="SIZE", help="Working memory, such as 500MB or 4GB.")] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Hand the work to the Dask cluster with this scheduler.")
    ] = None

    def options(self, **own: Any) -> dict[str, Any]:
        return given(n_jobs=self.jobs, memory=self.memory, client=self._client, **own)

    @cached_property
    def _client(self) -> Any:
        if self.scheduler is None:
            return None
        distributed = require("distributed", extra="dask", to="use --scheduler")
        try:
            return distributed.Client(self.scheduler, timeout=10, set_as_default=False)
        except OSError as error:
            raise ValueError(
                f"No Dask scheduler answers at {self.scheduler!r}. Check the address."
            ) from error


@dataclass(frozen=True)
class AnalysisRun:
    """An analysis from its input to its output."""

    source: InputOptions
    machine: Machine
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Write every value: .csv, .json or .nc.")
    ] = None

    def __post_init__(self) -> None:
        if self.out:
            check_destination(self.out, self.source.inputs())

    def spare(self, inputs: Iterable[Path]) -> None:
        """Refuse to write over further inputs."""
        if self.out:
            check_destination(self.out, inputs)

    def options(self, **own: Any) -> dict[str, Any]:
        """The keyword options of an analysis: the shared ones and the command's own, where they are set."""
        return self.machine.options(splits=self.source.splits, **own)

    @contextmanager
    def delivering(self, result: xr.Dataset, note: str = "") -> Iterator[None]:
        """Write the file before the block prints, so that a closed pipe loses nothing."""
        if self.out:
            write_result(result, self.out)
        yield
        if note:
            say(note)
        if self.out:
            say(f"Wrote {self.out}")

    def warn_of_missing_labels(self, store: ed.LogitStore) -> None:
        splits = self.source.splits or store.splits
        if bare := [split for split in splits if split_data(store, split).labels is None]:
            advice = GIVE_LABELS if self.source.is_store() else "Give the files --labels."
            warn(f"Without labels, whatever needs them is NaN on {listing(bare)}. {advice}")


class Found(NamedTuple):
    """A result by ensemble, and the coordinates whose values get rows of their own in a table."""

    result: xr.Dataset
    rows: list[str]
    store: ed.LogitStore

    def summary(self, part: xr.Dataset | None = None) -> Summary:
        return ed.summary(self.result if part is None else part, by=self.rows)


@dataclass(frozen=True)
class Analysis:
    """A run on ensembles."""

    run: AnalysisRun
    choice: EnsembleOptions

    def __post_init__(self) -> None:
        self.run.spare(self.choice.recipe or [])

    def open(self, family: list[str] | None = None) -> tuple[ed.LogitStore, Chosen]:
        store = self.run.source.open()
        return store, self.choice.chosen(store, family=family)

    @contextmanager
    def of(
        self, function: Callable[..., xr.Dataset], *, expects_labels: bool = True, **own: Any
    ) -> Iterator[Found]:
        """Call an analysis with the shared options and `own`, and deliver its result. The block prints it."""
        store, chosen = self.open(own.get("family"))
        result = chosen.tagged(function(store, chosen.ensembles, **self.run.options(**own)))
        with self.run.delivering(result, chosen.note):
            yield Found(result, self.choice.rows(chosen), store)
        if expects_labels:
            self.run.warn_of_missing_labels(store)
