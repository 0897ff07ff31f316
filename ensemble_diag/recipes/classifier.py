"""Wrapping a recipe and its members' fitted estimators as one scikit-learn classifier."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.recipes import running
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.inputs import check_members
from ensemble_diag.scores.conversion import Reading

_KINDS = {"predict_proba": "probs", "predict_log_proba": "log_probs", "decision_function": "logits"}


class RecipeClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that applies a recipe to the outputs of fitted estimators. See `Recipe.to_sklearn`.

    Like scikit-learn's `FrozenEstimator`, it is already fitted, so `fit` and `clone` leave it unchanged.

    Attributes
    ----------
    classes_
        The sorted class labels, which give the order of the columns of `predict_proba`.
    response_methods_
        The name of the method that is called on each member's estimator.
    n_features_in_, feature_names_in_
        The number and the names of the input features, from the first estimator that has them.
    """

    def __init__(
        self,
        recipe: BaseRecipe,
        estimators: Mapping[str, Any],
        *,
        response_method: str | Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(estimators, Mapping):
            raise ValueError(f"Give a dict of fitted estimators, under the names {listing(recipe.members)}.")
        check_members(recipe.members, estimators)
        for name in recipe.members:
            if not hasattr(estimators[name], "classes_"):
                raise ValueError(f"The estimator {name!r} has no classes_. Give a fitted classifier.")
        self.recipe, self.estimators, self.response_method = recipe, estimators, response_method
        self.response_methods_ = _response_methods(recipe, estimators, response_method)
        predicted = np.unique(np.concatenate([estimators[name].classes_ for name in recipe.members]))
        self._recipe_classes = _in_recipe_order(predicted, recipe)
        self.classes_, self._columns = np.unique(self._recipe_classes, return_index=True)

    def fit(self, X: Any, y: Any = None, **_: Any) -> Self:
        """Return the classifier unchanged."""
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the recipe's probabilities, with a column for each of `classes_`."""
        return self._probabilities(X)[:, self._columns]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the classes that `Recipe.predict` chooses, as the estimators' own labels."""
        return self._recipe_classes[self.recipe._predicted(self._probabilities(X))]

    @property
    def n_features_in_(self) -> int:
        return int(self._member_attribute("n_features_in_"))

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.asarray(self._member_attribute("feature_names_in_"))

    def __sklearn_clone__(self) -> Self:
        return self

    def _member_attribute(self, attribute: str) -> Any:
        for name in self.recipe.members:
            if hasattr(self.estimators[name], attribute):
                return getattr(self.estimators[name], attribute)
        raise AttributeError(f"None of the estimators has {attribute}.")

    def _probabilities(self, X: Any) -> np.ndarray:
        """Call the estimators and blend their outputs, with the classes in the recipe's order."""
        kinds = {name: _KINDS[method] for name, method in self.response_methods_.items()}
        if self.recipe.cascade:
            models = {name: partial(self._member_scores, name) for name in self.recipe.members}
            return running.run(self.recipe, models, X, kinds, "probabilities")
        scores = [self._member_scores(name, X) for name in self.recipe.members]
        return self.recipe._probabilities(self.recipe._reader.logits(scores, kinds))

    def _member_scores(self, name: str, X: Any) -> np.ndarray:
        """Call one estimator, and arrange its output in the columns that the recipe was fitted on."""
        estimator, method = self.estimators[name], self.response_methods_[name]
        with np.errstate(divide="ignore"):  # predict_log_proba takes the logarithm of a forest's zeros.
            output = np.asarray(getattr(estimator, method)(X), float)
        output = output.reshape(len(output), -1)
        is_margin = method == "decision_function" and output.shape[1] == 1
        if is_margin:  # It is the log-odds of the estimator's second class.
            output = np.hstack([np.zeros_like(output), output])
        if output.shape[1] != len(estimator.classes_):
            raise ValueError(
                f"The {method} of {name!r} gives {output.shape[1]:,} columns for "
                f"{len(estimator.classes_):,} classes. The recipe needs a column for each class."
            )
        # A class that the estimator never saw has probability zero.
        scores = np.full((len(output), len(self.classes_)), 0.0 if method == "predict_proba" else -np.inf)
        scores[:, self._columns[np.searchsorted(self.classes_, estimator.classes_)]] = output
        reading = self.recipe.readings.get(name)
        if reading and reading.is_one_column and reading.kind != "logits" and method != "decision_function":
            # Where one probability rounds to 1, the recipe saw a zero for the other class.
            return scores[:, :1] if reading.columns == "first" else scores[:, 1:]
        return scores


def _response_methods(
    recipe: BaseRecipe, estimators: Mapping[str, Any], requested: str | Mapping[str, str] | None
) -> dict[str, str]:
    """Choose the method to call for each member: the requested one, or the one that gave its scores."""
    named = requested if isinstance(requested, Mapping) else dict.fromkeys(recipe.members, requested)
    for name in named:
        check_name("estimator", name, estimators)
    methods = {}
    for name in recipe.members:
        method = named.get(name) or _fitted_method(name, estimators[name], recipe.readings.get(name))
        check_name("response_method", method, _KINDS)
        if not hasattr(estimators[name], method):
            raise ValueError(
                f"The recipe needs the {method} of {name!r}, but that estimator has none. Give the estimator "
                f"whose scores the recipe was fitted on, or name its method with {option('response_method')}."
            )
        methods[name] = method
    return methods


def _fitted_method(name: str, estimator: Any, reading: Reading | None) -> str:
    """Infer which of an estimator's methods gave the scores that the recipe was fitted on."""
    if reading and reading.is_probability:
        return "predict_proba"
    are_log_probs = reading and (reading.kind == "log_probs" or reading.normalized)
    if are_log_probs or not hasattr(estimator, "decision_function"):
        # Logarithms keep the probabilities that predict_proba rounds to zero.
        return "predict_log_proba" if reading and hasattr(estimator, "predict_log_proba") else "predict_proba"
    if reading and reading.is_one_column:
        return "decision_function"
    if reading and reading.normalized is False and len(estimator.classes_) == 2:
        raise ValueError(
            f"The recipe was fitted on logits of {name!r} for each class, but the decision_function of a "
            "binary classifier gives one column, which would be read as log-odds. If that is right, pass "
            f"{option('response_method', {name: 'decision_function'})}; otherwise fit the recipe on the "
            "output of one of the estimator's methods."
        )
    if (reading and reading.normalized is False) or not hasattr(estimator, "predict_proba"):
        return "decision_function"
    raise ValueError(
        f"The recipe does not record which method of {name!r} gave the scores that it was fitted on, and "
        f"the methods can give different probabilities. Name one of {listing(_KINDS)}, as in "
        f"{option('response_method', {name: 'predict_proba'})}."
    )


def _in_recipe_order(predicted: np.ndarray, recipe: BaseRecipe) -> np.ndarray:
    """Return the estimators' label for each class of the recipe.

    Classes are matched by name, or by position if the recipe's classes have no names. The recipe may have
    classes that none of its members saw in training.
    """
    classes = recipe.labels or recipe.classes
    names = [str(label) for label in predicted.tolist()]
    for spelled in (names, [name.removesuffix(".0") for name in names]):
        if set(spelled) <= set(classes):
            known = dict(zip(spelled, predicted.tolist(), strict=True))
            dtype = None if predicted.dtype.kind == "U" else predicted.dtype  # An unseen name may be longer.
            with suppress(ValueError):  # This fails for an unseen name among numeric labels.
                return np.array([known.get(name, name) for name in classes], dtype)
    if recipe.classes == [str(position) for position in range(len(predicted))]:
        return predicted
    raise ValueError(
        f"The recipe is for the classes {listing(classes)}, but the estimators predict {listing(names)}. "
        "Fit them on the labels that the recipe was made with."
    )
