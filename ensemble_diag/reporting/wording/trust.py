"""When can it be trusted?"""

from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.analysis.findings.trust import Trust
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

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


def _tables(found: Trust) -> list[Table]:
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
        Table("Abstaining.", ["Error allowed", "Answered", "Error reached"], refusing),
        Table("Prediction sets.", ["Aim", "True class held", "Classes in a set"], sets),
    ]
    return [table for table in tables if table.rows]
