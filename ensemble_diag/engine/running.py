"""`sweep`: run a job's batches, on this machine's threads or on a Dask cluster."""

from typing import Any

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._progress import Progress
from ensemble_diag.engine.kernels.routes import choose_routes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Source
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.schedule import Arrays, Batch, Plan, SweepJob
from ensemble_diag.engine.workers import Workers


def sweep(
    source: Source, predictors: Predictors, job: SweepJob, resources: Resources, label: str | None = None
) -> Arrays:
    """Run a job on all predictors, and join its results. `label` names the progress bar."""
    plan, routes = Plan.make(source, predictors, job, resources), choose_routes(predictors)
    with Progress(label, len(predictors)) as progress:
        if resources.client is not None:
            return job.joined(_on_cluster(resources.client, plan, predictors, routes, progress))
        with Workers(plan.threads, progress) as workers:
            batches = plan.batches(len(predictors))
            return job.joined(
                job(Batch(plan, rows, predictors.take(rows), routes[rows], workers)) for rows in batches
            )


def _on_cluster(
    client: Any, plan: Plan, predictors: Predictors, routes: np.ndarray, progress: Progress
) -> list[Arrays]:
    """Each batch is a task. It reads the store itself, so a lost worker's tasks can simply be run again."""
    distributed = require("distributed", extra="dask", to="use a Dask cluster")
    if not plan.source.on_disk:
        raise ValueError(
            "A cluster reads the store from disk, and this one is in memory. Save it where every worker can "
            "see it, with store.save(path), and pass that path."
        )
    client.wait_for_workers(1)
    shared = client.submit(_unchanged, plan, pure=False)  # so that the paths and labels travel once
    batches = plan.batches(len(predictors), at_least=2 * sum(client.nthreads().values()))
    sizes = {
        client.submit(_run_batch, shared, rows, predictors.take(rows), routes[rows], pure=False): len(rows)
        for rows in batches
    }
    try:
        for task in distributed.as_completed(sizes, loop=client.loop):
            if task.status == "error":
                task.result()
            progress.update(sizes[task])
        return client.gather(list(sizes))
    finally:
        client.cancel([*sizes, shared])


def _unchanged(plan: Plan) -> Plan:
    return plan


def _run_batch(plan: Plan, rows: np.ndarray, predictors: Predictors, routes: np.ndarray) -> Arrays:
    models = predictors.distinct_models
    try:
        plan.source.read(models, 0, 1, np.empty((len(models), 1, plan.source.n_classes), np.float32))
    except (ValueError, OSError) as error:
        raise ValueError(
            "A worker of the cluster cannot read the store. Every worker must see it at the same path, on a "
            f"shared file system. The worker found: {error}"
        ) from None
    with Progress(None, 0) as progress, Workers(plan.threads, progress) as workers:
        return plan.job(Batch(plan, rows, predictors, routes, workers))
