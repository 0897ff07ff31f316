"""Resolution of model names, modules and zoos into specifications, before any weights are downloaded."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ensemble_diag import manifests
from ensemble_diag._extras import require
from ensemble_diag._messages import check_name, listing, option, suggestion
from ensemble_diag.validation.meta import checked_meta, checked_name, meta_rows
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.networks import CifarResNet, load_checkpoint
from ensemble_diag.zoo.preprocessing import Preprocessing, Transform

_FORMS = (
    "timm/resnet18.a1_in1k, torchvision/resnet50.IMAGENET1K_V1, hub/OWNER/REPO/ENTRY, "
    "the path of a CIFAR ResNet's checkpoint, or a zoo that `ensemble-diag manifests` lists"
)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model that can be loaded, with everything that the store records about it."""

    name: str
    load: Callable[[], nn.Module]
    meta: dict[str, Any]
    source: str  # The name that the user gave, or the module's class.
    weights: str  # A published name or a digest that identifies the weights.
    preprocessing: Preprocessing | None = None  # This is None if the preprocessing is unknown.
    kind: str = "logits"
    users_meta: dict[str, Any] | None = None  # If given, this replaces `meta`.
    expected: dict[str, float] = field(default_factory=dict)  # The expected accuracy on each data set.

    @property
    def transform(self) -> Transform | None:
        """The part of the preprocessing that runs on the CPU, which models can share."""
        return self.preprocessing.transform if self.preprocessing else None


def from_spec(spec: str, *, trust_hub: bool) -> ModelSpec | None:
    """Resolve the name of a library's model or the path of a checkpoint. Return None if it is neither."""
    library, _, rest = spec.partition("/")
    if library == "hub":
        return _from_hub(rest, trust_hub)
    if rest and library in _LIBRARIES:
        return _LIBRARIES[library](rest)
    return _from_checkpoint(spec) if Path(spec).expanduser().is_file() else None


def _from_module(name: str, module: nn.Module) -> ModelSpec:
    """Describe a module that the user has already built."""
    tensors = [*module.parameters(), *module.buffers()]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1 or "meta" in devices:
        raise ValueError(
            f"The weights of {name!r} are on {' and '.join(sorted(devices))}. Load them onto one device."
        )
    config = getattr(module, "pretrained_cfg", None) or {}  # timm's models have this attribute.
    source = f"{type(module).__module__}.{type(module).__qualname__}"
    own = preprocessing.from_timm(config) if config else None
    return ModelSpec(
        name, lambda: module, {"weights": "in memory"}, source, weights_digest(module), own, kind="auto"
    )


def architecture_of(module: nn.Module) -> str:
    """Return the name of a module's architecture, for the store's meta."""
    if isinstance(module, CifarResNet):
        return f"resnet{module.depth}"
    return str((getattr(module, "pretrained_cfg", None) or {}).get("architecture", type(module).__name__))


def weights_digest(module: nn.Module) -> str:
    """Return the SHA-256 digest of a module's parameters and buffers."""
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
    """Check that a weights tag is given and exists."""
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


# The list of models in a job.

Item = TypeVar("Item")


def listed_models(given: Any, *, meta: Any, trust_hub: bool, recrop: bool) -> list[ModelSpec]:
    """Resolve the `models` argument of `collect` into a list of models, with the user's meta."""
    models = [
        model
        for name, one in _named(given)
        for model in _expand(name, one, trust_hub=trust_hub, recrop=recrop)
    ]
    names = [model.name for model in models]
    if not names:
        raise ValueError(f"Name at least one model: {_FORMS}.")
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
    """Return every Nth item. Interleaving gives each job a share of the large models."""
    if shard is None:
        return items
    match = re.fullmatch(r"(\d+)/(\d+)", str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{option('shard')} must be I/N with I from 1 to N, such as '2/4', not {shard!r}.")
    return items[int(match[1]) - 1 :: int(match[2])]


def _named(given: Any) -> list[tuple[str | None, Any]]:
    """Return (name, model) pairs, where the name is None unless the user gave a dict."""
    if isinstance(given, Mapping | nn.ModuleDict):
        return [(checked_name("model", name), one) for name, one in given.items()]
    return [(None, one) for one in (given if isinstance(given, list | tuple) else [given])]


def _expand(name: str | None, given: Any, *, trust_hub: bool, recrop: bool) -> Iterator[ModelSpec]:
    """Yield the model that one entry names, or all the models of a zoo."""
    if isinstance(given, nn.Module):
        if name is None:
            raise ValueError(f"A {type(given).__name__} needs a name. Give a dict of name to module.")
        yield _from_module(name, given)
        return
    if not isinstance(given, str | os.PathLike):
        raise ValueError(
            f"A model is a torch.nn.Module or text such as {_FORMS}. Got {type(given).__name__}."
        )
    spec = os.fspath(given)
    if spec.endswith(".toml") or spec in manifests.names("zoo"):
        if name is not None:
            raise ValueError(f"The zoo {spec!r} names its own models, so it cannot be named {name!r}.")
        yield from _from_zoo(manifests.load(spec, "zoo"), trust_hub=trust_hub, recrop=recrop)
    else:
        model = _from_spec_or_raise(spec, trust_hub)
        yield replace(model, name=name or model.name, expected=_published_accuracies(spec, recrop))


def _from_spec_or_raise(spec: str, trust_hub: bool) -> ModelSpec:
    if model := from_spec(spec, trust_hub=trust_hub):
        return model
    zoos = suggestion(spec, manifests.names("zoo")).replace("The choices", "The zoos")
    raise ValueError(f"There is no model, file or zoo {spec!r}. Give {_FORMS}. {zoos}")


def _from_zoo(zoo: manifests.ZooManifest, *, trust_hub: bool, recrop: bool) -> Iterator[ModelSpec]:
    for entry in zoo.loadable:
        model = _from_spec_or_raise(str(entry.spec), trust_hub)
        stated = entry.preprocessing
        yield replace(
            model,
            name=entry.name,
            meta={**model.meta, **checked_meta(entry.meta, entry.name)},
            preprocessing=preprocessing.from_settings(asdict(stated)) if stated else model.preprocessing,
            expected=_accuracies(entry, recrop),
        )


def _published_accuracies(spec: str, recrop: bool) -> dict[str, float]:
    """Return the accuracies that a shipped zoo expects of a model that was named on its own."""
    return next((_accuracies(entry, recrop) for entry in _shipped_entries() if entry.spec == spec), {})


@cache
def _shipped_entries() -> list[Any]:
    return [entry for name in manifests.names("zoo") for entry in manifests.load(name, "zoo").models]


def _accuracies(entry: Any, recrop: bool) -> dict[str, float]:
    return {**entry.expected, **(entry.expected_recropped if recrop else {})}
