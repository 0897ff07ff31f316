"""What the page is about, and how its numbers are to be read."""

from ensemble_diag._messages import counted
from ensemble_diag.analysis.core.design import described
from ensemble_diag.analysis.findings.estimates import FEW, MOST_ACCURACY, SHARE_OF_ERRORS, SHARE_OF_LOSS
from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.analysis.tables.notes import design_notes
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.store import split_data

METHOD = {
    "Intervals": "They are 95% intervals over the draw of examples, or of their groups, paired wherever two "
    "predictors meet the same examples. They hold for these models and these fits. "
    "Only a table that says so covers retraining. "
    f"A paired difference on fewer than {FEW} examples gets none.",
    "Too little to matter": f"The whole interval lies within {100 * MOST_ACCURACY:g} points of accuracy (or "
    f"{SHARE_OF_ERRORS:.0%} of the errors, if that is less), or within {SHARE_OF_LOSS:.0%} of a loss. "
    "This is a convention: your own use may call for a finer one.",
    "Too uncertain to call": "The interval holds zero, and also differences large enough to matter. More "
    "examples would settle it.",
    "Bold": "In a table, a clear difference: neither of the two cases above. Tables are not corrected for "
    "the number of comparisons, so where there is no difference about one in twenty will still look clear.",
}


def subject(scope: Scope) -> str:
    models, split = counted(scope.n_models, "model"), scope.reference
    if len(scope.groups) > 1:
        in_families = int(scope.groups.sizes[1:].sum())
        some = "" if in_families == scope.n_models else f", {in_families:,} of them"
        models += f"{some} in {counted(len(scope.groups) - 1, 'family', 'families')}"
    examples = counted(split.n_examples, "example" if split.labels is not None else "unlabelled example")
    if split.groups is not None:
        examples += f" in {counted(scope.design.n_units, 'group')},"
    weighted = "" if split.weights is None else " Every score and fit uses the examples' weights."
    where = f"from {split.n_classes:,} classes in the split {say.quoted(split.name)}"
    return f"{models}, on {examples} {where}.{weighted}"


def privacy(names_examples: bool) -> str:
    """People pass the page on."""
    if names_examples:
        return "This page holds the ids of some examples; example_ids=False or --no-ids leaves them out."
    return "This page names no example."


def reading(scope: Scope) -> str:
    if scope.reference.n_examples < FEW:
        return f"With fewer than {FEW} examples most differences have no interval, and could be chance."
    if scope.design.n_units == 1:
        return "All the examples are of one group, so there are no intervals: any difference could be chance."
    units = "examples" if scope.design.groups is None else "groups"
    splits = [scope.reference, *(split_data(scope.store, name) for name in scope.other_splits)]
    clusters = {key: text for key, text in described(splits, intervals=True).items() if key == "clusters"}
    return " ".join(
        [
            f"Ranges in brackets are 95% intervals. They reflect the sampling of {units}, not retraining "
            "the models.",
            *design_notes(clusters),
            "NLL is the log loss of the probabilities: lower is better. Points are percentage points.",
        ]
    )
