"""Stores on disk within a memory budget, results too large to hold, and Ctrl-C."""

import signal
import threading

import numpy as np
import pytest
import xarray as xr

import ensemble_diag as ed
from ensemble_diag.engine import resources
from ensemble_diag.engine.kernels import batch
from tests.peaks import traced
from tests.zoos import correlated

BUDGET = 4_000_000


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """A store of twelve times the budget, in memory and on disk, with some of its ensembles."""
    logits, labels = correlated(8, 5_000, 300, scale=2)
    store = ed.LogitStore.from_arrays(logits, labels)
    for name, scores in zip(store.models.index, logits, strict=True):
        store.add(name, scores[:500], split="shifted")
    store.save(path := tmp_path_factory.mktemp("streaming") / "zoo")
    return store, ed.open_store(path), ed.ensembles.subsets(store, 3)[::4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "analysis",
    [ed.evaluate, ed.decompose, ed.calibrate, ed.curves, ed.diversity, ed.mcnemar, ed.shift, ed.compare],
)
def test_streaming_keeps_to_the_budget_and_gives_the_same_numbers(zoo, analysis):
    store, on_disk, ensembles = zoo
    options = {"fit": "test"} if analysis is ed.calibrate else {}
    expected = analysis(store, ensembles, **options)
    result, peak = traced(lambda: analysis(on_disk, ensembles, memory=BUDGET, **options))
    assert peak < 1.25 * BUDGET + 3 * result.nbytes
    if analysis is ed.compare:  # memory decides which groups share a sweep, and with that the last digits
        xr.testing.assert_allclose(result.drop_vars("verdict"), expected.drop_vars("verdict"), atol=1e-7)
    else:
        xr.testing.assert_identical(result, expected)


def test_how_predictors_are_cut_into_kernel_groups_changes_no_bit(zoo, monkeypatch):
    store = ed.LogitStore.from_arrays(*correlated(8, 100, 300, scale=2))
    ensembles = ed.ensembles.subsets(store, [2, 6])
    expected = ed.evaluate(store, ensembles)
    monkeypatch.setattr(batch, "_MAX_KERNEL_WORK", 200_000)
    xr.testing.assert_identical(ed.evaluate(store, ensembles), expected)


def test_a_result_too_large_to_hold_is_refused_with_its_size():
    store = ed.LogitStore.from_arrays(np.full((2, 2_000_000, 2), 2, np.float32), np.zeros(2_000_000, int))
    ensembles = np.tile([0, 1], (50_000, 1))
    for analysis in (ed.evaluate, ed.decompose, ed.calibrate, ed.diversity):
        with pytest.raises(ValueError, match=r"\d+\.\d [GT]B"):
            analysis(store, ensembles, per="example")


@pytest.fixture
def heeding_ctrl_c():
    """Restore the SIGINT handler, since a process that is started in the background ignores the signal."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_stops_the_work_and_every_thread(zoo, monkeypatch, heeding_ctrl_c):
    _, on_disk, ensembles = zoo
    advance, done = resources.Workers.advance, []

    def interrupt_early(self, amount):
        done.append(amount)
        if len(done) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        advance(self, amount)

    monkeypatch.setattr(resources.Workers, "advance", interrupt_early)
    with pytest.raises(KeyboardInterrupt):
        ed.evaluate(on_disk, [*ensembles] * 50, splits="test", poolings="prob")
    assert sum(done) < 0.25 * 50 * len(ensembles)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ensemble-diag")]
