"""Optional packages, imported when a job needs them."""

import importlib
from typing import Any


class MissingExtraError(ImportError, ValueError):
    """A job needs a package that is not installed."""


def require(module: str, *, extra: str, to: str) -> Any:
    """Import a module of an extra. `to` finishes the sentence "It takes X to ..."."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"It takes {error.name} to {to}, and that is not installed. "
            f'In a clone of ensemble_diag, run: pip install ".[{extra}]"'
        ) from error
