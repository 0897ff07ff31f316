"""Time the costly form of an analysis beside its plain one, and measure what pairs of models take."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

MEMORY = "200MB"


def store_of(*shape: int) -> ed.LogitStore:
    return ed.LogitStore.from_arrays(*baselines.zoo(*shape))


def comparison() -> list[Callable[[], object]]:
    call = partial(ed.compare, store_of(20, 10_000, 10), baselines.members(20, 40))
    return [partial(call, metrics="cal_roc_auc"), call]


def calibration() -> list[Callable[[], object]]:
    job = store_of(78, 1_000, 1_000), baselines.members(78, 1_000)
    options = {"poolings": ["logit", "prob"], "metrics": baselines.METRICS}
    return [partial(ed.calibrate, *job, fit="test", **options), partial(ed.evaluate, *job, **options)]


def jackknife() -> list[Callable[[], object]]:
    call = partial(ed.decompose, store_of(1_000, 2_000, 10), family=[])
    return [partial(call, estimator="jackknife"), call]


RATIOS = {
    "calibrate against evaluate, 1,000 ensembles of 78 x 1,000 x 1,000": calibration,
    "compare on cal_roc_auc against its defaults, 40 ensembles of 20 x 10,000 x 10": comparison,
    "the jackknife against the plug-in, one family of 1,000 x 2,000 x 10": jackknife,
}


def shifted(store: ed.LogitStore) -> ed.LogitStore:
    logits, _ = baselines.zoo(len(store.models), 500, 2, seed=1)
    for name, own in zip(store.models.index, logits, strict=True):
        store.add(name, own, split="shifted")
    return store


PEAKS = {
    "diversity, 10,000 ensembles of 100 from 200 x 500 x 10": lambda: partial(
        ed.diversity, store_of(200, 500, 10), baselines.members(200, 10_000, 100)
    ),
    "diversity, one ensemble of 5,000 x 500 x 2": lambda: partial(
        ed.diversity, store_of(5_000, 500, 2), [range(5_000)]
    ),
    "pairwise, 5,000 x 500 x 2": lambda: partial(ed.pairwise, store_of(5_000, 500, 2)),
    "shift, 5,000 x 500 x 2": lambda: partial(ed.shift, shifted(store_of(5_000, 500, 2)), [range(5)]),
}


def ratios() -> pd.DataFrame:
    rows = {}
    for name, make in RATIOS.items():
        calls = dict(zip(["seconds", "beside"], make(), strict=True))
        median_seconds(calls, rounds=1)
        rows[name] = median_seconds(calls)
    return pd.DataFrame(rows).T.eval("ratio = seconds / beside")


def peak(name: str) -> None:
    """In a process of its own, since the system keeps only a process's highest mark."""
    call = PEAKS[name]()
    start = time.perf_counter()
    call(memory=MEMORY)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"| {name} | {time.perf_counter() - start:.1f} | {gigabytes:.2f} |")


def main() -> None:
    print(
        f"{machine()}\n\n| at memory={MEMORY} | seconds | the process's peak, GB |\n|---|---|---|", flush=True
    )
    for name in PEAKS:  # first, since a child starts from its parent's mark
        subprocess.run([sys.executable, "-m", "benchmarks.analyses", name], check=True)
    print(f"\n{ratios().to_markdown(floatfmt='.3g')}")


if __name__ == "__main__":
    peak(sys.argv[1]) if sys.argv[1:] else main()
