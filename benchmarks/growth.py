"""How the cost of a sweep grows with each of its sizes, with its kind, and with threads."""

from functools import partial

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.sweep import ours
from benchmarks.timing import machine, median_seconds

BASE = {"examples": 5_000, "classes": 30, "members": 4, "ensembles": 500}
MODELS = 78


def job(examples: int, classes: int, members: int, ensembles: int) -> tuple[ed.LogitStore, np.ndarray]:
    store = ed.LogitStore.from_arrays(*baselines.zoo(MODELS, examples, classes))
    return store, baselines.members(MODELS, ensembles, members)


def relative(calls: dict, rounds: int = 3) -> pd.DataFrame:
    for call in calls.values():
        call()
    seconds = pd.Series(median_seconds(calls, rounds))
    return pd.DataFrame({"seconds": seconds, "times the first": seconds / seconds.iloc[0]})


def tenfold() -> pd.DataFrame:
    sizes = {"base": BASE} | {f"10 x {name}": BASE | {name: 10 * size} for name, size in BASE.items()}
    return relative({name: partial(ours, *job(**size)) for name, size in sizes.items()})


def kinds() -> pd.DataFrame:
    store, ensembles = job(examples=1_000, classes=1_000, members=4, ensembles=1_000)
    names, weights = store.models.index, [0.4, 0.3, 0.2, 0.1]
    weighted = {str(n): dict(zip(names[row], weights, strict=True)) for n, row in enumerate(ensembles)}
    return relative(
        {
            "evaluate": partial(ours, store, ensembles),
            "with weights": partial(ours, store, weighted),
            "16 members": partial(ours, store, baselines.members(MODELS, len(ensembles), 16)),
            "decompose": partial(ed.decompose, store, ensembles),
            "calibrate": partial(ed.calibrate, store, ensembles, fit="test", poolings=["logit", "prob"]),
        }
    )


def threads() -> pd.DataFrame:
    store, ensembles = (
        ed.LogitStore.from_arrays(*baselines.zoo(137, 10_000, 10)),
        baselines.members(137, 2_000),
    )
    calls = {f"n_jobs={count}": partial(ours, store, ensembles, n_jobs=count) for count in (2, 1)}
    np.testing.assert_array_equal(*(call() for call in calls.values()))
    return relative(calls, rounds=9)


def small_job() -> float:
    call = partial(ed.evaluate, ed.LogitStore.from_arrays(*baselines.zoo(5, 10_000, 10)))
    return relative({"small": call}, rounds=101)["seconds"].item()


if __name__ == "__main__":
    print(machine())
    titles = {
        f"{MODELS} models, {BASE}": tenfold,
        f"{MODELS} x 1,000 x 1,000, 1,000 ensembles": kinds,
        "137 x 10,000 x 10, 2,000 ensembles": threads,
    }
    for title, measure in titles.items():
        print(f"\n{title}\n\n{measure().to_markdown(floatfmt='.3g')}", flush=True)
    print(f"\nOne ensemble of 5 x 10,000 x 10, default metrics: {1000 * small_job():.1f} ms")
