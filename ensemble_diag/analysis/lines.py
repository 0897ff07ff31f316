"""`scatter_fit`: a straight line through the ensembles."""


import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name

FIT = ("slope", "intercept", "r2", "mse")


def least_squares(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """The line of y on x, and the mean squared distance to the identity, over the points that are defined."""
    defined = np.isfinite(x) & np.isfinite(y)
    x, y, fit = x[defined], y[defined], dict.fromkeys(FIT, np.nan)
    if len(x):
        fit["mse"] = np.mean((y - x) ** 2)
    if len(x) and np.ptp(x) > 0:
        (variance_x, covariance), (_, variance_y) = np.cov(x, y)
        fit["slope"] = covariance / variance_x
        fit["intercept"] = y.mean() - fit["slope"] * x.mean()
        if np.ptp(y) > 0:
            fit["r2"] = covariance**2 / (variance_x * variance_y)
    return fit


def scatter_fit(result: xr.Dataset, *, x: str = "prob", y: str = "logit") -> xr.Dataset:
    """Fit a line through a point for each ensemble: by default, of each metric under logit on the same under prob.

    Parameters
    ----------
    result
        What an analysis returned, or several merged.
    x, y
        Two poolings, or two variables of the result, such as ``disagreement`` and ``dependency``.

    Returns
    -------
    ``slope``, ``intercept``, ``r2``, and ``mse``, the mean of ``(y - x) ** 2``, by split and metric. Ensembles
    that are NaN are left out, and ``points`` counts the others. A constant x has no line, a constant y no r2.
    """
    if not isinstance(result, xr.Dataset) or "ensemble" not in result.dims:
        raise ValueError("scatter_fit takes a Dataset with an ensemble dimension, as evaluate returns.")
    numeric = [
        str(name) for name, values in result.items() if values.dtype.kind == "f" and "ensemble" in values.dims
    ]
    if x in numeric or y in numeric:
        for name in (x, y):
            check_name("variable", name, numeric)
        points = {y: (result[x], result[y])}
    else:
        for name in (x, y):
            check_name(
                "pooling in this result named",
                name,
                result["pooling"].values.tolist() if "pooling" in result.dims else [],
            )
        pooled = [name for name in numeric if "pooling" in result[name].dims]
        points = {
            name: (result[name].sel(pooling=x, drop=True), result[name].sel(pooling=y, drop=True))
            for name in pooled
        }
    fits = [_fit_over_ensembles(*pair).expand_dims(metric=[name]) for name, pair in points.items()]
    fits = xr.concat(
        xr.broadcast(*fits, exclude=["metric"]), "metric", join="exact", coords="minimal", compat="override"
    )
    return fits.transpose("split", "metric", ..., missing_dims="ignore").assign_attrs(x=x, y=y)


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
