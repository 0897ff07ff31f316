"""Suspect labels beside cleanlab's, the cost of `detect`, and the memory of `inspect`.

Name any of `labels`, `speed` and `memory` to run only those. `labels` needs ENSEMBLE_DIAG_DATA.
"""

import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

MODELS, EXAMPLES, CLASSES, ENSEMBLES = 137, 10_000, 10, 2_000
FLIPPED, DRAWS = 0.05, 20


def labels() -> None:
    if not (data := os.environ.get("ENSEMBLE_DIAG_DATA")):
        print("Suspect labels are skipped: ENSEMBLE_DIAG_DATA is not set.")
        return
    from cleanlab.filter import find_label_issues

    folder = Path(data, "cifar10-resnet18", "test")
    logits = np.stack([np.load(file) for file in sorted(folder.glob("*seed*.npy"))])
    true, rows = np.load(folder / "labels.npy"), []
    for seed in range(DRAWS):
        rng, given = np.random.default_rng(seed), true.copy()
        flipped = rng.permutation(len(true)) < FLIPPED * len(true)
        given[flipped] = (true[flipped] + rng.integers(1, CLASSES, flipped.sum())) % CLASSES
        store = ed.LogitStore.from_arrays(logits, given)
        ours, probs = ed.inspect(store)["suspect_label"].values, ed.predict(store).values
        rules = {
            "suspect_label": ours,
            "cleanlab, confident_learning": find_label_issues(given, probs, filter_by="confident_learning"),
            "cleanlab, its default": find_label_issues(given, probs, n_jobs=1),
            "every mistake": probs.argmax(1) != given,
        }
        for name, flags in rules.items():
            rows.append(
                (name, flags.sum(), flipped[flags].mean(), flags[flipped].mean(), (flags != ours).sum())
            )
    table = pd.DataFrame(rows, columns=["rule", "flagged", "precision", "recall", "unlike ours"])
    print(f"Five ResNet-18s, with {FLIPPED:.0%} of the labels flipped; means of {DRAWS} draws")
    print(table.groupby("rule", sort=False).mean().to_markdown(floatfmt=".4g"))


def speed() -> None:
    store = ed.LogitStore.from_arrays(*baselines.zoo(MODELS, EXAMPLES, CLASSES))
    shifted, given = baselines.zoo(MODELS, EXAMPLES, CLASSES, seed=1)
    for name, logits in zip(store.models.index, shifted, strict=True):
        store.add(name, 0.8 * logits, labels=given, split="shifted")
    ensembles = baselines.members(MODELS, ENSEMBLES)
    calls = {"evaluate": lambda: ed.evaluate(store, ensembles), "detect": lambda: ed.detect(store, ensembles)}
    for call in calls.values():
        call()
    print(f"{ENSEMBLES:,} ensembles of four of {MODELS} x {EXAMPLES:,} x {CLASSES}, on two splits")
    for name, clock in (("wall", time.perf_counter), ("CPU", time.process_time)):
        seconds = median_seconds(calls, rounds=3, clock=clock)
        each = ", ".join(f"{call} {value:.2f} s" for call, value in seconds.items())
        print(f"{name} time: {each}, ratio {seconds['detect'] / seconds['evaluate']:.2f}")


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "zoo")
        ed.LogitStore.from_arrays(*baselines.zoo(3, 50_000, 1_000)).save(path)
        ed.inspect(path)
        print("inspect on 3 x 50,000 x 1,000, on disk")
        for allowed in ("1GB", "100MB", "30MB"):
            tracemalloc.start()
            ed.inspect(path, memory=allowed)
            print(f"memory={allowed}: a peak of {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated")
            tracemalloc.stop()


if __name__ == "__main__":
    print(machine())
    parts = {"labels": labels, "speed": speed, "memory": memory}
    for name in sys.argv[1:] or parts:
        print()
        parts[name]()
