"""Running a recipe's models on a batch of inputs, each on only the rows that still need it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ensemble_diag._messages import checked_names, counted, listing
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.inputs import is_labelled
from ensemble_diag.scores.conversion import Kind


def run(
    recipe: BaseRecipe,
    models: Mapping[str, Callable[[Any], Any]],
    inputs: Any,
    kind: Kind,
    outputs: str | Sequence[str],
) -> Any:
    """Implement `Recipe.run`."""
    deciders: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "probabilities": np.asarray,
        "label": lambda found: recipe._labels[recipe._predicted(found)],
        "prediction_set": recipe._in_sets,
        "answered": recipe._answered,
    }
    names = checked_names("output", outputs, [*deciders, "stage"])
    # Missing thresholds are reported before any model runs.
    for name in set(names) & {"prediction_set", "answered"}:
        deciders[name](np.empty((0, len(recipe.classes))))
    probabilities, stage_of = _served(recipe, models, inputs, kind)
    found = {name: stage_of if name == "stage" else deciders[name](probabilities) for name in names}
    return found[outputs] if isinstance(outputs, str) else found


def _served(
    recipe: BaseRecipe, models: Mapping[str, Callable[[Any], Any]], inputs: Any, kind: Kind
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of the inputs, and the stage at which each left."""
    _check_models(recipe, models)
    count = _n_rows(inputs)
    logits = np.empty((len(recipe.members), count, len(recipe.classes)), np.float32)

    def fill(members: np.ndarray, rows: np.ndarray) -> None:
        batch = inputs if len(rows) == count else _take(inputs, rows)
        for member in members.tolist():
            name = recipe.members[member]
            scores = _call(name, models[name], batch, rows)
            logits[member, rows] = _logits(recipe, name, scores, rows, kind)
            _check_order(name, batch, scores)

    return recipe._cascade.serve(logits, fill)


def _check_models(recipe: BaseRecipe, models: Any) -> None:
    """Check every member, so that a missing one is found before some rare input first needs it."""
    if not isinstance(models, Mapping):
        raise ValueError(f"models must be a dict from model name to function, not a {type(models).__name__}.")
    if missing := [name for name in recipe.members if name not in models]:
        raise ValueError(
            f"The recipe needs the models {listing(missing)}, and has {listing(models) or 'none'}. Give each "
            "model the name that it had when the recipe was made."
        )
    if others := [name for name in recipe.members if not callable(models[name])]:
        raise ValueError(
            f"The models {listing(others)} cannot be called. Give a function from a batch of inputs to "
            "scores, such as estimator.predict_proba."
        )


def _n_rows(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        counts = {name: _n_rows(values) for name, values in inputs.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(
                f"A dict of inputs needs the same number of rows in each entry, but has {counts}."
            )
        return next(iter(counts.values()))
    if isinstance(inputs, list | tuple):
        return len(inputs)
    if not len(getattr(inputs, "shape", ())):
        raise ValueError(
            "inputs must be a batch, such as an array, a tensor, a table, a list or a dict of these, not a "
            f"{type(inputs).__name__}. Put a single example in a list."
        )
    return int(inputs.shape[0])


def _take(inputs: Any, rows: np.ndarray) -> Any:
    """Select rows by position, in the same kind of container."""
    if isinstance(inputs, Mapping):
        return {name: _take(values, rows) for name, values in inputs.items()}
    if isinstance(inputs, list | tuple):
        return [inputs[row] for row in rows.tolist()]
    if hasattr(inputs, "iloc"):  # pandas
        return inputs.iloc[rows]
    if hasattr(inputs, "schema") and hasattr(inputs, "take"):  # Arrow
        return inputs.take(rows)
    if hasattr(inputs, "tocsr"):  # SciPy's sparse arrays, not all of which can be indexed
        return inputs.tocsr()[rows]
    return inputs[rows]


def _call(name: str, model: Callable[[Any], Any], batch: Any, rows: np.ndarray) -> Any:
    try:
        return model(batch)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"The model {name!r} raised {type(error).__name__} on a batch of {counted(len(rows), 'row')}: "
            f"{error}"
        ) from error


def _logits(recipe: BaseRecipe, name: str, scores: Any, rows: np.ndarray, kind: Kind) -> np.ndarray:
    """Read one model's output as `apply` would, and check that it has a row for each input."""
    try:
        if is_labelled(scores):
            from ensemble_diag.recipes import labelled

            logits = labelled.logits_of_object(recipe, name, scores, kind)
        else:
            logits = recipe._member_readers[name].logits([scores], kind)[0]
    except ValueError as error:
        if rows[-1] == len(rows) - 1:
            raise
        raise ValueError(
            f"{error} The model was given rows {listing(rows.tolist())} of the inputs."
        ) from error
    if len(logits) != len(rows):
        raise ValueError(
            f"The model {name!r} was given {counted(len(rows), 'row')}, but returned scores for "
            f"{len(logits):,}. It must return one row of scores for each input, in the same order."
        )
    return logits


def _check_order(name: str, batch: Any, scores: Any) -> None:
    """Refuse a pandas result that has the index of the batch in another order. A reset index passes."""
    if not (hasattr(batch, "iloc") and hasattr(scores, "iloc")):
        return
    given, returned = batch.index, scores.index
    is_new = returned.tolist() == list(range(len(returned)))
    if not is_new and not returned.equals(given) and set(returned) == set(given):
        raise ValueError(
            f"The model {name!r} returned its rows in another order than it was given them, going by their "
            "index. Make it return scores.loc[batch.index]."
        )
