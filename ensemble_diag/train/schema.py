"""The format of a training recipe, and its reader. Each field is the TOML key of the same name."""

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ensemble_diag import manifests
from ensemble_diag._messages import check_name, suggestion
from ensemble_diag.manifests.schema import BadKey, check_choice, check_distinct, child, converted
from ensemble_diag.train.losses import LOSSES
from ensemble_diag.train.networks import check_architecture
from ensemble_diag.validation.meta import checked_name

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
# These limits keep a member's seed, which is about their product, well within 64 bits.
_MAX_SEED = 10**9
_MAX_MEMBERS = 1000
_SCHEDULES = ("cosine", "step")
_EPOCHS_TO_KEEP = ("last", "best")


@dataclass(frozen=True, kw_only=True)
class Data:
    """The training images, and the subsets that are taken from them."""

    train: str
    validation: int = 0  # The number of images per class that are held out as the split "val".
    per_class: int | None = None  # The largest number of training images in a class.
    imbalance: float | None = None  # Class i of C keeps floor(per_class * imbalance ** (i / (C - 1)))
    seed: int = 0  # This seeds the validation set, the long tail and the noise.
    size: int | None = None  # Every image is resized and cropped to a square of this size.


@dataclass(frozen=True, kw_only=True)
class Split:
    """A set of images to score. A string in place of this table is read as its `data`."""

    data: str
    noise: float = 0.0  # The standard deviation of Gaussian noise on pixels in [0, 1].


@dataclass(frozen=True, kw_only=True)
class ModelGrid:
    """A grid with a run for every combination. With `gammas`, a run trains `members` networks jointly."""

    architectures: tuple[str, ...]
    losses: tuple[str, ...] = ("erm",)
    seeds: tuple[int, ...]
    gammas: tuple[float, ...] = ()
    members: int | None = None


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of SGD with Nesterov momentum, and of the augmentation."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    momentum: float = 0.9
    warmup_epochs: int = 0
    schedule: str = "cosine"
    milestones: tuple[int, ...] = ()  # The epochs after which a step schedule divides the rate by 10.
    keep: str = "last"  # "best" keeps the epoch with the highest accuracy on "val".
    weighted_mean: bool = False  # Whether weighted losses divide by the batch's total weight, not its size.
    pad: int = 0  # The largest shift of a random crop, in pixels.
    flip: bool = False
    bfloat16: bool = False  # Whether to use mixed precision. Weights, losses and logits stay float32.


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    """A whole recipe file."""

    title: str = ""
    data: Data
    splits: Mapping[str, Split] = field(default_factory=dict)
    models: tuple[ModelGrid, ...]
    training: Training


def read_recipe(name_or_path: str | os.PathLike[str]) -> TrainingRecipe:
    """Read and check a shipped recipe by its name, or any other by a path that ends in ".toml"."""
    path = _find(os.fspath(name_or_path))
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The recipe '{path}' is not valid TOML: {error}") from None
    try:
        recipe = converted(_expand_shorthand(table), TrainingRecipe)
        _check(recipe)
    except BadKey as error:
        raise ValueError(f"In the recipe '{path}', {error}") from None
    return replace(
        recipe,
        data=replace(recipe.data, train=_located(recipe.data.train, path.parent)),
        splits={
            checked_name("split", name): replace(split, data=_located(split.data, path.parent))
            for name, split in recipe.splits.items()
        },
    )


def _find(name: str) -> Path:
    if not name.lower().endswith(".toml"):
        check_name("recipe", name, SHIPPED)
        return SHIPPED[name]
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise ValueError(f"There is no recipe at '{path}'. Check the path.")
    return path


def _expand_shorthand(table: dict[str, Any]) -> dict[str, Any]:
    """Expand a split that is given as a string, and a single [models] table, to their full forms."""
    if isinstance(splits := table.get("splits"), dict):
        for name, one in splits.items():
            if isinstance(one, dict) and not one.keys() & {"data", "noise"}:
                raise BadKey(child("splits", name), 'has no `data`. A name with a dot needs quotes: "a.1".')
        table["splits"] = {
            name: {"data": one} if isinstance(one, str) else one for name, one in splits.items()
        }
    if isinstance(table.get("models"), dict):
        table["models"] = [table["models"]]
    return table


def _located(data: str, folder: Path) -> str:
    """Resolve a path relative to the recipe's folder. The name of a data set is returned unchanged."""
    if data.partition(":")[0] in manifests.names("dataset"):
        return data
    path = folder / Path(data).expanduser()
    if ".toml:" not in data and not path.exists():
        choices = suggestion(data.partition(":")[0], manifests.names("dataset"))
        raise ValueError(f"'{path}' is not a folder or file, and no data set is named {data!r}. {choices}")
    return str(path)


def _check(recipe: TrainingRecipe) -> None:
    _check_data(recipe.data)
    _check_training(recipe.training)
    _check_not_empty("models", recipe.models)
    for index, models in enumerate(recipe.models):
        _check_models(f"models[{index}]", models)
    for name, split in recipe.splits.items():
        _check_range(child(child("splits", name), "noise"), split.noise, 0, 1)
    if recipe.data.validation and "val" in recipe.splits:
        raise BadKey("splits.val", "is given, and `data.validation` makes that split too. Keep one of them.")
    if not recipe.data.validation and not recipe.splits:
        raise BadKey("splits", 'is empty, so nothing would be stored. Add a line such as test = "cifar10".')
    if recipe.training.keep == "best" and not (recipe.data.validation or "val" in recipe.splits):
        raise BadKey("training.keep", "is 'best', which needs a split 'val'. Set `data.validation`.")


def _check_data(data: Data) -> None:
    if data.train in manifests.names("dataset") and "train" in manifests.load(data.train, "dataset").parts:
        raise BadKey(
            "data.train", f'names the default part, which is for testing. Write "{data.train}:train".'
        )
    _check_range("data.validation", data.validation, 0)
    _check_range("data.per_class", data.per_class, 1)
    _check_range("data.seed", data.seed, 0, _MAX_SEED)
    _check_range("data.size", data.size, 1)
    if data.imbalance is not None and not 0 < data.imbalance <= 1:
        raise BadKey(
            "data.imbalance",
            f"must be above 0 and at most 1, not {data.imbalance}. For a tail of 100 to 1, write 0.01.",
        )


def _check_training(training: Training) -> None:
    _check_range("training.epochs", training.epochs, 1)
    _check_range("training.batch_size", training.batch_size, 2)
    _check_range("training.weight_decay", training.weight_decay, 0)
    _check_range("training.warmup_epochs", training.warmup_epochs, 0, training.epochs)
    _check_range("training.pad", training.pad, 0)
    if not 0 < training.learning_rate < math.inf:
        raise BadKey("training.learning_rate", f"must be above 0, not {training.learning_rate}.")
    if not 0 <= training.momentum < 1:
        raise BadKey("training.momentum", f"must be at least 0 and below 1, not {training.momentum}.")
    check_choice("training.schedule", training.schedule, _SCHEDULES)
    check_choice("training.keep", training.keep, _EPOCHS_TO_KEEP)
    for milestone in training.milestones:
        _check_range("training.milestones", milestone, 1, training.epochs - 1)
    if bool(training.milestones) != (training.schedule == "step"):
        raise BadKey("training.milestones", 'and schedule = "step" go together. Give both or neither.')


def _check_models(key: str, models: ModelGrid) -> None:
    for name in ("architectures", "losses", "seeds"):
        _check_not_empty(f"{key}.{name}", getattr(models, name))
    for name in ("architectures", "losses", "seeds", "gammas"):
        check_distinct(f"{key}.{name}", getattr(models, name))
    for architecture in models.architectures:
        try:
            check_architecture(architecture)
        except ValueError as error:
            raise BadKey(f"{key}.architectures", f"has a mistake. {error}") from None
    for loss in models.losses:
        check_choice(f"{key}.losses", loss, LOSSES)
    for seed in models.seeds:
        _check_range(f"{key}.seeds", seed, 0, _MAX_SEED)
    if not all(map(math.isfinite, models.gammas)):
        raise BadKey(f"{key}.gammas", f"must be finite, not {list(models.gammas)}.")
    if bool(models.gammas) != (models.members is not None):
        raise BadKey(f"{key}.gammas", "and `members` go together. Give both to train jointly, or neither.")
    _check_range(f"{key}.members", models.members, 2, _MAX_MEMBERS)


def _check_not_empty(key: str, values: Sequence[object]) -> None:
    if not values:
        raise BadKey(key, "is empty. Give at least one.")


def _check_range(key: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (least <= value <= most and math.isfinite(value)):
        wanted = f"at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise BadKey(key, f"must be {wanted}, not {value}.")
