"""Detect clusters of dependent examples in a split that has no declared groups.

Examples from one site, speaker or period are not independent, and an interval that treats them as
independent is too narrow. `find_clusters` tests whether the models' margins are more alike within the
split's folds, within the values of an annotated column, or within runs of adjacent rows than chance allows.
The clusters that it finds take the place of groups in intervals and p-values, and void a guarantee.

Dependence that a new sample would reproduce is not clustering. The class, a model's score and an attribute
such as a difficulty grade all explain the margins, but their values are not drawn at random from a
population of such values. Most of this module tells the two apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ensemble_diag.poolings import log_softmax
from ensemble_diag.records import OWN_FOLDS, SPECIAL_COLUMNS, SplitData

_LEVEL = 0.005  # The false alarm rate of the test of row order, and of the tests of all columns together.
_MIN_DESIGN_EFFECT = 1.25  # Clusters that inflate the variance of a loss by less than this are ignored.
_COARSER = 1.5  # Coarser clusters replace finer ones only if their design effect is this many times larger.
_MIN_ROWS = 50
_MIN_CLUSTERS = 4  # With three clusters, Student's t alone would double the width of an interval.
_MAX_GRADES = 20  # A column with more values than this is not taken for a graded attribute.
_MAX_BLOCKS, _FINEST_BLOCKS = 64, 256

# Limits on the sample that is tested, which bound its time and memory whatever the size of the store.
_MAX_MODELS, _MAX_MARGINS, _MAX_LOGITS = 32, 2**16, 2**24
_WINDOWS, _LOGITS_PER_READ = 256, 2**15
_MAX_KEYED_ROWS, _MAX_KEYED_CLASSES = 512, 20

# A column whose name has one of these words holds sampling units, however much it resembles an attribute.
_UNIT_NAME = re.compile(
    r"(?<![a-z])(site|cent(er|re)|hospital|clinic|school|speaker|patient|subject|participant|user|customer|"
    r"author|session|batch|group|cluster|fold|date|day|week|month)s?(id)?(?![a-z])"
)


@dataclass(frozen=True, eq=False)
class Clusters:
    """The cluster of each example, numbered from 0, and a phrase that says what the clusters are."""

    cluster_of: np.ndarray
    description: str
    # For blocks of adjacent rows: the number of sampled rows in each, and the sums of their features.
    blocks: tuple[np.ndarray, np.ndarray] | None = None

    def runs(self, count: int) -> np.ndarray:
        """Merge adjacent blocks into at most `count` runs of similar size, and return each example's run.

        One site may have been cut into several blocks. Merging the most similar blocks first rejoins them.
        """
        assert self.blocks is not None
        firsts = np.arange(len(self.blocks[0]))
        while len(firsts) > count:
            sizes, sums = (np.add.reduceat(each, firsts) for each in self.blocks)
            firsts = np.delete(firsts, 1 + _cheapest_merge(sizes, sums, 2 * sizes.sum() / count))
        return np.searchsorted(firsts[1:], self.cluster_of, side="right")


_FOUND: WeakKeyDictionary[SplitData, Clusters | None] = WeakKeyDictionary()


def find_clusters(split: SplitData) -> Clusters | None:
    """Return the clusters of a split, or None if it has declared groups or its rows look independent.

    The test uses the store's own models, so a split that was derived from a stored one, with other weights
    or with blends as its sources, has the same clusters. It uses no random numbers.
    """
    stored = split.stored or split
    if stored not in _FOUND:
        _FOUND[stored] = _search(stored)
    return _FOUND[stored]


def _search(split: SplitData) -> Clusters | None:
    rows = np.arange(split.n_examples) if split.weights is None else np.flatnonzero(split.weights)
    if split.groups is not None or len(rows) < _MIN_ROWS or not split.present.any():
        return None
    sample = _RowSummaries.of(split, rows)
    candidates, strata = _by_columns(split, sample)
    if by_order := _by_order(split, sample, strata):
        candidates.append(by_order)

    best, needed = None, 0.0
    for clusters in candidates:  # The columns come first, from finest to coarsest, and then the row order.
        effects = _design_effects(sample.losses, clusters.cluster_of[sample.rows])
        if effects.max() >= _MIN_DESIGN_EFFECT and effects.mean() > needed:
            best, needed = clusters, _COARSER * effects.mean()
    return best


@dataclass(frozen=True, eq=False)
class _RowSummaries:
    """Summaries of some models' logits on some rows. The two-dimensional arrays are (row, model)."""

    split: SplitData
    models: np.ndarray
    rows: np.ndarray
    labels: np.ndarray  # These are the ensemble's predictions if the split has no labels.
    margins: np.ndarray  # The logit of the true class minus the largest other logit.
    leanings: np.ndarray  # The margin of the most common class, which reveals a bias towards that class.

    @classmethod
    def of(cls, split: SplitData, rows: np.ndarray) -> "_RowSummaries":
        """Read evenly spaced models, on all of `rows` if they are few and otherwise on evenly spaced runs."""
        present = np.flatnonzero(split.present)
        most = min(_MAX_MARGINS, _MAX_LOGITS // split.n_classes)
        count = min(len(present), _MAX_MODELS, len(rows) // 20, max(most // min(len(rows), 4096), 2))
        models = present[np.linspace(0, len(present) - 1, count).round().astype(int)]
        if len(rows) > (length := max(most // (count * _WINDOWS), 2)) * _WINDOWS:
            starts = np.linspace(0, len(rows) - length, _WINDOWS).astype(int)
            rows = rows[(starts[:, None] + np.arange(length)).ravel()]
        common = 0 if split.labels is None else int(np.bincount(split.labels).argmax())
        parts = [
            (labels, _margins(logits, labels), _margins(logits, np.full(len(labels), common)))
            for logits, labels in _read(split, models, rows)
        ]
        return cls(split, models, rows, *map(np.concatenate, zip(*parts, strict=True)))

    def scores(self) -> np.ndarray:
        """Bounded margins and leanings, in which a site's effect on a model is easiest to detect."""
        both = np.hstack([self.margins, self.leanings])
        both /= np.maximum(2 * np.median(np.abs(both), 0, overwrite_input=True), 1e-6)
        return np.tanh(both, out=both)

    @cached_property
    def losses(self) -> np.ndarray:
        """The mean log loss and error, and each model's difference from them, centred within classes."""
        columns = []
        for loss in (np.logaddexp(0, -np.maximum(self.margins, -10)), 1.0 * (self.margins < 0)):
            mean = loss.mean(1, keepdims=True)
            columns += [mean, loss - mean]
        return _standardised(_centred(np.hstack(columns), self.labels))

    @cached_property
    def keyed(self) -> slice:
        """The rows of the sample that have sort keys. A few are enough to recognise a sorted order."""
        return slice(None, None, len(self.rows) // _MAX_KEYED_ROWS + 1)

    @cached_property
    def sort_keys(self) -> np.ndarray:
        """The (row, key) ranks of each model's sort keys, of their means, and of the ensemble's own keys."""
        parts = []
        for logits, labels in _read(self.split, self.models, self.rows[self.keyed]):
            pooled = np.array([np.log(np.exp(log_softmax(logits)).mean(0) + 1e-12), logits.mean(0)])
            own = _sort_keys(logits, labels)
            parts.append(np.hstack([*own, own.mean(0), own.std(0), *_sort_keys(pooled, labels)]))
        return pd.DataFrame(np.vstack(parts)).rank().to_numpy()

    def features(self, strata: np.ndarray) -> np.ndarray:
        """The scores, centred within `strata` and decorrelated, after a first column for the difficulty.

        Decorrelating magnifies the small differences between similar models, which comparisons depend on.
        """
        values = _centred(self.scores(), strata)
        difficulty, values = -values[:, : len(self.models)].mean(1), _standardised(values)
        variances, axes = np.linalg.eigh(values.T @ values / len(values))
        axes, variances = axes[:, variances > 1e-5], variances[variances > 1e-5]
        values = values @ (axes / np.sqrt(variances) @ axes.T)
        values = np.column_stack([difficulty, values])
        values = _standardised(values)
        values = _centred(values.clip(-3, 3, out=values), strata)
        return _standardised(values)


def _read(split: SplitData, models: np.ndarray, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the (model, row, class) logits and the labels of the ascending `rows`, a few at a time."""
    step = max(_LOGITS_PER_READ // (len(models) * split.n_classes), 1)
    for some in np.split(rows, np.flatnonzero(np.diff(rows // step)) + 1):
        start, stop = int(some[0]), int(some[-1]) + 1
        block = np.empty((len(models), stop - start, split.n_classes), np.float32)
        split.read(models, start, stop, block)
        logits = block[:, some - start].astype(float)
        yield logits, logits.mean(0).argmax(1) if split.labels is None else split.labels[some]


def _margins(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return, as (row, model), the logit of each row's class minus the largest other logit."""
    rows, others = np.arange(len(classes)), logits.copy()
    others[:, rows, classes] = -np.inf
    return (logits[:, rows, classes] - others.max(2)).T.clip(-1e30, 1e30).astype(np.float32)


def _sort_keys(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, as (model, row, key), the quantities that people sort or bin examples by."""
    from scipy.special import entr

    probs = np.exp(log_softmax(logits))
    true, predictions = probs[:, np.arange(len(labels)), labels], probs.argmax(2)
    second, first = np.moveaxis(np.partition(probs, -2)[..., -2:], 2, 0)
    keys = [true, np.log(true + 1e-12), first, first - second, entr(probs).sum(2), predictions == labels]
    # Rounding restores the ties among probabilities of 0 and 1.
    return np.dstack(
        [*keys, predictions, probs[..., :_MAX_KEYED_CLASSES], logits[..., :_MAX_KEYED_CLASSES]]
    ).round(6)


def _by_columns(split: SplitData, sample: _RowSummaries) -> tuple[list[Clusters], np.ndarray]:
    """Return the columns that cluster the rows, finest first, and strata of the classes and attributes."""
    candidates, strata = list[Clusters](), sample.labels
    if not (columns := dict(_categorical_columns(split))):
        return candidates, strata
    features = sample.features(strata)
    for name in sorted(columns, key=lambda name: -columns[name].max()):
        codes = _numbered(columns[name][sample.rows])
        if _p_value(features, codes) >= _LEVEL / len(columns):
            continue
        if not _is_attribute(name, split.columns[name][sample.rows], codes, sample, features):
            count = int(columns[name].max()) + 1
            own = f"the split's own {count:,} folds"
            description = own if name == OWN_FOLDS else f"the {count:,} values of the column {name!r}"
            candidates.append(Clusters(columns[name], description))
        elif (crossed := _numbered(strata * (codes.max() + 1) + codes)).max() < len(codes) // 4:
            strata = crossed
    return candidates, strata


def _categorical_columns(split: SplitData) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and codes of the folds and of each annotated column whose values repeat."""
    for name, values in split.columns.items():
        if name == OWN_FOLDS or name not in SPECIAL_COLUMNS:
            codes = pd.factorize(values, use_na_sentinel=False)[0]
            if 1 < codes.max() + 1 <= 0.75 * len(codes):
                yield name, codes


def _is_attribute(
    name: str, values: np.ndarray, codes: np.ndarray, sample: _RowSummaries, features: np.ndarray
) -> bool:
    """Decide whether a column that explains the margins describes examples, rather than their origin."""
    sizes = np.bincount(codes)
    count, effective_count = len(sizes), sizes.sum() ** 2 / np.sum(sizes**2.0)
    if name == OWN_FOLDS:
        return count < 3
    if count < _MIN_CLUSTERS:
        return True
    if _UNIT_NAME.search(name.lower()):
        return False
    if effective_count < 2.5 or _is_like_label(codes, sample.labels):
        return True
    if values.dtype.kind in "iuf":
        ranks = pd.Series(values).rank(na_option="bottom").to_numpy()
        if _follows_scores(sample, ranks) or _is_trend(features, codes, ranks):
            return True
    if count > _MAX_GRADES:
        return False
    keys = _standardised(sample.sort_keys - sample.sort_keys.mean(0))
    is_binned_score = np.any(np.mean(_centred(keys, codes[sample.keyed]) ** 2, 0) < 0.25)
    return bool(is_binned_score) or _is_trend(features, codes, features[:, 0])


def _is_like_label(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Check whether the column is a second labelling of the classes.

    It is if it has no more values than there are classes, and predicting the label from it makes fewer than
    half the errors of always guessing the majority class.
    """
    if codes.max() > labels.max():
        return False
    cells = pd.DataFrame({"code": codes, "label": labels}).value_counts()
    errors = len(labels) - cells.groupby("code").max().sum()
    return bool(2 * errors < len(labels) - np.bincount(labels).max())


def _is_trend(features: np.ndarray, codes: np.ndarray, covariate: np.ndarray) -> bool:
    """Whether the clusters' mean features lie on a smooth curve in their mean `covariate`."""
    roots = np.sqrt(np.bincount(codes))[:, None]
    count, means = len(roots), _sums(features, codes) / roots
    along = _sums(_standardised(_centred(covariate[:, None], 0 * codes)), codes)[:, 0] / roots[:, 0] ** 2
    basis = np.vander(along, min(count // 2, 3)) * roots
    residuals = means - basis @ np.linalg.lstsq(basis, means, rcond=None)[0]
    freedom = (count - basis.shape[1]) * features.shape[1]
    excess = np.sum(means**2) / ((count - 1) * features.shape[1]) - 1
    return bool(np.sum(residuals**2) / freedom - 1 < 0.05 * excess + np.sqrt(2 / freedom))


def _by_order(split: SplitData, sample: _RowSummaries, strata: np.ndarray) -> Clusters | None:
    """Return blocks of adjacent rows, if nearby rows are alike and were not sorted by a score."""
    place, within = _places(split)
    order = np.argsort(place[sample.rows], kind="stable")
    features, size = sample.features(strata)[order], len(order)
    counts = [_MIN_CLUSTERS * 2**power for power in range(int(np.log2(size / (2 * _MIN_CLUSTERS))) + 1)]
    least = min(_p_value(features, np.arange(size) * count // size) for count in counts)
    if least >= _LEVEL / len(counts):
        return None
    if _follows_scores(sample, place[sample.rows]) or _is_sorted_by_a_model(split):
        return None
    firsts = _block_starts(features)
    starts = place[sample.rows][order][firsts]
    blocks = np.diff(firsts, append=size), np.add.reduceat(features, firsts)
    description = f"{len(starts):,} blocks of adjacent rows{within}"
    return Clusters(np.searchsorted(starts[1:], place, side="right"), description, blocks)


def _places(split: SplitData) -> tuple[np.ndarray, str]:
    """Return each row's place in the order. Rows that are sorted by label are placed within their class."""
    labels = split.labels
    if labels is None or np.count_nonzero(np.diff(labels)) >= np.count_nonzero(np.bincount(labels)):
        return np.arange(split.n_examples), ""
    within = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    return np.argsort(
        np.argsort((within + 0.5) / np.bincount(labels)[labels], kind="stable")
    ), " of each class"


def _follows_scores(sample: _RowSummaries, values: np.ndarray) -> bool:
    """Whether ordering the rows by `values` nearly sorts some sort key, overall or within each class."""
    order, labels = np.argsort(values[sample.keyed], kind="stable"), sample.labels[sample.keyed]
    by_class = order[np.argsort(labels[order], kind="stable")]
    orders = [(order, np.zeros(len(order), int))]
    if len(labels) >= 20 * len(np.unique(labels)):  # Smaller classes could look sorted by chance.
        orders.append((by_class, labels[by_class]))
    for rows, strata in orders:
        keys = _standardised(_centred(sample.sort_keys[rows], strata))
        for signed in (keys, -keys):
            offsets = strata[:, None] * 2.0 * np.ptp(keys)  # These keep the strata apart when sorting.
            if np.any(np.mean(signed * (np.sort(signed + offsets, 0) - offsets), 0) > 0.8):
                return True
    return False


def _is_sorted_by_a_model(split: SplitData) -> bool:
    """Whether a run of rows is exactly sorted by any model, which the sample may have left out."""
    rows, present = np.arange(_MIN_ROWS // 2) + split.n_examples // 3, np.flatnonzero(split.present)
    for models in np.array_split(present, len(present) // _MAX_MODELS + 1):
        keys = [_sort_keys(logits, labels) for logits, labels in _read(split, models, rows)]
        steps = np.sign(np.diff(np.concatenate(keys, 1), axis=1))
        moves = np.count_nonzero(steps, axis=1)
        if np.any((np.abs(steps.sum(1)) == moves) & (moves >= len(rows) // 2)):
            return True
    return False


def _block_starts(features: np.ndarray) -> np.ndarray:
    """Cut the rows into blocks that are nearly independent of one another, and return their first rows.

    Adjacent blocks are merged by Ward's criterion, which recovers the boundaries of sites. Blocks that are
    too short miss some of the variance, and too few estimate it badly, so the partition that is kept has the
    highest variance times its number of blocks to the power 0.3: halving that number must gain
    about a quarter in variance. No block may hold more than half of the rows.
    """
    size = len(features)
    starts = np.unique(np.linspace(0, size, min(_FINEST_BLOCKS, size // 4), endpoint=False).astype(int))
    totals = np.vstack([np.zeros(features.shape[1]), features.cumsum(0, dtype=float)])
    edges, best, highest = np.append(starts, size), starts, 0.0
    while (count := len(edges) - 1) >= _MIN_CLUSTERS:
        sums, sizes = np.diff(totals[edges], axis=0), np.diff(edges)
        merit = np.sum(sums**2) / (1 - np.sum((sizes / size) ** 2)) * count**0.3
        if count <= _MAX_BLOCKS and merit > highest:
            best, highest = edges[:-1], float(merit)
        edges = np.delete(edges, 1 + _cheapest_merge(sizes, sums, size / 2))
    return best


def _cheapest_merge(sizes: np.ndarray, sums: np.ndarray, largest: float) -> int:
    """Return the block that Ward's criterion would merge with the next, into at most `largest` rows."""
    joined = sizes[:-1] + sizes[1:]
    costs = np.sum(np.diff(sums / sizes[:, None], axis=0) ** 2, 1) * sizes[:-1] * sizes[1:] / joined
    return int(np.where(joined > largest, np.inf, costs).argmin())


def _p_value(features: np.ndarray, codes: np.ndarray) -> float:
    """Test that rows of one cluster are uncorrelated, in all the features together and in each alone.

    This is an analysis of variance without each row's own square, so that outliers and unequal variances do
    not count as clustering.
    """
    from scipy.special import chdtrc

    sizes = np.bincount(codes)
    freedom = float(np.sum(1 - 1 / sizes))
    if not features.size or len(sizes) < 2 or freedom < 1:
        return 1.0
    products = -np.einsum("i,ij,ij->j", 1 / sizes[codes], features, features)
    products += [np.sum(np.bincount(codes, column) ** 2 / sizes) for column in features.T]
    statistics = np.maximum(products + freedom, 0)
    freedom = max(freedom - 1, 1)
    # Correlated features, such as copies of one model, count as fewer.
    count = len(statistics) ** 2 / np.sum((features.T @ features / len(features)) ** 2)
    together = chdtrc(freedom * count, statistics.mean() * count)
    return float(2 * min(together, len(statistics) * chdtrc(freedom, statistics.max())))


def _design_effects(features: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The variance of each standardised feature's mean over clusters, relative to that over rows."""
    kept = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
    return np.sum(_sums(features, codes) ** 2, 0) / (len(codes) * kept) if features.size else np.zeros(1)


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _sums(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Sum the rows of `values` that have the same code."""
    sums = np.empty((codes.max() + 1, values.shape[1]))
    for column, each in enumerate(values.T):
        sums[:, column] = np.bincount(codes, each)
    return sums


def _centred(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Subtract from each row the mean of the rows that have its code."""
    means = (_sums(values, codes) / np.maximum(np.bincount(codes), 1)[:, None]).astype(values.dtype)[codes]
    return np.subtract(values, means, out=means)


def _standardised(centred: np.ndarray) -> np.ndarray:
    """Scale each centred column to unit variance, and drop those that are constant."""
    scales = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    kept = centred[:, scales > 1e-6]
    kept /= scales[scales > 1e-6]
    return kept
