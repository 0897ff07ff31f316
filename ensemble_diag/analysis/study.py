"""What every analysis starts from and ends with: checked arguments, and a labelled result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_names, listing, warn
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.ensembles.roster import EnsemblesLike, resolve
from ensemble_diag.store import SplitData, StoreLike, as_store, split_data

Names: TypeAlias = str | Iterable[str]
Variable: TypeAlias = tuple[tuple[str, ...], np.ndarray]


class Study:
    """Some ensembles of one store, on some of its splits."""

    def __init__(
        self,
        store: StoreLike,
        ensembles: EnsemblesLike,
        splits: Names | None,
        resources: Resources,
        per: str | None = None,
    ) -> None:
        self.store, self.resources, self.per = as_store(store), resources, per
        if not self.store.splits:
            raise ValueError("The store holds no predictions yet. Add some with add or add_files.")
        if per is not None:
            check_name("breakdown per=", per, ("class", "example"))
        names = self.store.splits if splits is None else checked_names("split", splits, self.store.splits)
        self.splits = [split_data(self.store, name) for name in names]
        self.roster = resolve(self.store, ensembles)
        self.ensembles = Predictors.of(self.roster.offsets, self.roster.models, self.roster.weights)
        self.n_classes = self.splits[0].n_classes
        self._warn_of_missing_models()

    def _warn_of_missing_models(self) -> None:
        used = np.bincount(self.roster.models, minlength=len(self.roster.meta)) > 0
        gaps = [
            f"split {split.name!r} lacks {listing(self.roster.meta.index[used & ~split.present], most=4)}"
            for split in self.splits
            if (used & ~split.present).any()
        ]
        if gaps:
            warn(f"Ensembles are NaN where a member has no predictions: {'; '.join(gaps)}.")

    def cells(self, split: SplitData, per: str | None) -> int:
        """The length of a breakdown's axis."""
        return {None: 1, "class": self.n_classes, "example": split.n_examples}[per]

    def variable(self, by_split: Sequence[np.ndarray], dims: tuple[str, ...], per: str | None) -> Variable:
        """Stack the splits' arrays, whose last axis is their cells. Shorter splits are padded with NaN."""
        values = np.full(
            (len(by_split), *by_split[0].shape[:-1], max(part.shape[-1] for part in by_split)), np.nan
        )
        for into, part in zip(values, by_split, strict=True):
            into[..., : part.shape[-1]] = part
        return (("split", *dims, per), values) if per else (("split", *dims), values[..., 0])

    def result(
        self, variables: Mapping[str, Variable], attrs: Mapping[str, Any], **axes: Sequence[Any]
    ) -> xr.Dataset:
        coords: dict[str, Any] = {"split": [split.name for split in self.splits], **self.roster.coords()}
        coords |= {name: list(values) for name, values in axes.items()}
        dims = {dim for variable_dims, _ in variables.values() for dim in variable_dims}
        if "class" in dims:
            coords["class"] = self.store.classes
        if "example" in dims:
            coords |= example_coords(self.splits)
        return xr.Dataset(variables, coords, attrs)


def example_coords(splits: Sequence[SplitData]) -> dict[str, Any]:
    """The examples' ids if all splits share them. Otherwise positions, and each split's ids beside them."""
    ids = [split.example_ids for split in splits]
    if all(some is not None and np.array_equal(some, np.asarray(ids[0])) for some in ids):
        return {"example": ids[0]}
    longest = max(split.n_examples for split in splits)
    if all(some is None for some in ids):
        return {"example": np.arange(longest)}
    table = np.full((len(splits), longest), "", dtype=object)
    for row, some in zip(table, ids, strict=True):
        if some is not None:
            row[: len(some)] = some.astype(str)
    return {"example": np.arange(longest), "example_id": (("split", "example"), table)}
