"""`summary`, which turns the result of any analysis into a table. `table_text` formats and exports it."""

from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import checked_names, option
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.metric_names import described, metrics_in
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.table_text import (
    COUNT,
    DIRECTIONS,
    SCORE,
    SPREAD,
    Summary,
    TableSemantics,
    standings,
    summary_of,
)
from ensemble_diag.ensembles.resolved import MIXED, repeat_keys
from ensemble_diag.records import ID_NAME

SIGNIFICANT = "share_significant"

_PLAIN_DIMS = {"group", "other_model", "metric"}  # Those of compare, pairwise and scatter_fit.


def summary(result: xr.Dataset | xr.DataArray, *, by: str | Sequence[str] | None = None) -> Summary:
    """Turn a result into a table, with the mean and standard deviation over repeated ensembles.

    Parameters
    ----------
    result
        The result of an analysis, or a selection from it.
    by
        Coordinates whose values get rows of their own: meta columns, ``"size"``, or ``"ensemble"`` for no
        averaging. ``[]`` averages all the ensembles. By default only repeats are averaged, which are the
        ensembles of one size that a builder such as `subsets` drew from one group of models. Each family,
        recipe, and named or weighted ensemble has its own row. Ensembles given without names are repeats
        if they agree in size and in their members' meta columns, apart from ``seed``.

    Returns
    -------
    pandas.DataFrame
        A row for each split, group of ensembles, pooling and any other dimension. A variable such as ``nll``
        gives the column ``nll`` for its mean, and ``nll_std`` for its sample standard deviation (divisor
        n - 1) if any row has one. The column ``ensembles`` holds n.

    Notes
    -----
    **Averaging.** One NaN makes the mean NaN. A variable that lacks a dimension is repeated along it, and one
    that does not fit the table's rows, such as a value for each model, is left out. Text is kept where the
    ensembles agree, and is ``mixed`` elsewhere. P-values are not averaged: over several ensembles,
    ``share_significant`` is the share below 0.05. Ensembles that share members vary less than independent
    ones would, so the standard deviation is not a standard error.

    **Other results.** The results of `compare`, `pairwise`, `scatter_fit`, `contributions`, `frontier` and
    `leaderboard` have no ensembles to average and keep their own rows, which a leaderboard sorts by rank.
    `inspect` gives its examples with the worst first, and `confusion` gives its ten most confused pairs. The
    bins and the fractions of `curves` get separate rows.

    **Export.** The table's methods ``as_text``, ``to_markdown`` and ``to_latex`` write ``mean ± standard
    deviation`` with ``digits=4`` decimals. The last two escape names, accept a path, and mark the table
    unless ``marks=False``. An arrow shows which direction of a metric is better. Bold marks the best of the
    rows shown, and any equal to it as printed, within each split and each value of a breakdown. This is not a
    significance test. In a leaderboard, bold marks the leader, whichever rows are shown, and the rows that
    tie with it are underlined.

    **Notes.** The table's ``note`` gives the settings behind the numbers, such as the weights, groups, folds
    and correction. Markdown ends with this note and the meaning of the marks. A table keeps its marks and its
    note when it is sorted, filtered, sliced, rounded or renamed. A table that is computed from it, such as
    ``1 - table``, is a plain DataFrame.

    **LaTeX** needs the package ``booktabs``. A table that has settings or standard deviations gets a caption
    that explains them. Any other is a bare ``tabular``, unless ``caption=True``. A table that is too wide for
    the standard ``article`` page gets a smaller font or is cut into parts that repeat the row labels, and one
    that is too long is continued. Pass ``column_format=`` or ``longtable=True`` to lay it out yourself.

    Examples
    --------
    >>> store = ed.demo_store().sel(loss="erm", split="test")
    >>> scores = ed.evaluate(store, ed.ensembles.subsets(store, 4), metrics="nll")
    >>> ed.summary(scores).as_text(digits=3).loc[("test", "prob"), "nll"]
    '0.384 ± 0.001'
    """
    dataset = _as_dataset(result)
    if _is_inspection(dataset):
        _check_no_groups(by)
        return _inspection_table(dataset)
    if _is_confusion(dataset):
        dataset = _with_dim(dataset, "ensemble")
        return _without_empty_spreads(_confusion_table(dataset, *_groups(dataset, by)), dataset)
    if _is_leaderboard(dataset):
        table = _leaderboard_table(_own_rows(_with_dim(dataset, "group"), by), dataset)
    elif _is_frontier(dataset):
        table = _frontier_table(dataset, by)
    elif _is_contributions(dataset):
        table = _contributions_table(_own_rows(dataset, by), dataset)
    elif "ensemble" not in dataset.coords and _PLAIN_DIMS & set(dataset.dims):
        meaning = TableSemantics(has_interval="ci_low" in dataset)
        table = _without_empty_spreads(summary_of(_own_rows(dataset, by), dataset.attrs, meaning), dataset)
    else:
        table = _without_empty_spreads(_ensembles_table(dataset, by), dataset)
    return _with_notes(table, dataset)


def _ensembles_table(dataset: xr.Dataset, by: str | Sequence[str] | None) -> Summary:
    """Average a result over each group of its ensembles."""
    _check_ensembles(dataset)
    _check_columns(dataset)
    metrics = metrics_in(dataset)
    keys, group_of = _groups(dataset, by)
    if "p_value" in dataset and "p_value" not in metrics and len(keys) < len(group_of):
        significant = (dataset["p_value"] < LEVEL).where(dataset["p_value"] >= 0)
        dataset = dataset.drop_vars("p_value").assign({SIGNIFICANT: significant})
    shapes = [dims for dims in widest_shapes(dataset) if "ensemble" in dims]
    rows = _stacked([_averaged(dataset, dims, keys, group_of) for dims in shapes])
    higher = {name: each.higher_is_better for name, each in metrics.items()}
    meaning = TableSemantics(
        higher_is_better={name: each for name, each in higher.items() if each is not None},
        rivals=(*keys.columns, "pooling"),
        labels=tuple(rows.index.names),
    )
    return summary_of(rows.drop(columns=SPREAD.format(SIGNIFICANT), errors="ignore"), dataset.attrs, meaning)


def _with_dim(result: xr.Dataset, dim: str) -> xr.Dataset:
    """Restore a dimension that `.sel` has dropped."""
    return result if dim in result.dims else result.expand_dims(dim)


def _without_empty_spreads(table: Summary, dataset: xr.Dataset) -> Summary:
    for name in map(SPREAD.format, dataset.data_vars):
        if name in table and name not in dataset and table[name].isna().all():
            del table[name]
    return table


def _with_notes(table: Summary, dataset: xr.Dataset) -> Summary:
    """Record what the table's note must say about the macro F1, the positive class and users' metrics."""
    metrics = metrics_in(dataset)
    if (_is_leaderboard(dataset) or _is_frontier(dataset)) and SCORE in metrics:
        metrics = {dataset.attrs.get("metric", SCORE): metrics[SCORE]}
    if _has_macro_f1(dataset) and ("f1" not in metrics or metrics["f1"].label == METRICS["f1"].label):
        table.attrs["f1"] = "macro"
    for values in dataset.data_vars.values():  # A single variable lacks its result's attributes.
        if "positive_class" in values.attrs:
            table.attrs["positive_class"] = values.attrs["positive_class"]
    if directions := {name: metric.direction for name, metric in metrics.items() if metric.direction}:
        table.attrs[DIRECTIONS] = directions
    return table


def _has_macro_f1(dataset: xr.Dataset) -> bool:
    """Tell whether the result holds the macro F1. Broken down by class, `f1` is each class's own."""
    names = [
        *dataset.data_vars,
        *np.ravel(dataset.coords.get("metric", [])),
        *map(dataset.attrs.get, ("x", "metric")),
    ]
    return "f1" in names and "class" not in dataset.coords


def widest_shapes(result: xr.Dataset) -> list[tuple[Hashable, ...]]:
    """List the variables' sets of dimensions that no other set contains, those with ensembles first.

    Each set can index the rows of a table. Combining two would give a meaningless cross product.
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
    """Refuse a user's metric whose name is that of a column that the table adds."""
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
    """Flatten a result that has no ensembles to average."""
    _check_no_groups(by)
    dims = widest_shapes(dataset)[0]
    return dataset.to_dataframe(dim_order=dims)[list(dataset.data_vars)]


def _averaged(
    dataset: xr.Dataset, dims: tuple[Hashable, ...], keys: pd.DataFrame, group_of: np.ndarray
) -> pd.DataFrame:
    """Average the variables whose dimensions are among `dims` over each group of ensembles."""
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
    """Concatenate tables. A row label that one of them lacks is empty text there."""
    if len(tables) == 1:
        return tables[0]
    labels = pd.concat(table.index.to_frame(index=False).astype(object) for table in tables).fillna("")
    levels = {name: pd.factorize(values) for name, values in labels.items()}
    codes, values = zip(*levels.values(), strict=True)
    rows = pd.concat(tables, ignore_index=True).set_axis(pd.MultiIndex(values, codes, names=list(levels)))
    return rows[[*rows.columns.drop(COUNT), COUNT]]


def _groups(dataset: xr.Dataset, by: str | Sequence[str] | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the values of `by` for each group, in order of appearance, and the group of each ensemble."""
    if by is None:
        values = repeat_keys(dataset)
    elif isinstance(by, list | tuple) and not by:
        values = pd.DataFrame()
    else:
        known = [str(name) for name, coord in dataset.coords.items() if coord.dims == ("ensemble",)]
        values = pd.DataFrame({name: dataset[name].values for name in checked_names("column", by, known)})
    if values.empty:
        return pd.DataFrame(index=[0]), np.zeros(dataset.sizes["ensemble"], np.int64)
    codes = np.column_stack([_factorize(values[name])[0] for name in values])
    _, firsts, group_of = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    return values.iloc[firsts], group_of.ravel()


def _factorize(values: pd.Series | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factorize as an array. For a Series, pandas changes the warning filters, which is unsafe in threads."""
    return pd.factorize(np.asarray(values), use_na_sentinel=False)


def _row_rank(dim: Hashable) -> int:
    return {"split": 0, "ensemble": 1, "pooling": 2}.get(str(dim), 3)


def _statistics(name: str, variable: xr.Variable, group_of: np.ndarray) -> dict[Hashable, xr.Variable]:
    """Return a variable's mean and standard deviation over each group, or the text that a group shares."""
    variable = variable.transpose(..., "ensemble")
    values = variable.values[..., np.argsort(group_of, kind="stable")]
    counts = np.bincount(group_of)
    starts = np.cumsum(counts) - counts
    if values.dtype.kind not in "biuf":
        agree = np.logical_and.reduceat(values == values[..., np.repeat(starts, counts)], starts, axis=-1)
        return {name: xr.Variable(variable.dims, np.where(agree, values[..., starts], MIXED))}
    with np.errstate(invalid="ignore"):  # A single ensemble has no standard deviation.
        mean = np.add.reduceat(values, starts, axis=-1, dtype=np.float64) / counts
        squares = np.add.reduceat((values - np.repeat(mean, counts, axis=-1)) ** 2, starts, axis=-1)
        spread = np.sqrt(squares / (counts - 1))
    return {name: xr.Variable(variable.dims, mean), SPREAD.format(name): xr.Variable(variable.dims, spread)}


def _row_index(dataset: xr.Dataset, keys: pd.DataFrame, shape: dict[Hashable, int]) -> pd.Index:
    """Build row labels whose levels keep the result's order, so that `.loc` needs no sorting."""
    names, levels, codes = [], [], []
    for dim, positions in zip(shape, np.indices(list(shape.values())), strict=True):
        labels = keys if dim == "ensemble" else {dim: dataset[dim].values}
        for name, values in labels.items():
            numbers, level = _factorize(values)
            names.append(name)
            levels.append(level)
            codes.append(numbers[positions.ravel()])
    if not names:
        return pd.RangeIndex(1)
    index = pd.MultiIndex(levels=levels, codes=codes, names=names)
    return index if len(names) > 1 else index.get_level_values(0)


# The tables of `leaderboard`, `contributions` and `frontier`.

_CASCADE_COLUMNS = {
    f"cascade_{name}": name for name in ("cost", SCORE, "ci_low", "ci_high", "difference", "p_value", "tied")
}
_CASCADES = (
    "A cascade is the best blend after with_cascade, where at most the stated share of predictions may "
    "change. Its cost is the mean over examples."
)
_CONTRIBUTION = (
    "leave_one_out is what {} loses without the model, so a positive value means that the model helps."
)


def _is_leaderboard(result: xr.Dataset) -> bool:
    return {SCORE, "rank", "tied"} <= set(result.data_vars) and "group" in result.coords


def _is_contributions(result: xr.Dataset) -> bool:
    return bool({"leave_one_out", "shapley"} & set(result.data_vars)) and "model" in result.dims


def _is_frontier(result: xr.Dataset) -> bool:
    return "budget" in result.coords and "ensemble" not in result.coords and SCORE in result.data_vars


def _leaderboard_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    """Sort each split's rows by rank, with those that have no score last."""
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
    higher = described(result.attrs.get("metric", SCORE), result[SCORE].attrs).higher_is_better
    meaning = TableSemantics(
        higher_is_better={} if higher is None else {SCORE: higher},
        labels=tuple(rows.index.names),
        board=rows[[SCORE]].assign(mark=standings(rows["rank"], rows["tied"])),
        has_interval=True,
    )
    return summary_of(rows[["rank", *rows.columns.drop("rank")]], result.attrs | {"ranking": note}, meaning)


def cascades_of(frontier: xr.Dataset) -> pd.DataFrame:
    """Tabulate by max_change those of a frontier's cascades that save anything, under the blends' columns."""
    if not {*_CASCADE_COLUMNS, "cost", "n_models"} <= set(frontier) or "budget" not in frontier.dims:
        return pd.DataFrame()
    best = frontier.isel(budget=frontier["budget"] == frontier.attrs.get("best"))
    if best["n_models"].sum() < 2:
        return pd.DataFrame()
    rows = _with_dim(frontier[list(_CASCADE_COLUMNS)], "max_change").to_dataframe()
    rows = rows.rename(columns=_CASCADE_COLUMNS).assign(n_models=best["n_models"].item())
    return rows[rows["cost"] < best["cost"].item() * (1 - 1e-9)]


def _frontier_table(result: xr.Dataset, by: str | Sequence[str] | None) -> Summary:
    """Tabulate a frontier's blends and then its cascades. Recipes are too long for a cell."""
    blends = result.drop_vars([*_CASCADE_COLUMNS, "max_change"], errors="ignore")
    rows, attrs = _own_rows(_with_dim(blends, "budget"), by), result.attrs
    if len(cascades := cascades_of(result)):
        cascades = cascades.filter(rows.columns).rename(index=lambda share: f"cascade {100 * share:g}%")
        rows = pd.concat([rows, cascades]).rename_axis("budget")
        attrs = attrs | {"cascades": _CASCADES}
    unit = attrs.get("cost", "cost")  # Costs that were given as plain numbers have no unit.
    attrs = attrs | ({} if unit == "cost" else {"cost_unit": unit})
    higher = described(attrs.get("metric", SCORE), result[SCORE].attrs).higher_is_better
    board = None
    if "tied" in rows:
        is_best = pd.Series(rows.index == attrs.get("best"), rows.index)
        board = rows[[SCORE]].assign(mark=standings(is_best, rows["tied"]))
    meaning = TableSemantics(
        higher_is_better={} if higher is None or board is None else {SCORE: higher},
        labels=tuple(rows.index.names),
        board=board,
        has_interval=True,
    )
    return summary_of(rows.drop(columns="recipe", errors="ignore"), attrs, meaning)


def _contributions_table(rows: pd.DataFrame, result: xr.Dataset) -> Summary:
    note = _CONTRIBUTION.format(result.attrs.get("baseline", "the ensemble"))
    return summary_of(rows, result.attrs | {"contribution": note}, TableSemantics(has_interval=True))


# The tables of `inspect` and `confusion`.

_MOST_PAIRS = 10

_CONFUSION_DIMS = ("split", "ensemble", "pooling", "class", "predicted")


def _is_inspection(result: xr.Dataset) -> bool:
    return "prediction" in result.data_vars and set(result.dims) == {"example"}


def _is_confusion(result: xr.Dataset) -> bool:
    return "count" in result.data_vars and {"class", "predicted"} <= set(result.dims)


def _inspection_table(result: xr.Dataset) -> Summary:
    """List examples by id, with the highest loss first, or without labels the lowest confidence."""
    rows, heading = result.to_dataframe(), result["example"].attrs.get(ID_NAME)
    if heading in rows and np.array_equal(rows[heading], rows.index):
        del rows[heading]
    rows = rows[[*result.data_vars, *rows.columns.drop(list(result.data_vars))]]
    if heading and heading not in rows:
        rows = rows.rename_axis(heading)
    if order := next((name for name in ("loss", "confidence") if name in rows), None):
        rows = rows.sort_values(order, ascending=order != "loss", kind="stable")
    return summary_of(rows, result.attrs)


def confused_pairs(counts: np.ndarray, classes: np.ndarray, predicted: np.ndarray, most: int) -> np.ndarray:
    """Return the rows and columns of the largest cells that hold mistakes, with the largest first."""
    mistakes = np.where(np.equal.outer(classes.astype(str), predicted.astype(str)), 0, counts).ravel()
    cells = np.flatnonzero(mistakes > 0)
    return np.array(np.divmod(cells[np.argsort(-mistakes[cells], kind="stable")[:most]], len(predicted)))


def has_every_prediction(count: xr.DataArray) -> bool:
    """Tell whether all predicted classes are present, so that each row sums to its class's size."""
    return count.sizes["predicted"] == count.attrs.get("n_classes", count.sizes["predicted"])


def _confusion_table(result: xr.Dataset, keys: pd.DataFrame, group_of: np.ndarray) -> Summary:
    """List the most confused pairs of classes for each split, group of ensembles and pooling."""
    absent = [dim for dim in _CONFUSION_DIMS if dim not in result.coords]
    count = result["count"]
    count = count.expand_dims([dim for dim in _CONFUSION_DIMS if dim not in count.dims])
    count = count.transpose(*_CONFUSION_DIMS)
    splits, _, poolings, classes, predicted = (count[dim].values for dim in _CONFUSION_DIMS)
    rows = []
    for split, group, pooling in product(range(len(splits)), range(len(keys)), range(len(poolings))):
        own = count.values[split, group_of == group, pooling]
        mean, labels = own.mean(0), (splits[split], *keys.iloc[[group]].astype(object).to_numpy()[0])
        for row, column in confused_pairs(mean, classes, predicted, _MOST_PAIRS).T:
            spread = own[:, row, column].std(ddof=1) if len(own) > 1 else np.nan
            values = mean[row, column], spread, mean[row, column] / mean[row].sum(), len(own)
            rows.append((*labels, poolings[pooling], classes[row], predicted[column], *values))
    index = ["split", *keys.columns, "pooling", "class", "predicted"]
    found = pd.DataFrame(rows, columns=[*index, "count", SPREAD.format("count"), "share", "ensembles"])
    found = found.set_index(index).droplevel([dim for dim in absent if dim in ("split", "pooling")])
    found = found if has_every_prediction(count) else found.drop(columns="share")
    return summary_of(found, result.attrs | {"pairs": _MOST_PAIRS})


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
