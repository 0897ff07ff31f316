"""Ensembles resolved against a store, in the form that the engine takes and that results record."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.ensembles.builders import as_text, families, group_names, model_table
from ensemble_diag.ensembles.collection import Ensembles, distinct, member_table
from ensemble_diag.store import LogitStore

EnsemblesLike: TypeAlias = (
    Ensembles | np.ndarray | Iterable[Iterable[Any]] | Mapping[str, Iterable[Any]] | None
)
Members: TypeAlias = str | Iterable[str | int] | Mapping[str, float] | None

MIXED = "mixed"


@dataclass(frozen=True, eq=False)
class ResolvedEnsembles:
    """Validated ensembles, with the information that a result records about them."""

    names: list[str]
    predictors: Predictors  # Its models are positions in `meta`, strictly ascending within an ensemble.
    counts: np.ndarray  # How many times each model was listed.
    sizes: np.ndarray  # The number of members in each ensemble, counting repeats.
    meta: pd.DataFrame  # The store's table of models.

    def __len__(self) -> int:
        return len(self.names)

    def coords(self) -> dict[str, tuple[str, np.ndarray]]:
        """Return the coordinates of a result's `ensemble` dimension."""
        columns = {
            "ensemble": np.array(self.names, dtype=object),
            "size": self.sizes,
            "members": np.array(self._members_as_json(), dtype=object),
            **{str(column): self._shared_value(values) for column, values in self.meta.items()},
        }
        return {name: ("ensemble", values) for name, values in columns.items()}

    def _members_as_json(self) -> list[str]:
        share_codes, shares = pd.factorize(self.predictors.shares)
        # A sweep holds few distinct pairs of model and share, so each is written only once.
        pair_codes, pairs = pd.factorize(share_codes * len(self.meta) + self.predictors.models)
        quoted = [json.dumps(name, ensure_ascii=False) for name in self.meta.index.tolist()]
        pair_shares, pair_models = shares[pairs // len(self.meta)].tolist(), (pairs % len(self.meta)).tolist()
        written = [f"{quoted[model]}: {share}" for model, share in zip(pair_models, pair_shares, strict=True)]
        entries = np.array(written, dtype=object)[pair_codes].tolist()
        return [
            f"{{{', '.join(entries[start:stop])}}}"
            for start, stop in pairwise(self.predictors.offsets.tolist())
        ]

    def _shared_value(self, column: pd.Series) -> np.ndarray:
        """Return the value that each ensemble's members share in a meta column, or ``mixed``."""
        codes, values = pd.factorize(as_text(column))
        members = codes[self.predictors.models]
        lowest, highest = (self.predictors.over_members(end, members) for end in (np.minimum, np.maximum))
        return np.where(lowest == highest, values[lowest], MIXED)


def one_ensemble(store: LogitStore, members: Members) -> EnsemblesLike:
    """Wrap `members` as a single ensemble. None means all the store's models."""
    if members is None:
        members = store.models.index
    return {"members": [members] if isinstance(members, str) else members}


def resolve(store: LogitStore, ensembles: EnsemblesLike) -> ResolvedEnsembles:
    """Validate ensembles against a store. None means `families(store)`."""
    meta = model_table(store)
    known = meta.index.tolist()
    table = member_table(families(store) if ensembles is None else ensembles, known)
    kept = table.weights > 0
    offsets, models = np.append(0, np.cumsum(kept))[table.offsets], table.positions_in(known)[kept]
    predictors, counts = Predictors.of(offsets, models, table.weights[kept]).merged_with_counts()
    return ResolvedEnsembles(list(table.names), predictors, counts, np.diff(offsets), meta)


# Finding the ensembles of a result that are repeats of one another, and so may be averaged.

# The names that the builders give, and those of ensembles that were given without names.
_GENERATED = re.compile(
    r"(?:(?:(?P<pool>.*)/)?size\d+/\d+|(?P<shuffled>shuffle)\d+/\d+|(?P<unnamed>ensemble)\d+)(?P<joined>#\d+)?",
    re.DOTALL,
)
_NOT_META = ("ensemble", "members", "size", "seed")


def repeat_keys(result: xr.Dataset, *, across_sizes: bool = False) -> pd.DataFrame:
    """Label each ensemble so that two have equal labels exactly if they are repeats.

    Repeats have one size and were drawn from one pool of models. A builder records the pool in the names, as
    in ``erm/size4/0``. Where the pool is unknown, as for a list without names, the meta that the members
    share stands for it. Any other ensemble stands alone: a family, a recipe, or one that its user named or
    weighted.

    Parameters
    ----------
    result
        A result with the dimension ``ensemble``.
    across_sizes
        Whether to give one label to all the sizes that were drawn from a pool.

    Returns
    -------
    pandas.DataFrame
        A row for each ensemble, and only the columns that differ between rows.
    """
    names = as_text(pd.Series(result["ensemble"].values))
    if len(names) < 2:
        return pd.DataFrame(index=range(len(names)))
    meta = pd.DataFrame(
        {
            name: as_text(pd.Series(coord.values))
            for name, coord in result.coords.items()
            if coord.dims == ("ensemble",) and coord.dtype.kind in "OU" and name not in _NOT_META
        },
        index=range(len(names)),
    )
    pools, is_drawn = _pools(result, names, meta)
    has_sizes = "size" in result.coords and result["size"].dims == ("ensemble",) and not across_sizes
    sizes = result["size"].values if has_sizes else np.zeros(len(names), np.int64)

    if not is_drawn.any():
        keys = pd.DataFrame({"ensemble": distinct(list(names))})
    elif is_drawn.all():
        column = next((name for name in meta if np.array_equal(meta[name], pools)), "ensemble")
        keys = pd.DataFrame({column: np.where(pools == "", "any", pools), "size": sizes})
    else:
        labels = names.copy()
        for row in np.flatnonzero(is_drawn):
            parts = (pools[row], f"size{sizes[row]}" if has_sizes else "", "*")
            labels[row] = "/".join(filter(None, parts))
        keys = pd.DataFrame({"ensemble": labels})
    return keys.loc[:, keys.nunique() > 1]


def _pools(result: xr.Dataset, names: np.ndarray, meta: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Name the pool of models that each ensemble was drawn from, and say whether it was drawn at all."""
    parts = [_GENERATED.fullmatch(name) for name in names]
    is_drawn = np.array([part is not None for part in parts])
    pools = np.array([(part and (part["pool"] or part["shuffled"])) or "" for part in parts], dtype=object)
    is_unnamed = np.array([bool(part and part["unnamed"]) for part in parts])
    if "members" in result.coords:
        for row, members in zip(
            np.flatnonzero(is_unnamed), result["members"].values[is_unnamed], strict=True
        ):
            is_drawn[row] = len(set(json.loads(members).values())) == 1

    # Collections that were joined with `+` may use the same names for different pools.
    joined = {pool for pool, part in zip(pools, parts, strict=True) if part and part["joined"]}
    is_unknown = is_drawn & (is_unnamed | np.array([pool in joined for pool in pools]))
    for pool in set(pools[is_unknown]):
        rows = is_unknown & (pools == pool)
        shared = meta[rows].loc[:, meta[rows].nunique() > 1]
        if len(shared.columns):
            values = [(pool, *row) if pool else row for row in shared.itertuples(index=False, name=None)]
            kinds = list(dict.fromkeys(values))
            named = dict(zip(kinds, distinct(group_names(kinds)), strict=True))
            pools[rows] = [named[row] for row in values]
    return pools, is_drawn
