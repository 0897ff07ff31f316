"""Translate between the names of metrics and their definitions.

The first half checks what a user asks for. An unknown name is refused with a suggestion that knows what other
libraries call each metric. The second half reads back which metrics a finished result holds.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import advice_for, listing, option, warn
from ensemble_diag._user_functions import chosen_once
from ensemble_diag.analysis.metrics import METRICS, Metric, MetricSpec
from ensemble_diag.poolings import VOTE, Pooling, alpha_of
from ensemble_diag.store import LogitStore
from ensemble_diag.store.access import class_labels, positive_class_of

MetricLike: TypeAlias = str | Metric
Metrics: TypeAlias = MetricLike | Iterable[MetricLike]

_NUMBER = re.compile(r"((?:^-)?\d+(?:\.\d+)?)")


class _Synonyms(NamedTuple):
    """The names that other libraries and papers use for one of our metrics."""

    ours: tuple[str, ...]  # The first that the call accepts is suggested. Empty if we lack the metric.
    theirs: str  # The other names, separated by spaces.
    caveat: str = ""


_SYNONYMS = (
    _Synonyms(("accuracy", "zero_one"), "accuracy acc top1 acc1 top1_accuracy micro_f1 f1_micro war"),
    _Synonyms(("error", "zero_one"), "error err error_rate zero_one 01 misclassification"),
    _Synonyms(
        ("accuracy",), "error err error_rate zero_one 01 misclassification", "The error is 1 minus it."
    ),
    _Synonyms(
        ("balanced_accuracy",),
        "balanced_accuracy balanced_acc bal_acc bacc uar macro_recall recall_macro mean_recall "
        "unweighted_average_recall macro_accuracy mean_per_class_accuracy",
    ),
    _Synonyms(("recall",), "recall sensitivity tpr", "It is that of the positive class."),
    _Synonyms(("precision",), "precision ppv", "It is that of the positive class."),
    _Synonyms(("binary_f1",), "binary_f1 f1_binary positive_f1 f1_positive f1_pos dice"),
    _Synonyms(("top5_accuracy",), "top5_accuracy top5 top5_acc acc5 top_k_accuracy"),
    _Synonyms(("f1",), "f1 macro_f1 f1_macro f f_measure", "It is the macro average."),
    _Synonyms(
        ("nll",),
        "nll log log_loss mlogloss multi_logloss binary_logloss cross_entropy ce xent bce log_likelihood "
        "negative_log_likelihood binary_crossentropy categorical_crossentropy",
    ),
    _Synonyms(("brier",), "brier mse squared_error mean_squared_error", "It is summed over the classes."),
    _Synonyms(("ece",), "ece calibration_error expected_calibration_error"),
    _Synonyms(("roc_auc",), "roc_auc auc auroc auc_roc roc roc_auc_ovr macro_auc"),
    _Synonyms(("average_precision",), "pr_auc auc_pr aupr auprc average_precision avg_precision ap map"),
    _Synonyms(("mcc",), "mcc matthews matthews_corrcoef matthews_correlation phi"),
    _Synonyms(("kappa",), "kappa cohen_kappa cohens_kappa"),
    _Synonyms(("quadratic_kappa",), "quadratic_kappa qwk quadratic_weighted_kappa weighted_kappa"),
    _Synonyms(
        (),
        "specificity weighted_f1 f1_weighted roc_auc_ovo macro_precision precision_macro fbeta jaccard",
        "It is not built in; in Python, ed.Metric takes any function.",
    ),
)


def checked_metric(given: Any, store: LogitStore) -> MetricSpec:
    """Resolve one name or `Metric` for this store."""
    return _for_store([metric_for(given, len(store.classes))], store)[0]


def _for_store(metrics: list[MetricSpec], store: LogitStore) -> list[MetricSpec]:
    """Set the store's positive class on the metrics, and check the order of ordinal classes."""
    classes = store.classes
    if len(classes) == 2 and any(metric.class_formula for metric in metrics):
        position = positive_class_of(store).position
        name = (class_labels(store) or classes)[position]
        metrics = [metric.for_positive(position, name) for metric in metrics]
    if any(metric.name == "quadratic_kappa" and not metric.own for metric in metrics):
        warn_of_sorted_grades(classes)
    return metrics


def metric_for(given: Any, n_classes: int, *others: str) -> MetricSpec:
    """Resolve a name or `Metric` for this many classes. An error also lists `others` as choices."""
    if isinstance(given, Metric):
        return MetricSpec.of(given)
    if callable(given):
        raise ValueError(f"Wrap the function {given!r} as ed.Metric(function, higher_is_better=...).")
    known = [name for name, metric in METRICS.items() if n_classes == 2 or not metric.only_for_two]
    instead = (
        f"The store has {n_classes:,}. The mean of the classes' recalls is 'balanced_accuracy', and of their "
        f"F1 scores 'f1'; {option('per', 'class')} gives each class's 'accuracy' (its recall) and 'f1'."
    )
    if isinstance(given, str) and given in METRICS and given not in known:
        raise ValueError(f"{given} is for two classes. {instead}")
    check_metric_name("metric", given, [*known, *others], if_lacking=instead)
    return METRICS[given].for_classes(n_classes)


def checked_metrics(given: Metrics, store: LogitStore, *, for_votes: bool = False) -> list[MetricSpec]:
    """Resolve names, `Metric` objects and "all". With `for_votes`, "all" is the metrics that a vote has."""
    classes = store.classes
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise ValueError(f"Name at least one metric. The choices are {listing(METRICS, most=len(METRICS))}.")
    if "all" in listed:
        own = {each.name for each in listed if isinstance(each, Metric)}
        every = [name for name in METRICS if name not in own and _applies(METRICS[name], classes, for_votes)]
        listed = [*every, *(each for each in listed if each != "all")]
    checked = _for_store([metric_for(each, len(classes), "all") for each in listed], store)
    return chosen_once("metric", list({metric.own or metric.name: metric for metric in checked}.values()))


def _applies(metric: MetricSpec, classes: Sequence[str], for_votes: bool) -> bool:
    if for_votes and not metric.defined_for_votes:
        return False
    if metric.name == "quadratic_kappa":
        return not _is_only_alphabetical(classes)
    return len(classes) == 2 or not metric.only_for_two


def _is_only_alphabetical(classes: Sequence[str]) -> bool:
    """Tell whether three or more classes are in order only because their names were sorted."""
    is_sorted = list(classes) in (sorted(classes), sorted(classes, key=str.lower))
    return len(classes) > 2 and is_sorted and not _numbered_in_order(classes)


def warn_of_sorted_grades(classes: Sequence[str]) -> None:
    """Warn if ordinal classes are in alphabetical order, which is seldom their real order."""
    if not _is_only_alphabetical(classes):
        return
    reordering = advice_for(
        python=", or reorder with LogitStore.from_xarray(store.to_xarray(split).sel({'class': order}))",
        command="",
    )
    warn(
        "quadratic_kappa weighs a mistake by its distance along the classes, which are in alphabetical "
        f"order: {listing(classes)}. If the grades run otherwise, give their order with {option('classes')} "
        f"when you import tables that name them{reordering}."
    )


def _numbered_in_order(classes: Sequence[str]) -> bool:
    """Tell whether the names hold rising or falling numbers, as in grade1, grade2 and grade10."""
    parts = [_NUMBER.split(name, maxsplit=1) for name in classes]
    if any(len(each) == 1 for each in parts) or len({each[0] for each in parts}) > 1:
        return False
    steps = [after - before for before, after in pairwise(float(each[1]) for each in parts)]
    return min(steps) > 0 or max(steps) < 0


def under_poolings(metrics: list[MetricSpec], poolings: list[Pooling]) -> list[MetricSpec]:
    """Check that the metrics are defined under these poolings, and adapt them for computing intervals."""
    if VOTE not in poolings:
        return metrics
    if lacking := [metric.name for metric in metrics if not metric.defined_for_votes]:
        raise ValueError(
            f"A vote has no probabilities, so it has no {listing(lacking)}. Ask for the metric 'accuracy'."
        )
    return [replace(metric, mean_of=None) for metric in metrics]  # The engine sums no losses for a vote.


def check_metric_name(what: str, name: object, known: Collection[str], *, if_lacking: str = "") -> None:
    """Refuse an unknown metric, and suggest the one that was meant.

    `if_lacking` is the advice to give if the metric exists but is not among `known`.
    """
    if isinstance(name, str) and name in known:
        return
    shown = str(name) if isinstance(name, str) else name  # NumPy's strings have a noisy repr.
    choices = f"The choices are {listing(known, most=30)}." if known else "There are none to choose from."
    parts = (f"There is no {what} {shown!r}.", *_suggestion(str(name), known, if_lacking), choices)
    raise ValueError(" ".join(filter(None, parts)))


def _suggestion(name: str, known: Collection[str], if_lacking: str) -> tuple[str, ...]:
    """Return the sentences that suggest a metric in place of `name`."""
    meanings = (*_SYNONYMS, *(_Synonyms((each,), each) for each in known))
    spellings = [
        (_normalised(spelling), meaning) for meaning in meanings for spelling in meaning.theirs.split()
    ]
    nearest = difflib.get_close_matches(_normalised(name), dict(spellings), n=1, cutoff=0.75)
    found = [meaning for spelling, meaning in spellings if spelling in nearest]
    for meaning in found:
        if offered := [ours for ours in meaning.ours if ours in known]:
            return f"Did you mean {offered[0]!r}?", meaning.caveat
    if not found:
        return ()
    ours, _, caveat = found[-1]
    if not ours:
        return (caveat,)
    return "" if ours[0] == name else f"That metric is called {ours[0]!r}.", caveat, if_lacking


def _normalised(name: str) -> str:
    """Remove case, punctuation and scikit-learn's affixes, so that neg_brier_score becomes brier."""
    return re.sub(r"^neg(?!ative)|(?<=.)(score|loss)$", "", re.sub(r"[\W_]", "", name.lower()))


class MetricDescription(NamedTuple):
    """What tables and plots need to know about a metric. A saved result keeps only this much."""

    label: str
    higher_is_better: bool | None  # None if the result does not record it.
    range: tuple[float, float] = (-math.inf, math.inf)
    is_built_in: bool = False

    @property
    def direction(self) -> str:
        """Say which direction is better for a user's metric. The text is empty for a built-in one."""
        if self.is_built_in or self.higher_is_better is None:
            return ""
        return f"{'higher' if self.higher_is_better else 'lower'} is better"


def name_of(given: Any) -> Any:
    """Return the name that results give to a metric or pooling. Anything else is returned unchanged."""
    if isinstance(given, Metric | Pooling):
        return given.name
    if isinstance(given, str) and given.startswith("power(") and (alpha := alpha_of(given)) is not None:
        return Pooling.power(alpha).name
    return given


def described(name: str, attrs: Mapping[Any, Any]) -> MetricDescription:
    """Describe a metric from its variable's attributes, or else from its built-in definition."""
    known = METRICS.get(name)
    if known and known.class_label and "positive_class" in attrs:
        known = replace(known, label=known.class_label.format(str(attrs["positive_class"])))
    if known and attrs.get("label", known.label) == known.label:
        return MetricDescription(known.label, known.higher_is_better, known.range, is_built_in=True)
    higher = attrs.get("higher_is_better")
    return MetricDescription(str(attrs.get("label", name)), None if higher is None else bool(higher))


def metrics_in(result: xr.Dataset) -> dict[str, MetricDescription]:
    """Describe the metrics of a result, whether they are variables or labels of the dimension ``metric``."""
    if "metric" in result.coords and "ensemble" not in result.coords:  # So it is not a meta column.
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
