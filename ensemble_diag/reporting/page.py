"""`report`: one page that answers in sentences, and then gives its evidence."""

import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ensemble_diag._destinations import check_writable, write_text
from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.core.context import Names
from ensemble_diag.analysis.findings.scope import DEFAULT_MEMORY, Scope
from ensemble_diag.reporting import SUFFIXES
from ensemble_diag.reporting.questions import sections
from ensemble_diag.reporting.wording import preface
from ensemble_diag.store import StoreLike, as_store
from ensemble_diag.store.opening import is_store
from ensemble_diag.store.records import PathLike

_RANGE = re.compile(r"\([+\N{MINUS SIGN}]?[\d.%]+ to [+\N{MINUS SIGN}]?[\d.%]+\)")


def report(
    store: StoreLike,
    path: PathLike,
    *,
    title: str = "Ensemble report",
    reference: str | None = None,
    fit: str | None = None,
    family: Names | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Path:
    """Write one HTML page that says what to do with these models, how sure that is, and why.

    It answers what ensembling gains, whether to average logits or probabilities, how many members are
    enough, whether to calibrate, how rare classes and other splits fare, and which recipe to ship. Where
    the store cannot support an answer, the page says what it would need. It needs no network.

    Parameters
    ----------
    store, n_jobs, memory, client
        As for :func:`evaluate`.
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
        As for :func:`decompose`.

    Returns
    -------
    The path of the page.
    """
    path = _checked_path(path)
    notes: list[str] = []
    with warnings_to(notes.append):
        scope = Scope.of(as_store(store), reference, fit, family, n_jobs=n_jobs, memory=memory, client=client)
        found = sections(scope)
    page = _template().render(
        title=title,
        subject=preface.subject(scope),
        reading=preface.reading(scope),
        sections=found,
        notes=list(dict.fromkeys(notes)),
        method=preface.METHOD,
        version=version("ensemble-diag"),
    )
    write_text(path, page)
    return path


def _checked_path(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"The report needs a path such as 'report.html', not a {type(given).__name__}.")
    path = Path(given).expanduser()
    check_writable(path, SUFFIXES, "The report's path")
    if any(map(is_store, (path, *path.resolve().parents))):
        raise ValueError(f"The report's path {str(path)!r} is a store, or inside one. Choose another place.")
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
