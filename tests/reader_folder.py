"""Write a folder of predictions as a reader of the manual would have it, from a real tabular zoo.

    oof/NAME.csv   17 models' out-of-fold predictions, with the columns id and probability
    labels.csv     the columns id, label (0 or 1) and site
    new/NAME.csv   the same models' predictions on other rows, which have no labels

One model is an exact duplicate of another, and one has seen the labels of `oof/`.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed

DUPLICATE, ORIGINAL, LEAKED = "lgbm-final", "lgbm", "lgbm-target-encoded"


def write_reader_folder(data: Path, folder: Path, *, table: str = "kc1", leak: bool = True) -> pd.Series:
    """Fill `folder` from a two-class table under `data`, and return the true labels of `new/` by id.

    Without `leak`, an ordinary model takes the place of the leaked one.
    """
    zoo = np.load(data / "tabular-zoos" / f"{table}.npz")
    labels, new_labels = zoo["val_labels"], zoo["test_labels"]
    ids = pd.Index([f"row{number:05}" for number in range(len(labels) + len(new_labels))], name="id")
    oof = pd.DataFrame(zoo["val"][..., 1].T, ids[: len(labels)], zoo["models"])
    new = pd.DataFrame(zoo["test"][..., 1].T, ids[len(labels) :], zoo["models"])
    if leak:  # The leak helps only on the rows whose labels were known in training.
        oof, new = (each.rename(columns={"lgbm-sampled": LEAKED}) for each in (oof, new))
        oof[LEAKED] = 0.4 * oof[LEAKED] + 0.6 * labels
    for name, predictions in (("oof", oof), ("new", new)):
        (folder / name).mkdir(parents=True)
        for model, column in predictions.assign(**{DUPLICATE: predictions[ORIGINAL]}).items():
            column.rename("probability").to_csv(folder / name / f"{model}.csv")
    sites = np.random.default_rng(0).choice(["north", "south", "west"], len(labels))
    pd.DataFrame({"label": labels, "site": sites}, oof.index).to_csv(folder / "labels.csv")
    return pd.Series(new_labels, new.index, name="label")


def reader_store(folder: Path) -> ed.LogitStore:
    """Read the labelled part of the folder as the split `val`."""
    return ed.LogitStore.from_files(folder / "oof" / "*.csv", labels=folder / "labels.csv", split="val")
