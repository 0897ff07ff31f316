"""Leave models that seem to have seen the labels out of the report, and write the warnings about them."""

import numpy as np

from ensemble_diag._messages import warn, warnings_to
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.recommendation import Recommendation, recommend
from ensemble_diag.reporting.scope import MissingInput, Scope
from ensemble_diag.store import accuracies

# A model is a suspect if its errors on one split, relative to the median model's, are below this share of
# the same ratio on the other split.
_ERROR_RATIO = 0.25
_PRIOR_ERRORS = 10  # This many errors are added to each count, so that small counts raise no alarm.


def recommend_without_leaks(
    scope: Scope, keep_suspects: bool
) -> tuple[Scope, Recommendation | MissingInput, list[str]]:
    """Choose the recipe, and choose it again if some models are suspected of a leak, without them.

    Return the scope of the remaining models, its recommendation, and the warnings about the suspects.
    """
    messages: list[str] = []
    with warnings_to(messages.append):
        blend = recommend(scope)
    suspects, doubtful = _find_suspects(scope, _likely_leaks(blend))
    if doubtful and len(doubtful) < scope.n_models and not keep_suspects:
        scope = scope.without(doubtful)
        blend = recommend(scope)
        suspects |= dict.fromkeys(_likely_leaks(blend), scope.fit.name)
    else:
        for message in messages:
            warn(message)
    return scope, blend, _warnings_of(scope, suspects)


def _likely_leaks(blend: Recommendation | MissingInput) -> list[str]:
    return blend.selected.whole.suspects if isinstance(blend, Recommendation) else []


def _find_suspects(scope: Scope, likely_leaks: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return a dict of each suspect to the split on which it is too good, and the suspects to leave out.

    `likely_leaks` are the models that `select` finds implausibly good on the fit split. One that also leads
    on a separate reference split may simply be far better than the rest, so it is not left out.
    """
    if not scope.has_own_fit or scope.reference.labels is None:
        return dict.fromkeys(likely_leaks, scope.fit.name), likely_leaks
    names, splits = scope.store.models.index, (scope.fit, scope.reference)
    added, relative = _PRIOR_ERRORS / min(split.n_examples for split in splits), []
    for split in splits:
        errors = 1 - accuracies(split, np.arange(scope.n_models))
        # On unbalanced classes, the median model may err more often than always guessing the commonest one.
        usual = min(np.median(errors), 1 - class_mix(split)[0].max())
        relative.append((errors + added) / (usual + added))
    suspects = {
        name: split.name
        for split, own, other in zip(splits, relative, relative[::-1], strict=True)
        for name in names[own < _ERROR_RATIO * other]
    }
    doubtful = list(suspects)
    if likely_leaks:
        losses = scope.nll_by_model
        doubtful += [name for name in likely_leaks if losses[name] >= losses.drop(likely_leaks).min()]
    return dict.fromkeys(likely_leaks, scope.fit.name) | suspects, list(dict.fromkeys(doubtful))


def _warnings_of(scope: Scope, suspects: dict[str, str]) -> list[str]:
    """Write a paragraph on the suspects that were left out, and one on those that were kept."""
    paragraphs = []
    for is_kept in (True, False):
        if not (models := [name for name in suspects if (name in scope.store.models.index) == is_kept]):
            continue
        splits = say.names(dict.fromkeys(suspects[name] for name in models))
        they, are, them = ("it", "is", "it") if len(models) == 1 else ("they", "are", "them")
        start = (
            f"{say.names(models, most=8)} may have a leak: {they} {are} implausibly good on {splits}, as if "
            "training had seen those labels."
        )
        if is_kept:
            paragraphs.append(
                f"{start} Check that before you ship anything, because this page includes {them}."
            )
        else:
            paragraphs.append(
                f"{start} The rest of this page and the recipe leave {them} out. If there is no leak, add "
                "keep_suspects=True or --keep-suspects."
            )
    return paragraphs
