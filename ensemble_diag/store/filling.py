"""Filling a folder store that may be new, so that bad input leaves no empty store behind."""

from collections.abc import Callable

from ensemble_diag.store.backends import disk, drafts
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.opening import absolute, names_single_file
from ensemble_diag.store.records import PathLike


def filled_store(path: PathLike, fill: Callable[[LogitStore], None]) -> LogitStore:
    """The store at `path`, after `fill` has added to it.

    A new one is filled under a hidden name. To create it and delete it again could take it from another job.
    """
    place = absolute(path)
    if not names_single_file(place) and disk.can_write_in(place) and not disk.names_in(place, r"[^.].*"):
        with drafts.draft_of(place) as draft:
            fill(open_store(draft, mode="a"))
            if drafts.install_store(draft, place, joinable=True):
                return open_store(place, mode="a")
    store = open_store(place, mode="a")  # it was there, or another job has created it since
    drafts.clear_abandoned(place)
    fill(store)
    return store
