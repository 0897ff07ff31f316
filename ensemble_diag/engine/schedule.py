"""The order of work: batches of predictors, then spans of examples, then blocks, then predictors again.

A batch is as many predictors as memory allows. Its examples are cut into spans, one task each, and those into
blocks that are small enough to stay in cache. Spans and blocks follow from the shape of the job alone, and
partial sums are added in their order, so threads, memory and clusters cannot change a predictor's result.
"""

import math
from dataclasses import dataclass

import numpy as np

from ensemble_diag._messages import option
from ensemble_diag.engine.batch import Batch, Walk
from ensemble_diag.engine.jobs import SweepJob
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Source
from ensemble_diag.engine.resources import Resources, readable

_SPANS = 64  # enough tasks to keep a large machine's cores level
_LEAST_SPAN_WORK = 6_000_000  # logits pooled; a smaller task costs more to hand over than to do
_CHUNK_BYTES = 24_000_000
_BATCH_SHARE = 0.8  # of the spare memory; the rest is for what no one counts


@dataclass(frozen=True)
class Schedule:
    """How one job walks one split, on one path."""

    path: type[Batch]
    job: SweepJob
    walk: Walk
    threads: int
    batch: int  # predictors

    @classmethod
    def make(
        cls, path: type[Batch], source: Source, predictors: Predictors, job: SweepJob, resources: Resources
    ) -> "Schedule":
        models, examples, classes = len(predictors.distinct_models), source.n_examples, source.n_classes
        block = job.block_shape(path, models, examples, classes)
        least = max(
            examples / _SPANS, _LEAST_SPAN_WORK / (len(predictors.models) * classes * job.passes), job.cells
        )
        span_blocks = math.ceil(min(least, examples) / block.rows)

        block_bytes = 4 * (models + 1) * block.rows * classes  # a thread holds two chunks of one or more
        needed = 2 * block_bytes + block.scratch_bytes + job.run_length * job.bytes_each(block, examples, 1)
        if needed > resources.memory:
            raise ValueError(
                f"Scoring {models:,} models on {examples:,} examples of {classes:,} classes takes at least "
                f"{readable(needed)}, but {option('memory')} allows {readable(resources.memory)}. Allow more."
            )
        threads = min(resources.threads, resources.memory // needed)
        chunk_bytes = min(_CHUNK_BYTES, resources.memory // (10 * threads))
        chunk_blocks = min(max(chunk_bytes // block_bytes, 1), span_blocks)
        spare = resources.memory - threads * (2 * chunk_blocks * block_bytes + block.scratch_bytes)
        runs = max(int(_BATCH_SHARE * spare / job.bytes_each(block, examples, threads)) // job.run_length, 1)
        walk = Walk(source, block, span_blocks * block.rows, chunk_blocks * block.rows, job.passes)
        return cls(path, job, walk, threads, runs * job.run_length)

    def batches(self, count: int, at_least: int = 1) -> list[np.ndarray]:
        """The places of each batch, among `count` predictors."""
        runs = np.arange(0, count, self.job.run_length)
        parts = np.array_split(runs, min(max(math.ceil(count / self.batch), at_least), len(runs)))
        return np.split(np.arange(count), [part[0] for part in parts[1:]])
