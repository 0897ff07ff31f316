"""Signs in a model's accuracy that its rows or columns are not what they were taken for."""

import math
from typing import Any, TypedDict

import numpy as np

from ensemble_diag._messages import listing, warn
from ensemble_diag.store.backend import Backend

_WITH_BACKGROUND = 1001
_PEERS = 5  # models of the store that a doubtful one is held against


class Record(TypedDict):
    accuracy: float
    chance: float  # the accuracy that the same guesses would have in a random order


def checked_record(logits: np.ndarray, labels: np.ndarray, whose: str) -> Record:
    guesses, n_classes = logits.argmax(axis=1), logits.shape[1]
    accuracy, shifted = float(np.mean(guesses == labels)), float(np.mean(guesses == labels + 1))
    if n_classes == _WITH_BACKGROUND and shifted > max(5 * accuracy, 0.2):
        raise ValueError(
            f"The scores of {whose} have 1,001 columns, and match the labels only when column 0 is left out "
            f"(accuracy {shifted:.3f}, against {accuracy:.3f}). It is TensorFlow's background class: "
            "give scores[:, 1:], or for files score_columns='1-1000'."
        )
    shares = [np.bincount(classes, minlength=n_classes) / len(labels) for classes in (guesses, labels)]
    return {"accuracy": accuracy, "chance": float(shares[0] @ shares[1])}


def warn_of_chance(backend: Backend, split: str, records: dict[str, Record], n_examples: int) -> None:
    """Warn of new models that do no better than chance, if another model of the split plainly does."""
    doubtful = [name for name, record in records.items() if _lead(record, n_examples) < 3]
    if not doubtful:
        return
    peers = sorted(backend.splits.get(split, set()) - set(records))[:_PEERS]
    others: list[Any] = [*records.values(), *(backend.logits(split, name).provenance for name in peers)]
    good = [other["accuracy"] for other in others if "chance" in other and _lead(other, n_examples) > 10]
    # On few examples, a model that is merely weak cannot be told from chance either.
    doubtful = [
        name for name in doubtful if good and _gain(records[name]) < (max(good) - records[name]["chance"]) / 6
    ]
    if doubtful:
        warn(
            f"On split {split!r}, the accuracy of {listing(doubtful)} is at chance level "
            f"({records[doubtful[0]]['accuracy']:.3f}), while another model reaches {max(good):.3f}. "
            "The rows may be in another order than the labels (a shuffling loader?), or the columns may be."
        )


def _lead(record: Record, n_examples: int) -> float:
    """How many standard errors the accuracy lies above chance."""
    error = math.sqrt(max(record["chance"] * (1 - record["chance"]), 1 / n_examples) / n_examples)
    return _gain(record) / error


def _gain(record: Record) -> float:
    return record["accuracy"] - record["chance"]
