"""Signs in a model's accuracy that its rows or columns are not what they were taken for."""

import math
from dataclasses import dataclass

import numpy as np

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.ingest.chance import agreement
from ensemble_diag.store.ingest.model import Ingested
from ensemble_diag.store.ingest.provenance import reading_of
from ensemble_diag.store.records import FOLDS, Axes, Provenance

_WITH_BACKGROUND = 1001
_OTHER_CLASS = "The lone column may be for the other class: head it with its class's name, as in 'prob_0'"
_PEERS = 5  # models of the store that a doubtful one is held against
_PLAINLY_GOOD = 10  # standard errors above chance
_FEWEST_SWAPPED = 20  # rows
_BEYOND_CHANCE = 12  # in nats: chance gives such a result less than once in 160,000 times


@dataclass(frozen=True, eq=False)
class Findings:
    """What is kept of a new model, once its logits have been put away."""

    provenance: (
        Provenance  # on a labelled split, with its "accuracy" and the "chance" level of its predictions
    )
    uneven: bool
    judged: bool = False  # whether a poor accuracy would be a sign of rows or columns out of order
    labelled_by_fold: bool = False
    true_zeros: int = 0  # zero probabilities on the true class
    swaps: tuple[tuple[int, int], ...] = ()  # (predicted class, the other class that it nearly always means)


def examined(found: Ingested, logits: np.ndarray, provenance: Provenance, whose: str) -> Findings:
    labels = found.axes.labels
    if labels is None:
        return Findings(provenance, found.uneven)
    predicted, n_classes = logits.argmax(axis=1), logits.shape[1]
    accuracy, shifted = float(np.mean(predicted == labels)), float(np.mean(predicted == labels + 1))
    if n_classes == _WITH_BACKGROUND and shifted > max(5 * accuracy, 0.2):
        raise ValueError(
            f"The scores of {whose} have 1,001 columns, and match the labels only when column 0 is left out "
            f"(accuracy {shifted:.3f}, against {accuracy:.3f}). It is TensorFlow's background class: give "
            f"scores[:, 1:], or for files {option('score_columns', '1-1000')}."
        )
    counts = [np.bincount(classes, minlength=n_classes) for classes in (predicted, labels)]
    provenance = provenance | {
        "accuracy": accuracy,
        "chance": float(counts[0] @ counts[1]) / len(labels) ** 2,
    }
    if (
        _lead(provenance, len(labels)) <= _PLAINLY_GOOD
    ):  # on unbalanced classes, accuracy can hide a good model
        corrected = agreement(lambda start, stop: logits[start:stop], labels, n_classes)
        if not corrected.is_permuted:
            provenance = provenance | {"kappa_z": round(corrected.z_score, 2)}
    return Findings(
        provenance,
        found.uneven,
        judged=not found.given.trained_here,
        labelled_by_fold=found.given.labelled_by_fold,
        true_zeros=int(np.isneginf(found.logits[np.arange(len(labels)), labels]).sum()),
        swaps=_swaps(predicted, labels, *counts),
    )


def warn_of_accuracies(backend: Backend, split: str, axes: Axes, models: dict[str, Findings]) -> None:
    judged = {name: found for name, found in models.items() if found.judged}
    named = _warn_of_chance(backend, split, judged, axes.shape[0])
    _warn_of_order({name: judged[name] for name in judged if name not in named}, split, axes, len(models))


def _warn_of_chance(backend: Backend, split: str, models: dict[str, Findings], n_examples: int) -> list[str]:
    """Warn of new models that do no better than chance, if another model of the split plainly does."""
    records = {name: found.provenance for name, found in models.items()}
    doubtful = [name for name, record in records.items() if _lead(record, n_examples) < 3]
    if not doubtful:
        return []
    peers = sorted(backend.splits.get(split, set()) - set(records))[:_PEERS]
    others = [*records.values(), *(backend.logits(split, name).provenance for name in peers)]
    best = max((other for other in others if "chance" in other), key=lambda other: _lead(other, n_examples))
    if (best_lead := _lead(best, n_examples)) <= _PLAINLY_GOOD:
        return []
    # On few examples, a model that is merely weak cannot be told from chance either.
    doubtful = [name for name in doubtful if _lead(records[name], n_examples) < best_lead / 6]
    if doubtful:
        lone = reading_of(records[doubtful[0]]).is_one_column
        warn(
            f"On split {split!r}, the accuracy of {listing(doubtful)} is at chance level or below "
            f"({records[doubtful[0]]['accuracy']:.3f}), while another model clearly beats chance. "
            "The rows may be in another order than the labels (a shuffling loader?)"
            f"{'. ' + _OTHER_CLASS if lone else ', or the columns may be'}."
        )
    return doubtful


def _warn_of_order(models: dict[str, Findings], split: str, axes: Axes, n_models: int) -> None:
    """Warn of models that are wrong too regularly for it to be chance."""
    below = [name for name, found in models.items() if _is_below_chance(found.provenance, axes.shape[0])]
    if not (suspects := below or [name for name, found in models.items() if found.swaps]):
        _warn_of_joined_rows(models, split, axes)
        return
    first = models[suspects[0]]
    who = "every model" if len(suspects) == n_models > 1 else listing(suspects)
    state = "is below chance" if below else "mixes up classes in a regular way"
    pairs = [f"{axes.classes[said]!r} for {axes.classes[meant]!r}" for said, meant in first.swaps[:3]]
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


def _warn_of_joined_rows(models: dict[str, Findings], split: str, axes: Axes) -> None:
    records, n_examples = [found.provenance for found in models.values()], axes.shape[0]
    if n_examples < 100 or not records:
        return
    if not all(FOLDS in each and _lead(each, n_examples) < 2.5 for each in records):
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
    """Pairs that take most of both their row and their column of the confusion matrix, off its diagonal."""
    wrong = predicted != labels
    cells, counts = np.unique(predicted[wrong] * len(n_true) + labels[wrong], return_counts=True)
    said, meant = np.divmod(cells, len(n_true))
    regular = np.flatnonzero(counts >= 0.6 * np.maximum(n_predicted[said], n_true[meant]))
    regular = regular[np.argsort(-counts[regular], kind="stable")]
    # Columns that are out of order make a cycle: what one class is taken for is itself mistaken.
    kept = regular[np.isin(meant[regular], said[regular])]
    evidence = sum(
        n_predicted[said[at]]
        * _divergence(counts[at] / n_predicted[said[at]], n_true[meant[at]] / len(labels))
        - 2 * math.log(len(n_true))  # for having picked the pair from among all the classes
        for at in kept
    )
    if len(kept) < 2 or counts[kept].sum() < _FEWEST_SWAPPED or evidence < _BEYOND_CHANCE:
        return ()
    return tuple(zip(said[kept].tolist(), meant[kept].tolist(), strict=True))


def _is_below_chance(record: Provenance, n_examples: int) -> bool:
    surprise = n_examples * _divergence(record["accuracy"], record["chance"])
    return bool(_gain(record) < 0 and surprise > _BEYOND_CHANCE)


def _divergence(seen: float, expected: float) -> float:
    """Of two shares. n trials are this far out with a probability under exp(-n * divergence)."""
    return sum(
        p * math.log(p / max(q, 1e-300)) for p, q in ((seen, expected), (1 - seen, 1 - expected)) if p > 0
    )


def _lead(record: Provenance, n_examples: int) -> float:
    """How many standard errors the model lies above chance, as it stands or with its prior removed."""
    error = math.sqrt(max(record["chance"] * (1 - record["chance"]), 1 / n_examples) / n_examples)
    return max(_gain(record) / error, float(record.get("kappa_z", -math.inf)))


def _gain(record: Provenance) -> float:
    return float(record["accuracy"] - record["chance"])
