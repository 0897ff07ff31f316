"""Batches are uploaded once, as bytes, and every model still gets its own preprocessing."""

from types import SimpleNamespace

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import PLAIN, Function, logits_of, rows, save_images, torch

collect = needs("ensemble_diag.zoo").collect
running, devices = needs("ensemble_diag.zoo.running"), needs("ensemble_diag.zoo.devices")
batches, Image = needs("ensemble_diag.zoo.batches"), needs("PIL.Image")
DataLoader, TensorDataset = torch.utils.data.DataLoader, torch.utils.data.TensorDataset
CUDA = torch.device("cuda")


def run(models, data, **options):
    options = {"device": "cpu", "share": 8, "kind": "logits"} | options
    return logits_of(collect(ed.LogitStore(), models, data, split="test", **options))


@pytest.fixture
def uploads(monkeypatch):
    """Record the shape and type of each upload."""
    seen = []

    def upload(inputs, device):
        seen.append((*inputs.shape, inputs.dtype))
        return devices.upload(inputs, device)

    monkeypatch.setattr(running, "upload", upload)
    return seen


def flattening(**config):
    """Return a model with a timm config, whose logits are its whole input. It then overwrites the input."""

    def forward(inputs):
        logits = inputs.view(len(inputs), -1).clone()
        inputs.zero_()
        return logits

    model = Function(forward)
    model.pretrained_cfg = {"input_size": (3, 8, 8), "crop_pct": 0.8, "std": (0.2, 0.3, 0.7)} | config
    return model


def timms_inputs(model, pixels):
    data = needs("timm.data")
    transform = data.create_transform(**data.resolve_model_data_config(model))
    return np.stack([transform(Image.fromarray(one).convert("RGB")).ravel() for one in pixels])


def save_pixels(path, *shape):
    pixels = np.random.default_rng(0).integers(256, size=(10, *shape), dtype=np.uint8)
    np.savez(path, images=pixels)
    return pixels


@pytest.mark.parametrize(("shape", "crop_pct"), [((9, 14, 3), 0.8), ((8, 8, 3), 0.8), ((8, 8, 3), 1.0)])
def test_six_models_that_differ_in_their_mean_share_one_upload_of_bytes(tmp_path, uploads, shape, crop_pct):
    pixels = save_pixels(tmp_path / "images.npz", *shape)
    models = {f"m{k}": flattening(mean=(k / 7, 0.4, 0.1), crop_pct=crop_pct) for k in range(6)}
    found = run(models, tmp_path / "images.npz", batch_size=4)
    assert uploads == [(n, 8, 8, 3, torch.uint8) for n in (4, 4, 2)]
    np.testing.assert_array_equal(found, [timms_inputs(model, pixels) for model in models.values()])


@pytest.mark.parametrize(
    "configs",
    [
        [{"interpolation": "bilinear"}, {"interpolation": "bicubic"}],
        [{"crop_pct": 0.8}, {"crop_pct": 0.7}],
        [{"crop_mode": "center"}, {"crop_mode": "squash"}],
        [{"crop_mode": "border", "mean": (shade,) * 3} for shade in (0.1, 0.9)],  # The mean fills the border.
    ],
)
def test_models_that_resize_or_pad_differently_share_nothing(tmp_path, uploads, configs):
    pixels = save_pixels(tmp_path / "images.npz", 9, 20, 3)
    models = {name: flattening(**config) for name, config in zip("ab", configs, strict=True)}
    found = run(models, tmp_path / "images.npz")
    assert len(uploads) == 2
    np.testing.assert_array_equal(found, [timms_inputs(model, pixels) for model in models.values()])


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8), (8, 8, 1)])
def test_an_array_needs_no_work_for_each_image(tmp_path, monkeypatch, shape):
    pixels = save_pixels(tmp_path / "images.npz", *shape)
    model = flattening(crop_pct=1.0)
    monkeypatch.setattr(batches, "_read", lambda *_: pytest.fail("An image was read on its own."))
    found = run({"a": model}, tmp_path / "images.npz", batch_size=3, workers=2)
    np.testing.assert_array_equal(found[0], timms_inputs(model, pixels.squeeze()))


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 64, shuffle=True)])
def test_a_tensor_dataset_is_sliced_and_left_unchanged(monkeypatch, wrap):
    inputs, labels, ids = torch.randn(2, 3, 10).permute(2, 0, 1), torch.arange(10) % 6, torch.arange(10) + 50
    expected, reads, read = inputs.flatten(1).clone(), [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda data, at: reads.append(at) or read(data, at))
    data = wrap(TensorDataset(inputs, labels, ids))
    store = collect(ed.LogitStore(), {"a": flattening()}, data, split="test", batch_size=4, device="cpu")
    found = store.to_xarray("test")
    assert reads == [0, slice(0, 4), slice(4, 8), slice(8, 12)]
    np.testing.assert_array_equal([found["logits"][0], inputs.flatten(1)], [expected, expected])
    np.testing.assert_array_equal([found["labels"], found["example"]], [labels, ids])


def test_a_tensor_dataset_whose_items_are_changed_is_not_sliced():
    class Centred(TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row] - self.tensors[0][row].max()

    def centred(items):
        return torch.stack([row - row.max() for (row,) in items])

    inputs = rows().columns[0]
    for data in (Centred(inputs), DataLoader(TensorDataset(inputs), 4, collate_fn=centred)):
        found = run({"a": torch.nn.Identity()}, data)
        np.testing.assert_array_equal(found[0], inputs - inputs.amax(1, keepdim=True))


def test_an_expanded_batch_can_be_pinned():
    """Pinning copies a tensor into one with the same strides, which fails if its elements overlap."""
    grey = torch.rand(2, 1, 4, 4).expand(-1, 3, -1, -1)
    examples = batches.open_examples(DataLoader([grey], batch_size=None), root=None, download=False)
    (batch,) = examples.batches(None, batch_size=None, workers=None, device=torch.device("cpu"))
    assert torch.equal(torch.empty_strided(grey.shape, batch.inputs.stride()).copy_(batch.inputs), grey)


def test_a_subset_of_a_mapped_array_keeps_its_own_labels(tmp_path):
    """CIFAR-10-C is read this way: the file is mapped read-only, and a severity is a block of its rows."""
    pixels = np.random.default_rng(0).integers(256, size=(15, 8, 8, 3), dtype=np.uint8)
    np.save(tmp_path / "fog.npy", pixels)
    np.save(tmp_path / "labels.npy", np.arange(15))
    (tmp_path / "fog.toml").write_text(
        'kind = "dataset"\nlayout = "cifar-c"\ndirectory = "."\n'
        'options = { images = "fog.npy", labels = "labels.npy", severity = 3 }'
    )
    model, options = flattening(crop_pct=1.0), {"data_root": tmp_path, "batch_size": 2, "device": "cpu"}
    store = collect(ed.LogitStore(), {"a": model}, tmp_path / "fog.toml", split="test", **options)
    np.testing.assert_array_equal(logits_of(store)[0], timms_inputs(model, pixels[6:9]))
    assert store.to_xarray("test")["labels"].values.tolist() == [6, 7, 8]


def test_a_timm_network_gives_the_logits_of_timms_own_loop(tmp_path):
    model = needs("timm").create_model("test_resnet.r160_in1k", num_classes=10).eval()
    pixels = save_pixels(tmp_path / "images.npz", 50, 70, 3)
    with torch.no_grad():
        expected = model(torch.from_numpy(timms_inputs(model, pixels)).view(-1, 3, 160, 160))
    np.testing.assert_array_equal(run({"a": model}, tmp_path / "images.npz")[0], expected)


@pytest.mark.parametrize(("limit", "fetched_after"), [(2**24, [10]), (48, [4, 8, 10]), (36, [3, 6, 9, 10])])
def test_logits_are_fetched_only_when_many_are_pending(monkeypatch, limit, fetched_after):
    seen, fetch, buffer, data = [], running.ModelRun.fetch, torch.empty(2, 3), rows()
    monkeypatch.setattr(running, "_MAX_PENDING_BYTES", limit)
    monkeypatch.setattr(running.ModelRun, "fetch", lambda run: seen.append(run.n_rows) or fetch(run))
    found = run({"a": Function(buffer.copy_)}, data, batch_size=2)  # The model reuses its output buffer.
    assert seen == fetched_after
    np.testing.assert_array_equal(found[0], data.columns[0])


def test_a_model_whose_number_of_columns_changes_is_refused():
    with pytest.raises(ValueError, match="1 columns at example 8, and 3 before"):
        run({"a": Function(lambda x: x if len(x) == 4 else x[:, :1])}, rows(), batch_size=4)


@pytest.mark.parametrize("room", [3, 5, 13, 20, 33, 200])
def test_any_shortage_of_memory_gives_the_same_logits_in_one_pass(monkeypatch, room):
    """An uploaded row takes one unit of memory, and each model takes some more for each row that it runs."""
    data, on_device = rows(40), [0]

    def allocate(units):
        if units > room:
            raise torch.OutOfMemoryError("out of memory")

    def upload(inputs, device):
        allocate(len(inputs))
        on_device[0] = len(inputs)
        return devices.upload(inputs, device)

    def model(cost):
        return Function(lambda inputs: allocate(on_device[0] + cost * len(inputs)) or inputs.add_(cost))

    monkeypatch.setattr(running, "upload", upload)
    found = run({f"m{cost}": model(cost) for cost in (1, 0, 2)}, data, batch_size=16)
    np.testing.assert_array_equal(found, [data.columns[0] + cost for cost in (1, 0, 2)])
    assert data.reads == 1 + 40


def test_the_host_waits_for_an_upload_only_after_every_model_has_started(monkeypatch):
    events = []
    monkeypatch.setattr(running, "upload", lambda inputs, _: (inputs, lambda: events.append("wait")))
    models = {name: Function(lambda x, k=k: events.append(k) or x * k) for k, name in enumerate("ab", 1)}
    run(models, rows(4), batch_size=2)
    assert events == [1, 2, "wait", 1, 2, "wait"]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("cpu", "cuda", ["pin", (torch.float64, {"non_blocking": True}), "event"]),
        ("cpu", "mps", [(torch.float32, {})]),
        ("meta", "cuda", [(torch.float64, {})]),
        ("meta", "cpu", [(torch.float64, {})]),
    ],
)
def test_only_a_copy_from_the_host_to_cuda_is_asynchronous(monkeypatch, source, target, expected):
    calls, inputs = [], torch.ones(2, dtype=torch.float64, device=source)
    event = SimpleNamespace(synchronize=lambda: calls.append("event"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: calls.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _, **how: calls.append((tensor.dtype, how)))
    _, wait = devices.upload(inputs, torch.device(target))
    wait()
    assert calls == expected


def pretend_to_have(monkeypatch, gigabytes):
    properties = SimpleNamespace(total_memory=int(gigabytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


@pytest.mark.parametrize(
    ("gigabytes", "side", "dtype", "expected"),
    [
        (8, 32, torch.uint8, 1024),
        (8, 224, torch.uint8, 64),
        (80, 224, torch.uint8, 256),
        (80, 224, torch.float32, 64),
        (1, 2000, torch.uint8, 1),
    ],
)
def test_the_batch_size_on_cuda_follows_the_memory(monkeypatch, gigabytes, side, dtype, expected):
    pretend_to_have(monkeypatch, gigabytes)
    assert devices.cuda_batch_size(torch.empty(1, side, side, 3, dtype=dtype), CUDA) == expected


@pytest.mark.parametrize(("asked", "sizes"), [(None, [4, 4, 4]), (7, [7, 5])])
def test_that_batch_size_is_used_unless_one_is_given(tmp_path, monkeypatch, asked, sizes):
    pretend_to_have(monkeypatch, 0.01)
    examples = batches.open_examples(save_images(tmp_path / "images.npz"), root=None, download=False)
    transform = needs("ensemble_diag.zoo.preprocessing").from_settings(PLAIN).transform
    found = examples.batches(transform, batch_size=asked, workers=None, device=CUDA)
    assert [len(batch.inputs) for batch in found] == sizes
