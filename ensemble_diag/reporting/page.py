"""`report`: one page that answers in sentences, and then gives its evidence."""

import base64
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from ensemble_diag._atomic_write import check_writable, write_text
from ensemble_diag._messages import counted, option, warnings_to
from ensemble_diag.analysis.context import Names
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.metric_names import MetricLike
from ensemble_diag.analysis.table_text import design_notes
from ensemble_diag.engine.resources import DEFAULT_MEMORY
from ensemble_diag.recipes.model_costs import Cost
from ensemble_diag.records import PathLike
from ensemble_diag.reporting import (
    SUFFIXES,
    calibration,
    gain,
    mistakes,
    models,
    other_splits,
    pooling,
    recommendation,
    size,
    tail,
    trust,
)
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, unanswered
from ensemble_diag.reporting.estimates import FEW, MOST_ACCURACY, SHARE_OF_ERRORS, SHARE_OF_LOSS
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope
from ensemble_diag.store import LogitStore, StoreLike, as_store, open_store, split_data
from ensemble_diag.store.saving import is_store

TITLE = "Ensemble report"
_RANGE = re.compile(r"\([+\N{MINUS SIGN}]?[\d.%]+ to [+\N{MINUS SIGN}]?[\d.%]+\)")


def report(
    store: StoreLike,
    path: PathLike,
    *,
    title: str = TITLE,
    reference: str | None = None,
    fit: str | None = None,
    family: Names | None = None,
    metric: MetricLike = "nll",
    cost: Cost = None,
    recipe: PathLike | None = None,
    example_ids: bool = True,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Path:
    """Write one HTML page that says what to do with these models, how sure that is, and why.

    It opens with one recipe, that of `select`, and offers it as a download. Then come the
    models, the recipe's mistakes, when to trust it, and the explanation. Where the store cannot support an
    answer, the page says what it would need. It needs no network.

    Parameters
    ----------
    store, n_jobs, memory, client
        As for `evaluate`.
    path
        Ends in ``.html``. An older file is replaced, and only by a complete one.
    title
        The page's heading.
    reference
        The split that is scored. By default ``test``, or else the first labelled one, with ``val`` last.
    fit
        The split that choices and fits are made on. By default ``val``; without one, the reference is
        cross-fitted.
    family
        As for `decompose`.
    metric, cost
        What the recipe is chosen for, and what each model costs, as for `select`.
    recipe
        A path that ends in ``.json``, where the recipe is also saved.
    example_ids
        Whether the page may name the examples to look at, and their groups.

    Returns
    -------
    pathlib.Path
        The path of the page.
    """
    options: dict[str, Any] = {
        "reference": reference,
        "fit": fit,
        "family": family,
        "metric": metric,
        "cost": cost,
    }
    options |= {"n_jobs": n_jobs, "memory": memory, "client": client}
    return write_report(store, path, None, title=title, recipe=recipe, example_ids=example_ids, **options)


def write_report(
    given: StoreLike,
    path: PathLike,
    origin: tuple[str, LogitStore] | None,
    *,
    title: str = TITLE,
    recipe: PathLike | None = None,
    **options: Any,
) -> Path:
    """`origin` is an expression for a store that is not on disk, and what it gives, for the page's code."""
    path = _checked_path(path, SUFFIXES, "report")
    saved = None if recipe is None else _checked_path(recipe, [".json"], "recipe")
    notes: list[str] = []
    with warnings_to(notes.append):
        scope = Scope.of(store := as_store(given), **options)
        if saved and (lack := scope.lack(*recommendation.NEEDS)):
            needs = unanswered(lack)
            raise ValueError(
                f"No recipe can be made. {needs.headline} {needs.sentences[0]} Or leave out "
                f"{option('recipe')}."
            )
        decided = recommendation.find(scope)
        found = sections(scope, decided)
    source = Origin(*origin, saved) if origin else Origin.of(given, store, saved)
    page = _template().render(
        title=title,
        subject=subject(scope),
        reading=reading(scope),
        privacy=privacy(
            scope.example_ids
            and any(section.key == "mistakes" and section.answer.tables for section in found)
        ),
        sections=found,
        code=code(source, decided) if isinstance(decided, Recommendation) else "",
        downloads=_downloads(decided, saved) if isinstance(decided, Recommendation) else [],
        notes=list(dict.fromkeys(notes)),
        method=METHOD,
        version=version("ensemble-diag"),
    )
    if saved and isinstance(decided, Recommendation):
        decided.recipe.save(saved)
    write_text(path, page)
    return path


def _downloads(decided: Recommendation, saved: Path | None) -> list[dict[str, str]]:
    files = {"Download the recipe": (saved.name if saved else DOWNLOAD, decided.recipe)}
    if decided.cheaper:
        files["The cheaper blend"] = f"cheaper-{DOWNLOAD}", decided.cheaper.recipe
    return [
        {
            "text": text,
            "name": name,
            "source": f"data:application/json;base64,{base64.b64encode(recipe.to_json().encode()).decode()}",
        }
        for text, (name, recipe) in files.items()
    ]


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
    environment.filters["with_ranges"] = _with_ranges
    return environment.get_template("page.html")


def _with_ranges(text: str) -> Markup:
    """Intervals are set lighter than the sentences that hold them."""
    return Markup(_RANGE.sub(r'<span class="range">\g<0></span>', str(escape(text))))


# The questions in the order of the page, by the id of their HTML element.
_QUESTIONS = {
    "recipe": recommendation,
    "models": models,
    "mistakes": mistakes,
    "trust": trust,
    "gain": gain,
    "pooling": pooling,
    "size": size,
    "calibration": calibration,
    "tail": tail,
    "shift": other_splits,
}


class Section(NamedTuple):
    key: str
    question: str
    answer: Answer


def sections(scope: Scope, decided: Recommendation | MissingInput) -> list[Section]:
    """Answer every question, or say what its answer would need."""
    found = []
    for key, module in _QUESTIONS.items():
        answer = module.answer(scope, decided)
        found.append(
            Section(key, module.QUESTION, unanswered(answer) if isinstance(answer, MissingInput) else answer)
        )
    return found


# What the page is about, and how its numbers are to be read.

METHOD = {
    "Intervals": "They are 95% intervals over the draw of examples, or of their groups, paired wherever two "
    "predictors meet the same examples. They hold for these models and these fits. "
    "Only a table that says so covers retraining. "
    f"A paired difference on fewer than {FEW} examples gets none.",
    "Too little to matter": f"The whole interval lies within {100 * MOST_ACCURACY:g} points of accuracy (or "
    f"{SHARE_OF_ERRORS:.0%} of the errors, if that is less), or within {SHARE_OF_LOSS:.0%} of a loss. "
    "This is a convention: your own use may call for a finer one.",
    "Too uncertain to call": "The interval holds zero, and also differences large enough to matter. More "
    "examples would settle it.",
    "Bold": "In a table, a clear difference: neither of the two cases above. Tables are not corrected for "
    "the number of comparisons, so where there is no difference about one in twenty will still look clear.",
}


def subject(scope: Scope) -> str:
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


def privacy(names_examples: bool) -> str:
    """People pass the page on."""
    if names_examples:
        return "This page holds the ids of some examples; example_ids=False or --no-ids leaves them out."
    return "This page names no example."


def reading(scope: Scope) -> str:
    if scope.reference.n_examples < FEW:
        return f"With fewer than {FEW} examples most differences have no interval, and could be chance."
    if scope.design.n_units == 1:
        return "All the examples are of one group, so there are no intervals: any difference could be chance."
    units = "examples" if scope.design.groups is None else "groups"
    splits = [scope.reference, *(split_data(scope.store, name) for name in scope.other_splits)]
    clusters = {key: text for key, text in described(splits, intervals=True).items() if key == "clusters"}
    return " ".join(
        [
            f"Ranges in brackets are 95% intervals. They reflect the sampling of {units}, not retraining "
            "the models.",
            *design_notes(clusters),
            "NLL is the log loss of the probabilities: lower is better. Points are percentage points.",
        ]
    )


# The page's code, which runs as it stands.

DOWNLOAD = "recipe.json"


@dataclass(frozen=True)
class Origin:
    """Where the page's store came from, and where its recipe was saved."""

    opening: str | None  # an expression that gives the store, or one that it is a part of
    whole: LogitStore | None  # what that gives
    recipe: Path | None

    @classmethod
    def of(cls, given: Any, store: LogitStore, recipe: Path | None) -> "Origin":
        path = given if isinstance(given, str | os.PathLike) else store._backend.path
        if path is None:
            return cls(None, None, recipe)
        return cls(
            f"ed.open_store({os.fspath(path)!r})", store if store is not given else open_store(path), recipe
        )

    def expression(self, store: LogitStore) -> str | None:
        """For just this store. None if it is in memory, or is some of a split's rows."""
        if self.whole is None or any(
            split_data(store, name).n_examples != split_data(self.whole, name).n_examples
            for name in store.splits
        ):
            return None
        models = store.models.index.tolist()
        return (
            self.opening
            if models == self.whole.models.index.tolist()
            else f"{self.opening}.sel(model={models!r})"
        )


def code(origin: Origin, blend: Recommendation) -> str:
    scope, path = blend.scope, os.fspath(origin.recipe or DOWNLOAD)
    store, load = origin.expression(scope.store), f"ed.Recipe.load({path!r})"
    keywords = ", ".join(f"{name}={value!r}" for name, value in blend.options.items())
    # A user's own metric is a function, which cannot be printed.
    select = (
        f"ed.select({'store' if store else _kept(blend)}, {keywords})"
        if isinstance(scope.metric, str)
        else ""
    )
    lines = ["import ensemble_diag as ed", ""]
    if not origin.recipe and not (store and select):  # there is nothing to open until the file is downloaded
        lines += [
            "def predict(scores):  # a dict of each member's name to its scores",
            f"    return {load}.apply(scores)",
        ]
        return "\n".join(lines + ["", "def select_again(store):", f"    return {select}"] * bool(select))
    lines += [f"store = {store}"] * bool(store)
    if origin.recipe:
        lines += [f"# Made by {select}"] * bool(select) + [f"recipe = {load}"]
    else:
        lines += [f"recipe = {select}", f"recipe.save({path!r})"]
    lines += [f"probabilities = recipe.predict_proba(store, split={scope.reference.name!r})"] * bool(store)
    return "\n".join([*lines, "# In a service: recipe.apply({name: scores, ...}), with each member's scores"])


def _kept(blend: Recommendation) -> str:
    left_out = blend.scope.left_out
    return f"store.sel(model=store.models.index.drop({left_out!r}))" if left_out else "store"
