"""Checking one model's predictions and converting them to logits in the order of their split.

Stores and recipes both use this, so that served scores are read exactly as the fitted ones were.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag._messages import check_name, option, warn
from ensemble_diag.readers.objects import unpack_objects
from ensemble_diag.records import Axes, Predictions, Provenance
from ensemble_diag.scores.arrays import as_array, is_ragged, padded
from ensemble_diag.scores.conversion import (
    COLUMNS,
    GAP,
    KINDS,
    LOG_FLOOR,
    PADDED,
    SLACK,
    SUM_TOLERANCE,
    ModelLabel,
    Reading,
    as_matrix,
    checked_values,
    in_words,
    to_logits,
)
from ensemble_diag.scores.detection import are_log_probabilities, detect_kind, sums_to_one
from ensemble_diag.store.contradictions import ScoresAsRead, check_not_top_confidence, contradiction
from ensemble_diag.validation.alignment import aligned
from ensemble_diag.validation.axes import check_columns_are_classes
from ensemble_diag.validation.ids import OtherRowsError
from ensemble_diag.validation.labels import check_task, label_type, named_class, with_classes_of_labels
from ensemble_diag.validation.meta import check_fits, check_limits

# Decides how to read checked (example, column) values. Its `columns` is the default for a lone one.
Chooser = Callable[[np.ndarray, Predictions, ModelLabel], Reading]


@dataclass(frozen=True, eq=False)
class Ingested:
    """One model's checked logits, and what was learned while reading them."""

    logits: np.ndarray  # This is a new array, in which a zero probability is -inf.
    axes: Axes  # The split's axes, updated with any classes, ids or labels that this model adds.
    reading: Reading
    given: Predictions  # The input, with its objects unpacked and its scores removed.
    uneven: bool  # Whether declared probabilities have unequal row sums, or a common sum below 1.
    doubt: str | None  # How the data contradict the reading. A store raises this, and a recipe warns.
    others: tuple[Predictions, ...] = ()  # Like `given`, for the predictions that were averaged with it.


def owner(given: Predictions, split: str) -> str:
    """Name a model for a message, as in "The scores of 'vgg' (from vgg.csv) on split 'test'"."""
    source = f" (from {given.provenance['source']})" if "source" in given.provenance else ""
    return f"{given.name!r}{source} on split {split!r}"


def declared_or_detected(values: np.ndarray, given: Predictions, where: ModelLabel) -> Reading:
    """Decide how to read scores, from `kind=` if it was given and otherwise from their values."""
    kind = _detected(values, given, where) if given.own_kind == "auto" else given.own_kind
    if kind == "logits" and values.shape[1] > 1:
        return Reading(kind, normalized=are_log_probabilities(values))
    if kind != "probs" or values.shape[1] == 1 or sums_to_one(values).all():
        return Reading(kind)
    sums = values.sum(axis=1, dtype=np.float64)
    is_even = sums.min() > 0 and np.ptp(sums) <= 2 * SUM_TOLERANCE * sums.max()
    return Reading(kind, rescaled=True, row_total=float(f"{np.median(sums):.4g}") if is_even else None)


def _detected(values: np.ndarray, given: Predictions, where: ModelLabel) -> str:
    if given.axes_given and given.among_others and values.shape[1] == 1 and np.isin(values, (0, 1)).all():
        warn(
            f"The scores of {where} are all 0 or 1, and were read as probabilities. If they are the true "
            f"classes, give them as {option('labels')} or {option('label_column')}. If they are a model's, "
            f"pass {where.kind('probs')}."
        )
        return "probs"
    return detect_kind(values, where)


def ingested(
    given: Predictions,
    axes: Axes,
    split: str,
    choose: Chooser = declared_or_detected,
    *,
    serving: bool = False,
) -> Ingested:
    """Check and convert one model's predictions, for a store or, if `serving`, for a recipe."""
    found = _ingest_one(given, axes, owner(given, split), choose, serving)
    if not given.averaged:
        return found
    total, axes = _log_probs(found.logits), found.axes
    for part in given.averaged:
        where = owner(replace(part, name=given.name), split)
        try:
            other = _ingest_one(replace(part, name=given.name), axes, where, choose, serving)
        except OtherRowsError as error:
            raise ValueError(
                f"{error} {option('average')} is for files that hold the same rows. If each holds its own "
                f"fold's rows, use {option('join')} in its place."
            ) from None
        if other.reading.kind != found.reading.kind:
            raise ValueError(
                f"The scores of {where} were read as {in_words(other.reading.kind)}, but the first fold's as "
                f"{in_words(found.reading.kind)}. Save them alike, or say what they are with "
                f"{option('kind')}."
            )
        found = replace(found, others=(*found.others, other.given), doubt=found.doubt or other.doubt)
        total, axes = np.logaddexp(total, _log_probs(other.logits)), other.axes
    return replace(found, logits=(total - np.log(1 + len(given.averaged))).astype(np.float32), axes=axes)


def _log_probs(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=np.float64)


def _ingest_one(given: Predictions, axes: Axes, where: str, choose: Chooser, serving: bool) -> Ingested:
    check_name("kind", given.own_kind, KINDS)
    given = unpack_objects(given, where, axes=axes)
    label = ModelLabel(where, given.name if given.among_others else None)
    if is_ragged(given.scores):
        given = _with_padding(given, axes, label, choose)
    shape: tuple[int, ...] = getattr(given.scores, "shape", ())
    if len(shape) == 2:  # Check the size before a lazy array is read.
        check_limits(f"The array of {where}", examples=shape[0], classes=shape[1])
        check_fits(f"The array of {where}", shape)
    values = checked_values(as_matrix(given.scores, where)[None], [where])[0]
    given = replace(given, scores=None, averaged=())
    if values.shape[1] == 1:
        check_not_top_confidence(values[:, 0], given, label, serving=serving)
    if given.labels is not None:
        check_task(given.labels, values.shape[1], where)
    labels = axes.labels if given.labels is None and given.example_ids is None else given.labels
    if labels is not None and not given.axes_given and not given.trained_here:
        check_columns_are_classes(values, labels, where, logits=given.own_kind == "logits")

    reading = choose(values, given, label)
    if values.shape[1] > 1:
        reading = replace(reading, columns="all")
    else:
        given, reading = _lone_column(given, reading, axes)
    own_logits = to_logits(values[None], reading, [label])[0]
    logits, axes, own_labels = aligned(own_logits, given, axes, where)
    scores = ScoresAsRead(values, own_logits, own_labels, reading, given, label, axes.classes)
    doubt = contradiction(scores, serving=serving)
    if reading.is_one_column and class_names(given) == axes.classes[::-1]:
        reading = reading.swapped()
    return Ingested(logits, axes, reading, given, reading.rescaled and (reading.row_total or 0) < 1, doubt)


def _with_padding(given: Predictions, axes: Axes, where: ModelLabel, choose: Chooser) -> Predictions:
    """Pad rows of different lengths with masks: 0 among probabilities, and -inf among logits."""
    n_classes = len(class_names(given) or ()) or axes.n_classes or given.n_columns or 0
    rows = padded(given.scores, f"The scores of {where}", n_classes)
    are_shares = rows.min() >= -SLACK and choose(rows.filled(0), given, where).is_probability
    zero = 0 if are_shares else -np.inf
    noted = {PADDED: True} if rows.min() > zero else {}
    return replace(given, scores=rows.filled(zero), provenance=given.provenance | noted)


def _lone_column(given: Predictions, reading: Reading, axes: Axes) -> tuple[Predictions, Reading]:
    """Decide which of two classes a single column of scores is for."""
    if given.classes is None and axes.class_names is None:
        given = with_classes_of_labels(given)
    position = named_class(given.column_name, class_names(given) or axes.class_names, given.label_base)
    if position is not None:
        return given, replace(reading, columns=COLUMNS[1 + position])
    return given, reading if reading.is_one_column else replace(reading, columns="second")


def class_names(given: Predictions) -> list[str] | None:
    if given.classes is None:
        return None
    names: list[str] = as_array(given.classes, "The class names").astype(str).ravel().tolist()
    return names


# Provenance: what a store records about how a model's scores were read

_LEAST_LOG = -745.0  # This is about the log of the smallest positive float64.
_FLOAT32_ERROR = 1e-4


def provenance_of_reading(found: Ingested, log_floor: float | None) -> Provenance:
    """Build the record of how a model's scores were read."""
    reading, given = found.reading, found.given
    optional = {
        "log_floor": log_floor,
        "rescaled": reading.rescaled or None,
        "row_total": reading.row_total,
        "normalized": reading.normalized,
        "kind_detected": given.own_kind == "auto" or None,
        "first_label": None if given.labels is None else _first_label(given),
        "label_type": given.provenance.get("label_type", label_type(given.labels)),
        "column_name": given.column_name if reading.is_one_column else None,
    }
    return {
        **given.provenance,
        "kind": reading.kind,
        "floor": None if log_floor is None else math.exp(log_floor),
        "columns": reading.columns,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _first_label(given: Predictions) -> int | None:
    """Return the label of the first class, if that is a number other than 0."""
    labels = as_array(given.labels, "The labels")
    signed = labels.ndim == 1 and labels.dtype.kind in "if" and labels.min() == -1
    return -1 if signed else given.label_base or None


def reading_of(provenance: Provenance) -> Reading:
    """Recover from its provenance how a model's scores were read."""
    log_floor = _log_floor(provenance)
    return Reading(
        provenance.get("kind", "logits"),
        provenance.get("columns"),
        provenance.get("rescaled", False),
        LOG_FLOOR if log_floor is None else log_floor,
        provenance.get("row_total"),
        provenance.get("normalized"),
    )


def zeros_below(provenance: Provenance) -> float | None:
    """Return the stored log-probability below which a cell was a zero, or None if there were none."""
    if (log_floor := _log_floor(provenance)) is None:
        return None
    # Where only `floor` is recorded, the zeros lie on it and not below it.
    return log_floor - GAP / 2 if "log_floor" in provenance else log_floor + _FLOAT32_ERROR


def _log_floor(provenance: Provenance) -> float | None:
    if "log_floor" in provenance:
        return float(provenance["log_floor"])
    floor = provenance.get("floor")
    return None if floor is None else math.log(floor) if floor > 0 else _LEAST_LOG
