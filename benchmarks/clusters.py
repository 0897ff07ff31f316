"""Do intervals hold when rows are clustered but no groups are set, and do independent rows lose nothing?

Usage: python -m benchmarks.clusters [--trials 400] [--models 2] [--only TEXT]

The models are equally good on average over sites, so the true difference between two of them is zero. Each
trial draws new sites. The coverage of `compare` is shown beside that of an interval over independent rows.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import ensemble_diag as ed

METRICS = ["accuracy", "nll", "roc_auc"]
ROWS = 3_000


class Data(NamedTuple):
    log_odds: np.ndarray  # (model, row)
    labels: np.ndarray
    columns: dict[str, np.ndarray]

    def take(self, rows: np.ndarray) -> "Data":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Data(self.log_odds[:, rows], self.labels[rows], columns)

    def store(self, **columns: np.ndarray) -> ed.LogitStore:
        logits = np.stack([np.zeros_like(self.log_odds), self.log_odds], -1)
        store = ed.LogitStore.from_arrays(logits, self.labels, kind="logits")
        if columns := self.columns | columns:
            store.annotate("test", **columns)
        return store


def with_skill(rng: np.random.Generator, skill: np.ndarray, **columns: np.ndarray) -> Data:
    """Draw two classes, the rarer one harder, for models that have this (model, row) skill."""
    labels = (rng.random(skill.shape[1]) < 0.4).astype(int)
    noise = 0.7 * rng.normal(size=len(labels)) + 0.7 * rng.normal(size=skill.shape)
    return Data(1.5 * (skill * (2 * labels - 1) + noise - 0.3), labels, columns)


def sites(rng: np.random.Generator, models: int, count: int, column: str | None = None) -> Data:
    """Sites of unequal size, on which each model has its own skill. With a column, the rows are shuffled."""
    shares = np.exp(rng.uniform(0, np.log(5), count))
    site = np.repeat(np.arange(count), np.ceil(ROWS * shares / shares.sum()).astype(int))
    skill = (rng.lognormal(0, 0.2, count) * rng.lognormal(0, 0.3, (models, count)))[:, site]
    if column is None:
        return with_skill(rng, skill)
    data = with_skill(rng, skill, **{column: site % 5 if column == "folds" else site})
    return data.take(rng.permutation(len(site)))


def drift(rng: np.random.Generator, models: int, memory: int) -> Data:
    """Each model's skill is an autoregressive process whose correlation falls by e in `memory` rows."""
    kept = np.exp(-1 / memory)
    steps = rng.normal(size=(models, ROWS + 5 * memory))
    return with_skill(rng, np.exp(0.3 * lfilter([np.sqrt(1 - kept**2)], [1, -kept], steps)[:, -ROWS:]))


def independent(rng: np.random.Generator, models: int) -> Data:
    return with_skill(rng, np.ones((models, ROWS)))


def sorted_by(
    rng: np.random.Generator, models: int, key: Callable[[Data], Any], base: Any = independent
) -> Data:
    data = base(rng, models)
    return data.take(np.argsort(key(data), kind="stable"))


def annotated(rng: np.random.Generator, models: int, column: Callable[[Data], np.ndarray]) -> Data:
    data = independent(rng, models)
    return data._replace(columns={"kind": column(data)})


def irrelevant(rng: np.random.Generator, models: int) -> Data:
    counts = {"sex": 2, "folds": 5, "site": 12, "age": 60, "patient": 1_000}
    columns = {name: rng.integers(count, size=ROWS) for name, count in counts.items()}
    return independent(rng, models)._replace(columns=columns)


def graded(rng: np.random.Generator, models: int, grades: Any, in_order: bool = False) -> Data:
    """An attribute that makes examples harder for every model."""
    grade = rng.integers(len(grades), size=ROWS)
    grade = np.sort(grade) if in_order else grade
    skill = np.tile(np.linspace(1.6, 0.4, len(grades))[grade], (models, 1))
    return with_skill(rng, skill, kind=np.asarray(grades)[grade])


def margins(data: Data) -> np.ndarray:
    return data.log_odds * (2 * data.labels - 1)


def bins(values: np.ndarray, count: int) -> np.ndarray:
    return np.array([f"bin {number}" for number in pd.qcut(values, count, labels=False)])


Scenario = Callable[[np.random.Generator, int], Data]
CLUSTERED: dict[str, Scenario] = {
    **{f"{count} sites in order": partial(sites, count=count) for count in (6, 12, 50, 300)},
    "12 sites, sorted by label": partial(
        sorted_by, key=lambda data: data.labels, base=partial(sites, count=12)
    ),
    "fast drift": partial(drift, memory=30),
    "slow drift": partial(drift, memory=200),
    "20 sites in 5 own folds, shuffled": partial(sites, count=20, column="folds"),
    "12 sites in a column, shuffled": partial(sites, count=12, column="site"),
    "12 sites in a column of another name": partial(sites, count=12, column="origin"),
}
INDEPENDENT: dict[str, Scenario] = {
    "shuffled": independent,
    "sorted by label": partial(sorted_by, key=lambda data: data.labels),
    "sorted by a model's score": partial(sorted_by, key=lambda data: data.log_odds[1]),
    "sorted by a model's confidence": partial(sorted_by, key=lambda data: -np.abs(data.log_odds[0])),
    "sorted by the mean loss": partial(sorted_by, key=lambda data: np.logaddexp(0, -margins(data)).mean(0)),
    "sorted by label, then score": partial(sorted_by, key=lambda data: 99 * data.labels - data.log_odds[0]),
    "five irrelevant columns": irrelevant,
    "an attribute of three values": partial(graded, grades=list("abc")),
    "sorted by an attribute": partial(graded, grades=list("ab"), in_order=True),
    "a difficulty of five grades, as text": partial(graded, grades=list("caebd")),
    "a difficulty from 1 to 50": partial(graded, grades=range(1, 51)),
    "bins of a model's confidence": partial(annotated, column=lambda data: bins(abs(data.log_odds[0]), 5)),
    "bins of the mean margin": partial(annotated, column=lambda data: bins(margins(data).mean(0), 10)),
    "a model's kind of error": partial(
        annotated, column=lambda data: 2 * data.labels + (data.log_odds[0] > 0)
    ),
}


def simulate(scenario: Scenario, trials: int, models: int = 2, metrics: Any = METRICS) -> dict[str, float]:
    """Return how often clusters are found, the coverage of each metric, and that of the NLL over rows."""
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        data = scenario(rng, models)
        result = ed.compare(data.store(), [[0]], baseline=[1], metrics=metrics, n_jobs=1)
        covered = (result["ci_low"].values[0, 0] <= 0) & (result["ci_high"].values[0, 0] >= 0)
        gaps = np.subtract(*np.logaddexp(0, -margins(data)[:2]))
        by_row = abs(gaps.mean()) <= 1.96 * gaps.std() / np.sqrt(len(gaps))
        found.append(["clusters" in result.attrs, *covered, by_row])
    return dict(zip(["clusters found", *metrics, "nll, by row"], np.mean(found, 0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--models", type=int, default=2, help="The number of models in the store.")
    parser.add_argument("--only", default="", help="Run the rows whose names hold this text.")
    options = parser.parse_args()
    rows = {
        name: simulate(scenario, options.trials, options.models)
        for name, scenario in (CLUSTERED | INDEPENDENT).items()
        if options.only in name
    }
    print(pd.DataFrame(rows).T.to_markdown(floatfmt=".1%"))


if __name__ == "__main__":
    main()
