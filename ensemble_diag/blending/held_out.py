"""Predict and score each example with the blend that was fitted without it.

`CrossFitted` presents those predictions as one more model of the split, so the engine scores them with the
same metrics and intervals as any other model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag.analysis.inference import Design, Estimate, interval
from ensemble_diag.analysis.masks import masked_classes
from ensemble_diag.analysis.sampling import Sampler, step_of
from ensemble_diag.blending.problem import Problem
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.arithmetic import Blend
from ensemble_diag.records import Logits, Provenance
from ensemble_diag.scores.conversion import finite_logits
from ensemble_diag.store import SplitData

_VALUES_PER_READ = 2**18
_FEW_CLASSES = 32  # NumPy is slow to reduce over a last axis that is no longer than this.
_RESAMPLES = 200  # For the interval of a metric that needs the bootstrap.


class Fitted(NamedTuple):
    """A blend, and the positions of its members in the store."""

    models: np.ndarray
    blend: Blend


@dataclass(frozen=True, eq=False)
class CrossFitted:
    """A source of logits that gives each example the prediction of its fold's blend."""

    split: SplitData
    by_fold: Sequence[Fitted]
    fold_of: np.ndarray

    @classmethod
    def of_one(cls, split: SplitData, fitted: Fitted) -> "CrossFitted":
        """Give every example the prediction of the same blend."""
        return cls(split, [fitted], np.broadcast_to(0, split.n_examples))

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = self.log_probs(np.arange(start, stop))

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        """Return the (example, class) log-probabilities of the ascending `rows`."""
        found = np.empty((len(rows), self.split.n_classes), np.float32)
        models = np.unique(np.concatenate([fitted.models for fitted in self.by_fold]))
        for places, logits in read_rows(self.split, models, rows):
            folds = self.fold_of[rows[places]]
            for fold in np.flatnonzero(np.bincount(folds)).tolist():
                own, fitted = np.flatnonzero(folds == fold), self.by_fold[fold]
                members = class_major(logits.take(own, 1)[np.searchsorted(models, fitted.models)])
                masked = masked_classes(self.split, fitted.models, members)
                found[places[own]] = finite_logits(fitted.blend.log_probabilities(members, masked))
        return found


@dataclass(frozen=True, eq=False)
class InMemory:
    """A source of logits that are held in an array."""

    values: np.ndarray

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = self.values[start:stop]


class HeldOutScores(NamedTuple):
    """A blend's score on each of the problem's metrics, and the samples of the first, for paired tests."""

    values: list[float]
    samples: np.ndarray


class Selection(NamedTuple):
    """A recipe, with the held-out predictions and the samples of the goal that its scores come from."""

    recipe: Recipe
    held_out: CrossFitted
    samples: np.ndarray
    cost: float
    suspects: list[str]  # These models are likely leaks.


def score_held_out(problem: Problem, source: CrossFitted) -> HeldOutScores:
    """Score cross-fitted predictions. If they are small enough, they are computed once for all the sweeps."""
    from scipy import sparse

    split, resources = problem.aimed, replace(problem.resources, client=None)
    logits: Logits = source
    if 4 * split.n_examples * split.n_classes < resources.memory // 4:
        logits = InMemory(source.log_probs(np.arange(split.n_examples)))
    sampler = Sampler(with_only(split, [logits]), problem.metrics, resources, _RESAMPLES, problem.seed)
    samples = sampler.samples(Predictors.alone(np.arange(1)), sparse.eye_array(1, format="csr"))
    return HeldOutScores(
        [samples[each.name][0, 0] for each in problem.metrics], samples[problem.goal.name][0]
    )


def score_table(problem: Problem, own: HeldOutScores, rivals: Mapping[str, HeldOutScores]) -> pd.DataFrame:
    """Tabulate a recipe's scores above its rivals'. `gap` is the recipe's score minus that of each row."""
    goal, design = problem.goal, Design.for_intervals(problem.aimed)
    columns = [problem.goal_name, *(metric.name for metric in problem.metrics[1:])]
    table = pd.DataFrame([each.values for each in (own, *rivals.values())], ["recipe", *rivals], columns)
    estimates = [
        Estimate.of(own.samples - each.samples, design, is_rate=goal.is_rate) for each in rivals.values()
    ]
    gaps = interval(Estimate(*np.transpose(estimates)), step_of(goal, problem.aimed), design.effective_size)
    for column, name in {"gap": "difference", "ci_low": "ci_low", "ci_high": "ci_high"}.items():
        table[column] = [np.nan, *gaps[name]]
    return table


def clearly_better(problem: Problem, table: pd.DataFrame) -> str | None:
    """Name the best rival in a `score_table` that is significantly better than the recipe, if any."""
    is_better = table["ci_high"] < 0 if problem.goal.higher_is_better else table["ci_low"] > 0
    return table["gap"][is_better].abs().idxmax() if is_better.any() else None


def read_rows(
    split: SplitData, models: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the places and the (model, example, class) logits of the ascending `rows`, a few at a time."""
    step = max(_VALUES_PER_READ // (len(models) * split.n_classes), 16)
    for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows // step)) + 1):
        start, stop = int(rows[places[0]]), int(rows[places[-1]]) + 1
        logits = np.empty((len(models), stop - start, split.n_classes), np.float32)
        split.read(models, start, stop, logits)
        yield places, logits if len(places) == stop - start else logits.take(rows[places] - start, 1)


def class_major(logits: np.ndarray) -> np.ndarray:
    """Lay (model, example, class) logits out so that sums over a few classes are fast. The shape is kept."""
    if logits.shape[2] > _FEW_CLASSES:
        return logits
    return np.ascontiguousarray(logits.transpose(0, 2, 1)).transpose(0, 2, 1)


def with_only(split: SplitData, sources: Sequence[Logits]) -> SplitData:
    """Return the split with these sources in place of its models."""
    return replace(split, present=np.ones(len(sources), bool), sources=list(sources))
