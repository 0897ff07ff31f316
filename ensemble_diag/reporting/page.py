"""Write the report: check the paths, choose the recipe, answer each question and fill in the template."""

import base64
import os
import re
import shlex
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from ensemble_diag._atomic_write import check_writable, write_text
from ensemble_diag._messages import counted, option, warn, warnings_to
from ensemble_diag.analysis.context import Names
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.metric_names import MetricLike
from ensemble_diag.analysis.table_text import design_notes
from ensemble_diag.engine.resources import DEFAULT_MEMORY
from ensemble_diag.readers.example_columns import is_column_name
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.model_costs import Cost
from ensemble_diag.records import UNUSED_COLUMNS, PathLike
from ensemble_diag.reporting import (
    SUFFIXES,
    calibration,
    gain,
    lead,
    leaks,
    mistakes,
    models,
    operating_points,
    other_splits,
    pooling,
    size,
    tail,
    trust,
)
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, unanswered
from ensemble_diag.reporting.estimates import FEW, MOST_ACCURACY, SHARE_OF_ERRORS, SHARE_OF_LOSS
from ensemble_diag.reporting.recommendation import NEEDS, Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope, warn_of_zeros
from ensemble_diag.store import StoreLike, as_store, split_data
from ensemble_diag.store.saving import is_store

# The questions in the order of the page, by the id of their HTML element. The explanation is collapsed.
_ADVICE = {
    "recipe": lead,
    "threshold": operating_points,
    "models": models,
    "mistakes": mistakes,
    "trust": trust,
}
_EXPLANATION = {
    "gain": gain,
    "pooling": pooling,
    "size": size,
    "calibration": calibration,
    "tail": tail,
    "shift": other_splits,
}

_METHOD = {
    "Intervals": "They are 95% intervals over the sampling of examples, or of their groups, and are paired "
    "wherever two predictors are scored on the same examples. They hold for these models and these fits, and "
    f"only a table that says so covers retraining. A paired difference on fewer than {FEW} examples has "
    "none.",
    "Better, worse": "The interval excludes zero. Tables are not corrected for the number of comparisons, so "
    "where there is no difference, about one in twenty will still look clear.",
    "About equal": f"The whole interval lies within {100 * MOST_ACCURACY:g} points of accuracy (or "
    f"{SHARE_OF_ERRORS:.0%} of the errors, if that is less), or within {SHARE_OF_LOSS:.0%} of a loss. "
    "This is a convention, and your own use may call for a finer one.",
    "Unclear, not clearly": "The interval holds zero, and also differences that are large enough to matter. "
    "More examples would settle it, or more groups if there are any.",
    "Bold": "In a table, bold marks the recipe that the page offers, and nothing else.",
}
_MOST_MEMBERS = 20  # The page names this many of the recipe's members. The table of models marks them all.
_END = r"\N{MINUS SIGN}?[\d.]+%?(?: better| worse)?"
_INTERVAL = re.compile(rf"\({_END} to {_END}\)")


class Section(NamedTuple):
    key: str
    question: str
    answer: Answer


def report(
    store: StoreLike,
    path: PathLike,
    *,
    title: str = "Ensemble report",
    reference: str | None = None,
    fit: str | None = None,
    family: Names | None = None,
    metric: MetricLike = "nll",
    cost: Cost = None,
    recipe: PathLike | None = None,
    example_ids: bool = True,
    keep_suspects: bool = False,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Path:
    """Write one HTML page that says what to do with these models, how certain that is, and why.

    The page opens with one recipe, which it offers as a download. It then covers the models, the recipe's
    mistakes, when to trust it, and where the gain comes from. If the store cannot support an answer, the page
    says what is missing. It needs no network.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    path : str or path
        The file to write, which must end in ``.html``. An older file is only replaced by a complete one.
    title : str
        The page's heading.
    reference : str, optional
        The split that is scored. The default is ``test``, or else the first labelled one, with ``val`` last.
    fit : str, optional
        The split on which choices and fits are made. The default is ``val``. If there is no such split, the
        reference split is cross-validated.
    family : str or list of str, optional
        The meta columns that define a family of models, as for `decompose`.
    metric : str or Metric
        The metric that the recipe is chosen for.
    cost : str, dict or pandas.Series, optional
        What each model costs to run: a meta column, or a number for each name. By default each costs 1.
    recipe : str or path, optional
        A path that ends in ``.json``, where the recipe is also saved.
    example_ids : bool
        Whether the page may name examples and their groups.
    keep_suspects : bool
        Whether to keep the models that seem to have seen the labels. By default they are left out of the
        page and the recipe. Either way, the page warns of them first.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    pathlib.Path
        The path of the page.

    Examples
    --------
    >>> store = ed.demo_store().sel(loss="erm", seed=[0, 1], split="val")
    >>> ed.report(store, "report.html", recipe="recipe.json").name
    'report.html'
    """
    path = _checked_path(path, SUFFIXES, "report")
    saved = None if recipe is None else _checked_path(recipe, [".json"], "recipe")
    notes: list[str] = []
    with warnings_to(notes.append):
        machine = {"n_jobs": n_jobs, "memory": memory, "client": client}
        scope = Scope.of(as_store(store), reference, fit, family, metric, cost, example_ids, **machine)
        if saved and (lack := scope.lack(*NEEDS)):
            needs = unanswered(lack)
            raise ValueError(
                f"No recipe can be made. {needs.headline} {needs.sentences[0]} Or leave out "
                f"{option('recipe')}."
            )
        scope, blend, leak_warnings = leaks.recommend_without_leaks(scope, keep_suspects)
        warn_of_zeros(scope.store, scope.reference)
        found = sections(scope, blend)
    chosen = blend.recipe if isinstance(blend, Recommendation) else None
    file_name = saved.name if saved else "recipe.json"
    page = _template().render(
        title=title,
        subject=_subject(scope),
        leaks=leak_warnings,
        advice=[section for section in found if section.key in _ADVICE],
        explanation=[section for section in found if section.key in _EXPLANATION],
        recipe=chosen,
        members=say.names(chosen.members, most=_MOST_MEMBERS) if chosen else "",
        file_name=file_name,
        code=lead.code(file_name),
        reading=_how_to_read(scope),
        unused_columns=_unused_columns(scope),
        names_examples=example_ids and any(each.key == "mistakes" and each.answer.tables for each in found),
        notes=list(dict.fromkeys(notes)),
        method=_METHOD,
        version=version("ensemble-diag"),
    )
    if saved and chosen:
        chosen.save(saved)
    write_text(path, page)
    for paragraph in leak_warnings:  # Users who take only the saved recipe need these warnings too.
        warn(paragraph)
    return path


def sections(scope: Scope, blend: Recommendation | MissingInput) -> list[Section]:
    """Answer each question that applies, or say what its answer would need."""
    found = []
    for key, module in (_ADVICE | _EXPLANATION).items():
        if module is not operating_points or scope.reference.n_classes == 2:
            answer = module.answer(scope, blend)
            found.append(
                Section(
                    key, module.QUESTION, unanswered(answer) if isinstance(answer, MissingInput) else answer
                )
            )
    return found


def _checked_path(given: PathLike, suffixes: Sequence[str], what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ValueError(
            f"The {what} needs a path to be written to, such as '{what}{suffixes[0]}', not a "
            f"{type(given).__name__}."
        )
    path = Path(given).expanduser()
    check_writable(path, suffixes, f"The {what}'s path")
    if any(map(is_store, (path, *path.resolve().parents))):
        raise ValueError(f"The {what}'s path {str(path)!r} is a store, or inside one. Choose another place.")
    return path


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ensemble_diag.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"with_ranges": _with_ranges, "data_url": _data_url}
    return environment.get_template("page.html")


def _with_ranges(text: str) -> Markup:
    """Escape a paragraph, and mark its intervals so that they are set lighter than the words."""
    return Markup(_INTERVAL.sub(r'<span class="range">\g<0></span>', str(escape(text))))


def _data_url(recipe: Recipe) -> str:
    return f"data:application/json;base64,{base64.b64encode(recipe.to_json().encode()).decode()}"


def _subject(scope: Scope) -> str:
    models, split = counted(scope.n_models, "model"), scope.reference
    if len(scope.groups) > 1:
        in_families = int(scope.groups.sizes[1:].sum())
        some = "" if in_families == scope.n_models else f", {in_families:,} of them"
        models += f"{some} in {counted(len(scope.groups) - 1, 'family', 'families')}"
    examples = counted(split.n_examples, "example" if split.labels is not None else "unlabelled example")
    if split.groups is not None:
        examples += f" in {counted(scope.design.n_units, 'group')},"
    weighted = "" if split.weights is None else " Every score and fit uses the examples' weights."
    where = f"from {split.n_classes:,} classes in the split {say.quoted(split.name)}"
    return f"{models}, on {examples} {where}.{weighted}"


def _unused_columns(scope: Scope) -> str:
    """Name the columns of the files that could group the examples but were not read, with their options."""
    split = scope.reference
    listed = (split.provenance(model).get(UNUSED_COLUMNS, ()) for model in range(scope.n_models))
    read = {name.lower() for name in split.columns}
    headings = dict.fromkeys(name for names in listed for name in names)
    if not (unused := [name for name in headings if name.lower() not in read and is_column_name(name)]):
        return ""
    name, word = unused[0], shlex.quote(unused[0])
    columns = "a column {}, which was" if len(unused) == 1 else "the columns {}, which were"
    text = (
        f"The data also had {columns.format(say.names(unused))} not read. For a breakdown by "
        f"{say.quoted(name)}, read the data with example_columns={name!r} or --example-columns {word}."
    )
    if split.groups is None:
        text += (
            " If its values are groups, and new data will come from other groups, use "
            f"group_column={name!r} or --group-column {word}."
        )
    return text


def _how_to_read(scope: Scope) -> str:
    if scope.reference.n_examples < FEW:
        return f"With fewer than {FEW} examples most differences have no interval, and could be chance."
    if scope.design.n_units == 1:
        return "All the examples are of one group, so there are no intervals: any difference could be chance."
    units = "examples" if scope.design.groups is None else "groups"
    splits = [scope.reference, *(split_data(scope.store, name) for name in scope.other_splits)]
    clusters = {key: text for key, text in described(splits, intervals=True).items() if key == "clusters"}
    return " ".join(
        [
            f"Ranges are 95% intervals. They reflect the sampling of {units}, not retraining the models.",
            *design_notes(clusters),
            "NLL is the log loss of the probabilities: lower is better. Points are percentage points.",
        ]
    )
