"""Plain float64 definitions of what `inspect`, `confusion` and `detect` give."""

import numpy as np
from scipy.special import entr, logsumexp, softmax

from tests import twin


def suspect(probs, labels, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    thresholds = {
        c: np.average(probs[labels == c, c], weights=weights[labels == c]) for c in set(labels[weights > 0])
    }
    found = []
    for row, label in zip(probs, labels, strict=True):
        reached = {c: row[c] for c, least in thresholds.items() if row[c] >= least * (1 - 1e-6)}
        found.append(bool(reached) and reached.get(label, -1) < max(reached.values()) * (1 - 1e-14))
    return np.array(found)


def entropy(log_probs):
    """Return the entropy. The top class's term is computed from the others, to keep a tiny value accurate."""
    others = np.sort(log_probs, -1)[..., :-1]
    rest = np.exp(logsumexp(others, -1))
    return entr(np.exp(others)).sum(-1) - (1 - rest) * np.log1p(-rest)


def mutual_information(logits, weights):
    members = [entr(softmax(each.astype(float), -1)).sum(-1) for each in logits]
    pooled = entr(np.exp(twin.pool(logits, weights, "prob"))).sum(-1)
    return pooled - np.average(members, axis=0, weights=weights)


def scores(logits, weights, pooling):
    """Return the three detection scores, each of which increases with uncertainty."""
    pooled = twin.pool(logits, weights, pooling)
    members = np.average([entropy(twin.pool([each], [1], "logit")) for each in logits], 0, weights)
    return -twin.sureness(pooled), entropy(pooled), entropy(twin.pool(logits, weights, "prob")) - members


def separation(reference, other, reference_weights=None, other_weights=None):
    """The ROC area over every pair, and the share of `other` that passes."""
    own = np.ones(len(reference)) if reference_weights is None else reference_weights
    theirs = np.ones(len(other)) if other_weights is None else other_weights
    area = theirs @ (np.sign(np.subtract.outer(other, reference)) + 1) @ own / (2 * own.sum() * theirs.sum())
    threshold = min(value for value in reference if own[reference <= value].sum() >= 0.95 * own.sum() - 1e-9)
    return area, np.average(other <= threshold, weights=theirs)
