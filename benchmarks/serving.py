"""Time `recipe.apply` on one row beside the same formula written by hand in NumPy."""

import timeit
from functools import partial

import numpy as np
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks.timing import machine, median_seconds
from ensemble_diag.scores.conversion import Reading

CALLS = 300


def by_hand(
    scores: dict[str, np.ndarray], recipe: ed.Recipe, kind: str, weights: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """For one row only, and with no check of any kind."""
    values = np.concatenate([scores[name] for name in recipe.members])
    if recipe.pooling == "logit":
        pooled = weights @ (np.log(np.maximum(values, 1e-12)) if kind == "probs" else values)
    else:
        if kind == "logits":
            values = np.exp(values - values.max(-1, keepdims=True))
            values /= values.sum(-1, keepdims=True)
        pooled = np.log(weights @ values)
    pooled = pooled / recipe.temperature - offsets
    pooled = np.exp(pooled - pooled.max(-1, keepdims=True))
    return pooled / pooled.sum(-1, keepdims=True)


def compare(n_members: int, n_classes: int, kind: str, pooling: str) -> str:
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (n_members, 1, n_classes))
    scores = {f"m{at}": softmax(row, -1) if kind == "probs" else row for at, row in enumerate(logits)}
    weights, ratios = rng.dirichlet(np.ones(n_members)), rng.normal(size=n_classes)
    recipe = ed.Recipe(
        members=list(scores),
        weights=weights.tolist(),
        pooling=pooling,
        temperature=0.9,
        classes=list(map(str, range(n_classes))),
        offsets=(-0.5 * ratios).tolist(),
        fit="val",
        scores={},
        readings=dict.fromkeys(scores, Reading(kind, "all")),
    )
    calls = {
        "apply": partial(recipe.apply, scores),
        "hand": partial(by_hand, scores, recipe, kind, weights, 0.5 * ratios),
    }
    np.testing.assert_allclose(calls["apply"]()[0], calls["hand"](), atol=1e-6)
    seconds = median_seconds(
        {name: partial(timeit.timeit, call, number=CALLS) for name, call in calls.items()}, 21
    )
    return f"{seconds['apply'] / CALLS * 1e6:.0f} us, {seconds['apply'] / seconds['hand']:.1f} times"


if __name__ == "__main__":
    print(machine())
    for shape in ((3, 2), (5, 10), (16, 10), (5, 1000)):
        for kind in ("logits", "probs"):
            cells = [f"{pooling}: {compare(*shape, kind, pooling)}" for pooling in ("logit", "prob")]
            print(f"{shape[0]} members x {shape[1]} classes, {kind}", *cells, sep=" | ")
