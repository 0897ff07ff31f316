"""`select` beside other blenders, on rows that none of them saw.

Usage: python -m benchmarks.blending. ENSEMBLE_DIAG_DATA names the folder of real predictions, and
`autogluon.core` must be installed.
"""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn import metrics as sk

import ensemble_diag as ed
from benchmarks import blenders
from benchmarks.timing import machine

Rows = tuple[np.ndarray, np.ndarray]  # (model, example, class) probabilities, and labels
Trial = tuple[Rows, Rows]  # the rows to fit on, and those to score on
TIE = 0.005  # A trial is won or lost if the NLLs differ by more than this fraction.
FEW_ROWS = 300


def selected(probs: np.ndarray, labels: np.ndarray, **options: Any) -> ed.Recipe:
    return ed.select(ed.LogitStore.from_arrays(probs, labels, kind="probs", label_base=0), **options)


def served(recipe: ed.Recipe, probs: np.ndarray) -> np.ndarray:
    return recipe.apply({f"model{place}": own for place, own in enumerate(probs)})


def ours(probs: np.ndarray, labels: np.ndarray, **options: Any) -> blenders.Blend:
    return partial(served, selected(probs, labels, **options))


RIVALS = {
    "greedy selection": blenders.greedy,
    "AutoGluon": blenders.autogluon,
    "logistic regression": blenders.logistic_regression,
    "plain average": blenders.plain_average,
}
SCORERS = {
    "balanced_accuracy": lambda labels, probs: sk.balanced_accuracy_score(labels, probs.argmax(1)),
    "f1": lambda labels, probs: sk.f1_score(labels, probs.argmax(1), average="macro"),
    "mcc": lambda labels, probs: sk.matthews_corrcoef(labels, probs.argmax(1)),
    "roc_auc": lambda labels, probs: sk.roc_auc_score(labels, probs[:, 1]),
}


def zoo_trials(folder: Path, *, both_ways: bool) -> Iterator[Trial]:
    """Fit on each zoo's `val` and score on its `test`, and perhaps also the other way round."""
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as zoo:
            val, test = (
                (zoo[name].astype(float), zoo[f"{name}_labels"].astype(int)) for name in ("val", "test")
            )
        yield val, test
        if both_ways:
            yield test, val


def with_few_rows(trials: list[Trial]) -> Iterator[Trial]:
    """Fit on a random sample, wherever the split is larger and the sample has five rows of each class."""
    rng = np.random.default_rng(0)
    for (probs, labels), test in trials:
        rows = np.sort(rng.permutation(len(labels))[:FEW_ROWS])
        if len(labels) > FEW_ROWS and np.bincount(labels[rows], minlength=probs.shape[2]).min() >= 5:
            yield (probs[:, rows], labels[rows]), test


def network_trials(folder: Path) -> Iterator[Trial]:
    """Cut the predictions of five ResNet-18s at random, eight times at 500 rows and four times at 5,000."""
    probs = softmax(np.array([np.load(path) for path in sorted(folder.glob("resnet18-*.npy"))], float), -1)
    labels, rng = np.load(folder / "labels.npy"), np.random.default_rng(0)
    for size in [500] * 8 + [5_000] * 4:
        fit, test = np.split(rng.permutation(len(labels)), [size])
        yield (probs[:, fit], labels[fit]), (probs[:, test], labels[test])


def losses(fit: Rows, test: Rows) -> dict[str, float]:
    (probs, labels), recipe = test, selected(*fit)
    found = {name: blenders.nll(rival(*fit)(probs), labels) for name, rival in RIVALS.items()}
    found["select"], found["promised"] = (
        blenders.nll(served(recipe, probs), labels),
        recipe.scores["nll"].iloc[0],
    )
    return found | {"share of models": len(recipe.members) / len(probs)}


def summarised(ratios: pd.Series) -> dict[str, str | int]:
    return {
        "median": f"{ratios.median() - 1:+.1%}",
        "mean": f"{np.exp(np.log(ratios).mean()) - 1:+.1%}",
        "wins": (ratios < 1 - TIE).sum(),
        "losses": (ratios > 1 + TIE).sum(),
        "worst": f"{ratios.max() - 1:+.1%}",
    }


def gains_in_other_metrics(fit: Rows, test: Rows) -> dict[str, float]:
    """Select for each metric, and return the points gained over greedy selection, which is fitted for NLL."""
    probs, labels = test
    reference = blenders.greedy(*fit)(probs)
    return {
        name: 100 * (score(labels, ours(*fit, metric=name)(probs)) - score(labels, reference))
        for name, score in SCORERS.items()
        if name != "roc_auc" or probs.shape[2] == 2
    }


def main(data: Path) -> None:
    strong = list(zoo_trials(data / "strong-zoos", both_ways=False))  # Their `test` is not out of fold.
    tabular = list(zoo_trials(data / "tabular-zoos", both_ways=True))
    kinds = {
        "strong zoos": strong,
        "diverse models": tabular,
        f"both, on {FEW_ROWS} rows": list(with_few_rows(strong + tabular)),
        "five ResNet-18s": list(network_trials(data / "cifar10-resnet18" / "test")),
    }
    for kind, trials in kinds.items():
        found = pd.DataFrame([losses(*trial) for trial in trials])
        table = pd.DataFrame({name: summarised(found["select"] / found[name]) for name in RIVALS}).T
        print(f"\n{kind}, {len(trials)} trials: the NLL of select against\n\n{table.to_markdown()}\n")
        print(f"Median NLL over that promised: {(found['select'] / found['promised']).median() - 1:+.1%}")
        print(f"Median share of the models kept: {found['share of models'].median():.0%}", flush=True)
    for kind in list(kinds)[:2]:
        gains = pd.DataFrame([gains_in_other_metrics(*trial) for trial in kinds[kind]])
        table = gains.agg(["median", "mean", "min"]).to_markdown(floatfmt="+.2f")
        print(f"\n{kind}: points gained over greedy selection\n\n{table}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # These are about exact zeros, and scikit-learn's iteration limit.
    print(machine("scikit-learn", "autogluon.core"))
    main(Path(os.environ["ENSEMBLE_DIAG_DATA"]))
