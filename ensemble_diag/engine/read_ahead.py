"""Getting logits to a batch: in place if they are in memory, else a chunk at a time, read ahead."""

import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ensemble_diag.engine.workers import Workers


class Source(Protocol):
    """One split's logits."""

    @property
    def n_examples(self) -> int: ...
    @property
    def n_classes(self) -> int: ...
    @property
    def on_disk(self) -> bool: ...
    def resident(self, models: np.ndarray) -> list[np.ndarray] | None: ...
    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None: ...


class Block(NamedTuple):
    """Some neighbouring examples. Their logits stay where they are, in the store or in a buffer."""

    arrays: list[np.ndarray] | np.ndarray  # each model's (example, class) float32 array
    addresses: np.ndarray  # of those arrays
    first: int  # the block's first row in them
    start: int  # and in the split
    size: int

    @property
    def examples(self) -> slice:
        return slice(self.start, self.start + self.size)

    def parts(self, rows: int) -> Iterator["Block"]:
        for done in range(0, self.size, rows):
            yield Block(
                self.arrays, self.addresses, self.first + done, self.start + done, min(rows, self.size - done)
            )


class ReadAhead:
    def __init__(self, source: Source, models: np.ndarray, rows: int, workers: Workers) -> None:
        self._source, self._models, self._rows, self._workers = source, models, rows, workers
        self._resident = source.resident(models)
        self._addresses = np.array([array.ctypes.data for array in self._resident or ()], np.int64)
        self._local = threading.local()

    def over(self, start: int, stop: int) -> Iterator[Block]:
        """Each chunk is good until the next is asked for, which is being read meanwhile."""
        if self._resident is not None:
            yield Block(self._resident, self._addresses, start, start, stop - start)
            return
        if not hasattr(self._local, "buffers"):
            self._local.buffers = np.empty(
                (2, len(self._models), self._rows, self._source.n_classes), np.float32
            )
        buffers = self._local.buffers
        chunk = self._read(start, stop, buffers[0])
        for number, following in enumerate(range(start + self._rows, stop, self._rows), 1):
            ahead = self._workers.read_ahead(self._read, following, stop, buffers[number % 2])
            yield chunk
            chunk = ahead.result()
        yield chunk

    def _read(self, start: int, limit: int, buffer: np.ndarray) -> Block:
        stop = min(start + self._rows, limit)
        self._source.read(self._models, start, stop, buffer)
        return Block(
            buffer, buffer.ctypes.data + buffer.strides[0] * np.arange(len(buffer)), 0, start, stop - start
        )
