"""Reading fitted scikit-learn classifiers: one `Predictions` for each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.store.readers.tables.frames import index_ids
from ensemble_diag.store.records import Predictions
from ensemble_diag.store.validation.class_order import category_order
from ensemble_diag.store.validation.meta import meta_rows, model_names


@dataclass(frozen=True)
class _Classifier:
    estimator: Any
    inputs: Any
    classes: np.ndarray  # what its columns stand for
    features: np.ndarray | None = None  # the columns of `inputs` that it was fitted on, if not all

    def probabilities(self) -> np.ndarray:
        return self.estimator.predict_proba(
            self.inputs if self.features is None else self.inputs[:, self.features]
        )


def estimator_predictions(estimators: Any, shared: Predictions, models: Any) -> Iterator[Predictions]:
    """`shared.scores` holds the inputs X. Its other options apply to every estimator."""
    if isinstance(estimators, Mapping):
        if models is not None:
            raise ValueError(f"The keys of the dict already name the models. Leave out {option('models')}.")
        models, estimators = list(estimators), list(estimators.values())
    classifiers = _classifiers(estimators, shared.scores)
    names = _default_names(classifiers) if models is None else model_names(models, len(classifiers))
    classes = _all_classes(classifiers, shared.classes)
    shared = replace(
        shared,
        classes=classes.astype(str),
        categories=category_order(shared.labels) if shared.classes is None else (),
        labels=_label_names(shared.labels, classes),
        example_ids=index_ids(shared.scores) if shared.example_ids is None else shared.example_ids,
    )
    for name, classifier, meta in zip(names, classifiers, meta_rows(shared.meta, names), strict=True):
        columns = classes.get_indexer(classifier.classes)
        if (columns < 0).any():
            raise ValueError(
                f"{name!r} predicts {listing(classifier.classes[columns < 0])}, but {option('classes')} does "
                "not. List every class, as the estimators' classes_ have them."
            )
        found = classifier.probabilities()
        scores = np.zeros((len(found), len(classes)))
        scores[:, columns] = found
        yield replace(shared, name=name, scores=scores, meta=meta)


def _classifiers(estimators: Any, inputs: Any) -> list[_Classifier]:
    from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier
    from sklearn.utils.validation import validate_data

    if isinstance(estimators, list | tuple):
        if not estimators:
            raise ValueError("The input is empty: give at least one fitted classifier.")
        return [_Classifier(estimator, inputs, _classes_of(estimator)) for estimator in estimators]
    classes = _classes_of(estimators)
    if not isinstance(estimators, BaggingClassifier | ExtraTreesClassifier | RandomForestClassifier):
        return [_Classifier(estimators, inputs, classes)]
    # Members were fitted on a bare array, and on the positions of their parent's classes.
    array = validate_data(
        estimators, inputs, reset=False, dtype=None, accept_sparse="csr", ensure_all_finite=False
    )
    features = getattr(estimators, "estimators_features_", [None] * len(estimators.estimators_))
    return [
        _Classifier(member, array, classes[_classes_of(member).astype(int)], columns)
        for member, columns in zip(estimators.estimators_, features, strict=True)
    ]


def _classes_of(estimator: Any) -> np.ndarray:
    from sklearn.base import BaseEstimator, is_regressor

    name = type(estimator).__name__
    if isinstance(estimator, BaseEstimator) and is_regressor(estimator):
        raise ValueError(f"{name} is a regressor. Regression is not supported: give classifiers.")
    if not hasattr(estimator, "predict_proba"):
        raise ValueError(f"{name} has no predict_proba. Wrap it in CalibratedClassifierCV, which adds one.")
    if not hasattr(estimator, "classes_"):
        raise ValueError(f"{name} has no classes_. Fit it first.")
    if np.ndim(estimator.classes_[0]) or getattr(estimator, "multilabel_", False):
        raise ValueError(
            f"{name} predicts several targets, and multi-label data is not supported. Make a store for each "
            "target, from its own probabilities."
        )
    return np.asarray(estimator.classes_)


def _default_names(classifiers: Sequence[_Classifier]) -> list[str]:
    kinds = [type(classifier.estimator).__name__ for classifier in classifiers]
    counts = Counter(kinds)
    return [kind if counts[kind] == 1 else f"{kind}-{position}" for position, kind in enumerate(kinds)]


def _all_classes(classifiers: Sequence[_Classifier], stated: Any) -> pd.Index:
    if stated is not None:
        return pd.Index(as_array(stated, "The class names")).unique()
    classes = pd.Index(
        np.concatenate([classifier.classes.astype(object) for classifier in classifiers])
    ).unique()
    if len({isinstance(name, str) for name in classes}) > 1:
        raise ValueError(
            f"Some estimators know their classes by name and others by number: {listing(classes)}. "
            "Fit them all on the same labels."
        )
    return pd.Index(sorted(classes))


def _label_names(labels: Any, classes: pd.Index) -> Any:
    """y holds the estimators' own classes, never column positions."""
    if labels is None:
        return None
    values = as_array(labels, "The labels y")
    if values.ndim != 1 and values.shape[1:] != (1,):
        return labels
    positions = classes.get_indexer(values.ravel())
    return np.where(positions < 0, values.ravel().astype(str), classes.astype(str).to_numpy(str)[positions])
