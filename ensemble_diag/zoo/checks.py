"""Whether a job agrees with what the store holds, and its results with what is known of the models."""

from typing import Any

from ensemble_diag._messages import warn
from ensemble_diag.store import LogitStore
from ensemble_diag.store.collecting import first_provenances, provenance_of, splits_of
from ensemble_diag.zoo.batches import Examples
from ensemble_diag.zoo.models import Model

TOLERANCE = 0.015  # published figures for the same weights differ by up to 0.007


def check_same_data(store: LogitStore, split: str, examples: Examples) -> None:
    """Labels and ids cannot tell corrupted images from clean ones, but the manifests' names can."""
    if examples.name is None:
        return
    for provenance in first_provenances(store, split):
        data = provenance.get("data", {})
        if data.get("noise") or data.get("name") not in (None, examples.name):
            held = "images with added noise" if data.get("noise") else repr(data["name"])
            raise ValueError(
                f"The split {split!r} holds {held}, not {examples.name!r}. Choose another split=."
            )


def check_same_model(store: LogitStore, split: str, model: Model, now: dict[str, Any]) -> None:
    """What is stored is skipped, so it must be what this job would have made."""
    for held in splits_of(store, model.name):
        earlier = provenance_of(store, held, model.name)
        for field in ("weights", "preprocessing", "half") if held == split else ("weights",):
            if field in earlier and earlier[field] != now[field]:
                raise ValueError(
                    f"The store has {model.name!r} on split {held!r} with {field} {earlier[field]}, but this "
                    f"job has {now[field]}. Choose another name or store, or pass overwrite=True."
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
        f"causes: {causes}. Its logits are stored; once the cause is mended, run it with overwrite=True."
    )
