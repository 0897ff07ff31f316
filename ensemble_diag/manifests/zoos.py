"""Checks a zoo's manifest, and fills in what it may leave out."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ensemble_diag.manifests import rules
from ensemble_diag.manifests.schema import INTERPOLATIONS, Preprocessing, ZooEntry, ZooManifest
from ensemble_diag.manifests.tables import BadKey, child

_NAMED_SPECS = {  # by their first word: the pattern of the rest, and an example
    "timm": (r"[^.]+\..+", "timm/resnet18.a1_in1k"),
    "torchvision": (r"[^.]+\..+", "torchvision/resnet50.IMAGENET1K_V1"),
    "hub": (r"[^/]+/.+/[^/]+", "hub/OWNER/REPO/ENTRY"),
}


def completed_zoo(zoo: ZooManifest, full_name: Callable[[str, str], str]) -> ZooManifest:
    """`full_name(key, data)` gives the one spelling of a data set that the zoo mentions under `key`."""
    if not zoo.models:
        raise BadKey("models", "is empty. Add a [[models]] table for each model.")
    rules.check_distinct("models", [entry.name for entry in zoo.models])
    _check_preprocessing("preprocessing", zoo.preprocessing)
    models = (_completed_entry(f"models[{i}]", entry, zoo, full_name) for i, entry in enumerate(zoo.models))
    return replace(zoo, models=tuple(models))


def _completed_entry(
    key: str, entry: ZooEntry, zoo: ZooManifest, full_name: Callable[[str, str], str]
) -> ZooEntry:
    if not entry.name.strip():
        raise BadKey(f"{key}.name", "is empty. Name the model.")
    if (entry.spec is None) == (entry.unavailable is None):
        raise BadKey(key, f"({entry.name!r}) needs either a `spec` or, in `unavailable`, why it has none.")
    for name, value in entry.meta.items():
        if not isinstance(value, str | int | float):
            raise BadKey(child(f"{key}.meta", name), f"must be text, a number, true or false, not {value!r}.")
    _check_preprocessing(f"{key}.preprocessing", entry.preprocessing)
    return replace(
        entry,
        spec=None if entry.spec is None else _located(f"{key}.spec", entry.spec, zoo.path.parent),
        preprocessing=entry.preprocessing or zoo.preprocessing,
        expected=_accuracies(f"{key}.expected", entry.expected, full_name),
        expected_recropped=_accuracies(f"{key}.expected_recropped", entry.expected_recropped, full_name),
    )


def _located(key: str, spec: str, folder: Path) -> str:
    """A spec that means the same from any working folder: a checkpoint's path starts at the manifest."""
    source, _, rest = spec.partition("/")
    if source in _NAMED_SPECS:
        pattern, example = _NAMED_SPECS[source]
        if not re.fullmatch(pattern, rest):
            raise BadKey(key, f"is {spec!r}, which does not say which weights. Write it like {example!r}.")
        return spec
    if not spec.strip():
        raise BadKey(key, "is empty. Name a model, or the path of a checkpoint.")
    return f"{source}/{folder / rest}" if source == "cifar-resnet" else str(folder / spec)


def _accuracies(
    key: str, given: Mapping[str, float], full_name: Callable[[str, str], str]
) -> dict[str, float]:
    for data, accuracy in given.items():
        if not 0 <= accuracy <= 1:
            raise BadKey(child(key, data), f"must be from 0 to 1, not {accuracy}. For 76.1%, write 0.761.")
    return {full_name(child(key, data), data): accuracy for data, accuracy in given.items()}


def _check_preprocessing(key: str, steps: Preprocessing | None) -> None:
    if steps is None:
        return
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        if len(values) != 3 or not all(map(math.isfinite, values)):
            raise BadKey(f"{key}.{name}", f"must be 3 numbers, for red, green and blue, not {list(values)}.")
    rules.check_positive(f"{key}.std", min(steps.std))
    rules.check_positive(f"{key}.resize", steps.resize)
    rules.check_positive(f"{key}.crop", steps.crop)
    rules.check_choice(f"{key}.interpolation", steps.interpolation, INTERPOLATIONS)
