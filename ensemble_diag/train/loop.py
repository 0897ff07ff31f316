"""The training loop."""

import hashlib
import io
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from ensemble_diag._atomic_write import drafts_of, replacing
from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag._progress import Progress
from ensemble_diag.train.images import Feeder
from ensemble_diag.train.networks import (
    LOSSES,
    Loss,
    build,
    check_architecture,
    named_loss,
    objective,
    pooled,
)
from ensemble_diag.train.schema import ModelGrid, Training, TrainingRecipe
from ensemble_diag.validation.meta import checked_name
from ensemble_diag.zoo.downloads import acquire_lock

# The runs of a recipe: each is one network, or several that are trained together.

Losses = str | Sequence[str | Loss] | Mapping[str, str | Loss] | Loss


@dataclass(frozen=True)
class TrainingRun:
    architecture: str
    loss_name: str
    loss: Loss = field(compare=False)  # its name tells it from others, and a callable may have no hash
    seed: int
    gamma: float | None = None
    n_members: int = 1

    @property
    def name(self) -> str:
        stem = f"{self.architecture.removeprefix('timm/')}-{self.loss_name}"
        return (
            f"{stem}-seed{self.seed}" if self.gamma is None else f"{stem}-gamma{self.gamma:g}-run{self.seed}"
        )

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The meta of each model, by its name in the store. Its seed draws its first weights."""
        meta = {"architecture": self.architecture, "loss": self.loss_name}
        if self.gamma is None:
            return {self.name: meta | {"seed": self.seed}}
        joint = {"gamma": self.gamma, "run": self.seed}
        seeds = range(self.seed * self.n_members, (self.seed + 1) * self.n_members)
        return {f"{self.name}-seed{seed}": {**meta, "seed": seed, **joint} for seed in seeds}


def runs_of(
    recipe: TrainingRecipe, *, architectures: str | Sequence[str] | None, losses: Losses | None
) -> list[TrainingRun]:
    """Every run in the recipe's order, with the user's architectures and losses in place of its own."""
    weighted_mean = recipe.training.weighted_mean
    networks = None if architectures is None else _checked_architectures(architectures)
    own = [name for table in recipe.models for name in table.losses]
    swapped = None if losses is None else _by_name(losses, weighted_mean)

    def losses_of(table: ModelGrid) -> dict[str, Loss]:
        if swapped is None:
            return _by_name(table.losses, weighted_mean)
        # A loss that the recipe has stays in its own tables. Any other goes where the first one is.
        return {name: swapped[name] for name in swapped if (name if name in own else own[0]) in table.losses}

    runs = [
        TrainingRun(architecture, name, loss, seed, gamma, table.members or 1)
        for table in recipe.models
        for architecture, (name, loss), gamma, seed in product(
            networks or table.architectures, losses_of(table).items(), table.gammas or [None], table.seeds
        )
    ]
    runs = list(dict.fromkeys(runs))  # tables of a recipe may overlap, above all once something is swapped
    if repeated := [name for name, count in Counter(run.name for run in runs).items() if count > 1]:
        raise ValueError(f"Different runs would share the names {listing(repeated)}. Give them other seeds.")
    return runs


def _checked_architectures(given: str | Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{option('architectures')} takes names, such as ['resnet32'], not {given!r}.")
    for name in names:
        check_architecture(name)
    return names


def _by_name(given: Losses, weighted_mean: bool) -> dict[str, Loss]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        pairs = [(one if isinstance(one, str) else _name_of(one), one) for one in listed]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"{option('losses')} needs at least one loss, and a different name for each. Give a dict."
        )
    return {checked_name("loss", name): _loss(name, loss, weighted_mean) for name, loss in pairs}


def _name_of(loss: object) -> str:
    name = getattr(loss, "__name__", "")
    if not name.isidentifier():
        raise ValueError(
            f"The loss {loss!r} has no name. Give {option('losses')} a dict of name to function."
        )
    return name


def _loss(name: str, given: str | Loss, weighted_mean: bool) -> Loss:
    if name in LOSSES and given != name:
        raise ValueError(f"{name!r} is the name of a built-in loss. Give yours another.")
    if callable(given):
        return given
    check_name("loss", given, LOSSES)
    return named_loss(given, weighted_mean=weighted_mean)


# The state of a run after its last whole epoch, in a file of its own.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: str
    settings: dict[str, Any]  # all that decides what the run learns

    @property
    def path(self) -> Path:
        """A name may hold anything, so the file's is a safe part of it and a digest of the whole."""
        legible = re.sub(r"[^\w.-]", "_", self.run, flags=re.ASCII)[:100]
        return self.folder / f"{legible}-{hashlib.sha256(self.run.encode()).hexdigest()[:8]}.pt"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Raises `filelock.Timeout` on entry while another job holds it."""
        if lock := acquire_lock(self.path.with_suffix(".lock"), wait=False):
            with lock:
                for draft in drafts_of(self.path):  # of a job that was killed while it saved
                    with suppress(OSError):
                        draft.unlink()
                yield
        else:
            warn(
                f"The file system of {self.folder} has no locks, so this job trains every run that is "
                "not stored, even if another job is at it. Give jobs that run at once each its own "
                f"{option('shard')}."
            )
            yield

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise ValueError(f"The checkpoint {self.path} is damaged. Delete it to start afresh.") from error
        if change := difference(state["settings"], self.settings):
            raise ValueError(
                f"The checkpoint {self.path} was trained with {change}. Delete it to start afresh, or choose "
                "another store."
            )
        return state

    def save(self, state: dict[str, Any]) -> None:
        content = io.BytesIO()  # torch would turn a full disk into an error about its zip format
        torch.save({**state, "settings": self.settings}, content)
        with replacing(self.path) as draft:
            draft.write_bytes(content.getbuffer())


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first setting that has changed, in words."""
    earlier = {"bfloat16": False} | earlier  # what does not record it was trained in float32
    changed = (name for name in now if name in earlier and earlier[name] != now[name])
    return next((f"{name} {earlier[name]}, but this job has {now[name]}" for name in changed), None)


# The training loop.


class DivergedError(ValueError):
    """A run whose numbers are no longer finite."""


class JointNetworks(nn.ModuleList):
    """The networks of a run, as one module that gives logits (member, example, class)."""

    def __init__(self, run: TrainingRun, n_classes: int, *, in_turn: bool = False) -> None:
        super().__init__()
        self.in_turn = in_turn  # keep no activations, and compute each member's again for its backward pass
        for meta in run.models.values():
            torch.manual_seed(meta["seed"])
            self.append(build(run.architecture, n_classes))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.in_turn and self.training:
            return torch.stack([recomputed(network, inputs, use_reentrant=False) for network in self])
        return torch.stack([network(inputs) for network in self])

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Batch norm must not count a batch again when it is recomputed."""
        kept = [(buffer, buffer.clone()) for buffer in self.buffers()] if self.in_turn else []
        yield
        for buffer, values in kept:
            buffer.copy_(values)


def fit(run: TrainingRun, feeder: Feeder, checkpoint: Checkpoint, *, in_turn: bool = False) -> JointNetworks:
    """The trained networks, carried on from the checkpoint if there is one. This seeds torch's generators."""
    training = feeder.training
    members = JointNetworks(run, len(feeder.prior), in_turn=in_turn).to(
        feeder.device, memory_format=feeder.layout
    )
    optimiser = torch.optim.SGD(
        members.parameters(),
        momentum=training.momentum,
        nesterov=training.momentum > 0,
        weight_decay=training.weight_decay,
    )
    state = checkpoint.load() or {"epochs": 0, "best_accuracy": -1.0}
    if 0 < state["epochs"] < training.epochs:
        members.load_state_dict(state["weights"])
        optimiser.load_state_dict(state["optimiser"])

    with Progress(run.name, (training.epochs - state["epochs"]) * feeder.n_batches) as progress:
        for epoch in range(state["epochs"], training.epochs):
            _train_epoch(run, members, optimiser, feeder, epoch, progress)
            state |= {
                "epochs": epoch + 1,
                "weights": members.state_dict(),
                "optimiser": optimiser.state_dict(),
            }
            if training.keep == "best" and (accuracy := _accuracy(members, feeder)) > state["best_accuracy"]:
                state |= {"best_accuracy": accuracy, "best": deepcopy(state["weights"])}
            if epoch + 1 == training.epochs:
                state = {"epochs": epoch + 1, "weights": state.get("best", state["weights"])}
            checkpoint.save(state)
    members.load_state_dict(state["weights"])
    return members


def _train_epoch(
    run: TrainingRun,
    members: JointNetworks,
    optimiser: torch.optim.SGD,
    feeder: Feeder,
    epoch: int,
    progress: Progress,
) -> None:
    # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
    torch.manual_seed(int(np.random.SeedSequence([run.seed, epoch]).generate_state(1)[0]))
    members.train()
    total = torch.zeros((), device=feeder.device)
    for step, (inputs, labels) in enumerate(feeder.epoch(), start=epoch * feeder.n_batches):
        optimiser.param_groups[0]["lr"] = learning_rate(feeder.training, step, feeder.n_batches)
        with torch.autocast(feeder.device.type, torch.bfloat16, enabled=feeder.training.bfloat16):
            logits = members(inputs)
        loss = objective(
            run.loss, logits.float(), labels, feeder.prior, 1 if run.gamma is None else run.gamma
        )
        optimiser.zero_grad()
        with members.keeping_statistics():
            loss.backward()
        optimiser.step()
        total += loss.detach()
        progress.update()
    if not total.isfinite():  # once an epoch, since a look makes a GPU wait
        raise DivergedError(f"Its loss turned {'NaN' if total.isnan() else 'infinite'} in epoch {epoch + 1}.")


def learning_rate(training: Training, step: int, steps_per_epoch: int) -> float:
    """The rate of a step, counted from 0: a linear warm-up, and then the schedule."""
    warmup, steps = training.warmup_epochs * steps_per_epoch, training.epochs * steps_per_epoch
    if step < warmup:
        return training.learning_rate * (step + 1) / warmup
    if training.schedule == "step":
        passed = sum(step >= milestone * steps_per_epoch for milestone in training.milestones)
        return training.learning_rate * 0.1**passed
    return training.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def score(members: JointNetworks, feeder: Feeder, split: str) -> Tensor:
    """The logits (member, example, class) of a split."""
    members.eval()
    with torch.no_grad():
        logits = torch.cat([members(inputs) for inputs in feeder.plain(split)], dim=1).cpu()
    if not logits.isfinite().all():
        raise DivergedError(f"Its logits on the split {split!r} are not finite.")
    return logits


def _accuracy(members: JointNetworks, feeder: Feeder) -> float:
    predicted = pooled(score(members, feeder, "val")).argmax(dim=1).numpy()
    return float(np.mean(predicted == feeder.material.splits["val"].images.labels))
