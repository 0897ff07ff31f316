"""Each example under the blend that was made without it, as a model that the engine can score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.masks import masked_classes
from ensemble_diag.analysis.metrics import MetricSpec
from ensemble_diag.analysis.sampling import Sampler
from ensemble_diag.blending.problem import Problem
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.arithmetic import Blend
from ensemble_diag.records import Logits, Provenance
from ensemble_diag.scores.conversion import finite_logits
from ensemble_diag.store import SplitData

_VALUES_PER_READ = 2**18


class Fitted(NamedTuple):
    models: np.ndarray  # positions in the store
    blend: Blend


@dataclass(frozen=True, eq=False)
class CrossFitted:
    split: SplitData
    by_fold: Sequence[Fitted]
    fold_of: np.ndarray

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = self.log_probs(np.arange(start, stop))

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.split.n_classes), np.float32)
        models = np.unique(np.concatenate([fitted.models for fitted in self.by_fold]))
        for places, logits in gathered(self.split, models, rows):
            folds = self.fold_of[rows[places]]
            for fold in np.unique(folds):
                own, fitted = folds == fold, self.by_fold[fold]
                members = logits[np.ix_(np.searchsorted(models, fitted.models), own)]
                masked = masked_classes(self.split, fitted.models, members)
                found[places[own]] = finite_logits(fitted.blend.log_probabilities(members, masked))
        return found


@dataclass(frozen=True, eq=False)
class Kept:
    """Logits in memory."""

    values: np.ndarray

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = self.values[start:stop]


class Selection(NamedTuple):
    recipe: Recipe
    held_out: CrossFitted


def gathered(
    split: SplitData, models: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few of the ascending `rows` at a time: their places, and their (model, example, class) logits."""
    step = max(_VALUES_PER_READ // (len(models) * split.n_classes), 16)
    for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows // step)) + 1):
        start, stop = int(rows[places[0]]), int(rows[places[-1]]) + 1
        logits = np.empty((len(models), stop - start, split.n_classes), np.float32)
        split.read(models, start, stop, logits)
        yield places, logits[:, rows[places] - start]


def with_only(split: SplitData, sources: Sequence[Logits]) -> SplitData:
    return replace(split, present=np.ones(len(sources), bool), sources=list(sources))


def sampled(problem: Problem, sources: Sequence[CrossFitted], metrics: Sequence[MetricSpec]) -> Arrays:
    """Each metric's (source, sample). What is small enough is blended once, not in each sweep."""
    from scipy import sparse

    split, resources = problem.aimed, replace(problem.resources, client=None)
    kept: Sequence[Logits] = sources
    if 4 * len(sources) * split.n_examples * split.n_classes < resources.memory // 4:
        kept = [Kept(source.log_probs(np.arange(split.n_examples))) for source in sources]
    sampler = Sampler(with_only(split, kept), metrics, resources, n_boot=200, seed=problem.seed)
    return sampler.samples(Predictors.alone(np.arange(len(kept))), sparse.eye_array(len(kept), format="csr"))
