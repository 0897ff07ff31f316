"""The command `report`."""

import os
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.options import Costs, Family, Fit, InputOptions, names
from ensemble_diag.cli.output import check_destination, print_table, say
from ensemble_diag.cli.running import Machine
from ensemble_diag.engine.running import SETTING
from ensemble_diag.reporting import SUFFIXES


def report(
    source: InputOptions,
    machine: Machine,
    costs: Costs,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The page to write, as .html.")] = Path(
        "report.html"
    ),
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    reference: Annotated[
        str | None, Option(metavar="SPLIT", help="The split to score (default: test, or a labelled one).")
    ] = None,
    fit: Fit = None,
    family: Family = None,
    metric: Annotated[str, Option(metavar="NAME", help="What the recipe is chosen for.")] = "nll",
    recipe: Annotated[Path | None, Option(metavar="FILE", help="Also save the recipe, as .json.")] = None,
    no_ids: Annotated[bool, Option("--no-ids", help="Name no example, and no group, on the page.")] = False,
) -> None:
    """Write one page that recommends a blend, hands it over, and explains it."""
    from ensemble_diag.reporting.page import write_report  # matplotlib takes a while to import

    inputs = [*source.inputs(), *costs.inputs()]
    check_destination(out, inputs, SUFFIXES)
    if recipe:
        check_destination(recipe, inputs, [".json"], "--recipe")
    store = source.narrowed(fit)
    options = machine.options(title=title, reference=reference, fit=fit, family=names(family), metric=metric)
    write_report(
        store,
        out,
        _origin(source, store),
        cost=costs.of(store, source),
        recipe=recipe,
        example_ids=not no_ids,
        **options,
    )
    say(f"Wrote {out} and {recipe}" if recipe else f"Wrote {out}")


def _origin(source: InputOptions, store: ed.LogitStore) -> tuple[str, ed.LogitStore]:
    """The Python that reads what the command read."""
    paths = [str(path) for path in source.paths]
    if source.is_store():
        return f"ed.open_store({paths[0]!r})", ed.open_store(paths[0])
    options = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in source.reading.options().items()
    }
    split = {"split": store.splits[0] if len(store.splits) == 1 else None}
    keywords = ", ".join(f"{name}={value!r}" for name, value in (split | options).items())
    whole = replace(source, only=None, where=None).open() if source.picks_models else store
    return f"ed.LogitStore.from_files({paths!r}, {keywords})", whole


# The command `demo`: one screen on what the two poolings give, and why.


def demo(
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Also write the full report, as .html.")
    ] = None,
) -> None:
    """See what logit and probability pooling give, and why."""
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
        from ensemble_diag.reporting.page import write_report  # matplotlib takes a while to import

        write_report(store, out, ("ed.demo_store()", store), title="Long-tailed Fashion-MNIST")
    say(f"Wrote {out}: the answers in full." if out else "For the answers in full, add -o report.html.")
    say("Try yours: ensemble-diag report model-*.npy --labels labels.npy")


def _accuracy_table(test: ed.LogitStore, by_loss: dict[str, list[str]]) -> pd.DataFrame:
    overall, by_class = (
        100 * ed.evaluate(test, by_loss, metrics="accuracy", per=per)["accuracy"].isel(split=0)
        for per in (None, "class")
    )
    hardest = by_class.mean(["ensemble", "pooling"]).idxmin("class").item()
    on_it = by_class.sel({"class": hardest}).to_pandas().add_prefix(f"{hardest}: ")
    return overall.to_pandas().join(on_it).map("{:.1f}".format).rename_axis(index="loss", columns=None)


def _reasons_table(terms: xr.Dataset) -> pd.DataFrame:
    table = pd.DataFrame({name: terms[name].to_series() for name in ("diversity", "dependency")})
    lead = table["diversity"] - table["dependency"]
    verdicts = [f"{'logit' if value > 0 else 'prob'}, by {abs(value):.3f}" for value in lead]
    return table.map("{:.3f}".format).assign(**{"lower NLL": verdicts}).rename_axis("loss")


# The command `compile`: fill the cache of kernels, by running each on a few made-up rows.

_EXAMPLES = 64
_CLASSES = (3, 300)  # few and many have kernels of their own


def compile_kernels() -> None:
    """Compile every kernel now, for an image or a cluster."""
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
        raise ValueError("No folder could be written, so nothing was kept. Name one with NUMBA_CACHE_DIR.")
    say(f"The kernels are ready, after {time.perf_counter() - start:.0f} s. They are kept in {folder}")


def _run_every_kernel(classes: int) -> None:
    logits = np.random.default_rng(0).normal(size=(2, _EXAMPLES, classes))
    logits[:, 0] = 0  # a tie, which is scored again in float64
    store = ed.LogitStore.from_arrays(logits, np.arange(_EXAMPLES) % classes, kind="logits")
    ed.predict(store)
    ed.diversity(store, per="class")
    ed.conformal(store)
    ed.calibrate(store, fit="test")
    ed.curves(store)
    metrics = "all"
    ed.evaluate(store, metrics=metrics)
    store.annotate("test", sample_weight=np.linspace(1, 2, _EXAMPLES))
    ed.evaluate(store, metrics=metrics)
