"""A small store of real predictions that ships with the package."""

from pathlib import Path

import numpy as np

from ensemble_diag.store import LogitStore

ZOO = Path(__file__).with_name("demo_zoo.npz")
STEP = 1 / 128  # logits are kept as whole multiples of this


def demo_store() -> LogitStore:
    """Load the predictions of fifteen small ResNets that were trained on long-tailed Fashion-MNIST.

    There are five seeds of each of three losses: `erm` is plain cross-entropy, `weighted` weights each class
    by its rarity, and `balanced-softmax` adds the log class prior to the logits. The training counts fall
    from 5,800 to 60.

    Returns
    -------
    LogitStore
        A store in memory with three balanced splits: `val` (2,000 images), `test` (5,000), and `noisy`,
        which is `test` with Gaussian noise.

    Examples
    --------
    >>> store = ed.demo_store()
    >>> len(store.models), store.splits
    (15, ['val', 'test', 'noisy'])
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
