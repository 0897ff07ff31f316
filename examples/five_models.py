"""From five saved models to the table of a paper, and the reason behind it.

Run it on your own files, or with no arguments on five models of the demo zoo:

    python examples/five_models.py "test/*-seed*.npy" test/labels.npy
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import ensemble_diag as ed


def save_five_models(folder: Path) -> tuple[str, str]:
    demo = ed.demo_store().to_xarray("test")
    for seed in range(5):
        np.save(folder / f"net-seed{seed}.npy", demo["logits"][seed])
    np.save(folder / "labels.npy", demo["labels"])
    return str(folder / "*-seed*.npy"), str(folder / "labels.npy")


def main(files: str, labels: str) -> None:
    store = ed.LogitStore.from_files(files, labels=labels, pattern="{architecture}-seed{seed}")
    print(store, end="\n\n")

    fours = ed.ensembles.subsets(store, 4, by="architecture")
    scores = ed.evaluate(store, fours, metrics=["accuracy", "nll", "brier"])
    print(ed.summary(scores, by="architecture").to_markdown(), end="\n\n")

    terms = ed.decompose(store, fours)[["diversity", "dependency"]]
    print("Logit pooling has the lower NLL where diversity exceeds dependency.\n")
    print(ed.summary(terms, by="architecture").to_markdown())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:] or save_five_models(Path(scratch)))
