"""What a store records of how a model's scores were read, and what can be learnt from that later."""

import math

from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.reading import LOG_FLOOR, Reading
from ensemble_diag.scores.zeros import GAP
from ensemble_diag.store.ingest.model import Ingested
from ensemble_diag.store.records import Predictions, Provenance

_LEAST_LOG = -745.0  # of a positive float64
_FLOAT32_ERROR = 1e-4


def provenance_of_reading(found: Ingested, log_floor: float | None) -> Provenance:
    reading, given = found.reading, found.given
    optional = {
        "log_floor": log_floor,
        "rescaled": reading.rescaled or None,
        "row_total": reading.row_total,
        "normalized": reading.normalized,
        "kind_detected": given.own_kind == "auto" or None,
        "first_label": None if given.labels is None else _first_label(given),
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
    """What the labels call the first class, if that is a number other than 0."""
    labels = as_array(given.labels, "The labels")
    signed = labels.ndim == 1 and labels.dtype.kind in "if" and labels.min() == -1
    return -1 if signed else given.label_base or None


def reading_of(provenance: Provenance) -> Reading:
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
    """The stored log-probability under which a cell was a zero. None if the model had no zeros."""
    if (log_floor := _log_floor(provenance)) is None:
        return None
    # Where only `floor` is recorded, the zeros lie on it and not below it.
    return log_floor - GAP / 2 if "log_floor" in provenance else log_floor + _FLOAT32_ERROR


def _log_floor(provenance: Provenance) -> float | None:
    if "log_floor" in provenance:
        return float(provenance["log_floor"])
    floor = provenance.get("floor")
    return None if floor is None else math.log(floor) if floor > 0 else _LEAST_LOG
