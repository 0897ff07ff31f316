"""`sweep`: run a job's batches on threads or on a cluster."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._messages import advice_for, option
from ensemble_diag._pooling_codes import NO_KERNEL
from ensemble_diag._progress import Progress
from ensemble_diag.engine.batch import Batch, LogitSource, Walk
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.numpy_path import GeneralBatch
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources, Workers, readable

# The order of work: batches of predictors, then spans of examples, then blocks, then predictors again.
#
# A batch is as many predictors as memory allows. Its examples are cut into spans, one task each, and those
# into
# blocks that are small enough to stay in cache. Spans and blocks follow from the shape of the job alone, and
# partial sums are added in their order, so threads, memory and clusters cannot change a predictor's result.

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
        cls,
        path: type[Batch],
        source: LogitSource,
        predictors: Predictors,
        job: SweepJob,
        resources: Resources,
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


# `sweep`: run a job's batches on threads or on a cluster.


class _Task(NamedTuple):
    """What makes a batch."""

    rows: np.ndarray
    predictors: Predictors
    routes: np.ndarray


def sweep(
    source: LogitSource, predictors: Predictors, job: SweepJob, resources: Resources, label: str | None = None
) -> Arrays:
    """Run a job on all predictors, and join its results. `label` names the progress bar."""
    paths, results = choose_paths(source, predictors, job, resources), list[Arrays]()
    owns = {path: predictors.take(rows) if len(paths) > 1 else predictors for path, rows in paths.items()}
    schedules = [Schedule.make(path, source, own, job, resources) for path, own in owns.items()]
    with Progress(label, len(predictors)) as progress:
        for schedule, rows, own in zip(schedules, paths.values(), owns.values(), strict=True):
            if resources.client is not None:
                for result in _on_cluster(resources.client, schedule, rows, own, progress):
                    job.keep(result, results)
                continue
            with Workers(schedule.threads, progress) as workers:
                for task in _tasks(schedule, rows, own):
                    job.keep(job(schedule.path(schedule.walk, *task, workers)), results)
    if len(results) == 1:
        return results[0]
    order = np.argsort(np.concatenate(list(paths.values()))) if len(paths) > 1 else ...
    return {name: np.concatenate([each.pop(name) for each in results])[order] for name in list(results[0])}


def _tasks(
    schedule: Schedule, rows: np.ndarray, predictors: Predictors, at_least: int = 1
) -> Iterator[_Task]:
    routes = schedule.path.choose_routes(predictors)
    for places in schedule.batches(len(predictors), at_least):
        yield _Task(rows[places], predictors.take(places), routes[places])


def _on_cluster(
    client: Any, schedule: Schedule, rows: np.ndarray, predictors: Predictors, progress: Progress
) -> list[Arrays]:
    """Each batch is a task. It reads the store itself, so a lost worker's tasks can simply be run again."""
    distributed = require("distributed", extra="dask", to="use a Dask cluster")
    if not schedule.walk.source.on_disk:
        saving = advice_for(python="store.save(path)", command="`ensemble-diag import`")
        raise ValueError(
            "A cluster reads the store from disk, and this one is in memory. Save it where every worker can "
            f"see it, with {saving}, and pass that path."
        )
    client.wait_for_workers(1)
    shared = client.submit(_unchanged, schedule, pure=False)  # so that the paths and labels travel once
    tasks = _tasks(schedule, rows, predictors, at_least=2 * sum(client.nthreads().values()))
    sizes = {client.submit(_run_batch, shared, *task, pure=False): len(task.rows) for task in tasks}
    try:
        for task in distributed.as_completed(sizes, loop=client.loop):
            if task.status == "error":
                task.result()
            progress.update(sizes[task])
        return client.gather(list(sizes))
    finally:
        client.cancel([*sizes, shared])


def _unchanged(schedule: Schedule) -> Schedule:
    return schedule


def _run_batch(schedule: Schedule, rows: np.ndarray, predictors: Predictors, routes: np.ndarray) -> Arrays:
    models, source = predictors.distinct_models, schedule.walk.source
    try:
        source.read(models, 0, 1, np.empty((len(models), 1, source.n_classes), np.float32))
    except (ValueError, OSError) as error:
        raise ValueError(
            "A worker of the cluster cannot read the store. Every worker must see it at the same path, on a "
            f"shared file system. The worker found: {error}"
        ) from None
    with Progress(None, 0) as progress, Workers(schedule.threads, progress) as workers:
        return schedule.job(schedule.path(schedule.walk, rows, predictors, routes, workers))


# Which path scores each predictor: the tuned one all that it can, unless compiling would take longer.

SETTING = "ENSEMBLE_DIAG_PATH"

# Seconds on the general path, as fitted on one machine. Only their ratio to the time of compiling counts,
# which differs far less among machines. No clock is read, so that a program always takes the same path.
_PER_POOLED_VALUE, _PER_MEMBER_VALUE = 10e-9, 2.5e-9
_ALLOWANCE = 3.0  # less than a compilation takes, since that is paid once and serves every later run

_spent: defaultdict[str, float] = defaultdict(float)  # by this process, in place of each kernel


def choose_paths(
    source: LogitSource, predictors: Predictors, job: SweepJob, resources: Resources
) -> dict[type[Batch], np.ndarray]:
    """The rows that each path takes."""
    setting, tuned = _setting(resources), predictors.codes != NO_KERNEL
    everything: dict[type[Batch], np.ndarray] = {GeneralBatch: np.arange(len(predictors))}
    if setting == "general" or not job.kernel or not (tuned.all() if job.run_length > 1 else tuned.any()):
        return everything
    if setting == "auto" and _is_sooner_uncompiled([source], predictors, job.kernel, job.passes):
        return everything
    from ensemble_diag.engine.kernels.batch import TunedBatch  # numba takes a while to import

    both: dict[type[Batch], np.ndarray] = {}
    both |= {GeneralBatch: np.flatnonzero(~tuned), TunedBatch: np.flatnonzero(tuned)}
    return {path: rows for path, rows in both.items() if len(rows)}


def on_one_path(resources: Resources, sources: Sequence[LogitSource], predictors: Predictors) -> Resources:
    """For sweeps whose scores are compared with one another, where equal rows must round alike."""
    if _setting(resources) != "auto":
        return resources
    is_small = _is_sooner_uncompiled(sources, predictors, "score", 1)
    return replace(resources, path="general" if is_small else "tuned")


def _setting(resources: Resources) -> str:
    setting = resources.path or os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "general", "tuned"):
        raise ValueError(f"{SETTING} must be auto, general or tuned, not {setting!r}.")
    return setting


def _is_sooner_uncompiled(
    sources: Sequence[LogitSource], predictors: Predictors, kernel: str, passes: int
) -> bool:
    """Small sweeps add up, so a long run of them ends in a compilation too."""
    from ensemble_diag.engine.kernels.batch import is_compiled

    if is_compiled(kernel, predictors, sources[0].n_classes):
        return False
    values = sum(source.n_examples * source.n_classes for source in sources)
    each = _PER_POOLED_VALUE * len(predictors) * passes + _PER_MEMBER_VALUE * len(predictors.models)
    _spent[kernel] += values * each
    return _spent[kernel] <= _ALLOWANCE
