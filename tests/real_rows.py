"""The first 200 rows of five real ResNet-18s, and what their clean forms score."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

# accuracy, Brier score, NLL
P_FIRST, P_ALL = (0.935, 0.098904, 0.213166), (0.935, 0.080854, 0.158530)
A_FIRST, A_ALL = (0.995, 0.011508, 0.034632), (0.995, 0.011056, 0.029007)


def real_rows(data):
    """Z and P are logits and probabilities, with the labels Y. A is the probability of an animal."""
    folder = data / "cifar10-resnet18" / "test"
    Z = np.stack([np.load(file)[:200] for file in sorted(folder.glob("*seed*.npy"))])
    Y, P = np.load(folder / "labels.npy")[:200], softmax(Z.astype(np.float64), axis=-1)
    return SimpleNamespace(Z=Z, P=P, Y=Y, A=P[..., 2:8].sum(-1), animal=((Y >= 2) & (Y < 8)).astype(int))


def probabilities(store, split="test"):
    return np.exp(log_softmax(store.to_xarray(split)["logits"].values.astype(np.float64), axis=-1))


def assert_scores(store, expected, within=1e-5):
    """Of the mean of the store's probabilities."""
    pooled, labels = probabilities(store).mean(axis=0), store.to_xarray("test")["labels"].values
    truth = np.eye(pooled.shape[1])[labels]
    found = (
        np.mean(pooled.argmax(1) == labels),
        ((pooled - truth) ** 2).sum(1).mean(),
        -np.log(pooled[truth == 1]).mean(),
    )
    assert found == pytest.approx(expected, abs=within)
