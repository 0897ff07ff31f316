"""The name and version of the store format.

Every store is written in the current version. Version 1 is version 2 without example columns, so the same
code reads both, and `FolderBackend._migrate` upgrades a folder before it gets its first column.
"""

from pathlib import Path

from ensemble_diag.store.backends.disk import DamagedFileError

FORMAT = "ensemble-diag store"
VERSION = 2


def check_version(path: Path, stated: object) -> None:
    """Refuse a version that cannot be read. `path` is the file that states it."""
    if not isinstance(stated, int) or stated < 1:
        raise DamagedFileError(path, f"its format version is {stated!r}")
    if stated > VERSION:
        raise ValueError(
            f"{path} states format version {stated}, newer than the version {VERSION} that this release "
            "reads. Upgrade ensemble-diag."
        )
