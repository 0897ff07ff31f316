"""Start methods, GPUs and quotas that this machine may not have."""

import multiprocessing
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import (
    PLAIN,
    Function,
    Rows,
    logits_of,
    provenance_of,
    rows,
    save_images,
    tf32_switches,
    torch,
)

collect = needs("ensemble_diag.zoo").collect
devices, batches = needs("ensemble_diag.zoo.devices"), needs("ensemble_diag.zoo.batches")
DataLoader, backends = torch.utils.data.DataLoader, torch.backends

CORNER = Function(lambda images: 9 * images[:, 0, 0, :10])


def run(data, model=CORNER, store=None, **options):
    store = ed.LogitStore() if store is None else store
    return collect(store, {"a": model}, data, split="test", **{"device": "cpu", "batch_size": 2} | options)


@pytest.fixture
def images(tmp_path):
    """Return a folder of images. An array would be sliced without any workers."""
    for row, pixels in enumerate(np.load(save_images(tmp_path / "images.npz"))["images"]):
        needs("PIL.Image").fromarray(pixels).save(tmp_path / f"{row}.png")
    return tmp_path


@pytest.fixture
def start_method(monkeypatch):
    """Sets the start method, and gives a CPU the default workers of a GPU."""
    monkeypatch.setattr(batches, "default_workers", lambda _: 2)
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_default_workers_need_no_main_guard_and_no_pickling(start_method, images, method):
    start_method(method)
    seen = set()

    def transform(image):
        seen.add(threading.current_thread())
        return torch.tensor(np.array(image)).permute(2, 0, 1) / 255

    expected = logits_of(run(images, preprocessing=PLAIN, workers=0))
    np.testing.assert_array_equal(logits_of(run(images, preprocessing=transform)), expected)
    assert seen
    assert threading.current_thread() not in seen
    assert not any(thread.is_alive() for thread in seen)


def test_a_broken_image_on_a_thread_is_one_plain_message(start_method, tmp_path):
    start_method("spawn")
    (tmp_path / "a.png").write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"a\.png cannot be read"):
        run(tmp_path, preprocessing=PLAIN)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda data: data, "cannot be forked here.*pass workers="),
        (lambda data: DataLoader(data, num_workers=1), "cannot be sent to worker processes.*lambda"),
    ],
    ids=["Dataset", "DataLoader"],
)
def test_data_that_do_not_pickle_are_read_here_with_a_warning(start_method, wrap, message):
    start_method("spawn")
    data = rows()
    data.transform = lambda row: row
    with pytest.warns(UserWarning, match=message):
        store = run(wrap(data), torch.nn.Identity())
    np.testing.assert_array_equal(logits_of(store)[0], data.columns[0])


@pytest.mark.slow
def test_workers_that_are_asked_for_are_spawned(start_method, images):
    start_method("spawn")
    expected = logits_of(run(images, preprocessing=PLAIN, workers=0))
    np.testing.assert_array_equal(logits_of(run(images, preprocessing=PLAIN, workers=1)), expected)


def test_a_worker_that_dies_on_the_script_is_explained(start_method, tmp_path, monkeypatch):
    start_method("spawn")
    (tmp_path / "script.py").write_text("raise SystemExit(1)")
    script = SimpleNamespace(__file__=str(tmp_path / "script.py"), __spec__=None)
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    with pytest.raises(ValueError, match=r"__main__.*guard.*workers=0"):
        run(rows(), torch.nn.Identity(), workers=1)


def worker_counter():
    """Return a model that records how many worker processes are alive, and the set in which it does so."""
    counts, others = set(), set(multiprocessing.active_children())
    return Function(lambda x: counts.add(len({*multiprocessing.active_children()} - others)) or x), counts


@pytest.mark.parametrize(("room", "from_files", "from_dataset"), [(6, 2, 2), (5, 0, 1), (3, 0, 0)])
def test_default_workers_fit_in_shared_memory(
    start_method, monkeypatch, images, room, from_files, from_dataset
):
    start_method("fork")
    monkeypatch.setattr(batches.shutil, "disk_usage", lambda _: SimpleNamespace(free=room * 6144))
    counter, counts = worker_counter()
    found = run(images, torch.nn.Sequential(counter, CORNER), preprocessing=PLAIN)
    np.testing.assert_array_equal(logits_of(found), logits_of(run(images, preprocessing=PLAIN, workers=0)))
    assert counts == {from_files}
    counter, counts = worker_counter()
    run(rows(12, 768), counter)  # Its batches have 6,144 bytes too.
    assert counts == {from_dataset}


def test_workers_end_when_every_model_has_failed(start_method):
    start_method("fork")
    before = set(multiprocessing.active_children())
    with pytest.raises(ValueError, match="1 of 1 failed") as caught:
        run(rows(40), torch.nn.Linear(7, 3))
    assert isinstance(caught.value.__cause__, RuntimeError)  # The error is still held, as in a notebook.
    assert set(multiprocessing.active_children()) <= before


def test_the_jobs_gpu_is_the_current_one_while_it_runs(monkeypatch):
    current = [0]

    def exchange(index):
        previous, current[0] = current[0], index
        return previous

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    with devices.computing(torch.device("cuda:1"), tf32=False):
        assert current == [1]
    assert current == [0]


def test_only_batches_on_the_cpu_are_pinned(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: pinned.append(tensor.device.type))
    for device in ("meta", "cpu"):
        torch.utils.data._utils.pin_memory.pin_memory(
            batches.ImageBatch(torch.ones(2, device=device), [0, 1], None)
        )
    assert pinned == ["cpu"]


def test_a_data_set_on_a_gpu_gets_no_workers(start_method):
    start_method("fork")
    data = Rows(torch.ones(4, 3, device="meta"))
    examples = batches.open_examples(data, root=None, download=False)
    list(examples.batches(None, batch_size=2, workers=None, device=torch.device("cpu")))
    assert data.reads == 1 + 4


@pytest.fixture
def callers_switches(request, monkeypatch):
    """A CPU that passes for CUDA, in a program that has turned TF32 on in the old way or the new."""
    monkeypatch.setattr(devices, "_HAVE_TF32", ("cpu",))
    backends.cudnn.allow_tf32 = True  # This leaves the initial state, which cannot be set again.
    with devices.computing(torch.device("cpu"), tf32=False):  # This restores the switches after the test.
        if request.param == "old":
            torch.set_float32_matmul_precision("medium")
            backends.cudnn.allow_tf32 = True
        else:
            backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "tf32"
        yield request.param


@pytest.mark.parametrize("callers_switches", ["old", "new"], indirect=True)
@pytest.mark.parametrize(("options", "precision"), [({}, "ieee"), ({"tf32": True}, "tf32")])
def test_tf32_is_off_unless_asked_and_recorded(callers_switches, options, precision):
    before, seen = tf32_switches(), set()

    def forward(inputs):
        seen.update(tf32_switches())
        if callers_switches == "old":  # as torch.compile does
            assert backends.cudnn.allow_tf32 is backends.cuda.matmul.allow_tf32 is bool(options)
        return inputs

    store = run(rows(), Function(forward), **options)
    assert (seen, tf32_switches()) == ({precision}, before)
    assert provenance_of(store)["tf32"] is bool(options)
    if callers_switches == "old":
        assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("medium", True)
    with pytest.raises(ValueError, match=f"with tf32 {bool(options)}, but this job has"):
        run(rows(), Function(forward), store, tf32=not options)


RESTORED_SWITCHES = """
import torch
from ensemble_diag.zoo import devices

b, devices._HAVE_TF32 = torch.backends, ("cpu",)
operations = (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn)

def behaviour():
    seen, before = [], b.fp32_precision
    for b.fp32_precision in ("none", "ieee", "tf32", before):
        seen += [switch.fp32_precision for switch in (*operations, b.cudnn, b.mkldnn.matmul)]
        for read in (lambda: b.cudnn.allow_tf32, torch.get_float32_matmul_precision):
            try:
                seen.append(read())
            except RuntimeError:
                seen.append(None)
    return seen

for switch, name, value in [
    (b, "fp32_precision", "none"),
    (b, "fp32_precision", "tf32"),
    (b.cudnn, "fp32_precision", "ieee"),
    (b.cudnn.conv, "fp32_precision", "tf32"),
    (b.cudnn, "allow_tf32", False),
    (b.cuda.matmul, "allow_tf32", True),
]:
    setattr(switch, name, value)
    before = behaviour()
    for tf32, precision in [(False, "ieee"), (True, "tf32")]:
        with devices.computing(torch.device("cpu"), tf32=tf32):
            assert {each.fp32_precision for each in operations} == {precision}, (name, value)
        assert behaviour() == before, (name, value, tf32)
"""


@pytest.mark.slow
def test_after_a_job_every_switch_follows_its_parent_as_it_did_before():
    """This needs a new process, because torch's initial state cannot be set again."""
    done = subprocess.run([sys.executable, "-c", RESTORED_SWITCHES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_tf32_on_a_cpu_is_said_to_do_nothing():
    with pytest.warns(UserWarning, match="no effect on the device 'cpu'"):
        assert provenance_of(run(rows(), torch.nn.Identity(), tf32=True))["tf32"] is False


def test_torchs_threads_obey_a_quota_unless_the_environment_sets_them(monkeypatch, request):
    monkeypatch.setattr(devices, "usable_cores", lambda: 1)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    seen = []
    model = Function(lambda inputs: seen.append(torch.get_num_threads()) or inputs)
    run(rows(2), model)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run(rows(2), model)
    assert seen == [1, 2]
