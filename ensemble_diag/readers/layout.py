"""The role that each column heading implies, and the options that override those roles."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from ensemble_diag._messages import option, suggestion
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.validation.axes import axis_names

SCORE_NAMES = (
    *("logits", "logit", "log_probs", "logprobs", "probabilities", "probs", "proba", "prob", "softmax"),
    *("y_pred", "y_proba", "y_prob", "y_score", "predictions", "preds", "scores", "outputs"),
    *("pred_score", "pred_scores", "loglikelihoods"),
)
LABEL_NAMES = (
    *("labels", "label", "targets", "target", "ground_truth", "y_true", "y", "label_ids", "label_id"),
    *("true_labels", "true_label", "true_class", "truth", "gt", "actual", "y_test", "class", "class_id"),
    *("gt_label", "gold", "obs", "observed"),
)
ID_NAMES = (
    *("id", "ids", "example_id", "example_ids", "sample_id", "sample_ids", "image_id", "image_ids"),
    "sample_idx",
)
ROW_NUMBER_NAMES = ("index", "indices", "idx", "row", "unnamed_0", "")
CLASS_NAMES = ("classes", "class_names", "label_names")
SPLIT_NAMES = (
    *("train", "training", "val", "valid", "validation", "dev", "oof", "cal", "calibration"),
    *("test", "testing", "eval", "holdout"),
)

# Each role has a regular expression for the `plain_name` of a heading. The first match counts.
HEADINGS = {
    "label": "|".join(LABEL_NAMES),
    "predicted": r"pred(icted|iction)?(_label|_class|_id)?|preds|predict|y_?pred|response|argmax|top1",
    "model": r"model(_name|_?id)?|wflow_id|learner_id|config",
    "run": r"run(_name|_?id)?",
    "seed": r"(random_)?seed(_id)?|random_state",
    "epoch": r"epoch|checkpoint",
    "split": r"split(_name|_id)?|is_(train|val|valid|test|holdout)",
    "fold": r"(k|cv_)?fold(_id)?|resample",
    "ignored": r"correct|batch_id|target_id",
    "id": "|".join(ID_NAMES),
    "other id": r"\w+_id|row_ids|file_?name|file|path|image|image_name",
    "row number": "|".join((*ROW_NUMBER_NAMES, "row_?index", "index_level_0")),
    "summary": r"conf(idence)?|(max|top)_prob|loss|nll|entropy|margin|uncertainty|(sample_)?weights?|time"
    r"|\w*latency\w*|\w+_(ms|time|seconds)",
}
ID_ROLES = ("id", "other id", "row number")  # These run from the most trusted to the least.
MODEL_KEYS = ("model", "run", "seed", "epoch")  # A model's name joins them in this order.

ROLES = {"group_column": GROUPS, "weight_column": SAMPLE_WEIGHT, "fold_column": OWN_FOLDS}

Column = str | int


@dataclass(frozen=True)
class FileLayout:
    """The options that say where things are in a file or table. Each field is an option of `add_files`."""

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
    model_column: Column | Sequence[Column] | None = None
    split_column: Column | None = None
    split: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "example_columns", listed_columns(self.example_columns))
        for name in ROLES:
            if not isinstance(column := getattr(self, name), str | Integral | None):
                raise ValueError(
                    f"{option(name)} is the name or position of one column, not a {type(column).__name__}. "
                    "Values themselves go to store.annotate."
                )

    @property
    def column_options(self) -> list[tuple[str | None, Column]]:
        """The example columns that the options name, as pairs of a special role (or None) and a column."""
        special = [(role, getattr(self, name)) for name, role in ROLES.items()]
        every = [*special, *((None, column) for column in listed_columns(self.example_columns))]
        return [(role, column) for role, column in every if column not in (None, "")]

    @property
    def named_columns(self) -> list[Column]:
        """Every column that an option names, other than the scores."""
        named = [self.id_column, self.label_column, self.split_column, *listed_columns(self.model_column)]
        return [column for column in named if column is not None] + [each for _, each in self.column_options]

    def keeping_columns(self, keep: Callable[[Column], bool]) -> "FileLayout":
        """Return the layout with only the example columns and split column that `keep` accepts."""
        kept = [(role, column) for role, column in self.column_options if keep(column)]
        special: dict[str, Any] = {name: dict(kept).get(role) for name, role in ROLES.items()}
        if self.split_column and not keep(self.split_column):
            special["split_column"] = ""
        return replace(self, example_columns=[column for role, column in kept if not role], **special)

    def may_be_key(self, heading: object) -> bool:
        """Return whether a heading is that of a model key or split key, by its role or by an option."""
        named = (self.split_column, *listed_columns(self.model_column))
        return role_of(heading) in (*MODEL_KEYS, "split") or (heading is not None and heading in named)

    @property
    def axis_names(self) -> list[str]:
        return axis_names(self.axes)

    @property
    def has_key_options(self) -> bool:
        """Whether an option names a model column or a split column."""
        return self.model_column not in (None, "") or self.split_column not in (None, "")

    @property
    def has_many_models(self) -> bool:
        """Whether the options say that one array or file holds several models."""
        return "model" in self.axis_names or "*" in str(self.key)


def table_layout(columns: dict[str, Any], axes: Any, split: str | None) -> FileLayout:
    """Return the layout of tables in memory, which take the options that name columns."""
    known = [each.name for each in fields(FileLayout) if "_column" in each.name]
    if unknown := [name for name in columns if name not in known]:
        raise TypeError(f"Got an unexpected keyword argument {unknown[0]!r}. {suggestion(unknown[0], known)}")
    return FileLayout(axes=axes, split=split, **columns)


def listed_columns(given: Any) -> tuple[Column, ...]:
    """Turn an option that takes one column, several, or text with commas into a tuple."""
    if isinstance(given, str):
        return tuple(name.strip() for name in given.split(",") if name.strip())
    return tuple(given) if isinstance(given, Iterable) else () if given is None else (given,)


def role_of(heading: object) -> str | None:
    """Return the role that a heading implies, or None if it may be the name of a class."""
    name = plain_name(heading)
    return next((role for role, pattern in HEADINGS.items() if re.fullmatch(pattern, name)), None)


def column_advice() -> str:
    """Return advice on the options for columns that are not scores, to end an error message."""
    return (
        f"A column that describes the examples goes in {option('group_column')}, {option('weight_column')}, "
        f"{option('fold_column')} or {option('example_columns')}, and one that tells models or splits apart "
        f"in {option('model_column')} or {option('split_column')}."
    )


def plain_name(name: object) -> str:
    """Normalise a name for comparison with the lists above: "True Label" becomes "true_label"."""
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=I[dD]s?$)", "_", str(name)).lower().strip("_")
