"""Real predictions that need no download."""

import warnings

import numpy as np

from ensemble_diag.store import LogitStore

_ARCHITECTURES = ("narrow-mlp", "wide-mlp", "forest")
_SEEDS = range(5)
_N_CLASSES = 10
_N_TRAIN, _N_VAL = 300, 500  # so little training data leaves the models mistakes to differ on
_N_TREES = 10


def demo_store() -> LogitStore:
    """Fifteen small scikit-learn classifiers of 8x8 handwritten digits, fitted on the spot.

    The meta columns are `architecture` (two neural networks and a random forest) and `seed` (five each).
    Each model learns from the same 300 images, and predicts the splits `val` (500) and `test` (997).
    """
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = images / images.max()
    order = np.random.default_rng(0).permutation(len(labels))
    train, val, test = np.split(order, [_N_TRAIN, _N_TRAIN + _N_VAL])
    probs = {
        f"{architecture}-seed{seed}": _fit_and_predict(architecture, seed, images, labels, train)
        for architecture in _ARCHITECTURES
        for seed in _SEEDS
    }
    store = LogitStore.from_arrays(
        {name: values[val] for name, values in probs.items()},
        labels[val],
        kind="probs",
        split="val",
        meta={
            "architecture": [architecture for architecture in _ARCHITECTURES for _ in _SEEDS],
            "seed": [seed for _ in _ARCHITECTURES for seed in _SEEDS],
        },
        train_counts=np.bincount(labels[train], minlength=_N_CLASSES),
    )
    for name, values in probs.items():
        store.add(name, values[test], labels=labels[test], split="test", kind="probs")
    return store


def _fit_and_predict(
    architecture: str, seed: int, images: np.ndarray, labels: np.ndarray, train: np.ndarray
) -> np.ndarray:
    """Fit one model on the rows `train`, and give its probabilities for every image."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    if architecture == "forest":
        forest = RandomForestClassifier(_N_TREES, random_state=seed).fit(images[train], labels[train])
        # One more vote, shared among the classes, so that no probability is zero.
        return (forest.predict_proba(images) * _N_TREES + 1 / _N_CLASSES) / (_N_TREES + 1)
    width = {"narrow-mlp": 8, "wide-mlp": 64}[architecture]
    network = MLPClassifier((width,), learning_rate_init=0.02, batch_size=100, max_iter=60, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a fixed budget of epochs
        return network.fit(images[train], labels[train]).predict_proba(images)
