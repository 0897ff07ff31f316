"""`train`, as users call it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import Timeout

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.records import PathLike, Predictions, Provenance
from ensemble_diag.store import LogitStore, open_store
from ensemble_diag.store import access as storing
from ensemble_diag.store.access import first_provenances, provenance_of, splits_of
from ensemble_diag.store.disk import can_write_in
from ensemble_diag.store.saving import absolute
from ensemble_diag.train.images import Decoded, Feeder, Material, load_material
from ensemble_diag.train.loop import (
    Checkpoint,
    DivergedError,
    JointNetworks,
    Losses,
    TrainingRun,
    difference,
    fit,
    runs_of,
    score,
)
from ensemble_diag.train.networks import build, check_loss
from ensemble_diag.train.schema import read_recipe
from ensemble_diag.zoo.collecting import library_versions
from ensemble_diag.zoo.models import shard_of, weights_digest
from ensemble_diag.zoo.running import choose_device, computing, is_out_of_memory, uses_tf32

# The runs of a recipe on their way into a store: checked first, then trained and stored one by one.


class TrainingOutcome(NamedTuple):
    run: str
    words: str
    failed: bool = False


def raise_failures(outcomes: list[TrainingOutcome]) -> None:
    if failed := [outcome for outcome in outcomes if outcome.failed]:
        raise ValueError(
            f"{len(failed):,} of {len(outcomes):,} runs diverged, and nothing of them is stored. Lower the "
            "learning rate, or check the loss.\n" + "\n".join(f"{run}: {words}" for run, words, _ in failed)
        )


@dataclass(eq=False)
class TrainingJob:
    runs: list[TrainingRun]
    feeder: Feeder
    store: LogitStore
    checkpoints: Path
    asks_tf32: bool = False

    def __post_init__(self) -> None:
        self._tf32 = uses_tf32(self.asks_tf32, self.feeder.device)

    def check(self) -> None:
        """Refuse what the store would refuse after the work, or would be wrong to skip."""
        self._check_store(self.runs)
        for run in self.runs:
            self._check_checkpoint(run)

    def run(self) -> Iterator[TrainingOutcome]:
        """Each run's outcome, as soon as it is known."""
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        left = []
        for run in self.runs:
            checkpoint = self._checkpoint(run)
            try:
                with checkpoint.lock(), computing(self.feeder.device, tf32=self._tf32):
                    outcome = self._complete(run, checkpoint)
            except Timeout:
                left.append(run)
                outcome = TrainingOutcome(run.name, "another job is training it")
            yield outcome
        storing.refresh(self.store)
        if unfinished := [run.name for run in left if self._missing(run)]:
            warn(f"Another job has yet to store {listing(unfinished)}. If it stops early, run this again.")

    def is_complete(self) -> bool:
        return not any(map(self._missing, self.runs))

    def _check_store(self, runs: list[TrainingRun]) -> None:
        material = self.feeder.material
        check_same_counts(self.store, material)
        for split, decoded in material.splits.items():
            given = self._predictions("the data", split, None)
            storing.check_examples(self.store, split, given, len(decoded.images), len(material.counts))
            check_same_images(self.store, split, decoded)
        for run in runs:
            check_same_settings(self.store, run, self._checkpoint(run).settings)

    def _check_checkpoint(self, run: TrainingRun) -> None:
        if not (missing := self._missing(run)):
            return
        state = self._checkpoint(run).load()
        finished = state is not None and state["epochs"] == self.feeder.training.epochs
        if not finished and any(storing.splits_of(self.store, model) for model in run.models):
            raise ValueError(
                f"{run.name!r} is stored but lacks the split {missing[0][0]!r}, and its weights are not in "
                f"{self.checkpoints}. Training again might give another model. Name the folder that has them "
                f"with {option('checkpoints')}, or choose another store."
            )

    def _missing(self, run: TrainingRun) -> list[tuple[str, str]]:
        wanted = ((split, model) for split in self.feeder.material.splits for model in run.models)
        return [(split, model) for split, model in wanted if not storing.holds(self.store, split, model)]

    def _complete(self, run: TrainingRun, checkpoint: Checkpoint) -> TrainingOutcome:
        if not (missing := self._missing(run)):
            return TrainingOutcome(run.name, "already stored")
        try:
            with self.feeder.own_generators():
                members = self._fit(run, checkpoint)
            logits = {split: score(members, self.feeder, split).numpy() for split in dict(missing)}
        except DivergedError as error:
            checkpoint.path.unlink(missing_ok=True)
            return TrainingOutcome(run.name, str(error), failed=True)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(
                f"{run.name!r} ran out of memory on {self.feeder.device}. Free some and run this again, or "
                "lower `training.batch_size`."
            ) from error
        self._keep(run, logits, dict(zip(run.models, map(weights_digest, members), strict=True)))
        accuracies = [
            f"{np.mean(logits[split].argmax(axis=2) == labels):.4f} on {split}"
            for split in logits
            if (labels := self.feeder.material.splits[split].images.labels) is not None
        ]
        return TrainingOutcome(run.name, f"accuracy {', '.join(accuracies)}" if accuracies else "stored")

    def _fit(self, run: TrainingRun, checkpoint: Checkpoint) -> JointNetworks:
        try:
            return fit(run, self.feeder, checkpoint)
        except RuntimeError as error:
            if run.n_members == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds on to the memory.
        warn(
            f"The members of {run.name!r} do not fit in the memory of {self.feeder.device} together, so each "
            "is computed again for its backward pass. That is slower, and gives the same gradients."
        )
        return fit(run, self.feeder, checkpoint, in_turn=True)

    def _keep(self, run: TrainingRun, logits: dict[str, np.ndarray], weights: dict[str, str]) -> None:
        storing.refresh(self.store)  # other jobs may have added to it while this one trained
        self._check_store([run])
        missing = self._missing(run)
        for model in run.models if missing else ():
            check_same_weights(self.store, model, weights[model])
        if self.store.train_counts is None:  # first, since a job that goes on skips what is stored
            self.store.train_counts = counts_in_order(self.store, self.feeder.material)
        for split, model in missing:
            given = replace(
                self._predictions(model, split, logits[split][list(run.models).index(model)]),
                meta=run.models[model],
                provenance=self._provenance(run, split, weights[model]),
            )
            storing.add_predictions(self.store, split, given, overwrite=False)

    def _checkpoint(self, run: TrainingRun) -> Checkpoint:
        training = self.feeder.training
        settings = {
            **asdict(training),
            "milestones": list(training.milestones),  # as JSON gives it back
            "architecture": run.architecture,
            "members": run.n_members,
            "gamma": run.gamma,
            "tf32": self.asks_tf32,  # as asked, so that a CPU can score what a GPU has trained
            "training images": self.feeder.material.train.digest,
        }
        return Checkpoint(self.checkpoints, run.name, settings)

    def _predictions(self, name: str, split: str, logits: np.ndarray | None) -> Predictions:
        images = self.feeder.material.splits[split].images
        return Predictions(
            name,
            logits,
            "logits",
            images.labels,
            label_base=0,
            classes=self.feeder.material.class_names,
            example_ids=images.ids,
            trained_here=True,
        )

    def _provenance(self, run: TrainingRun, split: str, weights: str) -> dict[str, Any]:
        decoded = self.feeder.material.splits[split]
        mean, std = ((values / 255).tolist() for values in self.feeder.material.statistics)
        return {
            "source": "ensemble_diag.train",
            "weights": weights,
            "training": self._checkpoint(run).settings,
            "preprocessing": {"mean": mean, "std": std},
            "data": {
                **decoded.images.provenance,
                "name": decoded.images.name,
                "noise": decoded.noise,
                "digest": decoded.digest,
            },
            "device": str(self.feeder.device),
            "tf32": self._tf32,
            "threads": torch.get_num_threads(),
            "versions": library_versions(),
        }


# `train`, as users call it.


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


# Whether a job agrees with what the store holds. Its models are skipped or joined, so it must.


def counts_in_order(store: LogitStore, material: Material) -> np.ndarray:
    """The training counts, in the order into which the store puts the columns of these models."""
    names = material.class_names
    if names is None or set(names) != set(store.classes):
        return material.counts
    return material.counts[[names.index(name) for name in store.classes]]


def check_same_counts(store: LogitStore, material: Material) -> None:
    stored, counts = store.train_counts, counts_in_order(store, material)
    if stored is not None and not np.array_equal(stored, counts):
        raise ValueError(
            f"The store's models were trained on the class counts {listing(stored)}, but this recipe has "
            f"{listing(counts)}. Choose another store."
        )


def check_same_images(store: LogitStore, split: str, decoded: Decoded) -> None:
    """Labels cannot tell noisy images from clean ones, but digests and the manifests' names can."""
    if any(_are_others(known.get("data", {}), decoded) for known in first_provenances(store, split)):
        raise ValueError(
            f"The store's split {split!r} holds other images than this recipe's. Give the split another "
            "name, or choose another store."
        )


def _are_others(data: dict[str, Any], decoded: Decoded) -> bool:
    if "digest" in data:
        return data["digest"] != decoded.digest
    name = data.get("name")  # all that `collect` records
    return name is not None and (decoded.noise > 0 or decoded.images.name not in (None, name))


def check_same_settings(store: LogitStore, run: TrainingRun, settings: dict[str, Any]) -> None:
    """Of the run's own models, and of its other seeds, which analyses will take for repeats of it."""
    for model in run.models:
        for provenance in _provenances(store, model):
            earlier = provenance.get("training")
            if change := difference(earlier, settings) if earlier else "something other than a recipe":
                raise ValueError(f"The store's {model!r} was trained with {change}. Choose another store.")
    shared = {name: value for name, value in settings.items() if name != "members"}
    for model in _other_seeds(store, run):
        if earlier := next(_provenances(store, model), {}).get("training"):
            if change := difference(earlier, shared):
                raise ValueError(
                    f"The store's {model!r} was trained with {change}, so {run.name!r} would pass for "
                    "another seed of it. Choose another store."
                )
            return  # the rest were held to this one


def _other_seeds(store: LogitStore, run: TrainingRun) -> list[str]:
    meta = store.models.reindex(columns=["architecture", "loss", "gamma"])
    same_gamma = meta["gamma"].isna() if run.gamma is None else meta["gamma"] == run.gamma
    alike = (meta["architecture"] == run.architecture) & (meta["loss"] == run.loss_name) & same_gamma
    return meta.index[alike].tolist()


def check_same_weights(store: LogitStore, model: str, weights: str) -> None:
    """Equal settings give other weights on another device, or once a user's loss has changed."""
    if any(known.get("weights", weights) != weights for known in _provenances(store, model)):
        raise ValueError(
            f"The store's {model!r} was scored with other weights than this job's checkpoint has. Name the "
            f"folder that has its own with {option('checkpoints')}, or choose another store."
        )


def _provenances(store: LogitStore, model: str) -> Iterator[Provenance]:
    return (provenance_of(store, split, model) for split in splits_of(store, model))
