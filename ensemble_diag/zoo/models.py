"""What a model's name stands for. Everything here is known before any weights are downloaded."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ensemble_diag._extras import require
from ensemble_diag._messages import check_name, option
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.networks import CifarResNet, load_checkpoint
from ensemble_diag.zoo.preprocessing import Preprocessing

FORMS = (
    "timm/resnet18.a1_in1k, torchvision/resnet50.IMAGENET1K_V1, hub/OWNER/REPO/ENTRY, "
    "the path of a CIFAR ResNet's checkpoint, or a zoo that `ensemble-diag manifests` lists"
)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    load: Callable[[], nn.Module]
    meta: dict[str, Any]
    source: str  # the spec, or the module's class
    weights: str  # tells these weights from any others: a published name, or a digest
    preprocessing: Preprocessing | None = None  # None where the model does not say
    kind: str = "logits"
    users_meta: dict[str, Any] | None = None  # takes the place of `meta`
    expected: dict[str, float] = field(default_factory=dict)  # accuracy, by the name of a data set


def from_spec(spec: str, *, trust_hub: bool) -> Model | None:
    """The model that this text names, or None if it has none of the forms."""
    library, _, rest = spec.partition("/")
    if library == "hub":
        return _from_hub(rest, trust_hub)
    if rest and library in _LIBRARIES:
        return _LIBRARIES[library](rest)
    return _from_checkpoint(spec) if Path(spec).expanduser().is_file() else None


def from_module(name: str, module: nn.Module) -> Model:
    tensors = [*module.parameters(), *module.buffers()]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1 or "meta" in devices:
        raise ValueError(
            f"The weights of {name!r} are on {' and '.join(sorted(devices))}. Load them onto one device."
        )
    config = getattr(module, "pretrained_cfg", None) or {}  # timm's models carry one
    source = f"{type(module).__module__}.{type(module).__qualname__}"
    own = preprocessing.from_timm(config) if config else None
    return Model(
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


def _from_timm(name: str) -> Model:
    timm = require("timm", extra="torch", to="run timm's models")
    architecture, _, tag = name.partition(".")
    check_name("timm architecture", architecture, timm.list_models())
    tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
    _check_tag("timm", architecture, tag, tags)
    own = preprocessing.from_timm(timm.get_pretrained_cfg(name).to_dict())
    return _published("timm", architecture, tag, partial(timm.create_model, name, pretrained=True), own)


def _from_torchvision(name: str) -> Model:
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
) -> Model:
    spec = f"{library}/{architecture}.{tag}"
    return Model(spec, load, {"architecture": architecture, "weights": tag}, spec, spec, own)


def _from_hub(path: str, trusted: bool) -> Model:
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
    return Model(spec, load, {"architecture": entry, "weights": repository}, spec, spec, kind="auto")


def _from_checkpoint(location: str) -> Model:
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise ValueError(f"There is no checkpoint at {path}. Check the path.")
    with path.open("rb") as file:
        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    own = preprocessing.from_settings(preprocessing.IMAGENET_STATISTICS)
    load = partial(load_checkpoint, path)
    return Model(path.stem, load, {"weights": path.name}, f"cifar-resnet/{path}", digest, own)


_LIBRARIES = {"timm": _from_timm, "torchvision": _from_torchvision, "cifar-resnet": _from_checkpoint}
