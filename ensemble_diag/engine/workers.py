"""A pool of threads that gives results in order, shows progress and stops when the caller does."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self, TypeVar

from ensemble_diag._progress import Progress

Task = TypeVar("Task")
Result = TypeVar("Result")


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
