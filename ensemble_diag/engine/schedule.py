"""The order of work: batches of predictors, then spans of examples, then blocks, then predictors again.

A batch is as many predictors as memory allows. Its examples are cut into spans, one task each, and those into
blocks that are small enough to stay in cache. Spans and blocks follow from the shape of the job alone, and
partial sums are added in their order, so threads, memory and clusters cannot change a predictor's result.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ensemble_diag.engine.kernels.adjusting import KernelAdjustment
from ensemble_diag.engine.kernels.routes import KernelGroup, kernel_groups
from ensemble_diag.engine.kernels.scratch import Scratch
from ensemble_diag.engine.kernels.tiles import Block, TileLayout
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import ReadAhead, Source
from ensemble_diag.engine.resources import Resources, readable
from ensemble_diag.engine.workers import Workers

Arrays = dict[str, np.ndarray]

_SPANS = 64  # enough tasks to keep a large machine's cores level
_LEAST_SPAN_WORK = 6_000_000  # logits pooled; a smaller task costs more to hand over than to do
_MOST_KERNEL_WORK = 70_000_000  # the same in one call of a kernel, so that Ctrl-C is heard soon
_CHUNK_BYTES = 24_000_000
_BATCH_SHARE = 0.8  # of the spare memory; the rest is for what no one counts


class SweepJob(ABC):
    """What is done with each batch."""

    @property
    def run_length(self) -> int:
        """Runs of this many predictors, counted from the first, stay in one batch."""
        return 1

    @property
    def cells(self) -> int:
        """How many sums of each kind a task keeps for a predictor."""
        return 1

    @property
    def passes(self) -> int:
        """How often a kernel goes over a pooled tile."""
        return 1

    @abstractmethod
    def bytes_each(self, layout: TileLayout, n_examples: int, threads: int) -> int:
        """The working memory for one predictor."""

    @abstractmethod
    def __call__(self, batch: "Batch") -> Arrays:
        """Results with a row for each predictor, or for each run of them."""

    def joined(self, results: Iterable[Arrays]) -> Arrays:
        """The whole sweep's results, from those of its batches."""
        first, *others = results
        if not others:
            return first
        return {
            name: np.concatenate([result.pop(name) for result in (first, *others)]) for name in list(first)
        }


@dataclass(frozen=True)
class Plan:
    """How one job walks one split."""

    source: Source
    job: SweepJob
    layout: TileLayout
    span: int  # examples in a task
    chunk: int  # and in a read
    threads: int
    batch: int  # predictors

    @classmethod
    def make(cls, source: Source, predictors: Predictors, job: SweepJob, resources: Resources) -> "Plan":
        models, examples, classes = len(predictors.distinct_models), source.n_examples, source.n_classes
        layout = TileLayout.choose(models, classes)
        least = max(
            examples / _SPANS, _LEAST_SPAN_WORK / (len(predictors.models) * classes * job.passes), job.cells
        )
        span_blocks = math.ceil(min(least, examples) / layout.rows)

        block_bytes = (
            4 * (models + 1) * layout.rows * classes
        )  # a thread holds its tiles, and two chunks or more
        needed = 4 * block_bytes + job.run_length * job.bytes_each(layout, examples, 1)
        if needed > resources.memory:
            raise ValueError(
                f"Scoring {models:,} models on {examples:,} examples of {classes:,} classes takes at least "
                f"{readable(needed)}, but memory= allows {readable(resources.memory)}. Allow more."
            )
        threads = min(resources.threads, resources.memory // needed)
        chunk_bytes = min(_CHUNK_BYTES, resources.memory // (10 * threads))
        chunk_blocks = min(max(chunk_bytes // block_bytes, 1), span_blocks)
        spare = _BATCH_SHARE * (resources.memory - threads * (2 * chunk_blocks + 2) * block_bytes)
        runs = max(int(spare / job.bytes_each(layout, examples, threads)) // job.run_length, 1)
        return cls(
            source,
            job,
            layout,
            span_blocks * layout.rows,
            chunk_blocks * layout.rows,
            threads,
            runs * job.run_length,
        )

    def batches(self, count: int, at_least: int = 1) -> list[np.ndarray]:
        """The rows of each batch, for `count` predictors."""
        runs = np.arange(0, count, self.job.run_length)
        parts = np.array_split(runs, min(max(math.ceil(count / self.batch), at_least), len(runs)))
        return np.split(np.arange(count), [part[0] for part in parts[1:]])


class Batch:
    """Some predictors, and the walk through the examples that serves them."""

    def __init__(
        self, plan: Plan, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        self.rows = rows  # the predictors' places in the whole sweep
        self.source, self.layout, self.predictors, self.workers = (
            plan.source,
            plan.layout,
            predictors,
            workers,
        )
        self.models = predictors.distinct_models
        most_members = _MOST_KERNEL_WORK // (plan.layout.rows * plan.layout.classes * plan.job.passes)
        self.kernel_groups = kernel_groups(predictors, routes, self.models, max(most_members, 1))
        self.adjustment = KernelAdjustment.of(predictors.adjustment, plan.layout, plan.source.n_examples)
        self._chunks = ReadAhead(plan.source, self.models, plan.chunk, workers)
        self._spans, self._local = range(0, plan.source.n_examples, plan.span), threading.local()

    def __len__(self) -> int:
        return len(self.predictors)

    def visit(self, work: Callable[[Iterator[Block]], None]) -> None:
        """Give `work` the blocks of each span, on some thread."""
        self.workers.run(lambda start: work(self._blocks(start)), self._spans)

    def add_up(self, work: Callable[[Iterator[Block], np.ndarray], None], sums: np.ndarray) -> None:
        """Like `visit`, but each span fills an array of zeros, and these are added to `sums` in order."""

        def part(start: int) -> np.ndarray:
            some = np.zeros_like(sums)
            work(self._blocks(start), some)
            return some

        for some in self.workers.map(part, self._spans):
            sums += some

    def turns(self, block: Block) -> Iterator[KernelGroup]:
        """Each group, for its turn on a block. Between two turns the sweep can be stopped."""
        for group in self.kernel_groups:
            yield group
            self.workers.advance(len(group.rows) * block.size / self.source.n_examples)

    def scratch(self) -> Scratch:
        """The calling thread's scratch space."""
        if not hasattr(self._local, "scratch"):
            largest = max(len(group.rows) for group in self.kernel_groups)
            self._local.scratch = Scratch.allocate(self.layout, len(self.models), largest)
        return self._local.scratch

    def _blocks(self, span_start: int) -> Iterator[Block]:
        span_stop, rows = min(span_start + self._spans.step, self._spans.stop), self.layout.rows
        for chunk in self._chunks.over(span_start, span_stop):
            for start in range(chunk.start, chunk.stop, rows):
                yield Block(chunk.addresses, start - chunk.origin, start, min(rows, chunk.stop - start))
