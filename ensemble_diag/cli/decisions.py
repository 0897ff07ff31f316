"""The commands that make a recipe decide: thresholds with guarantees, costs, class mixes and cascades.

`conformal` and `abstain` try thresholds out. The other commands read a recipe's file and write a new one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import counted
from ensemble_diag.cli.inputs import Costs, InputOptions, kinds
from ensemble_diag.cli.options import Breakdown, SoftPoolings, class_mix, given, names
from ensemble_diag.cli.output import (
    SEE_OUT,
    check_destination,
    print_summary,
    print_table,
    say,
    summary_cells,
)
from ensemble_diag.cli.running import Analysis, AnalysisResult
from ensemble_diag.cli.submissions import recipe_probabilities
from ensemble_diag.readers.text import read_text
from ensemble_diag.recipes import adjustments, display
from ensemble_diag.recipes.thresholds import checked_share
from ensemble_diag.store import split_data
from ensemble_diag.store.selecting import FIT_PART, HELD_PART

HeldOutSplit = Annotated[
    str | None,
    Option(metavar="SPLIT", help="The split to fit on (default: the held-out split, or else val or test)."),
]
ByClass = Annotated[
    bool, Option("--by-class", help="Guarantee coverage for each class, with a threshold for each.")
]
OnePerGroup = Annotated[bool, Option("--one-per-group", help="Fit on one example drawn from each group.")]
_ALPHA = Option(metavar="SHARE", help="The share of prediction sets that may miss the true class.")
_MAX_ERROR = Option(
    metavar="SHARE", help="The highest error rate allowed among the examples that are answered."
)


def conformal(
    analysis: Analysis,
    breakdown: Breakdown,
    alpha: Annotated[float, _ALPHA] = 0.1,
    by_class: ByClass = False,
    fit: HeldOutSplit = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit conformal prediction sets, and report their coverage on every split."""
    with analysis.call(
        ed.conformal,
        alpha=alpha,
        by_class=by_class,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print_thresholds(found, ["coverage", "set_size"])


def abstain(
    analysis: Analysis,
    breakdown: Breakdown,
    max_error: Annotated[float, _MAX_ERROR],
    fit: HeldOutSplit = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit a threshold for abstaining, and report the error on every split."""
    with analysis.call(
        ed.abstain,
        max_error=max_error,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print_thresholds(found, ["error", "answered"])


def _print_thresholds(found: AnalysisResult, outcomes: list[str]) -> None:
    result = found.result
    say(f"Thresholds, fitted on split {result.attrs['fit']}", style="bold")
    print_table(summary_cells(found.summary(result[["threshold"]])), more=SEE_OUT)
    remarks = {
        split: "in-sample" if seen else "held out" for split, seen in result["in_sample"].to_series().items()
    }
    print_summary(found.summary(result[outcomes]), remarks)


def hold_out(
    store: Annotated[Path, Argument(metavar="STORE", help="The store to copy.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="STORE", help="The copy: a new folder, or an .h5 file.")
    ],
    split: Annotated[str, Option(metavar="NAME", help="The split to divide in two.")] = "val",
    share: Annotated[float, Option(metavar="X", help="The share of examples, or groups, to hold out.")] = 0.5,
    seed: Annotated[int, Option(help="The seed for the division.")] = 0,
) -> None:
    """Copy a store, holding out some examples for fitting thresholds."""
    view = ed.open_store(store).hold_out(split, share=share, seed=seed)
    view.save(out)
    fit, held = (split_data(view, split + part) for part in (FIT_PART, HELD_PART))
    say(
        f"Wrote {out}. {fit.name} has {counted(fit.n_examples, 'example')} for select, and "
        f"{held.name} has {held.n_examples:,} for thresholds."
    )


RecipeFile = Annotated[Path, Option(metavar="FILE", help="A recipe that select --out saved.")]
RecipeArgument = Annotated[Path, Argument(metavar="RECIPE", help="A recipe that select --out saved.")]
NewRecipe = Annotated[
    Path,
    Option("--out", "-o", metavar="FILE", help="The .json file to write, which may be the recipe's own."),
]


@dataclass(frozen=True)
class HeldOutExamples:
    """The options that choose the examples on which a guarantee rests."""

    fit: HeldOutSplit = None
    one_per_group: OnePerGroup = False
    seed: Annotated[int, Option(help="The seed for any subsampling of the examples.")] = 0

    def options(self) -> dict[str, Any]:
        return given(fit=self.fit, one_per_group=self.one_per_group, seed=self.seed)


def _target(description: str) -> Any:
    return Option(metavar="SHARE", help=f"For two classes, fit a decision threshold with {description}.")


def thresholds(
    source: InputOptions,
    recipe: RecipeFile,
    out: NewRecipe,
    held_out: HeldOutExamples,
    recall: Annotated[float | None, _target("at least this recall")] = None,
    precision: Annotated[float | None, _target("at least this precision")] = None,
    false_positive_rate: Annotated[float | None, _target("at most this false positive rate")] = None,
    alpha: Annotated[float | None, _ALPHA] = None,
    by_class: Annotated[
        bool | None,
        Option(
            "--by-class/--no-by-class",
            help="Guarantee coverage for each class (default: only with a decision threshold or costs).",
        ),
    ] = None,
    max_error: Annotated[float | None, _MAX_ERROR] = None,
) -> None:
    """Add a decision threshold, prediction sets or abstention to a recipe."""
    targets = given(recall=recall, precision=precision, false_positive_rate=false_positive_rate)
    shares = targets | given(alpha=alpha, max_error=max_error)
    if by_class and alpha is None:
        raise ValueError("--by-class is for sets, so it needs --alpha.")
    if not shares:
        raise ValueError(
            "Give --alpha for prediction sets, --max-error for abstention, or one of --recall, --precision "
            "and --false-positive-rate for a decision threshold."
        )
    for name, share in shares.items():
        checked_share(name, share)
    check_destination(out, source.inputs(), [".json"])
    blend, store = ed.Recipe.load(recipe), source.open_for_fitting(held_out.fit)
    if targets:  # Abstention depends on the decision rule, so the rule comes first.
        blend = blend.with_threshold(store, **targets, **held_out.options())
    if alpha is not None:
        blend = blend.with_sets(store, alpha=alpha, by_class=by_class, **held_out.options())
    if max_error is not None:
        blend = blend.with_abstention(store, max_error=max_error, **held_out.options())
    _save(blend, out)


def cascade(
    source: InputOptions,
    recipe: RecipeFile,
    out: NewRecipe,
    costs: Costs,
    held_out: HeldOutExamples,
    max_change: Annotated[
        float,
        Option(metavar="SHARE", help="The share of predictions that may differ from the whole recipe's."),
    ] = 0.01,
) -> None:
    """Add a cascade to a recipe, so that most examples need only its first members."""
    checked_share("max_change", max_change)
    check_destination(out, [*source.inputs(), *costs.inputs()], [".json"])
    blend, store = ed.Recipe.load(recipe), source.open_for_fitting(held_out.fit)
    cost = costs.resolve(store, source)
    blend = blend.with_cascade(store, cost=cost, max_change=max_change, **held_out.options())
    for caption, (headings, *rows) in display.cascade_tables(blend).items():
        say(caption, style="bold")
        print_table(pd.DataFrame(rows, columns=headings).set_index(headings[0]))
    _save(blend, out)


def adjust(
    recipe: RecipeArgument,
    out: NewRecipe,
    prior: Annotated[
        str | None,
        Option(
            metavar="MIX",
            help="The class mix to move to: uniform, shares in the order of the classes, or pairs as in "
            "cat=0.9,dog=0.1.",
        ),
    ] = None,
    cost_matrix: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A text table of costs, with a row for each true class and a column for each predicted "
            "class. Name the classes in its first row and column, or keep them in the recipe's order.",
        ),
    ] = None,
) -> None:
    """Move a recipe to another class mix, or make it predict the class of least cost."""
    if prior is None and cost_matrix is None:
        raise ValueError(
            "Give --prior for a new class mix, --cost-matrix for the costs of mistakes, or both."
        )
    check_destination(out, filter(None, [cost_matrix]), [".json"])
    blend = ed.Recipe.load(recipe)
    if prior is not None:
        blend = blend.with_prior(_named_shares(prior) if "=" in prior else class_mix(prior, "--prior"))
        _print_mixes(blend, share=blend.class_mix)
    if cost_matrix is not None:
        blend = blend.with_cost_matrix(_read_cost_matrix(cost_matrix, len(blend.classes)))
    _save(blend, out)


def _named_shares(text: str) -> pd.Series:
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    return pd.Series([share for _, _, share in pairs], [name.strip() for name, _, _ in pairs])


def _read_cost_matrix(path: Path, n_classes: int) -> Any:
    """Read a table of costs. Its size tells whether it names the classes, since names may be numbers."""
    cells = read_text(path, header=False, scores=False).to_numpy()
    if cells.shape == (n_classes + 1, n_classes + 1):
        return pd.DataFrame(cells[1:, 1:], cells[1:, 0], cells[0, 1:])
    if cells.shape == (n_classes, n_classes):
        return cells.tolist()
    raise ValueError(
        f"--cost-matrix {str(path)!r} has {counted(len(cells), 'row')} of {counted(cells.shape[1], 'cell')}, "
        f"but the recipe has {n_classes:,} classes. Give a row for each true class and a column for each "
        "predicted class, and name the classes in both the first row and the first column, or in neither."
    )


def estimate_prior(
    source: InputOptions,
    recipe: RecipeFile,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Save the recipe, moved to that mix, as .json."),
    ] = None,
) -> None:
    """Estimate the class mix of predictions that have no labels."""
    if out:
        check_destination(out, source.inputs(), [".json"])
    blend = ed.Recipe.load(recipe)
    probabilities = recipe_probabilities(source, blend)
    prior = adjustments.estimated_prior(blend, probabilities.to_numpy())
    say(f"Class mix of {counted(len(probabilities), 'example')}", style="bold")
    _print_mixes(blend, recipe=blend.class_mix, estimated=prior)
    if out:
        _save(blend.with_prior(prior), out)
    else:
        say("--out moved.json saves the recipe, moved to that mix.")


def _print_mixes(blend: ed.Recipe, **mixes: Iterable[float] | None) -> None:
    table = pd.DataFrame(mixes, pd.Index(blend.labels or blend.classes, name="class"))
    print_table(table.map("{:.4g}".format), more="The class_mix of the saved recipe has them all.")


def export(
    recipe: RecipeArgument,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .onnx file to write.")],
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]KIND",
            help="What the members will give, if not what they gave at the fit: logits, probs, log_probs or "
            "percent. Repeat it for models of different kinds.",
        ),
    ] = None,
    dtype: Annotated[
        str, Option(metavar="TYPE", help="The type of the scores and probabilities: float32 or float64.")
    ] = "float32",
) -> None:
    """Write a recipe as an ONNX model, for a service in any language."""
    check_destination(out, [recipe], [".onnx"])
    blend = ed.Recipe.load(recipe)
    blend.to_onnx(out, kind=kinds(kind) or "auto", dtype=dtype)
    say(f"Wrote {out}, with an input for each of the recipe's {counted(len(blend.members), 'model')}.")


def _save(blend: ed.Recipe, out: Path) -> None:
    """Write a recipe, and print what it decides and guarantees."""
    blend.save(out)
    for guarantee in display.guarantees(blend):
        say(guarantee)
    say(f"Wrote {out}")
