"""The options that say where things are in a file, and the names that need no option."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from ensemble_diag._messages import option
from ensemble_diag.store.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.store.validation.axis_order import axis_names

SCORE_NAMES = (
    *("logits", "logit", "log_probs", "logprobs", "probabilities", "probs", "proba", "prob", "softmax"),
    *("y_pred", "y_proba", "y_prob", "y_score", "predictions", "preds", "scores", "outputs"),
    *("pred_score", "loglikelihoods"),
)
LABEL_NAMES = (
    *("labels", "label", "targets", "target", "ground_truth", "y_true", "y", "label_ids", "label_id"),
    *("true_labels", "true_label", "true_class", "truth", "gt", "actual", "y_test", "class", "class_id"),
    *("gt_label", "gold"),
)
ID_NAMES = (
    *("id", "ids", "example_id", "example_ids", "sample_id", "sample_ids", "image_id", "image_ids"),
    "sample_idx",
)
ROW_NUMBER_NAMES = ("index", "indices", "idx", "row", "unnamed_0", "")
CLASS_NAMES = ("classes", "class_names", "label_names")

ROLES = {"group_column": GROUPS, "weight_column": SAMPLE_WEIGHT, "fold_column": OWN_FOLDS}

Column = str | int


@dataclass(frozen=True)
class FileLayout:
    """Each field is the option of `add_files` with that name."""

    key: str | int | None = None
    label_column: Column | None = None
    id_column: Column | None = None
    score_columns: Column | Iterable[Column] | slice | None = None
    axes: str | Sequence[str] | None = None
    header: bool | None = None
    allow_pickle: bool = False
    group_column: Column | None = None
    weight_column: Column | None = None
    fold_column: Column | None = None
    example_columns: Column | Sequence[Column] | None = None

    def __post_init__(self) -> None:
        listed: Any = self.example_columns
        if isinstance(listed, str):
            listed = [name.strip() for name in listed.split(",")]
        elif not isinstance(listed, Iterable):
            listed = [] if listed is None else [listed]
        object.__setattr__(self, "example_columns", tuple(listed))
        for name in ROLES:
            if not isinstance(column := getattr(self, name), str | Integral | None):
                raise ValueError(
                    f"{option(name)} is the name or position of one column, not a {type(column).__name__}. "
                    "Values themselves go to store.annotate."
                )

    @property
    def describing(self) -> list[tuple[str | None, Column]]:
        """Each column that describes examples, after the special column that it is to be, if any."""
        listed: Any = self.example_columns
        special = [(role, getattr(self, name)) for name, role in ROLES.items()]
        every = [*special, *((None, column) for column in listed)]
        return [(role, column) for role, column in every if column not in (None, "")]

    def only_describing(self, keep: Callable[[Column], bool]) -> "FileLayout":
        """Without the other columns that describe examples."""
        kept = [(role, column) for role, column in self.describing if keep(column)]
        special: dict[str, Any] = {name: dict(kept).get(role) for name, role in ROLES.items()}
        return replace(self, example_columns=[column for role, column in kept if not role], **special)

    @property
    def axis_names(self) -> list[str]:
        return axis_names(self.axes)

    @property
    def has_many_models(self) -> bool:
        return "model" in self.axis_names or "*" in str(self.key)


def describing_options() -> str:
    """For the end of a message about a column that may be no class."""
    return (
        f"A column that describes the examples goes in {option('group_column')}, {option('weight_column')}, "
        f"{option('fold_column')} or {option('example_columns')}."
    )


def plain(name: object) -> str:
    """A name as the lists above spell it: "True Label" is "true_label", and "RowId" is "row_id"."""
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=I[dD]s?$)", "_", str(name)).lower().strip("_")
