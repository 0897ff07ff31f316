"""Results as the tables of a paper: a mean and a spread over ensembles."""

from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import checked_names, option
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.metric_names import described, metrics_in
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.table_text import DIRECTIONS, SCORE, SPREAD, Summary, TableSemantics, standings
from ensemble_diag.ensembles.resolved import MIXED, repeat_keys
from ensemble_diag.records import ID_NAME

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
        dataset = (dataset if "group" in dataset.dims else dataset.expand_dims("group")).transpose(
            ..., "group"
        )
        return _with_notes(leaderboard_table(_own_rows(dataset, by), dataset), dataset)
    if is_frontier(dataset):
        dataset = dataset if "budget" in dataset.dims else dataset.expand_dims("budget")
        return _with_notes(frontier_table(_own_rows(dataset, by), dataset), dataset)
    if is_contributions(dataset):
        return _with_notes(contributions_table(_own_rows(dataset, by), dataset), dataset)
    metrics = metrics_in(dataset)
    if "ensemble" not in dataset.coords and _PLAIN_DIMS & set(dataset.dims):
        table, meaning = _own_rows(dataset, by), TableSemantics()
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
        meaning = TableSemantics(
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


# The tables of `leaderboard`, `contributions` and `frontier`.

_CONTRIBUTION = "Positive helps. leave_one_out is what {} loses without the model."


def is_leaderboard(result: xr.Dataset) -> bool:
    return {SCORE, "rank", "tied"} <= set(result.data_vars) and "group" in result.coords


def is_contributions(result: xr.Dataset) -> bool:
    return bool({"leave_one_out", "shapley"} & set(result.data_vars)) and "model" in result.dims


def is_frontier(result: xr.Dataset) -> bool:
    return "budget" in result.coords and "ensemble" not in result.coords and SCORE in result.data_vars


def leaderboard_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    """Each split's rows by rank. Those without a score come last."""
    boards = np.arange(len(rows)) // result.sizes["group"]  # One for each split and value of a breakdown.
    rows = rows.iloc[np.lexsort([rows["rank"].to_numpy(), boards])]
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
    table._meaning = TableSemantics(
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
    table._meaning = TableSemantics(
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
    table._meaning = TableSemantics(has_interval=True)
    return table


# The tables of `inspect` and `confusion`.

MOST_PAIRS = 10

_CONFUSION_DIMS = ("split", "ensemble", "pooling", "class", "predicted")


def is_inspection(result: xr.Dataset) -> bool:
    return "prediction" in result.data_vars and set(result.dims) == {"example"}


def is_confusion(result: xr.Dataset) -> bool:
    return "count" in result.data_vars and {"class", "predicted"} <= set(result.dims)


def inspection_table(result: xr.Dataset) -> Summary:
    """By id, with the highest loss first, or else the lowest confidence."""
    rows, heading = result.to_dataframe(), result["example"].attrs.get(ID_NAME)
    if heading in rows and np.array_equal(rows[heading], rows.index):
        del rows[heading]
    rows = rows[[*result.data_vars, *rows.columns.drop(list(result.data_vars))]]
    if heading and heading not in rows:
        rows = rows.rename_axis(heading)
    if order := next((name for name in ("loss", "confidence") if name in rows), None):
        rows = rows.sort_values(order, ascending=order != "loss", kind="stable")
    table = Summary(rows)
    table.attrs = dict(result.attrs)
    return table


def whole_confusion(result: xr.Dataset) -> xr.Dataset:
    """With the dimension of ensembles, if `.sel` has squeezed it."""
    return result if "ensemble" in result.dims else result.expand_dims("ensemble")


def confused_pairs(counts: np.ndarray, classes: np.ndarray, predicted: np.ndarray, most: int) -> np.ndarray:
    """The rows and the columns of the largest cells that hold mistakes, the largest first."""
    mistakes = np.where(np.equal.outer(classes.astype(str), predicted.astype(str)), 0, counts).ravel()
    cells = np.flatnonzero(mistakes > 0)
    return np.array(np.divmod(cells[np.argsort(-mistakes[cells], kind="stable")[:most]], len(predicted)))


def has_every_prediction(count: xr.DataArray) -> bool:
    """Without that, a row's sum is not its class's size."""
    return count.sizes["predicted"] == count.attrs.get("n_classes", count.sizes["predicted"])


def confusion_table(result: xr.Dataset, keys: pd.DataFrame, group_of: np.ndarray) -> Summary:
    """The most confused pairs of each split, group of ensembles and pooling."""
    absent = [dim for dim in _CONFUSION_DIMS if dim not in result.coords]
    count = result["count"]
    count = count.expand_dims([dim for dim in _CONFUSION_DIMS if dim not in count.dims])
    count = count.transpose(*_CONFUSION_DIMS)
    splits, _, poolings, classes, predicted = (count[dim].values for dim in _CONFUSION_DIMS)
    rows = []
    for split, group, pooling in product(range(len(splits)), range(len(keys)), range(len(poolings))):
        own = count.values[split, group_of == group, pooling]
        mean, labels = own.mean(0), (splits[split], *keys.iloc[[group]].astype(object).to_numpy()[0])
        for row, column in confused_pairs(mean, classes, predicted, MOST_PAIRS).T:
            spread = own[:, row, column].std(ddof=1) if len(own) > 1 else np.nan
            values = mean[row, column], spread, mean[row, column] / mean[row].sum(), len(own)
            rows.append((*labels, poolings[pooling], classes[row], predicted[column], *values))
    index = ["split", *keys.columns, "pooling", "class", "predicted"]
    found = pd.DataFrame(rows, columns=[*index, "count", SPREAD.format("count"), "share", "ensembles"])
    found = found.set_index(index).droplevel([dim for dim in absent if dim in ("split", "pooling")])
    table = Summary(found if has_every_prediction(count) else found.drop(columns="share"))
    table.attrs = {**result.attrs, "pairs": MOST_PAIRS}
    return table


def pooled_bins(curves: xr.Dataset, by: Sequence[str]) -> pd.DataFrame:
    """Pool the reliability bins of each group of ensembles, giving confidence, accuracy and mean count.

    Ensembles are weighted by their counts, because most bins are empty for some ensemble.
    """
    count = curves["bin_count"]
    sums = {name: (curves[f"bin_{name}"] * count).where(count != 0, 0) for name in ("confidence", "accuracy")}
    edges = zip(curves["bin_low"].values, curves["bin_high"].values, strict=True)
    totals = xr.Dataset({**sums, "examples": count}).assign_coords(bin=[f"{a:.2f}-{b:.2f}" for a, b in edges])
    means = pd.DataFrame(summary(totals, by=by))
    return means[list(sums)].div(means["examples"], axis=0).assign(examples=means["examples"])
