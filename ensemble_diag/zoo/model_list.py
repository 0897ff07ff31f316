"""The models of a job: from what the user named, to a checked list."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from torch import nn

from ensemble_diag import manifests
from ensemble_diag._messages import listing, option, suggestion
from ensemble_diag.store.validation.meta import checked_meta, checked_name, meta_rows
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.models import FORMS, Model, from_module, from_spec

Item = TypeVar("Item")


def listed_models(given: Any, *, meta: Any, trust_hub: bool, recrop: bool) -> list[Model]:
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


def _expand(name: str | None, given: Any, *, trust_hub: bool, recrop: bool) -> Iterator[Model]:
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


def _one(spec: str, trust_hub: bool) -> Model:
    if model := from_spec(spec, trust_hub=trust_hub):
        return model
    zoos = suggestion(spec, manifests.names("zoo")).replace("The choices", "The zoos")
    raise ValueError(f"There is no model, file or zoo {spec!r}. Give {FORMS}. {zoos}")


def _from_zoo(zoo: manifests.ZooManifest, *, trust_hub: bool, recrop: bool) -> Iterator[Model]:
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
