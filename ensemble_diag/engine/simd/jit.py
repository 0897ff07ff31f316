"""How kernels are compiled: the one place that holds numba's options."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np

from ensemble_diag.engine.tallies import codes

Function = TypeVar("Function", bound=Callable[..., Any])

# For tests: every access to an array is checked against its bounds. That is decided as a kernel is compiled,
# so the usual kernels hold no trace of it. Checked kernels neither read nor write the cache.
CHECKED = os.environ.get("ENSEMBLE_DIAG_CHECKED") == "1"

# Kernels allocate nothing, so they run without reference counts, whose atomic updates would cost more
# than a tile's arithmetic. There is no fastmath: the order of every sum is the one written.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "boundscheck": CHECKED}

# numba's cache notices a change in a kernel's own file, but not in the files of the helpers it calls.
# So the cache's name covers all the code that kernels are compiled from.
_ENGINE = Path(__file__).parents[1]
COMPILED_SOURCES = [
    *sorted(path for folder in ("simd", "kernels") for path in (_ENGINE / folder).rglob("*.py")),
    _ENGINE / "padding.py",
    _ENGINE / "tallies.py",
    _ENGINE.parent / "_pooling_codes.py",
]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in COMPILED_SOURCES))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk where a folder can be written."""
    function.__qualname__ += f"_{_SOURCES:08x}"  # numba names the cache file after this
    try:
        return numba.njit(cache=not CHECKED, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def inline(function: Function) -> Function:
    """A helper that is merged into its callers, so that its constant arguments fold away."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


ZERO, ONE = codes(2)
NO, YES = list[Any](np.array([False, True]))
