"""The decorators that compile kernels, with all of numba's options and the handling of its cache."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event

from ensemble_diag._progress import notify
from ensemble_diag.engine.tallies import codes

Function = TypeVar("Function", bound=Callable[..., Any])

# In this mode, which is for tests, every array access is checked against its bounds. The checks are added at
# compile time, so normal kernels pay nothing for them. Checked kernels do not use the cache.
CHECKED = os.environ.get("ENSEMBLE_DIAG_CHECKED") == "1"

# Kernels allocate nothing, so they run without reference counts, whose atomic updates would cost more
# than a tile's arithmetic. There is no fastmath: the order of every sum is the one written.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "boundscheck": CHECKED}

# numba's cache notices a change in a kernel's own file, but not in the files of the helpers it calls.
# So the cache's name covers all the code that kernels are compiled from.
_ENGINE = Path(__file__).parents[1]
COMPILED_SOURCES = [
    *sorted((_ENGINE / "kernels").glob("*.py")),
    _ENGINE / "tallies.py",
    _ENGINE.parent / "_pooling_codes.py",
]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in COMPILED_SOURCES))
_SUFFIX = f"_{_SOURCES:08x}"


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk where a folder can be written."""
    function.__qualname__ += _SUFFIX  # numba names the cache file after the function.
    try:
        return numba.njit(cache=not CHECKED, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def cache_folder(compiled: Any) -> str | None:
    return compiled.stats.cache_path


def is_ready(compiled: Any) -> bool:
    """Return whether a kernel has been compiled in this process, or is in the cache for this CPU."""
    if compiled.signatures:
        return True
    if cache_folder(compiled) is None:
        return False
    # numba has no public API for this. The index is empty if another version or source file wrote it.
    index, cpu = compiled._cache._cache_file._load_index(), compiled.targetctx.codegen().magic_tuple()
    return any(target == cpu for _, target, _ in index)


class _Notice(event.Listener):
    """Tells the user once that kernels are being compiled. numba calls it only after a cache miss."""

    given = False

    def on_start(self, happened: event.Event) -> None:
        if not self.given and happened.data["dispatcher"].py_func.__qualname__.endswith(_SUFFIX):
            self.given = True
            notify("ensemble_diag is compiling kernels, some seconds for each. Later runs will reuse them.")

    def on_end(self, happened: event.Event) -> None:
        pass


NOTICE = _Notice()
event.register("numba:compile", NOTICE)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def inline(function: Function) -> Function:
    """Compile a helper that is inlined into its callers, so that its constant arguments are folded."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


# Constants to pass to helpers in place of literals, for each of which numba would compile the helper again.
ZERO, ONE = codes(2)
NO, YES = list[Any](np.array([False, True]))
