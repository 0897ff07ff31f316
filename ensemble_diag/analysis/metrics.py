"""Define every metric: its label, direction, range and formula, and what it needs from the engine.

A formula takes the `Outcomes` of a batch of predictors and returns a (predictor, cell) array, with NaN where
the metric is undefined. To add a metric, write its formula and add a row to `METRICS` at the end.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce
from math import inf
from operator import or_
from typing import Any

import numpy as np

from ensemble_diag._user_functions import called, checked_function_name
from ensemble_diag.engine import tallies
from ensemble_diag.engine.outcomes import Counts, Needs, Outcomes

DEFAULT_METRICS = ("accuracy", "balanced_accuracy", "f1", "nll", "brier", "ece", "cal_roc_auc", "cal_pr_auc")
# The delta method's cost is quadratic in the classes, so beyond this many it is slower than resampling.
_MAX_CLASSES_FOR_DELTA = 100
_CLASS, _BOTH = ("class",), ("class", "example")


# Results use these names for other things, so a metric cannot have one.
_RESERVED_NAMES = (
    *("split", "ensemble", "pooling", "class", "example", "frequency", "model", "size", "members", "all"),
    *("temperature", "status", "model_temperature", "model_status", "in_sample"),
    *("class_train_count", "example_id"),
)


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric of your own, which can be used wherever the name of a metric is accepted.

    Parameters
    ----------
    function
        Takes integer labels and (example, class) probabilities, and returns one number. The classes are
        in the order of `store.classes`. On a weighted split it is also given `sample_weight=`.
    higher_is_better
        Whether a higher value is better. Verdicts and selection depend on it.
    name
        The metric's name in results. The default is the function's name.
    label
        The text for the axis of a plot. The default is `name`.

    Examples
    --------
    >>> def mean_confidence(labels, probabilities):
    ...     return probabilities.max(axis=1).mean()
    >>> metric = ed.Metric(mean_confidence, higher_is_better=True)
    >>> list(ed.evaluate(ed.demo_store(), [[0, 1]], metrics=metric))
    ['mean_confidence']
    """

    function: Callable[..., Any]
    _: KW_ONLY
    higher_is_better: bool
    name: str = ""
    label: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_function_name("metric", self.function, self.name))
        if self.name in _RESERVED_NAMES:
            raise ValueError(f"Results use the name {self.name!r} already. Give the metric another name.")
        if not isinstance(self.higher_is_better, bool | np.bool_):
            raise ValueError(f"higher_is_better must be True or False, not {self.higher_is_better!r}.")

    def __repr__(self) -> str:
        return f"<Metric {self.name}>"


@dataclass(frozen=True)
class MetricSpec:
    """The definition of a metric, whether it is built in or the user's."""

    name: str
    label: str  # The text for an axis, with the unit.
    higher_is_better: bool
    range: tuple[float, float]
    needs: Needs
    per: tuple[str, ...]  # The breakdowns for which it has a meaning.
    formula: Callable[[Outcomes], np.ndarray]
    mean_of: int | None = None  # The engine's per-example loss, if the metric is the mean of one.
    needs_for_two: Needs | None = None  # Replaces `needs` for two classes, where less is enough.
    only_for_two: bool = False
    own: Metric | None = None  # The user's definition, if it is not built in.
    influence: Callable[[Outcomes, int], np.ndarray] | None = None  # If None, intervals are resampled.
    is_rate: bool = False  # Whether each example scores either 0 or 1.
    # A metric of the positive class has a label to format with that class, and a formula that takes it.
    class_label: str = ""
    class_formula: Callable[..., np.ndarray] | None = None
    positive_class: str | None = None  # The name of that class, which `for_positive` sets.

    @classmethod
    def of(cls, metric: Metric) -> "MetricSpec":
        """Define a metric from the user's function of labels and probabilities."""
        described = metric.name, metric.label or metric.name, bool(metric.higher_is_better), (-inf, inf)
        return cls(*described, Needs.PROBABILITIES, (), partial(_call_user_metric, metric), own=metric)

    @classmethod
    def counted(
        cls, name: str, label: str, lowest: float, function: Callable[[Counts], np.ndarray]
    ) -> "MetricSpec":
        """Define a metric from a function of the confusion matrix whose best value is 1."""
        formula, influence = partial(_of_counts, function), partial(_influence_on_counts, function)
        return cls(name, label, True, (lowest, 1), Needs.PREDICTIONS, (), formula, influence=influence)

    def for_classes(self, count: int) -> "MetricSpec":
        """Return the metric as it is best computed for this many classes."""
        if count > _MAX_CLASSES_FOR_DELTA and self.needs == Needs.PREDICTIONS and not self.is_rate:
            return replace(self, influence=None)
        return replace(self, needs=self.needs_for_two) if count == 2 and self.needs_for_two else self

    def for_positive(self, position: int, name: str) -> "MetricSpec":
        """Return the metric for this positive class of two. Most metrics do not depend on it."""
        if self.class_formula is None:
            return self
        formula, influence = partial(self.class_formula, positive=position), None
        if self.needs == Needs.PREDICTIONS:
            formula, influence = partial(_of_counts, formula), partial(_influence_on_counts, formula)
        label = self.class_label.format(name)
        return replace(self, label=label, formula=formula, influence=influence, positive_class=name)

    def breakdown(self, per: str | None) -> str | None:
        """Return `per` if the metric can be broken down in that way, or else None."""
        return per if per in self.per or per == "column" else None

    @property
    def needs_for_sums(self) -> Needs:
        """What the engine must compute if a job sums `mean_of` instead of calling the formula."""
        return Needs.RIGHT if self.mean_of == tallies.RIGHT else self.needs

    @property
    def defined_for_votes(self) -> bool:
        return self.needs == Needs.PREDICTIONS

    @property
    def attrs(self) -> dict[str, str | int]:
        """The attributes of the metric's variable in a result. NetCDF cannot store booleans."""
        return {"label": self.label, "higher_is_better": int(self.higher_is_better), **positive_attrs([self])}


def positive_attrs(metrics: Iterable[MetricSpec]) -> dict[str, str]:
    """Return the attribute that names the positive class, if one of these metrics depends on it."""
    names = [metric.positive_class for metric in metrics if metric.positive_class is not None]
    return {"positive_class": names[0]} if names else {}


def needs_of(metrics: Iterable[MetricSpec], *, for_sums: bool = False) -> Needs:
    """Combine what these metrics need from the engine."""
    return reduce(or_, (metric.needs_for_sums if for_sums else metric.needs for metric in metrics))


def by_path(metrics: Iterable[MetricSpec]) -> list[list[MetricSpec]]:
    """Separate the metrics that run on the kernels from those that need all the probabilities.

    Each batch gets its own sweep, so that the slow metrics do not hold up the fast ones.
    """
    batches: dict[bool, list[MetricSpec]] = {}
    for metric in metrics:
        batches.setdefault(Needs.PROBABILITIES in metric.needs, []).append(metric)
    return list(batches.values())


def apply_formulas(metrics: Iterable[MetricSpec], outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Compute the metrics from a batch's outcomes, as (predictor, cell) arrays by name.

    In a breakdown by a column, a metric that is not a sum over examples is computed for one cell at a time.
    """
    examples, metrics = outcomes.examples, list(metrics)
    apart = [metric for metric in metrics if examples.per == "column" and not metric.needs.losses]
    found = {metric.name: metric.formula(outcomes) for metric in metrics if metric not in apart}
    found |= {metric.name: np.full((len(outcomes), examples.n_cells), np.nan) for metric in apart}
    if apart:
        order = np.argsort(examples.cell_of, kind="stable")
        for cell, rows in enumerate(np.split(order, np.bincount(examples.cell_of).cumsum()[:-1])):
            if examples.mass[cell] > 0:
                for name, values in apply_formulas(apart, outcomes.of_examples(rows)).items():
                    found[name][:, cell] = values[:, 0]
    return found


# The formulas. docs/metrics.md gives the definition and source of each.


def _call_user_metric(metric: Metric, outcomes: Outcomes) -> np.ndarray:
    """Call the user's function for each predictor. It is given copies, so it may change them."""
    subject, found = f"The metric {metric.name!r}", np.full((len(outcomes), 1), np.nan)
    labels, weights = outcomes.examples.labels, outcomes.examples.weights
    for row, probabilities in enumerate(outcomes.tallies.probabilities):
        if np.isnan(probabilities[0, 0]):  # A vote has no probabilities.
            continue
        options = {} if weights is None else {"sample_weight": weights.copy()}
        value = called(subject, metric.function, labels.astype(np.int64), probabilities.copy(), **options)
        if value.size != 1:
            raise ValueError(
                f"{subject} gave shape {value.shape}, but must give one number. For a value of each example, "
                "return their mean."
            )
        found[row] = value.item()
    return found


def _of_counts(function: Callable[[Counts], np.ndarray], outcomes: Outcomes) -> np.ndarray:
    return function(outcomes.counts)[:, None]


def accuracy(outcomes: Outcomes) -> np.ndarray:
    examples = outcomes.examples
    if examples.per == "example":
        return (outcomes.predictions == examples.labels).astype(float)
    hits, support = outcomes.counts.hits, examples.support
    return hits / support if examples.per == "class" else hits.sum(1, keepdims=True) / support.sum()


def balanced_accuracy(counts: Counts) -> np.ndarray:
    return np.nanmean(counts.hits / counts.support, -1)


def f1(outcomes: Outcomes) -> np.ndarray:
    return (
        _f1_by_class(outcomes.counts) if outcomes.examples.per == "class" else _of_counts(macro_f1, outcomes)
    )


def macro_f1(counts: Counts) -> np.ndarray:
    return np.nanmean(_f1_by_class(counts), -1)


def _f1_by_class(counts: Counts) -> np.ndarray:
    return 2 * counts.hits / (counts.support + counts.predicted)


def binary_f1(counts: Counts, positive: int = 1) -> np.ndarray:
    return _f1_by_class(counts)[..., positive]


def precision(counts: Counts, positive: int = 1) -> np.ndarray:
    """Compute the precision. It is 0 if nothing is called positive, so that a mean stays defined."""
    return np.nan_to_num(counts.hits[..., positive] / counts.predicted[..., positive])


def recall(counts: Counts, positive: int = 1) -> np.ndarray:
    return counts.hits[..., positive] / counts.support[..., positive]


def mcc(counts: Counts) -> np.ndarray:
    """Compute Matthews' correlation coefficient. It is 0 if all labels or all predictions are one class."""
    true, predicted = counts.shares
    spread = (true * (1 - true)).sum(-1) * (predicted * (1 - predicted)).sum(-1)
    return np.where(spread > 0, _beyond_chance(counts) / np.sqrt(spread), 0)


def kappa(counts: Counts) -> np.ndarray:
    true, predicted = counts.shares
    return _beyond_chance(counts) / (1 - (true * predicted).sum(-1))


def _beyond_chance(counts: Counts) -> np.ndarray:
    """Compute the accuracy minus that of random guesses with the same class frequencies."""
    true, predicted = counts.shares
    return counts.hits.sum(-1) / counts.support.sum(-1) - (true * predicted).sum(-1)


def quadratic_kappa(counts: Counts) -> np.ndarray:
    places, (true, predicted) = np.arange(counts.hits.shape[-1]), counts.shares
    centre, other = ((shares * places).sum(-1, keepdims=True) for shares in (true, predicted))
    variances = (true * (places - centre) ** 2 + predicted * (places - other) ** 2).sum(-1)
    by_chance = variances + (centre - other)[..., 0] ** 2
    return 1 - counts.squared_distance.sum(-1) / counts.support.sum(-1) / by_chance


def mean_of(loss: int, outcomes: Outcomes) -> np.ndarray:
    return outcomes.mean(loss)


def ece(outcomes: Outcomes) -> np.ndarray:
    excess = outcomes.bins[tallies.UNCERTAINTY] - outcomes.bins[tallies.WRONG]  # Accuracy minus confidence.
    return np.abs(excess).sum(-1) / outcomes.bins[tallies.EXAMPLES].sum(-1)


def cal_roc_auc(outcomes: Outcomes) -> np.ndarray:
    ranks = outcomes.ranks
    return ranks[tallies.ORDERED_PAIRS] / (ranks[tallies.RIGHTS] * ranks[tallies.MISTAKES])


def cal_pr_auc(outcomes: Outcomes) -> np.ndarray:
    return 1 - outcomes.ranks[tallies.LOST_PRECISION] / outcomes.ranks[tallies.RIGHTS]


def error_ap(outcomes: Outcomes) -> np.ndarray:
    return outcomes.ranks[tallies.ERROR_PRECISION] / outcomes.ranks[tallies.MISTAKES]


def aurc(outcomes: Outcomes) -> np.ndarray:
    ranks = outcomes.ranks
    return ranks[tallies.RISK] / (ranks[tallies.RIGHTS] + ranks[tallies.MISTAKES])


# The areas of a class against the rest: ROC AUC and average precision.

_ROUNDING = 5e-7  # The relative error of a float32 logit. Scores this close are tied, as a forest's are.


@dataclass(frozen=True)
class Ranking:
    """Scores that should be higher for the positive examples.

    The argument `side` of each method is a boolean mask of the examples, such as `positive`.
    """

    scores: np.ndarray
    positive: np.ndarray
    weights: np.ndarray | None
    tie: float = 0  # Scores within this relative distance count as equal.

    def mass(self, side: np.ndarray) -> float:
        """Return the total weight of one side."""
        return side.sum() if self.weights is None else self.weights[side].sum()

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def ordered(self, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return one side's scores in ascending order, and their weights."""
        rows = np.flatnonzero(side)
        if self.weights is None:
            return np.sort(self.scores[rows]), np.ones(len(rows))
        rows = rows[np.argsort(self.scores[rows])]
        return self.scores[rows], self.weights[rows]

    def below(self, side: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the side's weight below each of `scores`, first without ties and then with them."""
        (ordered, weights), slack = self.ordered(side), self.tie * (2 + np.abs(scores))
        places = np.searchsorted(ordered, scores - slack), np.searchsorted(ordered, scores + slack, "right")
        if self.weights is None:
            return places
        so_far = np.append(0, weights.cumsum())
        return so_far[places[0]], so_far[places[1]]


def roc_area(ranking: Ranking) -> float:
    """Compute the probability that a positive outranks a negative, counting a tie as half."""
    scores, weights = ranking.ordered(ranking.positive)
    beaten = np.add(*ranking.below(~ranking.positive, scores)) / 2
    return np.sum(weights * beaten) / (weights.sum() * ranking.mass(~ranking.positive))


def precision_area(ranking: Ranking) -> float:
    """Compute the mean, over the positives, of the precision at each one's score."""
    negated = replace(ranking, scores=-ranking.scores)  # The weight at or above a score is then a prefix sum.
    scores, weights = negated.ordered(ranking.positive)
    true, false = (negated.below(side, scores)[1] for side in (ranking.positive, ~ranking.positive))
    return np.sum(weights * true / (true + false), where=weights > 0) / weights.sum()


def mean_area(area: Callable[[Ranking], float], outcomes: Outcomes, positive: int = 1) -> np.ndarray:
    """Compute an area for the `positive` of two classes, or its mean over the classes that occur."""
    found = np.full((len(outcomes), 1), np.nan)

    def fill(row: int) -> None:
        with np.errstate(invalid="ignore"):
            found[row] = np.mean([area(ranking) for ranking in rankings(outcomes, row, positive)])

    outcomes.workers.run(fill, range(len(outcomes)))
    return found


def rankings(outcomes: Outcomes, row: int, positive: int = 1) -> Iterator[Ranking]:
    """Rank the examples for each class by log-odds, since probabilities near 1 lose their order."""
    examples = outcomes.examples
    if examples.n_classes == 2:
        scores = outcomes.order_of_confidence(row) * np.where(outcomes.predictions[row] == positive, 1, -1)
        yield Ranking(scores, examples.labels == positive, examples.places)
        return
    probabilities, tiny = outcomes.tallies.probabilities[row], np.finfo(float).tiny
    beside_top = probabilities.sum(1, where=probabilities <= 0.5)
    for place in np.flatnonzero(examples.support):
        own = probabilities[:, place]
        odds = np.maximum(own, tiny) / np.maximum(np.where(own > 0.5, beside_top, 1 - own), tiny)
        yield Ranking(np.log(odds), examples.labels == place, examples.places, _ROUNDING)


# Influence functions: the derivative of a metric with respect to each example's share of the weight.
# They give a metric's variance without resampling.

_STEP = 1e-5  # The step of a central difference. It is relative, so that an empty class stays empty.


def _influence_on_accuracy(outcomes: Outcomes, row: int) -> np.ndarray:
    right = outcomes.predictions[row] == outcomes.examples.labels
    return right - np.average(right, weights=outcomes.examples.weights)


def _influence_on_counts(
    function: Callable[[Counts], np.ndarray], outcomes: Outcomes, row: int
) -> np.ndarray:
    """Compute the influence by the delta method, with numerical slopes so that any formula will do."""
    counts = np.array([each[row] if each.ndim > 1 else each for each in outcomes.counts], float)
    steps = _STEP * np.diag(counts.ravel()).reshape(-1, *counts.shape)
    up, down = (function(Counts(*np.moveaxis(counts + side, 1, 0))) for side in (steps, -steps))
    slopes = Counts(*np.where(counts > 0, (up - down).reshape(counts.shape) / (2 * _STEP * counts), 0))
    true, taken = outcomes.examples.labels, outcomes.predictions[row]
    hit_or_miss = np.where(
        true == taken, slopes.hits[true], slopes.squared_distance[true] * (true - 1.0 * taken) ** 2
    )
    return (slopes.support[true] + slopes.predicted[taken] + hit_or_miss) * outcomes.examples.support.sum()


def _influence_on_roc_auc(outcomes: Outcomes, row: int) -> np.ndarray:
    total, count = np.zeros(len(outcomes.examples)), 0
    for ranking in rankings(outcomes, row):
        total, count = total + _influence_on_area(ranking), count + 1
    return total / count


def _influence_on_cal_roc_auc(outcomes: Outcomes, row: int) -> np.ndarray:
    right = outcomes.tallies.sort_keys[row, : len(outcomes.examples)] & 1 == 0
    return _influence_on_area(Ranking(outcomes.order_of_confidence(row), right, outcomes.examples.places))


def _influence_on_area(ranking: Ranking) -> np.ndarray:
    """Compute the influence on a ROC area from the placement values of DeLong et al. (1988)."""
    found, order = np.empty(len(ranking.scores)), np.argsort(ranking.scores)
    for side, sign in ((ranking.positive, 1), (~ranking.positive, -1)):
        rows = order[side[order]]
        weights = ranking.weights_of(rows)
        placements = sign * np.add(*ranking.below(~side, ranking.scores[rows])) / (2 * ranking.mass(~side))
        centred = placements - np.sum(placements * weights) / weights.sum()
        found[rows] = centred * (1 + ranking.mass(~side) / weights.sum())
    return found


# The table of built-in metrics.


def summed(name: str, label: str, higher_is_better: bool, most: float, needs: Needs, loss: int) -> MetricSpec:
    """Define a metric that is the mean over examples of a loss that the engine computes."""
    formula, is_rate = partial(mean_of, loss), loss == tallies.TOP5
    return MetricSpec(name, label, higher_is_better, (0, most), needs, _BOTH, formula, loss, is_rate=is_rate)


def _area(name: str, label: str, area: Callable[..., float]) -> MetricSpec:
    """Define a metric that is an area under a curve of each class against the rest."""
    formula, for_two = partial(mean_area, area), Needs.RANKS | Needs.PREDICTIONS
    return MetricSpec(name, label, True, (0, 1), Needs.PROBABILITIES, (), formula, needs_for_two=for_two)


def _of_positive(name: str, label: str, class_label: str, function: Callable[..., np.ndarray]) -> MetricSpec:
    """Declare a metric of the positive class's counts, which exists only for two classes."""
    metric = MetricSpec.counted(name, label, 0, function)
    return replace(metric, only_for_two=True, class_label=class_label, class_formula=function)


METRICS = {
    metric.name: metric
    for metric in (
        MetricSpec(
            "accuracy",
            "accuracy",
            True,
            (0, 1),
            Needs.PREDICTIONS,
            _BOTH,
            accuracy,
            tallies.RIGHT,
            influence=_influence_on_accuracy,
            is_rate=True,
        ),
        MetricSpec.counted("balanced_accuracy", "balanced accuracy", 0, balanced_accuracy),
        summed("top5_accuracy", "top-5 accuracy", True, 1, Needs.TOP5, tallies.TOP5),
        replace(MetricSpec.counted("f1", "macro F1", 0, macro_f1), per=_CLASS, formula=f1),
        summed("nll", "NLL (nats)", False, inf, Needs.NLL, tallies.NLL),
        summed("brier", "Brier score", False, 2, Needs.BRIER, tallies.BRIER),
        MetricSpec("ece", "ECE", False, (0, 1), Needs.RANKS, _CLASS, ece),
        MetricSpec(
            "cal_roc_auc",
            "calibration ROC AUC",
            True,
            (0, 1),
            Needs.RANKS,
            _CLASS,
            cal_roc_auc,
            influence=_influence_on_cal_roc_auc,
        ),
        MetricSpec("cal_pr_auc", "calibration PR AUC", True, (0, 1), Needs.RANKS, _CLASS, cal_pr_auc),
        MetricSpec("error_ap", "error AP", True, (0, 1), Needs.RANKS | Needs.RISK, _CLASS, error_ap),
        MetricSpec("aurc", "AURC", False, (0, 1), Needs.RANKS | Needs.RISK, _CLASS, aurc),
        replace(_area("roc_auc", "ROC AUC", roc_area), influence=_influence_on_roc_auc),
        replace(
            _area("average_precision", "average precision", precision_area),
            class_label="average precision of {!r}",
            class_formula=partial(mean_area, precision_area),
        ),
        MetricSpec.counted("mcc", "MCC", -1, mcc),
        MetricSpec.counted("kappa", "Cohen's kappa", -1, kappa),
        MetricSpec.counted("quadratic_kappa", "quadratic kappa", -1, quadratic_kappa),
        _of_positive("precision", "precision", "precision of {!r}", precision),
        _of_positive("recall", "recall", "recall of {!r}", recall),
        _of_positive("binary_f1", "F1 of the positive class", "F1 of {!r}", binary_f1),
    )
}
