"""`detect`: how well uncertainty tells a shifted or novel split from the reference."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import adding, check_name, checked_names, listing, option
from ensemble_diag.analysis.context import AnalysisContext, Names
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike
from ensemble_diag.analysis.scoring import ScoringPlan, SplitScores, member_shares, stand_in_labels
from ensemble_diag.engine.batch import Batch, BlockShape, LogitBlock
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import (
    ENTROPY,
    MISTAKES,
    ORDERED_PAIRS,
    RIGHTS,
    RISK,
    TINY_CODE,
    Tallies,
    aligned,
    pad_examples,
    unpacked,
    weighted_keys,
)
from ensemble_diag.poolings import PROB, SINGLE, Poolings
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store

# The jobs of `detect`: how far the uncertainties of two runs of examples lie apart.

SCORES = ("confidence", "entropy", "mutual_information")
PASSING = 0.95  # of the reference

_LOSSES = Needs.ENTROPY.losses
_LOWERED = 5 << 23  # off a float32's bits, divides it by 32. Below 1, they leave room for one more bit
_FAINT = 2e-6  # nats. The kernels' entropies cannot order values below this
_MOST_FAINT_PAIRS = 2e-3  # of all pairs, beyond which a predictor needs float64
_ROUNDING = 1e-6  # a mutual information below this share of the entropy is none
_CHUNK = 100_000  # values that are worked on in one go, while they are in cache


@dataclass(frozen=True)
class Joined:
    """Two splits end to end, for a sweep."""

    first: SplitData
    second: SplitData

    @property
    def n_examples(self) -> int:
        return self.first.n_examples + self.second.n_examples

    @property
    def n_classes(self) -> int:
        return self.first.n_classes

    @property
    def on_disk(self) -> bool:
        return self.first.on_disk and self.second.on_disk

    @property
    def weights(self) -> np.ndarray | None:
        """Each split's have a mean of 1."""
        splits = self.first, self.second
        if all(split.weights is None for split in splits):
            return None
        own = (np.ones(split.n_examples) if split.weights is None else split.weights for split in splits)
        return np.concatenate([each / each.mean() for each in own])

    def resident(self, models: np.ndarray) -> None:
        return None

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        seam = self.first.n_examples
        if start < seam:
            self.first.read(models, start, min(stop, seam), out)
        if stop > seam:
            self.second.read(models, max(start - seam, 0), stop - seam, out[:, max(seam - start, 0) :])


@dataclass(frozen=True)
class Entropies(SweepJob):
    """Each predictor's entropy on each example."""

    labels: np.ndarray  # any will do
    in_float64: bool

    @property
    def kernel(self) -> str | None:
        return None if self.in_float64 else "score"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * n_examples + 8 * _LOSSES * block.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        return {"entropies": self._uncertainties(batch)[1]}

    def _uncertainties(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Sort keys and entropies. Each example of a block has a cell, so that its sum is its own value."""
        labels, rows, local = pad_examples(self.labels.astype(np.int32)), batch.block.rows, threading.local()
        tallies = Tallies(
            labels=labels,
            cells=np.arange(len(self.labels), dtype=np.int32) % np.int32(rows),
            masks=np.empty((0, len(labels))),
            sums=np.empty((0, _LOSSES, rows)),
            sort_keys=aligned((len(batch), len(labels)), np.int32),
            predictions=aligned((0, len(labels)), batch.block.class_type),
            probabilities=np.empty((0, len(self.labels), batch.source.n_classes)),
        )

        def work(block: LogitBlock, out: np.ndarray) -> None:
            if not hasattr(local, "sums"):
                local.sums = np.zeros((len(batch), _LOSSES, rows))
            batch.score(tallies, block, local.sums)
            out[:, block.examples] = local.sums[:, ENTROPY, : block.size]
            local.sums[:, ENTROPY] = 0  # the other sums are never read

        entropies = np.empty((len(batch), len(self.labels)), np.float32)
        batch.visit(work, entropies)
        return tallies.sort_keys[:, : len(self.labels)], entropies


@dataclass(frozen=True)
class Separate(Entropies):
    """Gives `areas` as (predictor, score, ROC area or share that passes), and `needs_float64`.

    The examples before the `seam` are the reference's.
    """

    seam: int
    weights: np.ndarray | None
    shares: Any  # sparse, (predictor, model). A row that is empty gets no mutual information
    of_models: np.ndarray  # their `Entropies`

    def __call__(self, batch: Batch) -> Arrays:
        keys, entropies = self._uncertainties(batch)
        areas, faint = np.full((len(batch), len(SCORES), 2), np.nan), np.zeros(len(batch))
        shares, step = self.shares[batch.rows], max(_CHUNK // len(self.labels), 1)
        is_pool, rank = np.diff(shares.indptr) > 0, self._ranker(batch)

        def work(rows: np.ndarray) -> None:
            codes, entropy = keys[rows] >> 1, entropies[rows]
            own = _codes(entropy)
            if self.in_float64:  # too small for a float32, an entropy follows the confidence
                own = np.where(codes > TINY_CODE, own, codes)
            areas[rows, 0], areas[rows, 1], faint[rows] = rank(codes), rank(own), self._faint_pairs(entropy)
            if is_pool[rows[0]]:
                information = entropy - shares[rows] @ self.of_models
                information *= information > _ROUNDING * entropy
                faint[rows], areas[rows, 2] = self._faint_pairs(information), rank(_codes(information))

        kinds = np.flatnonzero(is_pool), np.flatnonzero(~is_pool)
        batch.workers.run(work, [own[at : at + step] for own in kinds for at in range(0, len(own), step)])
        return {"areas": areas, "needs_float64": faint > _MOST_FAINT_PAIRS}

    def _faint_pairs(self, values: np.ndarray) -> np.ndarray:
        """The share of the pairs of examples, one from each side, whose order is not to be trusted."""
        faint, seam = values < _FAINT, self.seam
        if self.weights is not None:
            faint = faint * self.weights
            return faint[:, :seam].mean(1) * faint[:, seam:].mean(1)
        pairs = [np.count_nonzero(row[:seam]) * np.count_nonzero(row[seam:]) for row in faint]
        return np.array(pairs, float) / (seam * (len(self.labels) - seam))

    def _ranker(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        """From codes that rise with a score, which it overwrites. The other split's are keyed as mistakes."""
        seam, size, bounds = self.seam, len(self.labels), np.array([0, len(self.labels)])
        side = (np.arange(size) >= seam).astype(np.int32)
        weights = None if self.weights is None else pad_examples(self.weights.astype(np.float32))
        width, last = len(pad_examples(side)), int(np.ceil(PASSING * seam - 1e-9)) - 1

        def rank(codes: np.ndarray) -> np.ndarray:
            keys = np.empty((len(codes), width), np.int32)
            np.bitwise_or(np.left_shift(codes, 1, out=codes), side, out=keys[:, :size])
            keys = keys if weights is None else weighted_keys(keys, weights)
            keys[:, :size].sort()
            sums = np.zeros((len(keys), 1, RISK + 1))
            batch.scans.scan_ranks(keys, bounds, False, sums)
            if weights is None:
                passed = [_count_passed(row, seam, last) / (size - seam) for row in keys[:, :size]]
            else:
                passed = [_weight_passed(*unpacked(row)) for row in keys[:, :size]]
            area = sums[:, 0, ORDERED_PAIRS] / (sums[:, 0, RIGHTS] * sums[:, 0, MISTAKES])
            return np.column_stack([area, passed])

        return rank


def _codes(nats: np.ndarray) -> np.ndarray:
    """Integers in the same order. What rounding took below zero is zero."""
    codes = np.maximum(nats.view(np.int32), _LOWERED)
    codes -= _LOWERED
    return codes


def _count_passed(keys: np.ndarray, seam: int, last: int) -> int:
    """The others that are no higher than the reference's key of rank `last`, which cannot lie before that."""
    own = np.flatnonzero(keys[last:] & 1 == 0)
    end = keys.searchsorted(keys[last + own[last - seam]] | np.int32(1), "right")
    return int(end - seam + len(own) - own.searchsorted(end - last))


def _weight_passed(keys: np.ndarray, weights: np.ndarray) -> float:
    other = weights * (keys & 1)
    so_far = (weights - other).cumsum()
    last = keys[np.searchsorted(so_far, PASSING * so_far[-1] * (1 - 1e-7))]  # the weights are float32
    return other[: np.searchsorted(keys, last | 1, "right")].sum() / other.sum()


# `detect`: how well uncertainty tells a shifted or novel split from the reference.

_VARIABLES = {
    "roc_auc": {"label": "ROC area", "higher_is_better": 1},
    "fpr_at_95": {"label": "share that passes when 95% of the reference does", "higher_is_better": 0},
}


def detect(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    reference: str = "test",
    splits: Names | None = None,
    poolings: Poolings | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """How well each uncertainty score tells other splits' examples from the reference's. It needs no labels.

    Parameters
    ----------
    store, ensembles, poolings, n_jobs, memory, client
        As for `evaluate`, but without ``vote``, which has no confidence.
    reference
        The split of ordinary examples. It is not a row of the result.
    splits
        By default all the others.

    Returns
    -------
    xarray.Dataset
        ``roc_auc``, the chance that an example of the split is less certain than one of the reference, and
        ``fpr_at_95``, the share of the split that passes when 95% of the reference does. They are over split,
        ensemble, pooling and ``score``: the ``confidence`` and the ``entropy`` of the pool, and the members'
        ``mutual_information``. That is the same under every pooling, and NaN under ``single`` or for one
        model.

    Notes
    -----
    Both use the examples' weights, and a tie counts half. At chance they are 0.5 and 0.95. Float32 cannot
    order scores below 2e-6 nats, so where more than 0.2% of the pairs of examples are both that sure, the
    ensemble is scored again in float64, which is much slower.

    References
    ----------
    Hendrycks and Gimpel (2017), A Baseline for Detecting Misclassified and Out-of-Distribution Examples in
    Neural Networks.
    """
    store, resources = as_store(store), Resources.checked(n_jobs, memory, client)
    names = _names(store, reference, splits) if store.splits else None
    context = AnalysisContext(store, ensembles, names, resources)
    poolings = context.poolings(poolings, also=[SINGLE])
    plan = ScoringPlan.of(context.ensembles, poolings, context.served)
    context.check_size(len(poolings) * len(SCORES) * len(_VARIABLES), [None])
    context.try_out([], poolings)
    first, *others = context.splits
    labels = stand_in_labels(context, first)
    by_split = [
        _of_split(context, plan, Joined(first, split), np.append(labels, stand_in_labels(context, split)))
        for split in others
    ]
    variables = {}
    for place, (name, attrs) in enumerate(_VARIABLES.items()):
        values = np.stack([areas[..., place] for areas in by_split])
        variables[name] = ("split", "ensemble", "pooling", "score"), values, attrs
    axes = {"split": [split.name for split in others], "pooling": plan.names, "score": SCORES}
    return context.result(variables, {"reference": reference}, **axes)


def _names(store: LogitStore, reference: str, splits: Names | None) -> list[str]:
    """The reference, and then the others."""
    if reference == "test" and reference not in store.splits:  # the default, so no misspelling
        raise ValueError(
            f"There is no split 'test' to start from. Name one of {listing(store.splits)} with "
            f"{option('reference')}."
        )
    check_name("split", reference, store.splits)
    asked = store.splits if splits is None else checked_names("split", splits, store.splits)
    if not (others := [name for name in asked if name != reference]):
        advice = f"Name one with {option('splits')}" if len(store.splits) > 1 else f"Add one with {adding()}"
        raise ValueError(
            f"There is no split to tell from the reference, {reference!r}. {advice}; it needs no labels."
        )
    return [reference, *others]


def _of_split(context: AnalysisContext, plan: ScoringPlan, both: Joined, labels: np.ndarray) -> np.ndarray:
    """As (ensemble, pooling, score, variable)."""
    ensembles, everyone = context.ensembles, plan.everyone
    pooling = [each for each in plan.poolings if each is not SINGLE]
    # Mutual information comes with the members' prob pool, which is added unless it is scored anyway.
    if PROB in pooling and not context.served:
        pools = len(plan.models) + np.arange(len(ensembles)) * len(pooling) + pooling.index(PROB)
    else:
        pools = len(everyone) + np.arange(len(ensembles) if pooling else 0)
        everyone += ensembles.under([PROB] if pooling else [])
    is_pool = np.isin(np.arange(len(everyone)), pools) & (everyone.sizes > 1)

    areas = np.full((len(everyone), len(SCORES), len(_VARIABLES)), np.nan)
    rows = everyone.within(both.first.present & both.second.present)
    for in_float64 in (False, True):
        if len(rows):
            found = _swept(context, both, labels, everyone.take(rows), is_pool[rows], in_float64)
            areas[rows], rows = found["areas"], rows[found["needs_float64"]]

    flat = areas[: len(plan.models) + len(plan.pooled)].reshape(-1, areas[0].size)
    arranged = plan.arrange(SplitScores.parted({"areas": flat}, plan.models))["areas"]
    arranged = arranged.reshape(len(ensembles), len(plan.poolings), *areas.shape[1:])
    for place, each in enumerate(plan.poolings):
        if each is not SINGLE:
            arranged[:, place, -1] = areas[pools, -1]
    return arranged


def _swept(
    context: AnalysisContext,
    both: Joined,
    labels: np.ndarray,
    predictors: Predictors,
    is_pool: np.ndarray,
    in_float64: bool,
) -> Arrays:
    from scipy.sparse import csr_array

    pools = predictors.take(np.flatnonzero(is_pool))
    models, entropies = pools.distinct_models, np.empty((0, both.n_examples), np.float32)
    shares = csr_array((len(predictors), 0), dtype=np.float32)
    if len(pools):
        job = Entropies(labels, in_float64)
        entropies = sweep(both, Predictors.alone(models), job, context.resources)["entropies"]
        own, offsets = member_shares(pools, models), np.append(0, np.cumsum(predictors.sizes * is_pool))
        shares = csr_array((own.data, own.indices, offsets), (len(predictors), len(models)), np.float32)
    separate = Separate(labels, in_float64, both.first.n_examples, both.weights, shares, entropies)
    return sweep(both, predictors, separate, context.resources, both.second.name)
