"""How modules are run, and left."""

import weakref

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import Function, Rows, logits_of, provenance_of, rows, torch

collect = needs("ensemble_diag.zoo").collect
nn = torch.nn


def run(models, data=None, store=None, **options):
    store, data = ed.LogitStore() if store is None else store, rows() if data is None else data
    return collect(store, models, data, split="test", **{"device": "cpu"} | options)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_model_in_train_mode_is_run_in_eval_mode_and_left_as_it_came(batch_size):
    model, inputs = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval()), [[1.0, 3.0], [5.0, 1.0]]
    store = run({"a": model}, Rows(inputs), batch_size=batch_size)
    np.testing.assert_allclose(logits_of(store)[0], inputs, atol=1e-4)
    assert model[0].running_mean.tolist() == [0, 0]
    assert [part.training for part in model.modules()] == [True, True, False]
    model(torch.tensor(inputs)).sum().backward()
    assert model[0].weight.grad is not None


def test_modes_are_restored_after_a_failure_or_an_interrupt():
    def interrupt(_):
        raise KeyboardInterrupt

    for model, error in [(nn.Linear(7, 3), ValueError), (Function(interrupt), KeyboardInterrupt)]:
        with pytest.raises(error):
            run({"a": model})
        assert model.training


def limited(most, sizes):
    def forward(inputs):
        sizes.append(len(inputs))
        inputs += 1
        if len(inputs) > most:
            raise torch.OutOfMemoryError("out of memory")
        return inputs

    return Function(forward)


def test_the_batch_is_halved_until_it_fits():
    sizes, data = [], rows(20)
    store = run({"a": limited(5, sizes)}, data, batch_size=16)
    assert sizes == [16, 8, 4, 4, 4, 4, 4]
    np.testing.assert_array_equal(logits_of(store)[0], data.columns[0] + 1)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory (MPS allocated: 17.1 GB)",
    ],
)
def test_the_cache_is_emptied_of_a_failed_attempt_whichever_allocator_failed(monkeypatch, message):
    activations, held = [], []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held.append(activations[-1]()))

    def forward(inputs):
        hidden = inputs + 1
        activations.append(weakref.ref(hidden))
        if len(inputs) > 5:
            raise RuntimeError(message)
        return hidden

    np.testing.assert_array_equal(logits_of(run({"a": Function(forward)}))[0], rows().columns[0] + 1)
    assert held == [None]


def test_a_real_failure_of_the_cpus_allocator_is_recovered_from():
    def forward(inputs):
        torch.empty(2**60 if len(inputs) > 5 else 1, dtype=torch.uint8)
        return inputs

    np.testing.assert_array_equal(logits_of(run({"a": Function(forward)}))[0], rows().columns[0])


def test_a_model_that_never_fits_fails():
    with pytest.raises(ValueError, match="'a' on 'test': OutOfMemoryError"):
        run({"a": limited(0, [])})


def test_a_model_that_does_not_fit_beside_others_is_run_alone():
    beside = nn.Identity()

    def fussy(inputs):
        if not beside.training:
            raise torch.OutOfMemoryError("out of memory")
        return inputs

    assert list(run({"a": Function(fussy), "b": beside}, share=2).models.index) == ["b", "a"]


@pytest.mark.parametrize(("share", "passes"), [(None, 3), (2, 2), (8, 1)])
def test_models_share_a_pass_and_not_their_inputs(share, passes):
    data = rows()
    store = run({name: limited(99, []) for name in "abc"}, data, share=share)
    assert data.reads == 1 + 10 * passes
    np.testing.assert_array_equal(logits_of(store), [data.columns[0] + 1] * 3)


def test_sharing_stops_at_the_memory_bound(monkeypatch):
    monkeypatch.setattr("ensemble_diag.zoo.collecting.SHARED_BYTES", 10**6)
    data = rows()
    run({name: nn.Sequential(nn.Linear(3, 25_000), nn.Linear(25_000, 3)) for name in "abc"}, data, share=8)
    assert data.reads == 1 + 10 * 2


def test_half_precision_is_off_unless_asked():
    model, data = nn.Linear(3, 3), rows()
    exact = model(data.columns[0]).detach().numpy()
    np.testing.assert_array_equal(logits_of(run({"a": model}, data))[0], exact)
    halved = run({"a": model}, data, half=True)
    assert 0 < np.abs(logits_of(halved)[0] - exact).max() < 0.1
    assert provenance_of(halved)["half"] is True


def test_named_outputs_and_probabilities_are_understood():
    data = rows()
    store = run({"a": Function(lambda x: {"features": 2 * x, "logits": x}), "b": nn.Softmax(dim=1)}, data)
    np.testing.assert_allclose(logits_of(store), [data.columns[0], data.columns[0].log_softmax(1)], atol=1e-5)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: (2 * x, x), "tuple with nothing named 'logits'"),
        (lambda x: x[:, :, None], r"shape \(10, 3, 1\) for 10 examples"),
        (lambda x: x[:, :2], "head has 2 columns, but there are 3 classes"),
        (lambda x: x * torch.nan, "NaN"),
    ],
)
def test_a_model_that_fails_stops_no_other(forward, message):
    store = ed.LogitStore()
    with pytest.raises(ValueError, match=f"(?s)1 of 3 failed.*'b' on 'test'.*{message}"):
        run({"a": nn.Identity(), "b": Function(forward), "c": nn.Identity()}, store=store)
    assert list(store.models.index) == ["a", "c"]


def test_a_background_column_is_named():
    models = {"a": nn.Identity(), "b": nn.ConstantPad1d((1, 0), 0)}
    with pytest.raises(ValueError, match=r"1,001 columns.*background.*logits\[:, 1:\]"):
        run(models, rows(4, 1000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "abacus"}, "cannot use the device 'abacus'"),
        ({"device": "meta"}, "cannot use the device 'meta'"),
        ({"batch_size": 0}, "batch_size= must be"),
        ({"workers": -1}, "workers= must be"),
        ({"shard": "0/2"}, "from 1 to N"),
        ({"kind": "logit"}, "Did you mean 'logits'"),
        ({"meta": {"size": [1]}}, "name that results use"),
        ({"preprocessing": {"std": 0}}, "above 0"),
        ({"preprocessing": {"means": 0}}, "Did you mean 'mean'"),
        ({"preprocessing": {"mean": 0}}, "is for images"),
    ],
)
def test_bad_options_are_refused_before_a_store_is_made(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        run({"a": nn.Identity()}, store=tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()
