"""A recipe's JSON file, as docs/serving.md specifies it."""

import json
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.poolings import Pooling, checked_pooling
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.arithmetic import STACK
from ensemble_diag.scores.conversion import COLUMNS, KINDS

FORMAT = "ensemble-diag recipe"
VERSION = 3
FIELDS = [
    "members",
    "weights",
    "pooling",
    "temperature",
    "classes",
    "offsets",
    "class_mix",
    "class_mix_examples",
    "fit",
    "scores",
    "readings",
    "labels",
]
OPTIONAL = {
    "positive_class": None,
    "positive_source": None,
    "note": "",
    "parts": None,
    "sets": None,
    "abstention": None,
}
_MOST_BYTES = 200_000_000  # a recipe for a million classes takes under a third of this


def as_text(content: dict[str, Any]) -> str:
    fields = {"format": FORMAT, "version": VERSION, **content}
    dumps = partial(json.dumps, ensure_ascii=False, default=lambda value: value.tolist())
    # Indenting a stack's parts would give each of their thousands of numbers a line.
    parts = ",\n    ".join(map(dumps, fields.pop("parts", ())))
    text = dumps(fields, indent=2)
    return f'{text[:-2]},\n  "parts": [\n    {parts}\n  ]\n}}\n' if parts else f"{text}\n"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The checked fields."""

    def content() -> bytes:
        if (size := Path(path).stat().st_size) > _MOST_BYTES:
            raise ValueError(f"it has {size:,} bytes, past the limit of {_MOST_BYTES:,}")
        return Path(path).read_bytes()

    return _checked(content, str(path))


def parse(text: str) -> dict[str, Any]:
    return _checked(lambda: text, "<text>")


def _checked(text: Callable[[], str | bytes], name: str) -> dict[str, Any]:
    try:
        content = _parsed(text())
        if content["version"] <= VERSION:
            return _fields(content if content["version"] == VERSION else _migrated(content))
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rstrip(".")
        raise ValueError(f"{name} cannot be read as a recipe: {cause}. Make one with select.") from None
    raise ValueError(
        f"The recipe {name} has format version {content['version']}, newer than the version {VERSION} "
        "that this release reads. Upgrade ensemble-diag."
    )


def _parsed(text: str | bytes) -> dict[str, Any]:
    content = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    check_keys(content, ["format", "version"], "it")
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r:.80}")
    if type(content["version"]) not in (int, float) or not content["version"] >= 1 or content["version"] % 1:
        raise ValueError(f"its version is {content['version']!r:.80}, not a whole number from 1")
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it has {key!r} twice")
        content[key] = value
    return content


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a file of format 1 or 2 to the current format."""
    if content["version"] == 1:  # it allowed any other key, so the later keys may be a user's own
        content = content | OPTIONAL | {"readings": {}, "labels": None}
    check_keys(content, ["tau", "log_prior_ratio"], "it")
    check_old_adjustment(content)
    offsets = [0.0 - content["tau"] * ratio for ratio in content["log_prior_ratio"]]
    content = content | {"offsets": offsets, "class_mix": None, "class_mix_examples": None}
    content |= {"positive_class": None, "positive_source": None}
    if isinstance(readings := content.get("readings"), dict):
        content["readings"] = {
            name: reading | {"normalized": None, "masks": False} if isinstance(reading, dict) else reading
            for name, reading in readings.items()
        }
    # Format 2 checked a guarantee against a target prior only if the offsets showed one. A stack kept the
    # prior in its parts, and only its note tells of it. Sets by class hold under any mix.
    is_unchecked = not any(offsets) and "to the target's" in str(content.get("note"))
    for name in ("sets", "abstention"):
        if isinstance(fitted := content.get(name), dict):
            fitted["reweighted"] = False
            if is_unchecked and fitted.get("void", "") is None and not fitted.get("by_class"):
                fitted["void"] = thresholds.UNKNOWN_MIX
    return content


def _fields(content: dict[str, Any]) -> dict[str, Any]:
    check_keys(content, FIELDS, "it")
    fields = {name: content[name] for name in FIELDS}
    fields |= {name: content.get(name, default) for name, default in OPTIONAL.items()}
    check_blend(fields)
    check_scores(content["scores"])
    check_readings(fields["readings"], content["members"])
    return fields


# The fields of a recipe, and what each may hold. A recipe is checked so whether it is loaded or built.

_NUMBERS = (int, float, np.integer, np.floating)
_LARGEST = 1e6  # of a temperature, its inverse, or a term in nats; fits stay far inside it


@dataclass(frozen=True)
class _Value:
    expected: str
    accepts: Callable[[Any], bool]

    def check(self, value: Any, field: str) -> None:
        if not self.accepts(value):
            found = "null" if value is None else reprlib.repr(value)
            raise ValueError(f"A recipe's {field} must be {self.expected}, but is {found}.")


def _number(expected: str, low: float, high: float) -> _Value:
    return _Value(
        expected,
        lambda value: (
            isinstance(value, _NUMBERS) and not isinstance(value, bool) and bool(low <= value <= high)
        ),
    )


def _one_of(*choices: str | None) -> _Value:
    return _Value(f"one of {listing(filter(None, choices))}", lambda value: value in choices)


_TEXT = _Value("text", lambda value: isinstance(value, str))
_LIST = _Value(
    "a list that is not empty", lambda value: isinstance(value, list | tuple | np.ndarray) and len(value) > 0
)
_OBJECT = _Value("an object", lambda value: isinstance(value, Mapping))
_NATS = _number("a number between -1e6 and 1e6", -_LARGEST, _LARGEST)
_ANY_NUMBER = _number("a number", -1e300, 1e300)
_POSITIVE = _number("positive", 1e-300, 1e300)
_SCORE = _Value(
    "a number or null", lambda value: value is None or isinstance(value, float) or _ANY_NUMBER.accepts(value)
)

_SINGLE = {
    "temperature": _number("positive, a number from 1e-6 to 1e6", 1 / _LARGEST, _LARGEST),
    "class_mix_examples": _Value("null or positive", lambda value: value is None or _POSITIVE.accepts(value)),
    "fit": _TEXT,
    "note": _TEXT,
}
_LISTS = {
    ("members", "weights"): _number("positive, a number from 1e-100 to 1e100", 1e-100, 1e100),
    ("classes", "offsets"): _NATS,
}
_FLAG = _Value("true or false", lambda value: isinstance(value, bool))
_READING = {
    "kind": _one_of(*(kind for kind in KINDS if kind != "auto")),
    "columns": _one_of(*COLUMNS, None),
    "rescaled": _FLAG,
    "log_floor": _number("a negative number", -1e39, -1e-100),
    "row_total": _Value("null or positive", lambda value: value is None or _POSITIVE.accepts(value)),
    "normalized": _Value("true, false or null", lambda value: value is None or _FLAG.accepts(value)),
    "masks": _FLAG,
}
_SHARE = _Value("above 0 and below 1", lambda value: _POSITIVE.accepts(value) and value < 1)
_PROBABILITY = _number("a number from 0 to 1", 0, 1)
_ORIGIN = {
    "fit": _TEXT,
    "n_examples": _Value("a whole number from 1", lambda value: type(value) is int and value > 0),
    "one_per_group": _FLAG,
    "reweighted": _FLAG,
    "void": _Value("null or text", lambda value: value is None or _TEXT.accepts(value)),
}


def check_blend(fields: Mapping[str, Any]) -> None:
    """The fields other than the scores and the readings."""
    for field, value in _SINGLE.items():
        value.check(fields[field], field)
    if not isinstance(fields["pooling"], Pooling):
        _TEXT.check(fields["pooling"], "pooling")
        if fields["pooling"] != STACK:
            checked_pooling(fields["pooling"])
    for (names, numbers), each in _LISTS.items():
        for field, value in ((names, _TEXT), (numbers, each)):
            _LIST.check(fields[field], field)
            for position, item in enumerate(fields[field]):
                value.check(item, f"{field}[{position}]")
        if len(set(fields[names])) != len(fields[names]):
            raise ValueError(f"A recipe's {names} must be different names, but are {listing(fields[names])}.")
        if len(fields[numbers]) != len(fields[names]):
            raise ValueError(f"A recipe's {numbers} must be one number for each of its {names}.")
    if len(fields["classes"]) < 2:
        raise ValueError(f"A recipe's classes must be two or more, but are {listing(fields['classes'])}.")
    n_classes = len(fields["classes"])
    _Value(
        "null, or a text for each class",
        lambda labels: (
            labels is None
            or (_LIST.accepts(labels) and len(labels) == n_classes and all(map(_TEXT.accepts, labels)))
        ),
    ).check(fields["labels"], "labels")
    _check_positive_class(fields)
    _check_class_mix(fields, n_classes)
    if fields["pooling"] == STACK:
        _check_parts(fields["parts"], len(fields["members"]), n_classes)
    elif fields["parts"] is not None:
        raise ValueError(f"A recipe has parts only if its pooling is {STACK!r}.")
    _check_thresholds(fields, n_classes)


def _check_positive_class(fields: Mapping[str, Any]) -> None:
    choices = [None, *fields["classes"]] if len(fields["classes"]) == 2 else [None]
    _Value("null, or one of its classes if it has two", lambda name: name in choices).check(
        fields["positive_class"], "positive_class"
    )
    _one_of("option", "column", "name", "position", None).check(fields["positive_source"], "positive_source")


def _check_class_mix(fields: Mapping[str, Any], n_classes: int) -> None:
    if fields["class_mix"] is None:
        _Value("null if its class_mix is", lambda value: value is None).check(
            fields["class_mix_examples"], "class_mix_examples"
        )
        return
    _Value(
        f"null, or a share for each of its {n_classes:,} classes, summing to 1",
        lambda mix: (
            _LIST.accepts(mix)
            and len(mix) == n_classes
            and all(map(_PROBABILITY.accepts, mix))
            and abs(sum(mix) - 1) <= 1e-4
        ),
    ).check(fields["class_mix"], "class_mix")


def check_old_adjustment(content: Mapping[str, Any]) -> None:
    """Check the two fields in which formats 1 and 2 kept the class offsets."""
    _NATS.check(content["tau"], "tau")
    _LIST.check(content["log_prior_ratio"], "log_prior_ratio")
    for position, item in enumerate(content["log_prior_ratio"]):
        _NATS.check(item, f"log_prior_ratio[{position}]")


def _check_thresholds(fields: Mapping[str, Any], n_classes: int) -> None:
    by_class = _Value(
        f"a number from 0 to 1 for each of its {n_classes:,} classes",
        lambda row: _LIST.accepts(row) and len(row) == n_classes and all(map(_PROBABILITY.accepts, row)),
    )
    lone = _Value("null, or a number from 0 to 1", lambda value: value is None or _PROBABILITY.accepts(value))
    for name, values in {
        "sets": {"alpha": _SHARE, "by_class": _FLAG, "thresholds": by_class, **_ORIGIN},
        "abstention": {"max_error": _SHARE, "threshold": lone, **_ORIGIN},
    }.items():
        if fields[name] is not None:
            _OBJECT.check(fields[name], name)
            check_keys(fields[name], list(values), name)
            for field, value in values.items():
                value.check(fields[name][field], f"{name}.{field}")


def _check_parts(parts: Any, n_members: int, n_classes: int) -> None:
    def row(length: int, each: _Value = _NATS) -> _Value:
        return _Value(
            f"a list of {length:,}, each {each.expected}",
            lambda value: _LIST.accepts(value) and len(value) == length and all(map(each.accepts, value)),
        )

    matrix = row(n_classes, row(n_members * n_classes))
    values = {
        "share": _number("positive, a number from 1e-100 to 1", 1e-100, 1),
        "pooling": _one_of("logit", "prob"),
        "weights": row(n_members, _number("a number from 0 to 1", 0, 1)),
        "floor": _number("positive, a number from 1e-300 to 1", 1e-300, 1),
        "power": _NATS,
        "logs": row(n_members),
        "roots": row(n_members),
        "bias": row(n_classes),
        "crossed": _Value(
            f"null, or {matrix.expected}", lambda value: value is None or matrix.accepts(value)
        ),
    }
    _LIST.check(parts, "parts")
    for place, part in enumerate(parts):
        _OBJECT.check(part, f"parts[{place}]")
        check_keys(part, list(values), f"parts[{place}]")
        for field, value in values.items():
            value.check(part[field], f"parts[{place}].{field}")


def check_readings(readings: Any, members: list[str]) -> None:
    _OBJECT.check(readings, "readings")
    if stray := [name for name in readings if name not in members]:
        raise ValueError(f"A recipe's readings must be those of its members, but include {listing(stray)}.")
    for name, reading in readings.items():
        _OBJECT.check(reading, f"readings[{name!r}]")
        check_keys(reading, list(_READING), f"readings[{name!r}]")
        for field, value in _READING.items():
            value.check(reading[field], f"readings[{name!r}].{field}")


def check_scores(scores: Any) -> None:
    _OBJECT.check(scores, "scores")
    for row, values in scores.items():
        _OBJECT.check(values, f"scores[{row!r}]")
        for metric, value in values.items():
            _SCORE.check(value, f"scores[{row!r}][{metric!r}]")


def check_keys(content: Mapping[str, Any], needed: list[str], what: str) -> None:
    """Other keys, such as a user's own notes, are let through."""
    if missing := [key for key in needed if key not in content]:
        raise ValueError(f"{what} has no {listing(missing)}.")
