"""The commands that say where not to trust an ensemble: `inspect`, `confusion` and `detect`."""

from pathlib import Path
from typing import Annotated, Any

import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, checked_count, counted, warn
from ensemble_diag.cli.display import REST, print_by_split, print_summary, print_table, say, summary_cells
from ensemble_diag.cli.options import POOLED, Poolings, SoftPoolings, names
from ensemble_diag.cli.running import Analysis, AnalysisRun
from ensemble_diag.store.default_splits import GIVE_LABELS
from ensemble_diag.store.floors import default_pooling

# What each order puts first, and whether that is the lowest.
_ORDERS = {
    "loss": ("the highest loss", False),
    "confidence": ("the lowest confidence", True),
    "mutual_information": ("the most disputed", False),
    "members_right": ("the fewest members right", True),
    "suspect_label": ("suspect labels", False),
}


def inspect(
    run: AnalysisRun,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="Inspect this recipe.")] = None,
    pooling: Annotated[
        str | None,
        Option(metavar="NAME", help=f"One of {POOLED} (default: logit, or prob for scores with zeros)."),
    ] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help=f"What comes first, by one of {', '.join(_ORDERS)}.")
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many examples to print.")] = 20,
) -> None:
    """List confident mistakes, disputed examples and suspect labels.

    The ensemble is of all the models; --only and --where choose its members.
    """
    run.spare([recipe] if recipe else [])
    checked_count("top", top)
    if sort is not None:
        check_name("column to --sort by named", sort, _ORDERS)
    split, *others = run.source.splits or [None]  # type: ignore[list-item]
    if others:
        raise ValueError("inspect lists the examples of one split. Name just one with --split.")
    members, options = ed.Recipe.load(recipe) if recipe else None, run.machine.options(pooling=pooling)
    result = ed.inspect(run.source.open(), members, split=split, **options)
    order = sort if sort and sort in result else "loss" if "loss" in result else "confidence"
    if sort and sort != order:
        warn(f"Without labels there is no {sort}, so the rows go by confidence. {GIVE_LABELS}")
    first, ascending = _ORDERS[order]
    table = ed.summary(result).sort_values(order, ascending=ascending, kind="stable")
    result = result.isel(example=result.get_index("example").get_indexer(table.index))
    if run.out and run.out.suffix.lower() != ".nc":
        del result.attrs["members"]  # or each row would repeat them all
    with run.delivering(result):
        print_table(table.head(top).as_text())
        say(f"{min(top, len(table)):,} of {counted(len(table), 'example')}, {first} first. {REST}")
        if "label" in table:
            wrong, suspect = (table["label"] != table["prediction"]).sum(), table["suspect_label"].sum()
            say(f"In all: {counted(wrong, 'mistake')} and {counted(suspect, 'suspect label')}.")
        say(table.note)


def confusion(analysis: Analysis, pooling: Poolings = None) -> None:
    """List the pairs of classes that are most confused.

    --out writes the whole matrices.
    """

    def matrices(store: ed.LogitStore, ensembles: Any, **options: Any) -> xr.Dataset:
        default = None if analysis.choice.recipe else [default_pooling(store)]
        return ed.confusion(store, ensembles, poolings=names(pooling) or default, **options)

    with analysis.of(matrices) as found:
        table = found.summary()
        if table.empty:
            say("No mistakes were found.")
            return
        cells = summary_cells(table).assign(count=table.as_text(digits=1)["count"])
        print_by_split(cells)
        say(table.note)


def detect(
    analysis: Analysis,
    reference: Annotated[
        str | None, Option(metavar="SPLIT", help="The split of ordinary examples (default: test).")
    ] = None,
    pooling: SoftPoolings = None,
) -> None:
    """Measure how well uncertainty tells other splits from the reference.

    No split needs labels.
    """
    with analysis.of(ed.detect, expects_labels=False, reference=reference, poolings=names(pooling)) as found:
        print_summary(found.summary().dropna(subset="roc_auc"))
        say("fpr_at_95 is the share of a split that passes when 95% of the reference does.")
