from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from ensemble_diag import LogitStore
from ensemble_diag.store import split_data

Z = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32) * 2
P = softmax(Z.astype(np.float64), axis=1)
Y = np.array([0, 2, 1, 1, 0, 2, 2, 2, 0, 1, 0, 1])
CLASSES = ["cat", "NA", "dog"]
IDS = [f"{number:03}" for number in range(12)]

read = LogitStore.from_files


def frame():
    return pd.DataFrame({"id": IDS, **dict(zip(CLASSES, P.T, strict=True)), "label": np.take(CLASSES, Y)})


def log_probs(store):
    return log_softmax(store.to_xarray("test")["logits"].values.astype(np.float64), axis=2)


def labels(store):
    dataset = store.to_xarray("test")
    return dataset["labels"].values.tolist() if "labels" in dataset else None


def ids(store):
    return store.to_xarray("test")["example"].values.tolist()


def assert_clean(store, *, n_models=1, labelled=True):
    np.testing.assert_allclose(np.exp(log_probs(store)), [P] * n_models, atol=1e-5)
    assert labels(store) == (Y.tolist() if labelled else None)


def saved(text, name="model.csv"):
    Path(name).write_bytes(text.encode())
    return name


def provenance(store):
    return split_data(store, "test").sources[0].provenance
