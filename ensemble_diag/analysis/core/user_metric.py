"""`Metric`: a user's own."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ensemble_diag._user_functions import called, checked_function_name
from ensemble_diag.engine.outcomes import Outcomes

# Results hold these beside the metrics.
_TAKEN = (
    *("split", "ensemble", "pooling", "class", "example", "frequency", "model", "size", "members", "all"),
    *("temperature", "status", "model_temperature", "model_status", "in_sample"),
    *("class_train_count", "example_id"),
)


@dataclass(frozen=True, eq=False)
class Metric:
    """A score of your own, for use wherever a metric's name is taken.

    Parameters
    ----------
    function
        Takes integer labels and (example, class) probabilities, and gives one number. Classes are in the
        order of `store.classes`. On a weighted split it is also given `sample_weight=`.
    higher_is_better
        Which way verdicts and selection go.
    name, label
        Its name in results, by default the function's own, and its text on an axis.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    higher_is_better: bool
    name: str = ""
    label: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_function_name("metric", self.function, self.name))
        if self.name in _TAKEN:
            raise ValueError(f"Results use the name {self.name!r} already. Give the metric another.")
        if not isinstance(self.higher_is_better, bool | np.bool_):
            raise ValueError(f"higher_is_better must be True or False, not {self.higher_is_better!r}.")

    def __repr__(self) -> str:
        return f"<Metric {self.name}>"


def of_each_predictor(metric: Metric, outcomes: Outcomes) -> np.ndarray:
    """The function's value as (predictor, 1). It is given copies, which it may change."""
    subject, found = f"The metric {metric.name!r}", np.full((len(outcomes), 1), np.nan)
    labels, weights = outcomes.examples.labels, outcomes.examples.weights
    for row, probabilities in enumerate(outcomes.tallies.probabilities):
        if np.isnan(probabilities[0, 0]):  # a vote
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
