"""Optional packages, which are imported only when a job needs them."""

import importlib
from typing import Any


class MissingExtraError(ImportError, ValueError):
    """A job needs a package that is not installed."""


def require(module: str, *, extra: str, to: str) -> Any:
    """Import an optional module. `to` completes the sentence "The package X is needed to ..."."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"The package {error.name} is needed to {to}, but it is not installed. "
            f'In a clone of ensemble_diag, run: pip install ".[{extra}]"'
        ) from error
