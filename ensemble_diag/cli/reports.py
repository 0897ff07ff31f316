"""The commands that write the report, show the demo and compile the kernels ahead of time."""

import os
import time
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.inputs import Costs, InputOptions
from ensemble_diag.cli.options import Family, Fit, names
from ensemble_diag.cli.output import check_destination, print_table, say
from ensemble_diag.cli.running import ResourceOptions
from ensemble_diag.engine.running import SETTING
from ensemble_diag.reporting import SUFFIXES


def report(
    source: InputOptions,
    resources: ResourceOptions,
    costs: Costs,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .html file to write.")] = Path(
        "report.html"
    ),
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    reference: Annotated[
        str | None, Option(metavar="SPLIT", help="The split to score (default: test, or a labelled one).")
    ] = None,
    fit: Fit = None,
    family: Family = None,
    metric: Annotated[str, Option(metavar="NAME", help="The metric that the recipe optimises.")] = "nll",
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the recipe as a .json file.")
    ] = None,
    no_ids: Annotated[
        bool, Option("--no-ids", help="Leave example ids and group ids out of the page.")
    ] = False,
    keep_suspects: Annotated[
        bool, Option("--keep-suspects", help="Keep the models that seem to have seen the labels.")
    ] = False,
) -> None:
    """Write an HTML page that recommends a blend, explains it and holds its recipe."""
    inputs = [*source.inputs(), *costs.inputs()]
    check_destination(out, inputs, SUFFIXES)
    if recipe:
        check_destination(recipe, inputs, [".json"], "--recipe")
    store = source.open_for_fitting(fit)
    options = resources.options(
        title=title, reference=reference, fit=fit, family=names(family), metric=metric
    )
    cost = costs.resolve(store, source)
    ed.report(
        store, out, cost=cost, recipe=recipe, example_ids=not no_ids, keep_suspects=keep_suspects, **options
    )
    say(f"Wrote {out} and {recipe}" if recipe else f"Wrote {out}")


def demo(
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Also write the full report to this .html file."),
    ] = None,
) -> None:
    """Compare logit and probability pooling on the bundled demo models."""
    if out:
        check_destination(out, [], SUFFIXES)
    store = ed.demo_store()
    by_loss = {loss: list(models.index) for loss, models in store.models.groupby("loss", sort=False)}
    test = store.sel(split="test")

    say(
        f"{len(store.models)} small ResNets, trained with three losses on long-tailed Fashion-MNIST. An "
        "ensemble of five seeds averages their logits or their probabilities; single is their own mean. "
        "Test accuracy in percent, overall and on the hardest class:"
    )
    say()
    print_table(_accuracy_table(test, by_loss))
    say(
        "Logit pooling lowers the NLL by the members' diversity: how far their predictions differ. "
        "Prob pooling lowers it by their dependency: how far they differ on the true class. The larger wins."
    )
    say()
    print_table(_reasons_table(ed.decompose(test, by_loss).isel(split=0)))
    if out:
        ed.report(store, out, title="Long-tailed Fashion-MNIST")
    say(f"Wrote the full report to {out}." if out else "For the full report, add -o report.html.")
    say("Try yours: ensemble-diag report model-*.npy --labels labels.npy")


def _accuracy_table(test: ed.LogitStore, by_loss: dict[str, list[str]]) -> pd.DataFrame:
    """Tabulate accuracy in percent for each loss, overall and on the hardest class."""
    overall, by_class = (
        100 * ed.evaluate(test, by_loss, metrics="accuracy", per=per)["accuracy"].isel(split=0)
        for per in (None, "class")
    )
    hardest = by_class.mean(["ensemble", "pooling"]).idxmin("class").item()
    on_hardest = by_class.sel({"class": hardest}).to_pandas().add_prefix(f"{hardest}: ")
    return overall.to_pandas().join(on_hardest).map("{:.1f}".format).rename_axis(index="loss", columns=None)


def _reasons_table(terms: xr.Dataset) -> pd.DataFrame:
    """Tabulate each loss's diversity and dependency, and which pooling has the lower NLL."""
    table = pd.DataFrame({name: terms[name].to_series() for name in ("diversity", "dependency")})
    lead = table["diversity"] - table["dependency"]
    verdicts = [f"{'logit' if value > 0 else 'prob'}, by {abs(value):.3f}" for value in lead]
    return table.map("{:.3f}".format).assign(**{"lower NLL": verdicts}).rename_axis("loss")


_EXAMPLES = 64
_CLASSES = (3, 300)  # Small and large numbers of classes use different kernels.


def compile_kernels() -> None:
    """Compile every kernel now, for a container image or a cluster."""
    start, earlier = time.perf_counter(), os.environ.get(SETTING, "")
    os.environ[SETTING] = "tuned"
    try:
        with warnings.catch_warnings(action="ignore"):
            for classes in _CLASSES:
                _run_every_kernel(classes)
    finally:
        os.environ[SETTING] = earlier
    from ensemble_diag.engine.kernels.batch import cache_folder

    if (folder := cache_folder()) is None:
        raise ValueError(
            "No cache folder is writable, so the kernels were not saved. Set NUMBA_CACHE_DIR to one."
        )
    say(f"The kernels are ready, after {time.perf_counter() - start:.0f} s. They are kept in {folder}")


def _run_every_kernel(classes: int) -> None:
    """Fill the cache of kernels by running each on a few random rows."""
    logits = np.random.default_rng(0).normal(size=(2, _EXAMPLES, classes))
    logits[:, 0] = 0  # A tie makes the engine score the row again in float64.
    store = ed.LogitStore.from_arrays(logits, np.arange(_EXAMPLES) % classes, kind="logits")
    ed.predict(store)
    ed.diversity(store, per="class")
    ed.conformal(store)
    ed.calibrate(store, fit="test")
    ed.curves(store)
    ed.select(store, poolings="prob", steps=1, folds=2)
    ed.evaluate(store, metrics="all")
    store.annotate("test", sample_weight=np.linspace(1, 2, _EXAMPLES))
    ed.evaluate(store, metrics="all")
