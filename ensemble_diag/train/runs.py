"""The training runs that a recipe describes, and the checkpoint that each one keeps."""

import hashlib
import io
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch

from ensemble_diag._atomic_write import drafts_of, replacing
from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.train.losses import LOSSES, Loss, named_loss
from ensemble_diag.train.networks import check_architecture
from ensemble_diag.train.schema import ModelGrid, TrainingRecipe
from ensemble_diag.validation.meta import checked_name
from ensemble_diag.zoo.downloads import acquire_lock

Losses = str | Sequence[str | Loss] | Mapping[str, str | Loss] | Loss


@dataclass(frozen=True)
class TrainingRun:
    """One network, or several members that are trained jointly with the given `gamma`."""

    architecture: str
    loss_name: str
    loss: Loss = field(compare=False)  # The name identifies it, and a callable may be unhashable.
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
        """The meta of each model, by its name in the store. A model's seed sets its initial weights."""
        meta = {"architecture": self.architecture, "loss": self.loss_name}
        if self.gamma is None:
            return {self.name: meta | {"seed": self.seed}}
        joint = {"gamma": self.gamma, "run": self.seed}
        seeds = range(self.seed * self.n_members, (self.seed + 1) * self.n_members)
        return {f"{self.name}-seed{seed}": {**meta, "seed": seed, **joint} for seed in seeds}


def runs_of(
    recipe: TrainingRecipe, *, architectures: str | Sequence[str] | None, losses: Losses | None
) -> list[TrainingRun]:
    """List a recipe's runs in order. The user's architectures and losses, if given, replace its own."""
    weighted_mean = recipe.training.weighted_mean
    networks = None if architectures is None else _checked_architectures(architectures)
    own = [name for table in recipe.models for name in table.losses]
    swapped = None if losses is None else _by_name(losses, weighted_mean)

    def losses_of(table: ModelGrid) -> dict[str, Loss]:
        if swapped is None:
            return _by_name(table.losses, weighted_mean)
        # A loss of the recipe stays in its own tables. A new loss goes in the tables of the first loss.
        return {name: swapped[name] for name in swapped if (name if name in own else own[0]) in table.losses}

    runs = [
        TrainingRun(architecture, name, loss, seed, gamma, table.members or 1)
        for table in recipe.models
        for architecture, (name, loss), gamma, seed in product(
            networks or table.architectures, losses_of(table).items(), table.gammas or [None], table.seeds
        )
    ]
    runs = list(dict.fromkeys(runs))  # Tables may overlap, especially after a replacement.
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
    """Check losses that are given as names, functions or a dict, and return a dict of name to function."""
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


@dataclass(frozen=True)
class Checkpoint:
    """The file that holds the state of a run after its last complete epoch."""

    folder: Path
    run: str
    settings: dict[str, Any]  # Everything that determines what the run learns.

    @property
    def path(self) -> Path:
        """The file's path, which joins the safe characters of the run's name to a digest of the name."""
        legible = re.sub(r"[^\w.-]", "_", self.run, flags=re.ASCII)[:100]
        return self.folder / f"{legible}-{hashlib.sha256(self.run.encode()).hexdigest()[:8]}.pt"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the run's lock, or raise `filelock.Timeout` if another job holds it."""
        if lock := acquire_lock(self.path.with_suffix(".lock"), wait=False):
            with lock:
                for draft in drafts_of(self.path):  # A job that was killed while saving leaves one.
                    with suppress(OSError):
                        draft.unlink()
                yield
        else:
            warn(
                f"The file system of {self.folder} has no locks, so this job trains every run that is "
                "not stored, even if another job is training it. Give each parallel job its own "
                f"{option('shard')}."
            )
            yield

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None if there is none. A state with other settings is refused."""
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
        """Replace the saved state atomically."""
        content = io.BytesIO()  # torch would report a full disk as an error in its zip format.
        torch.save({**state, "settings": self.settings}, content)
        with replacing(self.path) as draft:
            draft.write_bytes(content.getbuffer())


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Describe the first setting that has changed, or return None if none has."""
    earlier = {"bfloat16": False} | earlier  # A run without this setting was trained in float32.
    changed = (name for name in now if name in earlier and earlier[name] != now[name])
    return next((f"{name} {earlier[name]}, but this job has {now[name]}" for name in changed), None)
