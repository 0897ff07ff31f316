"""Warnings about newly added models, given once for a whole call.

The most important warnings concern accuracy. If a model is at chance, or regularly mistakes one class for
another, its rows or columns are usually in a different order from the labels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ensemble_diag._messages import advice_for, counted, listing, option, warn
from ensemble_diag.records import FOLDS, GIVEN_LABELS, UNSCORED, Axes, Meta, Provenance
from ensemble_diag.scores.conversion import PADDED, for_model, in_words
from ensemble_diag.scores.detection import ENOUGH_ROWS
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.ingestion import Ingested, reading_of
from ensemble_diag.validation.labels import named_class

_WITH_BACKGROUND = 1001  # TensorFlow's ImageNet models have a background class before the other 1,000.
_OTHER_CLASS = "The lone column may be for the other class: head it with its class's name, as in 'prob_0'"
_PEERS = 5  # The number of stored models that a doubtful one is compared with.
_PLAINLY_GOOD = 10  # A model this many standard errors above chance is clearly better than chance.
_FEWEST_SWAPPED = 20  # Swapped classes are reported only if they affect at least this many rows.
_BEYOND_CHANCE = 12  # Chance gives this much evidence, in nats, less than once in 160,000 times.


@dataclass(frozen=True, eq=False)
class ModelSummary:
    """What the review needs to know about a new model after its logits have been staged."""

    provenance: Provenance  # On a labelled split, it has the "accuracy" and the "chance" level.
    uneven: bool
    judged: bool = False  # Whether a poor accuracy would suggest that rows or columns are out of order.
    labelled_by_fold: bool = False
    true_zeros: int = 0  # The number of examples whose true class has probability zero.
    swaps: tuple[tuple[int, int], ...] = ()  # The (predicted, true) pairs of classes that seem swapped.


def examined(found: Ingested, logits: np.ndarray, provenance: Provenance, owner: str) -> ModelSummary:
    """Summarise one model's predictions, and refuse TensorFlow's extra background class."""
    labels = found.axes.labels
    if labels is None:
        return ModelSummary(provenance, found.uneven)
    predicted, n_classes = logits.argmax(axis=1), logits.shape[1]
    accuracy, shifted = float(np.mean(predicted == labels)), float(np.mean(predicted == labels + 1))
    if n_classes == _WITH_BACKGROUND and shifted > max(5 * accuracy, 0.2):
        raise ValueError(
            f"The scores of {owner} have 1,001 columns, and match the labels only when column 0 is left out "
            f"(accuracy {shifted:.3f}, against {accuracy:.3f}). It is TensorFlow's background class: give "
            f"scores[:, 1:], or for files {option('score_columns', '1-1000')}."
        )
    counts = [np.bincount(classes, minlength=n_classes) for classes in (predicted, labels)]
    provenance = provenance | {
        "accuracy": accuracy,
        "chance": float(counts[0] @ counts[1]) / len(labels) ** 2,
    }
    # On unbalanced classes, accuracy can hide a good model.
    if _z_above_chance(provenance, len(labels)) <= _PLAINLY_GOOD:
        corrected = agreement(lambda start, stop: logits[start:stop], labels, n_classes)
        if not corrected.is_permuted:
            provenance = provenance | {"kappa_z": round(corrected.z_score, 2)}
    return ModelSummary(
        provenance,
        found.uneven,
        judged=not found.given.trained_here,
        labelled_by_fold=found.given.labelled_by_fold,
        true_zeros=int(np.isneginf(found.logits[np.arange(len(labels)), labels]).sum()),
        swaps=_swaps(predicted, labels, *counts),
    )


def review(backend: Backend, split: str, axes: Axes, models: dict[str, ModelSummary]) -> None:
    """Refuse or warn about the new models of one call, before any is published."""
    _check_lone_columns(backend, axes, models)
    _warn_of_floors(models, split, axes.shape[0])
    if uneven := [name for name, found in models.items() if found.uneven]:
        warn(
            f"The probabilities of {listing(uneven)} on split {split!r} have rows far from summing to 1. "
            "Each row was divided by its sum."
        )
    if unscored := max((found.provenance.get(UNSCORED, 0) for found in models.values()), default=0):
        warn(
            f"{counted(unscored, 'labelled example has', 'labelled examples have')} no scores, so split "
            f"{split!r} holds only the other {axes.shape[0]:,}. Check that the scores are complete. If they "
            "are, give only their labels."
        )
    _warn_of_other_kinds(backend, split, models)
    _warn_of_one_label(backend, split, axes, models)
    _warn_of_accuracies(backend, split, axes, models)


def warn_of_other_names(backend: Backend, split: str, models: dict[str, Meta | None]) -> None:
    """Warn if a new split's models match the store's one to one in their meta, but not by name."""
    if split in backend.splits or len(models) != len(backend.models) or models.keys() & backend.models.keys():
        return
    stored = {frozenset(meta.items()): name for name, meta in backend.models.items() if meta}
    twins = [stored.pop(frozenset((meta or {}).items()), "") for meta in models.values()]
    if twins and all(twins):
        shown = twins[:12] + ["..."] * (len(twins) > 12)
        naming = advice_for(python=f"models={shown!r}", command=f"--model {','.join(shown)}")
        warn(
            f"The models of split {split!r} have the meta of the store's, but other names, such as "
            f"{next(iter(models))!r} for {twins[0]!r}. They count as other models, so nothing fitted on one "
            f"split applies to the other. If they are the same, build the store again and add these with "
            f"{naming}."
        )


def _check_lone_columns(backend: Backend, axes: Axes, models: dict[str, ModelSummary]) -> None:
    """Refuse class names that show an earlier lone column, such as "prob_cat", to have been misread."""
    if axes.n_classes != 2 or axes.class_names is None or backend.axes(None).class_names is not None:
        return
    known = [(name, found.provenance) for name, found in models.items()]
    known += [
        (name, backend.logits(split, name).provenance)
        for split in backend.splits
        for name in backend.splits[split]
    ]
    for name, provenance in known:
        heading = provenance.get("column_name")
        if provenance.get("columns") == "second" and named_class(heading, axes.class_names) == 0:
            raise ValueError(
                f"The lone column {heading!r} of {name!r} was taken for the second class, but the classes "
                f"turn out to be {listing(axes.class_names)}. Read that model with {option('classes')}, in a "
                "new store if it is stored already."
            )


def _warn_of_one_label(backend: Backend, split: str, axes: Axes, models: dict[str, ModelSummary]) -> None:
    """Warn if a file's labels are all the same, like the placeholders in a sample submission."""
    labels = axes.labels
    if labels is None or len(labels) < ENOUGH_ROWS or labels.min() != labels.max():
        return
    origins = {found.provenance.get("labels_from", "") for found in models.values()} - {"", GIVEN_LABELS}
    if origins and backend.axes(split).labels is None:
        warn(
            f"All {len(labels):,} labels of split {split!r}, from {min(origins)}, are the class "
            f"{axes.classes[labels[0]]!r}. If they are placeholders, leave out {option('labels')}, or a "
            f"table's own with {option('label_column', '')}."
        )


def _warn_of_floors(models: dict[str, ModelSummary], split: str, n_examples: int) -> None:
    """Warn that zero probabilities were raised to a floor, and say how much that adds to the NLL."""
    floors = {
        name: floor
        for name, found in models.items()
        if (floor := found.provenance["floor"]) is not None
        and (found.true_zeros or not found.provenance.get(PADDED))
    }
    if not floors:
        return
    lowest, highest = f"{min(floors.values()):.3g}", f"{max(floors.values()):.3g}"
    level = lowest if lowest == highest else f"{lowest} to {highest}"
    message = (
        f"Zero probabilities (logits of -inf, or masks) of {listing(floors)} on split {split!r} were raised "
        f"to a floor of {level}. NLL and logit pooling depend on that floor; save logits if you can."
    )
    added = {
        name: -models[name].true_zeros * models[name].provenance["log_floor"] / n_examples for name in floors
    }
    if worst := [name for name in sorted(added, key=added.__getitem__, reverse=True)[:5] if added[name]]:
        costs = "; ".join(
            f"{name!r} has {counted(models[name].true_zeros, 'zero')} on the true class, adding "
            f"{added[name]:.3f} to its NLL"
            for name in worst
        )
        message += f" {costs}. Check that those rows were predicted at all, and not left at 0."
    warn(message)


def _warn_of_other_kinds(backend: Backend, split: str, models: dict[str, ModelSummary]) -> None:
    """Warn if a model was detected as logits on one split and as probabilities on another."""
    changes = {}
    for name, found in models.items():
        others = [other for other in backend.splits if other != split and name in backend.splits[other]]
        if others and found.provenance.get("kind_detected"):
            now, before = reading_of(found.provenance), reading_of(backend.logits(others[0], name).provenance)
            if not now.agrees_with(before):
                changes[name] = now.kind, before.kind, others[0]
    if changes:
        name, (here, there, other) = next(iter(changes.items()))
        warn(
            f"The scores of {listing(changes)} were read as {in_words(here)} on split {split!r}, but as "
            f"{in_words(there)} on {other!r}. Say what they are, as in {for_model(name, there)}."
        )


# Signs in a model's accuracy that its rows or columns are out of order


def _warn_of_accuracies(backend: Backend, split: str, axes: Axes, models: dict[str, ModelSummary]) -> None:
    judged = {name: found for name, found in models.items() if found.judged}
    named = _warn_of_chance(backend, split, judged, axes.shape[0])
    _warn_of_order({name: judged[name] for name in judged if name not in named}, split, axes, len(models))


def _warn_of_chance(
    backend: Backend, split: str, models: dict[str, ModelSummary], n_examples: int
) -> list[str]:
    """Warn of new models that do no better than chance, if another model of the split plainly does."""
    records = {name: found.provenance for name, found in models.items()}
    doubtful = [name for name, record in records.items() if _z_above_chance(record, n_examples) < 3]
    if not doubtful:
        return []
    peers = sorted(backend.splits.get(split, set()) - set(records))[:_PEERS]
    others = [*records.values(), *(backend.logits(split, name).provenance for name in peers)]
    best = max(
        (other for other in others if "chance" in other), key=lambda other: _z_above_chance(other, n_examples)
    )
    if (best_z := _z_above_chance(best, n_examples)) <= _PLAINLY_GOOD:
        return []
    # On few examples, a model that is merely weak cannot be told from chance either.
    doubtful = [name for name in doubtful if _z_above_chance(records[name], n_examples) < best_z / 6]
    if doubtful:
        lone = reading_of(records[doubtful[0]]).is_one_column
        warn(
            f"On split {split!r}, the accuracy of {listing(doubtful)} is at chance level or below "
            f"({records[doubtful[0]]['accuracy']:.3f}), while another model clearly beats chance. "
            "The rows may be in another order than the labels (a shuffling loader?)"
            f"{'. ' + _OTHER_CLASS if lone else ', or the columns may be'}."
        )
    return doubtful


def _warn_of_order(models: dict[str, ModelSummary], split: str, axes: Axes, n_models: int) -> None:
    """Warn of models that are wrong too regularly for it to be chance."""
    below = [name for name, found in models.items() if _is_below_chance(found.provenance, axes.shape[0])]
    if not (suspects := below or [name for name, found in models.items() if found.swaps]):
        _warn_of_joined_rows(models, split, axes)
        return
    first = models[suspects[0]]
    who = "every model" if len(suspects) == n_models > 1 else listing(suspects)
    state = "is below chance" if below else "mixes up classes in a regular way"
    pairs = [
        f"{axes.classes[predicted_class]!r} for {axes.classes[true_class]!r}"
        for predicted_class, true_class in first.swaps[:3]
    ]
    causes = (
        _OTHER_CLASS
        if reading_of(first.provenance).is_one_column
        else "The columns may be in another order than the labels count them (name them with "
        f"{option('classes')}), the labels may count from 1 ({option('label_base', 1)}), or the scores "
        "may be losses or distances"
    )
    warn(
        f"On split {split!r}, {who} {state}: {suspects[0]!r} has accuracy "
        f"{first.provenance['accuracy']:.3f}, where chance gives {first.provenance['chance']:.3f}"
        f"{', and predicts ' + ', '.join(pairs) if pairs else ''}. {causes}."
    )


def _warn_of_joined_rows(models: dict[str, ModelSummary], split: str, axes: Axes) -> None:
    """Warn if no model joined from folds beats chance, which suggests labels in another order."""
    records, n_examples = [found.provenance for found in models.values()], axes.shape[0]
    if n_examples < 100 or not records:
        return
    if not all(FOLDS in each and _z_above_chance(each, n_examples) < 2.5 for each in records):
        return
    joined_order = "in the order of the folds' rows put end to end, which is not that of the training set"
    columns = (
        "The classes may be in another order than the labels count them: a label that is a number counts "
        f"the columns from the left, which are {listing(axes.classes)}. Give the order that the labels mean "
        f"with {option('classes')}."
    )
    if all(found.labelled_by_fold for found in models.values()):
        cause = columns
    elif axes.example_ids is not None:
        cause = f"{columns} Or the labels may need ids: without, they must be {joined_order}."
    else:
        cause = f"Without ids, the labels must be {joined_order}. Save ids or labels in each fold's file."
    warn(f"On split {split!r}, no joined model beats chance. {cause}")


def _swaps(
    predicted: np.ndarray, labels: np.ndarray, n_predicted: np.ndarray, n_true: np.ndarray
) -> tuple[tuple[int, int], ...]:
    """Find the (predicted, true) pairs that dominate their row and column of the confusion matrix."""
    wrong = predicted != labels
    cells, counts = np.unique(predicted[wrong] * len(n_true) + labels[wrong], return_counts=True)
    predicted_class, true_class = np.divmod(cells, len(n_true))
    regular = np.flatnonzero(counts >= 0.6 * np.maximum(n_predicted[predicted_class], n_true[true_class]))
    regular = regular[np.argsort(-counts[regular], kind="stable")]
    # Columns that are out of order form a cycle, so each pair's true class is another's prediction.
    kept = regular[np.isin(true_class[regular], predicted_class[regular])]
    evidence = sum(
        n_predicted[predicted_class[at]]
        * _binary_kl(counts[at] / n_predicted[predicted_class[at]], n_true[true_class[at]] / len(labels))
        - 2 * math.log(len(n_true))  # This corrects for choosing the pair from all pairs of classes.
        for at in kept
    )
    if len(kept) < 2 or counts[kept].sum() < _FEWEST_SWAPPED or evidence < _BEYOND_CHANCE:
        return ()
    return tuple(zip(predicted_class[kept].tolist(), true_class[kept].tolist(), strict=True))


def _is_below_chance(record: Provenance, n_examples: int) -> bool:
    surprise = n_examples * _binary_kl(record["accuracy"], record["chance"])
    return bool(_excess_accuracy(record) < 0 and surprise > _BEYOND_CHANCE)


def _binary_kl(seen: float, expected: float) -> float:
    """Return the KL divergence of two rates. n trials stray this far with probability below exp(-n KL)."""
    return sum(
        p * math.log(p / max(q, 1e-300)) for p, q in ((seen, expected), (1 - seen, 1 - expected)) if p > 0
    )


def _z_above_chance(record: Provenance, n_examples: int) -> float:
    """Return how many standard errors a model is above chance, with or without its own class prior."""
    error = math.sqrt(max(record["chance"] * (1 - record["chance"]), 1 / n_examples) / n_examples)
    return max(_excess_accuracy(record) / error, float(record.get("kappa_z", -math.inf)))


def _excess_accuracy(record: Provenance) -> float:
    return float(record["accuracy"] - record["chance"])


# Whether a model's scores tell the classes apart, however unbalanced the classes are.
#
# Accuracy cannot show this. A useful model may be less accurate than always guessing the majority class, or
# may never predict a rare class although it ranks that class's examples first. So each class's probability is
# divided by its mean over the examples, which removes the model's own prior, and the top class is then tested
# for agreement with the labels.

_VALUES_PER_BLOCK = 1 << 20
# A class is avoided if its own examples predict it this many standard errors less often than others do.
_AVOIDED = -3


class Agreement(NamedTuple):
    """How the prior-corrected predictions agree with the labels."""

    z_score: float  # The z-score of Cohen's kappa, against independent predictions and labels.
    is_permuted: bool  # Whether several classes are predicted clearly less often on their own examples.


def agreement(
    read: Callable[[int, int], np.ndarray],
    labels: np.ndarray,
    n_classes: int,
    weights: np.ndarray | None = None,
) -> Agreement:
    """Test one model against chance. `read(start, stop)` gives the logits of a block of examples."""
    shares = np.full(len(labels), 1 / len(labels)) if weights is None else weights / weights.sum()
    size = 1 / (shares @ shares)
    step = max(1, _VALUES_PER_BLOCK // n_classes)
    blocks = [(start, min(start + step, len(labels))) for start in range(0, len(labels), step)]
    mean = sum(shares[start:stop] @ _softmax(read(start, stop)) for start, stop in blocks)
    predicted = np.concatenate(
        [(_softmax(read(*block)) / np.maximum(mean, 1e-300)).argmax(1) for block in blocks]
    )

    true, predicted_class = (np.bincount(classes, shares, n_classes) for classes in (labels, predicted))
    excess = np.bincount(labels, shares * (predicted == labels), n_classes) - true * predicted_class
    chance = true @ predicted_class
    variance = (
        chance + chance**2 - (true * predicted_class) @ (true + predicted_class)
    )  # Fleiss, Cohen and Everitt (1969)
    by_class = true * (1 - true) * predicted_class * (1 - predicted_class)
    # The least variance is that of one example, so that constant predictions have a z-score of 0.
    total, each = (np.sqrt(np.maximum(spread, 1 / size) / size) for spread in (variance, by_class))
    return Agreement(float(excess.sum() / total), bool(np.count_nonzero(excess / each < _AVOIDED) > 1))


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float64))
    return np.asarray(powers / powers.sum(1, keepdims=True))
