"""A first, short run of users' functions, so that a fault in one is known before the long work."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ensemble_diag.analysis.core.metrics import MetricSpec, apply_formulas, needs_of
from ensemble_diag.engine.examples import Examples
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import Pooling, is_built_in, log_softmax, pooled_by, softmax
from ensemble_diag.store import SplitData


def try_metrics(splits: Iterable[SplitData], metrics: Sequence[MetricSpec], resources: Resources) -> None:
    """On one model of each split: a function may fail for a class that only one of them lacks."""
    if not (own := [metric for metric in metrics if metric.own]):
        return
    for split in splits:
        if split.labels is not None and split.present.any():
            job = Score(
                Examples(split.labels, split.n_classes, split.weights),
                needs_of(own),
                partial(apply_formulas, own),
            )
            first = Predictors.alone(np.flatnonzero(split.present)[:1])
            sweep(split, first, job, replace(resources, client=None))


def try_poolings(split: SplitData, ensembles: Predictors, poolings: Iterable[Pooling]) -> None:
    """On a few examples of the largest ensemble, together and then one alone."""
    own, rows = [each for each in poolings if not is_built_in(each)], ensembles.within(split.present)
    if not own or not len(rows):
        return
    largest = ensembles.take(rows[[ensembles.sizes[rows].argmax()]]).merged()
    count = len(largest.models)
    # With as many examples as members or classes, a wrong axis would give the right shape.
    size = min(next(size for size in (5, 6, 7) if size not in (count, split.n_classes)), split.n_examples)
    logits = np.empty((count, size, split.n_classes), np.float32)
    split.read(largest.models, 0, size, logits)
    log_probs, shares = log_softmax(logits.astype(float)), largest.weights / largest.weights.sum()
    for pooling in own:
        together, alone = (pooled_by(pooling, log_probs[:, start:].copy(), shares) for start in (0, -1))
        if not np.allclose(softmax(together[-1:]), softmax(alone), atol=1e-5):
            raise ValueError(
                f"The pooling {pooling.name!r} gave an example other scores alone than among others. It is "
                "run on blocks, so it must treat each example alone, and the same way each time."
            )
