"""Cut a split into parts that respect the order of its rows.

Files often come site by site or in time order, with no column that says so. A random cut then puts each site
on both sides, and the held-out score is too good. So each class's rows are cut into contiguous blocks, as
scikit-learn's unshuffled `StratifiedKFold` does. On shuffled rows that is the same as a random cut.
"""

import numpy as np

from ensemble_diag.poolings import softmax
from ensemble_diag.store.records import SplitData

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples, modulo 1, are spread evenly.
# The check for sorted rows reads this many short runs of rows, of a few models, so its cost is fixed.
_RUNS, _ROWS_PER_RUN, _MOST_MODELS, _MOST_CLASSES = 32, 16, 24, 20
# Rows count as sorted if a score moves one way in this share of the pairs, and there are enough pairs.
_SORTED_SHARE, _LEAST_PAIRS = 0.9, 30


def cutting_order(split: SplitData, rows: np.ndarray, seed: int) -> np.ndarray:
    """Arrange the ascending `rows` so that any slice of them is a contiguous block of each class.

    Every slice has about the split's class mix. With a seed of 0 the blocks start at the first row; another
    seed moves the start, and wraps around. Rows that are sorted by a score are shuffled first, because
    their blocks would hold only easy or only hard examples.
    """
    if _is_sorted_by_a_score(split):
        rows = np.random.default_rng(seed).permutation(rows)
    labels = np.zeros(len(rows), int) if split.labels is None else split.labels[rows]
    sizes = np.bincount(labels)[labels]
    # Each class starts at its mean position in the file, so that tiny classes do not all share one block.
    phases = np.bincount(labels, np.arange(len(rows)) + 0.5)[labels] / (sizes * len(rows))
    ordered = rows[np.argsort((_ranks_within_class(labels) + phases) / sizes, kind="stable")]
    return np.roll(ordered, round(seed * _GOLDEN_RATIO % 1 * len(rows)))


def _ranks_within_class(labels: np.ndarray) -> np.ndarray:
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _is_sorted_by_a_score(split: SplitData) -> bool:
    """Test for a steep trend within classes, with the sign test of Cox and Stuart (1955).

    Each sampled row is paired with the row of its class that comes half of that class's sample later.
    """
    if not split.present.any():
        return False
    labels, scores = _sampled_scores(split)
    order = np.argsort(labels, kind="stable")
    halves = (np.bincount(labels)[labels] // 2)[order]
    first = np.flatnonzero(_ranks_within_class(labels)[order] < halves)
    changes = scores[order[first + halves[first]]] - scores[order[first]]
    rises, falls = (changes > 0).sum(0), (changes < 0).sum(0)
    pairs = rises + falls
    return bool(((pairs >= _LEAST_PAIRS) & (np.maximum(rises, falls) >= _SORTED_SHARE * pairs)).any())


def _sampled_scores(split: SplitData) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of a sample of rows, and the (row, score) values that people sort files by.

    The scores are the confidence, the predicted class, and the probabilities of the true class and of each
    class, for some of the models and for their average.
    """
    models = np.flatnonzero(split.present)
    models = models[:: -(-len(models) // _MOST_MODELS)]
    stride = max(-(-split.n_examples // _RUNS), _ROWS_PER_RUN)
    all_labels, all_scores = [], []
    for start in range(0, split.n_examples, stride):
        stop = min(start + _ROWS_PER_RUN, split.n_examples)
        logits = np.empty((len(models), stop - start, split.n_classes), np.float32)
        split.read(models, start, stop, logits)
        probs = softmax(logits)
        probs = np.concatenate([probs, probs.mean(0, keepdims=True)])
        labels = np.zeros(stop - start, int) if split.labels is None else split.labels[start:stop]
        of_true_class = probs[:, np.arange(len(labels)), labels]
        scores = np.dstack([probs.max(2), probs.argmax(2), of_true_class, probs[..., :_MOST_CLASSES]])
        all_labels.append(labels)
        all_scores.append(np.hstack(list(scores)).astype(np.float32))
    return np.concatenate(all_labels), np.concatenate(all_scores)
