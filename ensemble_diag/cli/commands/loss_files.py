"""What --loss says: the names of built-in losses, and functions in the user's own files."""

import runpy
import sys
from pathlib import Path
from typing import Any

from ensemble_diag._messages import suggestion


def named_losses(given: list[str]) -> dict[str, Any]:
    losses = {}
    for name, loss in map(_named_loss, given):
        if name in losses:
            raise ValueError(f"Two losses are named {name!r}. Give each a name of its own, and give it once.")
        losses[name] = loss
    return losses


def _named_loss(given: str) -> tuple[str, Any]:
    file, _, name = given.rpartition(":")
    if not file:
        if given.endswith(".py"):
            raise ValueError(f"Say which function of {given} is the loss: --loss {given}:FUNCTION")
        return given, given
    if not Path(file).is_file():
        raise ValueError(f"There is no file {file!r} to take the loss {name!r} from. Check the path.")
    sys.path.append(str(Path(file).resolve().parent))  # so that it can import the files beside it
    try:
        functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    except (Exception, SystemExit) as error:  # a user's code may raise anything
        raise ValueError(
            f"The file {file!r} fails with {type(error).__name__}: {error}. It is run to find the loss "
            f"{name!r}, so mend it, or put the loss in a file of its own."
        ) from error
    if name not in functions:
        raise ValueError(f"The file {file!r} has no function {name!r}. {suggestion(name, functions)}")
    return name, functions[name]
