"""`select` beside what AutoML systems ship, on rows that no blend saw.

Usage: python -m benchmarks.blending [FOLDER OF ZOOS].
ENSEMBLE_DIAG_DATA names the folder of real predictions.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn import metrics as sk

import ensemble_diag as ed
from benchmarks import blenders
from benchmarks.timing import machine

Half = tuple[np.ndarray, np.ndarray]
FOLDS = 5


def selected(probs: np.ndarray, labels: np.ndarray, **options: object) -> ed.Recipe:
    return ed.select(ed.LogitStore.from_arrays(probs, labels, kind="probs", label_base=0), **options)


def served(recipe: ed.Recipe) -> Callable[[np.ndarray], np.ndarray]:
    return lambda probs: recipe.apply({f"model{place}": own for place, own in enumerate(probs)})


def timed(call: Callable, *arguments: object, **options: object) -> tuple:
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def cost(labels: np.ndarray, probs: np.ndarray) -> float:
    """A missed positive costs 10, and a false alarm 1."""
    predicted = probs.argmax(1)
    return float(np.mean(10 * (predicted < labels) + (predicted > labels)))


def trial(fit: Half, test: Half) -> dict[tuple[str, str], float]:
    probs, labels = test
    reference, its_seconds = timed(blenders.greedy, *fit)
    recipe, seconds = timed(selected, *fit)
    blends = {
        "reference": reference,
        "best single model": blenders.best_single(*fit),
        "logistic regression": blenders.logistic_stack(*fit),
        "sketch": blenders.sketch(*fit),
        "greedy": served(selected(*fit, method="greedy")),
        "stack": served(recipe),
    }
    found = {("nll", name): blenders.nll(blend(probs), labels) for name, blend in blends.items()}
    found["other", "promise"] = recipe.scores["nll"]["recipe"] / found["nll", "stack"]
    found["other", "time"] = seconds / its_seconds / FOLDS
    scorers = {
        "balanced_accuracy": lambda q: sk.balanced_accuracy_score(labels, q.argmax(1)),
        "f1": lambda q: sk.f1_score(labels, q.argmax(1), average="macro"),
        "mcc": lambda q: sk.matthews_corrcoef(labels, q.argmax(1)),
    }
    if probs.shape[2] == 2:
        scorers["roc_auc"] = lambda q: sk.roc_auc_score(labels, q[:, 1])
        scorers["cost"] = lambda q: cost(labels, q)
    for name, score in scorers.items():
        found[name, "reference"] = score(reference(probs))
        metric = ed.Metric(cost, higher_is_better=False) if name == "cost" else name
        for method in ("greedy", "stack"):
            found[name, method] = score(served(selected(*fit, metric=metric, method=method))(probs))
    return found


def geometric_mean(ratios: pd.Series | pd.DataFrame) -> float | pd.Series:
    return np.exp(np.log(ratios).mean())


def tables(folder: Path) -> None:
    selected(*next(blenders.trials(folder))[1])  # so that no import is timed
    found = pd.DataFrame([pd.Series(trial(fit, test)) for _, fit, test in blenders.trials(folder)])
    ratios = found["nll"].drop(columns="reference").div(found["nll", "reference"], axis=0)
    columns = {
        "NLL": geometric_mean(ratios) - 1,
        "won": (ratios < 0.995).sum(),
        "lost": (ratios > 1.005).sum(),
    }
    table = pd.DataFrame(columns | {"worst": ratios.max() - 1})
    print(f"{len(found)} trials\n\n{table.to_markdown(floatfmt=('', '+.1%', 'g', 'g', '+.1%'))}\n")
    print(found.drop(columns=["nll", "other"], level=0).mean().unstack().to_markdown(floatfmt=".4f"))
    promise, seconds = found["other", "promise"], found["other", "time"]
    print(f"\nPromised NLL over that reached: {geometric_mean(promise) - 1:+.1%}")
    print(
        f"Time for each fold over the reference's fit: median {seconds.median():.1f}, most "
        f"{seconds.max():.1f}\n"
    )


def networks(data: Path) -> None:
    folder = data / "cifar10-resnet18" / "test"
    probs = softmax(np.array([np.load(path) for path in sorted(folder.glob("resnet18-*.npy"))], float), -1)
    labels, rng, demo = np.load(folder / "labels.npy"), np.random.default_rng(0), ed.demo_store()
    cuts = {
        f"ResNet-18s, {size:,} rows": [
            [(probs[:, rows], labels[rows]) for rows in np.split(rng.permutation(len(labels)), [size])]
            for _ in range(count)
        ]
        for size, count in ((500, 30), (5_000, 5))
    }
    splits = [demo.to_xarray(split) for split in ("val", "test")]
    cuts["demo zoo"] = [
        [(softmax(each["logits"].values.astype(float), -1), each["labels"].values) for each in splits]
    ]
    makers = {
        "reference": blenders.greedy,
        "plain average": lambda *fit: blenders.with_temperature(lambda new: new.mean(0), *fit),
        "stack": lambda *fit: served(selected(*fit)),
    }
    table = {
        name: {
            blend: np.mean([blenders.nll(make(*fit)(new), truth) for fit, (new, truth) in own])
            for blend, make in makers.items()
        }
        for name, own in cuts.items()
    }
    print(pd.DataFrame(table).T.to_markdown(floatfmt=".4f"))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # of exact zeros
    print(machine("scikit-learn"), end="\n\n")
    data = Path(os.environ["ENSEMBLE_DIAG_DATA"])
    tables(Path(*sys.argv[1:2] or [data / "tabular-zoos"]))
    if not sys.argv[1:]:
        networks(data)
