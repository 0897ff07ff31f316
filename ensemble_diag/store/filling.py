"""Filling a folder store that may be new, so that bad input leaves no empty store behind."""

import shutil
from collections.abc import Callable
from contextlib import suppress

from ensemble_diag.store import disk
from ensemble_diag.store.file_names import PathLike
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.opening import absolute, names_single_file


def filled_store(path: PathLike, fill: Callable[[LogitStore], None]) -> LogitStore:
    """The store at `path`, after `fill` has added to it.

    A new one is filled under a hidden name. To create it and delete it again could take it from another job.
    """
    place = absolute(path)
    if not place.exists() and not names_single_file(place) and disk.can_write_in(place):
        draft = disk.temporary_name(disk.nearest_existing(place.parent))
        try:
            fill(open_store(draft, mode="a"))
            disk.make_folder(place.parent)
            with suppress(OSError):  # another job has created the store since, so that one is filled
                draft.rename(place)
            if not draft.exists():
                disk.sync_folder(place.parent)
                return open_store(place, mode="a")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    store = open_store(place, mode="a")
    fill(store)
    return store
