"""How often the 95% interval of `compare` covers the true difference: python -m benchmarks.coverage

Each trial trains new made-up models and draws a new test set. The truth comes from plain NumPy.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from scipy.special import softmax

import ensemble_diag as ed

CLASSES, EXAMPLES = 5, 2_000
DESIGNS = ((4, 5), (3, 10))  # ensemble size, models
METRICS = ["accuracy", "nll", "brier"]


def draw(
    rng: np.random.Generator, models: int, examples: int, spread: float, *, retrained: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Logits and labels. A seed sets a model's sharpness, noise and liking for each class.

    `spread` scales how much seeds differ. With `retrained`, every example meets new models, so that a mean
    over examples is one over seeds too.
    """
    labels = rng.integers(CLASSES, size=examples)
    common = rng.normal(size=(examples, CLASSES))
    common[np.arange(examples), labels] += rng.gamma(2, 1.5, examples)
    seeds = (models, examples if retrained else 1)
    sharpness = rng.lognormal(0.3, 0.1 * spread, (*seeds, 1))
    noise = rng.lognormal(0, 0.1 * spread, (*seeds, 1))
    liking = rng.normal(0, 0.3 * spread, (*seeds, CLASSES))
    return sharpness * (common + liking + noise * rng.normal(size=(models, examples, CLASSES))), labels


def true_difference(rng: np.random.Generator, size: int, examples: int, spread: float) -> np.ndarray:
    """Logit minus prob for each metric, over new models and new examples."""
    parts = []
    for _ in range(examples // 50_000):
        logits, labels = draw(rng, size, 50_000, spread, retrained=True)
        logit, prob = softmax(logits.mean(0), -1), softmax(logits, -1).mean(0)
        parts.append(_metrics(logit, labels) - _metrics(prob, labels))
    return np.mean(parts, 0)


def _metrics(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    true = probs[np.arange(len(labels)), labels]
    return np.mean([probs.argmax(-1) == labels, -np.log(true), (probs**2).sum(-1) - 2 * true + 1], axis=1)


def coverage(size: int, models: int, trials: int, truth_examples: int, spread: float = 1) -> pd.DataFrame:
    """By metric: the true difference, and the share of the trials whose interval held it."""
    rng = np.random.default_rng(0)
    truth, covered = true_difference(rng, size, truth_examples, spread), np.zeros(len(METRICS))
    for _ in range(trials):
        store = ed.LogitStore.from_arrays(*draw(rng, models, EXAMPLES, spread), kind="logits")
        found = ed.compare(store, ed.ensembles.subsets(store, size), by=[], metrics=METRICS, n_jobs=1)
        covered += (found["ci_low"].values[0, 0] <= truth) & (truth <= found["ci_high"].values[0, 0])
    return pd.DataFrame({"truth": truth, "coverage": covered / trials}, index=METRICS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000)
    trials = parser.parse_args().trials
    with ProcessPoolExecutor(len(DESIGNS)) as pool:
        runs = [pool.submit(coverage, *design, trials, truth_examples=2_000_000) for design in DESIGNS]
        for (size, models), run in zip(DESIGNS, runs, strict=True):
            print(f"{size} of {models} models, {trials:,} trials\n{run.result().round(5)}\n")


if __name__ == "__main__":
    main()
