"""Logit pooling against prob pooling. Every change here is logit minus prob."""

from dataclasses import dataclass, replace
from itertools import combinations

import xarray as xr

from ensemble_diag.analysis.comparison import compare
from ensemble_diag.analysis.core.inference import LEVEL
from ensemble_diag.analysis.findings.estimates import Change, Changes, Verdict
from ensemble_diag.analysis.findings.examples import across_floors
from ensemble_diag.analysis.findings.gain import by_group, compared
from ensemble_diag.analysis.findings.scope import Lack, Scope

_MOST_SEEDS = 10  # of a family, that are left out in turn
_WINNERS = {Verdict.BETTER: "logit", Verdict.WORSE: "prob"}


@dataclass(frozen=True)
class Retrained:
    """All ensembles of `size` among `size + 1` of a family's models: the intervals cover their training."""

    size: int
    changes: Changes


@dataclass(frozen=True)
class Pooling:
    differences: dict[str, Changes]  # by group
    diversity: dict[str, float]
    dependency: dict[str, float]
    calibrated: Change | None  # in the NLL of all models, each pooling at its own temperature
    retrained: dict[str, Retrained]
    comparison: xr.Dataset

    @property
    def has_zeros(self) -> bool:
        return "floor_decides" in self.comparison

    def decided_by_floor(self, group: str) -> list[str]:
        """The metrics in which the winner depends on the floor under the members' exact zeros."""
        if not self.has_zeros:
            return []
        decided = self.comparison["floor_decides"].isel(split=0).sel(group=group)
        return decided["metric"].values[decided.values].tolist()

    @property
    def family_winners(self) -> set[str]:
        """The poolings that win in some family, by more than the luckiest of so many families would."""
        p_values = self.comparison["p_value"].isel(split=0).drop_sel(group="all").to_pandas()
        return {
            pooling
            for name, row in p_values.iterrows()
            for pooling, metrics in wins(self.differences[name]).items()
            if row[metrics].min() < LEVEL / len(p_values)
        }


def find(scope: Scope) -> Pooling | Lack:
    if lack := scope.lack(Lack.SECOND_MODEL, Lack.LABELS):
        return lack
    comparison = compare(scope.store, scope.groups, **scope.options)
    differences = by_group(scope, comparison, "prob")
    nll = scope.scores["nll"].to_pandas()
    diversity, dependency = ((nll["single"] - nll[name]).clip(0).to_dict() for name in ("logit", "prob"))
    calibrated = None
    if not scope.lack(Lack.EXAMPLES, Lack.GROUPS, Lack.MISTAKES):
        calibrated = across_floors(
            scope, scope.reference, _calibrated(scope), lambda store: _calibrated(replace(scope, store=store))
        )
    return Pooling(differences, diversity, dependency, calibrated, _retrained(scope), comparison)


def _calibrated(scope: Scope) -> Change:
    logit, prob = scope.calibrated["nll"].values[0]
    return Change.paired("nll", logit, prob, scope.design)


def winner(change: Change) -> str | None:
    return _WINNERS.get(change.verdict)


def wins(changes: Changes) -> dict[str, list[str]]:
    """The metrics that each pooling wins, for those that win any."""
    found: dict[str, list[str]] = {}
    for metric, change in changes.items():
        if pooling := winner(change):
            found.setdefault(pooling, []).append(metric)
    return found


def _retrained(scope: Scope) -> dict[str, Retrained]:
    """Only within a family are the models draws from one way of training."""
    found = {}
    for name, members in [*scope.shown.items()][1 if scope.family else 0 :]:
        if len(seeds := list(members)[:_MOST_SEEDS]) >= 3:
            subsets = list(combinations(seeds, len(seeds) - 1))
            cells = compare(scope.store, subsets, by=[], **scope.options).isel(split=0, group=0)
            before = scope.scores.sel(pooling="prob", ensemble=name)
            found[name] = Retrained(len(seeds) - 1, compared(scope, cells, before))
    return found
