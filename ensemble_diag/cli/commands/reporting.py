"""The command `report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.display import say
from ensemble_diag.cli.export import check_destination
from ensemble_diag.cli.options import Family, Fit, Source, names
from ensemble_diag.cli.running import Machine
from ensemble_diag.reporting import SUFFIXES


def report(
    source: Source,
    machine: Machine,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The page to write, as .html.")] = Path(
        "report.html"
    ),
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    reference: Annotated[
        str | None, Option(metavar="SPLIT", help="The split to score (default: test, or a labelled one).")
    ] = None,
    fit: Fit = None,
    family: Family = None,
) -> None:
    """Write one page of answers, with their evidence."""
    check_destination(out, source.inputs(), SUFFIXES)
    options = machine.options(title=title, reference=reference, fit=fit, family=names(family))
    ed.report(source.narrowed(fit), out, **options)
    say(f"Wrote {out}")
