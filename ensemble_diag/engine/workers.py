"""A pool of threads that gives results in order, shows progress and stops when the caller does."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self, TypeVar

from tqdm import tqdm

Task = TypeVar("Task")
Result = TypeVar("Result")


class Progress(tqdm):
    """A bar for work that outlasts a second, on a terminal or in a notebook."""

    monitor_interval = 0  # or tqdm leaves a thread behind

    def __init__(self, label: str | None, total: float) -> None:
        watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        super().__init__(
            desc=label,
            total=total,
            delay=1,
            leave=False,
            miniters=0,
            disable=not (label and watched),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
        )


class Workers:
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
        """Like the built-in. Only a few results wait at a time, which bounds their memory."""
        if len(tasks) == 1:  # not worth starting a thread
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
        for _ in self.map(work, tasks):
            pass

    def read_ahead(self, read: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Start a read on a thread of its own, for a task that computes meanwhile."""
        return self._readers.submit(read, *arguments)

    def advance(self, amount: float) -> None:
        """Report work done. Long tasks call this often, since it is also where they are stopped."""
        if self._stopped:
            raise CancelledError
        with self._lock:
            self._progress.update(amount)
