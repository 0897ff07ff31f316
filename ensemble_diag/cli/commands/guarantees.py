"""The commands on thresholds: `conformal`, `abstain`, `hold-out` and `thresholds`."""

from pathlib import Path
from typing import Annotated

import xarray as xr
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import counted
from ensemble_diag.cli.display import REST, print_summary, print_table, say, summary_cells
from ensemble_diag.cli.export import check_destination
from ensemble_diag.cli.options import Breakdown, SoftPoolings, Source, given, names
from ensemble_diag.cli.running import Analysis, Found
from ensemble_diag.recipes.thresholds import checked_share
from ensemble_diag.store import split_data
from ensemble_diag.store.selecting import FIT_PART, HELD_PART

Unseen = Annotated[
    str | None,
    Option(metavar="SPLIT", help="The split to fit on (default: what was held out, or else val or test)."),
]
ByClass = Annotated[bool, Option("--by-class", help="Cover each class, with a threshold of its own.")]
OnePerGroup = Annotated[bool, Option("--one-per-group", help="Fit on one example drawn from each group.")]
_ALPHA = Option(metavar="SHARE", help="How often a set may miss the true class.")
_MAX_ERROR = Option(metavar="SHARE", help="How often an answer may be wrong.")


def conformal(
    analysis: Analysis,
    breakdown: Breakdown,
    alpha: Annotated[float, _ALPHA] = 0.1,
    by_class: ByClass = False,
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit prediction sets, and give their coverage on every split."""
    with analysis.of(
        ed.conformal,
        alpha=alpha,
        by_class=by_class,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print(found, ["coverage", "set_size"])


def abstain(
    analysis: Analysis,
    breakdown: Breakdown,
    max_error: Annotated[float, _MAX_ERROR],
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit when to refuse, and give the error on every split."""
    with analysis.of(
        ed.abstain,
        max_error=max_error,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print(found, ["error", "answered"])


def _print(found: Found, reached: list[str]) -> None:
    result: xr.Dataset = found.result
    say(f"Thresholds, fitted on split {result.attrs['fit']}", style="bold")
    print_table(summary_cells(found.summary(result[["threshold"]])), more=REST)
    remarks = {
        split: "in-sample" if seen else "held out" for split, seen in result["in_sample"].to_series().items()
    }
    print_summary(found.summary(result[reached]), remarks)


def hold_out(
    store: Annotated[Path, Argument(metavar="STORE", help="The store to copy.")],
    out: Annotated[Path, Option("--out", "-o", metavar="STORE", help="A new folder, or a file in .h5.")],
    split: Annotated[str, Option(metavar="NAME", help="The split to cut in two.")] = "val",
    share: Annotated[float, Option(metavar="X", help="The share of examples, or groups, to hold out.")] = 0.5,
    seed: Annotated[int, Option(help="Seeds the cut.")] = 0,
) -> None:
    """Copy a store, with examples held out for thresholds."""
    view = ed.open_store(store).hold_out(split, share=share, seed=seed)
    view.save(out)
    fit, held = (split_data(view, split + part) for part in (FIT_PART, HELD_PART))
    say(
        f"Wrote {out}. {fit.name} has {counted(fit.n_examples, 'example')} for select, and "
        f"{held.name} has {held.n_examples:,} for thresholds."
    )


def thresholds(
    source: Source,
    recipe: Annotated[Path, Option(metavar="FILE", help="What select --out saved.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="The .json to write; it may be --recipe.")
    ],
    alpha: Annotated[float | None, _ALPHA] = None,
    by_class: ByClass = False,
    max_error: Annotated[float | None, _MAX_ERROR] = None,
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    seed: Annotated[int, Option(help="Seeds --one-per-group.")] = 0,
) -> None:
    """Add prediction sets or abstention to a recipe."""
    if alpha is None and (by_class or max_error is None):
        raise ValueError(
            "--by-class is for sets, so it needs --alpha."
            if by_class
            else "Give --alpha for prediction sets, --max-error for abstention, or both."
        )
    for name, share in given(alpha=alpha, max_error=max_error).items():
        checked_share(name, share)
    check_destination(out, source.inputs(), [".json"])
    made, store = ed.Recipe.load(recipe), source.narrowed(fit)
    chosen = given(fit=fit, one_per_group=one_per_group, seed=seed)
    if alpha is not None:
        made = made.with_sets(store, alpha=alpha, by_class=by_class, **chosen)
    if max_error is not None:
        made = made.with_abstention(store, max_error=max_error, **chosen)
    made.save(out)
    for promise in made._promises():
        say(promise)
    say(f"Wrote {out}")
