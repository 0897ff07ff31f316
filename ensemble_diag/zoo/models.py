"""What a model's name stands for. Everything here is known before any weights are downloaded."""

import hashlib
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional as F

from ensemble_diag import manifests
from ensemble_diag._extras import require
from ensemble_diag._messages import check_name, listing, option, suggestion
from ensemble_diag.validation.meta import checked_meta, checked_name, meta_rows
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.preprocessing import Preprocessing

FORMS = (
    "timm/resnet18.a1_in1k, torchvision/resnet50.IMAGENET1K_V1, hub/OWNER/REPO/ENTRY, "
    "the path of a CIFAR ResNet's checkpoint, or a zoo that `ensemble-diag manifests` lists"
)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    name: str
    load: Callable[[], nn.Module]
    meta: dict[str, Any]
    source: str  # the spec, or the module's class
    weights: str  # tells these weights from any others: a published name, or a digest
    preprocessing: Preprocessing | None = None  # None where the model does not say
    kind: str = "logits"
    users_meta: dict[str, Any] | None = None  # takes the place of `meta`
    expected: dict[str, float] = field(default_factory=dict)  # accuracy, by the name of a data set


def from_spec(spec: str, *, trust_hub: bool) -> ModelSpec | None:
    """The model that this text names, or None if it has none of the forms."""
    library, _, rest = spec.partition("/")
    if library == "hub":
        return _from_hub(rest, trust_hub)
    if rest and library in _LIBRARIES:
        return _LIBRARIES[library](rest)
    return _from_checkpoint(spec) if Path(spec).expanduser().is_file() else None


def from_module(name: str, module: nn.Module) -> ModelSpec:
    tensors = [*module.parameters(), *module.buffers()]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1 or "meta" in devices:
        raise ValueError(
            f"The weights of {name!r} are on {' and '.join(sorted(devices))}. Load them onto one device."
        )
    config = getattr(module, "pretrained_cfg", None) or {}  # timm's models carry one
    source = f"{type(module).__module__}.{type(module).__qualname__}"
    own = preprocessing.from_timm(config) if config else None
    return ModelSpec(
        name, lambda: module, {"weights": "in memory"}, source, weights_digest(module), own, kind="auto"
    )


def architecture_of(module: nn.Module) -> str:
    if isinstance(module, CifarResNet):
        return f"resnet{module.depth}"
    return str((getattr(module, "pretrained_cfg", None) or {}).get("architecture", type(module).__name__))


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in [*module.parameters(), *module.buffers()]:
        digest.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy())
    return f"sha256:{digest.hexdigest()}"


def _from_timm(name: str) -> ModelSpec:
    timm = require("timm", extra="torch", to="run timm's models")
    architecture, _, tag = name.partition(".")
    check_name("timm architecture", architecture, timm.list_models())
    tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
    _check_tag("timm", architecture, tag, tags)
    own = preprocessing.from_timm(timm.get_pretrained_cfg(name).to_dict())
    return _published("timm", architecture, tag, partial(timm.create_model, name, pretrained=True), own)


def _from_torchvision(name: str) -> ModelSpec:
    models = require("torchvision.models", extra="torch", to="run torchvision's models")
    architecture, _, tag = name.partition(".")
    check_name("torchvision classifier", architecture, models.list_models(module=models))
    choices = {weights.name: weights for weights in models.get_model_weights(architecture)}
    _check_tag("torchvision", architecture, tag, list(choices))
    load = partial(models.get_model, architecture, weights=choices[tag], progress=False)
    return _published("torchvision", architecture, tag, load, preprocessing.from_torchvision(choices[tag]))


def _check_tag(library: str, architecture: str, tag: str, tags: list[str]) -> None:
    if tags and not tag:
        raise ValueError(
            f"{library}/{architecture} does not say which weights, and the default changes between releases. "
            f"Add a tag, as in {library}/{architecture}.{tags[0]}. Its tags are {', '.join(tags)}."
        )
    check_name(f"{library}/{architecture} weights tag", tag, tags)


def _published(
    library: str, architecture: str, tag: str, load: Callable[[], nn.Module], own: Preprocessing
) -> ModelSpec:
    spec = f"{library}/{architecture}.{tag}"
    return ModelSpec(spec, load, {"architecture": architecture, "weights": tag}, spec, spec, own)


def _from_hub(path: str, trusted: bool) -> ModelSpec:
    spec = f"hub/{path}"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:\w[\w./-]*)?/\w+", path):
        raise ValueError(f"{spec!r} must have the form hub/OWNER/REPO/ENTRY, or hub/OWNER/REPO:REF/ENTRY.")
    repository, _, entry = path.rpartition("/")
    if not trusted:
        raise ValueError(
            f"Loading {spec!r} downloads the GitHub repository {repository} and runs its code. If you trust "
            f"it, pass {option('trust_hub', True)}."
        )
    load = partial(torch.hub.load, repository, entry, pretrained=True, trust_repo=True, verbose=False)
    return ModelSpec(spec, load, {"architecture": entry, "weights": repository}, spec, spec, kind="auto")


def _from_checkpoint(location: str) -> ModelSpec:
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise ValueError(f"There is no checkpoint at {path}. Check the path.")
    with path.open("rb") as file:
        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    own = preprocessing.from_settings(preprocessing.IMAGENET_STATISTICS)
    load = partial(load_checkpoint, path)
    return ModelSpec(path.stem, load, {"weights": path.name}, f"cifar-resnet/{path}", digest, own)


_LIBRARIES = {"timm": _from_timm, "torchvision": _from_torchvision, "cifar-resnet": _from_checkpoint}


# The models of a job: from what the user named, to a checked list.

Item = TypeVar("Item")


def listed_models(given: Any, *, meta: Any, trust_hub: bool, recrop: bool) -> list[ModelSpec]:
    """Every model that `given` names, in order, with the user's meta."""
    models = [
        model
        for name, one in _named(given)
        for model in _expand(name, one, trust_hub=trust_hub, recrop=recrop)
    ]
    names = [model.name for model in models]
    if not names:
        raise ValueError(f"Name at least one model: {FORMS}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"Several models would be named {listing(repeated)}. Give each a name of its own, with a dict of "
            "name to model or a zoo's manifest."
        )
    return [
        model if row is None else replace(model, users_meta=checked_meta(row, model.name))
        for model, row in zip(models, meta_rows(meta, names), strict=True)
    ]


def shard_of(items: list[Item], shard: str | None) -> list[Item]:
    """Every Nth model or run, so that each job gets some of the large ones."""
    if shard is None:
        return items
    match = re.fullmatch(r"(\d+)/(\d+)", str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{option('shard')} must be I/N with I from 1 to N, such as '2/4', not {shard!r}.")
    return items[int(match[1]) - 1 :: int(match[2])]


def _named(given: Any) -> list[tuple[str | None, Any]]:
    if isinstance(given, Mapping | nn.ModuleDict):
        return [(checked_name("model", name), one) for name, one in given.items()]
    return [(None, one) for one in (given if isinstance(given, list | tuple) else [given])]


def _expand(name: str | None, given: Any, *, trust_hub: bool, recrop: bool) -> Iterator[ModelSpec]:
    if isinstance(given, nn.Module):
        if name is None:
            raise ValueError(f"A {type(given).__name__} needs a name. Give a dict of name to module.")
        yield from_module(name, given)
        return
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"A model is a torch.nn.Module or text such as {FORMS}. Got {type(given).__name__}.")
    spec = os.fspath(given)
    if spec.endswith(".toml") or spec in manifests.names("zoo"):
        if name is not None:
            raise ValueError(f"The zoo {spec!r} names its own models, so it cannot be named {name!r}.")
        yield from _from_zoo(manifests.load(spec, "zoo"), trust_hub=trust_hub, recrop=recrop)
    else:
        model = _one(spec, trust_hub)
        yield replace(model, name=name or model.name, expected=_published_accuracies(spec, recrop))


def _one(spec: str, trust_hub: bool) -> ModelSpec:
    if model := from_spec(spec, trust_hub=trust_hub):
        return model
    zoos = suggestion(spec, manifests.names("zoo")).replace("The choices", "The zoos")
    raise ValueError(f"There is no model, file or zoo {spec!r}. Give {FORMS}. {zoos}")


def _from_zoo(zoo: manifests.ZooManifest, *, trust_hub: bool, recrop: bool) -> Iterator[ModelSpec]:
    for entry in zoo.loadable:
        model = _one(str(entry.spec), trust_hub)
        stated = entry.preprocessing
        yield replace(
            model,
            name=entry.name,
            meta={**model.meta, **checked_meta(entry.meta, entry.name)},
            preprocessing=preprocessing.from_settings(asdict(stated)) if stated else model.preprocessing,
            expected=_accuracies(entry, recrop),
        )


def _published_accuracies(spec: str, recrop: bool) -> dict[str, float]:
    """A model that is named on its own is still held to what a shipped zoo expects of it."""
    zoos = (manifests.load(name, "zoo") for name in manifests.names("zoo"))
    return next(
        (_accuracies(entry, recrop) for zoo in zoos for entry in zoo.models if entry.spec == spec), {}
    )


def _accuracies(entry: Any, recrop: bool) -> dict[str, float]:
    return {**entry.expected, **(entry.expected_recropped if recrop else {})}


# The CIFAR ResNets of He et al. (2016), and checkpoints of them.


class CifarResNet(nn.Module):
    """Three stages of 16, 32 and 64 channels, with shortcuts that have no weights (option A)."""

    def __init__(self, depth: int, *, n_classes: int = 10) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"The depth of a CIFAR ResNet is 6n + 2, such as 20, 32 or 110, not {depth}.")
        self.depth, blocks = depth, depth // 6
        self.conv1, self.bn1 = _convolution(3, 16), nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, n_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = F.relu(self.bn1(self.conv1(images)))
        features = self.layer3(self.layer2(self.layer1(features)))
        return self.linear(features.mean(dim=(2, 3)))


class _ResidualBlock(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.padding = (wide - narrow) // 2
        self.conv1, self.bn1 = _convolution(narrow, wide, 2 if self.padding else 1), nn.BatchNorm2d(wide)
        self.conv2, self.bn2 = _convolution(wide, wide), nn.BatchNorm2d(wide)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(features)))))
        if self.padding:  # every second row and column, between channels of zeros
            features = F.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(change + features)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)


def _stage(narrow: int, wide: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(
        _ResidualBlock(narrow, wide), *(_ResidualBlock(wide, wide) for _ in range(blocks - 1))
    )


def load_checkpoint(path: Path) -> CifarResNet:
    """The network that a checkpoint holds. Its depth and classes are read from the tensors."""
    state = _read_state(path)
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.conv1\.weight", key)) for key in state)
    advice = "For another architecture, build the module yourself and pass it to collect in Python."
    if not blocks or "linear.weight" not in state:
        raise ValueError(
            f"{path} is not a checkpoint of a CIFAR ResNet, which has 'layer1.0.conv1.weight' and "
            f"'linear.weight'. It holds {listing(state, most=4) or 'no tensors'}. {advice}"
        )
    network = CifarResNet(6 * blocks + 2, n_classes=len(state["linear.weight"]))
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise ValueError(f"{path} does not fit a CIFAR ResNet-{network.depth}. {detail} {advice}") from error
    return network


def _read_state(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as a checkpoint: it is damaged, or holds more than tensors and plain "
            "values. Save the weights with torch.save(model.state_dict(), path)."
        ) from error
    state = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
    return {str(key).removeprefix("module."): value for key, value in state.items()}  # DataParallel's prefix
