"""Run fitted scikit-learn classifiers, and return one `Predictions` for each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.readers.tables import index_ids
from ensemble_diag.records import Predictions
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.validation.labels import category_order, label_type
from ensemble_diag.validation.meta import meta_rows, model_names

_ROWS_TO_PREDICT = 1000  # This many rows are enough to locate an estimator's own decision threshold.


@dataclass(frozen=True)
class _Classifier:
    """A fitted classifier with the inputs on which to run it."""

    estimator: Any
    inputs: Any
    classes: np.ndarray  # The class of each column of its probabilities.
    features: np.ndarray | None = None  # The columns of `inputs` that it uses, unless it uses all.
    is_member: bool = False  # A forest or bagging classifier never calls its members' `predict`.

    def probabilities(self) -> np.ndarray:
        return self.estimator.predict_proba(
            self.inputs if self.features is None else self.inputs[:, self.features]
        )


def estimator_predictions(estimators: Any, shared: Predictions, models: Any) -> Iterator[Predictions]:
    """Yield each estimator's probabilities on the inputs X, which `shared.scores` holds.

    The other options in `shared` apply to every estimator.
    """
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
        labels=_label_names(shared.labels, classes, classifiers),
        provenance={**shared.provenance, "label_type": label_type(shared.labels)},
        axes_given=True,
        example_ids=index_ids(shared.scores) if shared.example_ids is None else shared.example_ids,
    )
    for name, classifier, meta in zip(names, classifiers, meta_rows(shared.meta, names), strict=True):
        columns = _columns(classifier.classes, classes)
        if (columns < 0).any():
            raise ValueError(
                f"{name!r} predicts {listing(classifier.classes[columns < 0])}, but {option('classes')} does "
                "not. List every class as the estimators' classes_ have them, or, if those are 0, 1, 2, ..., "
                "give a name for each in that order."
            )
        found = classifier.probabilities()
        _warn_of_own_threshold(name, classifier, found)
        scores = np.zeros((len(found), len(classes)))
        scores[:, columns] = found
        yield replace(shared, name=name, scores=scores, meta=meta)


def _columns(own: np.ndarray, classes: pd.Index) -> np.ndarray:
    """Return the position of each of an estimator's classes, or -1.

    An estimator that was fitted on encoded labels, as the members of a voting or stacking classifier are,
    knows the classes by their positions.
    """
    for columns in (
        classes.get_indexer(pd.Index(own)),
        classes.astype(str).get_indexer(pd.Index(own.astype(str))),
    ):
        if columns.min() >= 0:
            return columns
    are_positions = own.dtype.kind in "biuf" and np.isin(own, np.arange(len(classes))).all()
    if are_positions and (len(own) == len(classes) or columns.max() < 0):
        return own.astype(int)
    return columns


def _warn_of_own_threshold(name: str, classifier: _Classifier, probabilities: np.ndarray) -> None:
    """Warn if `predict` cuts the probabilities of two classes elsewhere than at a half."""
    from sklearn.utils import _safe_indexing  # It is public, despite its name.

    estimator = classifier.estimator
    if classifier.is_member or probabilities.shape[1] != 2 or not hasattr(estimator, "predict"):
        return
    rows = np.argsort(probabilities[:, 1])
    inputs = classifier.inputs
    if len(rows) > _ROWS_TO_PREDICT and (isinstance(inputs, np.ndarray | pd.DataFrame | pd.Series | list)):
        rows = rows[np.linspace(0, len(rows) - 1, _ROWS_TO_PREDICT).astype(int)]
        predicted = np.ravel(estimator.predict(_safe_indexing(inputs, rows)))
    else:
        predicted = np.ravel(estimator.predict(inputs))
        predicted = predicted[rows] if len(predicted) == len(rows) else predicted[:0]
    if not len(predicted) or not np.isin(predicted, classifier.classes).all():
        return
    second, says_second = probabilities[rows, 1], predicted == classifier.classes[1]
    below, above = second[~says_second].max(initial=0), second[says_second].min(initial=1)
    differing = np.mean((says_second != (second > 0.5)) & (np.abs(second - 0.5) > 1e-6))
    # A support vector machine calibrates its probabilities separately, so they always disagree a little.
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    is_svm = any(key.endswith("probability") and value is True for key, value in parameters.items())
    if below <= above and differing > (0.05 if is_svm else 0):
        warn(
            f"{name!r} has a decision threshold of its own: it predicts {str(classifier.classes[1])!r} from "
            f"a probability of about {(below + above) / 2:.2g}. The store keeps its probabilities and "
            f"predicts the likeliest class, which differs in {differing:.1%} of the rows, so accuracy, "
            "recall and precision will not be those of its predict method. Metrics of probabilities are "
            "unaffected. To accept this, give the output of predict_proba to from_arrays."
        )


def _classifiers(estimators: Any, inputs: Any) -> list[_Classifier]:
    """List the classifiers to run. A forest or a bagging classifier is expanded into its members."""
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
        _Classifier(member, array, classes[_classes_of(member).astype(int)], columns, is_member=True)
        for member, columns in zip(estimators.estimators_, features, strict=True)
    ]


def _classes_of(estimator: Any) -> np.ndarray:
    """Return an estimator's classes, and refuse anything but a fitted single-target classifier."""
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
    """Return the stated classes, or else the sorted union of the classifiers' classes."""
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


def _label_names(labels: Any, classes: pd.Index, classifiers: Sequence[_Classifier]) -> Any:
    """Convert y to class names. It may hold the classes, or the codes by which the estimators know them."""
    if labels is None:
        return None
    values = as_array(labels, "The labels y")
    if values.ndim != 1 and values.shape[1:] != (1,):
        return labels
    positions = classes.get_indexer(values.ravel())
    if positions.min(initial=0) < 0:
        own = max((classifier.classes for classifier in classifiers), key=len)
        if (codes := pd.Index(own).get_indexer(values.ravel())).min() >= 0:
            positions = _columns(own, classes)[codes]
    return np.where(positions < 0, values.ravel().astype(str), classes.astype(str).to_numpy(str)[positions])
