"""What `conformal` and `abstain` share: thresholds are fitted on one split, and tried on every split."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, warn
from ensemble_diag.analysis.core.context import AnalysisContext, Variable
from ensemble_diag.analysis.core.design import described
from ensemble_diag.analysis.core.masks import masking_models, with_masks
from ensemble_diag.analysis.core.scoring import Scores, ScoringPlan
from ensemble_diag.engine.choosing import on_one_path
from ensemble_diag.engine.examples import Examples
from ensemble_diag.engine.jobs import Arrays, Score, SweepJob
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import SINGLE, Poolings
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.store.selecting import share_examples

_CHUNK = 150_000  # values that are worked on in one go, while they are in cache
_LEAST_THRESHOLD = 1e-300


class ThresholdStudy:
    """Arrays of thresholds have a row for each of `plan.everyone`, NaN for one that could not be fitted."""

    def __init__(
        self,
        context: AnalysisContext,
        poolings: Poolings | None,
        fit: str | None,
        one_per_group: bool,
        seed: int,
        aim: Callable[[FitExamples, Recipe], FitExamples],
    ) -> None:
        """`aim` adapts the examples to the class mix that a recipe is for."""
        self.context, served = context, context.served
        self.plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=[SINGLE]), served)
        self.everyone = self.plan.everyone
        context.check_size(len(self.plan.poolings), [context.per] * 2, model_values=2 * len(self.plan.models))
        self.examples = FitExamples.of(context.store, fit, served.recipes.values(), one_per_group, seed)
        context.try_out([], self.plan.poolings)
        stored, scored = self.examples.split, {split.name: split for split in context.splits}
        self.by_recipe = {row: aim(self.examples, recipe) for row, recipe in served.recipes.items()}
        models = context.ensembles.distinct_models
        self._masking = masking_models(stored, models)
        fitted = scored.get(stored.name) or served.added_to(stored, context.resources)
        self._fitted = with_masks(fitted, self._masking)
        self._resources = on_one_path(context.resources, [self._fitted, *context.splits], self.everyone)
        lacking = context.resolved.meta.index[models[~stored.present[models]]]
        if len(lacking):
            warn(f"Split {stored.name!r}, which is fitted on, lacks {listing(lacking)}: no thresholds there.")

    @cached_property
    def batches(self) -> list[tuple[FitExamples, np.ndarray]]:
        """The predictors that can be fitted, grouped by the examples that they are fitted on."""
        everyone, found = self.everyone, []
        rest = everyone.within(self._fitted.present)
        for place, examples in enumerate(self.by_recipe.values()):
            if examples.prior is not None:
                is_own = everyone.models[everyone.offsets[rest]] == self.context.served.first_model + place
                found.append((examples, rest[is_own]))
                rest = rest[~is_own]
        return [(examples, rows) for examples, rows in [(self.examples, rest), *found] if len(rows)]

    def fit(
        self, needs: Needs, finish: Callable[[FitExamples], Callable[[Outcomes], np.ndarray]], width: int
    ) -> np.ndarray:
        """Compute (predictor, width) values from the outcome of each example of the fit split."""
        split, found = self._fitted, np.full((len(self.everyone), width), np.nan)
        assert split.labels is not None
        examples = Examples(split.labels, split.n_classes, per="example" if needs.losses else None)
        for chosen, rows in self.batches:
            job = Score(examples, needs, _Named(finish(chosen)))
            found[rows] = sweep(split, self.everyone.take(rows), job, self._resources, "fit")["fit"]
        return found

    def reached(
        self, thresholds: np.ndarray, job: Callable[[Examples, np.ndarray], SweepJob], names: tuple[str, str]
    ) -> dict[str, Variable]:
        """The two results of `job` on every split. The first needs labels, and the second does not."""
        context, by_split = self.context, []
        for split in context.splits:
            shape = len(self.everyone), context.cells(split, context.per)
            found: Arrays = {name: np.full(shape, np.nan) for name in names}
            rows = self.everyone.within(split.present)
            rows = rows[~np.isnan(thresholds[rows, 0])]
            has_labels = split.labels is not None
            labels = np.zeros(split.n_examples, np.int32) if split.labels is None else split.labels
            examples = context.examples(split, labels, context.per)
            if examples is not None and len(rows) and (has_labels or context.per != "class"):
                masked, limits = with_masks(split, self._masking), thresholds[rows]
                # Even a threshold of 0 lets no masked class into a set.
                own = job(examples, limits if masked is split else np.maximum(limits, _LEAST_THRESHOLD))
                scores = sweep(masked, self.everyone.take(rows), own, self._resources, split.name)
                for name in names if has_labels else names[1:]:
                    found[name][rows] = scores.pop(name)
            by_split.append(self.plan.arrange(Scores.parted(found, self.plan.models)))
        return {
            name: context.variable(
                [each.pop(name) for each in by_split], ("ensemble", "pooling"), context.per
            )
            for name in names
        }

    def result(
        self,
        thresholds: np.ndarray,
        reached: Mapping[str, Variable],
        settings: Mapping[str, Any],
        in_words: Callable[[Mapping[str, Any]], str],
        shortage: str,
    ) -> xr.Dataset:
        context, examples, by_class = self.context, self.examples, bool(settings.get("by_class"))
        recipes, name = context.served.recipes, examples.split.name
        shared = examples.flaws()
        own = {row: self.by_recipe[row].flaws(recipe, by_class=by_class) for row, recipe in recipes.items()}
        guaranteed = np.full(len(context.resolved), not shared)
        guaranteed[list(own)] = [not flaws for flaws in own.values()]
        void = " ".join(dict.fromkeys([*shared, *(flaw for flaws in own.values() for flaw in flaws)]))
        attrs = {**settings, "fit": name, "n_examples": len(examples.rows)}
        attrs["one_per_group"] = int(examples.one_per_group)
        aimed = {row: each for row, each in self.by_recipe.items() if each.prior is not None}
        is_aimed = len(aimed) == len(guaranteed) == 1
        if is_aimed:
            attrs["n_examples"] = len(aimed[0].rows)
        guarantee = in_words({**attrs, "reweighted": is_aimed, "void": "" if guaranteed.any() else void})
        if aimed and not is_aimed and guaranteed[list(aimed)].any():
            whose = listing(context.served.names[row] for row in aimed if guaranteed[row])
            guarantee += f" For {whose}, this holds under the class mix of the recipe's target prior."
        if aimed:
            guarantee += " The values reached on each split are under that split's own class mix."
        if void:
            whose = f" for {listing(np.array(context.served.names)[~guaranteed])}" if guaranteed.any() else ""
            warn(lack := f"There is no guarantee{whose}. {void}")
            guarantee += f" {lack}" if whose else ""
        if shortage:
            warn(shortage)
        attrs |= {"guarantee": f"{guarantee} {shortage}".strip()} | described(
            [*context.splits, examples.split]
        )

        arranged = self.plan.arrange(Scores.parted({"threshold": thresholds}, self.plan.models))["threshold"]
        in_sample = [
            share_examples(split.name, name) or context.served.was_fitted_on(split)
            for split in context.splits
        ]
        dims = "ensemble", "pooling"
        variables: dict[str, Variable] = {
            "threshold": ((*dims, "class"), arranged) if by_class else (dims, arranged[..., 0]),
            **reached,
            "guaranteed": (("ensemble",), guaranteed),
            "in_sample": (("split",), np.array(in_sample)),
        }
        return context.result(variables, attrs, pooling=self.plan.names)


class _Named:
    """A closure could not travel to a cluster."""

    def __init__(self, finish: Callable[[Outcomes], np.ndarray]) -> None:
        self._finish = finish

    def __call__(self, outcomes: Outcomes) -> Arrays:
        return {"fit": self._finish(outcomes)}


def in_chunks(outcomes: Outcomes, work: Callable[[slice], np.ndarray]) -> np.ndarray:
    """What `work` makes of a few predictors at a time, on the sweep's threads, joined."""
    step = max(_CHUNK // len(outcomes.examples), 1)
    chunks: Sequence[slice] = [slice(start, start + step) for start in range(0, len(outcomes), step)]
    return np.concatenate(list(outcomes.workers.map(work, chunks)))


def of_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Some ascending columns, which need no copy if they are the first ones."""
    return values[:, : len(rows)] if rows[-1] == len(rows) - 1 else values.take(rows, axis=1)
