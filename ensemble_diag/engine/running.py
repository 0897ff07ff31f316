"""`sweep`: run a job's batches on threads or on a cluster."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._messages import advice_for
from ensemble_diag._progress import Progress
from ensemble_diag.engine import choosing
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Source
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.schedule import Schedule
from ensemble_diag.engine.workers import Workers


class _Task(NamedTuple):
    """What makes a batch."""

    rows: np.ndarray
    predictors: Predictors
    routes: np.ndarray


def sweep(
    source: Source, predictors: Predictors, job: SweepJob, resources: Resources, label: str | None = None
) -> Arrays:
    """Run a job on all predictors, and join its results. `label` names the progress bar."""
    paths, results = choosing.paths(source, predictors, job, resources), list[Arrays]()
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
