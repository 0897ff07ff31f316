"""The NLL that `select` promises beside the NLL that it gets on new data, for rows in several orders.

Each trial is also run with random folds, given as the split's own, to show what the order of rows is worth.
Usage: python -m benchmarks.row_order [TRIALS].
"""

import sys
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks import blenders
from benchmarks.timing import machine

MODELS, CLASSES, SITES, ROWS_PER_SITE, NEW_SITES = 20, 4, 6, 500, 60
ROWS = SITES * ROWS_PER_SITE
Rows = tuple[np.ndarray, np.ndarray]  # (model, example, class) logits, and labels


def draw(rng: np.random.Generator, mixes: np.ndarray, biases: np.ndarray | float) -> Rows:
    """Draw a row for each of `mixes`. Models share a signal and some noise, and add noise of their own."""
    labels = (rng.random((len(mixes), 1)) > mixes.cumsum(1)[:, :-1]).sum(1)
    shared = 1.3 * np.eye(CLASSES)[labels] + rng.normal(size=mixes.shape)
    return shared + biases + rng.normal(0, 0.4, (MODELS, *mixes.shape)), labels


def at_sites(rng: np.random.Generator, sites: int, rows: int) -> Rows:
    """Each site has its own class mix, and each model its own bias for each site and class."""
    mixes, biases = rng.dirichlet(np.full(CLASSES, 4), sites), rng.normal(0, 0.4, (MODELS, sites, CLASSES))
    return draw(rng, mixes.repeat(rows, 0), biases.repeat(rows, 1))


def sites_in_order(rng: np.random.Generator) -> tuple[Rows, Rows]:
    return at_sites(rng, SITES, ROWS_PER_SITE), at_sites(rng, NEW_SITES, 200)


def drift(rng: np.random.Generator) -> tuple[Rows, Rows]:
    """The class mix and the biases wander, over about 500 rows. The new data are the next 3,000 rows."""
    from scipy.signal import lfilter

    kept = np.exp(-1 / ROWS_PER_SITE)
    steps = rng.normal(0, 0.4 * np.sqrt(1 - kept**2), (MODELS + 1, 3 * ROWS, CLASSES))
    walks = lfilter([1], [1, -kept], steps, axis=1)[:, ROWS:]
    logits, labels = draw(rng, softmax(walks[0], 1), walks[1:])
    return (logits[:, :ROWS], labels[:ROWS]), (logits[:, ROWS:], labels[ROWS:])


def independent(key: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Callable:
    """Independent rows, sorted by a function of the logits and the labels. Each model has fixed biases."""

    def make(rng: np.random.Generator) -> tuple[Rows, Rows]:
        mix, biases = rng.dirichlet(np.full(CLASSES, 4)), rng.normal(0, 0.4, (MODELS, 1, CLASSES))
        (logits, labels), new = (draw(rng, np.tile(mix, (rows, 1)), biases) for rows in (ROWS, 4 * ROWS))
        order = np.argsort(key(logits, labels), kind="stable")
        return (logits[:, order], labels[order]), new

    return make


ORDERS = {
    "sites in order": sites_in_order,
    "drift over time": drift,
    "sorted by label": independent(lambda _, labels: labels),
    "sorted by confidence": independent(lambda logits, _: softmax(logits[0], 1).max(1)),
    "shuffled": independent(lambda _, labels: np.arange(len(labels))),
}


def trial(fit: Rows, new: Rows, rng: np.random.Generator) -> dict[str, float]:
    found = {"plain average": blenders.nll(softmax(new[0], -1).mean(0), new[1])}
    for name in ("default", "random folds"):
        store = ed.LogitStore.from_arrays(*fit, kind="logits", split="val")
        if name != "default":
            store.annotate("val", folds=rng.permutation(ROWS) % 5)
        recipe = ed.select(store)
        reached = blenders.nll(recipe.apply(dict(zip(store.models.index, new[0], strict=True))), new[1])
        found |= {name: reached, f"{name}, excess": reached / recipe.scores.loc["recipe", "nll"] - 1}
    return found


def measure(order: str, trials: int) -> dict[str, float]:
    rngs = map(np.random.default_rng, range(trials))
    found = pd.DataFrame([trial(*ORDERS[order](rng), rng) for rng in rngs])
    excess = found["default, excess"]
    return {
        "new over promised: mean": excess.mean(),
        "median": excess.median(),
        "worst": excess.max(),
        "mean with random folds": found["random folds, excess"].mean(),
        "new NLL against random folds": (found["default"] / found["random folds"]).mean() - 1,
        "against the plain average": (found["default"] / found["plain average"]).mean() - 1,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    print(f"{machine()}\n{count} trials of {MODELS} x {ROWS:,} x {CLASSES}\n")
    print(pd.DataFrame({order: measure(order, count) for order in ORDERS}).T.to_markdown(floatfmt="+.2%"))
