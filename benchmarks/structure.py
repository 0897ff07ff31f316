"""Time what weights cost a sweep, and `leaderboard` and `contributions` beside a sweep of 2,000 ensembles."""

from functools import partial

import numpy as np
import pandas as pd

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

MODELS, EXAMPLES, CLASSES, ENSEMBLES, MEMBERS = 137, 10_000, 10, 2_000, 20


def measure() -> dict[str, float]:
    logits, labels = baselines.zoo(MODELS, EXAMPLES, CLASSES)
    plain, weighted, grouped = (ed.LogitStore.from_arrays(logits, labels) for _ in range(3))
    rng, ensembles = np.random.default_rng(0), baselines.members(MODELS, ENSEMBLES)
    weighted.annotate("test", sample_weight=rng.lognormal(size=EXAMPLES))
    grouped.annotate("test", groups=rng.integers(50, size=EXAMPLES))
    calls = {
        "sweep": partial(ed.evaluate, plain, ensembles),
        "sweep with weights": partial(ed.evaluate, weighted, ensembles),
        "leaderboard": partial(ed.leaderboard, plain),
        "leaderboard by F1": partial(ed.leaderboard, plain, metric="f1"),
        "leaderboard by F1, 50 groups": partial(ed.leaderboard, grouped, metric="f1"),
        f"contributions of {MEMBERS}": partial(ed.contributions, plain, range(MEMBERS)),
    }
    for call in calls.values():
        call()
    return median_seconds(calls, rounds=7)


if __name__ == "__main__":
    print(f"{machine()}\n{MODELS} x {EXAMPLES:,} x {CLASSES}, {ENSEMBLES:,} ensembles of four\n")
    seconds = pd.Series(measure())
    print(
        pd.DataFrame({"seconds": seconds, "times the sweep": seconds / seconds["sweep"]}).to_markdown(
            floatfmt=".3g"
        )
    )
