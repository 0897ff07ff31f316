"""How many members are enough?"""

from dataclasses import replace

from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import SHARE_OF_LOSS, Verdict
from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.analysis.findings.size import ENOUGH, Size
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table


def write(scope: Scope, found: Size, blend: Blend | None) -> Answer:
    """The headline is of the recipe, whose members are chosen. The rest is of members picked at random."""
    answer = _at_random(scope, found)
    if blend is None:
        return answer
    count = len(blend.recipe.members)
    some = "all" if count == scope.n_models else f"{count:,} of the"
    headline = f"The recipe takes {some} {scope.n_models:,}"
    if blend.cheaper:
        fares = "comes close" if blend.cheaper.change.verdict == Verdict.WORSE else "ties with it"
        headline += f", and a cheaper blend of {len(blend.cheaper.recipe.members):,} {fares}"
    opening = "Members that are picked at random, and plainly averaged, tell how the gain grows."
    return replace(answer, headline=f"{headline}.", sentences=[opening, *answer.sentences])


def _at_random(scope: Scope, found: Size) -> Answer:
    total, enough = scope.n_models, found.enough
    if found.whole_gain.verdict != Verdict.BETTER:
        is_flat = found.whole_gain.verdict == Verdict.NEGLIGIBLE
        sentence = f"Going from one model to all {total:,} {say.moves(found.whole_gain)}."
        return Answer("One is enough." if is_flat else "These data cannot tell.", [sentence])

    still_helps = found.last_step.verdict == Verdict.BETTER and not say.is_slight(found.last_step)
    whole = f"Going from one model to all {total:,} {say.moves(found.whole_gain)}."
    if enough == total:
        headline = f"Use all {total:,}."
        step = f"The step from {found.means.index[-2]:,} members to {total:,}"
        sentences = [whole, f"{step} {say.moves(found.last_step)}."]
    else:
        headline = f"About {enough}: they give {found.share(enough):.0%} of the NLL gain of all {total:,}."
        if enough == 1:
            headline = "One comes close to all."
        sentences = [
            whole,
            f"Using {enough} of them gives {found.share(enough):.0%} of that gain: in place of all "
            f"{total:,}, it "
            f"{say.all_move(found.shortfall['accuracy'], found.shortfall['nll'])}.",
        ]
    if still_helps:
        sentences.append("The curve has not levelled off, so further models would probably help too.")
    where = say.quoted(scope.fit.name) if scope.has_own_fit else "the scored examples"
    basis = (
        f"That is the smallest size tried that, on {where}, has {ENOUGH:.0%} of the gain in NLL or "
        f"comes within "
        f"{SHARE_OF_LOSS:.0%} of the NLL of all."
    )
    if len(scope.groups) > 1:
        basis += " Members are drawn across the families."
    return Answer(headline, sentences, basis, tables=[_table(scope, found)])


def _table(scope: Scope, found: Size) -> Table:
    rows = [
        [
            Cell(f"{size:,}"),
            Cell(say.percent(accuracy)),
            Cell(f"{nll:.3f}"),
            Cell(f"{found.share(size):z.0%}"),
        ]
        for size, accuracy, nll in found.means.itertuples()
    ]
    return Table(
        f"Means over ensembles of each size, averaging {say.AVERAGED[scope.pooling]}. Every model is drawn "
        "equally often.",
        ["Members", "Accuracy", "NLL", "Share of the gain"],
        rows,
    )
