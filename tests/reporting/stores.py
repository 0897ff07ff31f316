"""Made-up stores whose right answers are known."""

import numpy as np

import ensemble_diag as ed

NAMES = ["<script>", "$x$", "_a", "a&b"]


def truth(examples=3000, classes=4, seed=0, strength=2.0):
    """Labels, and the calibrated logits of the best possible model."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    return strength * (rng.normal(size=(examples, classes)) + strength * np.eye(classes)[labels]), labels


def noisy(models=5, noise=1.0, scale=1.0, **options):
    """Members that err independently in their logits."""
    best, labels = truth(**options)
    rng = np.random.default_rng(options.get("seed", 0) + 1000)
    return (scale * (best + noise * rng.normal(size=(models, *best.shape)))).astype(np.float32), labels


def blundering(models=5, **options):
    """Members that are now and then certain of a random class, which only prob pooling outvotes."""
    logits, labels = noisy(models, 0.1, **options)
    rng = np.random.default_rng(1)
    wild = np.eye(logits.shape[2])[rng.integers(logits.shape[2], size=logits.shape[:2])]
    return logits + 60 * wild * (rng.random((*logits.shape[:2], 1)) < 0.1), labels


def store_of(
    splits=None, /, *, models=None, meta=None, classes=None, train_counts=None, positive_class=None, **named
):
    """From (logits, labels) by split. Later splits may have fewer models."""
    (first, (logits, labels)), *others = ((splits or {}) | named).items()
    options = {"kind": "logits", "label_base": 0, "classes": classes}
    store = ed.LogitStore.from_arrays(
        logits,
        labels,
        split=first,
        models=models,
        meta=meta,
        train_counts=train_counts,
        positive_class=positive_class,
        **options,
    )
    for split, (logits, labels) in others:
        for name, own in zip(store.models.index, logits, strict=False):
            store.add(name, own, labels=labels, split=split, **options)
    return store


def long_tailed():
    """Six models in two families, skewed by their training counts, with a noisier split."""
    counts = np.array([3000, 1500, 400, 150, 40, 20])

    def split(seed, examples, strength=2.0):
        logits, labels = noisy(6, 1.5, classes=6, seed=seed, examples=examples, strength=strength)
        return logits + np.log(counts), labels

    splits = {"val": split(1, 1000), "test": split(2, 2000), "fog": split(3, 1500, 1.2)}
    meta = {"loss": ["erm"] * 3 + ["focal"] * 3, "seed": [0, 1, 2] * 2}
    return store_of(splits, models=list("abcdef"), meta=meta, train_counts=counts), splits


def awkward():
    """Models, classes, splits and meta with names that HTML or matplotlib would read as markup."""
    models = [*NAMES, *(f"{name}2" for name in NAMES)]
    splits = {name: noisy(8, examples=200, seed=seed) for seed, name in enumerate(NAMES)}
    meta = {"<i>": NAMES * 2, "seed": [0] * 4 + [1] * 4}
    return store_of(splits, models=models, meta=meta, classes=NAMES, train_counts=[900, 300, 90, 10])
