"""The command `compile`: fill the cache of kernels, by running each on a few made-up rows."""

import os
import time
import warnings

import numpy as np

import ensemble_diag as ed
from ensemble_diag.cli.display import say
from ensemble_diag.engine.choosing import SETTING

_EXAMPLES = 64
_CLASSES = (3, 300)  # few and many have kernels of their own


def compile_kernels() -> None:
    """Compile every kernel now, for an image or a cluster."""
    start, earlier = time.perf_counter(), os.environ.get(SETTING, "")
    os.environ[SETTING] = "tuned"
    try:
        with warnings.catch_warnings(action="ignore"):
            for classes in _CLASSES:
                _run_every_kernel(classes)
    finally:
        os.environ[SETTING] = earlier
    from ensemble_diag.engine.kernels.batch import cache_folder

    if (folder := cache_folder()) is None:
        raise ValueError("No folder could be written, so nothing was kept. Name one with NUMBA_CACHE_DIR.")
    say(f"The kernels are ready, after {time.perf_counter() - start:.0f} s. They are kept in {folder}")


def _run_every_kernel(classes: int) -> None:
    logits = np.random.default_rng(0).normal(size=(2, _EXAMPLES, classes))
    logits[:, 0] = 0  # a tie, which is scored again in float64
    store = ed.LogitStore.from_arrays(logits, np.arange(_EXAMPLES) % classes, kind="logits")
    ed.predict(store)
    ed.diversity(store, per="class")
    ed.conformal(store)
    ed.calibrate(store, fit="test")
    ed.curves(store)
    metrics = "all"
    ed.evaluate(store, metrics=metrics)
    store.annotate("test", sample_weight=np.linspace(1, 2, _EXAMPLES))
    ed.evaluate(store, metrics=metrics)
