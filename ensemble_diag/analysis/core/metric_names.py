"""What other libraries and papers call the metrics, so that a refusal can name the one meant."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from ensemble_diag._messages import listing


class _Meaning(NamedTuple):
    ours: tuple[str, ...]  # the first of these that a call takes is named; none if we lack the metric
    theirs: str
    caveat: str = ""


_MEANINGS = (
    _Meaning(("accuracy", "zero_one"), "accuracy acc top1 acc1 top1_accuracy micro_f1 f1_micro war"),
    _Meaning(("error", "zero_one"), "error err error_rate zero_one 01 misclassification"),
    _Meaning(("accuracy",), "error err error_rate zero_one 01 misclassification", "The error is 1 minus it."),
    _Meaning(
        ("balanced_accuracy",),
        "balanced_accuracy balanced_acc bal_acc bacc uar macro_recall recall_macro mean_recall "
        "unweighted_average_recall macro_accuracy mean_per_class_accuracy",
    ),
    _Meaning(("balanced_accuracy",), "recall sensitivity", "It is the mean of the classes' recalls."),
    _Meaning(("top5_accuracy",), "top5_accuracy top5 top5_acc acc5 top_k_accuracy"),
    _Meaning(("f1",), "f1 macro_f1 f1_macro f f_measure", "It is the macro average."),
    _Meaning(
        ("nll",),
        "nll log log_loss mlogloss multi_logloss binary_logloss cross_entropy ce xent bce log_likelihood "
        "negative_log_likelihood binary_crossentropy categorical_crossentropy",
    ),
    _Meaning(("brier",), "brier mse squared_error mean_squared_error", "It is summed over the classes."),
    _Meaning(("ece",), "ece calibration_error expected_calibration_error"),
    _Meaning(("roc_auc",), "roc_auc auc auroc auc_roc roc roc_auc_ovr roc_auc_ovo", "It is for two classes."),
    _Meaning(
        (),
        "pr_auc auc_pr aupr auprc average_precision avg_precision ap map",
        "The positive class's average precision is not offered yet; 'cal_pr_auc' is another thing, which "
        "measures how well confidence separates right from wrong.",
    ),
    _Meaning((), "precision specificity mcc matthews_corrcoef weighted_f1 f1_weighted", "It is not offered."),
)


def check_metric_name(what: str, name: object, known: Collection[str], *, if_lacking: str = "") -> None:
    """As `check_name`, but by meaning before spelling. `if_lacking` advises on a metric outside `known`."""
    if isinstance(name, str) and name in known:
        return
    shown = str(name) if isinstance(name, str) else name  # NumPy's strings have a noisy repr
    choices = f"The choices are {listing(known, most=20)}." if known else "There are none to choose from."
    parts = (f"There is no {what} {shown!r}.", *_offer(str(name), known, if_lacking), choices)
    raise ValueError(" ".join(filter(None, parts)))


def _offer(name: str, known: Collection[str], if_lacking: str) -> tuple[str, ...]:
    meanings = (*_MEANINGS, *(_Meaning((each,), each) for each in known))
    spellings = [(_bare(spelling), meaning) for meaning in meanings for spelling in meaning.theirs.split()]
    nearest = difflib.get_close_matches(_bare(name), dict(spellings), n=1, cutoff=0.75)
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


def _bare(name: str) -> str:
    """Without case, punctuation, or the ends that scikit-learn adds, as in neg_brier_score."""
    return re.sub(r"^neg(?!ative)|(?<=.)(score|loss)$", "", re.sub(r"[\W_]", "", name.lower()))
