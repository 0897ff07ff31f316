"""The runs of a recipe: each is one network, or several that are trained together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.store.validation.meta import checked_name
from ensemble_diag.train.losses import LOSSES, Loss, named_loss
from ensemble_diag.train.networks import check_architecture
from ensemble_diag.train.schema import Models, TrainingRecipe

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

    def losses_of(table: Models) -> dict[str, Loss]:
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
