"""Time the report on the demo zoo, on a zoo of many models, and at the size of a competition."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks import baselines, blenders
from benchmarks.timing import machine, median_seconds

SEEDS = 3


def many_models() -> ed.LogitStore:
    """Make a store with many families and no `val`. That is slower, since the recipe is then cross-fitted."""
    logits, labels = baselines.zoo(137, 10_000, 10)
    architecture, seed = np.divmod(np.arange(len(logits)), SEEDS)
    return ed.LogitStore.from_arrays(logits, labels, meta={"architecture": architecture, "seed": seed})


def time_pages(path: Path) -> None:
    print("A first call includes imports, and compiles whatever kernels are not yet cached.\n")
    print("| store | first call, CPU s | second call, CPU s | bytes | figures |\n|---|---|---|---|---|")
    for name, store in {"the demo zoo": ed.demo_store(), "137 x 10,000 x 10": many_models()}.items():
        seconds = []
        for _ in range(2):
            start = time.process_time()
            page = ed.report(store, path, n_jobs=1).read_bytes()
            seconds.append(time.process_time() - start)
        print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} | {len(page):,} | {page.count(b'<figure>')} |")


def time_against_greedy(path: Path) -> None:
    logits, labels = baselines.zoo(30, 100_000, 2)
    calls = {
        "greedy": partial(blenders.greedy, softmax(logits.astype(float), -1), labels),
        "report": lambda: ed.report(ed.LogitStore.from_arrays(logits, labels), path, n_jobs=1),
    }
    greedy, report = median_seconds(calls, rounds=3, clock=time.process_time).values()
    print(f"\nAt 30 x 100,000 x 2: {report:.1f} CPU s, or {report / greedy:.2f} fits of greedy selection.")


def main() -> None:
    print(machine("matplotlib"))
    with tempfile.TemporaryDirectory() as folder:
        time_pages(Path(folder, "report.html"))
        time_against_greedy(Path(folder, "report.html"))


if __name__ == "__main__":
    main()
