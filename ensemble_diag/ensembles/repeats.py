"""Which of a result's ensembles are repeats of one another, and so may be averaged."""

import json
import re

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag.ensembles.groups import as_text, group_names
from ensemble_diag.ensembles.members import distinct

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
    """The name of the pool that each ensemble was drawn from, and whether it was drawn at all."""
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
