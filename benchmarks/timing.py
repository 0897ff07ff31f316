"""How the benchmarks measure."""

import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import numba

CORES = numba.config.NUMBA_NUM_THREADS


def median_seconds(
    calls: dict[str, Callable[[], object]], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Time the calls in turn, round after round, so that a busy moment falls on all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = clock()
            call()
            times[name].append(clock() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", *packages))
    return f"{platform.machine()}, {CORES} cores, Python {platform.python_version()}, {versions}"
