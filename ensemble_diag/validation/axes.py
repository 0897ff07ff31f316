"""Apply the option `axes=`, and detect arrays whose axes are not in the assumed order."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option, warn
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.detection import ENOUGH_ROWS, sums_to_one


def axis_names(axes: str | Sequence[str] | None) -> list[str]:
    """Parse and check the option. The list is empty if the option was not given."""
    if axes is None:
        return []
    names = re.findall(r"\w+", axes) if isinstance(axes, str) else list(axes)
    unique = set(names)
    known = unique <= {"model", "batch", "example", "class"} and not {"model", "batch"} <= unique
    if not known or "example" not in unique or len(unique) < len(names):
        raise ValueError(
            f"{option('axes')} names each axis of the scores once, in order, as in 'model,example,class', "
            f"'example,model' or 'batch,example,class'. It cannot be {axes!r}."
        )
    return names


def check_axes(shape: tuple[int, ...], axes: list[str], where: str) -> None:
    """Require one name for each axis of an array, if any are named."""
    if axes and len(axes) != len(shape):
        raise ValueError(f"{where} has shape {shape}, but {option('axes')} names {len(axes)} axes.")


def by_example(values: np.ndarray, axes: list[str], where: str) -> np.ndarray:
    """Rearrange one model's part of an array with these axes to (example, class)."""
    if not axes:
        return values
    kept = [axis for axis in axes if axis != "model"]
    check_axes(values.shape, kept, where)
    values = values.transpose([kept.index(axis) for axis in ("batch", "example", "class") if axis in kept])
    return values.reshape(-1, *values.shape[2:]) if "batch" in kept else values


def check_models_come_first(stack: Any, labels: Any, *, named: bool) -> None:
    """Refuse, or warn of, an array that does not look like (model, example, class).

    `named` is true if the caller listed the models, which confirms their number.
    """
    shape = tuple(getattr(stack, "shape", ()))
    if len(shape) != 3 or not min(shape) or hasattr(stack, "dims"):
        return
    start = f"The logits have shape {shape}, which is read as (model, example, class)"
    n_labels = len(labels) if hasattr(labels, "__len__") else None
    if n_labels != shape[1] and n_labels in shape:
        raise ValueError(f"{start}, but there are {n_labels:,} labels. {_axes_advice()}")
    for axis in (0, 1):
        corner = as_array(stack[:, :8, :8] if axis == 0 else stack[:8, :, :8], "The logits")
        if corner.dtype.kind != "f" or min(corner.shape) < 2 or corner.min() < 0 or not np.ptp(corner):
            continue
        along_last = sums_to_one(as_array(stack[:8, :8], "The logits")).all()
        if sums_to_one(np.moveaxis(corner, axis, -1)).all() and not along_last:
            raise ValueError(f"{start}, but they sum to 1 along axis {axis}, as classes do. {_axes_advice()}")
    if labels is None and not named and shape[0] >= ENOUGH_ROWS and shape[0] > shape[1]:
        warn(
            f"{start}: more models than examples. {_axes_advice()} If that reading is right, say so with "
            f"{option('axes', 'model,example,class')}."
        )


def check_columns_are_classes(values: np.ndarray, labels: Any, owner: str, *, logits: bool) -> None:
    """Refuse columns that all rise with the same one of two labels, as the columns of models would.

    With two classes, one column falls as the other rises. A row of logits can be shifted by any constant, so
    scores that were declared to be `logits` get only a warning.
    """
    labels = as_array(labels, f"The labels of {owner}").ravel()
    if values.shape[1] < 2 or len(labels) != len(values) or len(values) < ENOUGH_ROWS:
        return
    step = max(len(values) // 20_000, 1)
    codes, distinct = pd.factorize(labels[::step])
    if len(distinct) != 2 or values.shape[1] > 1000 or not np.isfinite(sample := values[::step]).all():
        return
    sample = sample.astype(np.float64)
    z_scores = _separation(sample, codes == 1)
    together = _separation(sample.mean(axis=1, keepdims=True), codes == 1).item()
    z_scores, together = z_scores * np.sign(together), abs(together)
    # A row's shift may follow its label too, but then a difference of two columns tells the classes better.
    apart = abs(
        _separation(sample[:, [z_scores.argmax()]] - sample[:, [z_scores.argmin()]], codes == 1).item()
    )
    if together > 4 and z_scores.min() > -2 and np.median(z_scores) > 3 and together > apart:
        doubt = (
            f"The scores of {owner} have {values.shape[1]:,} columns, which all rise with the same one of "
            "two labels, as if each were a model. If so, give the array to from_arrays or from_files with "
            f"{option('axes', 'example,model')}. If each is a class, pass {option('axes', 'example,class')}."
        )
        if not logits:
            raise ValueError(doubt)
        warn(doubt)


def _separation(columns: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the difference in each column's mean between two groups of rows, in standard errors."""
    error = columns.std(axis=0) * np.sqrt(1 / second.sum() + 1 / (~second).sum())
    return (columns[second].mean(axis=0) - columns[~second].mean(axis=0)) / np.maximum(error, 1e-12)


def transposed_advice() -> str:
    """Return a sentence to append to an error about scores that may be transposed."""
    return f" If each row is a class, pass {option('axes', 'class,example')}."


def _axes_advice() -> str:
    return (
        f"Name the axes in order, as in {option('axes', 'example,class,model')}, "
        f"{option('axes', 'example,model,class')} or {option('axes', 'model,class,example')}."
    )
