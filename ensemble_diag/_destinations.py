"""Files that a result is written to."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: Path, suffixes: Collection[str], what: str) -> None:
    """Refuse, before any work, a file that could not be written. `what` is the user's name for the path."""
    start = f"{what} {str(path)!r}"
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{start} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ValueError(f"{start} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise ValueError(f"{start} is in a folder that does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{start} is in a folder that cannot be written to. Choose another.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, so that an older file is replaced only by a complete one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ensemble-diag-") as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
