"""Every metric, declared once: its label, its direction, its range, what it needs and its formula.

A formula takes the outcomes of a batch and gives (predictor, cell). What is undefined comes out as 0/0.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import or_

import numpy as np

from ensemble_diag._messages import checked_names
from ensemble_diag.analysis.core.metric_names import check_metric_name
from ensemble_diag.engine.kernels import counting
from ensemble_diag.engine.kernels import scratch as scratch
from ensemble_diag.engine.outcomes import Needs, Outcomes

POOLINGS = ("single", "logit", "prob", "vote")
DEFAULT_POOLINGS = ("single", "logit", "prob")
DEFAULT_METRICS = ("accuracy", "balanced_accuracy", "f1", "nll", "brier", "ece", "cal_roc_auc", "cal_pr_auc")


@dataclass(frozen=True)
class Metric:
    name: str
    label: str  # on an axis, with its unit
    higher_is_better: bool
    range: tuple[float, float]
    needs: Needs
    per: tuple[str, ...]  # the breakdowns for which it has a meaning
    formula: Callable[[Outcomes], np.ndarray]
    mean_of: int | None = None  # the kernel's value for each example, if the metric is its mean

    def breakdown(self, per: str | None) -> str | None:
        return per if per in self.per else None

    @property
    def needs_for_sums(self) -> Needs:
        """What it needs when a job sums `mean_of` in place of calling the formula."""
        return Needs.RIGHT if self.mean_of == scratch.RIGHT else self.needs

    @property
    def defined_for_votes(self) -> bool:
        return self.needs == Needs.PREDICTIONS


def accuracy(outcomes: Outcomes) -> np.ndarray:
    if outcomes.per == "example":
        return (outcomes.predictions == outcomes.labels).astype(float)
    if outcomes.per == "class":
        return _hits(outcomes) / outcomes.support
    return _hits(outcomes).sum(1, keepdims=True) / outcomes.n_examples


def balanced_accuracy(outcomes: Outcomes) -> np.ndarray:
    return np.nanmean(_hits(outcomes) / outcomes.support, 1, keepdims=True)


def top5_accuracy(outcomes: Outcomes) -> np.ndarray:
    return outcomes.mean(scratch.TOP5)


def f1(outcomes: Outcomes) -> np.ndarray:
    twice_hits = 2.0 * _hits(outcomes)
    by_class = twice_hits / (twice_hits + outcomes.mistakes.sum(0))
    return by_class if outcomes.per == "class" else np.nanmean(by_class, 1, keepdims=True)


def nll(outcomes: Outcomes) -> np.ndarray:
    return outcomes.mean(scratch.NLL)


def brier(outcomes: Outcomes) -> np.ndarray:
    return outcomes.mean(scratch.BRIER)


def ece(outcomes: Outcomes) -> np.ndarray:
    excess = outcomes.bins[counting.UNCERTAINTY] - outcomes.bins[counting.WRONG]  # equals right - confidence
    return np.abs(excess).sum(-1) / outcomes.ranked_counts


def cal_roc_auc(outcomes: Outcomes) -> np.ndarray:
    wrong = outcomes.ranks[counting.MISTAKES]
    return outcomes.ranks[counting.ORDERED_PAIRS] / (wrong * (outcomes.ranked_counts - wrong))


def cal_pr_auc(outcomes: Outcomes) -> np.ndarray:
    right = outcomes.ranked_counts - outcomes.ranks[counting.MISTAKES]
    return 1 - outcomes.ranks[counting.LOST_PRECISION] / right


def error_ap(outcomes: Outcomes) -> np.ndarray:
    return outcomes.ranks[counting.ERROR_PRECISION] / outcomes.ranks[counting.MISTAKES]


def aurc(outcomes: Outcomes) -> np.ndarray:
    return outcomes.ranks[counting.RISK] / outcomes.ranked_counts


def roc_auc(outcomes: Outcomes) -> np.ndarray:
    # Two examples with different predictions are in order exactly when both predictions are right.
    ordered = outcomes.ordered_pairs_by_prediction() + _hits(outcomes).prod(1)
    return ordered[:, None] / outcomes.support.prod()


def _hits(outcomes: Outcomes) -> np.ndarray:
    return outcomes.support - outcomes.mistakes[0]


_CLASS, _BOTH = ("class",), ("class", "example")
METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", True, (0, 1), Needs.PREDICTIONS, _BOTH, accuracy, scratch.RIGHT),
        Metric(
            "balanced_accuracy", "balanced accuracy", True, (0, 1), Needs.PREDICTIONS, (), balanced_accuracy
        ),
        Metric(
            "top5_accuracy", "top-5 accuracy", True, (0, 1), Needs.TOP5, _BOTH, top5_accuracy, scratch.TOP5
        ),
        Metric("f1", "macro F1", True, (0, 1), Needs.PREDICTIONS, _CLASS, f1),
        Metric("nll", "NLL (nats)", False, (0, inf), Needs.NLL, _BOTH, nll, scratch.NLL),
        Metric("brier", "Brier score", False, (0, 2), Needs.BRIER, _BOTH, brier, scratch.BRIER),
        Metric("ece", "ECE", False, (0, 1), Needs.RANKS, _CLASS, ece),
        Metric("cal_roc_auc", "calibration ROC AUC", True, (0, 1), Needs.RANKS, _CLASS, cal_roc_auc),
        Metric("cal_pr_auc", "calibration PR AUC", True, (0, 1), Needs.RANKS, _CLASS, cal_pr_auc),
        Metric("error_ap", "error AP", True, (0, 1), Needs.RANKS | Needs.RISK, _CLASS, error_ap),
        Metric("aurc", "AURC", False, (0, 1), Needs.RANKS | Needs.RISK, _CLASS, aurc),
        Metric("roc_auc", "ROC AUC", True, (0, 1), Needs.RANKS | Needs.PREDICTIONS, (), roc_auc),
    )
}


def checked_metric(name: str, n_classes: int, *others: str) -> str:
    """The name of a metric that so many classes have, or one of `others`."""
    instead = "For how well confidence separates right from wrong, ask for cal_roc_auc."
    if name == "roc_auc" and n_classes > 2:
        raise ValueError(f"roc_auc is for two classes, and the store has {n_classes:,}. {instead}")
    known = [*(each for each in METRICS if each != "roc_auc" or n_classes <= 2), *others]
    check_metric_name("metric", name, known, if_lacking=f"The store has {n_classes:,}. {instead}")
    return name


def checked_metrics(names: str | Iterable[str], n_classes: int) -> list[Metric]:
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    chosen = checked_names(
        "metric", [checked_metric(name, n_classes, "all") for name in given], [*METRICS, "all"]
    )
    if "all" in chosen:
        chosen = [name for name in METRICS if name != "roc_auc" or n_classes == 2]
    return [METRICS[name] for name in chosen]


def needs_of(metrics: Iterable[Metric], *, for_sums: bool = False) -> Needs:
    return reduce(or_, (metric.needs_for_sums if for_sums else metric.needs for metric in metrics))


def apply_formulas(metrics: Iterable[Metric], outcomes: Outcomes) -> dict[str, np.ndarray]:
    return {metric.name: metric.formula(outcomes) for metric in metrics}
