"""A data set that a small network learns in a second, and recipes for it."""

import json

import numpy as np

from tests.optional import needs

torch = needs("torch")
torch.set_num_threads(1)  # tests run side by side, and torch crawls when its threads must wait for a core
train = needs("ensemble_diag.train").train

CLASSES = ["red", "green", "blue"]
RECIPE = {
    "data": {"train": "train.npz", "validation": 5, "imbalance": 0.25},
    "splits": {"test": "test.npz"},
    "models": {"architectures": ["resnet8-w4"], "seeds": [0]},
    "training": {"epochs": 3, "batch_size": 16, "learning_rate": 0.1, "pad": 1, "flip": True},
}


def save_colours(path, per_class, *, seed=0, side=8, classes=CLASSES):
    """Noise in which the class brightens one channel."""
    labels = np.tile(np.arange(len(classes)), per_class)
    noise = np.random.default_rng(seed).integers(160, size=(len(labels), side, side, 3))
    images = noise + 60 * np.eye(3, dtype=int)[labels % 3][:, None, None]
    np.savez(path, images=images.astype(np.uint8), labels=labels, class_names=classes)


def toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {toml(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return str(value) if isinstance(value, float) else json.dumps(value)


def write(path, tables):
    path.write_text("\n".join(f"{name} = {toml(table)}" for name, table in tables.items()))
    return path


def logits(store, split="test"):
    return store.to_xarray(split)["logits"].values
