"""Sweeps on a real Dask cluster of processes."""

import os
import signal
import threading
import time

import pytest
import xarray as xr

import ensemble_diag as ed
from ensemble_diag.cli import main
from tests.optional import needs
from tests.zoos import correlated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


@pytest.fixture(scope="module")
def client():
    distributed = needs("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, silence_logs=50) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "zoo"
    ed.LogitStore.from_arrays(*correlated(9, 700, 6, scale=2)).save(path)
    return path, ed.ensembles.subsets(ed.open_store(path), [2, 4])


def tasks_done(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_every_worker_helps_and_the_bits_are_the_local_ones(client, zoo):
    ed.evaluate(*zoo, per="class", memory="1.2MB", client=client)  # or the first to compile would do it all
    expected, before = ed.evaluate(*zoo, per="class"), tasks_done(client)
    xr.testing.assert_identical(ed.evaluate(*zoo, per="class", memory="1.2MB", client=client), expected)
    assert [count - before[worker] > 1 for worker, count in tasks_done(client).items()] == [True, True]


@pytest.mark.parametrize("analysis", [ed.decompose, ed.calibrate, ed.curves, ed.diversity, ed.mcnemar])
def test_other_sweeps_give_the_local_bits(client, zoo, analysis):
    expected = analysis(*zoo)
    xr.testing.assert_identical(analysis(*zoo, client=client), expected)


def test_users_functions_run_on_the_workers(client, zoo):
    own = ed.Metric(lambda labels, probs: probs[:, 0].mean(), higher_is_better=True, name="first")
    bold = ed.Pooling(lambda log_probs, weights: log_probs.max(0), name="max")
    options = {"metrics": [own, "nll"], "poolings": ["single", "prob", "median", bold, "vote"]}
    xr.testing.assert_identical(ed.evaluate(*zoo, **options, client=client), ed.evaluate(*zoo, **options))


def test_compare_and_select_give_the_local_numbers(client, zoo):
    options = {"by": [], "metrics": ["nll", "f1"], "n_boot": 20}
    expected = ed.compare(*zoo, **options).drop_vars("verdict")
    xr.testing.assert_allclose(ed.compare(*zoo, **options, client=client).drop_vars("verdict"), expected)
    local, remote = (ed.select(zoo[0], steps=2, folds=2, client=where) for where in (None, client))
    assert (remote.members, remote.weights, remote.temperature) == (
        local.members,
        local.weights,
        local.temperature,
    )


def test_a_recipe_is_scored_on_the_workers(client, zoo):
    recipe = ed.select(zoo[0], method="stack")
    expected = ed.evaluate(zoo[0], recipe, per="example")
    xr.testing.assert_identical(ed.evaluate(zoo[0], recipe, per="example", client=client), expected)


def test_the_command_takes_a_scheduler(client, zoo, tmp_path):
    before = sum(tasks_done(client).values())
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "evaluate",
                str(zoo[0]),
                "--scheduler",
                client.scheduler.address,
                "--out",
                str(tmp_path / "out.nc"),
            ]
        )
    assert xr.load_dataset(tmp_path / "out.nc").nll.values.tolist() == ed.evaluate(zoo[0]).nll.values.tolist()
    assert sum(tasks_done(client).values()) > before


def test_a_store_that_workers_cannot_see_is_named(client, zoo, tmp_path):
    with pytest.raises(ValueError, match="in memory"):
        ed.evaluate(ed.LogitStore.from_arrays(*correlated(2, 9, 3)), client=client)
    with pytest.raises(ValueError, match=r"client.*dask\.distributed\.Client"):
        ed.evaluate(*zoo, client=client.scheduler.address)

    ed.open_store(zoo[0]).save(tmp_path / "here")
    store = ed.open_store(tmp_path / "here")
    ed.evaluate(store)
    (tmp_path / "here").rename(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=r"worker .* cannot read the store.* shared file system"):
        ed.evaluate(store, client=client)


def test_a_worker_killed_midway_loses_nothing(client, zoo):
    ensembles = ed.ensembles.subsets(ed.open_store(zoo[0]), range(1, 10))
    expected, pids = ed.evaluate(zoo[0], ensembles), client.run(os.getpid)
    victim, finished, killed_midway = next(iter(pids)), threading.Event(), []
    before = tasks_done(client)[victim]

    def kill_once_it_has_worked():
        while tasks_done(client)[victim] < before + 3 and not finished.is_set():
            time.sleep(0.005)
        killed_midway.append(not finished.is_set())
        os.kill(pids[victim], signal.SIGKILL)

    killer = threading.Thread(target=kill_once_it_has_worked)
    killer.start()
    try:
        result = ed.evaluate(zoo[0], ensembles, memory="1.2MB", client=client)
    finally:
        finished.set()
        killer.join()
    assert killed_midway == [True]
    xr.testing.assert_identical(result, expected)
