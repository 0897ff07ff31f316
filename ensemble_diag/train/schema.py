"""What a training recipe holds. Each field is the TOML key of the same name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

SCHEDULES = ("cosine", "step")
KEEPS = ("last", "best")


@dataclass(frozen=True, kw_only=True)
class Data:
    """The training images, and how they are cut."""

    train: str
    validation: int = 0  # images of each class that are held out first, as the split "val"
    per_class: int | None = None  # the most training images of a class
    imbalance: float | None = None  # class i of C keeps floor(per_class * imbalance ** (i / (C - 1)))
    seed: int = 0  # of both cuts, and of the noise of splits
    size: int | None = None  # every image is resized and cropped to this square


@dataclass(frozen=True, kw_only=True)
class Split:
    """Images to score. Text in place of this table is its `data`."""

    data: str
    noise: float = 0.0  # the standard deviation of Gaussian noise on pixels in [0, 1]


@dataclass(frozen=True, kw_only=True)
class Models:
    """A run for every combination. With `gammas`, a run trains `members` networks together."""

    architectures: tuple[str, ...]
    losses: tuple[str, ...] = ("erm",)
    seeds: tuple[int, ...]
    gammas: tuple[float, ...] = ()
    members: int | None = None


@dataclass(frozen=True, kw_only=True)
class Training:
    """SGD with Nesterov momentum, and the augmentation."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    momentum: float = 0.9
    warmup_epochs: int = 0
    schedule: str = "cosine"
    milestones: tuple[int, ...] = ()  # the epochs after which a step schedule divides the rate by 10
    keep: str = "last"  # or the epoch with the "best" accuracy on "val"
    weighted_mean: bool = False  # whether weighted losses divide by the batch's weights, or by its size
    pad: int = 0  # the most pixels by which a random crop shifts an image
    flip: bool = False
    bfloat16: bool = False  # train in mixed precision; weights, losses and stored logits stay float32


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    title: str = ""
    data: Data
    splits: Mapping[str, Split] = field(default_factory=dict)
    models: tuple[Models, ...]
    training: Training
