"""The tables of `inspect` and `confusion`."""

from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag.analysis.tables.text import SPREAD, Summary
from ensemble_diag.store.records import ID_NAME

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
