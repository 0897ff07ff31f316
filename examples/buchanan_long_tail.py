"""The long-tailed study of Buchanan et al.: Tables 2 to 4 and 6 to 10, and Figs. 1 to 3.

    ensemble-diag train buchanan-cifar10-lt zoo
    python examples/buchanan_long_tail.py zoo results

Tables 2 and 6 to 10 are one table, for a network and a split each. Table 3 is for a store of CIFAR-100-LT.
"""

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from study_folder import Folder, arguments, reported

import ensemble_diag as ed

METRICS = ["accuracy", "f1", "brier", "nll", "cal_pr_auc"]
MEMBERS = 4


def tables(store: ed.LogitStore, ensembles: ed.Ensembles, network: str, folder: Folder) -> None:
    scores = ed.evaluate(store, ensembles, splits=reported(store), metrics=METRICS)
    for split in reported(store):
        table = ed.summary(scores.sel(split=[split]), by="loss")
        folder.table(f"Tables 2 and 6 to 10: {network} on {split}, ensembles of {ensembles.sizes[0]}", table)

    accuracy = scores[["accuracy"]].sel(split=["test"])
    if store.train_counts is not None:
        thirds = ed.evaluate(store, ensembles, splits="test", metrics="accuracy", per="frequency")
        accuracy = accuracy.merge(thirds["accuracy"].to_dataset("frequency"), compat="equals", join="exact")
    folder.table(f"Table 3: accuracy of {network}", ed.summary(accuracy, by="loss"))

    scaled = ed.calibrate(store, ensembles, splits="test", metrics=METRICS, target_prior="uniform")
    table = ed.summary(scaled[["temperature", *METRICS]], by="loss")
    folder.table(f"Table 4: {network} after a temperature, fitted for equal classes", table)


def claims(store: ed.LogitStore, ensembles: ed.Ensembles, network: str, folder: Folder) -> None:
    """The paper's findings, with intervals."""
    options = {"splits": reported(store), "by": "loss"}
    gains = ed.compare(store, ensembles, baseline="single", metrics="accuracy", **options)
    folder.verdicts(f"What logit pooling gains over one {network}", gains)
    folder.verdicts(f"Logit against prob: {network}", ed.compare(store, ensembles, **options))
    terms = ed.decompose(store, ensembles, splits=reported(store))[["diversity", "dependency"]]
    folder.table(f"Diversity and dependency: {network}", ed.summary(terms, by="loss"))
    if store.train_counts is not None:
        thirds = ed.diversity(store, ensembles, splits="test", per="frequency")[["disagreement"]]
        folder.table(f"Disagreement by frequency: {network}", ed.summary(thirds, by="loss"))

    if "balanced-softmax" in set(store.models["loss"]):
        whole = {loss: list(models.index) for loss, models in store.models.groupby("loss", sort=False)}
        rivals = ed.compare(store, whole, splits="test", baseline="balanced-softmax", metrics="accuracy")
        folder.verdicts(f"All seeds of each loss against those of balanced softmax: {network}", rivals)


def selection(store: ed.LogitStore, network: str, folder: Folder) -> None:
    """Not in the paper: what a logit adjustment fitted afterwards recovers."""
    labels, rows = store.to_xarray("test")["labels"].values, {}
    for loss in store.models["loss"].unique():
        models = store.sel(loss=loss)
        recipe = ed.select(models, metric="balanced_accuracy", fit="val")
        blends = [
            ed.predict(models, pooling="prob", split="test"),
            recipe.predict_proba(models, split="test"),
        ]
        scores = [balanced_accuracy_score(labels, blend.values.argmax(axis=1)) for blend in blends]
        rows[loss] = [*np.round(scores, 4), recipe.pooling]
    table = pd.DataFrame.from_dict(rows, "index", columns=["plain average", "select", "pooling"])
    folder.table(f"Balanced accuracy on test of a blend chosen on val: {network}", table)


def figures(store: ed.LogitStore, ensembles: ed.Ensembles, network: str, folder: Folder) -> None:
    seeds = store.models["loss"].value_counts(sort=False)
    losses = list(seeds.index)
    sizes = ed.ensembles.sample(store, range(1, min(seeds.min(), 14) + 1), 10, by="loss")
    scores = ed.evaluate(store, sizes, splits="test", metrics=METRICS[:3])
    with folder.figure(f"fig1-{network}", 3) as axes:
        for ax, metric in zip(axes, METRICS[:3], strict=True):
            ed.plot.size_curve(scores, metric=metric, by="loss", ax=ax)

    by_class = {
        "fig2": (ed.plot.class_disagreement, ed.diversity(store, ensembles, splits="test", per="class")),
        "fig3": (ed.plot.class_diversity, ed.decompose(store, ensembles, splits="test", per="class")),
    }
    for name, (draw, result) in by_class.items():
        with folder.figure(f"{name}-{network}", len(losses)) as axes:
            for ax, loss in zip(axes, losses, strict=True):
                draw(result.sel(ensemble=result["loss"] == loss), ax=ax)
                ax.annotate(loss, (0.5, 1.3), xycoords=ax.title, ha="center", va="bottom", parse_math=False)
            for ax in axes:
                ax.set_ylim(0, max(other.get_ylim()[1] for other in axes))


def complete_losses(store: ed.LogitStore) -> ed.LogitStore:
    """Leave out the losses with too few seeds, which would shrink the ensembles of all the others."""
    seeds = store.models["loss"].value_counts(sort=False)
    is_short = seeds < min(MEMBERS, seeds.max())
    if is_short.any():
        print(f"Left out for too few seeds: {seeds[is_short].to_dict()}\n")
    return store.sel(loss=list(seeds.index[~is_short]))


def main() -> None:
    zoo, folder = arguments(__doc__, meta=["architecture", "loss"])
    for network in zoo.models["architecture"].unique():
        store = complete_losses(zoo.sel(architecture=network))
        size = min(MEMBERS, store.models["loss"].value_counts().min())
        ensembles = ed.ensembles.sample(store, size, 100, by="loss")  # every four of five seeds
        for part in (tables, claims, figures):
            part(store, ensembles, network, folder)
        if "val" in store.splits:
            selection(store, network, folder)


if __name__ == "__main__":
    main()
