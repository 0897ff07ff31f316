"""Which class each folder of images is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ensemble_diag._extras import require
from ensemble_diag._messages import listing

CLASS_LIST, IMAGENET, NUMBERS, SORTED_NAMES = "classes.txt", "ImageNet-1k", "folder numbers", "sorted names"
_WORDNET_ID = re.compile(r"n[0-9]{8}")
_NUMBER = re.compile(r"[0-9]{1,9}")
_LIST_THEM = (
    f"list the classes in a {CLASS_LIST} in that folder, one a line in the order of the model's outputs"
)


@dataclass(frozen=True)
class Numbering:
    """The label of each class folder, and the `rule` that gave it."""

    rule: str
    labels: dict[str, int]
    class_names: list[str] | None


@cache
def imagenet_classes() -> tuple[str, ...]:
    """The WordNet ids of ImageNet-1k, in the order of every pretrained head."""
    timm_data = require("timm.data", extra="torch", to="number ImageNet's classes")
    return tuple(timm_data.ImageNetInfo("imagenet-1k").label_names())


def numbering(folder: Path, found: list[str]) -> Numbering:
    """Labels for the class folders `found` in `folder`, by the first rule that fits."""
    if (folder / CLASS_LIST).is_file():
        return by_list(folder, found, _listed(folder / CLASS_LIST), rule=CLASS_LIST)
    if _all_or_none(_WORDNET_ID, "WordNet id", folder, found):
        return by_wordnet_id(folder, found)
    if _all_or_none(_NUMBER, "number", folder, found):
        return by_number(folder, found)
    return by_sorted_name(folder, found)


def by_sorted_name(folder: Path, found: list[str]) -> Numbering:
    return by_list(folder, found, sorted(found), rule=SORTED_NAMES)


def by_wordnet_id(folder: Path, found: list[str]) -> Numbering:
    return by_list(folder, found, imagenet_classes(), rule=IMAGENET)


def by_list(folder: Path, found: list[str], class_names: Sequence[str], *, rule: str) -> Numbering:
    """A folder's label is the place of its name in a list, whichever other folders are there."""
    places = {name: place for place, name in enumerate(class_names)}
    if strangers := [name for name in found if name not in places]:
        raise ValueError(
            f"{folder} has the folders {listing(strangers, most=5)}, which are not among the classes of "
            f"{rule} ({listing(class_names, most=3)}). Rename or move them"
            + (f", or {_LIST_THEM}." if rule == IMAGENET else ", or add them there.")
        )
    return Numbering(rule, {name: places[name] for name in found}, list(class_names))


def by_number(folder: Path, found: list[str]) -> Numbering:
    if words := [name for name in found if not _NUMBER.fullmatch(name)]:
        raise ValueError(f"The folders in {folder} should be named by class number, unlike {listing(words)}.")
    labels = {name: int(name) for name in found}
    if len(set(labels.values())) < len(labels):
        raise ValueError(f"Two folders in {folder} spell one number, as '1' and '01' do. Merge them.")
    return Numbering(NUMBERS, labels, None)


def _all_or_none(pattern: re.Pattern[str], what: str, folder: Path, found: list[str]) -> bool:
    others = [name for name in found if not pattern.fullmatch(name)]
    if 0 < len(others) < len(found):
        raise ValueError(
            f"Some folders in {folder} are named by {what}, but not {listing(others, most=5)}, so their "
            f"labels are in doubt. Move those away, or {_LIST_THEM}."
        )
    return not others


def _listed(file: Path) -> list[str]:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
    names = [line.strip() for line in lines]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"{file} has a blank or repeated line. Give each class one line of its own.")
    return names
