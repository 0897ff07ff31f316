"""How often `select` names a model that was scored on its training rows, and how often an honest one.

Usage: python -m benchmarks.leaks. ENSEMBLE_DIAG_DATA names the folder of real predictions.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import ensemble_diag as ed
from benchmarks.blending import zoo_trials

MODELS = {
    "forest, leaves of 2": RandomForestClassifier(50, min_samples_leaf=2, random_state=0),
    "forest, leaves of 5": RandomForestClassifier(50, min_samples_leaf=5, random_state=0),
    "extra trees, leaves of 3": ExtraTreesClassifier(50, min_samples_leaf=3, random_state=0),
    "boosting": HistGradientBoostingClassifier(max_iter=30, max_depth=5),
    "5 neighbours": KNeighborsClassifier(5),
    "tree of depth 8": DecisionTreeClassifier(max_depth=8, random_state=0),
    "linear": LogisticRegression(),
    "naive Bayes": GaussianNB(),
}


def has_alarm(probs: np.ndarray, labels: np.ndarray) -> bool:
    store = ed.LogitStore.from_arrays(probs, labels, kind="probs", label_base=0)
    return "likely leak" in ed.select(store, method="greedy", poolings="prob", steps=1).note


def tables() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for classes in (2, 4):
        for noise in (0.05, 0.2, 0.4):
            for rows in (500, 2_000):
                yield make_classification(
                    rows, 12, n_informative=6, n_classes=classes, flip_y=noise, random_state=rows + classes
                )


def alarms(X: np.ndarray, y: np.ndarray) -> dict[str, bool]:
    """Test the honest zoo, and then the zoo with each model in turn scored on its training rows."""
    honest = {name: cross_val_predict(model, X, y, method="predict_proba") for name, model in MODELS.items()}
    zoos = {name: honest | {name: model.fit(X, y).predict_proba(X)} for name, model in MODELS.items()}
    return {
        name: has_alarm(np.array(list(zoo.values())), y) for name, zoo in ({"none": honest} | zoos).items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    found = pd.DataFrame([alarms(*table) for table in tables()])
    print(found.sum().rename(f"alarms in {len(found)} tables").rename_axis("leaked model").to_markdown())
    data = Path(os.environ["ENSEMBLE_DIAG_DATA"])
    real = [
        has_alarm(*fit)
        for kind in ("strong-zoos", "tabular-zoos")
        for fit, _ in zoo_trials(data / kind, both_ways=True)
    ]
    print(f"\nThere are {sum(real)} false alarms on {len(real)} real splits.")
