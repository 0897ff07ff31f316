"""A recipe over fitted estimators, as a scikit-learn classifier."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from ensemble_diag._messages import listing
from ensemble_diag.recipes.inputs import check_members
from ensemble_diag.scores.conversion import checked_values, to_logits
from ensemble_diag.scores.declaring import Whose
from ensemble_diag.scores.reading import Reading

if TYPE_CHECKING:
    from ensemble_diag.recipes.recipe import Recipe


class RecipeClassifier(ClassifierMixin, BaseEstimator):
    """It is fitted already, as scikit-learn's `FrozenEstimator` is: `fit` and `clone` leave it as it is."""

    def __init__(self, recipe: "Recipe", estimators: Mapping[str, Any]) -> None:
        if not isinstance(estimators, Mapping):
            raise ValueError(f"Give a dict of fitted estimators, under the names {listing(recipe.members)}.")
        check_members(recipe.members, estimators)
        self.recipe, self.estimators = recipe, estimators
        for name in recipe.members:
            if not hasattr(estimators[name], "classes_"):
                raise ValueError(f"The estimator {name!r} has no classes_. Give a fitted classifier.")
            if not hasattr(estimators[name], "predict_proba") and not self._gives_margins(name):
                raise ValueError(
                    f"The estimator {name!r} has no predict_proba, and the recipe was not fitted on its "
                    "decision_function. Give the estimator whose scores the recipe was made from."
                )
        self.classes_ = np.unique(np.concatenate([estimators[name].classes_ for name in recipe.members]))
        self._columns = _among(self.classes_, list(recipe.classes))

    def fit(self, X: Any, y: Any = None, **_: Any) -> Self:
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        logits = np.stack([self._logits(name, X) for name in self.recipe.members])
        return self.recipe._blend.probabilities(logits)[:, self._columns]

    def predict(self, X: Any) -> np.ndarray:
        in_recipe_order = np.argsort(self._columns)  # so that a tie falls as it does in `Recipe.predict`
        return self.classes_[in_recipe_order][self.predict_proba(X)[:, in_recipe_order].argmax(axis=1)]

    @property
    def n_features_in_(self) -> int:
        return int(self.estimators[self.recipe.members[0]].n_features_in_)

    def __sklearn_clone__(self) -> Self:
        return self

    def _gives_margins(self, name: str) -> bool:
        reading = self.recipe.readings.get(name)
        return bool(
            reading and reading.kind == "logits" and hasattr(self.estimators[name], "decision_function")
        )

    def _logits(self, name: str, X: Any) -> np.ndarray:
        estimator, whose = self.estimators[name], [Whose(repr(name))]
        margins = self._gives_margins(name)
        scores = np.asarray(estimator.decision_function(X) if margins else estimator.predict_proba(X), float)
        values = checked_values(scores.reshape(1, len(scores), -1), whose)
        own = to_logits(values, Reading("logits" if margins else "probs"), whose)[0]
        logits = np.full((len(own), len(self.classes_)), -np.inf, np.float32)  # a class that it never saw
        logits[:, self._columns[np.searchsorted(self.classes_, estimator.classes_)]] = own
        return logits


def _among(found: np.ndarray, classes: list[str]) -> np.ndarray:
    """Where each class is among the recipe's: by name, or in order if those have none."""
    names = [str(name) for name in found.tolist()]
    for spelled in (names, [name.removesuffix(".0") for name in names]):
        if sorted(spelled) == sorted(classes):
            positions = {name: position for position, name in enumerate(classes)}
            return np.array([positions[name] for name in spelled])
    if classes == [str(position) for position in range(len(found))]:
        return np.arange(len(found))
    raise ValueError(
        f"The recipe is for the classes {listing(classes)}, but the estimators predict {listing(names)}. "
        "Fit them on the labels that the recipe was made with."
    )
