"""What a sweep may use: threads and memory, or a cluster."""

import os
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ensemble_diag._machine import usable_cores, usable_memory
from ensemble_diag._messages import option

DEFAULT_MEMORY = "1GB"
_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


@dataclass(frozen=True)
class Resources:
    threads: int
    memory: int  # bytes
    client: Any = None  # of a Dask cluster; then the threads and the memory are those of one task
    path: str | None = None  # where it is settled for several sweeps

    @classmethod
    def checked(
        cls, n_jobs: int | None = None, memory: int | str = DEFAULT_MEMORY, client: Any = None
    ) -> "Resources":
        if client is not None and not hasattr(client, "wait_for_workers"):
            raise ValueError(
                f"{option('client')} must be a dask.distributed.Client, not {client!r}. Make one with "
                f"Client(address)."
            )
        budget = _bytes(memory)
        if client is None and memory == DEFAULT_MEMORY:
            budget = min(budget, usable_memory() // 2)
        return cls(_threads(1 if client is not None and n_jobs is None else n_jobs), budget, client)


def _threads(n_jobs: int | None) -> int:
    if n_jobs is None or n_jobs == -1:
        stated = os.environ.get("NUMBA_NUM_THREADS", "").strip()
        return max(int(stated), 1) if stated.isdigit() else usable_cores()
    if not isinstance(n_jobs, Integral) or n_jobs < 1:
        raise ValueError(
            f"{option('n_jobs')} must be a number of threads, or -1 for every core, not {n_jobs!r}."
        )
    return int(n_jobs)


def _bytes(memory: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([kmgt]i?)?b?", str(memory).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(
            f"{option('memory')} must be a size such as '500MB', or a number of bytes, not {memory!r}."
        )
    return int(float(match[1]) * _UNITS[match[2] or ""])


def readable(size: float) -> str:
    """A number of bytes, as `memory=` takes it."""
    unit = next((unit for unit in "tgm" if size >= _UNITS[unit]), "k")
    return f"{size / _UNITS[unit]:.1f} {unit.upper()}B"
