"""From cross-validation to a submission and a served row.

    python examples/out_of_fold.py

It cross-validates three scikit-learn models, and writes each fold's predictions to predictions/, as a
competition's notebooks do. From those files alone it leaves recipe.json and submission.csv.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold

import ensemble_diag as ed

MODELS = {
    "logistic": LogisticRegression(),
    "quadratic": QuadraticDiscriminantAnalysis(),
    "trees": ExtraTreesClassifier(30, min_samples_leaf=3, random_state=0),
}


def cross_validate(train: pd.DataFrame, target: pd.Series, test: pd.DataFrame) -> None:
    """Each fold's model predicts the rows that it did not see, and the whole test set."""
    Path("predictions").mkdir(exist_ok=True)
    for fold, (seen, unseen) in enumerate(
        StratifiedKFold(5, shuffle=True, random_state=0).split(train, target)
    ):
        for name, model in MODELS.items():
            fitted = clone(model).fit(train.iloc[seen], target.iloc[seen])
            oof = target.iloc[unseen].to_frame().assign(prob=fitted.predict_proba(train.iloc[unseen])[:, 1])
            oof.to_csv(f"predictions/oof_{name}_fold{fold}.csv")
            on_test = pd.Series(fitted.predict_proba(test)[:, 1], test.index, name="prob")
            on_test.to_csv(f"predictions/test_{name}_fold{fold}.csv")


def command(line: str) -> None:
    print(f"$ ensemble-diag {line}", flush=True)
    subprocess.run([sys.executable, "-m", "ensemble_diag.cli", *line.split()], check=True)


if __name__ == "__main__":
    features, labels = make_classification(
        2000, 10, n_informative=8, n_redundant=0, n_clusters_per_class=4, random_state=0
    )
    ids = pd.Index([f"{number:05d}" for number in range(2000)], name="customer_id")
    table, target = pd.DataFrame(features, ids), pd.Series(labels, ids, name="target")
    train, test = table[:1200], table[1200:]
    cross_validate(train, target[:1200], test)
    pd.Series(0.5, test.index[::-1], name="target").to_csv("sample_submission.csv")

    store = ed.LogitStore.from_files(
        "predictions/oof_*.csv", pattern="oof_{model}_fold{fold}", join="fold", split="val"
    )
    recipe = ed.select(store)
    recipe.save("recipe.json")
    print(recipe, end="\n\n")

    command(
        "predict predictions/test_*.csv --pattern test_{model}_fold{fold} --average fold "
        "--recipe recipe.json --like sample_submission.csv --out submission.csv"
    )
    submission = pd.read_csv("submission.csv", dtype={"customer_id": str}, index_col=0)["target"]
    print(f"\nTest log loss, blend: {log_loss(target[submission.index], submission):.4f}")

    # A service has the models, fitted on all the training data, and the recipe's file.
    fitted = {name: clone(model).fit(train, target[:1200]) for name, model in MODELS.items()}
    for name, model in fitted.items():
        print(f"Test log loss, {name}: {log_loss(target[1200:], model.predict_proba(test)):.4f}")
    row = {name: model.predict_proba(test[:1])[:, 1] for name, model in fitted.items()}
    served = ed.Recipe.load("recipe.json")
    print(
        f"Customer {test.index[0]}: class {served.predict(row)[0]}, probabilities "
        f"{np.round(served.apply(row)[0], 3)}"
    )
