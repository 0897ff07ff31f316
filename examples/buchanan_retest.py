"""Does logit pooling beat prob pooling under balanced softmax? The retest in docs/papers.md.

    python examples/buchanan_retest.py examples/cifar10-lt-resnet32.h5 results

That file holds five ResNet-32s' logits on CIFAR-10 (Krizhevsky, 2009), with its labels.
"""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import logsumexp
from study_folder import Folder, arguments

import ensemble_diag as ed

# Buchanan et al., Table 2: one ResNet-32, and four under logit and prob pooling.
PUBLISHED = {
    "accuracy": (0.7441, 0.7901, 0.7805),
    "f1": (0.7418, 0.7893, 0.7791),
    "brier": (0.387, 0.308, 0.315),
    "nll": (0.842, 0.654, 0.661),
    "cal_pr_auc": (0.913, 0.945, 0.941),
}
ALPHAS = np.arange(-10, 21) / 10
TAUS = (0.2, 0.4, 0.6)
# The validation split is long-tailed and the test split is not, so temperatures are fitted for equal classes.
FIT = {"fit": "val", "target_prior": "uniform", "splits": "test", "metrics": "nll"}


def gaps(
    store: ed.LogitStore, fours: ed.Ensembles, metrics: list[str], poolings: list[ed.Pooling] | None = None
) -> dict[str, str]:
    """The first pooling minus the second, with an interval over both seeds and examples."""
    result = ed.compare(store, fours, by=[], splits="test", metrics=metrics, poolings=poolings)
    rows = result.isel(split=0, group=0).to_dataframe()[["difference", "ci_low", "ci_high"]]
    return {metric: "{:+.4f} ({:+.4f}, {:+.4f})".format(*row) for metric, *row in rows.itertuples()}


def rescaled_pools(for_logit: float = 1, for_prob: float = 1, shift: ArrayLike = 0) -> list[ed.Pooling]:
    """Logit and prob pooling, each followed by its temperature and a shift of the classes."""
    return [
        ed.Pooling(
            lambda logs, weights: np.tensordot(weights, logs, 1) / for_logit + shift, name="new logit"
        ),
        ed.Pooling(
            lambda logs, weights: logsumexp(logs, 0, weights[:, None, None]) / for_prob + shift,
            name="new prob",
        ),
    ]


def with_logits(test: xr.Dataset, logits: xr.DataArray) -> ed.LogitStore:
    return ed.LogitStore.from_arrays(logits.values, test["labels"].values, models=list(test["model"].values))


def beside_the_paper(store: ed.LogitStore, fours: ed.Ensembles) -> pd.DataFrame:
    scores = ed.evaluate(store, fours, splits="test", metrics=list(PUBLISHED)).mean(["split", "ensemble"])
    rows = {}
    for metric, gap in gaps(store, fours, list(PUBLISHED)).items():
        theirs, ours = PUBLISHED[metric], scores[metric].sel(pooling=["single", "logit", "prob"]).values
        digits = 4 if metric in ("accuracy", "f1") else 3  # as published
        rows[f"`{metric}`"] = {
            "Table 2": " / ".join(f"{value:.{digits}f}" for value in theirs),
            "ours": " / ".join(f"{value:.{digits}f}" for value in ours),
            "logit minus prob: Table 2": f"{theirs[1] - theirs[2]:+.4f}",
            "logit minus prob: ours": gap,
        }
    return pd.DataFrame(rows).T.rename_axis("metric")


def after_a_temperature(store: ed.LogitStore, fours: ed.Ensembles) -> pd.DataFrame:
    pooled = ed.calibrate(store, fours, **FIT)["temperature"].mean("ensemble")
    for_logit, for_prob = pooled.sel(pooling=["logit", "prob"]).values
    own = ed.calibrate(store, fours, order="calibrate-then-pool", **FIT)["model_temperature"]
    test = store.to_xarray("test")
    scaled = with_logits(test, test["logits"] / own)
    metrics = ["accuracy", "nll"]
    rows = {
        f"after pooling: {for_logit:.2f} for logit, {for_prob:.2f} for prob": gaps(
            store, fours, metrics, rescaled_pools(for_logit, for_prob)
        ),
        f"each member's own, before pooling: {own.min():.2f} to {own.max():.2f}": gaps(
            scaled, fours, metrics
        ),
    }
    return pd.DataFrame(rows).T.rename_axis("temperature")


def after_an_adjustment(store: ed.LogitStore, fours: ed.Ensembles) -> pd.DataFrame:
    test, rows = store.to_xarray("test"), {}
    for tau in TAUS:
        shift = -tau * np.log(store.train_counts)
        scores = ed.evaluate(store, fours, splits="test", metrics="accuracy", poolings="logit", tau=tau)
        after = gaps(store, fours, ["accuracy"], rescaled_pools(shift=shift))
        before = gaps(with_logits(test, test["logits"] + shift), fours, ["accuracy"])
        rows[f"{tau}"] = {
            "accuracy of logit pooling": f"{scores['accuracy'].mean():.4f}",
            "minus prob, adjusted after pooling": after["accuracy"],
            "minus prob, adjusted before": before["accuracy"],
        }
    return pd.DataFrame(rows).T.rename_axis("tau")


def best_alphas(store: ed.LogitStore, fours: ed.Ensembles, curves: xr.Dataset) -> pd.DataFrame:
    rows = {}
    for metric, sign in (("accuracy", 1), ("nll", -1)):
        curve = curves[metric].mean(["split", "ensemble"]).values
        best = (sign * curve).argmax()
        rivals = [ed.Pooling.power(ALPHAS[best]), "logit"]
        rows[f"`{metric}`"] = {
            "best alpha": f"{ALPHAS[best]:.1f}",
            "there": f"{curve[best]:.4f}",
            "minus logit pooling": gaps(store, fours, [metric], rivals)[metric] if ALPHAS[best] else "0",
        }
    return pd.DataFrame(rows).T.rename_axis("metric")


def main(store: ed.LogitStore, folder: Folder) -> None:
    fours = ed.ensembles.subsets(store, 4)
    poolings = [ed.Pooling.power(alpha) for alpha in ALPHAS]
    curves = ed.evaluate(store, fours, splits="test", metrics=["accuracy", "nll"], poolings=poolings)
    for title, table in {
        "Single / logit / prob, beside Table 2": beside_the_paper(store, fours),
        "Logit minus prob after a temperature": after_a_temperature(store, fours),
        "Logit minus prob after a logit adjustment": after_an_adjustment(store, fours),
        "The best power mean": best_alphas(store, fours, curves),
    }.items():
        folder.table(title, table, disable_numparse=True)
    with folder.figure("retest-power", 2) as axes:
        for ax, metric in zip(axes, curves.data_vars, strict=True):
            ed.plot.power_curve(curves, metric=metric, ax=ax)


if __name__ == "__main__":
    main(*arguments(__doc__))
