"""Time `evaluate` beside the loops that people write, check that all give the same numbers, and draw it.

Usage: python -m benchmarks.sweep [FIGURE.png]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import CORES, machine, median_seconds

SHAPES = [(137, 10_000, 10, 2_000), (40, 10_000, 100, 1_000), (78, 5_000, 1_000, 1_000)]
LOOPS = {
    "NumPy loop": baselines.numpy_sklearn,
    "torchmetrics": baselines.torchmetrics_loop,
    "torch by hand": baselines.hand_torch,
}
OURS, LIMIT = "ensemble_diag", "one pass and the sorts"


def ours(store: ed.LogitStore, ensembles: np.ndarray, **options: object) -> np.ndarray:
    result = ed.evaluate(store, ensembles, metrics=baselines.METRICS, poolings=["logit", "prob"], **options)
    return result.to_dataarray().values.reshape(len(baselines.METRICS), -1).T


def bare_work(logits: np.ndarray, ensembles: np.ndarray) -> None:
    """The least that one ensemble at a time can cost: read its members once, and sort for each pooling."""
    keys = np.random.default_rng(0).integers(2**30, size=(2, logits.shape[1]), dtype=np.int32)

    def share(some: np.ndarray) -> None:
        for ensemble in some:
            for member in ensemble:
                logits[member].max()
            np.sort(keys)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(share, np.array_split(ensembles, CORES)))


def milliseconds_each(models: int, examples: int, classes: int, count: int) -> dict[str, float]:
    logits, labels = baselines.zoo(models, examples, classes)
    ensembles = baselines.members(models, count)
    store = ed.LogitStore.from_arrays(logits, labels)
    # A loop's cost for each ensemble is constant, so a few tell it.
    few = ensembles[: max(2_000_000 // (examples * classes), 2)]
    some = ensembles[: 30 * len(few)]

    loops = {
        name: partial(lambda loop: np.array(list(loop(logits, labels, few)), float), loop)
        for name, loop in LOOPS.items()
    }
    expected = ours(store, ensembles)[: 2 * len(few)]
    for name, loop in loops.items():
        np.testing.assert_allclose(loop(), expected, atol=3e-4, err_msg=name)

    seconds = median_seconds(
        {**loops, OURS: partial(ours, store, ensembles), LIMIT: partial(bare_work, logits, some)}, rounds=7
    )
    counts = dict.fromkeys(loops, len(few)) | {OURS: count, LIMIT: len(some)}
    return {name: 1000 * seconds[name] / counts[name] for name in seconds}


def draw(times: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.4, 4.6), layout="constrained")
    panels = figure.subplots(len(times), 1, sharex=True, sharey=True)
    for ax, (shape, row) in zip(panels, times.drop(columns=LIMIT).iterrows(), strict=True):
        bars = ax.barh(row.index, row, color=["#0072b2" if name == OURS else "#b0b0b0" for name in row.index])
        ax.bar_label(bars, [f"{value:.3g}" for value in row], padding=3)
        ax.set(title=shape, xscale="log", xlim=(0.1, 10 * times.max(axis=None)))
        ax.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "milliseconds for each ensemble of four\n(panels: models x examples x classes)", fontsize=10
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=160)


if __name__ == "__main__":
    print(machine("torch", "torchmetrics"), end="\n\n")
    times = pd.DataFrame({"{} x {:,} x {:,}".format(*shape): milliseconds_each(*shape) for shape in SHAPES}).T
    ratios = {f"times {name}": times[name] / times[OURS] for name in LOOPS}
    table = pd.DataFrame(
        {"ms each": times[OURS], **ratios, f"multiple of {LIMIT}": times[OURS] / times[LIMIT]}
    )
    print(table.to_markdown(floatfmt=".3g"))
    draw(times, path := Path(*sys.argv[1:2] or ["build/speed.png"]))
    print(f"\nThe figure is in {path}.")
