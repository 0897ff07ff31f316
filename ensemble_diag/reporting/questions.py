"""The page's questions, each joined to its findings, its wording and its figures."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ensemble_diag.analysis.findings import blend, calibration, gain, other_splits, pooling, size, tail
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.reporting import figures
from ensemble_diag.reporting.images import Image
from ensemble_diag.reporting.wording import blend as blend_words
from ensemble_diag.reporting.wording import calibration as calibration_words
from ensemble_diag.reporting.wording import gain as gain_words
from ensemble_diag.reporting.wording import other_splits as split_words
from ensemble_diag.reporting.wording import pooling as pooling_words
from ensemble_diag.reporting.wording import size as size_words
from ensemble_diag.reporting.wording import tail as tail_words
from ensemble_diag.reporting.wording.sections import Answer, unanswered

Found = TypeVar("Found")

_QUESTIONS = {
    "gain": "What does ensembling gain?",
    "pooling": "Average logits or probabilities?",
    "size": "How many members are enough?",
    "calibration": "Should you calibrate?",
    "tail": "How do the rare classes fare?",
    "shift": "Does it hold on other data?",
    "recipe": "What should you use?",
}


@dataclass(frozen=True)
class Section:
    key: str
    question: str
    answer: Answer
    figures: list[Image]

    @property
    def has_evidence(self) -> bool:
        return bool(self.figures or self.answer.tables)


def sections(scope: Scope) -> list[Section]:
    def section(
        key: str,
        found: Found | Lack,
        write: Callable[[Scope, Found], Answer],
        draw: Callable[[Scope, Found], Iterable[Image]] = lambda *_: (),
    ) -> Section:
        if isinstance(found, Lack):
            return Section(key, _QUESTIONS[key], unanswered(found), [])
        return Section(key, _QUESTIONS[key], write(scope, found), list(draw(scope, found)))

    recipe = blend.find(scope)
    return [
        section("gain", gain.find(scope), gain_words.write, figures.gain),
        section("pooling", pooling.find(scope), pooling_words.write, figures.pooling),
        section("size", size.find(scope), size_words.write, figures.size),
        section("calibration", calibration.find(scope), calibration_words.write, figures.calibration),
        section("tail", tail.find(scope, recipe), tail_words.write, figures.tail),
        section("shift", other_splits.find(scope), split_words.write, figures.other_splits),
        section("recipe", recipe, blend_words.write),
    ]
