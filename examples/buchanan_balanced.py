"""The balanced study of Buchanan et al.: Figs. 4 to 13, logit against prob for ensembles of like models.

    ensemble-diag collect zoo --study buchanan-cifar10
    python examples/buchanan_balanced.py zoo results

The paper's figures show the same six metrics on different splits. Here each split has a figure of all six.
Models that were trained jointly are left out.
"""

from study_folder import arguments, reported

import ensemble_diag as ed

METRICS = ["accuracy", "f1", "brier", "nll", "cal_roc_auc", "cal_pr_auc"]
MODELS_A_BIN = 7  # about what gives the paper's 207 ensembles of 137 models


def main() -> None:
    store, folder = arguments(__doc__)
    if "gamma" in store.models:
        store = store.sel(model=store.models.index[store.models["gamma"].isna()])
    splits, n_models = reported(store), len(store.models)
    ensembles = ed.ensembles.binned(
        store, min(4, n_models), bins=max(n_models // MODELS_A_BIN, 1), n=11, split="test"
    )

    scores = ed.evaluate(store, ensembles, splits=splits, metrics=METRICS)
    folder.table(f"{len(ensembles)} ensembles of {n_models} models", ed.summary(scores))
    folder.table("Logit on prob", ed.summary(ed.scatter_fit(scores)), digits=8)
    differences = ed.compare(store, ensembles, splits=splits, by=[], metrics=METRICS, n_boot=200)
    folder.verdicts("Logit against prob", differences)

    for split in splits:
        with folder.figure(f"figs4-13-{split}", 3, rows=2) as axes:
            for ax, metric in zip(axes, ["error", *METRICS[1:]], strict=True):
                ed.plot.pooling_scatter(scores, metric=metric, split=split, ax=ax)


if __name__ == "__main__":
    main()
