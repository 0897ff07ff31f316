"""The training loop."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from ensemble_diag._progress import Progress
from ensemble_diag.train.checkpoints import Checkpoint
from ensemble_diag.train.feeding import Feeder
from ensemble_diag.train.losses import objective, pooled
from ensemble_diag.train.networks import build
from ensemble_diag.train.runs import TrainingRun
from ensemble_diag.train.schema import Training


class DivergedError(ValueError):
    """A run whose numbers are no longer finite."""


class Members(nn.ModuleList):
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


def fit(run: TrainingRun, feeder: Feeder, checkpoint: Checkpoint, *, in_turn: bool = False) -> Members:
    """The trained networks, carried on from the checkpoint if there is one. This seeds torch's generators."""
    training = feeder.training
    members = Members(run, len(feeder.prior), in_turn=in_turn).to(feeder.device, memory_format=feeder.layout)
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
    members: Members,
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


def score(members: Members, feeder: Feeder, split: str) -> Tensor:
    """The logits (member, example, class) of a split."""
    members.eval()
    with torch.no_grad():
        logits = torch.cat([members(inputs) for inputs in feeder.plain(split)], dim=1).cpu()
    if not logits.isfinite().all():
        raise DivergedError(f"Its logits on the split {split!r} are not finite.")
    return logits


def _accuracy(members: Members, feeder: Feeder) -> float:
    predicted = pooled(score(members, feeder, "val")).argmax(dim=1).numpy()
    return float(np.mean(predicted == feeder.material.splits["val"].images.labels))
