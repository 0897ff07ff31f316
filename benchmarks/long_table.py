"""Time the import of a long CSV file beside `pandas.read_csv` of the same file."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks.timing import machine, median_seconds

MODELS, ROWS = 10, 500_000


def write_table(file: Path) -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=ROWS)
    for model in range(MODELS):
        second = 1 / (1 + np.exp(rng.normal(size=ROWS) + 1 - 2 * labels))
        rows = {
            "model": f"net{model}",
            "id": np.arange(ROWS),
            "label": labels,
            "prob_0": 1 - second,
            "prob_1": second,
        }
        pd.DataFrame(rows).to_csv(file, mode="a", header=model == 0, index=False, float_format="%.6f")


if __name__ == "__main__":
    print(machine("pandas"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        write_table(path := Path(scratch, "long.csv"))
        calls = {"read_csv": lambda: pd.read_csv(path), "from_files": lambda: ed.LogitStore.from_files(path)}
        print(f"{MODELS} models x {ROWS:,} rows x 2 classes")
        # From version 3.1, pandas parses on several cores, so the two clocks give different ratios.
        for name, clock in {"Elapsed time": time.perf_counter, "CPU time": time.process_time}.items():
            parse, whole = median_seconds(calls, rounds=3, clock=clock).values()
            print(f"{name}: read_csv {parse:.2f} s, from_files {whole:.2f} s, ratio {whole / parse:.1f}")
