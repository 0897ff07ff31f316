"""`scatter_fit`: a straight line through the ensembles."""

from typing import Self

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, option
from ensemble_diag.analysis.core.metric_names import check_metric_name
from ensemble_diag.analysis.core.user_metric import Metric
from ensemble_diag.analysis.descriptions import name_of
from ensemble_diag.poolings import Pooling

FIT = ("slope", "intercept", "r2", "mse")


class LineFit:
    """The line of y on x, and the mean squared distance to the identity, over the defined points.

    The points may come in parts. Sums are taken about the first, so that a constant has no spread at all.
    """

    def __init__(self) -> None:
        self._origin, self._sums, self._count = np.zeros(2), np.zeros(6), 0

    def add(self, x: np.ndarray, y: np.ndarray) -> Self:
        defined = np.isfinite(x) & np.isfinite(y)
        x, y = x[defined], y[defined]
        if len(x) and not self._count:
            self._origin = np.array([x[0], y[0]], float)
        u, v = x - self._origin[0], y - self._origin[1]
        self._sums += [terms.sum() for terms in (u, v, u * u, u * v, v * v, (y - x) ** 2)]
        self._count += len(x)
        return self

    def result(self) -> dict[str, float]:
        fit = dict.fromkeys(FIT, np.nan)
        if not self._count:
            return fit
        u, v, uu, uv, vv, fit["mse"] = self._sums / self._count
        variance_x, covariance, variance_y = uu - u * u, uv - u * v, vv - v * v
        if variance_x > 0:
            fit["slope"] = covariance / variance_x
            fit["intercept"] = self._origin[1] + v - fit["slope"] * (self._origin[0] + u)
            if variance_y > 0:
                fit["r2"] = covariance**2 / (variance_x * variance_y)
        return fit


def least_squares(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    return LineFit().add(x, y).result()


def scatter_fit(
    result: xr.Dataset, *, x: str | Pooling | Metric = "prob", y: str | Pooling | Metric = "logit"
) -> xr.Dataset:
    """Fit a line through a point for each ensemble: by default, each metric under logit against prob.

    Parameters
    ----------
    result
        What an analysis returned, or several merged.
    x, y
        Two poolings, or two variables of the result, such as ``disagreement`` and ``dependency``. A
        `Pooling` or a `Metric` may stand in place of its name.

    Returns
    -------
    xarray.Dataset
        ``slope``, ``intercept``, ``r2``, and ``mse``, the mean of ``(y - x) ** 2``, by split and metric.
        Ensembles that are NaN are left out, and ``points`` counts the others. A constant x has no line, and a
        constant y no r2.
    """
    if not isinstance(result, xr.Dataset) or "ensemble" not in result.dims:
        raise ValueError("scatter_fit takes a Dataset with an ensemble dimension, as evaluate returns.")
    points = _points(result, x, y)
    fits = [_fit_over_ensembles(*pair).expand_dims(metric=[name]) for name, pair in points.items()]
    alike = xr.broadcast(*fits, exclude=["metric"])
    joined = xr.concat(alike, "metric", join="exact", coords="minimal", compat="override")
    positive = {key: value for key, value in result.attrs.items() if key == "positive_class"}
    return joined.transpose("split", "metric", ..., missing_dims="ignore").assign_attrs(
        x=name_of(x), y=name_of(y), **positive
    )


def _points(
    result: xr.Dataset, *given: str | Pooling | Metric
) -> dict[str, tuple[xr.DataArray, xr.DataArray]]:
    """The x and y of each line, by the name of its metric."""
    numeric = {
        str(name): values
        for name, values in result.data_vars.items()
        if values.dtype.kind == "f" and "ensemble" in values.dims
    }
    pooled = {name: values for name, values in numeric.items() if "pooling" in values.dims}
    poolings = result["pooling"].values.tolist() if pooled else []
    x, y = names = [name_of(each) for each in given]
    # A user's metric and a user's pooling may share a name.
    if any(isinstance(each, Metric | Pooling) for each in given):
        of_poolings = not any(isinstance(each, Metric) for each in given)
    else:
        of_poolings = all(name in poolings for name in names) or not any(
            name in list(numeric) for name in names
        )
    if not (pooled and of_poolings):
        for axis, name in zip("xy", names, strict=True):
            check_metric_name(f"variable for {option(axis)} named", name, numeric)
        return {y: (numeric[x], numeric[y])}
    for axis, name in zip("xy", names, strict=True):
        check_name(f"pooling for {option(axis)} named", name, poolings)
    return {
        name: (values.sel(pooling=x, drop=True), values.sel(pooling=y, drop=True))
        for name, values in pooled.items()
    }


def _fit_over_ensembles(x: xr.DataArray, y: xr.DataArray) -> xr.Dataset:
    def fit(xs: np.ndarray, ys: np.ndarray) -> tuple[float, ...]:
        return *least_squares(xs, ys).values(), int(np.sum(np.isfinite(xs) & np.isfinite(ys)))

    names = (*FIT, "points")
    found = xr.apply_ufunc(
        fit,
        x,
        y,
        input_core_dims=[["ensemble"]] * 2,
        output_core_dims=[[]] * len(names),
        vectorize=True,
        keep_attrs=False,
    )
    return xr.Dataset(dict(zip(names, found, strict=True)))
