"""Remake the zoo behind `ed.demo_store()`: train it, or find it trained, and pack it into the package."""

import argparse
from pathlib import Path

import numpy as np

import ensemble_diag as ed
from ensemble_diag.demo import STEP, ZOO
from ensemble_diag.train import train

PER_CLASS = 500  # the whole test set would not fit in 3 MB
LOSSES = ["erm", "balanced-softmax", "weighted"]


def pack(store: ed.LogitStore, path: Path) -> None:
    models = store.models.sort_values("seed")
    models = models.iloc[np.argsort(models["loss"].map(LOSSES.index), kind="stable")]
    arrays = {
        "splits": store.splits,
        "classes": store.classes,
        "train_counts": store.train_counts,
        "architecture": models["architecture"].iloc[0],
        "loss": models["loss"].tolist(),
        "seed": models["seed"].tolist(),
    }
    for split in store.splits:
        data = store.to_xarray(split).sel(model=models.index.tolist())
        rows = data["labels"].to_series().groupby(data["labels"].values).cumcount().to_numpy() < PER_CLASS
        arrays[f"{split}_labels"] = data["labels"].values[rows].astype(np.uint8)
        arrays[f"{split}_logits"] = np.round(data["logits"].values[:, rows] / STEP).astype(np.int16)
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="where the full store is kept")
    parser.add_argument(
        "--data-root", help="a folder that holds fashion-mnist/, so that it is not downloaded"
    )
    given = parser.parse_args()
    pack(train("fashion-mnist-lt-cpu", given.store, data_root=given.data_root), ZOO)
    print(f"Wrote {ZOO}: {ZOO.stat().st_size:,} bytes")
