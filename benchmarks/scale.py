"""Time and peak memory of the largest jobs, each in a process of its own.

Usage: python -m benchmarks.scale [FOLDER]. It writes a 15.6 GB store there, and removes it afterwards.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine

MODELS, EXAMPLES, CLASSES = 78, 50_000, 1_000


def write_zoo(path: Path) -> None:
    """The zoo of `baselines`, a model at a time. Each takes its noise from another place in one pool."""
    [common], labels = baselines.zoo(1, EXAMPLES, CLASSES)
    noise = np.random.default_rng(1).standard_normal((EXAMPLES + MODELS, CLASSES), dtype=np.float32)
    store = ed.open_store(path, "a")
    for model in range(MODELS):
        store.add(f"model{model}", common + noise[model : model + EXAMPLES], labels=labels, kind="logits")


def on_disk(analysis: Callable, path: Path, options: dict) -> tuple[float, float]:
    return _measured(lambda: analysis(path, baselines.members(MODELS, 1_000), **options))


def many_ensembles(count: int) -> tuple[float, float]:
    store, ensembles = (
        ed.LogitStore.from_arrays(*baselines.zoo(137, 10_000, 10)),
        baselines.members(137, count),
    )
    ed.evaluate(store, ensembles[:200])
    return _measured(lambda: ed.evaluate(store, ensembles, memory="500MB"))


def _measured(call: Callable) -> tuple[float, float]:
    start = time.perf_counter()
    call()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e9


def apart(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    print(machine(), flush=True)
    rows = {
        f"{count:,} ensembles of 137 x 10,000 x 10": apart(many_ensembles, count)
        for count in (10_000, 100_000)
    }
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        apart(write_zoo, store := Path(folder, "zoo"))
        for analysis, options in {ed.evaluate: {}, ed.decompose: {}, ed.calibrate: {"fit": "test"}}.items():
            rows[f"{analysis.__name__}, 78 x 50,000 x 1,000 on disk"] = apart(
                on_disk, analysis, store, options
            )
    print(pd.DataFrame(rows, ["seconds", "peak GB"]).T.to_markdown(floatfmt=".3g"))
