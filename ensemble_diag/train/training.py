"""Training into a store: `train` checks a recipe, trains each of its runs, and stores their logits."""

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
from ensemble_diag.train.images import BatchLoader, DecodedImages, RecipeImages, load_images
from ensemble_diag.train.loop import DivergedError, JointNetworks, fit, score
from ensemble_diag.train.losses import check_loss
from ensemble_diag.train.networks import build
from ensemble_diag.train.runs import Checkpoint, Losses, TrainingRun, difference, runs_of
from ensemble_diag.train.schema import read_recipe
from ensemble_diag.zoo.collecting import library_versions
from ensemble_diag.zoo.devices import choose_device, computing, is_out_of_memory, uses_tf32
from ensemble_diag.zoo.models import shard_of, weights_digest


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
    """Train the models of a recipe, and add their logits on every split to a store.

    Stored models are skipped, and an interrupted run resumes from its last complete epoch. If some runs
    diverge, the others are stored and a ValueError then names the failures.

    Parameters
    ----------
    recipe
        The name of a shipped recipe, or the path of a TOML file.
    store
        The path of a folder store, which is created if it does not exist.
    losses
        Losses to use instead of the recipe's, as names, functions or a dict of name to function. A function
        takes `(logits, labels, prior)`, where `prior` holds the training class frequencies, and returns a
        value for each example or their mean.
    architectures
        The names of networks to use instead of the recipe's.
    shard
        "I/N" trains every Nth run, starting from run I, where I counts from 1.
    device
        The torch device. The default is CUDA if it is available, then MPS, then the CPU.
    tf32
        Whether CUDA may use TF32 in convolutions and matrix products, which is faster and changes the models.
    checkpoints
        The folder for each run's latest state and final weights. The default is "STORE-checkpoints".
    data_root
        The folder in which the data sets of manifests are kept.
    download
        Whether missing data files may be downloaded.

    Returns
    -------
    LogitStore
        The store, with the new models and the training class counts.

    Examples
    --------
    >>> from pathlib import Path
    >>> from ensemble_diag.train import train
    >>> pixels = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    >>> np.savez("images.npz", images=pixels, labels=np.arange(20) % 2)
    >>> _ = Path("tiny.toml").write_text('''
    ... data = { train = "images.npz", validation = 2 }
    ... models = { architectures = ["resnet8-w4"], seeds = [0, 1] }
    ... training = { epochs = 1, batch_size = 8, learning_rate = 0.01 }
    ... ''')
    >>> list(train("tiny.toml", "zoo").models.index)
    ['resnet8-w4-erm-seed0', 'resnet8-w4-erm-seed1']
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
) -> "TrainingJob":
    """Build a training job, after checking everything that can be checked without training."""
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
    data = load_images(read, root=None if data_root is None else Path(data_root), download=download)
    if read.training.keep == "best" and data.splits["val"].images.labels is None:
        raise ValueError("`training.keep` is 'best', but the split 'val' has no labels.")
    loader = BatchLoader(data, read.training, chosen)
    with loader.forked_rng():
        for name, loss in {run.loss_name: run.loss for run in runs}.items():
            check_loss(name, loss, loader.prior)
        for architecture in dict.fromkeys(run.architecture for run in runs):
            _try_network(architecture, loader)

    opened = open_store(store, mode="a")  # This comes last, so that a mistake creates no store.
    job = TrainingJob(runs, loader, opened, kept, requested_tf32=bool(tf32))
    job.check()
    return job


def _try_network(architecture: str, loader: BatchLoader) -> None:
    """Check that a network accepts images of the recipe's size."""
    inputs = next(loader.epoch())[0][:2]
    try:
        with torch.no_grad():
            build(architecture, len(loader.prior)).to(loader.device)(inputs)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The network {architecture!r} cannot take images of {inputs.shape[2]} x {inputs.shape[3]} "
            f"pixels: {error} Set `data.size` to a size that it takes."
        ) from error


class TrainingOutcome(NamedTuple):
    """The result of one run, with a status to print."""

    run: str
    status: str
    failed: bool = False


def raise_failures(outcomes: list[TrainingOutcome]) -> None:
    """Raise one ValueError that lists the runs that diverged."""
    if failed := [outcome for outcome in outcomes if outcome.failed]:
        raise ValueError(
            f"{len(failed):,} of {len(outcomes):,} runs diverged, and they are not stored. Lower the "
            "learning rate, or check the loss.\n" + "\n".join(f"{run}: {status}" for run, status, _ in failed)
        )


@dataclass(eq=False)
class TrainingJob:
    """The runs of a recipe and the store that receives them. Call `check` first, and then `run`."""

    runs: list[TrainingRun]
    loader: BatchLoader
    store: LogitStore
    checkpoints: Path
    requested_tf32: bool = False

    def __post_init__(self) -> None:
        self._tf32 = uses_tf32(self.requested_tf32, self.loader.device)

    def check(self) -> None:
        """Raise now if the store would reject the results, or if a stored model would be skipped wrongly."""
        self._check_store(self.runs)
        for run in self.runs:
            self._check_checkpoint(run)

    def run(self) -> Iterator[TrainingOutcome]:
        """Train and store the runs, and yield each one's outcome as soon as it is known."""
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        left = []
        for run in self.runs:
            checkpoint = self._checkpoint(run)
            try:
                with checkpoint.lock(), computing(self.loader.device, tf32=self._tf32):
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
        data = self.loader.data
        _check_same_counts(self.store, data)
        for split, decoded in data.splits.items():
            given = self._predictions("the data", split, None)
            storing.check_examples(self.store, split, given, len(decoded.images), len(data.counts))
            _check_same_images(self.store, split, decoded)
        for run in runs:
            _check_same_settings(self.store, run, self._checkpoint(run).settings)

    def _check_checkpoint(self, run: TrainingRun) -> None:
        """Check that a partly stored run still has the weights to score its other splits."""
        if not (missing := self._missing(run)):
            return
        state = self._checkpoint(run).load()
        finished = state is not None and state["epochs"] == self.loader.training.epochs
        if not finished and any(storing.splits_of(self.store, model) for model in run.models):
            raise ValueError(
                f"{run.name!r} is stored but lacks the split {missing[0][0]!r}, and its weights are not in "
                f"{self.checkpoints}. Training again might give another model. Name the folder that has them "
                f"with {option('checkpoints')}, or choose another store."
            )

    def _missing(self, run: TrainingRun) -> list[tuple[str, str]]:
        """Return the (split, model) pairs of a run that the store lacks."""
        wanted = ((split, model) for split in self.loader.data.splits for model in run.models)
        return [(split, model) for split, model in wanted if not storing.holds(self.store, split, model)]

    def _complete(self, run: TrainingRun, checkpoint: Checkpoint) -> TrainingOutcome:
        """Train a run if necessary, and store the logits that are missing."""
        if not (missing := self._missing(run)):
            return TrainingOutcome(run.name, "already stored")
        try:
            with self.loader.forked_rng():
                members = self._fit(run, checkpoint)
            logits = {split: score(members, self.loader, split).numpy() for split in dict(missing)}
        except DivergedError as error:
            checkpoint.path.unlink(missing_ok=True)
            return TrainingOutcome(run.name, str(error), failed=True)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(
                f"{run.name!r} ran out of memory on {self.loader.device}. Free some and run this again, or "
                "lower `training.batch_size`."
            ) from error
        self._store_logits(run, logits, dict(zip(run.models, map(weights_digest, members), strict=True)))
        accuracies = [
            f"{np.mean(logits[split].argmax(axis=2) == labels):.4f} on {split}"
            for split in logits
            if (labels := self.loader.data.splits[split].images.labels) is not None
        ]
        return TrainingOutcome(run.name, f"accuracy {', '.join(accuracies)}" if accuracies else "stored")

    def _fit(self, run: TrainingRun, checkpoint: Checkpoint) -> JointNetworks:
        """Train a run, and retry with recomputed activations if its members do not fit in memory."""
        try:
            return fit(run, self.loader, checkpoint)
        except RuntimeError as error:
            if run.n_members == 1 or not is_out_of_memory(error):
                raise
        # The retry is outside the handler, because the traceback holds on to the memory.
        warn(
            f"The members of {run.name!r} do not fit in the memory of {self.loader.device} together, so each "
            "is computed again for its backward pass. That is slower, and gives the same gradients."
        )
        return fit(run, self.loader, checkpoint, recompute=True)

    def _store_logits(self, run: TrainingRun, logits: dict[str, np.ndarray], weights: dict[str, str]) -> None:
        storing.refresh(self.store)  # Other jobs may have added models during training.
        self._check_store([run])
        missing = self._missing(run)
        for model in run.models if missing else ():
            _check_same_weights(self.store, model, weights[model])
        if self.store.train_counts is None:  # This comes first, because a resumed job skips stored models.
            self.store.train_counts = _counts_in_order(self.store, self.loader.data)
        for split, model in missing:
            given = replace(
                self._predictions(model, split, logits[split][list(run.models).index(model)]),
                meta=run.models[model],
                provenance=self._provenance(run, split, weights[model]),
            )
            storing.add_predictions(self.store, split, given, overwrite=False)

    def _checkpoint(self, run: TrainingRun) -> Checkpoint:
        training = self.loader.training
        settings = {
            **asdict(training),
            "milestones": list(training.milestones),  # A list compares equal after a JSON round trip.
            "architecture": run.architecture,
            "members": run.n_members,
            "gamma": run.gamma,
            "tf32": self.requested_tf32,  # The request is recorded, so that a CPU can score a GPU's weights.
            "training images": self.loader.data.train.digest,
        }
        return Checkpoint(self.checkpoints, run.name, settings)

    def _predictions(self, name: str, split: str, logits: np.ndarray | None) -> Predictions:
        images = self.loader.data.splits[split].images
        return Predictions(
            name,
            logits,
            "logits",
            images.labels,
            label_base=0,
            classes=self.loader.data.class_names,
            example_ids=images.ids,
            trained_here=True,
        )

    def _provenance(self, run: TrainingRun, split: str, weights: str) -> dict[str, Any]:
        decoded = self.loader.data.splits[split]
        mean, std = ((values / 255).tolist() for values in self.loader.data.statistics)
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
            "device": str(self.loader.device),
            "tf32": self._tf32,
            "threads": torch.get_num_threads(),
            "versions": library_versions(),
        }


# Checks that a job agrees with the store, whose models it will skip or add to.


def _counts_in_order(store: LogitStore, data: RecipeImages) -> np.ndarray:
    """Return the training class counts in the store's order of classes."""
    names = data.class_names
    if names is None or set(names) != set(store.classes):
        return data.counts
    return data.counts[[names.index(name) for name in store.classes]]


def _check_same_counts(store: LogitStore, data: RecipeImages) -> None:
    stored, counts = store.train_counts, _counts_in_order(store, data)
    if stored is not None and not np.array_equal(stored, counts):
        raise ValueError(
            f"The store's models were trained on the class counts {listing(stored)}, but this recipe has "
            f"{listing(counts)}. Choose another store."
        )


def _check_same_images(store: LogitStore, split: str, decoded: DecodedImages) -> None:
    """Check that a split holds the recipe's images. Labels cannot tell noisy ones from clean ones."""
    if any(_images_differ(known.get("data", {}), decoded) for known in first_provenances(store, split)):
        raise ValueError(
            f"The store's split {split!r} holds other images than this recipe's. Give the split another "
            "name, or choose another store."
        )


def _images_differ(data: dict[str, Any], decoded: DecodedImages) -> bool:
    if "digest" in data:
        return data["digest"] != decoded.digest
    name = data.get("name")  # `collect` records a name but no digest.
    return name is not None and (decoded.noise > 0 or decoded.images.name not in (None, name))


def _check_same_settings(store: LogitStore, run: TrainingRun, settings: dict[str, Any]) -> None:
    """Check the settings of a run's stored models, and of its other seeds, which count as repeats."""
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
            return  # The other seeds were checked against this one when they were stored.


def _other_seeds(store: LogitStore, run: TrainingRun) -> list[str]:
    meta = store.models.reindex(columns=["architecture", "loss", "gamma"])
    same_gamma = meta["gamma"].isna() if run.gamma is None else meta["gamma"] == run.gamma
    alike = (meta["architecture"] == run.architecture) & (meta["loss"] == run.loss_name) & same_gamma
    return meta.index[alike].tolist()


def _check_same_weights(store: LogitStore, model: str, weights: str) -> None:
    """Check a stored model's weights, which can differ on another device or with a changed loss."""
    if any(known.get("weights", weights) != weights for known in _provenances(store, model)):
        raise ValueError(
            f"The store's {model!r} was scored with other weights than this job's checkpoint has. Name the "
            f"folder that has its own with {option('checkpoints')}, or choose another store."
        )


def _provenances(store: LogitStore, model: str) -> Iterator[Provenance]:
    return (provenance_of(store, split, model) for split in splits_of(store, model))
