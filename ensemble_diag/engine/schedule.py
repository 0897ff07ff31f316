"""The order of work: batches of predictors, then spans of examples, then blocks, then predictors again.

A batch is as many predictors as memory allows. Its examples are cut into spans, one task each. A task
reads its span a slab at a time, and hands out blocks that are small enough to stay in cache. Spans and
blocks follow from the shape of the job alone, and partial sums are added in their order, so neither
threads nor memory can change a bit of the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ensemble_diag.engine.lanes import aligned
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources, readable
from ensemble_diag.engine.routes import BALLOT, Crew, choose_routes, crews
from ensemble_diag.engine.tiles import Block, Layout, prepare
from ensemble_diag.engine.tuning import Tuning
from ensemble_diag.engine.workers import Progress, Workers

Arrays = dict[str, np.ndarray]

_SPANS = 64  # enough tasks to keep a large machine's cores level
_LEAST_SPAN_WORK = 500_000  # logits pooled; a smaller task costs more to hand over than to do
_SLAB_BYTES = {
    False: 2_000_000,
    True: 32_000_000,
}  # in memory a slab should stay in cache; from disk, be few reads
_MOST_BATCH_WORK = 500_000_000  # logits pooled in one block, so that Ctrl-C is heard soon


class Source(Protocol):
    """One split's logits."""

    @property
    def n_examples(self) -> int: ...
    @property
    def n_classes(self) -> int: ...
    @property
    def on_disk(self) -> bool: ...
    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None: ...


class Job(Protocol):
    """What is done with each batch."""

    @property
    def together(self) -> int:
        """Runs of this many predictors, counted from the first, stay in one batch."""

    @property
    def cells(self) -> int:
        """How many sums a task keeps for each predictor."""

    def bytes_each(self, source: Source, threads: int) -> int:
        """The working memory for one predictor."""

    def __call__(self, batch: "Batch") -> Arrays:
        """Results with a row for each predictor, or for each run of them."""


@dataclass(frozen=True)
class Plan:
    """How one split is walked."""

    source: Source
    layout: Layout
    span: int  # examples in a task
    slab: int  # and in a read
    threads: int
    batch: int  # predictors

    @classmethod
    def make(cls, source: Source, predictors: Predictors, job: Job, resources: Resources) -> "Plan":
        models, classes = len(predictors.distinct_models), source.n_classes
        layout = Layout.choose(models, classes)
        work = len(predictors.models) * classes
        least = max(source.n_examples / _SPANS, _LEAST_SPAN_WORK / work, job.cells)
        span = layout.rows * int(np.ceil(min(least, source.n_examples) / layout.rows))

        block_bytes = 4 * (models + 1) * layout.tiles * layout.width
        needed = 4 * block_bytes + job.together * job.bytes_each(source, 1)
        if needed > resources.memory:
            raise ValueError(
                f"Scoring {models:,} models on {source.n_examples:,} examples of {classes:,} classes takes "
                f"at least {readable(needed)}, but memory= allows {readable(resources.memory)}. Allow more."
            )
        threads = min(resources.threads, resources.memory // needed)
        slab_bytes = min(_SLAB_BYTES[source.on_disk], resources.memory // (10 * threads))
        slab_blocks = min(max(slab_bytes // block_bytes, 1), span // layout.rows)
        spare = resources.memory - threads * (2 * slab_blocks + 2) * block_bytes
        in_time = _MOST_BATCH_WORK * len(predictors) // (work * layout.rows)
        runs = max(min(spare // job.bytes_each(source, threads), in_time) // job.together, 1)
        return cls(
            source, layout, span, int(slab_blocks * layout.rows), int(threads), int(runs * job.together)
        )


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
        self.crews = crews(predictors, routes, self.models)
        self.tuning = Tuning.of(predictors.adjustment, plan.layout, plan.source.n_examples)
        self._plan, self._spans = plan, range(0, plan.source.n_examples, plan.span)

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

    def prepared(self, blocks: Iterator[Block]) -> Iterator[tuple[Block, Crew, np.ndarray]]:
        """Each block for each crew, with the tiles that the crew needs."""
        layout = self.layout
        tiles = aligned(layout.tiles * (len(self.models) + 1) * layout.width, np.float32)
        for block in blocks:
            for crew in self.crews:
                if crew.route != BALLOT:
                    prepare(layout, block, crew.models, crew.form, crew.power, tiles)
                yield block, crew, tiles

    def _blocks(self, span_start: int) -> Iterator[Block]:
        plan, source = self._plan, self.source
        span_stop = min(span_start + plan.span, source.n_examples)
        slab = np.empty((len(self.models), plan.slab, source.n_classes), np.float32)
        for slab_start in range(span_start, span_stop, plan.slab):
            slab_stop = min(slab_start + plan.slab, span_stop)
            source.read(self.models, slab_start, slab_stop, slab)
            for start in range(slab_start, slab_stop, plan.layout.rows):
                size = min(plan.layout.rows, slab_stop - start)
                yield Block(slab, start - slab_start, start, size)
                self.workers.advance(len(self) * size / source.n_examples)


def sweep(
    source: Source, predictors: Predictors, job: Job, resources: Resources, label: str | None = None
) -> Arrays:
    """Run a job on all predictors, and join its results. `label` names the progress bar."""
    plan, routes = Plan.make(source, predictors, job, resources), choose_routes(predictors)
    runs = np.arange(0, len(predictors), job.together)
    starts = [part[0] for part in np.array_split(runs, -(-len(predictors) // plan.batch))]
    batches = np.split(np.arange(len(predictors)), starts[1:])
    with Progress(label, len(predictors)) as progress, Workers(plan.threads, progress) as workers:
        results = [job(Batch(plan, rows, predictors.take(rows), routes[rows], workers)) for rows in batches]
    return {name: np.concatenate([result.pop(name) for result in results]) for name in list(results[0])}
