"""What a result says of its metrics and poolings. A saved one has only their names and attributes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.metrics import METRICS
from ensemble_diag.analysis.core.user_metric import Metric
from ensemble_diag.poolings import Pooling, alpha_of


class Description(NamedTuple):
    label: str
    higher_is_better: bool | None  # None if nothing says
    range: tuple[float, float] = (-math.inf, math.inf)
    is_built_in: bool = False

    @property
    def direction(self) -> str:
        """In words, where the reader cannot be expected to know it; or else empty."""
        if self.is_built_in or self.higher_is_better is None:
            return ""
        return f"{'higher' if self.higher_is_better else 'lower'} is better"


def name_of(given: Any) -> Any:
    """A metric or a pooling as results name it. Anything else is left for the caller to refuse."""
    if isinstance(given, Metric | Pooling):
        return given.name
    if isinstance(given, str) and given.startswith("power(") and (alpha := alpha_of(given)) is not None:
        return Pooling.power(alpha).name
    return given


def described(name: str, attrs: Mapping[Any, Any]) -> Description:
    """By its attributes. Older results have none, but hold only built-in metrics."""
    known = METRICS.get(name)
    if known and known.class_label and "positive_class" in attrs:
        known = replace(known, label=known.class_label.format(str(attrs["positive_class"])))
    if known and attrs.get("label", known.label) == known.label:
        return Description(known.label, known.higher_is_better, known.range, is_built_in=True)
    higher = attrs.get("higher_is_better")
    return Description(str(attrs.get("label", name)), None if higher is None else bool(higher))


def metrics_in(result: xr.Dataset) -> dict[str, Description]:
    """Those that are variables, the built-in ones first; or those along the dimension ``metric``."""
    if "metric" in result.coords and "ensemble" not in result.coords:  # not a meta column
        names = np.ravel(result["metric"]).tolist()
        higher = np.ravel(result.coords.get("higher_is_better", [None] * len(names)))
        positive = {key: value for key, value in result.attrs.items() if key == "positive_class"}
        return {
            name: described(name, {"higher_is_better": each, **positive})
            for name, each in zip(names, higher, strict=True)
        }
    held = {str(name): values for name, values in result.data_vars.items() if _is_metric(values, result)}
    return {name: described(name, held[name].attrs) for name in (*METRICS, *held) if name in held}


def _is_metric(values: xr.DataArray, result: xr.Dataset) -> bool:
    if "higher_is_better" in values.attrs:
        return True
    # The kappa of `diversity` is not the metric of that name, and has no pooling.
    has_pooling = "pooling" in (values.dims if "pooling" in result.dims else result.coords)
    return values.name in METRICS and (has_pooling or values.name != "kappa")
