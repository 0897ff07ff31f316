"""When the recipe can be trusted. Thresholds are fitted on half of the reference, and tried on the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.folds import cut
from ensemble_diag.analysis.thresholds import abstain, conformal
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import FEW
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope

QUESTION = "When can you trust it?"

_LEVELS = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005)
_SHOWN = 3


class Refusing(NamedTuple):
    max_error: float
    answered: float
    error: float


class Sets(NamedTuple):
    alpha: float
    coverage: float
    size: float


@dataclass(frozen=True)
class Trust:
    error: float  # with every example answered
    refusing: list[Refusing]
    sets: list[Sets]
    curves: xr.Dataset
    n_fitted: int


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    found = find(scope, blend)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope, blend: Recommendation | MissingInput) -> Trust | MissingInput:
    if isinstance(blend, MissingInput):
        return blend
    if scope.reference.n_examples < 2 * FEW or scope.design.n_units < 2:
        return MissingInput.HALVES
    half_of = cut(scope.reference, 2, seed=0)
    store, error = blend.as_store(val=half_of == 0, test=half_of == 1), 1 - blend.scores["accuracy"].value
    # Thresholds are fitted as if examples were alike, and the page says where that voids the guarantee.
    for split, special in {"val": (GROUPS, OWN_FOLDS, SAMPLE_WEIGHT), "test": (GROUPS, OWN_FOLDS)}.items():
        if names := [name for name in special if name in scope.reference.columns]:
            store.drop_columns(split, names)
    levels = [level for level in _LEVELS if level < 0.8 * error][:_SHOWN] or [_LEVELS[-1]]
    options: dict[str, Any] = {"fit": "val", "splits": "test", "poolings": "logit"} | scope.local
    size = int(np.sum(half_of == 0))
    with warnings_to(lambda _: None):  # of too few examples, which the numbers show
        refusing = [
            _values(abstain(store, max_error=level, **options), "answered", "error") for level in levels
        ]
        sets = {
            level: _values(conformal(store, alpha=level, **options), "coverage", "set_size")
            for level in levels
            if level * (size + 1) >= 1
        }
    return Trust(
        error,
        [Refusing(level, *values) for level, values in zip(levels, refusing, strict=True)],
        [Sets(level, *values) for level, values in sets.items()],
        blend.curves,
        size,
    )


def _values(result: xr.Dataset, first: str, second: str) -> tuple[float, float]:
    return result[first].item(), result[second].item()


_TERMS = {
    "Abstaining": "It answers only where it is sure enough, and leaves the rest to a person. The threshold "
    "is set with a margin, so the error is usually well under its limit.",
    "Prediction set": "All the classes that are likely enough, in place of one.",
}


def write(scope: Scope, found: Trust) -> Answer:
    sentences = [f"Answering every example, it errs on {say.percent(found.error)}."]
    if useful := [each for each in found.refusing if each.answered > 0]:
        first = useful[0]
        headline = (
            f"It can answer {first.answered:.0%} of examples with at most {_level(first.max_error)} wrong."
        )
        if not scope.design.is_simple:
            wrong = say.percent(first.error)
            headline = f"In a trial it answered {first.answered:.0%} of examples, with {wrong} wrong."
        sentences.append(f"On those that it answers, it errs on {say.percent(first.error)}.")
    else:
        headline = f"These data cannot vouch for an error under {_level(found.refusing[0].max_error)}."
        sentences.append("A limit on the error needs more examples, or a surer recipe.")
    if found.sets:
        sets = found.sets[0]
        sentences.append(
            f"Sets that aim to hold the true class {_level(1 - sets.alpha)} of the time have {sets.size:.2f} "
            f"classes on average, and hold it {say.percent(sets.coverage)} of the time."
        )
    return Answer(headline, sentences, _basis(scope, found), tables=_tables(found), terms=_TERMS)


def _level(share: float) -> str:
    return f"{100 * share:g}%"


def _basis(scope: Scope, found: Trust) -> str:
    halves = (
        f"Thresholds were fitted on {found.n_fitted:,} examples of {say.quoted(scope.reference.name)}, "
        f"and these "
        "figures measured on the rest. The file holds none: with_abstention and with_sets add them."
    )
    if not scope.design.is_simple:
        return f"{halves} With groups, clusters or weights they are measurements, not guarantees."
    if not scope.has_own_fit:
        return f"{halves} For a guarantee, fit them on examples that the recipe never saw."
    return (
        f"{halves} They hold on average for examples like these, not under shift; one trial varies by chance."
    )


def _tables(found: Trust) -> list[ReportTable]:
    refusing = [
        [
            Cell(_level(each.max_error)),
            Cell(say.percent(each.answered)),
            Cell(say.percent(each.error) if each.answered else "none"),
        ]
        for each in found.refusing
    ]
    sets = [
        [Cell(_level(1 - each.alpha)), Cell(say.percent(each.coverage)), Cell(f"{each.size:.2f}")]
        for each in found.sets
    ]
    tables = [
        ReportTable("Abstaining.", ["Error allowed", "Answered", "Error reached"], refusing),
        ReportTable("Prediction sets.", ["Aim", "True class held", "Classes in a set"], sets),
    ]
    return [table for table in tables if table.rows]


def _figures(scope: Scope, found: Trust) -> Iterator[Figure]:
    yield Figure(
        "The recipe's mistakes among its surest predictions",
        "The error rate when only the most confident predictions are kept, with no margin for chance.",
        plot.risk_coverage,
        found.curves,
    )
