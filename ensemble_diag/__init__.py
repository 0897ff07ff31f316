"""Diagnose classifier ensembles from their saved predictions, choose a blend, and serve it.

The public names are listed once, in `__init__.pyi`. Each is imported when it is first used, so that a service
can load and apply a recipe with NumPy alone.
"""

import ast as _ast
from importlib import import_module as _import_module
from importlib import metadata as _metadata
from pathlib import Path as _Path

__version__ = _metadata.version("ensemble-diag")

_MODULE_OF = {
    alias.name: statement.module
    for statement in _ast.parse(_Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, _ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_MODULE_OF)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULE_OF[name] == __name__:
        return _import_module(f"{__name__}.{name}")
    return getattr(_import_module(_MODULE_OF[name]), name)
