"""The `group` dimension of a result: which ensembles are averaged, and what they are called."""

from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import checked_names
from ensemble_diag.analysis.core.context import AnalysisContext, Names, set_apart
from ensemble_diag.analysis.core.seed_noise import Mean
from ensemble_diag.ensembles.groups import group_names
from ensemble_diag.ensembles.members import distinct
from ensemble_diag.store.families import check_not_of_examples


def grouped(
    context: AnalysisContext, by: Names | None, taken: list[str], *, always_size: bool = True
) -> tuple[list[Mean], dict[str, Any]]:
    """Each ensemble alone, or those of one size that share the columns `by`; and their coordinates.

    `taken` are the result's other names. Without `always_size`, a name has the size only if sizes differ.
    """
    table = pd.DataFrame({name: values for name, (_, values) in context.resolved.coords().items()})
    if by is None:
        table = table.rename(columns={"ensemble": "group"})
        members = list(np.arange(len(table))[:, None])
    else:
        known = [*map(str, context.resolved.meta.columns), "size"]
        check_not_of_examples(context.store, by, known)
        chosen = [] if isinstance(by, list | tuple) and not by else checked_names("meta column", by, known)
        columns = [*(column for column in chosen if column != "size"), "size"]
        keys, is_recipe = pd.MultiIndex.from_frame(table[columns]).to_numpy().copy(), context.served.flags
        keys[is_recipe] = np.flatnonzero(is_recipe)  # a recipe is no draw from a group, so it stands alone
        number = pd.factorize(keys)[0]
        members = np.split(np.argsort(number, kind="stable"), np.cumsum(np.bincount(number))[:-1])
        firsts = [rows[0] for rows in members]
        own_names, table = table["ensemble"].to_numpy()[firsts], table.iloc[firsts][columns]
        with_size = always_size or len(columns) == 1 or table["size"].nunique() > 1
        values = [
            [*row[:-1], f"size{row[-1]}"] if with_size else row[:-1] for row in table.itertuples(index=False)
        ]
        for place in np.flatnonzero(is_recipe[firsts]):
            values[place] = [own_names[place]]
        table["group"] = distinct(group_names(values))
    coords = {str(name): ("group", values.to_numpy()) for name, values in table.items()}
    coords = set_apart(coords, [*taken, "ensembles"])
    coords["ensembles"] = "group", np.array([len(rows) for rows in members])
    return [Mean.of(context.ensembles, rows) for rows in members], coords
