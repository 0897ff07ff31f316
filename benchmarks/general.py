"""Time users' own functions, on the general path, beside the loop that they would write."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax
from sklearn.metrics import matthews_corrcoef

import ensemble_diag as ed
from benchmarks import baselines
from benchmarks.timing import machine, median_seconds

SHAPES = [(137, 10_000, 10, 200), (40, 10_000, 2, 200), (20, 2_000, 1_000, 20)]
BY_HAND = {
    "logit": lambda logits: softmax(logits.mean(0), -1),
    "prob": lambda logits: softmax(logits, -1).mean(0),
    "max": lambda logits: softmax(log_softmax(logits, -1).max(0), -1),
}
POOLINGS = {"logit": "logit", "prob": "prob", "max": ed.Pooling(lambda logs, _: logs.max(0), name="max")}


def cost(labels: np.ndarray, probs: np.ndarray) -> float:
    """So cheap that the time is all ours."""
    return np.abs(probs.argmax(1) - labels).mean()


def mcc(labels: np.ndarray, probs: np.ndarray) -> float:
    return matthews_corrcoef(labels, probs.argmax(1))


def loop(
    function: Callable, pooling: str, logits: np.ndarray, labels: np.ndarray, ensembles: np.ndarray
) -> list:
    return [function(labels, BY_HAND[pooling](logits[members])) for members in ensembles]


def measure(models: int, examples: int, classes: int, count: int) -> dict[str, float]:
    logits, labels = baselines.zoo(models, examples, classes)
    store, ensembles = ed.LogitStore.from_arrays(logits, labels), baselines.members(models, count)
    ratios = {}
    for function, pooling in ((cost, "logit"), (cost, "prob"), (cost, "max"), (mcc, "prob")):
        metric = ed.Metric(function, higher_is_better=False, name="own")
        ours = partial(ed.evaluate, store, ensembles, metrics=metric, poolings=POOLINGS[pooling])
        theirs = partial(loop, function, pooling, logits, labels, ensembles)
        np.testing.assert_allclose(ours()["own"].values.ravel(), theirs(), rtol=1e-2)
        seconds = median_seconds({"ours": ours, "loop": theirs}, rounds=3)
        ratios[f"{function.__name__}, {pooling}"] = seconds["ours"] / seconds["loop"]
    sweep = partial(ed.evaluate, store, baselines.members(models, 10 * count), poolings="prob")
    calls = {name: partial(sweep, metrics=name) for name in ("accuracy", "quadratic_kappa")}
    calls["accuracy"]()
    seconds = median_seconds(calls)
    return ratios | {"quadratic_kappa over accuracy": seconds["quadratic_kappa"] / seconds["accuracy"]}


if __name__ == "__main__":
    print(f"{machine('scipy')}\n\nOur time over the loop's:\n")
    table = pd.DataFrame({"{} x {:,} x {:,}".format(*shape): measure(*shape) for shape in SHAPES}).T
    print(table.to_markdown(floatfmt=".2f"))
