"""Reading, writing and validating a recipe's JSON file, which docs/recipe-format.md specifies.

To add a field, declare it in `BaseRecipe`, list it in `OPTIONAL`, and give it a rule in `check_blend`.
"""

import json
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.poolings import Pooling, checked_pooling
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.arithmetic import STACK
from ensemble_diag.scores.conversion import COLUMNS, KINDS, Reading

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
    "recalibration": None,
    "label_type": None,
    "positive_class": None,
    "positive_source": None,
    "note": "",
    "parts": None,
    "sets": None,
    "abstention": None,
    "operating_point": None,
    "cost_matrix": None,
    "cascade": None,
    "rivals": None,
}
_OPTIONAL_IN_FORMAT_2 = {"note", "parts", "sets", "abstention"}
_MAX_BYTES = 200_000_000  # A recipe for a million classes takes under a third of this.


def as_text(content: dict[str, Any]) -> str:
    """Format a recipe's fields as the text of its file."""
    fields = {"format": FORMAT, "version": VERSION, **content}
    dumps = partial(json.dumps, ensure_ascii=False, default=lambda value: value.tolist())
    # Indenting these would give each of their thousands of numbers a line.
    tables = {name: fields.pop(name) for name in ("cost_matrix", "rivals", "parts") if name in fields}
    cascade = fields.pop("cascade", None)
    entries = [dumps(fields, indent=2).removesuffix("\n}")]
    if cascade:
        lines = ",\n      ".join(map(dumps, cascade["stages"]))
        rest = "".join(
            f"    {dumps(key)}: {dumps(value)},\n" for key, value in cascade.items() if key != "stages"
        )
        entries.append(f'  "cascade": {{\n{rest}    "stages": [\n      {lines}\n    ]\n  }}')
    for name, rows in tables.items():
        lines = ",\n    ".join(map(dumps, rows))
        entries.append(f'  "{name}": [\n    {lines}\n  ]')
    return ",\n".join(entries) + "\n}\n"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a recipe's file, and return the arguments of `Recipe`."""

    def content() -> bytes:
        if (size := Path(path).stat().st_size) > _MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, past the limit of {_MAX_BYTES:,}")
        return Path(path).read_bytes()

    return _load(content, str(path))


def parse(text: str) -> dict[str, Any]:
    """Parse a recipe's JSON text, and return the arguments of `Recipe`."""
    return _load(lambda: text, "<text>")


def _load(text: Callable[[], str | bytes], name: str) -> dict[str, Any]:
    """Parse, migrate and check a recipe, and name its source in any error."""
    try:
        content = _parsed(text())
        if content["version"] <= VERSION:
            return _recipe_fields(content if content["version"] == VERSION else _migrated(content))
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rstrip(".")
        raise ValueError(f"{name} cannot be read as a recipe: {cause}. Make one with select.") from None
    raise ValueError(
        f"The recipe {name} has format version {content['version']}, newer than the version {VERSION} "
        "that this release reads. Upgrade ensemble-diag."
    )


def _parsed(text: str | bytes) -> dict[str, Any]:
    """Parse the JSON, and check that it declares the recipe format and a version."""
    content = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    _check_keys(content, ["format", "version"], "it")
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r:.80}")
    if type(content["version"]) not in (int, float) or not content["version"] >= 1 or content["version"] % 1:
        raise ValueError(f"its version is {content['version']!r:.80}, not a whole number from 1")
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a key that occurs twice."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it has {key!r} twice")
        content[key] = value
    return content


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a file of format 1 or 2 to the current format."""
    if content["version"] == 1:  # Format 1 allowed extra keys, so a later format's key may be a user's own.
        content = content | OPTIONAL | {"readings": {}, "labels": None}
    _check_old_offsets(content)
    offsets = [0.0 - content["tau"] * ratio for ratio in content["log_prior_ratio"]]
    content = content | {"offsets": offsets, "class_mix": None, "class_mix_examples": None}
    content |= dict.fromkeys(OPTIONAL.keys() - _OPTIONAL_IN_FORMAT_2)
    if isinstance(readings := content.get("readings"), dict):
        content["readings"] = {
            name: reading | {"normalized": None, "masks": False} if isinstance(reading, dict) else reading
            for name, reading in readings.items()
        }
    # Format 2 checked a guarantee against a target prior only if the offsets were not zero. A stack kept the
    # prior in its parts instead, so only its note shows that it had one. Sets by class hold under any mix.
    is_unchecked = not any(offsets) and "to the target's" in str(content.get("note"))
    for name in ("sets", "abstention"):
        if isinstance(fitted := content.get(name), dict):
            fitted["reweighted"] = False
            if is_unchecked and fitted.get("void", "") is None and not fitted.get("by_class"):
                fitted["void"] = thresholds.UNKNOWN_MIX
    return content


def _recipe_fields(content: dict[str, Any]) -> dict[str, Any]:
    _check_keys(content, FIELDS, "it")
    fields = {name: content[name] for name in FIELDS}
    fields |= {name: content.get(name, default) for name, default in OPTIONAL.items()}
    check_blend(fields)
    _check_scores(content["scores"])
    _check_readings(fields["readings"], content["members"])
    readings = fields["readings"].items()
    fields["readings"] = {name: Reading(**{key: each[key] for key in _READING}) for name, each in readings}
    return fields


# The schema. The same checks apply whether a recipe is loaded or built.

_NUMBERS = (int, float, np.integer, np.floating)
_LARGEST = 1e6  # This bounds a temperature, its inverse and any coefficient. Fits stay far inside it.


@dataclass(frozen=True)
class _Rule:
    """A test of a field's value, with a description of valid values for the error message."""

    expected: str
    accepts: Callable[[Any], bool]

    def check(self, value: Any, field: str) -> None:
        if not self.accepts(value):
            found = "null" if value is None else reprlib.repr(value)
            raise ValueError(f"A recipe's {field} must be {self.expected}, but is {found}.")


def _number(expected: str, low: float, high: float) -> _Rule:
    return _Rule(
        expected,
        lambda value: (
            isinstance(value, _NUMBERS) and not isinstance(value, bool) and bool(low <= value <= high)
        ),
    )


def _one_of(*choices: str | None) -> _Rule:
    return _Rule(f"one of {listing(filter(None, choices))}", lambda value: value in choices)


def _optional(rule: _Rule) -> _Rule:
    return _Rule(f"null or {rule.expected}", lambda value: value is None or rule.accepts(value))


def _list_of(length: int, each: _Rule) -> _Rule:
    return _Rule(
        f"a list of {length:,}, each {each.expected}",
        lambda value: _LIST.accepts(value) and len(value) == length and all(map(each.accepts, value)),
    )


_TEXT = _Rule("text", lambda value: isinstance(value, str))
_FLAG = _Rule("true or false", lambda value: isinstance(value, bool))
_LIST = _Rule(
    "a list that is not empty", lambda value: isinstance(value, list | tuple | np.ndarray) and len(value) > 0
)
_OBJECT = _Rule("an object", lambda value: isinstance(value, Mapping))
_COEFFICIENT = _number("a number between -1e6 and 1e6", -_LARGEST, _LARGEST)
_ANY_NUMBER = _number("a number", -1e300, 1e300)
_POSITIVE = _number("positive", 1e-300, 1e300)
_PROBABILITY = _number("a number from 0 to 1", 0, 1)
_SHARE = _Rule("above 0 and below 1", lambda value: _POSITIVE.accepts(value) and value < 1)
_COUNT = _Rule("a whole number from 1", lambda value: type(value) is int and value > 0)
_SCORE = _optional(_Rule("a number", lambda value: isinstance(value, float) or _ANY_NUMBER.accepts(value)))

_SCALARS = {
    "temperature": _number("positive, a number from 1e-6 to 1e6", 1 / _LARGEST, _LARGEST),
    "class_mix_examples": _optional(_POSITIVE),
    "positive_source": _one_of("option", "column", "name", "position", None),
    "label_type": _one_of("int", "float", "bool", None),
    "fit": _TEXT,
    "note": _TEXT,
}
_LISTS = {
    ("members", "weights"): _number("positive, a number from 1e-100 to 1e100", 1e-100, 1e100),
    ("classes", "offsets"): _COEFFICIENT,
}
_READING = {
    "kind": _one_of(*(kind for kind in KINDS if kind != "auto")),
    "columns": _one_of(*COLUMNS, None),
    "rescaled": _FLAG,
    "log_floor": _number("a negative number", -1e39, -1e-100),
    "row_total": _optional(_POSITIVE),
    "normalized": _optional(_FLAG),
    "masks": _FLAG,
}
# Every fitted threshold records the examples that it was fitted on, and whether its guarantee holds.
_ORIGIN = {
    "fit": _TEXT,
    "n_examples": _COUNT,
    "one_per_group": _FLAG,
    "reweighted": _FLAG,
    "void": _optional(_TEXT),
}


def check_blend(fields: Mapping[str, Any]) -> None:
    """Check all of a recipe's fields, except for its scores and readings."""
    for field, rule in _SCALARS.items():
        rule.check(fields[field], field)
    if not isinstance(fields["pooling"], Pooling):
        _TEXT.check(fields["pooling"], "pooling")
        if fields["pooling"] != STACK:
            checked_pooling(fields["pooling"])
    for (names, numbers), each in _LISTS.items():
        for field, rule in ((names, _TEXT), (numbers, each)):
            _LIST.check(fields[field], field)
            for position, item in enumerate(fields[field]):
                rule.check(item, f"{field}[{position}]")
        if len(set(fields[names])) != len(fields[names]):
            raise ValueError(f"A recipe's {names} must be different names, but are {listing(fields[names])}.")
        if len(fields[numbers]) != len(fields[names]):
            raise ValueError(f"A recipe's {numbers} must be one number for each of its {names}.")
    if len(fields["classes"]) < 2:
        raise ValueError(f"A recipe's classes must be two or more, but are {listing(fields['classes'])}.")
    n_classes = len(fields["classes"])
    _optional(_list_of(n_classes, _TEXT)).check(fields["labels"], "labels")
    typed_labels(fields["labels"] or fields["classes"], fields["label_type"])
    positives = [None, *fields["classes"]] if n_classes == 2 else [None]
    _Rule("null, or one of its classes if it has two", lambda name: name in positives).check(
        fields["positive_class"], "positive_class"
    )
    _check_class_mix(fields, n_classes)
    if fields["pooling"] == STACK:
        _check_parts(fields["parts"], len(fields["members"]), n_classes)
    elif fields["parts"] is not None:
        raise ValueError(f"A recipe has parts only if its pooling is {STACK!r}.")
    _check_thresholds(fields, n_classes)
    if fields["rivals"] is not None:
        _check_rivals(fields["rivals"], n_classes)
    if fields["cascade"] is not None:
        _check_cascade(fields["cascade"], list(fields["members"]), n_classes)


def typed_labels(names: Sequence[str], label_type: str | None) -> np.ndarray:
    """Convert the class names to the type that the user's labels had."""
    flags = {"0": False, "1": True, "False": False, "True": True}
    converters: dict[str | None, Any] = {None: str, "int": int, "float": float, "bool": flags.__getitem__}
    try:
        return np.array([*map(converters[label_type], names)])
    except (KeyError, ValueError):
        raise ValueError(
            f"A recipe's label_type must be null for the classes {listing(names)}, but is {label_type!r}."
        ) from None


def _check_class_mix(fields: Mapping[str, Any], n_classes: int) -> None:
    if fields["class_mix"] is None:
        for name in ("class_mix_examples", "recalibration"):
            _Rule("null if its class_mix is", lambda value: value is None).check(fields[name], name)
        return
    _Rule(
        f"null, or a share for each of its {n_classes:,} classes, summing to 1",
        lambda mix: _list_of(n_classes, _PROBABILITY).accepts(mix) and abs(sum(mix) - 1) <= 1e-4,
    ).check(fields["class_mix"], "class_mix")
    if fields["recalibration"] is not None:
        rules = {
            "power": _number("a number from 0.1 to 10", 0.1, 10),
            "bias": _list_of(n_classes, _COEFFICIENT),
        }
        _check_object(fields["recalibration"], rules, "recalibration")


def _check_parts(parts: Any, n_members: int, n_classes: int) -> None:
    _LIST.check(parts, "parts")
    for position, part in enumerate(parts):
        _check_object(part, _part_rules(n_members, n_classes), f"parts[{position}]")


def _part_rules(n_members: int, n_classes: int) -> dict[str, _Rule]:
    return {
        "share": _number("positive, a number from 1e-100 to 1", 1e-100, 1),
        "pooling": _one_of("logit", "prob"),
        "weights": _list_of(n_members, _PROBABILITY),
        "floor": _number("positive, a number from 1e-300 to 1", 1e-300, 1),
        "power": _COEFFICIENT,
        "logs": _list_of(n_members, _COEFFICIENT),
        "roots": _list_of(n_members, _COEFFICIENT),
        "bias": _list_of(n_classes, _COEFFICIENT),
        "crossed": _optional(_list_of(n_classes, _list_of(n_members * n_classes, _COEFFICIENT))),
    }


def _check_rivals(rivals: Any, n_classes: int) -> None:
    rules = {
        "members": _Rule(
            "a list of names", lambda names: _LIST.accepts(names) and all(map(_TEXT.accepts, names))
        ),
        "temperature": _SCALARS["temperature"],
        "offsets": _list_of(n_classes, _COEFFICIENT),
        "class_mix": _list_of(n_classes, _PROBABILITY),
    }
    _list_of(2, _OBJECT).check(rivals, "rivals")
    for position, rival in enumerate(rivals):
        _check_object(rival, rules, f"rivals[{position}]")


def _check_cascade(cascade: Any, members: list[str], n_classes: int) -> None:
    amount, null = _number("a number of 0 or more", 0, 1e300), _Rule("null", lambda value: value is None)
    rules = {"max_change": _SHARE, "changed": _PROBABILITY, "mean_cost": amount, "stages": _LIST}
    rules |= {"regrets": _optional(_list_of(n_classes, _list_of(n_classes, amount))), "scores": _OBJECT}
    _check_object(cascade, rules | _ORIGIN, "cascade")
    _LIST.check(list(cascade["scores"]), "cascade.scores")
    _check_scores(cascade["scores"], "cascade.scores")
    order: list[Any] = []
    for position, stage in enumerate(cascade["stages"]):
        name, is_last = f"cascade.stages[{position}]", position == len(cascade["stages"]) - 1
        exit_rules = {"margin": null, "part": null} if is_last else {"margin": amount, "part": _OBJECT}
        _check_object(stage, {"members": _LIST, "share": _PROBABILITY, "cost": amount} | exit_rules, name)
        order += list(stage["members"])
        if not is_last:
            _check_object(stage["part"], _part_rules(len(order), n_classes), f"{name}.part")
    if not all(map(_TEXT.accepts, order)) or sorted(order) != sorted(members):
        raise ValueError(f"A recipe's cascade.stages must run each member once, but run {listing(order)}.")


def _check_thresholds(fields: Mapping[str, Any], n_classes: int) -> None:
    for name, rules in {
        "sets": {"alpha": _SHARE, "by_class": _FLAG, "thresholds": _list_of(n_classes, _PROBABILITY)},
        "abstention": {"max_error": _SHARE, "threshold": _optional(_PROBABILITY)},
        "operating_point": {
            "target": _one_of(*thresholds.TARGETS),
            "level": _SHARE,
            "threshold": _PROBABILITY,
        }
        | dict.fromkeys(thresholds.TARGETS, _optional(_PROBABILITY)),
    }.items():
        if fields[name] is not None:
            _check_object(fields[name], rules | _ORIGIN, name)
    if (worst := (fields["sets"] or {}).get("worst_class")) is not None:
        rules = {"class": _one_of(*fields["classes"]), "coverage": _PROBABILITY, "n_examples": _COUNT}
        _check_object(worst, rules, "sets.worst_class")
    _optional(_list_of(n_classes, _list_of(n_classes, _ANY_NUMBER))).check(
        fields["cost_matrix"], "cost_matrix"
    )
    if fields["operating_point"] is not None and (n_classes > 2 or fields["cost_matrix"] is not None):
        raise ValueError("A recipe has an operating_point only if it has two classes and no cost_matrix.")


def _check_old_offsets(content: Mapping[str, Any]) -> None:
    """Check the two fields in which formats 1 and 2 kept the class offsets."""
    _check_keys(content, ["tau", "log_prior_ratio"], "it")
    _COEFFICIENT.check(content["tau"], "tau")
    _LIST.check(content["log_prior_ratio"], "log_prior_ratio")
    for position, item in enumerate(content["log_prior_ratio"]):
        _COEFFICIENT.check(item, f"log_prior_ratio[{position}]")


def _check_readings(readings: Any, members: list[str]) -> None:
    _OBJECT.check(readings, "readings")
    if stray := [name for name in readings if name not in members]:
        raise ValueError(f"A recipe's readings must be those of its members, but include {listing(stray)}.")
    for name, reading in readings.items():
        _check_object(reading, _READING, f"readings[{name!r}]")


def _check_scores(scores: Any, name: str = "scores") -> None:
    _OBJECT.check(scores, name)
    for row, values in scores.items():
        _OBJECT.check(values, f"{name}[{row!r}]")
        for metric, value in values.items():
            _SCORE.check(value, f"{name}[{row!r}][{metric!r}]")


def _check_object(content: Any, rules: Mapping[str, _Rule], name: str) -> None:
    """Check that a field is an object in which each key of `rules` has a valid value."""
    _OBJECT.check(content, name)
    _check_keys(content, list(rules), name)
    for key, rule in rules.items():
        rule.check(content[key], f"{name}.{key}")


def _check_keys(content: Mapping[str, Any], needed: list[str], what: str) -> None:
    """Check that the needed keys are present. Other keys, such as a user's own notes, are allowed."""
    if missing := [key for key in needed if key not in content]:
        raise ValueError(f"{what} has no {listing(missing)}.")
