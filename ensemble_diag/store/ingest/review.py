"""What is said of the new models of a call as a whole, so that one warning covers them all."""

from ensemble_diag._messages import advice_for, counted, listing, option, warn
from ensemble_diag.scores.declaring import for_model
from ensemble_diag.scores.kinds import ENOUGH_ROWS
from ensemble_diag.scores.reading import PADDED, in_words
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.ingest.plausibility import Findings, warn_of_accuracies
from ensemble_diag.store.ingest.provenance import reading_of
from ensemble_diag.store.records import GIVEN_LABELS, UNSCORED, Axes, Meta
from ensemble_diag.store.validation.lone_column import named_class


def review(backend: Backend, split: str, axes: Axes, models: dict[str, Findings]) -> None:
    """Refuse or warn of the new models of one call, before any is published."""
    _check_lone_columns(backend, axes, models)
    _warn_of_floors(models, split, axes.shape[0])
    if uneven := [name for name, found in models.items() if found.uneven]:
        warn(
            f"The probabilities of {listing(uneven)} on split {split!r} have rows far from summing to 1. "
            "Each row was divided by its sum."
        )
    if unscored := max((found.provenance.get(UNSCORED, 0) for found in models.values()), default=0):
        warn(
            f"{counted(unscored, 'labelled example has', 'labelled examples have')} no scores, so split "
            f"{split!r} holds only the other {axes.shape[0]:,}. Check that the scores are complete. If they "
            "are, give only their labels."
        )
    _warn_of_other_kinds(backend, split, models)
    _warn_of_one_label(backend, split, axes, models)
    warn_of_accuracies(backend, split, axes, models)


def warn_of_other_names(backend: Backend, split: str, models: dict[str, Meta | None]) -> None:
    """A new split's models that match the store's one to one, in all but their names."""
    if split in backend.splits or len(models) != len(backend.models) or models.keys() & backend.models.keys():
        return
    stored = {frozenset(meta.items()): name for name, meta in backend.models.items() if meta}
    twins = [stored.pop(frozenset((meta or {}).items()), "") for meta in models.values()]
    if twins and all(twins):
        shown = twins[:12] + ["..."] * (len(twins) > 12)
        naming = advice_for(python=f"models={shown!r}", command=f"--model {','.join(shown)}")
        warn(
            f"The models of split {split!r} have the meta of the store's, but other names, such as "
            f"{next(iter(models))!r} for {twins[0]!r}. They count as other models, so nothing fitted on one "
            f"split applies to the other. If they are the same, build the store again and add these with "
            f"{naming}."
        )


def _check_lone_columns(backend: Backend, axes: Axes, models: dict[str, Findings]) -> None:
    """A column headed "prob_cat" that was read before the classes had names may prove to be the first's."""
    if axes.n_classes != 2 or axes.class_names is None or backend.axes(None).class_names is not None:
        return
    known = [(name, found.provenance) for name, found in models.items()]
    known += [
        (name, backend.logits(split, name).provenance)
        for split in backend.splits
        for name in backend.splits[split]
    ]
    for name, provenance in known:
        heading = provenance.get("column_name")
        if provenance.get("columns") == "second" and named_class(heading, axes.class_names) == 0:
            raise ValueError(
                f"The lone column {heading!r} of {name!r} was taken for the second class, but the classes "
                f"turn out to be {listing(axes.class_names)}. Read that model with {option('classes')}, in a "
                "new store if it is stored already."
            )


def _warn_of_one_label(backend: Backend, split: str, axes: Axes, models: dict[str, Findings]) -> None:
    """A file's labels that never vary are likely placeholders, as a sample submission has."""
    labels = axes.labels
    if labels is None or len(labels) < ENOUGH_ROWS or labels.min() != labels.max():
        return
    origins = {found.provenance.get("labels_from", "") for found in models.values()} - {"", GIVEN_LABELS}
    if origins and backend.axes(split).labels is None:
        warn(
            f"All {len(labels):,} labels of split {split!r}, from {min(origins)}, are the class "
            f"{axes.classes[labels[0]]!r}. If they are placeholders, leave out {option('labels')}, or a "
            f"table's own with {option('label_column', '')}."
        )


def _warn_of_floors(models: dict[str, Findings], split: str, n_examples: int) -> None:
    floors = {
        name: floor
        for name, found in models.items()
        if (floor := found.provenance["floor"]) is not None
        and (found.true_zeros or not found.provenance.get(PADDED))
    }
    if not floors:
        return
    lowest, highest = f"{min(floors.values()):.3g}", f"{max(floors.values()):.3g}"
    level = lowest if lowest == highest else f"{lowest} to {highest}"
    message = (
        f"Zero probabilities (logits of -inf, or masks) of {listing(floors)} on split {split!r} were raised "
        f"to a floor of {level}. NLL and logit pooling depend on that floor; save logits if you can."
    )
    added = {
        name: -models[name].true_zeros * models[name].provenance["log_floor"] / n_examples for name in floors
    }
    if worst := [name for name in sorted(added, key=added.__getitem__, reverse=True)[:5] if added[name]]:
        costs = "; ".join(
            f"{name!r} has {counted(models[name].true_zeros, 'zero')} on the true class, adding "
            f"{added[name]:.3f} to its NLL"
            for name in worst
        )
        message += f" {costs}. Check that those rows were predicted at all, and not left at 0."
    warn(message)


def _warn_of_other_kinds(backend: Backend, split: str, models: dict[str, Findings]) -> None:
    changes = {}
    for name, found in models.items():
        others = [other for other in backend.splits if other != split and name in backend.splits[other]]
        if others and found.provenance.get("kind_detected"):
            now, before = reading_of(found.provenance), reading_of(backend.logits(others[0], name).provenance)
            if not now.agrees_with(before):
                changes[name] = now.kind, before.kind, others[0]
    if changes:
        name, (here, there, other) = next(iter(changes.items()))
        warn(
            f"The scores of {listing(changes)} were read as {in_words(here)} on split {split!r}, but as "
            f"{in_words(there)} on {other!r}. Say what they are, as in {for_model(name, there)}."
        )
