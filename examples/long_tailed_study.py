"""A long-tailed study, from saved predictions to a verdict and a recipe.

    python examples/long_tailed_study.py

It trains small networks on digits whose classes have from 80 examples down to 3, in two ways: on the data as
it is (erm), and with the rare classes repeated (resampled). Start at `study` to use files of your own.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import ensemble_diag as ed

TRAIN_COUNTS = np.geomspace(80, 3, 10).round().astype(int)
PATTERN = "{method}-seed{seed}"


def save_predictions(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    train, rest = train_test_split(np.arange(len(labels)), test_size=0.5, stratify=labels, random_state=0)
    val, test = train_test_split(rest, test_size=0.7, stratify=labels[rest], random_state=0)
    by_class = [train[labels[train] == digit][:count] for digit, count in enumerate(TRAIN_COUNTS)]
    training_rows = {
        "erm": np.concatenate(by_class),
        "resampled": np.concatenate([np.resize(rows, TRAIN_COUNTS.max()) for rows in by_class]),
    }

    splits = {"val": val, "test": test}
    np.savetxt(folder / "train_counts.txt", TRAIN_COUNTS, fmt="%d")
    for split, rows in splits.items():
        (folder / split).mkdir()
        np.save(folder / split / "labels.npy", labels[rows])
    for method, seen in training_rows.items():
        for seed in range(5):
            network = MLPClassifier([24], learning_rate_init=0.01, max_iter=40, random_state=seed)
            with warnings.catch_warnings(
                action="ignore", category=ConvergenceWarning
            ):  # stopped early on purpose
                network.fit(images[seen], labels[seen])
            for split, rows in splits.items():
                np.save(folder / split / f"{method}-seed{seed}.npy", network.predict_proba(images[rows]))


def show(title: str, table: str | None) -> None:
    print(f"{title}\n\n{table}\n")


def study(folder: Path) -> None:
    store = ed.LogitStore()
    for split in ("val", "test"):
        store.add_files(
            folder / split / "*-seed*.npy",
            split=split,
            labels=folder / split / "labels.npy",
            pattern=PATTERN,
            train_counts=folder / "train_counts.txt",
        )
    fours = ed.ensembles.subsets(store, 4, by="method")

    accuracy = ed.evaluate(store, fours, splits="test", metrics="accuracy", per="frequency")
    show("Accuracy on common and rare classes", ed.summary(accuracy, by="method").to_markdown())

    terms = ed.decompose(store, fours, splits="test", per="frequency")[["diversity", "dependency"]]
    show(
        "Logit pooling has the lower NLL where diversity exceeds dependency",
        ed.summary(terms, by="method").to_markdown(),
    )

    verdicts = ed.compare(store, fours, splits="test", by="method", metrics=["accuracy", "nll"])
    columns = ["difference", "ci_low", "ci_high", "verdict"]
    show("Logit or prob? 95% intervals over examples and seeds", ed.summary(verdicts[columns]).to_markdown())

    recipe = ed.select(store, metric="balanced_accuracy", fit="val")
    print(recipe, end="\n\n")
    labels = store.to_xarray("test")["labels"].values
    blends = {
        "plain average": ed.predict(store, pooling="prob", split="test"),
        "recipe": recipe.predict_proba(store, split="test"),
    }
    for name, probabilities in blends.items():
        score = balanced_accuracy_score(labels, probabilities.values.argmax(axis=1))
        print(f"Balanced accuracy on test, {name}: {score:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_predictions(Path(scratch))
        study(Path(scratch))
