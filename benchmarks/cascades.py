"""What cascades save, whether their guarantees hold, and what `Recipe.run` adds to the models' time.

Name the parts to run: cuts, exact, combined, zoos, order or overhead. All but the last need
ENSEMBLE_DIAG_DATA.
"""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import binom

import ensemble_diag as ed
from ensemble_diag.recipes.cascade_search import CascadePlan, EarlyStage, Trace, _CascadeSearch

MAX_CHANGE = 0.01


def resnets(data: Path) -> tuple[np.ndarray, np.ndarray]:
    folder = data / "cifar10-resnet18" / "test"
    logits = np.stack([np.load(path) for path in sorted(folder.glob("*seed*.npy"))])
    return logits, np.load(folder / "labels.npy")


def store_of(scores: np.ndarray, labels: np.ndarray, kind: str, **rows: np.ndarray) -> ed.LogitStore:
    store = ed.LogitStore()
    for split, own in rows.items():
        for number, model in enumerate(scores):
            store.add(str(number), model[own], labels=labels[own], split=split, kind=kind)
    return store


def tried(recipe: ed.Recipe, cascade: ed.Recipe, scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Run a cascade on new examples, and compare it with the recipe that it was made from."""
    assert cascade.cascade is not None
    models = {str(number): model.__getitem__ for number, model in enumerate(scores)}
    found = cascade.run(models, np.arange(len(labels)), outputs=["label", "stage", "probabilities"])
    whole = recipe.run(models, np.arange(len(labels)), outputs=["label", "probabilities"])
    own, of_whole = (
        -np.log(np.maximum(each["probabilities"][np.arange(len(labels)), labels.astype(int)], 1e-12)).mean()
        for each in (found, whole)
    )
    costs = np.array([stage["cost"] for stage in cascade.cascade["stages"]])
    return {
        "members": costs[-1],
        "cost": costs[found["stage"]].mean(),
        "changed": np.mean(found["label"] != whole["label"]),
        "accuracy": np.mean(found["label"] == labels),
        "accuracy of all": np.mean(whole["label"] == labels),
        "nll": own,
        "nll of all": of_whole,
    }


def running_means(held: np.ndarray, new: np.ndarray, whole: np.ndarray) -> float:
    """Return the cost of the plain cascade: running means in a fixed order, and one threshold."""
    means = [softmax(each, axis=2).cumsum(axis=0) for each in (held, new)]
    confidence = [each.max(axis=2) / each.sum(axis=2) for each in means]
    changes = means[0].argmax(axis=2) != whole
    changes[-1], cost = False, float(len(held))
    for each in confidence:
        each[-1] = 1
    for threshold in 1 - np.geomspace(1e-4, 0.8, 200):
        exits = (confidence[0] >= threshold).argmax(axis=0)
        if binom.cdf(changes[exits, np.arange(len(whole))].sum(), len(whole), MAX_CHANGE) > 0.05:
            break
        cost = 1 + (confidence[1] >= threshold).argmax(axis=0).mean()
    return cost


def cuts(data: Path, count: int = 200) -> pd.DataFrame:
    """Select on 2,500 of the ResNet-18s' examples, test the cascade on 2,500, and try it on the rest."""
    (logits, labels), rng, rows = resnets(data), np.random.default_rng(0), []
    for _ in range(count):
        val, held, new = np.split(rng.permutation(len(labels)), [2_500, 5_000])
        store = store_of(logits, labels, "logits", val=val, test=held)
        recipe = ed.select(store)
        found = tried(recipe, recipe.with_cascade(store), logits[:, new], labels[new])
        whole = recipe.predict({str(number): each[held] for number, each in enumerate(logits)})
        found["running means"] = running_means(logits[:, held], logits[:, new], whole)
        found["above"] = found["changed"] > MAX_CHANGE
        chance = binom.sf(round(found["changed"] * len(new)) - 1, len(new), MAX_CHANGE)
        rows.append(found | {"above beyond chance": chance < 0.05})
    return pd.DataFrame(rows).astype(float).agg(["mean", "median", "min", "max"])


def exact(data: Path, count: int = 200, draws_per_blend: int = 20) -> pd.DataFrame:
    """Count the misses of the guarantee without sampling error.

    The 7,500 examples that a blend did not see are taken as the population. The 2,500 held-out ones are drawn
    from them with replacement, so the rate on all 7,500 is exactly the one of which the guarantee speaks.
    """
    (logits, labels), rng, rows = resnets(data), np.random.default_rng(0), []
    for draw in range(count):
        if draw % draws_per_blend == 0:
            val, rest = np.split(rng.permutation(len(labels)), [2_500])
            recipe = ed.select(store_of(logits, labels, "logits", val=val))
        cascade = recipe.with_cascade(
            store_of(logits, labels, "logits", val=val, test=rng.choice(rest, 2_500))
        )
        found = tried(recipe, cascade, logits[:, rest], labels[rest])
        rows.append(found | {"missed": float(found["changed"] > MAX_CHANGE)})
    return pd.DataFrame(rows).agg(["mean", "min", "max"])


def combined(data: Path, count: int = 200) -> pd.DataFrame:
    """Fit a recall of 0.9 for "cat", sets and then a cascade, all on the same 2,500 examples."""
    (logits, labels), rng, rows = resnets(data), np.random.default_rng(0), []
    cat, labels = softmax(logits.astype(float), axis=2)[..., 3], labels == 3
    val, rest = np.split(rng.permutation(len(labels)), [2_500])
    recipe = ed.select(store_of(cat, labels, "probs", val=val))
    scores, labels_of_rest = {str(number): each[rest] for number, each in enumerate(cat)}, labels[rest]
    for _ in range(count):
        store = store_of(cat, labels, "probs", val=val, test=rng.choice(rest, 2_500))
        before = recipe.with_threshold(store, recall=0.9).with_sets(store, alpha=0.02)
        cascade = before.with_cascade(store)
        found = tried(before, cascade, cat[:, rest], labels_of_rest)
        found["recall"] = cascade.predict(scores)[labels_of_rest].mean()
        found["coverage"] = cascade.predict_set(scores)[np.arange(len(rest)), 1 * labels_of_rest].mean()
        found["change missed"], found["recall missed"] = found["changed"] > MAX_CHANGE, found["recall"] < 0.9
        rows.append(found | {"missed without cascade": before.predict(scores)[labels_of_rest].mean() < 0.9})
    return pd.DataFrame(rows).astype(float).agg(["mean", "min", "max"])


def zoos(data: Path) -> pd.DataFrame:
    """Fit one cascade on each zoo, where every model costs 1, and try it on examples that it never saw."""
    rows = {}
    long_tailed = ed.open_store(Path(__file__).parents[1] / "examples" / "cifar10-lt-resnet32.h5")
    for family, names in long_tailed.models.groupby("loss").groups.items():
        test = long_tailed.sel(model=list(names[:5])).to_xarray("test")
        logits, labels = test["logits"].values, test["labels"].values
        val, held, new = np.split(np.random.default_rng(0).permutation(len(labels)), [2_500, 5_000])
        store = store_of(logits, labels, "logits", val=val, test=held)
        recipe = ed.select(store)
        found = tried(recipe, recipe.with_cascade(store), logits[:, new], labels[new])
        whole = recipe.predict({str(number): each[held] for number, each in enumerate(logits)})
        plain = running_means(logits[:, held], logits[:, new], whole)
        rows[f"ResNet-32, {family}"] = found | {"running means": plain}
    for path in sorted((data / "strong-zoos").glob("*.npz")):
        with np.load(path) as zoo:
            labels = zoo["val_labels"]
            val, held = np.array_split(np.random.default_rng(0).permutation(len(labels)), 2)
            store = store_of(zoo["val"], labels, "probs", val=val, test=held)
            if len(held) >= 300:
                recipe = ed.select(store)
                rows[path.stem] = tried(recipe, recipe.with_cascade(store), zoo["test"], zoo["test_labels"])
                rows[path.stem]["held out"] = len(held)
    return pd.DataFrame(rows).T


def order(data: Path) -> pd.DataFrame:
    """Set the chosen order of five diverse CIFAR-10 networks against all others, under made-up costs.

    Each order gets the same kind of stages, and the highest level that 7,500 other examples allow.
    """
    (logits, labels), folder = resnets(data), data / "as-published"
    files = ("lenet-5-cifar-10.npz", "wideresnet-16-4-cifar-10.npz")
    probs = [np.load(folder / "netcal" / "cifar10" / name)["predictions"] for name in files]
    for name, first in (("resnet-110.csv", 11), ("human_model_truth_cifar10h.csv", 10)):
        probs.append(np.loadtxt(folder / "cifar10h" / name, delimiter=",")[:, first : first + 10])
    logits = np.array([*np.log(np.maximum(probs, 1e-30)), logits[0]], np.float32)
    val, rest = np.split(np.random.default_rng(0).permutation(len(labels)), [2_500])
    recipe = ed.select(store_of(logits, labels, "logits", val=val))
    members = list(map(int, recipe.members))
    logits, everyone = logits[members], range(len(members))
    search = _CascadeSearch(recipe, logits[:, val], recipe.apply(logits[:, val]))
    whole = recipe.predict(logits[:, rest])

    @cache
    def stage(so_far: frozenset[int]) -> tuple[EarlyStage, Trace]:
        fitted = search.stage(np.array(sorted(so_far)))[0]
        return fitted, CascadePlan(recipe, np.ones(len(members)), [fitted]).trace(iter([logits[:, rest]]))

    def mean_cost(ordered: Sequence[int], costs: np.ndarray) -> float:
        stages, traces = zip(*(stage(frozenset(ordered[:size])) for size in everyone[1:]), strict=True)
        plan, trace = CascadePlan(recipe, costs, stages), Trace(*np.concatenate(traces, axis=1))
        return plan.stage_costs[plan.exits(trace, plan.safe_levels(trace, whole, MAX_CHANGE)[-1])].mean()

    rows = {}
    for given in ([1, 1, 1, 1, 1], [1, 2, 8, 1, 4], [1, 390, 255, 40, 555]):
        costs = np.array(given, float)[members]
        chosen = CascadePlan.fit(recipe, logits[:, val], costs, MAX_CHANGE).stages[-1].members.tolist()
        rows[str(given)] = {
            "all members": costs.sum(),
            "chosen": mean_cost(chosen, costs),
            "best order": min(mean_cost(each, costs) for each in permutations(everyone)),
            "cheapest first": mean_cost(np.lexsort([np.negative(recipe.weights), costs]).tolist(), costs),
            "heaviest first": mean_cost(np.argsort(recipe.weights)[::-1].tolist(), costs),
        }
    return pd.DataFrame(rows).T


def overhead() -> pd.DataFrame:
    """Time `run` around five models that only look their scores up, in microseconds."""
    rng, rows = np.random.default_rng(0), {}
    labels = rng.integers(10, size=6_000)
    logits = 7 * np.eye(10)[labels] + rng.normal(0, 1.5, (6_000, 10)) + rng.normal(size=(5, 6_000, 10))
    store = store_of(logits, labels, "logits", val=np.arange(3_000), test=np.arange(3_000, 6_000))
    recipe = ed.select(store).with_cascade(store)
    models = {str(number): model.__getitem__ for number, model in enumerate(logits)}
    for size in (1, 32, 1_000):
        batches, start = np.arange(6_000 // size * size).reshape(-1, size), time.process_time()
        for batch in batches:
            recipe.run(models, batch)
        each = 1e6 * (time.process_time() - start) / len(batches)
        rows[size] = {"a batch": each, "an example": each / size}
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {each.__name__: each for each in (cuts, exact, combined, zoos, order)}
    for name in sys.argv[1:] or [*parts, "overhead"]:
        part = None if name == "overhead" else parts[name]
        table = part(Path(os.environ["ENSEMBLE_DIAG_DATA"])) if part else overhead()
        print(f"\n{name}\n\n{table.to_markdown(floatfmt='.4f')}", flush=True)
