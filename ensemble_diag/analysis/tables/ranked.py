"""The tables of `leaderboard`, `contributions` and `frontier`."""

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag.analysis.descriptions import described
from ensemble_diag.analysis.tables.marks import SCORE, Meaning, standings
from ensemble_diag.analysis.tables.text import Summary

_CONTRIBUTION = "Positive helps. leave_one_out is what {} loses without the model."


def is_leaderboard(result: xr.Dataset) -> bool:
    return {SCORE, "rank", "tied"} <= set(result.data_vars) and "group" in result.coords


def is_contributions(result: xr.Dataset) -> bool:
    return bool({"leave_one_out", "shapley"} & set(result.data_vars)) and "model" in result.dims


def is_frontier(result: xr.Dataset) -> bool:
    return "budget" in result.coords and "ensemble" not in result.coords and SCORE in result.data_vars


def leaderboard_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    """Each split's rows by rank. Those without a score come last."""
    splits = rows.index.get_level_values("split") if "split" in rows.index.names else np.zeros(len(rows))
    rows = rows.iloc[np.lexsort([rows["rank"].to_numpy(), pd.factorize(splits)[0]])]
    leader = f" ({result.attrs['baseline']})" if "baseline" in result.attrs else ""
    note = (
        f"A difference is from the leader{leader}, paired, and its p-value is adjusted by Holm's method over "
        "all pairs of a split's rows."
    )
    if "seed_noise" in rows:
        retrained = rows["seed_noise"][rows[SCORE].notna()]
        if retrained.nunique() > 1:
            note += " Intervals cover the choice of examples and, where seed_noise is true, retraining."
        else:
            rows = rows.drop(columns="seed_noise")
            note += (
                f" Intervals cover the choice of examples{' and' if retrained.any() else ', not'} retraining."
            )
    table = Summary(rows[["rank", *rows.columns.drop("rank")]])
    table.attrs = {**result.attrs, "ranking": note}
    higher = described(result.attrs.get("metric", SCORE), result[SCORE].attrs).higher_is_better
    table._meaning = Meaning(
        higher_is_better={} if higher is None else {SCORE: higher},
        labels=tuple(rows.index.names),
        board=rows[[SCORE]].assign(mark=standings(rows["rank"], rows["tied"])),
        has_interval=True,
    )
    return table


def frontier_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    """The recipes are too long for a cell, and stay in the result."""
    table, attrs = Summary(rows.drop(columns="recipe", errors="ignore")), result.attrs
    unit = attrs.get("cost", "cost")  # numbers that were given for each model have no unit
    table.attrs = attrs | ({} if unit == "cost" else {"cost_unit": unit})
    higher = described(attrs.get("metric", SCORE), result[SCORE].attrs).higher_is_better
    board = None
    if "tied" in rows:
        is_best = pd.Series(rows.index == attrs.get("best"), rows.index)
        board = rows[[SCORE]].assign(mark=standings(is_best, rows["tied"]))
    table._meaning = Meaning(
        higher_is_better={} if higher is None or board is None else {SCORE: higher},
        labels=tuple(rows.index.names),
        board=board,
        has_interval=True,
    )
    return table


def contributions_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    table = Summary(rows)
    table.attrs = {
        **result.attrs,
        "contribution": _CONTRIBUTION.format(result.attrs.get("baseline", "the ensemble")),
    }
    table._meaning = Meaning(has_interval=True)
    return table
