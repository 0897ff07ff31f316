"""Real processes that write at once, are killed, or run out of room."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from ensemble_diag.store import LogitStore, open_store, split_data
from ensemble_diag.store.saving import examine
from tests.store.helpers import X, Y, labels_of, logits_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, SIGKILL and resource limits")
WRITERS = 8


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ensemble_diag", "tests.store.helpers"])
    barrier = context.Barrier(WRITERS)
    with ProcessPoolExecutor(WRITERS, context, initializer=remember, initargs=[barrier]) as pool:
        yield pool


def remember(barrier):
    global START
    START = barrier


def add_with_the_others(path, models, labels):
    """None, or what this writer was told."""
    START.wait(timeout=120)
    try:
        store = open_store(path, "a")
        for name, number in models.items():
            store.add(name, X + number, labels=labels, classes=["x", "y"], meta={"number": number})
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.slow
def test_eight_processes_fill_one_new_store(pool, tmp_path):
    shares = [{f"m{number}": number for number in range(writer, 40, WRITERS)} for writer in range(WRITERS)]
    told = pool.map(add_with_the_others, [tmp_path / "zoo"] * WRITERS, shares, [Y] * WRITERS)
    assert list(told) == [None] * WRITERS
    dataset = open_store(tmp_path / "zoo").to_xarray("test").sortby("number")
    assert dataset["model"].to_numpy().tolist() == [f"m{number}" for number in range(40)]
    np.testing.assert_array_equal(dataset["logits"], [X + number for number in range(40)])
    assert examine(tmp_path / "zoo").damage == examine(tmp_path / "zoo").temporary == []


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(3))
@pytest.mark.parametrize(
    ("contest", "message"), [("name", "already has the model 'm'"), ("labels", "differ")]
)
def test_exactly_one_process_wins_a_race(pool, tmp_path, contest, message, attempt):
    names = ["m" if contest == "name" else f"m{n}" for n in range(WRITERS)]
    labels = [Y if contest == "name" else [n & 1, n >> 1 & 1, n >> 2] for n in range(WRITERS)]
    models = [{name: n} for n, name in enumerate(names)]
    told = list(pool.map(add_with_the_others, [tmp_path / "zoo"] * WRITERS, models, labels))
    (winner,) = [n for n in range(WRITERS) if told[n] is None]
    assert all(message in text for text in told if text)
    store = open_store(tmp_path / "zoo")
    assert (store.models["number"].to_dict(), labels_of(store)) == (models[winner], labels[winner])
    np.testing.assert_array_equal(logits_of(store, names[winner]), X + winner)


def add(path, name, logits):
    open_store(path, "a").add(name, logits)


def test_a_reader_in_another_process_is_undisturbed(pool, tmp_path):
    add(tmp_path, "a", X)
    data, out = split_data(open_store(tmp_path), "test"), np.empty((1, 3, 2), dtype=np.float32)
    with h5py.File(next(tmp_path.rglob("a-*.h5"))) as held:  # with HDF5's own lock
        pool.submit(add, tmp_path, "b", -X).result()
        data.read(np.array([0]), 0, 3, out)
        np.testing.assert_array_equal([out[0], held["logits"][()]], [X, X])
    np.testing.assert_array_equal(open_store(tmp_path).to_xarray("test")["logits"], [X, -X])


def write_with_little_room(path, action):
    import resource

    rows = np.full((3000, 2), 2.0)  # 24 kB as logits, and far more as long ids
    big = LogitStore.from_arrays([rows] * 4)
    actions = {
        "logits": lambda: open_store(path, "a").add("a", np.tile(rows, (4, 1)), split="val"),
        "ids": lambda: open_store(path, "a").add(
            "b", rows, split="val", classes=["x", "y"], example_ids=[f"{n:040}" for n in range(3000)]
        ),
        "meta": lambda: open_store(path, "a").add("a", -X, meta={"note": "n" * 99_000}, overwrite=True),
        "single file": lambda: big.save(path.with_suffix(".h5")),
    }
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        actions[action]()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("action", ["logits", "ids", "meta", "single file"])
def test_a_write_that_runs_out_of_room_changes_nothing(pool, tmp_path, action):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    add(tmp_path / "zoo", "a", X)
    before = contents()
    with pytest.raises(OSError, match=r"too large: '.*/zoo(\.h5)?'"):
        pool.submit(write_with_little_room, tmp_path / "zoo", action).result()
    assert contents() == before


@pytest.mark.slow
def test_a_killed_writer_loses_nothing_that_it_had_added():
    command = [sys.executable, "-m", "benchmarks.kill_writer", "--kills", "5"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "5 kills" in done.stdout
