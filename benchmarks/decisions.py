"""Time temperature fits, greedy selection and `compare`, each beside what it should be held against."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_softmax

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds
from ensemble_diag.analysis.temperatures import FitData
from ensemble_diag.blending.greedy import pooled_losses, search
from ensemble_diag.blending.problem import Limit
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import LOGIT
from ensemble_diag.store import split_data

MODELS, EXAMPLES, CLASSES, ENSEMBLES, STEPS = 137, 10_000, 10, 2_000, 25
BOTH = ["logit", "prob"]


def numpy_greedy(logits: np.ndarray, labels: np.ndarray) -> list[int]:
    """Logit pooling for NLL, with a running sum and all candidates in one array."""
    running, picks = np.zeros_like(logits[0]), []
    for step in range(STEPS):
        log_probs = log_softmax((running + logits) / np.float32(step + 1), -1)
        picks.append(int(log_probs[:, np.arange(len(labels)), labels].mean(1, dtype=float).argmax()))
        running += logits[picks[-1]]
    return picks


def numpy_greedy_probs(true_probs: np.ndarray) -> list[int]:
    """Prob pooling for NLL, from the (model, example) float32 probabilities of the true class."""
    running, picks = np.zeros_like(true_probs[0]), []
    for _ in range(STEPS):
        picks.append(int(np.log(running + true_probs).mean(1).argmax()))
        running += true_probs[picks[-1]]
    return picks


def measure() -> list[tuple[str, str, float, float]]:
    logits, labels = baselines.zoo(MODELS, EXAMPLES, CLASSES)
    store, ensembles = ed.LogitStore.from_arrays(logits, labels), baselines.members(MODELS, ENSEMBLES)
    few = ensembles[:8]
    data = FitData(split_data(store, "test"), labels, np.ones((1, EXAMPLES)), Resources.checked())
    losses, limit = partial(pooled_losses, data, LOGIT, np.array([0])), Limit(np.ones(MODELS))
    true_probs = np.exp(np.ascontiguousarray(log_softmax(logits, -1)[:, np.arange(EXAMPLES), labels]))
    calls = {
        "calibrate": lambda: ed.calibrate(store, ensembles, fit="test", poolings=BOTH, metrics="nll"),
        "scipy": lambda: list(baselines.scipy_temperature(logits, labels, few)),
        "greedy": lambda: search(losses, np.ones((1, MODELS), bool), limit, STEPS),
        "numpy": lambda: numpy_greedy(logits, labels),
        "select": lambda: ed.select(store, method="greedy", steps=STEPS),
        "select prob": lambda: ed.select(store, method="greedy", poolings="prob", steps=STEPS),
        "numpy prob": lambda: numpy_greedy_probs(true_probs),
        "compare": lambda: ed.compare(store, ensembles, by=[]),
        "evaluate": lambda: ed.evaluate(store, ensembles),
    }
    first = {name: call() for name, call in calls.items()}
    np.testing.assert_allclose(
        first["calibrate"].temperature[: len(few)].values.ravel(), first["scipy"], rtol=1e-3
    )
    np.testing.assert_array_equal(first["greedy"][0][0], first["numpy"])

    seconds = median_seconds(calls, rounds=3)
    searches = 6  # One is on the whole split, and one leaves out each of five folds.
    return [
        ("calibrate", "SciPy's fit", seconds["calibrate"], seconds["scipy"] * ENSEMBLES / len(few)),
        (f"{STEPS} greedy steps", "NumPy's", seconds["greedy"], seconds["numpy"]),
        ("greedy select", f"{searches} of NumPy's", seconds["select"], searches * seconds["numpy"]),
        (
            "greedy select, prob pooling",
            f"{searches} of NumPy's on the true class",
            seconds["select prob"],
            searches * seconds["numpy prob"],
        ),
        ("compare, one group", "evaluate", seconds["compare"], seconds["evaluate"]),
    ]


if __name__ == "__main__":
    print(f"{machine('scipy')}\n{MODELS} x {EXAMPLES:,} x {CLASSES}, {ENSEMBLES:,} ensembles of four\n")
    table = pd.DataFrame(measure(), columns=["ours", "beside", "our seconds", "its seconds"])
    print(
        table.assign(ratio=table["its seconds"] / table["our seconds"]).to_markdown(
            index=False, floatfmt=".3g"
        )
    )
