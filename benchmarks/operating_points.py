"""Whether decision thresholds meet their targets, and what `estimate_prior` gains and loses.

Name the parts to run, of cuts, folds, published and batches. All need ENSEMBLE_DIAG_DATA.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks.cascades import resnets, store_of

TARGETS = {"recall": 0.9, "precision": 0.8, "false_positive_rate": 0.01}
CAT = 3


def by_name(scores: np.ndarray) -> dict[str, np.ndarray]:
    return {str(number): model for number, model in enumerate(scores)}


def rates(flagged: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    return {
        "recall": flagged[positive].mean(),
        "precision": positive[flagged].mean(),
        "false_positive_rate": flagged[~positive].mean(),
    }


def is_missed(target: str, rate: np.ndarray | float) -> np.ndarray:
    return (np.greater if target == "false_positive_rate" else np.less)(rate, TARGETS[target])


def read_off_the_curve(scores: np.ndarray, positive: np.ndarray, target: str) -> float:
    """Return the usual threshold, which just meets the target on the held-out examples themselves."""
    order = np.argsort(-scores)
    true, false = np.cumsum(positive[order]), np.cumsum(~positive[order])
    curves = {"recall": true / true[-1], "precision": true / (true + false)}
    met = np.flatnonzero(~is_missed(target, curves.get(target, false / false[-1])))
    return float(scores[order][met[0 if target == "recall" else -1]])


def cuts(data: Path, count: int = 200, cuts_per_blend: int = 20) -> pd.DataFrame:
    """Tell cats from the rest with the ResNet-18s: select on 2,500 examples, and fit a threshold on 2,500.

    The second 2,500 are drawn with replacement from the 7,500 that the blend did not see. A rate on those
    7,500 is therefore the exact rate of which the guarantee speaks, free of sampling error.
    """
    (logits, labels), rng, rows = resnets(data), np.random.default_rng(0), []
    cat, positive = softmax(logits.astype(float), axis=2)[..., CAT], labels == CAT
    for cut in range(count):
        if cut % cuts_per_blend == 0:
            val, rest = np.split(rng.permutation(len(labels)), [2_500])
            recipe = ed.select(store_of(cat, positive, "probs", val=val))
            blended = recipe.apply(by_name(cat))[:, 1]
        held = rng.choice(rest, 2_500)
        store = store_of(cat, positive, "probs", test=held)
        for target, level in TARGETS.items():
            fitted = recipe.with_threshold(store, fit="test", **{target: level})
            flagged = {
                "with_threshold": fitted.predict(by_name(cat[:, rest])),
                "read off the curve": blended[rest]
                >= read_off_the_curve(blended[held], positive[held], target),
            }
            for method, own in flagged.items():
                found = rates(own, positive[rest])
                rows.append(
                    {"target": target, "method": method, "missed": is_missed(target, found[target])} | found
                )
    return pd.DataFrame(rows).groupby(["target", "method"], sort=False).mean()


def folds(data: Path, count: int = 20) -> pd.DataFrame:
    """Fit a recall of 0.9 on out-of-fold predictions, and serve the mean of the fold models on a test set.

    The guarantee does not cover this change of models. Each table's test set is fixed, so its own sampling
    error does not average out over the cuts.
    """
    rows = []
    for path in sorted((data / "strong-zoos").glob("*.npz")):
        with np.load(path) as zoo:
            out_of_fold, labels, test, truth = (
                zoo[key] for key in ("val", "val_labels", "test", "test_labels")
            )
        if out_of_fold.shape[2] > 2:
            continue
        rng = np.random.default_rng(0)
        val, rest = np.array_split(rng.permutation(len(labels)), 2)
        recipe = ed.select(store_of(out_of_fold, labels, "probs", val=val))
        for _ in range(count):
            store = store_of(out_of_fold, labels, "probs", test=rng.choice(rest, len(rest)))
            flagged = recipe.with_threshold(store, recall=0.9, fit="test").predict(by_name(test)) == 1
            rows.append({"table": path.stem, "test positives": truth.sum()} | rates(flagged, truth == 1))
    return pd.DataFrame(rows).groupby("table").mean()


def label_shift(data: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    folder = data / "as-published" / "label-shift"
    scores, labels = (np.loadtxt(folder / f"demo_{split}_{what}.txt.gz") for what in ("preds", "labels"))
    return scores[None], labels.astype(int)


def plain_em(probabilities: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Return the predictions of EM as it is usually written, with no recalibration and no shrinkage."""
    mix = source
    for _ in range(200):
        moved = probabilities * mix / source
        mix = (moved / moved.sum(axis=1, keepdims=True)).mean(axis=0)
    return moved.argmax(axis=1)


def accuracies(recipe: ed.Recipe, scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    given = by_name(scores)
    predictions = {
        "recipe": recipe.predict(given),
        "estimate_prior": recipe.with_prior(recipe.estimate_prior(given)).predict(given),
        "plain EM": plain_em(recipe.apply(given), np.array(recipe.class_mix)),
        "true mix": recipe.with_prior(np.bincount(labels, minlength=10)).predict(given),
    }
    return {name: np.mean(predicted == labels) for name, predicted in predictions.items()}


def published(data: Path) -> pd.DataFrame:
    """Select on a network's validation set, and adapt to its published shifted sample without the labels."""
    (scores, labels), (new, truth) = label_shift(data, "valid"), label_shift(data, "shifted_test")
    recipe = ed.select(store_of(scores, labels, "probs", val=np.arange(len(labels))))
    found = {"network": np.mean(new[0].argmax(axis=1) == truth)} | accuracies(recipe, new, truth)
    return pd.DataFrame({"accuracy": found})


def batches(data: Path, count: int = 200, batches_per_blend: int = 40) -> pd.DataFrame:
    """Select on half of that validation set, and give the change in accuracy, in points, on other batches.

    A shifted batch has a class mix that is drawn uniformly from all mixes.
    """
    (scores, labels), rng, rows = label_shift(data, "valid"), np.random.default_rng(0), []

    def drawn(rest: np.ndarray) -> Iterator[tuple[bool, int, np.ndarray]]:
        for size in (20, 100, 1_000):
            weights = (rng.dirichlet(np.ones(10)) / np.bincount(labels[rest]))[labels[rest]]
            yield False, size, rng.choice(rest, size)
            yield True, size, rng.choice(rest, size, p=weights)

    for number in range(count):
        if number % batches_per_blend == 0:
            val, rest = np.split(rng.permutation(len(labels)), 2)
            recipe = ed.select(store_of(scores, labels, "probs", val=val))
        for shifted, size, batch in drawn(rest):
            found = pd.Series(accuracies(recipe, scores[:, batch], labels[batch]))
            rows.append(
                {"shifted": shifted, "size": size} | dict(100 * (found.drop("recipe") - found["recipe"]))
            )
    return pd.DataFrame(rows).groupby(["shifted", "size"]).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data = os.environ.get("ENSEMBLE_DIAG_DATA")
    parts = {"cuts": cuts, "folds": folds, "published": published, "batches": batches}
    for name in sys.argv[1:] or parts:
        table = parts[name](Path(data)).to_markdown(floatfmt=".4f") if data else "needs ENSEMBLE_DIAG_DATA"
        print(f"\n{name}\n\n{table}")
