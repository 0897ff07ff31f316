"""Whether prediction sets and abstention keep their promises, agree with MAPIE, and are quick.

Name the parts to run, of cuts, prior, tail, mapie and speed. `cuts` and `mapie` need ENSEMBLE_DIAG_DATA.
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_diag as ed

TARGET = 0.02


def resnets(data: Path) -> ed.LogitStore:
    folder = data / "cifar10-resnet18" / "test"
    return ed.LogitStore.from_files(sorted(folder.glob("*seed*.npy")), labels=folder / "labels.npy")


def random_cut(store: ed.LogitStore, seed: int) -> ed.LogitStore:
    """Hold out a random fifth of the rows. `hold_out` itself follows their order."""
    data, cut = store.to_xarray("test"), ed.LogitStore()
    held, rest = np.split(np.random.default_rng(seed).permutation(data.sizes["example"]), [2_000])
    for split, rows in (("test-held", held), ("test-fit", rest)):
        for name, logits in zip(store.models.index, data["logits"].values, strict=True):
            cut.add(name, logits[rows], labels=data["labels"].values[rows], split=split, kind="logits")
    return cut


def cuts(store: ed.LogitStore, count: int = 200) -> pd.DataFrame:
    """Fit on a random 2,000 of the 10,000 examples, and try on the others."""
    rows, everyone = [], [list(store.models.index)]
    for seed in range(count):
        view, options = random_cut(store, seed), {"splits": "test-fit", "poolings": "prob"}
        sets = ed.conformal(view, everyone, alpha=TARGET, **options)
        answers = ed.abstain(view, everyone, max_error=TARGET, **options)
        found = sets["coverage"], sets["set_size"], answers["error"], answers["answered"]
        rows.append({each.name: each.item() for each in found})
    return pd.DataFrame(rows)


def prior(count: int = 200) -> pd.DataFrame:
    """Fit thresholds on 4,000 rows with the class mix 90/7/3, and try them under a uniform target prior."""
    rng, mix = np.random.default_rng(0), [0.9, 0.07, 0.03]

    def drawn(n_rows: int, shares: list[float] | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        labels = rng.choice(3, n_rows, p=shares)
        signal = np.diag([3, 1.2, 1.0])[labels] + rng.normal(size=(n_rows, 3))
        return {name: signal + rng.normal(0, 0.5, signal.shape) for name in "ab"}, labels

    recipe = ed.select(ed.LogitStore.from_arrays(*drawn(4_000, mix), split="val"), target_prior="uniform")
    scores, labels = drawn(30_000, None)
    probabilities, rows = recipe.apply(scores), []
    true, wrong = probabilities[np.arange(len(labels)), labels], probabilities.argmax(1) != labels
    for _ in range(count):
        held = ed.LogitStore.from_arrays(*drawn(4_000, mix), split="test")
        fitted = recipe.with_sets(held, alpha=0.1).with_abstention(held, max_error=0.15)
        assert fitted.sets is not None
        answered = fitted.answers(scores)
        error = wrong[answered].sum() / max(answered.sum(), 1)
        coverage = np.mean(true >= fitted.sets["thresholds"][0])
        rows.append(
            {"coverage": coverage, "answered": answered.mean(), "error": error, "exceeded": error > 0.15}
        )
    return pd.DataFrame(rows).astype(float).agg(["mean", "min", "max"])


def tail() -> pd.DataFrame:
    """Coverage of the demo zoo's plainly trained family, whose sets should cover 0.9."""
    store, rows = ed.demo_store().sel(loss="erm"), {}
    for name, by_class in (("overall", False), ("by class", True)):
        run = partial(ed.conformal, store, by_class=by_class, splits="test", poolings="prob")
        whole = run().isel(ensemble=0).squeeze()
        rows[name] = run(per="frequency")["coverage"].isel(ensemble=0).squeeze().to_series().to_dict()
        rows[name]["worst class"] = run(per="class")["coverage"].isel(ensemble=0).min().item()
        rows[name] |= {"all": whole["coverage"].item(), "set size": whole["set_size"].item()}
    return pd.DataFrame(rows).T


def against_mapie(store: ed.LogitStore, count: int = 20) -> pd.DataFrame:
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        """Its features are its probabilities."""

        classes_ = np.arange(10)

        def fit(self, *_: object) -> "Given":
            return self

        def __sklearn_is_fitted__(self) -> bool:
            return True

        def predict_proba(self, rows: np.ndarray) -> np.ndarray:
            return rows

        def predict(self, rows: np.ndarray) -> np.ndarray:
            return rows.argmax(1)

    found, everyone = [], [list(store.models.index)]
    for seed in range(count):
        view = random_cut(store, seed)
        held, new = (
            ed.predict(view, pooling="prob", split=name).values for name in ("test-held", "test-fit")
        )
        for alpha in (0.01, 0.02, 0.1):
            theirs = SplitConformalClassifier(Given(), confidence_level=1 - alpha, conformity_score="lac")
            theirs.conformalize(held, view.to_xarray("test-held")["labels"].values)
            sizes = theirs.predict_set(new)[1][..., 0].sum(1)
            ours = ed.conformal(
                view, everyone, alpha=alpha, splits="test-fit", poolings="prob", per="example"
            )
            # Both sets are the likeliest classes, so equal sizes are equal sets.
            gaps = ours["set_size"].values.ravel() - sizes
            found.append(
                {"alpha": alpha, "sets": len(gaps), "larger": sum(gaps > 0), "smaller": sum(gaps < 0)}
            )
    return pd.DataFrame(found).groupby("alpha").sum()


def speed() -> pd.DataFrame:
    from benchmarks import baselines
    from benchmarks.timing import median_seconds

    store, ensembles = ed.LogitStore(), baselines.members(137, 2_000)
    logits, labels = baselines.zoo(137, 20_000, 10)
    for split, rows in (("val", slice(10_000)), ("test", slice(10_000, None))):
        for number, own in enumerate(logits):
            store.add(f"model{number}", own[rows], labels=labels[rows], split=split, kind="logits")
    calls = {
        "evaluate": partial(ed.evaluate, store, ensembles),
        "conformal": partial(ed.conformal, store, ensembles),
        "conformal by class": partial(ed.conformal, store, ensembles, by_class=True),
        "abstain": partial(ed.abstain, store, ensembles, max_error=0.05),
    }
    for call in calls.values():
        call()
    seconds = pd.Series(median_seconds(calls))
    return pd.DataFrame({"seconds": seconds, "over evaluate": seconds / seconds["evaluate"]})


def _summed_up(found: pd.DataFrame) -> pd.DataFrame:
    return found.assign(exceeded=1.0 * (found["error"] > TARGET)).agg(["mean", "min", "max"])


if __name__ == "__main__":
    from benchmarks.timing import machine

    data = os.environ.get("ENSEMBLE_DIAG_DATA")
    parts = {"prior": prior, "tail": tail, "speed": speed}
    if data:
        parts["cuts"] = lambda: _summed_up(cuts(resnets(Path(data))))
        parts["mapie"] = lambda: against_mapie(resnets(Path(data)))
    print(machine())
    for name in sys.argv[1:] or ["cuts", "prior", "tail", "mapie", "speed"]:
        table = parts[name]().to_markdown(floatfmt=".4f") if name in parts else "needs ENSEMBLE_DIAG_DATA"
        print(f"\n{name}\n\n{table}")
