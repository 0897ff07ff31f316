"""Small jobs do not wait for the compiler, and nothing that a user sees depends on that."""

import io
import runpy
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import xarray as xr

import ensemble_diag as ed
from ensemble_diag.engine import running
from ensemble_diag.engine.kernels import batch, jit
from tests.zoos import correlated

LOADED = """
import gc, numba
def loaded():
    kernels = (each for each in gc.get_objects() if isinstance(each, numba.core.dispatcher.Dispatcher))
    return sum(len(each.signatures) for each in kernels if each.__module__.startswith("ensemble_diag"))
"""


@pytest.fixture
def tuned_batches(monkeypatch):
    """Pretend that no kernel is cached, and return a list that grows with each batch on the tuned path."""
    made, make = [], batch.TunedBatch.__init__
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "auto")
    monkeypatch.setattr(running, "_spent", defaultdict(float))
    monkeypatch.setattr(jit, "is_ready", lambda compiled: False)
    monkeypatch.setattr(batch.TunedBatch, "__init__", lambda *given: made.append(1) or make(*given))
    return made


@pytest.mark.slow
def test_the_demo_report_compiles_nothing_and_gives_the_same_advice(tmp_path, monkeypatch):
    ed.report(ed.demo_store(), tmp_path / "tuned.html", recipe=tmp_path / "tuned.json")
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "auto")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    code = "import ensemble_diag as ed; ed.report(ed.demo_store(), 'first.html', recipe='first.json')"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert list(tmp_path.glob("cache/**/*.nbi")) == []
    first, tuned = (ed.Recipe.load(tmp_path / f"{name}.json") for name in ("first", "tuned"))
    assert (first.members, first.note) == (tuned.members, tuned.note)
    # Greedy selection may stop a step or two sooner where their losses tie to within rounding.
    np.testing.assert_allclose(first.weights, tuned.weights, atol=0.02)
    np.testing.assert_allclose(first.scores["nll"], tuned.scores["nll"], atol=1e-4)


def test_small_jobs_add_up_to_a_compilation(tuned_batches, monkeypatch):
    store = ed.LogitStore.from_arrays(*correlated(4, 1000, 10))
    monkeypatch.setattr(running, "_ALLOWANCE", 0.002)  # a little over twice this job's
    first = ed.evaluate(store)
    xr.testing.assert_identical(ed.evaluate(store), first)
    assert tuned_batches == []
    xr.testing.assert_allclose(ed.evaluate(store), first, atol=1e-6)
    assert tuned_batches == [1]


def test_a_large_job_compiles_at_once(tuned_batches):
    store = ed.LogitStore.from_arrays(*correlated(16, 5000, 10))
    ed.evaluate(store, ed.ensembles.subsets(store, 4), metrics="nll")
    assert tuned_batches


def test_a_kernel_that_is_ready_is_used_however_small_the_job(tuned_batches, monkeypatch):
    monkeypatch.setattr(jit, "is_ready", lambda compiled: True)
    ed.evaluate(ed.LogitStore.from_arrays(*correlated(2, 20, 3)))
    assert tuned_batches


@pytest.mark.parametrize("allowance", np.geomspace(1e-5, 1e-3, 7))
def test_a_threshold_is_fitted_and_applied_on_one_path(tuned_batches, monkeypatch, allowance):
    monkeypatch.setattr(running, "_ALLOWANCE", allowance)
    ed.abstain(ed.LogitStore.from_arrays(*correlated(2, 900, 3)), max_error=0.5)
    assert len(tuned_batches) in (0, 2)


def test_a_kernel_is_ready_once_it_is_on_disk_for_this_cpu(tmp_path, monkeypatch):
    (path := tmp_path / "tiny.py").write_text("def double(x):\n    return 2 * x\n")

    def as_in_a_new_process():
        return jit.kernel(runpy.run_path(str(path), run_name="tiny")["double"])

    assert not jit.is_ready(as_in_a_new_process())
    assert as_in_a_new_process()(2) == 4
    cached = as_in_a_new_process()
    assert jit.is_ready(cached)
    monkeypatch.setattr(type(cached.targetctx.codegen()), "magic_tuple", lambda self: ("another", "CPU"))
    assert not jit.is_ready(cached)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_is_told_once_of_compiling(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(jit.NOTICE, "given", False)
    monkeypatch.setattr(jit, "CHECKED", True)  # so that it is not cached
    jit.helper(lambda: 0).compile(())
    assert screen.getvalue() == ""
    assert [jit.kernel(lambda x: x + 1)(x) for x in (1, 2.5)] == [2, 3.5]
    assert screen.getvalue().count("is compiling") == is_terminal


@pytest.mark.slow
def test_after_the_command_no_analysis_needs_another_kernel():
    code = """
import contextlib, warnings, numpy as np, ensemble_diag as ed
from ensemble_diag.cli import main
with contextlib.suppress(SystemExit):
    main(["compile"])
before, rng = loaded(), np.random.default_rng(1)
warnings.simplefilter("ignore")
for classes in (2, 400):
    store = ed.LogitStore.from_arrays(9 * rng.normal(size=(3, 500, classes)), rng.integers(classes, size=500))
    ed.conformal(store, by_class=True), ed.abstain(store, max_error=0.5), ed.inspect(store)
    for weights in (None, rng.uniform(size=500)):
        weights is None or store.annotate("test", sample_weight=weights)
        ed.evaluate(store, metrics="all", poolings=["prob", "vote"], per="class"), ed.curves(store)
        ed.select(store, steps=2, folds=2), ed.calibrate(store, order="joint")
        ed.pairwise(store, per="class")
        ed.compare(store, metrics=["nll", "f1", "ece"], n_boot=5), ed.decompose(store), ed.confusion(store)
assert loaded() == before > 0
"""
    printed = subprocess.check_output([sys.executable, "-c", LOADED + code], text=True)
    assert "ready" in printed
