"""Do intervals hold with groups, weights and seeds, and does the leaderboard name false losers?

Usage: python -m benchmarks.intervals [--trials 1000]

Each trial draws a new test set, and where the row says so new models. The truth comes from scikit-learn.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn import metrics as sk

import ensemble_diag as ed

METRICS = ["accuracy", "nll", "f1", "roc_auc", "cal_roc_auc"]


@dataclass(frozen=True)
class Setting:
    """Two classes. Each model has a skill of its own on each group, as on each speaker."""

    groups: int = 0
    sizes: tuple[int, int] = (30, 200)  # of a group, evenly on a log scale
    examples: int = 1_500  # without groups
    weighted: bool = False
    ensembles: tuple[tuple[int, ...], ...] = ()  # of new models in each trial; without them, two fixed models

    @property
    def models(self) -> int:
        return 1 + max(map(max, self.ensembles)) if self.ensembles else 2


FOURS = tuple(combinations(range(5), 4))
SETTINGS = {
    "independent examples": Setting(),
    "5 groups": Setting(groups=5),
    "12 groups": Setting(groups=12),
    "200 groups": Setting(groups=200, sizes=(2, 100)),
    "weights": Setting(weighted=True),
    "12 groups and weights": Setting(groups=12, weighted=True),
    "6 disjoint ensembles of 3": Setting(ensembles=tuple(map(tuple, np.arange(18).reshape(6, 3).tolist()))),
    "12 groups, and 4 of 5 seeds": Setting(groups=12, ensembles=FOURS),
}


def draw(rng: np.random.Generator, setting: Setting, noises: np.ndarray) -> tuple[np.ndarray, dict]:
    """Margins (model, example), and the labels with what `annotate` takes."""
    sizes = np.exp(rng.uniform(*np.log(setting.sizes), setting.groups)).round().astype(int)
    groups = np.repeat(np.arange(setting.groups), sizes) if setting.groups else np.arange(setting.examples)
    count = groups[-1] + 1
    labels = (rng.random(len(groups)) < rng.beta(4, 6, count)[groups]).astype(int)
    skill = (rng.lognormal(0, 0.2, count) * rng.lognormal(0, 0.3, (len(noises), count)))[:, groups]
    shared = rng.normal(size=len(groups))
    margins = 1.5 * (skill * (2 * labels - 1) + 0.7 * shared + noises[:, None] * rng.normal(size=skill.shape))
    columns = {"groups": groups} if setting.groups else {}
    if setting.weighted:  # hard examples weigh more
        columns["sample_weight"] = rng.lognormal(0.3 * np.abs(shared), 0.8)
    return margins, columns | {"labels": labels}


def noises_of(rng: np.random.Generator, setting: Setting) -> np.ndarray:
    return 0.8 * rng.lognormal(0, 0.2, setting.models) if setting.ensembles else np.array([0.7, 0.8])


def scores(
    margins: np.ndarray, labels: np.ndarray, sample_weight: np.ndarray | None = None, **_: object
) -> np.ndarray:
    right, options = (margins > 0) == labels, {"sample_weight": sample_weight}
    return np.array(
        [
            np.average(right, weights=sample_weight),
            np.average(np.logaddexp(0, margins * (1 - 2 * labels)), weights=sample_weight),
            sk.f1_score(labels, margins > 0, average="macro", **options),
            sk.roc_auc_score(labels, margins, **options),
            sk.roc_auc_score(right, np.abs(margins), **options),
        ]
    )


def truth(rng: np.random.Generator, setting: Setting, rounds: int) -> np.ndarray:
    """The first model minus the second; or with ensembles, one of them minus its members."""
    large = replace(setting, groups=setting.groups and 600, examples=40_000)
    found = []
    for _ in range(rounds * (8 if setting.ensembles else 1)):
        size = len(setting.ensembles[0]) if setting.ensembles else 2
        margins, columns = draw(rng, large, noises_of(rng, setting)[:size])
        alone = [scores(own, **columns) for own in margins]
        found.append(
            scores(margins.mean(0), **columns) - np.mean(alone, 0)
            if setting.ensembles
            else alone[0] - alone[1]
        )
    return np.mean(found, 0)


def store_of(
    margins: np.ndarray, labels: np.ndarray, meta: dict | None = None, **columns: np.ndarray
) -> ed.LogitStore:
    store = ed.LogitStore.from_arrays(np.stack([0 * margins, margins], -1), labels, kind="logits", meta=meta)
    if columns:
        store.annotate("test", **columns)
    return store


def coverage(setting: Setting, trials: int, truth_rounds: int = 50) -> dict[str, float]:
    rng = np.random.default_rng(0)
    target, covered = truth(rng, setting, truth_rounds), np.zeros(len(METRICS))
    options = {"by": [], "baseline": "single"} if setting.ensembles else {"baseline": [1]}
    for _ in range(trials):
        margins, columns = draw(rng, setting, noises_of(rng, setting))
        ensembles = setting.ensembles or [[0]]
        found = ed.compare(store_of(margins, **columns), ensembles, metrics=METRICS, n_jobs=1, **options)
        covered += (found["ci_low"].values[0, 0] <= target) & (target <= found["ci_high"].values[0, 0])
    return dict(zip(METRICS, covered / trials, strict=True))


def losers(trials: int, spread: float, handicap: float = 1) -> dict[str, float]:
    """Six families of four seeds. How often some family is called worse, or the handicapped last one is."""
    rng, families = np.random.default_rng(0), np.repeat(list("abcdef"), 4)
    meta, called = {"family": families, "seed": np.tile(range(4), 6)}, dict.fromkeys(["accuracy", "nll"], 0.0)
    for _ in range(trials):
        noises = 0.8 * rng.lognormal(0, spread, 24) * np.where(families == "f", handicap, 1)
        margins, columns = draw(rng, Setting(), noises)
        store = store_of(margins, meta=meta, **columns)
        for metric in called:
            worse = ~ed.leaderboard(store, by="family", metric=metric, n_jobs=1)["tied"].values[0]
            called[metric] += (worse.any() if handicap == 1 else worse[-1]) / trials
    return called


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000)
    parser.add_argument("--only", default="", help="Run the rows whose names hold this text.")
    trials, only = parser.parse_args().trials, parser.parse_args().only
    boards = {
        "equal, seeds alike": (0.0,),
        "equal, seeds 5% apart": (0.05,),
        "equal, seeds 20% apart": (0.2,),
    }
    boards["one with 50% more noise, seeds 5% apart"] = (0.05, 1.5)
    with ProcessPoolExecutor(initializer=warnings.simplefilter, initargs=["error"]) as pool:
        covered = {
            name: pool.submit(coverage, setting, trials) for name, setting in SETTINGS.items() if only in name
        }
        called = {
            name: pool.submit(losers, trials, *options) for name, options in boards.items() if only in name
        }
        for runs in (covered, called):
            print(
                pd.DataFrame({name: run.result() for name, run in runs.items()}).T.to_markdown(
                    floatfmt=".1%"
                ),
                "\n",
            )


if __name__ == "__main__":
    main()
