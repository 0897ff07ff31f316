"""A competition blend, from out-of-fold CSVs to a submission file.

    python examples/competition_blend.py

It writes oof_{model}.csv and sub_{model}.csv for four scikit-learn models to a temporary folder, and leaves
recipe.json and submission.csv in the current one. With files of your own, `blend` is these two commands:

    ensemble-diag select oof_*.csv --pattern 'oof_{model}' --split oof --out recipe.json
    ensemble-diag predict sub_*.csv --pattern 'sub_{model}' --recipe recipe.json --out submission.csv
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB

import ensemble_diag as ed

SPECIES = np.array(["birch", "maple", "oak"])
MODELS = {
    "logistic": LogisticRegression(),
    "bayes": GaussianNB(),
    "quadratic": QuadraticDiscriminantAnalysis(),
    "trees": ExtraTreesClassifier(40, min_samples_leaf=3, random_state=0),
}


def save_predictions(folder: Path) -> pd.Series:
    """Write each model's two files, and return the test labels, which a competition would keep secret."""
    features, numbers = make_classification(
        2000, 12, n_informative=8, n_redundant=0, n_classes=3, n_clusters_per_class=3, random_state=0
    )
    ids = pd.Index([f"leaf{number:04d}" for number in range(len(numbers))], name="leaf_id")
    species = pd.Series(SPECIES[numbers], ids)
    train, test = slice(1200), slice(1200, None)
    for name, model in MODELS.items():
        out_of_fold = cross_val_predict(model, features[train], species.iloc[train], method="predict_proba")
        oof = pd.DataFrame(out_of_fold, ids[train], SPECIES).assign(target=species)
        oof.to_csv(folder / f"oof_{name}.csv")
        on_test = model.fit(features[train], species.iloc[train]).predict_proba(features[test])
        pd.DataFrame(on_test, ids[test], SPECIES).to_csv(folder / f"sub_{name}.csv")
    return species.iloc[test]


def blend(folder: Path) -> pd.DataFrame:
    out_of_fold = ed.LogitStore.from_files(folder / "oof_*.csv", pattern="oof_{model}", split="oof")
    recipe = ed.select(out_of_fold, metric="nll")
    recipe.save("recipe.json")
    print(recipe, end="\n\n")

    test = ed.LogitStore.from_files(folder / "sub_*.csv", pattern="sub_{model}")
    submission = recipe.predict_proba(test).to_pandas().rename_axis("leaf_id")
    submission.to_csv("submission.csv")
    print(f"Wrote recipe.json and submission.csv, with {len(submission)} rows.\n")
    return submission


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        secret = save_predictions(Path(scratch))
        entries = {name: pd.read_csv(Path(scratch, f"sub_{name}.csv"), index_col=0) for name in MODELS}
        entries["blend"] = blend(Path(scratch))
    for name, entry in entries.items():
        print(f"Leaderboard log loss, {name}: {log_loss(secret, entry.loc[secret.index]):.4f}")
