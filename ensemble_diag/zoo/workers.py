"""Who prepares the batches: this thread, other threads or other processes."""

import multiprocessing
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ensemble_diag._machine import usable_cores

_MOST_WORKERS = 16


def default_workers(device: torch.device) -> int:
    """On a CPU, the network needs every core."""
    return 0 if device.type == "cpu" else min(usable_cores() - 1, _MOST_WORKERS)


def can_fork(context: Any = None) -> bool:
    """Any other way to start a process pickles its work, and runs the user's script again."""
    if context is not None:
        return bool(context.get_start_method() == "fork")
    chosen = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return chosen == "fork" and not multiprocessing.current_process().daemon  # which may have no children


def pickling_fault(work: object) -> str | None:
    try:
        with Path(os.devnull).open("wb") as nowhere:
            pickle.dump(work, nowhere, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return str(error)
    except RuntimeError:  # shared values and locks, which pickle only while a process is being started
        pass
    return None


def on_threads(work: Callable[[Any], Any], tasks: Iterable[Any], threads: int) -> Iterator[Any]:
    """Like `map`, with only a few results waiting at a time."""
    with ThreadPoolExecutor(threads, thread_name_prefix="ensemble-diag-decoder") as pool:
        waiting: deque[Future[Any]] = deque()
        for task in tasks:
            waiting.append(pool.submit(work, task))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
