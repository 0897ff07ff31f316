"""Out-of-distribution detection: how well uncertainty separates another split from a reference split."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import adding, check_name, checked_names, option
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
from ensemble_diag.store.default_splits import default_reference

_SCORES = ("confidence", "entropy", "mutual_information")
_VARIABLES = {
    "roc_auc": {"label": "ROC area", "higher_is_better": 1},
    "fpr_at_95": {"label": "share that passes when 95% of the reference does", "higher_is_better": 0},
}


def detect(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    reference: str | None = None,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Measure how well each uncertainty score separates other splits from a reference split.

    No split needs labels.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        The ensembles, as for `evaluate`. The default is each family, and all the models together.
    reference : str, optional
        The split of in-distribution examples, which is not a row of the result. The default is ``test``, or
        else the only labelled split, or else the only validation split, such as ``val``.
    splits : str or list of str, optional
        The splits to detect. The default is all but the reference.
    poolings : str, Pooling or list, optional
        The poolings to use, as for `evaluate`. ``vote`` is not allowed, because it has no confidence.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        ``roc_auc`` is the probability that an example of the split is less certain than an example of the
        reference. ``fpr_at_95`` is the share of the split that is accepted by the threshold which accepts 95%
        of the reference. Both are over split, ensemble, pooling and ``score``. The scores are the pool's
        ``confidence`` and ``entropy``, and the members' ``mutual_information``. The last is the same under
        every pooling, and is NaN under ``single`` or for one model.

    Notes
    -----
    Both measures use the examples' weights, and a tie counts half. At chance they are 0.5 and 0.95. Float32
    cannot order scores below 2e-6 nats. If both scores are that low in more than 0.2% of the pairs of
    examples, the ensemble is scored again in float64, which is much slower.

    References
    ----------
    Hendrycks and Gimpel (2017), A Baseline for Detecting Misclassified and Out-of-Distribution Examples in
    Neural Networks.

    Examples
    --------
    >>> result = ed.detect(ed.demo_store(), splits="noisy", poolings="prob")
    >>> result["roc_auc"].dims
    ('split', 'ensemble', 'pooling', 'score')
    """
    store, resources = as_store(store), Resources.checked(n_jobs, memory, client)
    names = _split_names(store, reference, splits) if store.splits else None
    context = AnalysisContext(store, ensembles, names, resources)
    poolings = context.poolings(poolings, also=[SINGLE])
    plan = ScoringPlan.of(context.ensembles, poolings, context.served)
    context.check_size(len(poolings) * len(_SCORES) * len(_VARIABLES), [None])
    context.try_out([], poolings)
    first, *others = context.splits
    labels = stand_in_labels(context, first)
    by_split = [
        _detect_split(
            context, plan, _JoinedSplits(first, split), np.append(labels, stand_in_labels(context, split))
        )
        for split in others
    ]
    variables = {}
    for place, (name, attrs) in enumerate(_VARIABLES.items()):
        values = np.stack([areas[..., place] for areas in by_split])
        variables[name] = ("split", "ensemble", "pooling", "score"), values, attrs
    axes = {"split": [split.name for split in others], "pooling": plan.names, "score": _SCORES}
    return context.result(variables, {"reference": first.name}, **axes)


def _split_names(store: LogitStore, reference: str | None, splits: Names | None) -> list[str]:
    """Return the name of the reference, followed by those of the splits to detect."""
    if reference is None:
        reference = default_reference(store, needs_labels=False)
    check_name("split", reference, store.splits)
    asked = store.splits if splits is None else checked_names("split", splits, store.splits)
    if not (others := [name for name in asked if name != reference]):
        advice = f"Name one with {option('splits')}" if len(store.splits) > 1 else f"Add one with {adding()}"
        raise ValueError(
            f"There is no split to tell from the reference, {reference!r}. {advice}; it needs no labels."
        )
    return [reference, *others]


@dataclass(frozen=True)
class _JoinedSplits:
    """The examples of two splits in sequence, which a sweep reads as one split."""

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
        """The examples' weights, scaled to a mean of 1 within each split."""
        splits = self.first, self.second
        if all(split.weights is None for split in splits):
            return None
        own = (np.ones(split.n_examples) if split.weights is None else split.weights for split in splits)
        return np.concatenate([each / each.mean() for each in own])

    def resident(self, models: np.ndarray) -> None:
        return None

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        n_reference = self.first.n_examples
        if start < n_reference:
            self.first.read(models, start, min(stop, n_reference), out)
        if stop > n_reference:
            self.second.read(
                models, max(start - n_reference, 0), stop - n_reference, out[:, max(n_reference - start, 0) :]
            )


def _detect_split(
    context: AnalysisContext, plan: ScoringPlan, both: _JoinedSplits, labels: np.ndarray
) -> np.ndarray:
    """Compute the measures for one split, as an (ensemble, pooling, score, variable) array."""
    ensembles, everyone = context.ensembles, plan.everyone
    pooling = [each for each in plan.poolings if each is not SINGLE]
    # Mutual information needs the members' prob pool, which is added unless it is scored anyway.
    if PROB in pooling and not context.served:
        pools = len(plan.models) + np.arange(len(ensembles)) * len(pooling) + pooling.index(PROB)
    else:
        pools = len(everyone) + np.arange(len(ensembles) if pooling else 0)
        everyone += ensembles.under([PROB] if pooling else [])
    is_pool = np.isin(np.arange(len(everyone)), pools) & (everyone.sizes > 1)

    areas = np.full((len(everyone), len(_SCORES), len(_VARIABLES)), np.nan)
    rows = everyone.within(both.first.present & both.second.present)
    for in_float64 in (False, True):
        if len(rows):
            found = _separation(context, both, labels, everyone.take(rows), is_pool[rows], in_float64)
            areas[rows], rows = found["areas"], rows[found["needs_float64"]]

    flat = areas[: len(plan.models) + len(plan.pooled)].reshape(-1, areas[0].size)
    arranged = plan.arrange(SplitScores.parted({"areas": flat}, plan.models))["areas"]
    arranged = arranged.reshape(len(ensembles), len(plan.poolings), *areas.shape[1:])
    for place, each in enumerate(plan.poolings):
        if each is not SINGLE:
            arranged[:, place, -1] = areas[pools, -1]
    return arranged


def _separation(
    context: AnalysisContext,
    both: _JoinedSplits,
    labels: np.ndarray,
    predictors: Predictors,
    is_pool: np.ndarray,
    in_float64: bool,
) -> Arrays:
    """Run `_Separation`. The predictors that `is_pool` marks also get a mutual information."""
    from scipy.sparse import csr_array

    pools = predictors.take(np.flatnonzero(is_pool))
    models, entropies = pools.distinct_models, np.empty((0, both.n_examples), np.float32)
    shares = csr_array((len(predictors), 0), dtype=np.float32)
    if len(pools):
        job = _Entropies(labels, in_float64)
        entropies = sweep(both, Predictors.alone(models), job, context.resources)["entropies"]
        own, offsets = member_shares(pools, models), np.append(0, np.cumsum(predictors.sizes * is_pool))
        shares = csr_array((own.data, own.indices, offsets), (len(predictors), len(models)), np.float32)
    separation = _Separation(labels, in_float64, both.first.n_examples, both.weights, shares, entropies)
    return sweep(both, predictors, separation, context.resources, both.second.name)


# The sweeps that compute the uncertainty scores and rank them.

_ACCEPTED_SHARE = 0.95  # The share of the reference that the threshold of `fpr_at_95` accepts.
_LOSSES = Needs.ENTROPY.losses
# Subtracting this from a float32's bits divides it by 32. A value below 1 then has a bit to spare, in which
# a sort key records the example's split.
_EXPONENT_OFFSET = 5 << 23
_MIN_ORDERED_NATS = 2e-6  # The kernels' float32 entropies cannot order values below this.
_MAX_UNORDERED_PAIRS = 2e-3  # A predictor with a larger share of such pairs is scored again in float64.
_ROUNDING = 1e-6  # A mutual information below this share of the entropy is rounding error.
_CHUNK = 100_000  # This many values are processed at a time, so that they stay in the cache.


@dataclass(frozen=True)
class _Entropies(SweepJob):
    """Compute each predictor's entropy on each example."""

    labels: np.ndarray  # The kernels need labels, but the entropies do not depend on them.
    in_float64: bool

    @property
    def kernel(self) -> str | None:
        return None if self.in_float64 else "score"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * n_examples + 8 * _LOSSES * block.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        return {"entropies": self._uncertainties(batch)[1]}

    def _uncertainties(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the confidence keys and the entropies, each as (predictor, example).

        Each example of a block is given its own cell, so that the cell's sum is the example's entropy.
        """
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
            local.sums[:, ENTROPY] = 0  # The other sums are never read.

        entropies = np.empty((len(batch), len(self.labels)), np.float32)
        batch.visit(work, entropies)
        return tallies.sort_keys[:, : len(self.labels)], entropies


@dataclass(frozen=True)
class _Separation(_Entropies):
    """Measure how well each score separates the first `n_reference` examples from the others.

    The result `areas` has the shape (predictor, score, variable). `needs_float64` marks the predictors whose
    scores were too small to be ordered.
    """

    n_reference: int
    weights: np.ndarray | None
    shares: Any  # Sparse (predictor, model) weights. An empty row gets no mutual information.
    model_entropies: np.ndarray  # The entropy of each of those models on each example.

    def __call__(self, batch: Batch) -> Arrays:
        keys, entropies = self._uncertainties(batch)
        areas, unordered = np.full((len(batch), len(_SCORES), 2), np.nan), np.zeros(len(batch))
        shares, step = self.shares[batch.rows], max(_CHUNK // len(self.labels), 1)
        is_pool, rank = np.diff(shares.indptr) > 0, self._ranker(batch)

        def work(rows: np.ndarray) -> None:
            codes, entropy = keys[rows] >> 1, entropies[rows]
            own = _sort_codes(entropy)
            if self.in_float64:  # _Entropies that underflow float32 are ordered by the confidence.
                own = np.where(codes > TINY_CODE, own, codes)
            areas[rows, 0], areas[rows, 1], unordered[rows] = (
                rank(codes),
                rank(own),
                self._unordered_share(entropy),
            )
            if is_pool[rows[0]]:
                information = entropy - shares[rows] @ self.model_entropies
                information *= information > _ROUNDING * entropy
                unordered[rows], areas[rows, 2] = (
                    self._unordered_share(information),
                    rank(_sort_codes(information)),
                )

        kinds = np.flatnonzero(is_pool), np.flatnonzero(~is_pool)
        batch.workers.run(work, [own[at : at + step] for own in kinds for at in range(0, len(own), step)])
        return {"areas": areas, "needs_float64": unordered > _MAX_UNORDERED_PAIRS}

    def _unordered_share(self, values: np.ndarray) -> np.ndarray:
        """Return the share of pairs, one example from each split, too small to be ordered."""
        unordered, n_reference = values < _MIN_ORDERED_NATS, self.n_reference
        if self.weights is not None:
            unordered = unordered * self.weights
            return unordered[:, :n_reference].mean(1) * unordered[:, n_reference:].mean(1)
        pairs = [
            np.count_nonzero(row[:n_reference]) * np.count_nonzero(row[n_reference:]) for row in unordered
        ]
        return np.array(pairs, float) / (n_reference * (len(self.labels) - n_reference))

    def _ranker(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from sort codes, which it overwrites, to the ROC area and `fpr_at_95`.

        The engine's scan ranks mistakes against correct predictions, so the examples that are not the
        reference's are keyed as mistakes.
        """
        n_reference, size, bounds = self.n_reference, len(self.labels), np.array([0, len(self.labels)])
        side = (np.arange(size) >= n_reference).astype(np.int32)
        weights = None if self.weights is None else pad_examples(self.weights.astype(np.float32))
        width, last = len(pad_examples(side)), int(np.ceil(_ACCEPTED_SHARE * n_reference - 1e-9)) - 1

        def rank(codes: np.ndarray) -> np.ndarray:
            keys = np.empty((len(codes), width), np.int32)
            np.bitwise_or(np.left_shift(codes, 1, out=codes), side, out=keys[:, :size])
            keys = keys if weights is None else weighted_keys(keys, weights)
            keys[:, :size].sort()
            sums = np.zeros((len(keys), 1, RISK + 1))
            batch.scans.scan_ranks(keys, bounds, False, sums)
            if weights is None:
                accepted = [
                    _count_accepted(row, n_reference, last) / (size - n_reference) for row in keys[:, :size]
                ]
            else:
                accepted = [_share_accepted(*unpacked(row)) for row in keys[:, :size]]
            area = sums[:, 0, ORDERED_PAIRS] / (sums[:, 0, RIGHTS] * sums[:, 0, MISTAKES])
            return np.column_stack([area, accepted])

        return rank


def _sort_codes(nats: np.ndarray) -> np.ndarray:
    """Convert float32 values to integers of the same order. Negative rounding errors become zero."""
    codes = np.maximum(nats.view(np.int32), _EXPONENT_OFFSET)
    codes -= _EXPONENT_OFFSET
    return codes


def _count_accepted(keys: np.ndarray, n_reference: int, last: int) -> int:
    """Count the other split's sorted keys that do not exceed the reference's key of rank `last`.

    That key cannot come before position `last`, so only the keys from there on are searched.
    """
    own = np.flatnonzero(keys[last:] & 1 == 0)
    end = keys.searchsorted(keys[last + own[last - n_reference]] | np.int32(1), "right")
    return int(end - n_reference + len(own) - own.searchsorted(end - last))


def _share_accepted(keys: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted share of the other split that the reference's threshold accepts."""
    other = weights * (keys & 1)
    cumulative = (weights - other).cumsum()
    last = keys[
        np.searchsorted(cumulative, _ACCEPTED_SHARE * cumulative[-1] * (1 - 1e-7))
    ]  # Allow for float32.
    return other[: np.searchsorted(keys, last | 1, "right")].sum() / other.sum()
