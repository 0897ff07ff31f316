"""Which path scores each predictor: the tuned one all that it can, unless compiling would take longer."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensemble_diag._pooling_codes import NO_KERNEL
from ensemble_diag.engine.batch import Batch
from ensemble_diag.engine.general.batch import GeneralBatch
from ensemble_diag.engine.jobs import SweepJob
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Source
from ensemble_diag.engine.resources import Resources

SETTING = "ENSEMBLE_DIAG_PATH"

# Seconds on the general path, as fitted on one machine. Only their ratio to the time of compiling counts,
# which differs far less among machines. No clock is read, so that a program always takes the same path.
_PER_POOLED_VALUE, _PER_MEMBER_VALUE = 10e-9, 2.5e-9
_ALLOWANCE = 3.0  # less than a compilation takes, since that is paid once and serves every later run

_spent: defaultdict[str, float] = defaultdict(float)  # by this process, in place of each kernel


def paths(
    source: Source, predictors: Predictors, job: SweepJob, resources: Resources
) -> dict[type[Batch], np.ndarray]:
    """The rows that each path takes."""
    setting, tuned = _setting(resources), predictors.codes != NO_KERNEL
    everything: dict[type[Batch], np.ndarray] = {GeneralBatch: np.arange(len(predictors))}
    if setting == "general" or not job.kernel or not (tuned.all() if job.run_length > 1 else tuned.any()):
        return everything
    if setting == "auto" and _is_sooner_uncompiled([source], predictors, job.kernel, job.passes):
        return everything
    from ensemble_diag.engine.kernels.batch import TunedBatch  # numba takes a while to import

    both: dict[type[Batch], np.ndarray] = {}
    both |= {GeneralBatch: np.flatnonzero(~tuned), TunedBatch: np.flatnonzero(tuned)}
    return {path: rows for path, rows in both.items() if len(rows)}


def on_one_path(resources: Resources, sources: Sequence[Source], predictors: Predictors) -> Resources:
    """For sweeps whose scores are compared with one another, where equal rows must round alike."""
    if _setting(resources) != "auto":
        return resources
    is_small = _is_sooner_uncompiled(sources, predictors, "score", 1)
    return replace(resources, path="general" if is_small else "tuned")


def _setting(resources: Resources) -> str:
    setting = resources.path or os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "general", "tuned"):
        raise ValueError(f"{SETTING} must be auto, general or tuned, not {setting!r}.")
    return setting


def _is_sooner_uncompiled(
    sources: Sequence[Source], predictors: Predictors, kernel: str, passes: int
) -> bool:
    """Small sweeps add up, so a long run of them ends in a compilation too."""
    from ensemble_diag.engine.kernels.batch import is_compiled

    if is_compiled(kernel, predictors, sources[0].n_classes):
        return False
    values = sum(source.n_examples * source.n_classes for source in sources)
    each = _PER_POOLED_VALUE * len(predictors) * passes + _PER_MEMBER_VALUE * len(predictors.models)
    _spent[kernel] += values * each
    return _spent[kernel] <= _ALLOWANCE
