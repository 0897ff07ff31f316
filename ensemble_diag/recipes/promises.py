"""What thresholds promise, in words. Each function takes the fields that a recipe's file has for them."""

from collections.abc import Mapping
from typing import Any

from ensemble_diag._messages import counted
from ensemble_diag.recipes.thresholds import RISK

UNKNOWN_MIX = (
    "The recipe does not record the class mix that it is for, and the thresholds hold only under the mix of "
    "the split that they were fitted on. Select again, or use sets by class, which hold under any mix."
)


def of_sets(fields: Mapping[str, Any]) -> str:
    whose = ", whichever class that is" if fields["by_class"] else ""
    promise = f"a set holds the true class with probability at least {1 - fields['alpha']:.10g}{whose}"
    return _stated("Sets were", promise, fields)


def of_abstention(fields: Mapping[str, Any]) -> str:
    if "threshold" in fields and fields["threshold"] is None:  # an analysis has one for each ensemble
        return (
            f"{_origin('Abstention was', fields)} No threshold could promise an error of at most "
            f"{fields['max_error']:g}, so every example is refused."
        )
    promise = (
        f"the error among the answers is at most {fields['max_error']:g}, with {1 - RISK:.0%} confidence"
    )
    return _stated("Abstention was", promise, fields)


def _origin(subject: str, fields: Mapping[str, Any]) -> str:
    each = ", one from each group" if fields["one_per_group"] else ""
    return f"{subject} fitted on {counted(fields['n_examples'], 'example')} of split {fields['fit']!r}{each}."


def _stated(subject: str, promise: str, fields: Mapping[str, Any]) -> str:
    start = _origin(subject, fields)
    if fields["void"]:
        return f"{start} There is no guarantee. {fields['void']}"
    mix = ", but with the class mix of the target prior" if fields["reweighted"] else ""
    return f"{start} For new examples drawn like those{mix}, {promise}."
