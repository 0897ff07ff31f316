"""The command `verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ensemble_diag._messages import listing
from ensemble_diag.cli.display import printable, say
from ensemble_diag.store.verifying import examine


def verify(store: Annotated[Path, Argument(metavar="STORE")]) -> None:
    """Read a whole store, and name every damaged or missing file."""
    found = examine(store)
    for path, cause in found.damage:
        # Not wrapped, so that a path can be copied.
        print(printable(f"{path.relative_to(found.root)}: {cause}"))
    if found.temporary:
        say(
            f"Unfinished writes left temporary files: {listing(path.name for path in found.temporary)}. "
            "Delete them when nothing is writing to the store."
        )
    if found.without_logits:
        say(
            f"There is a record but no logits for {listing(found.without_logits)}: either the job that was "
            "adding them stopped, or a copy of the store did."
        )
    sound = f"Sets of logits that match their checksums: {found.n_sound:,}."
    if found.damage:
        raise ValueError(
            f"The store {str(store)!r} has damaged or missing files: {len(dict(found.damage)):,}. "
            f"Copy them again, or restore them from a backup. {sound}"
        )
    say(f"No file of {store} is damaged. {sound}")
