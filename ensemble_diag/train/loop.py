"""The training loop, its learning rate schedule, and the scoring of trained networks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from ensemble_diag._progress import Progress
from ensemble_diag.train.images import BatchLoader
from ensemble_diag.train.losses import objective, pooled
from ensemble_diag.train.networks import build
from ensemble_diag.train.runs import Checkpoint, TrainingRun
from ensemble_diag.train.schema import Training


class DivergedError(ValueError):
    """Raised when the loss or the logits of a run are no longer finite."""


class JointNetworks(nn.ModuleList):
    """The networks of a run, as one module that gives logits (member, example, class)."""

    def __init__(self, run: TrainingRun, n_classes: int, *, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute  # Whether to recompute each member's activations for its backward pass.
        for meta in run.models.values():
            torch.manual_seed(meta["seed"])
            self.append(build(run.architecture, n_classes))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.recompute and self.training:
            return torch.stack([recomputed(network, inputs, use_reentrant=False) for network in self])
        return torch.stack([network(inputs) for network in self])

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Restore the buffers afterwards, so that batch norm does not count a recomputed batch twice."""
        kept = [(buffer, buffer.clone()) for buffer in self.buffers()] if self.recompute else []
        yield
        for buffer, values in kept:
            buffer.copy_(values)


def fit(
    run: TrainingRun, loader: BatchLoader, checkpoint: Checkpoint, *, recompute: bool = False
) -> JointNetworks:
    """Train a run's networks, resuming from its checkpoint if there is one. This seeds torch's generators."""
    training = loader.training
    members = JointNetworks(run, len(loader.prior), recompute=recompute).to(
        loader.device, memory_format=loader.layout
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

    with Progress(run.name, (training.epochs - state["epochs"]) * loader.n_batches) as progress:
        for epoch in range(state["epochs"], training.epochs):
            _train_epoch(run, members, optimiser, loader, epoch, progress)
            state |= {
                "epochs": epoch + 1,
                "weights": members.state_dict(),
                "optimiser": optimiser.state_dict(),
            }
            if training.keep == "best" and (accuracy := _accuracy(members, loader)) > state["best_accuracy"]:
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
    loader: BatchLoader,
    epoch: int,
    progress: Progress,
) -> None:
    # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
    torch.manual_seed(int(np.random.SeedSequence([run.seed, epoch]).generate_state(1)[0]))
    members.train()
    total = torch.zeros((), device=loader.device)
    for step, (inputs, labels) in enumerate(loader.epoch(), start=epoch * loader.n_batches):
        optimiser.param_groups[0]["lr"] = learning_rate(loader.training, step, loader.n_batches)
        with torch.autocast(loader.device.type, torch.bfloat16, enabled=loader.training.bfloat16):
            logits = members(inputs)
        loss = objective(
            run.loss, logits.float(), labels, loader.prior, 1 if run.gamma is None else run.gamma
        )
        optimiser.zero_grad()
        with members.keeping_statistics():
            loss.backward()
        optimiser.step()
        total += loss.detach()
        progress.update()
    if not total.isfinite():  # This is checked once per epoch, because it waits for the GPU.
        raise DivergedError(f"Its loss turned {'NaN' if total.isnan() else 'infinite'} in epoch {epoch + 1}.")


def learning_rate(training: Training, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at a step, counted from 0. A linear warm-up precedes the schedule."""
    warmup, steps = training.warmup_epochs * steps_per_epoch, training.epochs * steps_per_epoch
    if step < warmup:
        return training.learning_rate * (step + 1) / warmup
    if training.schedule == "step":
        passed = sum(step >= milestone * steps_per_epoch for milestone in training.milestones)
        return training.learning_rate * 0.1**passed
    return training.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def score(members: JointNetworks, loader: BatchLoader, split: str) -> Tensor:
    """Return the logits of a split, with the shape (member, example, class)."""
    members.eval()
    with torch.no_grad():
        logits = torch.cat([members(inputs) for inputs in loader.unaugmented(split)], dim=1).cpu()
    if not logits.isfinite().all():
        raise DivergedError(f"Its logits on the split {split!r} are not finite.")
    return logits


def _accuracy(members: JointNetworks, loader: BatchLoader) -> float:
    """Return the validation accuracy of the members' mean probabilities."""
    predicted = pooled(score(members, loader, "val")).argmax(dim=1).numpy()
    return float(np.mean(predicted == loader.data.splits["val"].images.labels))
