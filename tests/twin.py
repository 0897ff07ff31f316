"""The reference definitions of the metrics, in plain float64 NumPy. The engine is compared with them."""

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

AREAS = ("roc_auc", "average_precision")
MOST_FOR_AREAS = 17  # classes; the twin is slow on more
RANKING = ("cal_roc_auc", "cal_pr_auc", "error_ap", "aurc", *AREAS)
COUNTING = (
    "accuracy",
    "balanced_accuracy",
    "f1",
    "mcc",
    "kappa",
    "quadratic_kappa",
    "precision",
    "recall",
    "binary_f1",
)


def pool(logits, weights, pooling):
    """Pooled log-probabilities (example, class) of logits (member, example, class)."""
    logits, weights = np.asarray(logits, float), np.asarray(weights, float)[:, None, None]
    if pooling == "logit" or len(logits) == 1:
        return log_softmax((weights * logits).sum(0) / weights.sum(), -1)
    if pooling == "median":  # of whole weights
        return log_softmax(
            np.log(np.median(np.repeat(softmax(logits, -1), weights.ravel().astype(int), 0), 0)), -1
        )
    alpha = 1 if pooling == "prob" else float(pooling.removeprefix("power(").removesuffix(")"))
    pooled = logsumexp(alpha * log_softmax(logits, -1) + np.log(weights / weights.sum()), 0)
    return pooled if alpha == 1 else log_softmax(pooled / alpha, -1)


def vote(logits, weights):
    ballots = np.eye(logits.shape[-1])[logits.argmax(-1)]
    return np.tensordot(np.asarray(weights, float), ballots, 1).argmax(-1)


def sureness(log_probs):
    """Return `-log(1 - confidence)` for each example."""
    others = log_probs.copy()
    others[np.arange(len(others)), log_probs.argmax(-1)] = -np.inf
    return -logsumexp(others, -1)


def ratio(above, below):
    return above / below if below else np.nan


def per_example(log_probs, labels):
    rows, classes = np.arange(len(labels)), np.arange(log_probs.shape[1])
    true = log_probs[rows, labels][:, None]
    ahead = (log_probs > true) | ((log_probs == true) & (classes < labels[:, None]))
    return {
        "accuracy": (log_probs.argmax(-1) == labels).astype(float),
        "top5_accuracy": (ahead.sum(1) < 5).astype(float),
        "nll": -true[:, 0],
        "brier": ((np.exp(log_probs) - (classes == labels[:, None])) ** 2).sum(1),
    }


def f1_by_class(guesses, labels, classes):
    return np.array(
        [
            ratio(2 * np.sum((guesses == c) & (labels == c)), np.sum(guesses == c) + np.sum(labels == c))
            for c in range(classes)
        ]
    )


def counting_metrics(guesses, labels, classes):
    others = np.meshgrid(guesses, labels)  # every guess against every label, as chance would pair them
    spread = np.sqrt(np.mean(guesses != guesses[:, None]) * np.mean(labels != labels[:, None]))
    chance = np.mean(others[0] != others[1])
    hits = np.sum((guesses == 1) & (labels == 1))
    of_positives = {
        "precision": hits / max(np.sum(guesses == 1), 1),
        "recall": ratio(hits, np.sum(labels == 1)),
        "binary_f1": ratio(2 * hits, np.sum(guesses == 1) + np.sum(labels == 1)),
    }
    return (of_positives if classes == 2 else {}) | {
        "mcc": (chance - np.mean(guesses != labels)) / spread if spread else 0,
        "kappa": 1 - ratio(np.mean(guesses != labels), chance),
        "quadratic_kappa": 1 - ratio(np.mean((guesses - labels) ** 2), np.mean((others[0] - others[1]) ** 2)),
        "accuracy": np.mean(guesses == labels),
        "balanced_accuracy": np.mean([np.mean(guesses[labels == c] == c) for c in np.unique(labels)]),
        "f1": np.nanmean(f1_by_class(guesses, labels, classes)),
    }


def area_under_roc(positive, scores):
    above, below = scores[positive][:, None], scores[~positive]
    return ratio(np.sum(above > below) + np.sum(above == below) / 2, above.size * below.size)


def precision_and_recall(positive, scores):
    """One point for each distinct score, from the highest down, after (recall 0, precision 1)."""
    taken = scores >= np.unique(scores)[::-1, None]
    hits = (taken & positive).sum(1)
    return np.append(1, hits / taken.sum(1)), np.append(0, hits / positive.sum())


def risks(right, scores):
    """The error rate among the k surest examples, for every k."""
    errors = np.array([np.mean(~right[scores == score]) for score in np.sort(scores)[::-1]])
    return np.cumsum(errors) / np.arange(1, len(right) + 1)


def confidence_bins(log_probs):
    return np.minimum(np.floor(15 * (np.exp(log_probs.max(-1)) + 1e-6)), 14).astype(int)


def metrics(log_probs, labels):
    guesses, scores = log_probs.argmax(-1), sureness(log_probs)
    right = guesses == labels
    found = {name: values.mean() for name, values in per_example(log_probs, labels).items()}
    found |= counting_metrics(guesses, labels, log_probs.shape[1])
    excess = np.bincount(confidence_bins(log_probs), right - np.exp(log_probs.max(-1)))
    found["ece"] = np.abs(excess).sum() / len(labels)
    found["cal_roc_auc"] = area_under_roc(right, scores)
    found["cal_pr_auc"] = np.trapezoid(*precision_and_recall(right, scores)) if right.any() else np.nan
    found["error_ap"] = np.nan
    if not right.all():
        precision, recall = precision_and_recall(~right, -scores)
        found["error_ap"] = np.diff(recall) @ precision[1:]
    found["aurc"] = risks(right, scores).mean()
    return found | (areas(log_probs, labels) if log_probs.shape[1] <= MOST_FOR_AREAS else {})


def log_odds(log_probs, classes):
    return np.stack([log_probs[:, c] - logsumexp(np.delete(log_probs, c, 1), 1) for c in classes], 1)


def areas(log_probs, labels):
    classes = [1] if log_probs.shape[1] == 2 else np.unique(labels)
    each = []
    for c, scores in zip(classes, log_odds(log_probs, classes).T, strict=True):
        if log_probs.shape[1] > 2:
            scores = scores.round(10)  # equal odds that were summed in another order
        precision, recall = (
            precision_and_recall(labels == c, scores) if c in labels else ([1, np.nan], [0, 1])
        )
        each.append((area_under_roc(labels == c, scores), np.diff(recall) @ precision[1:]))
    return dict(zip(AREAS, np.mean(each, 0), strict=True))


def evaluate(logits, weights, labels, pooling):
    if pooling == "vote":
        return counting_metrics(vote(logits, weights), labels, logits.shape[-1])
    if pooling == "single":
        each = [evaluate(member[None], [1], labels, "logit") for member in logits]
        return {name: np.average([found[name] for found in each], weights=weights) for name in each[0]}
    return metrics(pool(logits, weights, pooling), labels)


def loss_by_example(logits, weights, labels, loss, pooling):
    if loss == "zero_one":
        guesses = vote(logits, weights) if pooling == "vote" else pool(logits, weights, pooling).argmax(-1)
        return (guesses != labels).astype(float)
    return per_example(pool(logits, weights, pooling), labels)[loss]


def bias_and_variance(family, labels, loss):
    """Return each example's bias and variance, each from its own definition and not as a difference."""
    ones = np.ones(len(family))
    centroid = {"nll": "logit", "brier": "prob", "zero_one": "vote"}[loss]
    bias = loss_by_example(family, ones, labels, loss, centroid)
    if loss == "zero_one":
        return bias, np.mean(family.argmax(-1) != labels, 0) - bias
    centre, members = pool(family, ones, centroid), log_softmax(family.astype(float), -1)
    spread = np.exp(centre) * (centre - members) if loss == "nll" else (np.exp(members) - np.exp(centre)) ** 2
    return bias, spread.sum(-1).mean(0)


def jackknifed(family, labels, loss):
    without = [bias_and_variance(np.delete(family, i, 0), labels, loss) for i in range(len(family))]
    return len(family) * np.array(bias_and_variance(family, labels, loss)) - (len(family) - 1) * np.mean(
        without, 0
    )
