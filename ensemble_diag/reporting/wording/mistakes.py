"""Where does it go wrong?"""

from ensemble_diag._messages import counted
from ensemble_diag.analysis.findings.mistakes import Mistakes, Part
from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_TERMS = {
    "Suspect label": "The recipe is surer of another class than it usually is of that class's own examples "
    "(Northcutt et al. 2021). Some of these labels are wrong, and others are only hard."
}


def write(scope: Scope, found: Mistakes) -> Answer:
    if not found.count:
        return Answer(
            "It makes no mistake here.", [f"It gets all of {say.quoted(scope.reference.name)} right."]
        )
    worst, pair = found.classes[0], found.pairs[0]
    sentences = [
        f"The commonest mistake takes {say.quoted(pair.label)} for {say.quoted(pair.prediction)}: "
        f"{pair.share_of_mistakes:.0%} of all the mistakes.",
        *(
            f"By {say.quoted(name)}, it is worst on {say.quoted(parts[0].name)}, with "
            f"{say.rate(parts[0].accuracy)} right."
            for name, parts in list(found.columns.items())[:3]
        ),
    ]
    if found.n_suspect:
        sentences.append(
            f"{counted(found.n_suspect, 'label is', 'labels are')} worth a second look; ed.inspect "
            f"lists them."
        )
    tables = [_parts("The worst classes.", "Class", found.classes), _pairs(found)]
    tables += [
        _parts(f"By {say.quoted(name)}, from the worst up.", name, parts)
        for name, parts in found.columns.items()
    ]
    headline = (
        f"It is worst on the class {say.quoted(worst.name)}, with {say.percent(worst.accuracy.value)} right."
    )
    basis = "The worst of many is also the unluckiest, so expect it to do a little better on new examples."
    return Answer(
        headline,
        sentences,
        basis,
        tables=tables + ([_examples(found)] if found.examples else []),
        terms=_TERMS,
    )


def _parts(caption: str, heading: str, parts: list[Part]) -> Table:
    rows = [
        [
            Cell(each.name, counted(each.size, "example")),
            say.rate_cell(each.accuracy),
            Cell(f"{each.nll:.3f}"),
        ]
        for each in parts
    ]
    return Table(caption, [heading, "Accuracy", "NLL"], rows)


def _pairs(found: Mistakes) -> Table:
    rows = [
        [
            Cell(each.label, f"taken for {each.prediction}"),
            Cell(say.percent(each.share_of_class)),
            Cell(say.percent(each.share_of_mistakes)),
        ]
        for each in found.pairs
    ]
    return Table("The most confused pairs.", ["Class", "Of its examples", "Of all mistakes"], rows)


def _examples(found: Mistakes) -> Table:
    rows = [
        [
            Cell(each.name),
            Cell(each.label, "suspect" * each.is_suspect),
            Cell(each.prediction, say.percent(each.confidence)),
        ]
        for each in found.examples
    ]
    return Table(
        "The examples to look at: its surest mistakes.",
        ["Example", "Label", "Predicted"],
        rows,
        has_names=True,
    )
