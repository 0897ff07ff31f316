"""The study of Abe et al.: Figs. 2 to 6, and their numbers.

    ensemble-diag train abe-cifar10 zoo
    python examples/abe_diversity.py zoo results

Figs. 2, 3 and 5 need models that were trained jointly. Figs. 4 and 6 need several seeds of several networks,
trained separately. Ensembles average probabilities, as in the paper.
"""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from study_folder import Folder, arguments, reported

import ensemble_diag as ed


def measured(store: ed.LogitStore, ensembles: ed.Ensembles | list[list[str]]) -> xr.Dataset:
    """Accuracy, the terms of the cross entropy and disagreement, in one result."""
    splits = reported(store)
    parts = [
        ed.evaluate(store, ensembles, splits=splits, metrics="accuracy", poolings=["single", "prob"]),
        ed.decompose(store, ensembles, splits=splits, poolings="prob")[
            ["member_loss", "ensemble_loss", "gap"]
        ],
        ed.diversity(store, ensembles, splits=splits)[["disagreement"]],
    ]
    return xr.merge(parts, join="outer", compat="equals", combine_attrs="drop_conflicts")


def against_gamma_1(runs: xr.Dataset) -> pd.DataFrame:
    """Each gamma minus gamma = 1, paired by run, with Student's 95% interval. The test set is held fixed."""
    values = runs[["accuracy", "member_loss", "gap", "ensemble_loss"]]
    values = values.set_index(ensemble=["gamma", "run"]).unstack("ensemble")
    pooled = values.sel(pooling="prob", drop=True)
    differences = (pooled - pooled.sel(gamma="1.0", drop=True)).where(pooled["gamma"] != "1.0")
    one_model = values["accuracy"].sel(pooling="single", gamma="1.0", drop=True)
    differences["accuracy over one model"] = pooled["accuracy"] - one_model

    by_run = differences.to_dataarray("of").to_series().unstack("run")
    mean, margin = by_run.mean(axis=1), by_run.sem(axis=1) * stats.t.ppf(0.975, by_run.count(axis=1) - 1)
    table = pd.DataFrame({"difference": mean, "ci_low": mean - margin, "ci_high": mean + margin})
    return table.dropna(subset="difference").round(4).reset_index().set_index("of")


def gamma_sweep(store: ed.LogitStore, name: str, folder: Folder) -> None:
    """Of one network and one loss."""
    models, splits = store.models, reported(store)
    joint = [list(run.index) for _, run in models.groupby(["gamma", "run"])]
    ensembles = ed.Ensembles(joint)
    alone = models.index[models["gamma"].isna()]
    if len(alone) >= len(joint[0]):
        ensembles += ed.ensembles.sample(store.sel(model=alone), len(joint[0]), 100)
    everything = measured(store, ensembles)
    runs = everything.isel(ensemble=slice(len(joint)))

    accuracy = everything["accuracy"].to_dataset("pooling").rename(single="member_accuracy", prob="accuracy")
    table = ed.summary(everything.sel(pooling="prob", drop=True).assign(accuracy), by="gamma")
    folder.table(f"Figs. 2, 3 and 5: {name}. No gamma means trained separately", table)
    if 1 in set(models["gamma"]):
        folder.table(f"Each gamma minus gamma = 1: {name}", against_gamma_1(runs))

    for figure, result in (("fig2", runs), ("fig5", everything)):
        with folder.figure(f"{figure}-{name}", len(splits)) as axes:
            for ax, split in zip(axes, splits, strict=True):
                ed.plot.gamma_curve(result, metric="accuracy", split=split, ax=ax)
    with folder.figure(f"fig3-{name}", len(splits)) as axes:
        for ax, split in zip(axes, splits, strict=True):
            ed.plot.tradeoff(runs, split=split, by="gamma", ax=ax)


def across_networks(store: ed.LogitStore, folder: Folder) -> None:
    """Whole families, beside shuffles of the same models."""
    families, splits = ed.ensembles.families(store)[:-1], reported(store)  # the last is "all"
    result = measured(store, families + ed.ensembles.heterogeneous(store))
    kinds = np.where(np.arange(result.sizes["ensemble"]) < len(families), "homogeneous", "heterogeneous")
    result = result.assign_coords(kind=("ensemble", kinds)).sel(pooling=["prob"])

    folder.table("Figs. 4 and 6", ed.summary(result, by=["kind", "architecture"]))
    for x, y in [("member_loss", "ensemble_loss"), ("gap", "ensemble_loss"), ("disagreement", "gap")]:
        fit = ed.scatter_fit(result.sel(pooling="prob", drop=True), x=x, y=y)
        folder.table(f"The line of {y} on {x}", ed.summary(fit[["slope", "r2", "points"]]))
    for figure, draw in (("fig4", ed.plot.tradeoff), ("fig6", ed.plot.gap_scatter)):
        with folder.figure(figure, len(splits)) as axes:
            for ax, split in zip(axes, splits, strict=True):
                draw(result, split=split, by="kind", ax=ax)


def main() -> None:
    store, folder = arguments(__doc__, meta=["architecture"])
    models = store.models
    is_joint = models["gamma"].notna() if "gamma" in models else pd.Series(False, models.index)
    if is_joint.any():
        for (network, loss), _ in models[is_joint].groupby(["architecture", "loss"], sort=False):
            gamma_sweep(store.sel(architecture=network, loss=loss), f"{network}-{loss}", folder)
    else:
        print("Figs. 2, 3 and 5 need a recipe with gammas.")
    if (models["architecture"][~is_joint].value_counts() > 1).sum() > 1:
        across_networks(store.sel(model=models.index[~is_joint]), folder)
    else:
        print("Figs. 4 and 6 need two or more seeds of two or more networks, trained separately.")


if __name__ == "__main__":
    main()
