"""The options that say where things are in a file, and the names that need no option."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ensemble_diag.store.validation.axis_order import axis_names

SCORE_NAMES = (
    *("logits", "logit", "log_probs", "logprobs", "probabilities", "probs", "proba", "prob", "softmax"),
    *("y_pred", "y_proba", "y_prob", "y_score", "predictions", "preds", "scores", "outputs"),
)
LABEL_NAMES = (
    *("labels", "label", "targets", "target", "ground_truth", "y_true", "y", "label_ids", "label_id"),
    *("true_labels", "true_label", "true_class", "truth", "gt", "actual", "y_test", "class", "class_id"),
)
ID_NAMES = ("id", "ids", "example_id", "example_ids", "sample_id", "sample_ids", "image_id", "image_ids")
ROW_NUMBER_NAMES = ("index", "indices", "idx", "row", "unnamed_0", "")
CLASS_NAMES = ("classes", "class_names", "label_names")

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

    @property
    def axis_names(self) -> list[str]:
        return axis_names(self.axes)

    @property
    def has_many_models(self) -> bool:
        return "model" in self.axis_names or "*" in str(self.key)


def plain(name: object) -> str:
    """A name as the lists above spell it: "True Label" is "true_label", and "RowId" is "row_id"."""
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=I[dD]s?$)", "_", str(name)).lower().strip("_")
