"""Work that is built under a hidden name, put in place once it is whole, and cleared if its writer died."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ensemble_diag._machine import machine_id
from ensemble_diag.store.backends import disk
from ensemble_diag.store.records import CLASS_FIELDS

_PATIENCE = 7 * 24 * 3600  # seconds, for a writer on another machine, which cannot be asked after
_ORDER = (  # of writing, in which each file gives the next their meaning
    "store.json",
    *(f"{name}.json" for name in CLASS_FIELDS),
    "splits/*/split.json",
    "splits/*/example_ids.h5",
    "splits/*/labels.h5",
    "splits/*/columns/*",
    "models/*",
    "splits/*/logits/*",
    "train_counts.json",
    "receipts/*",
)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden name for what is to become `path`, which errors name in its place. It makes no folder."""
    clear_abandoned(path)
    draft = disk.temporary_name(path if path.is_dir() else disk.nearest_existing(path.parent))
    try:
        yield draft
    except OSError as error:
        if not Path(str(error.filename)).is_relative_to(draft):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        _remove(draft)


def clear_abandoned(path: Path) -> None:
    """Remove what killed writers left in `path`, or above it while its folders were not there."""
    for folder in (path, *path.parents):
        with suppress(OSError):
            for name in disk.names_in(folder, disk.TEMPORARY) if os.access(folder, os.W_OK) else ():
                if _is_abandoned(folder / name):
                    _remove(folder / name)


def _is_abandoned(draft: Path) -> bool:
    machine, process = re.findall(disk.TEMPORARY, draft.name)[0]
    if machine == machine_id():
        return not psutil.pid_exists(int(process))
    return time.time() - draft.lstat().st_mtime > _PATIENCE


def _remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


def install_store(draft: Path, place: Path, *, joinable: bool) -> bool:
    """Make a finished folder the store at `place`. False if another writer has started one there.

    Moved file by file, a `joinable` store is sound at every step, and any other opens only when whole.
    """
    with disk.naming(place), disk.folder_for(place):
        if not place.exists():  # a folder that is there may be a mount point, or someone's working directory
            with suppress(OSError):  # buckets and some network drives cannot rename a folder
                draft.rename(place)
        if not draft.exists():
            disk.sync_folder(place.parent)
            return True
        order = _ORDER if joinable else (*_ORDER[1:], _ORDER[0])
        files = [file.relative_to(draft) for pattern in order for file in sorted(draft.glob(pattern))]
        return _publish_all(draft, place, files)


def _publish_all(draft: Path, place: Path, files: list[Path]) -> bool:
    was_there, ours = place.exists(), set[Path]()
    try:
        for file in files:
            ours.update(place / part for part in (file, *file.parents))
            if not disk.publish(draft / file, place / file):
                return False
    except BaseException:
        with suppress(OSError):
            found = [path for name in disk.names_in(place, r"[^.].*") for path in _tree(place / name)]
            if ours.issuperset(found):  # or else another writer has joined, and needs these files
                for path in sorted(found, reverse=True) + ([] if was_there else [place]):
                    (path.rmdir if path.is_dir() else path.unlink)()
        raise
    return True


def _tree(path: Path) -> list[Path]:
    return [path, *path.rglob("*")]
