"""`report`: one page that answers in sentences, and then gives its evidence."""

import base64
import os
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ensemble_diag._destinations import check_writable, write_text
from ensemble_diag._messages import option, warnings_to
from ensemble_diag.analysis.core.context import Names
from ensemble_diag.analysis.core.metric_names import MetricLike
from ensemble_diag.analysis.findings import blend
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.scope import DEFAULT_MEMORY, Cost, Scope
from ensemble_diag.reporting import SUFFIXES
from ensemble_diag.reporting.code import DOWNLOAD, Origin, code
from ensemble_diag.reporting.questions import sections
from ensemble_diag.reporting.wording import preface
from ensemble_diag.reporting.wording.sections import unanswered
from ensemble_diag.store import LogitStore, StoreLike, as_store
from ensemble_diag.store.opening import is_store
from ensemble_diag.store.records import PathLike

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
    example_ids: bool = True,
    **options: Any,
) -> Path:
    """`origin` is an expression for a store that is not on disk, and what it gives, for the page's code."""
    path = _checked_path(path, SUFFIXES, "report")
    saved = None if recipe is None else _checked_path(recipe, [".json"], "recipe")
    notes: list[str] = []
    with warnings_to(notes.append):
        scope = Scope.of(store := as_store(given), **options)
        if saved and (lack := scope.lack(*blend.NEEDS)):
            needs = unanswered(lack)
            raise ValueError(
                f"No recipe can be made. {needs.headline} {needs.sentences[0]} Or leave out "
                f"{option('recipe')}."
            )
        decided = blend.find(scope)
        found = sections(scope, decided, example_ids=example_ids)
    source = Origin(*origin, saved) if origin else Origin.of(given, store, saved)
    page = _template().render(
        title=title,
        subject=preface.subject(scope),
        reading=preface.reading(scope),
        privacy=preface.privacy(
            example_ids and any(section.key == "mistakes" and section.answer.tables for section in found)
        ),
        sections=found,
        code=code(source, decided) if isinstance(decided, Blend) else "",
        downloads=_downloads(decided, saved) if isinstance(decided, Blend) else [],
        notes=list(dict.fromkeys(notes)),
        method=preface.METHOD,
        version=version("ensemble-diag"),
    )
    if saved and isinstance(decided, Blend):
        decided.recipe.save(saved)
    write_text(path, page)
    return path


def _downloads(decided: Blend, saved: Path | None) -> list[dict[str, str]]:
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
