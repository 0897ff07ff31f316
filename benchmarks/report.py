"""Time the report on the demo zoo and on a large made-up one."""

import tempfile
import time
from pathlib import Path

import numpy as np

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine

MODELS, EXAMPLES, CLASSES, SEEDS = 137, 10_000, 10, 3


def large_zoo() -> ed.LogitStore:
    """It has many families and no `val`, the slower case: the recipe is then cross-fitted."""
    logits, labels = baselines.zoo(MODELS, EXAMPLES, CLASSES)
    architecture, seed = np.divmod(np.arange(MODELS), SEEDS)
    return ed.LogitStore.from_arrays(logits, labels, meta={"architecture": architecture, "seed": seed})


def main() -> None:
    print(machine("matplotlib"))
    print("A first call includes imports, and compiles whatever kernels are not yet cached.\n")
    print("| store | first call, s | second call, s | bytes | figures |\n|---|---|---|---|---|")
    stores = {"the demo zoo": ed.demo_store(), f"{MODELS} x {EXAMPLES:,} x {CLASSES}": large_zoo()}
    for name, store in stores.items():
        seconds = []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                start = time.perf_counter()
                page = ed.report(store, Path(folder, "report.html")).read_bytes()
                seconds.append(time.perf_counter() - start)
        print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} | {len(page):,} | {page.count(b'<figure>')} |")


if __name__ == "__main__":
    main()
