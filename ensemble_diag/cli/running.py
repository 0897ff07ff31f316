"""The steps that all analysis commands share: build the ensembles, call the library, and save the result."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._extras import require
from ensemble_diag._messages import listing, warn
from ensemble_diag.analysis.ensemble_kinds import TaggedEnsembles
from ensemble_diag.analysis.table_text import Summary
from ensemble_diag.cli.inputs import InputOptions
from ensemble_diag.cli.options import given, names, names_option
from ensemble_diag.cli.output import check_destination, say, write_result
from ensemble_diag.ensembles.builders import family_advice
from ensemble_diag.ensembles.collection import distinct
from ensemble_diag.store import split_data
from ensemble_diag.store.default_splits import GIVE_LABELS, first_to_fit, labelled_splits

_DRAWS_FROM_A_BIN = 100  # The default of --sample when --bins is given.


@dataclass(frozen=True)
class EnsembleOptions:
    """The options that choose which ensembles to analyse."""

    size: Annotated[
        list[str] | None, names_option("Use every subset of the models of this size, such as 4 or 2-5.", "N")
    ] = None
    by: Annotated[
        list[str] | None, names_option("Meta columns that the members of an ensemble must share.", "COLUMN")
    ] = None
    sample: Annotated[
        int | None,
        Option(metavar="N", help="With --size, draw at most N random subsets for each size and group."),
    ] = None
    bins: Annotated[
        int | None,
        Option(metavar="N", help="With --size, draw subsets within N bins of models of similar accuracy."),
    ] = None
    heterogeneous: Annotated[
        int | None,
        Option(metavar="N", help="Use the families (called like) and N shuffles of their models (mixed)."),
    ] = None
    recipe: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Use a saved recipe instead of the families. Repeat it for several."),
    ] = None
    seed: Annotated[int, Option(help="The seed for all random draws.")] = 0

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

    def build(self, store: ed.LogitStore, *, family: list[str] | None = None) -> TaggedEnsembles:
        """Build the ensembles. By default they are the families, and all the models together."""
        by = names(self.by)
        if self.recipe:
            if by:
                raise ValueError("A recipe names its own models, so --by does not apply. Leave it out.")
            return TaggedEnsembles(self.recipes())
        family = family if by is None else by
        if self.heterogeneous is not None:
            return self._like_and_mixed(store, self.heterogeneous, family)
        if not self.size:
            return TaggedEnsembles(ed.ensembles.families(store, family=family))
        if self.bins is not None:
            return self._binned(store, self.bins)
        if self.sample is None:
            return TaggedEnsembles(ed.ensembles.subsets(store, self._sizes(), by=by))
        return TaggedEnsembles(ed.ensembles.sample(store, self._sizes(), self.sample, by=by, seed=self.seed))

    def recipes(self) -> dict[str, ed.Recipe]:
        """Load the recipes, and name each after its file."""
        paths = self.recipe or []
        return dict(zip(distinct([path.stem for path in paths]), map(ed.Recipe.load, paths), strict=True))

    def row_keys(self, chosen: TaggedEnsembles) -> list[str]:
        """Return the `by` of the summary, so that only ensembles of one size and group are averaged."""
        if chosen.tag:
            return [chosen.tag, "size"]
        return [*(names(self.by) or []), "size"] if self.size else ["ensemble"]

    def _like_and_mixed(
        self, store: ed.LogitStore, shuffles: int, family: list[str] | None
    ) -> TaggedEnsembles:
        like = dict(list(ed.ensembles.families(store, family=family).items())[:-1])  # The last one is `all`.
        if len(like) < 2:
            raise ValueError(
                f"--heterogeneous needs two or more families of several models, and there are {len(like)}. "
                + family_advice(store, "by")
            )
        drawn = ed.ensembles.heterogeneous(store, shuffles=shuffles, seed=self.seed, family=family)
        families = set(map(frozenset, like.values()))
        mixed = {name: members for name, members in drawn.items() if frozenset(members) not in families}
        if not mixed:
            raise ValueError("Every shuffle reproduced the families. Give --heterogeneous a larger number.")
        kinds = ("like",) * len(like) + ("mixed",) * len(mixed)
        note = "A like ensemble is a family; a mixed one is drawn from all the families' models."
        return TaggedEnsembles(ed.Ensembles(like) + ed.Ensembles(mixed), "ensemble_kind", kinds, note)

    def _binned(self, store: ed.LogitStore, bins: int) -> TaggedEnsembles:
        if not (labelled := labelled_splits(store)):
            raise ValueError(f"--bins needs a split with labels, and there is none. {GIVE_LABELS}")
        split = first_to_fit(labelled)
        n = _DRAWS_FROM_A_BIN if self.sample is None else self.sample
        drawn = ed.ensembles.binned(store, self._sizes(), bins=bins, n=n, split=split, seed=self.seed)
        kinds = tuple(name.partition("/")[0] for name in drawn.names)
        note = f"Models are binned by their accuracy on split {split!r}; bin0 is the least accurate."
        return TaggedEnsembles(drawn, "accuracy_bin", kinds, note)

    def _sizes(self) -> Iterator[int]:
        return chain.from_iterable(map(_size_range, names(self.size) or [""]))


def _size_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not sizes:
        raise ValueError(f"--size {text!r} is not a number such as 4, or an increasing range such as 2-5.")
    return sizes


@dataclass(frozen=True)
class ResourceOptions:
    """The threads, memory and cluster that a command may use."""

    jobs: Annotated[int | None, Option(metavar="N", help="Number of threads (default: all cores).")] = None
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="The limit on working memory, such as 500MB or 4GB.")
    ] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster that has this scheduler.")
    ] = None

    def options(self, **own: Any) -> dict[str, Any]:
        """Return these options and a command's `own` as keyword arguments, omitting those not set."""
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
    """The input, the resources and the output file of an analysis."""

    source: InputOptions
    resources: ResourceOptions
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Write every value to a .csv, .json or .nc file."),
    ] = None

    def __post_init__(self) -> None:
        self.protect(self.source.inputs())

    def protect(self, inputs: Iterable[Path]) -> None:
        """Refuse an --out that would overwrite one of these inputs."""
        if self.out:
            check_destination(self.out, inputs)

    def options(self, **own: Any) -> dict[str, Any]:
        """Return the shared options and a command's `own` as keyword arguments, omitting those not set."""
        return self.resources.options(splits=self.source.splits, **own)

    @contextmanager
    def saving(self, result: xr.Dataset, note: str = "") -> Iterator[None]:
        """Write --out before the block prints anything, so that a closed pipe cannot lose the result."""
        if self.out:
            write_result(result, self.out)
        yield
        if note:
            say(note)
        if self.out:
            say(f"Wrote {self.out}")

    def warn_of_missing_labels(self, store: ed.LogitStore) -> None:
        splits = self.source.splits or store.splits
        if unlabelled := [split for split in splits if split_data(store, split).labels is None]:
            advice = GIVE_LABELS if self.source.is_store() else "Give the files --labels."
            warn(f"Results that need labels are NaN on {listing(unlabelled)}. {advice}")


class AnalysisResult(NamedTuple):
    """A result by ensemble, with the coordinates whose values get rows of their own in its table."""

    result: xr.Dataset
    row_keys: list[str]
    store: ed.LogitStore

    def summary(self, part: xr.Dataset | None = None) -> Summary:
        """Summarise the result, or a part of it."""
        return ed.summary(self.result if part is None else part, by=self.row_keys)


@dataclass(frozen=True)
class Analysis:
    """An analysis of ensembles, with the options that choose them."""

    run: AnalysisRun
    choice: EnsembleOptions

    def __post_init__(self) -> None:
        self.run.protect(self.choice.recipe or [])

    def open(self, family: list[str] | None = None) -> tuple[ed.LogitStore, TaggedEnsembles]:
        """Open the input and build its ensembles."""
        store = self.run.source.open()
        return store, self.choice.build(store, family=family)

    @contextmanager
    def call(
        self, function: Callable[..., xr.Dataset], *, expects_labels: bool = True, **own: Any
    ) -> Iterator[AnalysisResult]:
        """Call an analysis with the shared options and `own`, and save the result. The block prints it."""
        store, chosen = self.open(own.get("family"))
        result = chosen.add_kinds(function(store, chosen.ensembles, **self.run.options(**own)))
        with self.run.saving(result, chosen.note):
            yield AnalysisResult(result, self.choice.row_keys(chosen), store)
        if expects_labels:
            self.run.warn_of_missing_labels(store)
