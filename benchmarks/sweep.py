"""Time `evaluate` beside the loops that people write, and check that all give the same numbers."""

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

SHAPES = [(137, 10_000, 10, 2_000), (40, 10_000, 100, 1_000), (78, 5_000, 1_000, 1_000)]
LOOPS = {"NumPy loop": baselines.numpy_sklearn, "torch by hand": baselines.hand_torch}


def measure(models: int, examples: int, classes: int, count: int) -> dict[str, object]:
    logits, labels = baselines.zoo(models, examples, classes)
    ensembles = baselines.members(models, count)
    store = ed.LogitStore.from_arrays(logits, labels)
    few = ensembles[
        : max(4_000_000 // (examples * classes), 4)
    ]  # a loop's cost for each ensemble is constant

    def ours() -> np.ndarray:
        result = ed.evaluate(store, ensembles, metrics=baselines.METRICS, poolings=["logit", "prob"])
        return result.to_dataarray().values.reshape(len(baselines.METRICS), -1).T

    loops = {
        name: lambda loop=loop: np.array(list(loop(logits, labels, few)), float)
        for name, loop in LOOPS.items()
    }
    expected = ours()[: 2 * len(few)]
    for name, loop in loops.items():
        np.testing.assert_allclose(loop(), expected, atol=3e-4, err_msg=name)

    seconds = median_seconds({"ours": ours, **loops})
    each = seconds["ours"] / count
    row: dict[str, object] = {
        "shape": f"{models} x {examples:,} x {classes:,}",
        "ensembles": count,
        "ms each": 1000 * each,
    }
    return row | {f"times {name}": seconds[name] / len(few) / each for name in loops}


if __name__ == "__main__":
    print(machine("torch"), end="\n\n")
    print(pd.DataFrame([measure(*shape) for shape in SHAPES]).to_markdown(index=False, floatfmt=".3g"))
