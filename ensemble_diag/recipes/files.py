"""A recipe's JSON file, as docs/serving.md specifies it."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ensemble_diag.recipes import promises, schema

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
    schema.check_keys(content, ["format", "version"], "it")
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
    schema.check_keys(content, ["tau", "log_prior_ratio"], "it")
    schema.check_old_adjustment(content)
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
                fitted["void"] = promises.UNKNOWN_MIX
    return content


def _fields(content: dict[str, Any]) -> dict[str, Any]:
    schema.check_keys(content, FIELDS, "it")
    fields = {name: content[name] for name in FIELDS}
    fields |= {name: content.get(name, default) for name, default in OPTIONAL.items()}
    schema.check_blend(fields)
    schema.check_scores(content["scores"])
    schema.check_readings(fields["readings"], content["members"])
    return fields
