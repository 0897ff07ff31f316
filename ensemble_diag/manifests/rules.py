"""Checks on single values that the three kinds of manifest share."""

import re
from collections.abc import Collection
from pathlib import PureWindowsPath

from ensemble_diag._messages import suggestion
from ensemble_diag.manifests.tables import BadKey


def check_choice(key: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise BadKey(key, f"cannot be {value!r}. {suggestion(value, known)}")


def check_plain_name(key: str, name: str) -> None:
    """These names become folders, and the two halves of "NAME:PART"."""
    if not re.fullmatch(r"\w[\w .+()-]*", name):
        raise BadKey(key, f"cannot be {name!r}. Start with a letter or digit, and use no '/' or ':'.")


def check_inside(key: str, path: str) -> None:
    windows = PureWindowsPath(path)  # knows both kinds of slash, and drives
    if not path or windows.anchor or ".." in windows.parts:
        raise BadKey(
            key, f"must be a path inside the data set's folder, not {path!r}. Make it relative, without '..'."
        )


def check_positive(key: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise BadKey(key, f"must be above 0, not {value}.")


def check_distinct(key: str, values: Collection[str]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise BadKey(key, f"has {value!r} twice. Give each only once.")
        seen.add(value)
