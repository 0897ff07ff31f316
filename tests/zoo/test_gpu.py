"""Tests that need a GPU, and the CPU form of the benchmark that `make bench-gpu` runs after them."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import Function, logits_of, provenance_of, rows, save_checkpoint, save_images, torch

collect = needs("ensemble_diag.zoo").collect
CUDA, MPS = (
    pytest.param(
        name, marks=[pytest.mark.gpu, pytest.mark.skipif(not found, reason=f"There is no {name} GPU")]
    )
    for name, found in [("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available())]
)


def run(models, data, device, **options):
    return collect(ed.LogitStore(), models, data, split="test", device=device, **options)


@pytest.mark.parametrize("device", [CUDA, MPS])
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-3), (True, 0.1)])
def test_a_gpu_is_chosen_and_agrees_with_the_cpu(tmp_path, device, half, tolerance):
    files = [save_checkpoint(tmp_path / f"{seed}.pt", seed) for seed in range(2)]
    images = save_images(tmp_path / "images.npz")
    store, expected = run(files, images, None, half=half), logits_of(run(files, images, "cpu"))
    assert provenance_of(store)["device"] == device
    np.testing.assert_allclose(logits_of(store), expected, atol=tolerance, rtol=tolerance / 5)


@pytest.mark.parametrize("device", [CUDA, MPS])
def test_a_module_goes_back_to_its_own_device(device):
    for home, away in [("cpu", device), (device, "cpu")]:
        model = torch.nn.Linear(3, 3).to(home)
        run({"a": model}, rows(), away, workers=0)
        assert model.weight.device.type == home


@pytest.mark.parametrize("device", ["cpu", CUDA, MPS])
@pytest.mark.parametrize("sizes", [{}, {"resize": 40, "crop": 32}])
def test_many_small_batches_give_the_inputs_that_the_cpu_computes(tmp_path, device, sizes):
    images = save_images(tmp_path / "images.npz", 60)
    models = {"a": Function(lambda inputs: inputs.flatten(1))}
    options = {"preprocessing": {"mean": [0.1, 0.4, 0.5], "std": [0.2, 0.3, 0.7], **sizes}, "kind": "logits"}
    found = run(models, images, device, batch_size=7, **options)
    np.testing.assert_allclose(logits_of(found), logits_of(run(models, images, "cpu", **options)), atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", CUDA, MPS])
def test_a_data_set_may_reuse_its_buffer_while_the_device_is_busy(device):
    inputs, weights = rows(40).columns[0], torch.eye(8 if device == "cpu" else 4096, device=device)

    class Reusing(torch.utils.data.Dataset):
        buffer = torch.empty(4, 3, pin_memory=device == "cuda")

        def __len__(self):
            return 10

        def __getitem__(self, batch):
            return self.buffer.copy_(inputs[4 * batch : 4 * batch + 4])

    slow = Function(lambda batch: batch * (weights @ weights)[0, 0])
    store = run({"a": slow}, torch.utils.data.DataLoader(Reusing(), batch_size=None), device)
    np.testing.assert_array_equal(logits_of(store)[0], inputs)


@pytest.mark.parametrize("device", [CUDA])
def test_a_real_shortage_of_memory_is_recovered_from(device):
    data, per_row = rows(40), torch.cuda.mem_get_info()[0] // 10

    def greedy(inputs):
        torch.empty(len(inputs) * per_row, dtype=torch.uint8, device=inputs.device)
        return inputs

    store = run({"a": Function(greedy)}, data, device, workers=0)
    torch.cuda.empty_cache()
    np.testing.assert_array_equal(logits_of(store)[0], data.columns[0])


def test_the_small_form_of_the_gpu_benchmark_prints_every_row(capsys):
    """The benchmark itself checks that the loops that it compares give the same numbers."""
    needs("timm")
    needs("benchmarks.gpu").main(["--small"])
    table = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    figures = [float(row[-1].replace(",", "")) for row in table if row[-1].strip()[0].isdigit()]
    assert len(figures) >= 6 + 2
    assert np.isfinite(figures).all()
