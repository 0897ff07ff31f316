"""Results as the tables of a paper: a mean and a spread over ensembles."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import checked_names, option
from ensemble_diag.analysis.core.inference import LEVEL
from ensemble_diag.analysis.core.metrics import METRICS
from ensemble_diag.analysis.descriptions import metrics_in
from ensemble_diag.analysis.tables.marks import SCORE, Meaning
from ensemble_diag.analysis.tables.mistakes import (
    confusion_table,
    inspection_table,
    is_confusion,
    is_inspection,
    whole_confusion,
)
from ensemble_diag.analysis.tables.ranked import (
    contributions_table,
    frontier_table,
    is_contributions,
    is_frontier,
    is_leaderboard,
    leaderboard_table,
)
from ensemble_diag.analysis.tables.text import DIRECTIONS, SPREAD, Summary
from ensemble_diag.ensembles.repeats import repeat_keys
from ensemble_diag.ensembles.resolved import MIXED

COUNT = "ensembles"
SIGNIFICANT = "share_significant"

_PLAIN_DIMS = {"group", "other_model", "metric"}  # of compare, pairwise and scatter_fit


def summary(result: xr.Dataset | xr.DataArray, *, by: str | Sequence[str] | None = None) -> Summary:
    """Turn a result into a table, with the mean and spread over ensembles that are repeats of one another.

    Parameters
    ----------
    result
        What an analysis returned, or a selection from it.
    by
        Coordinates whose values get rows of their own: meta columns, ``"size"``, or ``"ensemble"`` for no
        averaging. ``[]`` averages all the ensembles. By default only repeats are averaged, which are the
        ensembles of one size that a builder such as `subsets` drew from one group of models. Each family,
        recipe, and named or weighted ensemble has its own row. Ensembles given without names are repeats
        if they agree in size and in their members' meta, apart from ``seed``.

    Returns
    -------
    pandas.DataFrame
        A DataFrame with a row for each split, group of ensembles, pooling and any other dimension. A variable
        such as ``nll`` gives the columns ``nll``, its mean, and ``nll_std``, its sample standard deviation
        (divisor n - 1), which is left out if no row has one. The column ``ensembles`` holds n. `to_markdown`,
        `to_latex` and `as_text` write each pair as ``mean ± spread``.

    Notes
    -----
    One NaN makes the mean NaN. A variable that lacks a dimension is repeated along it. One that has no
    place in the table's rows, such as a value for each model, is left out. Text is kept where the
    ensembles agree, and is ``mixed`` elsewhere. Ensembles that share members vary less than
    independent ones would, so the spread is not a standard error.

    P-values are not averaged: over several ensembles, ``share_significant`` is the share below 0.05. The
    bins and the fractions of `curves` get separate rows. The results of `compare`, `pairwise`,
    `scatter_fit`, `contributions`, `frontier` and `leaderboard` have no ensembles to average, and give their
    own rows: those of a leaderboard by rank. `inspect` gives its examples, the worst first, and `confusion`
    its ten most confused pairs.

    `to_markdown`, `to_latex` and `as_text` take `digits=4`. The first two escape names, may be given a path,
    and mark the table unless `marks=False`. LaTeX needs the package `booktabs`. An arrow shows which way a
    metric is better. Bold is the best of the rows shown, within each split and each value of a breakdown, and
    any equal to it as printed; that is no test. In a leaderboard, bold is the leader, whichever rows are
    shown, and the rows tied with it are underlined.

    The table's `note` gives the settings: the weights, groups, folds and correction that were used, a
    decomposition's family rule, and that `f1` is the macro F1. Markdown ends with it, and with what the marks
    mean. LaTeX makes a caption of both; with no settings it gives a bare `tabular`, unless `caption=True`. A
    table keeps all this when it is sorted, filtered, sliced, rounded or renamed. What is computed from it,
    such as `1 - table`, is a plain DataFrame.
    """
    dataset = _as_dataset(result)
    if is_inspection(dataset):
        _check_no_groups(by)
        return inspection_table(dataset)
    if is_confusion(dataset):
        dataset = whole_confusion(dataset)
        return _without_empty_spreads(confusion_table(dataset, *_groups(dataset, by)), dataset)
    if is_leaderboard(dataset):
        dataset = dataset if "group" in dataset.dims else dataset.expand_dims("group")
        return _with_notes(leaderboard_table(_own_rows(dataset, by), dataset), dataset)
    if is_frontier(dataset):
        dataset = dataset if "budget" in dataset.dims else dataset.expand_dims("budget")
        return _with_notes(frontier_table(_own_rows(dataset, by), dataset), dataset)
    if is_contributions(dataset):
        return _with_notes(contributions_table(_own_rows(dataset, by), dataset), dataset)
    metrics = metrics_in(dataset)
    if "ensemble" not in dataset.coords and _PLAIN_DIMS & set(dataset.dims):
        table, meaning = _own_rows(dataset, by), Meaning()
    else:
        _check_ensembles(dataset)
        _check_columns(dataset)
        keys, group_of = _groups(dataset, by)
        if "p_value" in dataset and "p_value" not in metrics and len(keys) < len(group_of):
            p_value = dataset["p_value"]
            significant = (p_value < LEVEL).where(p_value >= 0)
            dataset = dataset.drop_vars("p_value").assign({SIGNIFICANT: significant})
        shapes = [dims for dims in widest_shapes(dataset) if "ensemble" in dims]
        table = _stacked([_averaged(dataset, dims, keys, group_of) for dims in shapes])
        higher = {name: each.higher_is_better for name, each in metrics.items()}
        meaning = Meaning(
            higher_is_better={name: each for name, each in higher.items() if each is not None},
            rivals=(*keys.columns, "pooling"),
            labels=tuple(table.index.names),
        )
    table = Summary(table.drop(columns=SPREAD.format(SIGNIFICANT), errors="ignore"))
    table.attrs, table._meaning = dict(dataset.attrs), meaning
    return _with_notes(_without_empty_spreads(table, dataset), dataset)


def _without_empty_spreads(table: Summary, dataset: xr.Dataset) -> Summary:
    for name in map(SPREAD.format, dataset.data_vars):
        if name in table and name not in dataset and table[name].isna().all():
            del table[name]
    return table


def _with_notes(table: Summary, dataset: xr.Dataset) -> Summary:
    metrics = metrics_in(dataset)
    if (is_leaderboard(dataset) or is_frontier(dataset)) and SCORE in metrics:
        metrics = {dataset.attrs.get("metric", SCORE): metrics[SCORE]}
    if _has_macro_f1(dataset) and ("f1" not in metrics or metrics["f1"].label == METRICS["f1"].label):
        table.attrs["f1"] = "macro"
    for values in dataset.data_vars.values():  # a lone variable has lost the attributes of its result
        if "positive_class" in values.attrs:
            table.attrs["positive_class"] = values.attrs["positive_class"]
    if directions := {name: metric.direction for name, metric in metrics.items() if metric.direction}:
        table.attrs[DIRECTIONS] = directions
    return table


def _has_macro_f1(dataset: xr.Dataset) -> bool:
    """As a variable, or as the metric of some rows. Broken down by class, it is each class's own."""
    names = [
        *dataset.data_vars,
        *np.ravel(dataset.coords.get("metric", [])),
        *map(dataset.attrs.get, ("x", "metric")),
    ]
    return "f1" in names and "class" not in dataset.coords


def widest_shapes(result: xr.Dataset) -> list[tuple[Hashable, ...]]:
    """The variables' sets of dimensions that are part of no other, those with ensembles first.

    Each can be the rows of a table. Two together would give a cross product that means nothing.
    """
    shapes = {frozenset(variable.dims): variable.dims for variable in result.data_vars.values()}
    widest = [dims for own, dims in shapes.items() if not any(own < other for other in shapes)]
    widest.sort(key=lambda dims: "ensemble" not in dims)
    return [tuple(sorted(dims, key=_row_rank)) for dims in widest]


def _as_dataset(result: xr.Dataset | xr.DataArray) -> xr.Dataset:
    if isinstance(result, xr.DataArray):
        return result.to_dataset(name=result.name or "value")
    if not isinstance(result, xr.Dataset):
        raise ValueError(
            f"summary takes the result of an analysis such as evaluate, not a {type(result).__name__}."
        )
    return result


def _check_ensembles(result: xr.Dataset) -> None:
    if "ensemble" in result.coords and "ensemble" not in result.dims:
        raise ValueError("This result is one selected ensemble. Select with a list: .sel(ensemble=[name]).")
    if not any("ensemble" in variable.dims and variable.size for variable in result.data_vars.values()):
        advice = "Its to_dataframe() gives it as a table." if result.dims else "Print it as it is."
        raise ValueError(f"This result has no ensembles to average over. {advice}")


def _check_columns(result: xr.Dataset) -> None:
    """A metric is named by its user, and must not be overwritten by a column that the table adds."""
    added = {COUNT, *map(SPREAD.format, result.data_vars)}
    if taken := [name for name in result.data_vars if name in added]:
        raise ValueError(
            f"The table needs the name {taken[0]!r} for a column of its own. Give that variable another, "
            f"with result.rename({{{taken[0]!r}: ...}})."
        )


def _check_no_groups(by: str | Sequence[str] | None) -> None:
    if by:
        raise ValueError(
            f"This result has no ensembles to group, so leave out {option('by')}. compare and "
            "leaderboard take their own."
        )


def _own_rows(dataset: xr.Dataset, by: str | Sequence[str] | None) -> pd.DataFrame:
    _check_no_groups(by)
    dims = widest_shapes(dataset)[0]
    return dataset.to_dataframe(dim_order=dims)[list(dataset.data_vars)]


def _averaged(
    dataset: xr.Dataset, dims: tuple[Hashable, ...], keys: pd.DataFrame, group_of: np.ndarray
) -> pd.DataFrame:
    """The variables that lie within `dims`, with groups in place of ensembles."""
    columns: dict[Hashable, xr.Variable] = {}
    for name, values in dataset.data_vars.items():
        if set(values.dims) <= set(dims):
            varies = "ensemble" in values.dims
            columns |= (
                _statistics(str(name), values.variable, group_of) if varies else {name: values.variable}
            )
    columns[COUNT] = xr.Variable("ensemble", np.bincount(group_of))

    shape = {dim: len(keys) if dim == "ensemble" else dataset.sizes[dim] for dim in dims}
    cells = {name: column.set_dims(shape).values.ravel() for name, column in columns.items()}
    return pd.DataFrame(cells, index=_row_index(dataset, keys, shape))


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """One table under another. A row label that a table lacks is empty text there."""
    if len(tables) == 1:
        return tables[0]
    labels = pd.concat(table.index.to_frame(index=False).astype(object) for table in tables).fillna("")
    levels = {name: pd.factorize(values) for name, values in labels.items()}
    codes, values = zip(*levels.values(), strict=True)
    rows = pd.concat(tables, ignore_index=True).set_axis(pd.MultiIndex(values, codes, names=list(levels)))
    return rows[[*rows.columns.drop(COUNT), COUNT]]


def _groups(dataset: xr.Dataset, by: str | Sequence[str] | None) -> tuple[pd.DataFrame, np.ndarray]:
    """The values of `by` for each group, in order of first appearance, and the group of each ensemble."""
    if by is None:
        values = repeat_keys(dataset)
    elif isinstance(by, list | tuple) and not by:
        values = pd.DataFrame()
    else:
        known = [str(name) for name, coord in dataset.coords.items() if coord.dims == ("ensemble",)]
        values = pd.DataFrame({name: dataset[name].values for name in checked_names("column", by, known)})
    if values.empty:
        return pd.DataFrame(index=[0]), np.zeros(dataset.sizes["ensemble"], np.int64)
    codes = np.column_stack([_numbered(values[name])[0] for name in values])
    _, firsts, group_of = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    return values.iloc[firsts], group_of.ravel()


def _numbered(values: pd.Series | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Through an array: for a Series, pandas swaps the warning filters, which is unsafe in threads."""
    return pd.factorize(np.asarray(values), use_na_sentinel=False)


def _row_rank(dim: Hashable) -> int:
    return {"split": 0, "ensemble": 1, "pooling": 2}.get(str(dim), 3)


def _statistics(name: str, variable: xr.Variable, group_of: np.ndarray) -> dict[Hashable, xr.Variable]:
    """One variable's columns, with groups in place of ensembles."""
    variable = variable.transpose(..., "ensemble")
    values = variable.values[..., np.argsort(group_of, kind="stable")]
    counts = np.bincount(group_of)
    starts = np.cumsum(counts) - counts
    if values.dtype.kind not in "biuf":
        agree = np.logical_and.reduceat(values == values[..., np.repeat(starts, counts)], starts, axis=-1)
        return {name: xr.Variable(variable.dims, np.where(agree, values[..., starts], MIXED))}
    with np.errstate(invalid="ignore"):  # one ensemble has no spread
        mean = np.add.reduceat(values, starts, axis=-1, dtype=np.float64) / counts
        squares = np.add.reduceat((values - np.repeat(mean, counts, axis=-1)) ** 2, starts, axis=-1)
        spread = np.sqrt(squares / (counts - 1))
    return {name: xr.Variable(variable.dims, mean), SPREAD.format(name): xr.Variable(variable.dims, spread)}


def _row_index(dataset: xr.Dataset, keys: pd.DataFrame, shape: dict[Hashable, int]) -> pd.Index:
    """Row labels whose levels keep the result's order, so that `.loc` needs no sorting."""
    names, levels, codes = [], [], []
    for dim, positions in zip(shape, np.indices(list(shape.values())), strict=True):
        labels = keys if dim == "ensemble" else {dim: dataset[dim].values}
        for name, values in labels.items():
            numbers, level = _numbered(values)
            names.append(name)
            levels.append(level)
            codes.append(numbers[positions.ravel()])
    if not names:
        return pd.RangeIndex(1)
    index = pd.MultiIndex(levels=levels, codes=codes, names=names)
    return index if len(names) > 1 else index.get_level_values(0)
