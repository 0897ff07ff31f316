"""Whether a job agrees with what the store holds, and its results with what is known of the models."""

from typing import Any

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.store import LogitStore
from ensemble_diag.store.collecting import first_provenances, provenance_of, splits_of
from ensemble_diag.zoo.batches import Examples
from ensemble_diag.zoo.models import Model

TOLERANCE = 0.015  # published figures for the same weights differ by up to 0.007


def check_same_data(store: LogitStore, split: str, examples: Examples) -> None:
    """Labels and ids cannot tell corrupted images from clean ones, but where they came from can."""
    source = examples.provenance.get("data")
    held = [provenance.get("data", {}) for provenance in first_provenances(store, split)]
    for data in held:
        if data.get("noise") or (examples.name and data.get("name") not in (None, examples.name)):
            what = "images with added noise" if data.get("noise") else repr(data["name"])
            raise ValueError(
                f"The split {split!r} holds {what}, not {examples.name or source!r}. Choose another "
                f"{option('split')}."
            )
    paths = [data["data"] for data in held if "data" in data]
    if paths and source not in paths and examples.images and not examples.name:
        warn(  # no error, since the same images have other paths on other machines
            f"The split {split!r} was made from {paths[0]!r}, and this job reads {source!r}. Unless these "
            f"are the same images, stop it and choose another {option('split')}."
        )


def check_same_model(store: LogitStore, split: str, model: Model, now: dict[str, Any]) -> None:
    """What is stored is skipped, so it must be what this job would have made."""
    for held in splits_of(store, model.name):
        earlier = provenance_of(store, held, model.name)
        for field in ("weights", "preprocessing", "half", "tf32") if held == split else ("weights",):
            if field in earlier and earlier[field] != now[field]:
                raise ValueError(
                    f"The store has {model.name!r} on split {held!r} with {field} {earlier[field]}, but this "
                    f"job has {now[field]}. Choose another name or store, or pass "
                    f"{option('overwrite', True)}."
                )


def warn_of_mixed_weights(store: LogitStore, models: list[Model]) -> None:
    """After overwriting: a fit on one split would be applied to another network's logits."""
    for model in models:
        weights = {
            split: provenance_of(store, split, model.name).get("weights", model.weights)
            for split in splits_of(store, model.name)
        }
        if stale := [split for split, held in weights.items() if held != model.weights]:
            warn(
                f"The logits of {model.name!r} on {listing(stale)} still come from other weights. Collect "
                f"those splits again too, with {option('overwrite', True)}."
            )


def warn_if_far(model: Model, data: str | None, accuracy: float | None) -> None:
    expected = model.expected.get(data or "")
    if expected is None or accuracy is None or abs(accuracy - expected) <= TOLERANCE:
        return
    if accuracy > expected:
        causes = "other weights than were meant, or images that the model was trained on"
    elif accuracy < expected / 4:
        causes = "labels or classes in another order than the model's head, or weights that did not load"
    else:
        causes = (
            "a wrong preprocessing (mean, std, size or crop), other weights than were meant, "
            "images that were resized or saved again, or half precision"
        )
    warn(
        f"{model.name!r} has accuracy {accuracy:.4f} on {data}, where {expected:.4f} is expected. Likely "
        f"causes: {causes}. Its logits are stored; once the cause is mended, run it with "
        f"{option('overwrite', True)}."
    )
