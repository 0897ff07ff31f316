"""`shift`: accuracy on shifted data, and its estimate without labels."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_names
from ensemble_diag.analysis.disagreement import pair_table
from ensemble_diag.analysis.lines import least_squares
from ensemble_diag.analysis.metrics import DEFAULT_POOLINGS, METRICS, POOLINGS
from ensemble_diag.analysis.scores import Lineup, Scores, score
from ensemble_diag.analysis.study import Names, Study
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.roster import EnsemblesLike
from ensemble_diag.store import SplitData, StoreLike, split_data

_LEAST_MODELS = 3  # two points always lie on a line


class _Rates(NamedTuple):
    """Of one split."""

    scores: Scores
    agreement: np.ndarray  # by pair of models
    n_examples: int

    def probit(self, rates: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri

        return ndtri(np.clip(rates, 0.5 / self.n_examples, 1 - 0.5 / self.n_examples))

    @property
    def points(self) -> dict[str, np.ndarray]:
        return {
            "accuracy": self.probit(self.scores.models["accuracy"][:, 0]),
            "agreement": self.probit(self.agreement),
        }


def shift(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    reference: str = "test",
    poolings: Names = DEFAULT_POOLINGS,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
) -> xr.Dataset:
    """Relate accuracy on each split to that on a labelled `reference`, and estimate it without labels.

    Two lines are fitted on the probit scale, through all the store's models that have both splits: of their
    accuracies, and of the agreements of their pairs. The second needs no labels, and maps an accuracy on
    the reference to the estimate. The other arguments are those of :func:`evaluate`.

    Returns
    -------
    ``accuracy`` and ``estimated_accuracy`` by split, ensemble and pooling; and by split ``accuracy_slope``,
    ``accuracy_intercept``, ``accuracy_r2`` and the same for ``agreement``. Trust the estimate only where
    ``agreement_r2`` is high. ``model_accuracy`` holds the first line's points.

    References
    ----------
    Miller et al. (2021), Accuracy on the Line. Baek et al. (2022), Agreement-on-the-Line.
    """
    from scipy.special import ndtr

    study = Study(store, ensembles, splits, Resources.checked(n_jobs, memory))
    lineup = Lineup.of(study.ensembles, checked_names("pooling", poolings, POOLINGS))
    known = split_data(study.store, reference)
    _check_splits(known, study.splits)

    rates = {
        name: _rates(study, split, lineup)
        for name, split in {s.name: s for s in [known, *study.splits]}.items()
    }
    base, lines, estimates = rates[known.name], [], []
    for split in study.splits:
        fits = {
            name: least_squares(base.points[name], points)
            for name, points in rates[split.name].points.items()
        }
        lines.append(
            {
                f"{name}_{part}": fit[part]
                for name, fit in fits.items()
                for part in ("slope", "intercept", "r2")
            }
        )
        slope, intercept = fits["agreement"]["slope"], fits["agreement"]["intercept"]
        mapped = (
            {"accuracy": ndtr(slope * base.probit(found["accuracy"]) + intercept)}
            for found in (base.scores.models, base.scores.predictors)
        )
        estimates.append(Scores(*mapped))

    observed = [rates[split.name].scores for split in study.splits]
    variables = {
        "model_accuracy": study.variable([found.models["accuracy"] for found in observed], ("model",), None)
    }
    for name, by_split in {"accuracy": observed, "estimated_accuracy": estimates}.items():
        variables[name] = study.variable(
            [lineup.arrange(found)["accuracy"] for found in by_split], ("ensemble", "pooling"), None
        )
    variables |= {name: (("split",), np.array([line[name] for line in lines])) for name in lines[0]}
    return study.result(
        variables, {"reference": known.name}, pooling=lineup.poolings, model=study.roster.meta.index
    )


def _check_splits(reference: SplitData, splits: list[SplitData]) -> None:
    if reference.labels is None:
        raise ValueError(
            f"The reference split {reference.name!r} has no labels. Name a labelled one with reference=."
        )
    shifted = [split for split in splits if split.name != reference.name]
    if not shifted:
        raise ValueError(
            f"A shift needs a second split besides {reference.name!r}. Add the models' predictions on one."
        )
    for split in shifted:
        if (count := np.count_nonzero(split.present & reference.present)) < _LEAST_MODELS:
            raise ValueError(
                f"A line needs at least {_LEAST_MODELS} models with predictions on both {reference.name!r} and "
                f"{split.name!r}, and there are {count}. Add models, or leave that split out with splits=."
            )


def _rates(study: Study, split: SplitData, lineup: Lineup) -> _Rates:
    models = np.arange(len(split.present))
    scores = score(study, split, split.labels, models, lineup.pooled, [METRICS["accuracy"]])
    first, second = np.triu_indices(len(models), 1)
    return _Rates(scores, 1 - pair_table(study, split, first, second, None).differ[:, 0], split.n_examples)
