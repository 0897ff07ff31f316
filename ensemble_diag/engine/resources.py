"""The threads, memory and cluster that a sweep may use, and the thread pool that does its work."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self, TypeVar

from ensemble_diag._machine import usable_cores, usable_memory
from ensemble_diag._messages import option
from ensemble_diag._progress import Progress

DEFAULT_MEMORY = "1GB"
_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for suffix, base in (("", 1000), ("i", 1024))
    for power, prefix in enumerate("kmgt", 1)
}


@dataclass(frozen=True)
class Resources:
    """The limits within which a sweep runs."""

    threads: int
    memory: int  # The budget in bytes.
    client: Any = None  # A Dask client. With one, `threads` and `memory` apply to each task.
    path: str | None = None  # "general" or "tuned", if several sweeps must take the same path.

    @classmethod
    def checked(
        cls, n_jobs: int | None = None, memory: int | str = DEFAULT_MEMORY, client: Any = None
    ) -> "Resources":
        """Validate the public options `n_jobs`, `memory` and `client`, and resolve their defaults."""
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
    """Format a number of bytes in a form that `memory=` accepts."""
    unit = next((unit for unit in "tgm" if size >= _UNITS[unit]), "k")
    return f"{size / _UNITS[unit]:.1f} {unit.upper()}B"


Task = TypeVar("Task")
Result = TypeVar("Result")


class Workers:
    """A thread pool that returns results in order, reports progress, and stops when its context is left."""

    def __init__(self, threads: int, progress: Progress) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="ensemble-diag")
        self._readers = ThreadPoolExecutor(threads, thread_name_prefix="ensemble-diag-reader")
        self._progress, self._lock = progress, threading.Lock()
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped = True
        self._pool.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
        """Apply `work` to each task in parallel. Few results are pending at once, to bound memory."""
        if len(tasks) == 1:  # One task is not worth starting a thread for.
            yield work(tasks[0])
            return
        waiting: deque[Future[Result]] = deque()
        for task in tasks:
            waiting.append(self._pool.submit(work, task))
            if len(waiting) > 2 * self.threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def run(self, work: Callable[[Task], object], tasks: Sequence[Task]) -> None:
        """Apply `work` to each task in parallel, and discard the results."""
        for _ in self.map(work, tasks):
            pass

    def read_ahead(self, read: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Start a read on a separate thread, so that the calling task can compute meanwhile."""
        return self._readers.submit(read, *arguments)

    def advance(self, amount: float) -> None:
        """Report progress, and raise if the pool has been stopped. Long tasks must call this often."""
        if self._stopped:
            raise CancelledError
        with self._lock:
            self._progress.update(amount)
