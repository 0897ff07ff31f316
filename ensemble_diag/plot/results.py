"""Check the result that is passed to a plot, and narrow it to what one panel shows."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import check_name, checked_names, listing
from ensemble_diag.analysis.metric_names import (
    MetricDescription,
    check_metric_name,
    described,
    metrics_in,
    name_of,
)
from ensemble_diag.analysis.metrics import METRICS, Metric
from ensemble_diag.analysis.summaries import summary
from ensemble_diag.ensembles.resolved import MIXED, repeat_keys
from ensemble_diag.plot.style import POOLING_COLOURS, PoolingStyles, shortened
from ensemble_diag.poolings import PoolingLike
from ensemble_diag.store.default_splits import first_to_score

Result: TypeAlias = xr.Dataset | xr.DataArray
By: TypeAlias = str | Sequence[str] | None
MetricLike: TypeAlias = str | Metric

_BREAKDOWNS = ("class", "frequency", "example")
_LOSS_LABELS = {"nll": METRICS["nll"].label, "brier": METRICS["brier"].label, "zero_one": "error rate"}


class ResultView:
    """The part of a result that is drawn. Its methods narrow `data`, and record `facts` for the title."""

    def __init__(self, result: Result, plot: str, call: str) -> None:
        self._wanted = f"{plot} draws the result of {call}"
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name=result.name or "value")
        if not isinstance(result, xr.Dataset):
            raise ValueError(f"{self._wanted}, not a {type(result).__name__}.")
        self.data = self._whole = result
        self.facts: list[str] = []
        self.styles = PoolingStyles(self.labels("pooling"))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.data[name].values

    def error(self, reason: str) -> ValueError:
        """Build an error that also names the call whose result the plot expects."""
        return ValueError(f"{self._wanted}. {reason}")

    def keep(self, *names: str) -> None:
        """Keep only the named variables, which must all be present."""
        if missing := [name for name in names if name not in self.data.variables]:
            raise self.error(
                f"This result lacks {listing(missing)}: it holds {listing(self.data.data_vars) or 'nothing'}."
            )
        self.data = self.data[list(names)]

    def keep_one(self, what: str, name: str | None, known: Sequence[str]) -> str:
        """Keep the named variable, or else the first of `known` that the result holds."""
        held = [each for each in known if each in self.data.data_vars]
        if not held:
            raise self.error(
                f"This result has no {what}: it holds {listing(self.data.data_vars) or 'nothing'}."
            )
        name = held[0] if name is None else name
        _check_held(what, name, held)
        self.keep(name)
        return name

    def keep_metric(self, metric: MetricLike | None) -> MetricDescription:
        """Keep one metric, as the variable `value`."""
        held = metrics_in(self.data)
        if "accuracy" in held and "error" not in self.data.variables:
            self.data = self.data.assign(error=1 - self.data["accuracy"])
            held["error"] = MetricDescription("error rate", False, (0, 1), is_built_in=True)
        name = name_of(metric)
        if isinstance(name, str) and name in self.data.data_vars and self.data[name].dtype.kind == "f":
            # Arithmetic on a result can lose its attributes.
            said = {"higher_is_better": metric.higher_is_better} if isinstance(metric, Metric) else {}
            held.setdefault(name, described(name, said))
        name = self.keep_one("metric", name, list(held))
        self.data = self.data.rename({name: "value"})
        self.facts += filter(None, [held[name].direction])
        if "order" in self.data.attrs:
            has_prior = "target_prior" in self.data.attrs
            self.facts.append("calibrated for a target prior" if has_prior else "calibrated")
        if "tau" in self.data.attrs:
            self.facts.append(f"tau = {self.data.attrs['tau']:g}")
        return held[name]

    def labels(self, dim: str) -> list[str]:
        """Return the labels along a dimension, even if `.sel` has reduced it to a scalar."""
        return [str(label) for label in np.atleast_1d(self[dim])] if dim in self.data.coords else []

    def pick(
        self, dim: str, name: MetricLike | PoolingLike | None, default: str, *, stated: bool = True
    ) -> str:
        """Select `name` along `dim`, or else `default`, or else the first label.

        Return the label, which is empty if the result has no such coordinate. If `stated`, the title names
        it.
        """
        known = self.labels(dim)
        if name is None:
            if not known:
                return ""
            name = default if default in known else known[0]
        chosen = self.held(dim, name)
        if dim in self.data.dims:
            self.data = self.data.isel({dim: known.index(chosen)})
        if stated:
            self.facts.append(f"{dim}: {shortened([chosen], 32)[0]}")
        return chosen

    def held(self, dim: str, given: MetricLike | PoolingLike) -> str:
        """Return the label of `given` along `dim`, or raise an error if the result lacks it."""
        known = self.labels(dim)
        name = given if isinstance(given, str) and given in known else name_of(given)
        _check_held(dim, name, known)
        return name

    def pick_split(self, name: str | None) -> str:
        chosen = self.pick("split", name, first_to_score(self.labels("split")))
        if self.is_on_split("in_sample"):
            self.facts.append("recipe in-sample")
        return chosen

    def is_on_split(self, attribute: str) -> bool:
        """Tell whether an attribute that lists splits, such as "val (12), test", includes the one drawn."""
        listed = f", {self._whole.attrs.get(attribute, '')}, "
        splits = map(re.escape, self.labels("split") or [self._whole.attrs.get("fit", ",")])
        return any(re.search(rf", {split}( \([\d,]+\))?, ", listed) for split in splits)

    @property
    def units(self) -> str:
        """The units that the intervals treat as independent: examples, or groups of them."""
        return "groups" if self.is_on_split("groups") else "examples"

    def span(self, *dims: str) -> None:
        """Give every variable exactly these dimensions in this order, restoring any that `.sel` removed."""
        for dim in dims:
            if dim not in self.data.coords or not self.data[dim].size:
                raise self.error(f"This result has no {dim} to draw.")
        for dim in _BREAKDOWNS:
            if dim not in dims and len(self.labels(dim)) == 1:
                self.pick(dim, None, "")
        if extra := [str(dim) for dim in self.data.dims if dim not in dims]:
            raise self.error(
                f"This result also varies by {listing(extra)}. Choose one with .sel({{{extra[0]!r}: ...}})."
            )
        if "ensemble" in dims and "ensemble" not in self.data.dims:
            own = [name for name, coord in self.data.coords.items() if not coord.dims and name not in dims]
            self.data = self.data.expand_dims("ensemble")
            self.data = self.data.assign_coords({name: ("ensemble", self[str(name)][None]) for name in own})
        self.data = self.data.expand_dims([dim for dim in dims if dim not in self.data.dims])
        self.data = xr.broadcast(self.data)[0].transpose(*dims)

    def drop_undefined(self, dim: str, *names: str) -> None:
        """Drop the entries along `dim` that are all NaN in one of the variables. The title counts them."""
        held = [self.data[name].notnull().transpose(dim, ...).values for name in names]
        defined = np.all([each.any(tuple(range(1, each.ndim))) for each in held], axis=0)
        if defined.any() and not defined.all():
            self.facts.append(f"{np.count_nonzero(~defined):,} of {len(defined):,} {dim}s left out as NaN")
        self.data = self.data.isel({dim: defined})

    def poolings(self, name: str) -> dict[str, str]:
        """Map each pooling that has values of a variable to its legend name, with built-in poolings first."""
        held = self.labels("pooling")
        defined = self.data[name].notnull()
        ordered = dict.fromkeys(one for one in (*POOLING_COLOURS, *held) if one in held)
        shown = [one for one in ordered if defined.sel(pooling=one).values.any()]
        return dict(zip(shown, shortened(shown), strict=True))

    def columns(self, by: By) -> list[str]:
        if by is None or (isinstance(by, list | tuple) and not by):
            return []
        known = [str(name) for name, coord in self.data.coords.items() if coord.dims == ("ensemble",)]
        return checked_names("column", by, known)

    def group(self, by: By) -> list[str]:
        """Store each ensemble's group index in the coordinate `group`, and return the groups' names."""
        columns = [[_value_name(name, value) for value in self[name]] for name in self.columns(by)]
        names = [", ".join(row) for row in zip(*columns, strict=True)] or [""] * self.data.sizes["ensemble"]
        for place in np.flatnonzero(self["ensemble"] == "all"):  # The ensemble of all models keeps its name.
            if set(names[place].split(", ")) == {MIXED} and names.count(names[place]) == 1:
                names[place] = "all"
        return self._numbered(names)

    def group_for_means(self, by: By, *, along_size: bool = False) -> list[str]:
        """Group the ensembles as `group` does, but by default put only repeats of one another together.

        With `along_size`, a group is a curve over ensemble sizes. A single curve is used if the ensembles of
        each size are all repeats.
        """
        if by is not None or not self.data.sizes["ensemble"]:
            return self.group(by)
        keys = repeat_keys(self.data)
        if along_size:
            if not keys.assign(size=self["size"]).drop_duplicates()["size"].duplicated().any():
                return self.group([])
            keys = repeat_keys(self.data, across_sizes=True)
        columns = [[_value_name(str(name), value) for value in values] for name, values in keys.items()]
        return self._numbered([", ".join(row) for row in zip(*columns, strict=True)] or [""] * len(keys))

    def _numbered(self, names: list[str]) -> list[str]:
        numbers, distinct = pd.factorize(np.array(names, dtype=object))
        self.data = self.data.assign_coords(group=("ensemble", numbers))
        return list(distinct)

    @property
    def loss_label(self) -> str:
        """The name of a decomposition's loss. If a merge dropped it, a dependency term implies NLL."""
        loss = self._whole.attrs.get("loss", "nll" if "dependency" in self._whole else "")
        return _LOSS_LABELS.get(loss, "loss")


def label_with_direction(metric: MetricDescription) -> str:
    """Return an axis label that also says whether higher or lower values are better."""
    directions = {None: "", True: ", higher is better", False: ", lower is better"}
    return metric.label + directions[metric.higher_is_better]


def mean_and_sd(values: xr.DataArray, by: By) -> pd.DataFrame:
    """Summarise one variable in the columns ``value`` and ``value_std``, even if it has no spread."""
    return pd.DataFrame(summary(values.rename("value"), by=by)).reindex(columns=["value", "value_std"])


def numbers_in(values: np.ndarray) -> np.ndarray:
    """Convert a meta column, which a result holds as text, to numbers. Other text becomes NaN."""
    return pd.to_numeric(values, errors="coerce").astype(float)


def _check_held(what: str, name: str, held: Sequence[str]) -> None:
    if what == "metric":
        check_metric_name("metric in this result named", name, held, if_lacking="Compute the result with it.")
    else:
        check_name(f"{what} in this result named", name, held)


def _value_name(column: str, value: Any) -> str:
    """Name a group in a legend. A number or a blank is given with the name of its column."""
    text = "" if pd.isna(value) else str(value)
    if not text:
        return f"no {column}"
    return f"{column} {text}" if text.lstrip("-").replace(".", "", 1).isdigit() else text
