"""The name and version of the format, which both forms of store state."""

from pathlib import Path

from ensemble_diag.store.backends.disk import DamagedFileError

FORMAT = "ensemble-diag store"
PLAIN, ANNOTATED = 1, 2  # a store states the lowest version that can hold it
VERSION = ANNOTATED  # the newest that can be read


def check_version(path: Path, stated: object) -> None:
    """`path` is the file that states the version."""
    if not isinstance(stated, int) or stated < 1:
        raise DamagedFileError(path, f"its format version is {stated!r}")
    if stated > VERSION:
        raise ValueError(
            f"{path} states format version {stated}, newer than the version {VERSION} that this release "
            "reads. Upgrade ensemble-diag."
        )
