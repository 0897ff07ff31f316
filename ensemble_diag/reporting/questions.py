"""The page's questions, each joined to its findings, its wording and its figures."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ensemble_diag.analysis.findings import (
    calibration,
    gain,
    mistakes,
    models,
    other_splits,
    pooling,
    size,
    tail,
    trust,
)
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.reporting import figures
from ensemble_diag.reporting.images import Image
from ensemble_diag.reporting.wording import blend as blend_words
from ensemble_diag.reporting.wording import calibration as calibration_words
from ensemble_diag.reporting.wording import gain as gain_words
from ensemble_diag.reporting.wording import mistakes as mistake_words
from ensemble_diag.reporting.wording import models as model_words
from ensemble_diag.reporting.wording import other_splits as split_words
from ensemble_diag.reporting.wording import pooling as pooling_words
from ensemble_diag.reporting.wording import size as size_words
from ensemble_diag.reporting.wording import tail as tail_words
from ensemble_diag.reporting.wording import trust as trust_words
from ensemble_diag.reporting.wording.sections import Answer, unanswered

Found = TypeVar("Found")

_QUESTIONS = {
    "recipe": "What should you use?",
    "models": "Which models are best?",
    "mistakes": "Where does it go wrong?",
    "trust": "When can you trust it?",
    "gain": "What does plain averaging gain?",
    "pooling": "In a plain average, logits or probabilities?",
    "size": "How many members does it take?",
    "calibration": "Is it calibrated?",
    "tail": "How do the rare classes fare?",
    "shift": "Does it hold on other data?",
}


@dataclass(frozen=True)
class Section:
    key: str
    question: str
    answer: Answer
    figures: list[Image]

    @property
    def has_evidence(self) -> bool:
        return bool(self.figures or self.answer.tables or self.answer.terms)


def sections(scope: Scope, decided: Blend | Lack, *, example_ids: bool) -> list[Section]:
    """The recommendation, three sections on it, and then the explanation."""

    def section(
        key: str,
        found: Found | Lack,
        write: Callable[[Scope, Found], Answer],
        draw: Callable[[Scope, Found], Iterable[Image]] = lambda *_: (),
    ) -> Section:
        if isinstance(found, Lack):
            return Section(key, _QUESTIONS[key], unanswered(found), [])
        return Section(key, _QUESTIONS[key], write(scope, found), list(draw(scope, found)))

    blend = decided if isinstance(decided, Blend) else None
    return [
        section("recipe", decided, blend_words.write, figures.blend),
        section("models", models.find(scope, decided), model_words.write, figures.models),
        section("mistakes", mistakes.find(scope, decided, example_ids=example_ids), mistake_words.write),
        section("trust", trust.find(scope, decided), trust_words.write, figures.trust),
        section("gain", gain.find(scope), gain_words.write, figures.gain),
        section("pooling", pooling.find(scope), partial(pooling_words.write, blend=blend), figures.pooling),
        section("size", size.find(scope), partial(size_words.write, blend=blend), figures.size),
        section(
            "calibration", calibration.find(scope, decided), calibration_words.write, figures.calibration
        ),
        section("tail", tail.find(scope, blend), tail_words.write, figures.tail),
        section("shift", other_splits.find(scope, blend), split_words.write, figures.other_splits),
    ]
