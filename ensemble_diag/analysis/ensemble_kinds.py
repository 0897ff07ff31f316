"""Analyses of ensembles that come in kinds, such as accuracy bins, which no meta column tells apart."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import check_name
from ensemble_diag.analysis.comparison import INCONCLUSIVE, compare
from ensemble_diag.analysis.distribution_shift import scatter_fit
from ensemble_diag.analysis.inference import LEVEL, holm
from ensemble_diag.ensembles import Ensembles
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import LogitStore
from ensemble_diag.store.floors import default_pooling


class TaggedEnsembles(NamedTuple):
    """Ensembles, optionally with the kind of each. Those of one kind must be adjacent."""

    ensembles: Ensembles | dict[str, Recipe]
    tag: str | None = None  # The name of the coordinate that holds the kinds.
    kinds: tuple[str, ...] = ()
    note: str = ""  # A sentence that explains the kinds.

    def add_kinds(self, result: xr.Dataset, dim: str = "ensemble") -> xr.Dataset:
        """Add the kinds to a result, as a coordinate along `dim`."""
        if self.tag is None:
            return result
        return result.assign_coords({self.tag: (dim, np.array(self.kinds, dtype=object))})

    def by_kind(self) -> Iterator[tuple[str, slice]]:
        """Yield each kind with the positions of its ensembles."""
        for kind in dict.fromkeys(self.kinds):
            start = self.kinds.index(kind)
            yield kind, slice(start, start + self.kinds.count(kind))


def compare_by_kind(
    store: LogitStore, tagged: TaggedEnsembles, *, correction: str | None = None, **options: Any
) -> xr.Dataset:
    """Run `compare` with one group for each kind and size. A `correction` covers all the kinds together."""
    assert isinstance(tagged.ensembles, Ensembles)
    if correction is not None:
        check_name("correction", correction, ["holm"])
    if options.get("baseline") is not None:  # Every kind must use the same pooling.
        options.setdefault("pooling", default_pooling(store))
    parts = []
    for kind, rows in tagged.by_kind():
        part = compare(store, tagged.ensembles[rows], by=[], **options)
        groups = [f"{kind}/{group}" for group in part["group"].values]
        parts.append(part.assign_coords({"group": groups, tagged.tag: ("group", [kind] * len(groups))}))
    if any("floor_decides" in part for part in parts):  # A kind without zero probabilities lacks it.
        for part in parts:
            part["floor_decides"] = part.get("floor_decides", xr.zeros_like(part["seed_noise"]))
    result = xr.concat(parts, "group", combine_attrs=lambda attrs, context: dict(ChainMap(*attrs)))
    if correction:
        result["p_value"].values = np.array([holm(of_split) for of_split in result["p_value"].values])
        result["verdict"].values[result["p_value"].values >= LEVEL] = INCONCLUSIVE
        result.attrs["correction"] = correction
    return result


def scatter_fit_by_kind(points: xr.Dataset, tagged: TaggedEnsembles, *, x: str, y: str) -> xr.Dataset:
    """Run `scatter_fit` on the points of each kind, or on all the points if there are no kinds."""
    if tagged.tag is None:
        return scatter_fit(points, x=x, y=y)
    lines = {kind: scatter_fit(points.isel(ensemble=rows), x=x, y=y) for kind, rows in tagged.by_kind()}
    return xr.concat(list(lines.values()), pd.Index(list(lines), name=tagged.tag, dtype=object))
