"""What the commands of all analyses have in common: their options, and how a result is handed over."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._extras import require
from ensemble_diag._messages import listing, warn
from ensemble_diag.analysis.tables.text import Summary
from ensemble_diag.cli.choice import Choice, Chosen
from ensemble_diag.cli.display import say
from ensemble_diag.cli.export import check_destination, write_result
from ensemble_diag.cli.options import Source, given
from ensemble_diag.store import split_data
from ensemble_diag.store.default_splits import GIVE_LABELS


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

    source: Source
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
    choice: Choice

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
