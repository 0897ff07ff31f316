"""Run every analysis with ten times the models, examples, classes and ensembles in turn.

The peak is all that Python and NumPy allocate during the call, the result included.
Usage: python -m benchmarks.memory [ANALYSIS ...]
"""

import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine

BASE = {"models": 20, "examples": 4_000, "classes": 20, "ensembles": 200}
MEMORY = "50MB"

OF_ENSEMBLES = {
    **{name: getattr(ed, name) for name in ("evaluate", "decompose", "calibrate", "curves", "diversity")},
    **{name: getattr(ed, name) for name in ("mcnemar", "shift", "confusion", "conformal", "detect")},
    "compare": partial(ed.compare, by=[]),
    "leaderboard": ed.leaderboard,
    "abstain": partial(ed.abstain, max_error=0.1),
}
OF_MODELS = {
    **{name: getattr(ed, name) for name in ("pairwise", "contributions", "inspect", "predict")},
    "select, greedy": partial(ed.select, method="greedy"),
    "select, stack": ed.select,
    "frontier": ed.frontier,
}


def two_splits(models: int, examples: int, classes: int, ensembles: int) -> tuple[ed.LogitStore, np.ndarray]:
    store = ed.LogitStore.from_arrays(*baselines.zoo(models, examples, classes), split="val")
    logits, labels = baselines.zoo(models, examples, classes, seed=1)
    for name, own in zip(store.models.index, logits, strict=True):
        store.add(name, own, labels=labels, split="test")
    distinct = np.unique(baselines.members(models, 2 * ensembles), axis=0)
    return store, np.random.default_rng(0).permutation(distinct)[:ensembles]


def traced(call: Callable[[], object]) -> tuple[float, float]:
    """Seconds and megabytes."""
    tracemalloc.start()
    start = time.perf_counter()
    call()
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def measure(names: list[str]) -> pd.DataFrame:
    sizes = {"base": BASE} | {f"10 x {name}": BASE | {name: 10 * size} for name, size in BASE.items()}
    found: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in names}
    for title, size in sizes.items():
        store, ensembles = two_splits(**size)
        for name in names if title != "10 x ensembles" else set(names) & set(OF_ENSEMBLES):
            call = (
                partial(OF_MODELS[name], store)
                if name in OF_MODELS
                else partial(OF_ENSEMBLES[name], store, ensembles)
            )
            if title == "base":
                call(memory=MEMORY)  # imports and kernels
            found[name][title] = traced(partial(call, memory=MEMORY))
    return pd.DataFrame({name: _row(own) for name, own in found.items()}).T.fillna("")


def _row(found: dict[str, tuple[float, float]]) -> dict[str, str]:
    base, peak = found["base"]
    grown = {title: f"{seconds / base:.1f} x, {peak:.0f} MB" for title, (seconds, peak) in found.items()}
    return grown | {"base": f"{base:.2f} s, {peak:.0f} MB"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{machine()}\nThe base is {BASE}, with two splits, at memory={MEMORY}.\n")
    print(measure(sys.argv[1:] or [*OF_ENSEMBLES, *OF_MODELS]).to_markdown())
