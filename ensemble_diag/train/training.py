"""`train`, as users call it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ensemble_diag._messages import option
from ensemble_diag.store import LogitStore, open_store
from ensemble_diag.store.backends.disk import can_write_in
from ensemble_diag.store.opening import absolute
from ensemble_diag.store.records import PathLike
from ensemble_diag.train.feeding import Feeder
from ensemble_diag.train.images import load_material
from ensemble_diag.train.job import TrainingJob, raise_failures
from ensemble_diag.train.losses import check_loss
from ensemble_diag.train.networks import build
from ensemble_diag.train.reading import read_recipe
from ensemble_diag.train.runs import Losses, runs_of
from ensemble_diag.zoo.model_list import shard_of
from ensemble_diag.zoo.settings import choose_device


def train(
    recipe: PathLike,
    store: PathLike,
    *,
    losses: Losses | None = None,
    architectures: str | Sequence[str] | None = None,
    shard: str | None = None,
    device: Any = None,
    tf32: bool = False,
    checkpoints: PathLike | None = None,
    data_root: PathLike | None = None,
    download: bool = True,
) -> LogitStore:
    """Train the models of a recipe, add their logits on every split to a store, and return the store.

    Stored models are skipped, and a run that was stopped goes on from its last whole epoch. If some runs
    diverge, the rest are stored before a ValueError names them.

    Parameters
    ----------
    recipe
        The name of a shipped recipe, or the path of a TOML file.
    store
        The path of a folder store, which is created if it is new.
    losses
        In place of the recipe's: names or functions, or a dict of name to function. A function takes
        `(logits, labels, prior)`, where `prior` holds the training class frequencies, and returns a value
        for each example or their mean.
    architectures
        In place of the recipe's.
    shard
        "I/N" trains the Ith of N parts of the runs, counted from 1.
    device
        By default CUDA, or else MPS, or else the CPU.
    tf32
        Whether CUDA may round to TF32 in convolutions and products, which is quicker and changes the models.
    checkpoints
        The folder for each run's latest state and final weights. By default, "STORE-checkpoints".
    data_root, download
        Where manifests' data sets are kept, and whether missing files may be fetched.
    """
    job = prepare(
        recipe,
        store,
        losses=losses,
        architectures=architectures,
        shard=shard,
        device=device,
        tf32=tf32,
        checkpoints=checkpoints,
        data_root=data_root,
        download=download,
    )
    raise_failures(list(job.run()))
    return job.store


def prepare(
    recipe: PathLike,
    store: PathLike,
    *,
    losses: Losses | None,
    architectures: str | Sequence[str] | None,
    shard: str | None,
    device: Any,
    tf32: bool,
    checkpoints: PathLike | None,
    data_root: PathLike | None,
    download: bool,
) -> TrainingJob:
    """A job in which every mistake that can be found without training has been looked for."""
    for what, path in {"recipe": recipe, "store": store, "checkpoints": checkpoints or ""}.items():
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"Give the {what} as a path, not as a {type(path).__name__}.")
    kept = absolute(checkpoints or f"{absolute(store)}-checkpoints")
    if not can_write_in(kept):
        raise ValueError(
            f"Checkpoints cannot be kept in {kept}: a file is in the way, or you may not write there. Name "
            f"another folder with {option('checkpoints')}."
        )
    read = read_recipe(recipe)
    runs = shard_of(runs_of(read, architectures=architectures, losses=losses), shard)
    chosen = choose_device(device)
    material = load_material(read, root=None if data_root is None else Path(data_root), download=download)
    if read.training.keep == "best" and material.splits["val"].images.labels is None:
        raise ValueError("`training.keep` is 'best', but the split 'val' has no labels to judge by.")
    feeder = Feeder(material, read.training, chosen)
    with feeder.own_generators():
        for name, loss in {run.loss_name: run.loss for run in runs}.items():
            check_loss(name, loss, feeder.prior)
        for architecture in dict.fromkeys(run.architecture for run in runs):
            _try_network(architecture, feeder)

    opened = open_store(store, mode="a")  # last, so that a mistake creates no store
    job = TrainingJob(runs, feeder, opened, kept, asks_tf32=bool(tf32))
    job.check()
    return job


def _try_network(architecture: str, feeder: Feeder) -> None:
    inputs = next(feeder.epoch())[0][:2]
    try:
        with torch.no_grad():
            build(architecture, len(feeder.prior)).to(feeder.device)(inputs)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The network {architecture!r} cannot take images of {inputs.shape[2]} x {inputs.shape[3]} "
            f"pixels: {error} Set `data.size` to a size that it takes."
        ) from error
