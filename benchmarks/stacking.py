"""Time and peak memory of `select` under each method, on large zoos that stay on disk."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

SHAPES, MEMORY = [(137, 10_000, 10), (78, 3_000, 1_000)], 100_000_000


def measure(shape: tuple[int, int, int], path: Path) -> dict[str, float]:
    ed.LogitStore.from_arrays(*baselines.zoo(*shape)).save(path)
    calls = {method: partial(ed.select, path, method=method, memory=MEMORY) for method in ("greedy", "stack")}
    calls["greedy"](steps=1)  # which compiles
    seconds = median_seconds(calls, rounds=1)
    tracemalloc.start()
    calls["stack"]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds | {"ratio": seconds["stack"] / seconds["greedy"], "stack's peak, MB": peak / 1e6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {
            "{} x {:,} x {:,}".format(*shape): measure(shape, Path(folder, str(shape[0]))) for shape in SHAPES
        }
    print(
        f"{machine()}\nSeconds, at memory={MEMORY:,}\n\n{pd.DataFrame(found).T.to_markdown(floatfmt='.3g')}"
    )
