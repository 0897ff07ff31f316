"""Fit lines through results: accuracy under shift (`shift`), and any two scores (`scatter_fit`)."""

from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.analysis.context import AnalysisContext, Names
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.metric_names import check_metric_name, name_of
from ensemble_diag.analysis.metrics import METRICS, Metric
from ensemble_diag.analysis.pair_counts import PairCounter, all_pairs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike
from ensemble_diag.analysis.scoring import ScoringPlan, SplitScores, score
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import SINGLE, VOTE, Pooling, Poolings
from ensemble_diag.store import LogitStore, SplitData, StoreLike, split_data
from ensemble_diag.store.default_splits import reference_split

LEAST_MODELS = 3  # Two points always lie on a line.
GOOD_LINE = 0.95  # Baek et al. (2022) trust an estimate whose agreement line has an R2 above this.


def shift(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    reference: str | None = None,
    poolings: Poolings | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Relate accuracy on each split to accuracy on a reference, and estimate it without labels.

    Two lines are fitted on the probit scale, through all the models that have both splits. One relates the
    models' accuracies, and the other the agreement rates of their pairs. The agreement line needs no labels,
    and maps an accuracy on the reference to the estimate.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        The ensembles, as for `evaluate`. The default is each family, and all the models together.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    reference : str, optional
        The labelled split from which the shift is measured. The default is ``test`` if it has labels, or else
        the only labelled split, or else the only labelled validation split, such as ``val``.
    poolings : str, Pooling or list, optional
        The poolings to use, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        ``accuracy`` and ``estimated_accuracy`` are over split, ensemble and pooling. Each split has an
        ``accuracy_slope``, ``accuracy_intercept`` and ``accuracy_r2``, and the same three for ``agreement``.
        Trust the estimate only where ``agreement_r2`` is high. ``model_accuracy`` holds the points of the
        accuracy line. The coordinates ``reference_accuracy`` and ``model_reference_accuracy`` remain when one
        split is selected.

    Notes
    -----
    The estimate is `Phi(agreement_slope * probit(accuracy on the reference) + agreement_intercept)`. Under
    ``single`` it is the mean of the members' estimates. Rates are first clipped to `[1/(2N), 1 - 1/(2N)]`. A
    line needs at least three models. If all pairs agree equally often on the reference, the agreement line
    and the estimates are NaN.

    References
    ----------
    Miller et al. (2021), Accuracy on the Line.
    Baek et al. (2022), Agreement-on-the-Line.

    Examples
    --------
    >>> result = ed.shift(ed.demo_store(), splits="noisy", poolings="prob")
    >>> result["estimated_accuracy"].dims
    ('split', 'ensemble', 'pooling')
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=(SINGLE, VOTE)), context.served)
    context.try_out([], plan.poolings)
    known = reference_split(context.store, reference)
    _check_splits(context.store, known, context.splits)
    scored = {split.name: split for split in context.splits}
    known = scored.get(known.name) or context.served.added_to(known, context.resources)

    base = _accuracies(context, known, plan)
    rates = [
        base if split.name == known.name else _accuracies(context, split, plan) for split in context.splits
    ]
    of_ensembles = plan.arrange(deepcopy(base.scores))  # `arrange` empties its argument.
    on_reference = {
        "model_reference_accuracy": ("model", base.scores.by_model["accuracy"][:, 0]),
        "reference_accuracy": (("ensemble", "pooling"), of_ensembles["accuracy"][..., 0]),
    }
    lines = _lines(context, base, rates)
    estimates = [
        _estimates(base, line, split, plan) for line, split in zip(lines, context.splits, strict=True)
    ]

    observed = [shifted.scores for shifted in rates]
    by_model = [found.by_model["accuracy"] for found in observed]
    variables = {"model_accuracy": context.variable(by_model, ("model",), None)}
    for name, by_split in {"accuracy": observed, "estimated_accuracy": estimates}.items():
        arranged = [plan.arrange(found)["accuracy"] for found in by_split]
        variables[name] = context.variable(arranged, ("ensemble", "pooling"), None)
    variables |= {name: (("split",), np.array([line[name] for line in lines])) for name in lines[0]}
    result = context.result(
        variables,
        {"reference": known.name}
        | described([known, *context.splits])
        | context.served.described([known, *context.splits]),
        pooling=plan.names,
        model=context.resolved.meta.index,
    )
    return result.assign_coords(on_reference)


def is_trusted(agreement_r2: float, n_models: int) -> bool:
    """Return whether the agreement line is good enough for its estimate to be trusted."""
    return agreement_r2 > GOOD_LINE and n_models > LEAST_MODELS  # Three points fit a line too easily.


class _Accuracies(NamedTuple):
    """The accuracies of all models and ensembles on one split."""

    scores: SplitScores
    split: SplitData
    n_examples: float  # An example with a whole-number weight counts that many times.

    def probit(self, rates: np.ndarray) -> np.ndarray:
        """Transform rates to the probit scale, keeping them half an example away from 0 and 1."""
        from scipy.special import ndtri

        return ndtri(np.clip(rates, 0.5 / self.n_examples, 1 - 0.5 / self.n_examples))

    @property
    def accuracies(self) -> np.ndarray:
        """The models' accuracies on the probit scale."""
        return self.probit(self.scores.by_model["accuracy"][:, 0])


def _lines(context: AnalysisContext, base: _Accuracies, splits: list[_Accuracies]) -> list[dict[str, float]]:
    """Fit the accuracy line and the agreement line of each split.

    Thousands of models have too many pairs to keep, so the agreement line is accumulated block by block.
    """
    models = np.arange(len(context.resolved.meta))
    known, lines = PairCounter(context, base.split, None, models), []
    for shifted in splits:
        own, agreement = PairCounter(context, shifted.split, None, models), LineFit()
        for pairs in all_pairs(context, with_itself=False):
            x = base.probit(1 - known.table(*pairs).differ[:, 0])
            agreement.add(x, x if shifted is base else shifted.probit(1 - own.table(*pairs).differ[:, 0]))
        fits = {
            "accuracy": least_squares(base.accuracies, shifted.accuracies),
            "agreement": agreement.result(),
        }
        lines.append(
            {f"{name}_{part}": fits[name][part] for name in fits for part in ("slope", "intercept", "r2")}
        )
    return lines


def _estimates(base: _Accuracies, line: dict[str, float], split: SplitData, plan: ScoringPlan) -> SplitScores:
    """Map the reference's accuracies through the agreement line. Whatever lacks the split is NaN."""
    from scipy.special import ndtr

    def estimated(found: Arrays, present: np.ndarray) -> Arrays:
        probits = line["agreement_slope"] * base.probit(found["accuracy"]) + line["agreement_intercept"]
        return {"accuracy": np.where(present[:, None], ndtr(probits), np.nan)}

    whole = plan.pooled.over_members(np.logical_and, split.present[plan.pooled.models])
    known = base.scores
    return SplitScores(
        known.models,
        estimated(known.by_model, split.present[known.models]),
        estimated(known.by_predictor, whole),
    )


def _check_splits(store: LogitStore, reference: SplitData, splits: list[SplitData]) -> None:
    """Require a split besides the reference, and enough models in common to fit each line."""

    def shared(split: SplitData) -> int:
        return int(np.count_nonzero(split.present[: len(reference.present)] & reference.present))

    def advice(otherwise: str) -> str:
        others = [name for name in store.splits if name != reference.name]
        usable = [name for name in others if shared(split_data(store, name)) >= LEAST_MODELS]
        return f"Choose among {listing(usable)} with {option('splits')}." if usable else otherwise

    shifted = [split for split in splits if split.name != reference.name]
    if not shifted:
        add = f"Add the predictions of at least {LEAST_MODELS} models on another split."
        raise ValueError(f"A shift needs a second split besides {reference.name!r}. {advice(add)}")
    for split in shifted:
        if (count := shared(split)) < LEAST_MODELS:
            raise ValueError(
                f"A line needs at least {LEAST_MODELS} models with predictions on both {reference.name!r} "
                f"and {split.name!r}, and there are {count}. {advice('Add models.')}"
            )


def _accuracies(context: AnalysisContext, split: SplitData, plan: ScoringPlan) -> _Accuracies:
    """Score every model and every pooled ensemble on one split."""
    models = np.arange(len(context.resolved.meta))
    scores = score(context, split, split.labels, models, plan.pooled, [METRICS["accuracy"]])
    size = Examples(np.zeros(split.n_examples, int), 1, split.weights).n_places
    return _Accuracies(scores, split, size)


# Straight lines through the results of ensembles.

_FIT = ("slope", "intercept", "r2", "mse")


def scatter_fit(
    result: xr.Dataset, *, x: str | Pooling | Metric = "prob", y: str | Pooling | Metric = "logit"
) -> xr.Dataset:
    """Fit a least-squares line through one point for each ensemble.

    By default, each metric under logit pooling is regressed on the same metric under prob pooling.

    Parameters
    ----------
    result : xarray.Dataset
        The result of an analysis, or several results merged.
    x, y : str, Pooling or Metric
        Two poolings, or two variables of the result, such as ``disagreement`` and ``dependency``.

    Returns
    -------
    xarray.Dataset
        ``slope``, ``intercept``, ``r2`` and ``mse``, the mean of ``(y - x) ** 2``, over split and metric.
        Ensembles that are NaN are left out, and ``points`` counts the others. If x is constant there is no
        line, and if y is constant there is no ``r2``.

    Examples
    --------
    >>> scores = ed.evaluate(ed.demo_store(), splits="test", metrics="nll")
    >>> ed.scatter_fit(scores)["points"].item()
    4
    """
    if not isinstance(result, xr.Dataset) or "ensemble" not in result.dims:
        raise ValueError("scatter_fit takes a Dataset with an ensemble dimension, as evaluate returns.")
    points = _points(result, x, y)
    fits = [_fit_over_ensembles(*pair).expand_dims(metric=[name]) for name, pair in points.items()]
    broadcast = xr.broadcast(*fits, exclude=["metric"])
    joined = xr.concat(broadcast, "metric", join="exact", coords="minimal", compat="override")
    positive = {key: value for key, value in result.attrs.items() if key == "positive_class"}
    return joined.transpose("split", "metric", ..., missing_dims="ignore").assign_attrs(
        x=name_of(x), y=name_of(y), **positive
    )


def _points(
    result: xr.Dataset, *given: str | Pooling | Metric
) -> dict[str, tuple[xr.DataArray, xr.DataArray]]:
    """Return the x and y of each line, by the name of its metric."""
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

    names = (*_FIT, "points")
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


class LineFit:
    """An incremental least-squares fit of y on x, with the mean squared distance from the line y = x.

    Sums are taken relative to the first point, so that a constant has a variance of exactly zero.
    """

    def __init__(self) -> None:
        self._origin, self._sums, self._count = np.zeros(2), np.zeros(6), 0

    def add(self, x: np.ndarray, y: np.ndarray) -> Self:
        """Add the points at which both coordinates are finite."""
        defined = np.isfinite(x) & np.isfinite(y)
        x, y = x[defined], y[defined]
        if len(x) and not self._count:
            self._origin = np.array([x[0], y[0]], float)
        u, v = x - self._origin[0], y - self._origin[1]
        self._sums += [terms.sum() for terms in (u, v, u * u, u * v, v * v, (y - x) ** 2)]
        self._count += len(x)
        return self

    def result(self) -> dict[str, float]:
        """Return the slope, intercept, r2 and mse, each NaN if it is not defined."""
        fit = dict.fromkeys(_FIT, np.nan)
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
    """Fit a line to points that are all at hand."""
    return LineFit().add(x, y).result()
