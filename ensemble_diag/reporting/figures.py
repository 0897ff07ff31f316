"""The figures that go with each answer, and their captions."""

from collections.abc import Iterable, Iterator

import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.analysis.disagreement import diversity
from ensemble_diag.reporting import sections as say
from ensemble_diag.reporting.blend import Recommendation
from ensemble_diag.reporting.calibration import Calibration
from ensemble_diag.reporting.estimates import FEW
from ensemble_diag.reporting.gain import Gain
from ensemble_diag.reporting.images import Image, drawn
from ensemble_diag.reporting.models import ModelFindings, unlabelled_likeness
from ensemble_diag.reporting.other_splits import OtherSplits
from ensemble_diag.reporting.pooling import PoolingFindings
from ensemble_diag.reporting.scope import Scope
from ensemble_diag.reporting.size import Size
from ensemble_diag.reporting.trust import Trust

_MOST_PAIRED = 40  # models, since pairs grow with the square


def blend(scope: Scope, found: Recommendation) -> Iterator[Image]:
    if found.frontier is not None and found.frontier.sizes["budget"] > 1:
        weighted = ", weighted so that all classes count equally" if scope.target_prior else ""
        yield drawn(
            "The best blend at each cost",
            f"Scores on held-out folds of {say.quoted(scope.fit.name)}, where the choice was made{weighted}. "
            "Blends that a cheaper one beats are left out.",
            plot.frontier,
            found.frontier,
        )


def models(scope: Scope, found: ModelFindings) -> Iterator[Image]:
    yield _heat_map(scope, found.likeness, "the best")


def trust(scope: Scope, found: Trust) -> Iterator[Image]:
    yield drawn(
        "The recipe's mistakes among its surest predictions",
        "The error rate when only the most confident predictions are kept, with no margin for chance.",
        plot.risk_coverage,
        found.curves,
    )


def gain(scope: Scope, found: object) -> Iterator[Image]:
    if isinstance(found, Gain):
        yield _decomposition(scope)
    elif scope.n_models > 1:
        yield _heat_map(scope, unlabelled_likeness(scope), "just")


def _heat_map(scope: Scope, pairs: xr.Dataset, which: str) -> Image:
    count = pairs.sizes["model"]
    some = f" These are {which} {count} of the {scope.n_models:,} models." if count < scope.n_models else ""
    return drawn(
        "How often two models predict different classes",
        f"Like models stand side by side. Pooling can only mend an example on which the members "
        f"differ.{some}",
        plot.heat_map,
        pairs,
        lines=count,
    )


def _decomposition(scope: Scope) -> Image:
    """A model that is alone in its family has no variance, so `all` is then left out, or made one family."""
    groups, family = scope.shown, scope.family
    if len(groups) == 1:
        family = []
    elif scope.groups.sizes[1:].sum() < scope.n_models:
        groups = groups[1:]
    return drawn(
        "Where the loss comes from",
        f"Bias is the NLL that {'the models of a family' if family else 'the models'} share, and variance "
        "what one of them loses beyond it. The gap is what pooling wins back.",
        plot.decomposition,
        decompose(scope.store, groups, family=family, **scope.options),
        pooling=scope.pooling,
    )


def pooling(scope: Scope, found: PoolingFindings) -> Iterator[Image]:
    if len(scope.groups) > 1 and scope.reference.n_examples >= FEW:  # a lone interval needs no figure
        shown = found.comparison.sel(group=scope.shown.names)
        for metric, side in (("accuracy", "right"), ("nll", "left")):
            yield drawn(
                f"Logit minus prob pooling, in {say.METRICS[metric]}",
                f"Logit wins to the {side} of zero. Colour marks an interval that excludes zero, however "
                "small the difference.",
                plot.intervals,
                shown,
                metric=metric,
            )
    yield drawn(
        "What each pooling saves, class by class",
        "For all the models together. Logit pooling has the lower NLL on a class where diversity lies above "
        "dependency.",
        plot.class_diversity,
        decompose(scope.store, scope.groups[:1], family=[], per="class", **scope.options),
    )


def size(scope: Scope, found: Size) -> Iterator[Image]:
    for metric, name in (("nll", "NLL"), ("accuracy", "Accuracy")):
        yield drawn(
            f"{name} by number of members",
            "The band is the spread between ensembles of one size, not an interval; “single” is their "
            "members' mean.",
            plot.size_curve,
            found.result,
            metric=metric,
            by=[],  # they are all drawn from the whole store
        )


def calibration(scope: Scope, found: Calibration) -> Iterator[Image]:
    yield drawn(
        "The recipe's confidence against its accuracy",
        "Below the diagonal it is too sure of itself, and above it not sure enough.",
        plot.reliability,
        found.curves,
    )


def tail(scope: Scope, found: object) -> Iterator[Image]:
    if scope.n_models > 1:
        groups = scope.shown[1:] if len(scope.shown) > 1 else scope.shown
        some = f" Each line uses at most {_MOST_PAIRED} models." if groups.sizes.max() > _MOST_PAIRED else ""
        ensembles = {name: _spread(members) for name, members in groups.items()}
        yield drawn(
            "Disagreement, from the commonest class to the rarest",
            f"How often two members predict different classes, by true class.{some}",
            plot.class_disagreement,
            diversity(scope.store, ensembles, per="class", **scope.options),
            by="ensemble",
        )


def other_splits(scope: Scope, found: OtherSplits) -> Iterator[Image]:
    if found.line is not None:
        name = found.measured[0].split.name
        yield drawn(
            f"Accuracy on {say.quoted(name)} against {say.quoted(scope.reference.name)}",
            "A point for each model (“single”) and for the ensemble. Where the accuracy line fits well (R² "
            "near 1), a point above it is more robust than its accuracy would suggest. The agreement line is "
            "its stand-in without labels, from how often pairs of models agree.",
            plot.accuracy_line,
            found.line,
            split=name,
        )


def _spread(models: Iterable[str]) -> list[str]:
    names = list(models)
    return names[:: -(-len(names) // _MOST_PAIRED)]
