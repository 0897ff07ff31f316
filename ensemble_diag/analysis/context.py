"""The steps that all analyses share: checking their arguments, and labelling their results.

An analysis builds an `AnalysisContext` from the user's store, ensembles and splits, computes plain arrays for
each split, and hands them back to the context, which returns an xarray Dataset.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._machine import usable_memory
from ensemble_diag._messages import adding, check_name, checked_names, listing, option, warn
from ensemble_diag.analysis.inference import Design, described
from ensemble_diag.analysis.long_tail import FREQUENCIES, LogitAdjustment, frequency_groups, mean_of_defined
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas, needs_of
from ensemble_diag.analysis.recipe_scoring import RECIPE, EnsemblesLike, Served, without_recipes
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources, readable
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.resolved import resolve
from ensemble_diag.poolings import (
    DEFAULT_POOLINGS,
    Pooling,
    PoolingLike,
    Poolings,
    checked_poolings,
    is_built_in,
    log_softmax,
    pooled_by,
    softmax,
)
from ensemble_diag.records import SAMPLE_WEIGHT, id_attributes
from ensemble_diag.store import SplitData, StoreLike, as_store, split_data
from ensemble_diag.store.floors import default_pooling, has_zeros, other_floors, with_floor

Names: TypeAlias = str | Iterable[str]
Variable: TypeAlias = tuple[tuple[str, ...], np.ndarray] | tuple[tuple[str, ...], np.ndarray, dict[str, Any]]

_ADDED_COORDS = (
    *("class_train_count", "example_id", "bin_low", "bin_high"),
    *("reference_accuracy", "model_reference_accuracy"),
)
_COPIES = 3  # At most this many copies of a result exist while it is assembled.
BREAKDOWNS = ("class", "example", "frequency")  # The values of `per` that need no annotated column.
_MISSING = "(missing)"  # The label of examples that have no value in such a column.


class AnalysisContext:
    """The checked store, ensembles and splits of one call to an analysis.

    `ensembles` holds the members of each ensemble, including those of recipes. The output of each recipe is
    appended to every split as one more model, and `served` keeps track of these.
    """

    def __init__(
        self,
        store: StoreLike,
        ensembles: EnsemblesLike,
        splits: Names | None,
        resources: Resources,
        per: str | None = None,
        frequency: str = "thirds",
        tau: float = 0,
    ) -> None:
        self.store, self.resources = as_store(store), resources
        if not self.store.splits:
            raise ValueError(f"The store holds no predictions yet. Add some with {adding()}.")
        if frequency != "thirds" and per != "frequency":
            raise ValueError(
                f"{option('frequency')} says how classes are grouped, so it needs "
                f"{option('per', 'frequency')}."
            )
        names = self.store.splits if splits is None else checked_names("split", splits, self.store.splits)
        self.splits = [split_data(self.store, name) for name in names]
        self._frequency_groups = frequency_groups(self.store, frequency) if per == "frequency" else None
        self._column = None if per is None or per in BREAKDOWNS else ColumnBreakdown.of(self.splits, per)
        # The engine computes frequency groups by class, and `stacked_variable` averages them.
        self.per = "column" if self._column else "class" if self._frequency_groups else per
        self.logit_adjustment = LogitAdjustment.of(self.store, tau)
        plain, recipes = without_recipes(ensembles)
        self.resolved = resolve(self.store, plain)
        self.ensembles = self.resolved.predictors
        self.n_classes = self.splits[0].n_classes
        self.served = Served(self.store, self.resolved.names, recipes, len(self.resolved.meta))
        stored, self.splits = self.splits, [self.served.added_to(split, resources) for split in self.splits]
        self._warn_of_missing_models(stored)

    def _warn_of_missing_models(self, splits: list[SplitData]) -> None:
        used = np.bincount(self.ensembles.models, minlength=len(self.resolved.meta)) > 0
        for recipe in self.served.recipes.values():  # A recipe reads even a member of weight zero.
            used |= self.resolved.meta.index.isin(recipe.members)
        gaps = [
            f"split {split.name!r} lacks {listing(self.resolved.meta.index[used & ~split.present], most=4)}"
            for split in splits
            if (used & ~split.present).any()
        ]
        if gaps:
            warn(f"Ensembles are NaN where a member has no predictions: {'; '.join(gaps)}.")

    def poolings(
        self, given: Poolings | None, also: Collection[Pooling], default: Poolings = DEFAULT_POOLINGS
    ) -> list[Pooling]:
        """Check the poolings, allowing those in `also`. With only recipes, the default is ``recipe``."""
        if self.served.is_all:
            also, default = [*also, RECIPE], [RECIPE]
        return checked_poolings(default if given is None else given, also)

    def pooling(self, given: PoolingLike | None, also: Collection[Pooling] = ()) -> Pooling:
        """Check the single pooling of an analysis. The default is ``prob`` if a member has exact zeros."""
        if given is None and not self.served.is_all:
            return default_pooling(self.store, self.ensembles.distinct_models)
        return self.poolings(None if given is None else [given], also)[0]

    def under_other_floors(self, split: SplitData) -> list[SplitData]:
        """Return the split at the lowest and highest reasonable floors, if any member has exact zeros."""
        models = self.ensembles.distinct_models
        if not has_zeros(split, models):
            return []
        views = (with_floor(self.store, floor, models) for floor in other_floors(self.n_classes))
        return [replace(split, sources=split_data(view, split.name).sources) for view in views]

    def floor_attrs(self, decided: np.ndarray) -> dict[str, str]:
        """Return the attribute that explains which verdicts depend on the floor, given flags by split."""
        if not decided.any():
            return {}
        splits = listing(split.name for split, own in zip(self.splits, decided, strict=True) if own.any())
        lowest, highest = other_floors(self.n_classes)
        return {
            "floor": (
                "Some members give probabilities of exactly zero, which were raised to a floor. On "
                f"{splits} some results change with a floor between {lowest:.0e} and {highest:.0e}. Where "
                "the floor decides (floor_decides), the result is inconclusive."
            )
        }

    def try_out(self, metrics: Sequence[MetricSpec], poolings: Iterable[Pooling]) -> None:
        """Run the user's own metrics and poolings once, so that an error in one is raised early."""
        try_poolings(self.splits[0], self.ensembles, poolings)
        try_metrics(self.splits, metrics, self.resources)

    def cells(self, split: SplitData, per: str | None) -> int:
        """Count the cells (classes, examples or values of a column) into which `per` divides a split."""
        if per == "column" and self._column:
            return len(self._column.values)
        return {None: 1, "class": self.n_classes, "example": split.n_examples}[per]

    def examples(self, split: SplitData, labels: np.ndarray, per: str | None) -> Examples | None:
        """Describe the split's examples for the engine. Return None if it lacks the column of `per`."""
        if per != "column" or not self._column:
            return Examples(labels, self.n_classes, split.weights, per)
        if (cells := self._column.cells.get(split.name)) is None:
            return None
        return Examples(labels, self.n_classes, split.weights, per, cells, len(self._column.values))

    def cell_splits(self, split: SplitData) -> Iterator[SplitData | None]:
        """Yield the split with zero weight outside each cell of the breakdown, or None for an empty cell.

        Within a frequency group every class has the same weight. Without a breakdown there is one cell.
        """
        if self.per is None:
            yield split
            return
        cell_of = self._column.cells.get(split.name) if self._column else split.labels
        weights = Design.of(split).shares
        if self._frequency_groups and cell_of is not None:
            weights = weights / np.maximum(np.bincount(cell_of, weights), 1e-300)[cell_of]
        for cells in self._frequency_groups or list(np.arange(self.cells(split, self.per))):
            own = weights * (cell_of is not None and np.isin(cell_of, cells))
            yield with_weights(split, own / own.max()) if own.any() else None

    def cell_coords(self, taken: Collection[str]) -> dict[str, Any]:
        """Return the coordinate of the cells that `cell_splits` yields, under a name that is not `taken`."""
        if self._column:
            name = self._column.name
            return {f"example_{name}" if name in taken else name: self._column.values}
        if self._frequency_groups:
            return {"frequency": list(FREQUENCIES)}
        return {"class": self.store.classes} if self.per else {}

    def check_size(
        self, values_each: int, breakdowns: Sequence[str | None], *, model_values: int = 0
    ) -> None:
        """Refuse a result that would not fit in memory.

        The result has a variable for each of `breakdowns`, with `values_each` values for each ensemble and
        cell. The scores of single models add `model_values` values for each cell of one split.
        """
        cells = {per: max(self.cells(split, per) for split in self.splits) for per in {self.per, *breakdowns}}
        values = len(self.splits) * len(self.resolved) * values_each * sum(cells[per] for per in breakdowns)
        check_room(
            8 * (values + model_values * cells[self.per]),
            "Ask for fewer ensembles, models, splits or metrics at a time"
            + (f", or leave out {option('per')}." if self.per else "."),
        )

    def variable(self, by_split: Sequence[np.ndarray], dims: tuple[str, ...], per: str | None) -> Variable:
        """Stack the splits' arrays, whose last axis is their cells. Shorter splits are padded with NaN."""
        values = np.full(
            (len(by_split), *by_split[0].shape[:-1], max(part.shape[-1] for part in by_split)), np.nan
        )
        for into, part in zip(values, by_split, strict=True):
            into[..., : part.shape[-1]] = part
        return self.stacked_variable(values, dims, per)

    def stacked_variable(self, values: np.ndarray, dims: tuple[str, ...], per: str | None) -> Variable:
        """Make a variable from an array whose first axis is the split and whose last is the cell."""
        if per and self._frequency_groups:
            values = np.stack([mean_of_defined(values[..., group]) for group in self._frequency_groups], -1)
            per = "frequency"
        return (("split", *dims, per), values) if per else (("split", *dims), values[..., 0])

    def result(
        self, variables: Mapping[str, Variable], attrs: Mapping[str, Any], **axes: Iterable[Any]
    ) -> xr.Dataset:
        """Assemble the Dataset, with coordinates for the dimensions that `variables` use and for `axes`."""
        coords: dict[str, Any] = {"split": [split.name for split in self.splits]}
        coords |= {name: list(values) for name, values in axes.items()}
        dims = {dim for variable in variables.values() for dim in variable[0]}
        taken = [*variables, *axes, *_ADDED_COORDS]
        if self._column and "column" in dims:
            name = self._column.name
            name = f"example_{name}" if name in {*taken, *dims, "size", "members"} - {"column"} else name
            coords[name], taken = self._column.values, [*taken, name]
            variables = {
                key: (tuple(name if dim == "column" else dim for dim in variable[0]), *variable[1:])  # type: ignore[misc]
                for key, variable in variables.items()
            }
        if "ensemble" in dims:
            coords |= set_apart(self.resolved.coords(), taken)
        if "class" in dims:
            coords["class"] = self.store.classes
            if self.store.train_counts is not None:
                coords["class_train_count"] = "class", np.array(self.store.train_counts)
        if "frequency" in dims:
            coords["frequency"] = list(FREQUENCIES)
        if "example" in dims:
            coords |= example_coords(self.splits)
        # The fast path spares xarray a slow search of each column of text for dates.
        coords = {
            name: xr.Variable(given[0], given[1], fastpath=True) if isinstance(given, tuple) else given
            for name, given in coords.items()
        }
        shared = described(self.splits) | self.served.described(self.splits)
        return xr.Dataset(variables, coords, {**shared, **self.logit_adjustment.attrs, **attrs})


def examples_of(split: SplitData) -> Examples:
    """Describe the examples of a labelled split for the engine, with no breakdown."""
    assert split.labels is not None
    return Examples(split.labels, split.n_classes, split.weights)


def with_weights(split: SplitData, weights: np.ndarray) -> SplitData:
    """Return the split with these sample weights in place of its own."""
    return replace(split, columns={**split.columns, SAMPLE_WEIGHT: weights})


def set_apart(coords: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """Rename to ``meta_NAME`` each meta column whose name the result already uses."""
    return {f"meta_{name}" if name in taken else name: values for name, values in coords.items()}


def check_room(size: int, advice: str, *, copies: int = _COPIES) -> None:
    """Refuse a result of `size` bytes if the machine cannot hold it. `memory=` does not limit results."""
    room = usable_memory()
    if copies * size > room:
        raise ValueError(
            f"The result and the scores behind it would take {readable(size)}. Assembling them needs more "
            f"than the {readable(room)} of memory that this process may use. {advice}"
        )


def example_coords(splits: Sequence[SplitData]) -> dict[str, Any]:
    """Return the examples' ids if all splits share them, or else positions and each split's own ids."""
    ids = [split.example_ids for split in splits]
    if all(some is not None and np.array_equal(some, np.asarray(ids[0])) for some in ids):
        return {"example": xr.Variable("example", ids[0], id_attributes(splits[0].provenances()))}
    longest = max(split.n_examples for split in splits)
    if all(some is None for some in ids):
        return {"example": np.arange(longest)}
    table = np.full((len(splits), longest), "", dtype=object)
    for row, some in zip(table, ids, strict=True):
        if some is not None:
            row[: len(some)] = some.astype(str)
    return {"example": np.arange(longest), "example_id": (("split", "example"), table)}


@dataclass(frozen=True)
class ColumnBreakdown:
    """The division of each split's examples by the values of an annotated column."""

    name: str
    values: np.ndarray  # The sorted values that occur on any split.
    cells: dict[str, np.ndarray]  # By split, the position of each example's value in `values`.

    @classmethod
    def of(cls, splits: Sequence[SplitData], name: str) -> "ColumnBreakdown":
        known = dict.fromkeys(column for split in splits for column in split.columns)
        check_name(f"breakdown {option('per')}", name, [*BREAKDOWNS, *known])
        own = {split.name: split.columns[name] for split in splits if name in split.columns}
        if lacking := [split.name for split in splits if split.name not in own]:
            warn(f"The column {name!r} is not on {listing(lacking)}, so the results there are NaN.")
        joined = pd.concat(map(pd.Series, own.values()), ignore_index=True)
        if joined.dtype.kind not in "biuf":  # It holds text on at least one split.
            joined = joined.astype(object).where(joined.isna(), joined.astype(str)).replace("", None)
        cells, found = pd.factorize(joined, sort=True)
        values = found.to_numpy()
        if (cells < 0).any():
            texts = [
                str(value).removesuffix(".0") if joined.dtype.kind == "f" else str(value) for value in values
            ]
            cells, values = np.where(cells < 0, len(values), cells), np.array([*texts, _MISSING], object)
        ends = np.cumsum([len(each) for each in own.values()])[:-1]
        return cls(name, values, dict(zip(own, np.split(cells, ends), strict=True)))


def try_metrics(splits: Iterable[SplitData], metrics: Sequence[MetricSpec], resources: Resources) -> None:
    """Run the user's metrics on one model of each split, since they may fail where a class is absent."""
    if not (own := [metric for metric in metrics if metric.own]):
        return
    for split in splits:
        if split.labels is not None and split.present.any():
            job = Score(examples_of(split), needs_of(own), partial(apply_formulas, own))
            first = Predictors.alone(np.flatnonzero(split.present)[:1])
            sweep(split, first, job, replace(resources, client=None))


def try_poolings(split: SplitData, ensembles: Predictors, poolings: Iterable[Pooling]) -> None:
    """Check on a few examples that the user's poolings run and treat each example independently."""
    own, rows = [each for each in poolings if not is_built_in(each)], ensembles.within(split.present)
    if not own or not len(rows):
        return
    largest = ensembles.take(rows[[ensembles.sizes[rows].argmax()]]).merged()
    count = len(largest.models)
    # With as many examples as members or classes, a wrong axis would give the right shape.
    size = min(next(size for size in (5, 6, 7) if size not in (count, split.n_classes)), split.n_examples)
    logits = np.empty((count, size, split.n_classes), np.float32)
    split.read(largest.models, 0, size, logits)
    log_probs, shares = log_softmax(logits.astype(float)), largest.weights / largest.weights.sum()
    for pooling in own:
        together, alone = (pooled_by(pooling, log_probs[:, start:].copy(), shares) for start in (0, -1))
        if not np.allclose(softmax(together[-1:]), softmax(alone), atol=1e-5):
            raise ValueError(
                f"The pooling {pooling.name!r} gave an example different scores alone and in a batch. It is "
                "run on blocks, so it must be deterministic and treat each example alone."
            )
