"""The time and memory that `select`, `frontier` and the report take at the size of a competition.

Times are those of the processor, over all threads. The peak is all that Python and NumPy allocate.
Usage: python -m benchmarks.stacking.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import ensemble_diag as ed
from benchmarks import baselines, blenders
from benchmarks.timing import machine, median_seconds

MODELS, ROWS, MEMORY = 30, 100_000, "500MB"
OTHER_SHAPES = [(137, 10_000, 10), (78, 3_000, 1_000)]


def two_class_zoo(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The models share some noise, and differ in their own noise and in their sharpness."""
    rng = np.random.default_rng(0)
    spreads, scales = rng.uniform(0.3, 1.2, MODELS), rng.uniform(0.6, 1.4, MODELS)
    log_odds = rng.normal(0, 2, rows)
    shared, logits = log_odds + rng.normal(0, 0.6, rows), np.zeros((MODELS, rows, 2), np.float32)
    for own, spread, scale in zip(logits, spreads, scales, strict=True):
        own[:, 1] = scale * rng.normal(shared, spread)
    return logits, (rng.random(rows) < expit(log_odds)).astype(int)


def calls_on(logits: np.ndarray, labels: np.ndarray, folder: Path) -> dict[str, Callable[[], object]]:
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits")
    return {
        "select": partial(ed.select, store, memory=MEMORY),
        "frontier": partial(ed.frontier, store, memory=MEMORY),
        "frontier without cascades": partial(ed.frontier, store, max_changes=[], memory=MEMORY),
        "report": partial(ed.report, store, folder / "report.html", memory=MEMORY),
    }


def peak_megabytes(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(folder: Path) -> None:
    seconds = partial(median_seconds, clock=time.process_time)
    logits, labels = two_class_zoo(ROWS)
    calls = calls_on(logits, labels, folder)
    seconds(calls, 1)  # This imports and compiles.
    greedy = partial(blenders.greedy, softmax(logits.astype(float), -1), labels)
    small = pd.Series(seconds({"greedy selection in NumPy": greedy} | calls, 3))
    calls = calls_on(*two_class_zoo(10 * ROWS), folder)
    table = {
        "seconds": small,
        "times the first": small / small.iloc[0],
        "growth at ten times the rows": pd.Series(seconds(calls, 1)) / small,
        "peak there, MB": pd.Series({name: peak_megabytes(call) for name, call in calls.items()}),
    }
    print(f"{machine()}\n{MODELS} x {ROWS:,} x 2, at memory={MEMORY}\n")
    print(pd.DataFrame(table).loc[small.index].to_markdown(floatfmt=".3g"), end="\n\n")
    for shape in OTHER_SHAPES:
        call = partial(ed.select, ed.LogitStore.from_arrays(*baselines.zoo(*shape)), memory=MEMORY)
        found = seconds({"select": call}, 1)["select"], peak_megabytes(call)
        print("select at {} x {:,} x {:,}: {:.1f} s, {:.0f} MB".format(*shape, *found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
