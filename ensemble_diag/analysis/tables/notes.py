"""What a table must say of the settings behind its numbers."""

from collections.abc import Hashable, Mapping
from typing import Any

MACRO_F1 = "f1 is the macro F1: the mean over classes."

_SETTINGS = {
    ("loss", "estimator", "family"): "Loss: {loss}. Estimator: {estimator}. A family is {family}.",
    ("fit", "order"): "Temperatures were fitted on split {fit!r}. Order: {order}.",
    ("comparison",): "A difference is {comparison}.",
    ("reference",): "The reference split is {reference!r}.",
    ("x", "y"): "Each line is of {y} on {x}.",
    ("metric", "pooling"): "Metric: {metric}. Pooling: {pooling}.",
    ("members", "contribution"): "The ensemble is {members}.",
    ("metric", "method", "fit"): "Metric: {metric}, cross-fitted on split {fit!r}. Method: {method}.",
    ("cost_unit",): "Unit of cost: {cost_unit}.",
    ("best", "cheapest"): (
        "A difference is from the best, at budget {best:g}, and paired. The cheapest that ties with it is at "
        "budget {cheapest:g}."
    ),
    ("split", "pooling", "size"): "Split: {split}. Pooling: {pooling}. Members: {size:,}.",
    ("pairs",): "Up to {pairs} of the most confused pairs are listed. A share is of the class's examples.",
    ("guarantee",): "{guarantee}",
    ("ranking",): "{ranking}",
    ("contribution",): "{contribution}",
    ("shapley",): "Shapley values ({shapley}) add up to the gain over the uniform prediction.",
}
_DESIGN = {
    ("positive_class",): "The positive class is {positive_class!r}.",
    ("recipes",): "A recipe ({recipes}) is scored as it is served, under every pooling but single.",
    ("in_sample",): "A recipe was fitted on {in_sample}, so its scores there are in-sample, and optimistic.",
    ("sample_weight",): "Results use the examples' weights ({sample_weight}).",
    ("groups",): "Any interval or fold keeps groups of examples whole on: {groups}.",
    ("clusters",): (
        "The examples are not independent, so intervals and p-values treat these clusters as groups: "
        "{clusters}. Setting the true groups, with store.annotate(split, groups=...) or --group-column, is "
        "more reliable."
    ),
    ("folds",): "Folds: {folds}.",
    ("rivals",): "{rivals}",
    ("floor",): "{floor}",
    ("correction",): (
        "P-values and verdicts are adjusted by Holm's method over a split's comparisons; intervals are not."
    ),
    ("target_prior", "order"): (
        "Temperatures were fitted with the examples weighted to the target prior ({target_prior}). The "
        "scores are not weighted to it."
    ),
    ("target_prior", "method"): "Scores are weighted to the target prior ({target_prior}).",
}


def settings_notes(attrs: Mapping[Hashable, Any]) -> list[str]:
    return _filled(_SETTINGS, attrs) + design_notes(attrs)


def design_notes(attrs: Mapping[Any, Any]) -> list[str]:
    """The positive class, recipes, weights, groups, clusters, folds, prior and correction that were used."""
    return _filled(_DESIGN, attrs)


def _filled(notes: Mapping[Any, str], attrs: Mapping[Any, Any]) -> list[str]:
    return [note.format_map(attrs) for keys, note in notes.items() if attrs.keys() >= set(keys)]
