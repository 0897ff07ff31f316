"""Running a job on many predictors: the choice of path, the schedule, and execution on threads or a cluster.

The predictors are cut into batches that fit in memory. A batch's examples are cut into spans, one for each
task, and these into blocks that stay in cache while every predictor of the batch is scored on them. Spans and
blocks depend only on the shape of the job, and partial sums are added in order, so the number of threads, the
memory budget and the use of a cluster never change a result.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._messages import advice_for, option
from ensemble_diag._pooling_codes import NO_KERNEL
from ensemble_diag._progress import Progress
from ensemble_diag.engine.batch import Batch, LogitSource, Walk
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.numpy_path import GeneralBatch, sum_log_mixtures
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources, Workers, readable

_SPANS = 64  # This many tasks keep the cores of a large machine evenly loaded.
_MIN_SPAN_WORK = 6_000_000  # A task that pools fewer logits costs more to dispatch than to run.
_CHUNK_BYTES = 24_000_000  # The size of one read from disk, if memory allows.
_BATCH_SHARE = 0.8  # The share of the spare memory that batches may use. The rest is a margin.


def sweep(
    source: LogitSource, predictors: Predictors, job: SweepJob, resources: Resources, label: str | None = None
) -> Arrays:
    """Run a job on all predictors, and return its results in their order. `label` names the progress bar."""
    paths, results = _choose_paths(source, predictors, job, resources), list[Arrays]()
    parts = {path: predictors.take(rows) if len(paths) > 1 else predictors for path, rows in paths.items()}
    schedules = [_Schedule.make(path, source, part, job, resources) for path, part in parts.items()]
    with Progress(label, len(predictors)) as progress:
        for schedule, rows, part in zip(schedules, paths.values(), parts.values(), strict=True):
            if resources.client is not None:
                for result in _on_cluster(resources.client, schedule, rows, part, progress):
                    job.keep(result, results)
                continue
            with Workers(schedule.threads, progress) as workers:
                for task in _tasks(schedule, rows, part):
                    job.keep(job(schedule.path(schedule.walk, *task, workers)), results)
    if len(results) == 1:
        return results[0]
    order = np.argsort(np.concatenate(list(paths.values()))) if len(paths) > 1 else ...
    return {name: np.concatenate([each.pop(name) for each in results])[order] for name in list(results[0])}


@dataclass(frozen=True)
class _Schedule:
    """How one job is divided into batches, spans and blocks, for one split on one path."""

    path: type[Batch]
    job: SweepJob
    walk: Walk
    threads: int
    batch: int  # The largest number of predictors in a batch.

    @classmethod
    def make(
        cls,
        path: type[Batch],
        source: LogitSource,
        predictors: Predictors,
        job: SweepJob,
        resources: Resources,
    ) -> "_Schedule":
        """Fit the job into the memory budget, with fewer threads if necessary."""
        models, examples, classes = len(predictors.distinct_models), source.n_examples, source.n_classes
        block = job.block_shape(path, models, examples, classes)
        least = max(
            examples / _SPANS, _MIN_SPAN_WORK / (len(predictors.models) * classes * job.passes), job.cells
        )
        span_blocks = math.ceil(min(least, examples) / block.rows)

        # A thread buffers two chunks, each of at least one block.
        block_bytes = 4 * (models + 1) * block.rows * classes
        needed = 2 * block_bytes + block.scratch_bytes + job.run_length * job.bytes_each(block, examples, 1)
        if needed > resources.memory:
            raise ValueError(
                f"Scoring {models:,} models on {examples:,} examples of {classes:,} classes takes at least "
                f"{readable(needed)}, but {option('memory')} allows {readable(resources.memory)}. "
                f"Raise {option('memory')}."
            )
        threads = min(resources.threads, resources.memory // needed)
        chunk_bytes = min(_CHUNK_BYTES, resources.memory // (10 * threads))
        chunk_blocks = min(max(chunk_bytes // block_bytes, 1), span_blocks)
        spare = resources.memory - threads * (2 * chunk_blocks * block_bytes + block.scratch_bytes)
        runs = max(int(_BATCH_SHARE * spare / job.bytes_each(block, examples, threads)) // job.run_length, 1)
        walk = Walk(source, block, span_blocks * block.rows, chunk_blocks * block.rows, job.passes)
        return cls(path, job, walk, threads, runs * job.run_length)

    def batches(self, count: int, at_least: int = 1) -> list[np.ndarray]:
        """Split the indices of `count` predictors into batches of nearly equal size."""
        runs = np.arange(0, count, self.job.run_length)
        parts = np.array_split(runs, min(max(math.ceil(count / self.batch), at_least), len(runs)))
        return np.split(np.arange(count), [part[0] for part in parts[1:]])


class _Task(NamedTuple):
    """The arguments from which one `Batch` is built."""

    rows: np.ndarray
    predictors: Predictors
    routes: np.ndarray


def _tasks(
    schedule: _Schedule, rows: np.ndarray, predictors: Predictors, at_least: int = 1
) -> Iterator[_Task]:
    routes = schedule.path.choose_routes(predictors)
    for places in schedule.batches(len(predictors), at_least):
        yield _Task(rows[places], predictors.take(places), routes[places])


def _on_cluster(
    client: Any, schedule: _Schedule, rows: np.ndarray, predictors: Predictors, progress: Progress
) -> list[Arrays]:
    """Run each batch as a Dask task. It reads the store itself, so a lost worker's tasks can be rerun."""
    distributed = require("distributed", extra="dask", to="use a Dask cluster")
    if not schedule.walk.source.on_disk:
        saving = advice_for(python="store.save(path)", command="`ensemble-diag import`")
        raise ValueError(
            "A cluster reads the store from disk, and this one is in memory. Save it where every worker can "
            f"see it, with {saving}, and pass that path."
        )
    client.wait_for_workers(1)
    shared = client.submit(_unchanged, schedule, pure=False)  # The file paths and labels are sent only once.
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


def _unchanged(schedule: _Schedule) -> _Schedule:
    return schedule


def _run_batch(schedule: _Schedule, rows: np.ndarray, predictors: Predictors, routes: np.ndarray) -> Arrays:
    """Run one batch on a worker of the cluster."""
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


# Choosing a path. The kernels score all that they can, unless compiling them would take longer than the job.

SETTING = "ENSEMBLE_DIAG_PATH"

# The NumPy path's seconds per value, as fitted on one machine. Only their ratio to the compile time matters,
# and that varies little among machines. No clock is read, so a program always takes the same path.
_PER_POOLED_VALUE, _PER_MEMBER_VALUE = 10e-9, 2.5e-9
_ALLOWANCE = 3.0  # In seconds. It is less than a compilation takes, since that also serves every later run.

# The seconds that this process has spent on the NumPy path in place of each kernel.
_spent: defaultdict[str, float] = defaultdict(float)


def _choose_paths(
    source: LogitSource, predictors: Predictors, job: SweepJob, resources: Resources
) -> dict[type[Batch], np.ndarray]:
    """Return the indices of the predictors that each path scores."""
    setting, tuned = _setting(resources.path), predictors.codes != NO_KERNEL
    everything: dict[type[Batch], np.ndarray] = {GeneralBatch: np.arange(len(predictors))}
    if setting == "general" or not job.kernel or not (tuned.all() if job.run_length > 1 else tuned.any()):
        return everything
    if setting == "auto" and _is_faster_without_compiling([source], predictors, job.kernel, job.passes):
        return everything
    from ensemble_diag.engine.kernels.batch import TunedBatch  # Importing numba is slow.

    both = (GeneralBatch, ~tuned), (TunedBatch, tuned)
    return {path: np.flatnonzero(chosen) for path, chosen in both if chosen.any()}


def on_one_path(resources: Resources, sources: Sequence[LogitSource], predictors: Predictors) -> Resources:
    """Fix one path for several sweeps, so that equal rows are rounded alike in all of them."""
    if _setting(resources.path) != "auto":
        return resources
    is_small = _is_faster_without_compiling(sources, predictors, "score", 1)
    return replace(resources, path="general" if is_small else "tuned")


def _setting(fixed: str | None) -> str:
    setting = fixed or os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "general", "tuned"):
        raise ValueError(f"{SETTING} must be auto, general or tuned, not {setting!r}.")
    return setting


def _is_faster_without_compiling(
    sources: Sequence[LogitSource], predictors: Predictors, kernel: str, passes: int
) -> bool:
    """Decide whether to use NumPy in place of a kernel that has not been compiled."""
    from ensemble_diag.engine.kernels.batch import is_compiled

    if is_compiled(kernel, predictors, sources[0].n_classes):
        return False
    values = sum(source.n_examples * source.n_classes for source in sources)
    each = _PER_POOLED_VALUE * len(predictors) * passes + _PER_MEMBER_VALUE * len(predictors.models)
    return _is_within_allowance(kernel, values * each)


def _is_within_allowance(kernel: str, seconds: float) -> bool:
    """Add up the estimated times, so that a long series of small jobs also leads to a compilation."""
    _spent[kernel] += seconds
    return _spent[kernel] <= _ALLOWANCE


def log_mixture_summer(n_values: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]:
    """Return `kernels.scoring.sum_log_mixtures` or its NumPy equivalent, for a job of so many logarithms."""
    if (setting := _setting(None)) == "general":
        return sum_log_mixtures
    from ensemble_diag.engine.kernels import jit, scoring

    if setting == "tuned" or jit.is_ready(scoring.sum_log_mixtures):
        return scoring.sum_log_mixtures
    is_small = _is_within_allowance("mixtures", n_values * _PER_MEMBER_VALUE)
    return sum_log_mixtures if is_small else scoring.sum_log_mixtures
