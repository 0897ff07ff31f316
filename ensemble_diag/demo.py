"""Real predictions that need no download."""

from pathlib import Path

import numpy as np

from ensemble_diag.store import LogitStore

ZOO = Path(__file__).with_name("demo_zoo.npz")
STEP = 1 / 128  # logits are kept as whole multiples of this


def demo_store() -> LogitStore:
    """Fifteen small ResNets trained on long-tailed Fashion-MNIST, as a store in memory.

    There are five seeds of each of the losses `erm`, `balanced-softmax` and `weighted`. The training counts
    fall from 5,800 to 60. The splits are balanced: `val` (2,000 images), `test` (5,000), and `noisy`, which
    is `test` with Gaussian noise.
    """
    store = LogitStore()
    with np.load(ZOO) as zoo:
        architecture, classes = zoo["architecture"].item(), zoo["classes"].tolist()
        for split in zoo["splits"].tolist():
            labels, logits = zoo[f"{split}_labels"], zoo[f"{split}_logits"] * STEP
            for loss, seed, values in zip(zoo["loss"].tolist(), zoo["seed"].tolist(), logits, strict=True):
                meta = {"architecture": architecture, "loss": loss, "seed": seed}
                store.add(
                    f"{loss}-seed{seed}", values, labels=labels, split=split, meta=meta, classes=classes
                )
        store.train_counts = zoo["train_counts"]
    return store
