"""Whether a job agrees with what the store holds. Its models are skipped or joined, so it must."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ensemble_diag._messages import listing, option
from ensemble_diag.store import LogitStore
from ensemble_diag.store.collecting import first_provenances, provenance_of, splits_of
from ensemble_diag.store.records import Provenance
from ensemble_diag.train.checkpoints import difference
from ensemble_diag.train.images import Decoded, Material
from ensemble_diag.train.runs import TrainingRun


def counts_in_order(store: LogitStore, material: Material) -> np.ndarray:
    """The training counts, in the order into which the store puts the columns of these models."""
    names = material.class_names
    if names is None or set(names) != set(store.classes):
        return material.counts
    return material.counts[[names.index(name) for name in store.classes]]


def check_same_counts(store: LogitStore, material: Material) -> None:
    stored, counts = store.train_counts, counts_in_order(store, material)
    if stored is not None and not np.array_equal(stored, counts):
        raise ValueError(
            f"The store's models were trained on the class counts {listing(stored)}, but this recipe has "
            f"{listing(counts)}. Choose another store."
        )


def check_same_images(store: LogitStore, split: str, decoded: Decoded) -> None:
    """Labels cannot tell noisy images from clean ones, but digests and the manifests' names can."""
    if any(_are_others(known.get("data", {}), decoded) for known in first_provenances(store, split)):
        raise ValueError(
            f"The store's split {split!r} holds other images than this recipe's. Give the split another "
            "name, or choose another store."
        )


def _are_others(data: dict[str, Any], decoded: Decoded) -> bool:
    if "digest" in data:
        return data["digest"] != decoded.digest
    name = data.get("name")  # all that `collect` records
    return name is not None and (decoded.noise > 0 or decoded.images.name not in (None, name))


def check_same_settings(store: LogitStore, run: TrainingRun, settings: dict[str, Any]) -> None:
    """Of the run's own models, and of its other seeds, which analyses will take for repeats of it."""
    for model in run.models:
        for provenance in _provenances(store, model):
            earlier = provenance.get("training")
            if change := difference(earlier, settings) if earlier else "something other than a recipe":
                raise ValueError(f"The store's {model!r} was trained with {change}. Choose another store.")
    shared = {name: value for name, value in settings.items() if name != "members"}
    for model in _other_seeds(store, run):
        if earlier := next(_provenances(store, model), {}).get("training"):
            if change := difference(earlier, shared):
                raise ValueError(
                    f"The store's {model!r} was trained with {change}, so {run.name!r} would pass for "
                    "another seed of it. Choose another store."
                )
            return  # the rest were held to this one


def _other_seeds(store: LogitStore, run: TrainingRun) -> list[str]:
    meta = store.models.reindex(columns=["architecture", "loss", "gamma"])
    same_gamma = meta["gamma"].isna() if run.gamma is None else meta["gamma"] == run.gamma
    alike = (meta["architecture"] == run.architecture) & (meta["loss"] == run.loss_name) & same_gamma
    return meta.index[alike].tolist()


def check_same_weights(store: LogitStore, model: str, weights: str) -> None:
    """Equal settings give other weights on another device, or once a user's loss has changed."""
    if any(known.get("weights", weights) != weights for known in _provenances(store, model)):
        raise ValueError(
            f"The store's {model!r} was scored with other weights than this job's checkpoint has. Name the "
            f"folder that has its own with {option('checkpoints')}, or choose another store."
        )


def _provenances(store: LogitStore, model: str) -> Iterator[Provenance]:
    return (provenance_of(store, split, model) for split in splits_of(store, model))
