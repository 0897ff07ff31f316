"""Whether a temperature helps."""

from dataclasses import dataclass

from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.findings.estimates import Change
from ensemble_diag.analysis.findings.scope import POOLINGS, Lack, Scope


@dataclass(frozen=True)
class Scaling:
    temperature: float
    status: str
    nll: Change
    ece_before: float
    ece_after: float


Calibration = dict[tuple[str, str], Scaling]  # by group and pooling


def find(scope: Scope) -> Calibration | Lack:
    if lack := scope.lack(Lack.LABELS, Lack.EXAMPLES, Lack.GROUPS, Lack.MISTAKES):
        return lack
    plain = evaluate(
        scope.store, scope.shown, metrics=["nll", "ece"], poolings=POOLINGS, per="example", **scope.options
    ).isel(split=0)
    found = {}
    for group in scope.shown.names:
        for pooling in POOLINGS:
            before, after = (each.sel(ensemble=group, pooling=pooling) for each in (plain, scope.calibrated))
            found[group, pooling] = Scaling(
                after["temperature"].item(),
                after["status"].item(),
                Change.paired("nll", after["nll"].values, before["nll"].values, scope.design),
                before["ece"].item(),
                after["ece"].item(),
            )
    return found
