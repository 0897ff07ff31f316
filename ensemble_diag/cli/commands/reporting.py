"""The command `report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.costs import Costs
from ensemble_diag.cli.display import say
from ensemble_diag.cli.export import check_destination
from ensemble_diag.cli.options import Family, Fit, Source, names
from ensemble_diag.cli.running import Machine
from ensemble_diag.reporting import SUFFIXES


def report(
    source: Source,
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


def _origin(source: Source, store: ed.LogitStore) -> tuple[str, ed.LogitStore]:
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
