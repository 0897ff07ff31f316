"""Masked classes, such as the padding of multiple-choice questions.

A store raises every zero probability to a floor. That suits a forest, whose zeros fall on the true class now
and then. A mask says that a class is impossible, and no temperature or stack may give it any probability.
This module decides from a labelled split which models' zeros are masks, and finds the masked classes again.
"""

import hashlib
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from ensemble_diag.records import Logits, Provenance
from ensemble_diag.scores.conversion import PADDED, Reading, finite_logits, restore_zeros
from ensemble_diag.store import SplitData
from ensemble_diag.store.ingestion import reading_of, zeros_below

_VALUES_PER_READ = 2**20
_ENOUGH_ROWS = 20  # A pattern of zeros must hold in this many rows to be more than an accident.
_UNDERFLOW = -80.0  # This is near the log of the smallest probability that a float32 holds.
_SAME_LOG = 1e-4  # Log-probabilities that are this close differ only by rounding.
_UNNORMALISED = 0.05  # Scores are raw logits if the rows' log-sum-exp varies by more than this.

_MASKING: WeakKeyDictionary[SplitData, np.ndarray] = WeakKeyDictionary()


def masking_models(split: SplitData, models: np.ndarray) -> np.ndarray:
    """Find those of `models` whose zeros are masks, as positions in the store.

    A model with a zero on the true class never qualifies. Any other does if one of these holds:

    - Its zeros are the padding that was added to rows of different lengths when they were read.
    - It gives raw logits, in which only a mask can be -inf.
    - A different model has exactly the same zeros, in many rows that leave a choice of classes.
    - Its zeros come last in every row, as padding does, in many rows that leave a choice of classes, and it
      shows no sign of votes, rounding or underflow.
    - It gives logits and has no zeros here, so that any which it gives later are taken for masks.
    """
    found, with_zeros = [], {}
    for model in models[split.present[models]].tolist():
        provenance = split.provenance(model)
        if (below := zeros_below(provenance)) is not None:
            with_zeros[model] = _Zeros.of(split, model, below)
        elif not (reading := reading_of(provenance)).is_probability and not reading.is_one_column:
            found.append(model)
    for model, own in with_zeros.items():
        has_twin = any(
            other.digest == own.digest and abs(other.mean_true - own.mean_true) > 1e-6
            for other in with_zeros.values()
        )
        is_padded = own.open_rows >= _ENOUGH_ROWS and (has_twin or (own.come_last and not own.is_coarse))
        if not own.on_true_class and (own.is_raw or is_padded or split.provenance(model).get(PADDED)):
            found.append(model)
    return np.sort(np.array(found, int))


def fitted_readings(split: SplitData, models: np.ndarray) -> list[Reading]:
    """Return how each model's scores are read, for a recipe that is fitted on this split."""
    masking = _all_masking(split)
    return [replace(reading_of(split.provenance(model)), masks=model in masking) for model in models.tolist()]


def masked_classes(split: SplitData, models: np.ndarray, logits: np.ndarray) -> np.ndarray | None:
    """Find the classes that a recipe of `models`, fitted on this split, would mask.

    `logits` are stored ones, as (model, example, class). The result is (example, class), or None if these
    models mask nothing.
    """
    limits = []
    for model in models.tolist():
        if (below := zeros_below(split.provenance(model))) is None:
            return None
        limits.append(below)
    if not np.isin(models, _all_masking(split)).any():
        return None
    return np.all([_is_zero(own, below) for own, below in zip(logits, limits, strict=True)], axis=0)


def with_masks(split: SplitData, masking: np.ndarray) -> SplitData:
    """Lower the masked classes from the floor to a logit that stays negligible at any temperature.

    `masking` is what `masking_models` found on the fit split. Any other model's zero is lowered only where
    the first of those has a zero too.
    """
    padded = [model for model in masking.tolist() if zeros_below(split.provenance(model)) is not None]
    if not padded:
        return split
    sources = list(split.sources)
    for model, source in enumerate(split.sources):
        if source is not None and zeros_below(source.provenance) is not None:
            sources[model] = _Masked(source, None if model in padded else split.sources[padded[0]])
    return replace(split, sources=sources)


def _all_masking(split: SplitData) -> np.ndarray:
    if split not in _MASKING:
        _MASKING[split] = masking_models(split, np.flatnonzero(split.present))
    return _MASKING[split]


def _is_zero(logits: np.ndarray, below: float) -> np.ndarray:
    restored = logits.copy()
    restore_zeros(restored, below)
    return restored == -np.inf


@dataclass(frozen=True)
class _Zeros:
    """What one model's zeros look like on a labelled split."""

    digest: bytes  # A hash of their positions.
    on_true_class: bool
    open_rows: int  # The number of rows that have a zero and at least two possible classes.
    come_last: bool  # Whether they follow all other values in every row.
    is_raw: bool  # Whether the scores are logits that were never normalised.
    is_coarse: bool  # Whether the scores look like votes, or were rounded, or underflowed.
    mean_true: float  # The mean probability of the true class, which tells two models apart.

    @classmethod
    def of(cls, split: SplitData, model: int, below: float) -> "_Zeros":
        from scipy.special import logsumexp

        assert split.labels is not None
        step, pieces, digest = max(_VALUES_PER_READ // split.n_classes, 1), [], hashlib.sha256()
        for start in range(0, split.n_examples, step):
            labels = split.labels[start : min(start + step, split.n_examples)]
            block = np.empty((1, len(labels), split.n_classes), np.float32)
            split.read(np.array([model]), start, start + len(labels), block)
            zero, totals = _is_zero(block[0], below), logsumexp(block[0].astype(float), axis=1)
            logs = np.where(zero, -np.inf, block[0] - totals[:, None])
            least, true = logs.min(1, where=~zero, initial=0), logs[np.arange(len(labels)), labels]
            digest.update(np.packbits(zero).tobytes())
            pieces.append(((zero[:, 1:] >= zero[:, :-1]).all(1), (~zero).sum(1), totals, least, true))
        come_last, possible, totals, least, true = map(np.concatenate, zip(*pieces, strict=True))
        # Votes and rounded numbers have a smallest step, which many rows reach.
        has_step = np.count_nonzero(least < least.min() + _SAME_LOG) > 1
        counted = slice(None) if split.weights is None else split.weights > 0
        return cls(
            digest=digest.digest(),
            on_true_class=bool((true[counted] == -np.inf).any()),
            open_rows=int(np.sum((possible > 1) & (possible < split.n_classes))),
            come_last=bool(come_last.all()),
            is_raw=np.ptp(totals) > _UNNORMALISED and not reading_of(split.provenance(model)).is_one_column,
            is_coarse=bool(has_step or (possible == 1).any() or least.min() < _UNDERFLOW),
            mean_true=float(np.exp(true).mean()),
        )


@dataclass(frozen=True, eq=False)
class _Masked:
    """A model's logits, with its masked classes far below the floor."""

    source: Logits
    guide: Logits | None  # A model whose zeros are all masks, or None if this model's are.

    @property
    def provenance(self) -> Provenance:
        return self.source.provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        masked = _read_zeros(self.source, start, stop, out)
        if self.guide is not None:
            masked &= _read_zeros(self.guide, start, stop, np.empty_like(out))
        out[:] = finite_logits(np.where(masked, -np.inf, out))


def _read_zeros(source: Logits, start: int, stop: int, out: np.ndarray) -> np.ndarray:
    source.read_into(start, stop, out)
    below = zeros_below(source.provenance)
    assert below is not None
    return _is_zero(out, below)
