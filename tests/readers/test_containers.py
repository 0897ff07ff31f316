import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from ensemble_diag import open_store
from tests.optional import needs
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, ids, labels, log_probs, read


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_pickle(item):
    Path("m.pkl").write_bytes(pickle.dumps(item))
    return "m.pkl"


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": Z, "labels": Y},
        {"y_prob": P, "y_true": Y, "y_pred": P.argmax(axis=1), "features": Z * 3},
        {"arr_0": Y, "arr_1": Z},
        {"logits": Z, "probs": P, "targets": np.eye(3)[Y]},
        {"test_logits": Z, "test_labels": Y},
    ],
)
def test_usual_keys_need_no_option(arrays):
    np.savez("a.npz", **arrays)
    save_hdf5("b.h5", **arrays)
    assert_clean(read(["a.npz", "b.h5"]), n_models=2)


def test_ids_and_class_names_are_kept():
    np.savez("a.npz", logits=Z, labels=Y, ids=IDS, classes=CLASSES)
    save_hdf5("b.h5", logits=Z[::-1, ::-1], ids=IDS[::-1], classes=CLASSES[::-1])
    store = read(["a.npz", "b.h5"])
    assert_clean(store, n_models=2)
    assert (store.classes, ids(store)) == (CLASSES, IDS)


@pytest.mark.parametrize(("joint", "key"), [("/", "test"), ("/", "test/logits"), ("_", "test_logits")])
def test_a_key_chooses_a_split_and_its_labels(joint, key):
    arrays = {"val/logits": -Z, "val/targets": Y[::-1], "test/logits": Z, "test/targets": Y}
    save_hdf5("m.h5", **{name.replace("/", joint): array for name, array in arrays.items()})
    with pytest.raises(ValueError, match="key="):
        read("m.h5")
    assert_clean(read("m.h5", key=key))


def test_a_group_for_each_model():
    save_hdf5("zoo.h5", **{"vgg/logits": Z, "resnet/logits": Z, "targets": Y})
    store = read("zoo.h5", key="*")
    assert_clean(store, n_models=2)
    assert store.models.index.tolist() == ["resnet", "vgg"]


@pytest.mark.parametrize("axes", ["model,example,class", "example,model,class", "class,example,model"])
@pytest.mark.parametrize("path", ["s.npy", "s.npz", "s.h5"])
def test_a_stack_needs_its_axes_named(path, axes):
    order = [["model", "example", "class"].index(axis) for axis in axes.split(",")]
    stack = np.stack([Z, -Z]).transpose(order)
    np.save("s.npy", stack)
    np.savez("s.npz", logits=stack)
    save_hdf5("s.h5", logits=stack)
    with pytest.raises(ValueError, match="axes='model,example,class'"):
        read(path)
    store = read(path, axes=axes, labels=Y, meta={"seed": [3, 4]})
    assert store.models["seed"].to_dict() == {"s-0": 3, "s-1": 4}
    np.testing.assert_array_equal(store.to_xarray("test")["logits"], [Z, -Z])


@pytest.mark.parametrize(
    ("item", "options"),
    [
        ((P, Y[:, None]), {}),
        ([Z, Y], {}),
        ({"logits": Z.tolist(), "labels": Y.tolist(), "epoch": 3}, {}),
        (((-Z, Y[::-1]), (Z, Y)), {"key": 1}),
        ({"logits": np.split(Z, 3), "labels": np.split(Y, 3)}, {}),
        (list(zip(np.split(Z, 4), np.split(Y, 4), strict=True)), {}),
        (list(zip(np.split(Z, 2), np.split(Y, 2), strict=True)), {"axes": "batch,example,class"}),
        ((Z.reshape(4, 3, 3), Y.reshape(4, 3)), {"axes": "batch,example,class"}),
        ([Z[:5], Z[5:10], Z[10:]], {"labels": Y}),
    ],
)
def test_pickles_are_read_only_on_request(item, options):
    with pytest.raises(ValueError, match=r"run any code.*allow_pickle=True"):
        read(save_pickle(item), **options)
    assert_clean(read("m.pkl", allow_pickle=True, **options))


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("path", ["m.pkl", "m.dat", "m.npy", "m.npz", "m.pt"])
def test_a_refused_pickle_runs_nothing(path):
    Path("m.dat").write_bytes(Path(save_pickle(Touches())).read_bytes())
    np.save("m.npy", np.array([Touches()]))
    np.savez("m.npz", logits=np.array([Touches()]))
    if path == "m.pt":
        needs("torch").save(Touches(), path)
    with pytest.raises(ValueError, match="allow_pickle=True"):
        read(path)
    assert not Path("touched").exists()


@pytest.mark.parametrize("item", [[Z] * 4, [(Z, Y)] * 4])
def test_a_list_of_models_is_not_taken_for_batches(item):
    with pytest.raises(ValueError, match="If each is a model"):
        read(save_pickle(item), allow_pickle=True, labels=Y)
    assert_clean(read("m.pkl", allow_pickle=True, labels=Y, axes="model,example,class"), n_models=4)


def test_torch_files():
    torch = needs("torch")
    logits, truth = torch.tensor(Z, requires_grad=True), torch.tensor(Y)
    torch.save(logits, "a.pt")
    torch.save((logits, truth), "b.pth", _use_new_zipfile_serialization=False)
    torch.save({"logits": list(logits.split(5)), "targets": list(truth.split(5))}, "c.pt")
    assert_clean(read("*.pt*"), n_models=3)
    torch.save(torch.stack([logits, logits]).bfloat16(), "half.pt")
    np.testing.assert_allclose(
        np.exp(log_probs(read("half.pt", axes="model,example,class"))), [P, P], atol=0.01
    )
    torch.save(torch.nn.Sequential(torch.nn.Linear(3, 12)).state_dict(), "net.pt")
    with pytest.raises(ValueError, match="weights, not its predictions"):
        read("net.pt")


def test_a_folder_for_each_model():
    for name in ("lr0.1", "lr0.2"):
        Path(name).mkdir()
        np.save(f"{name}/scores.npy", Z)
        np.save(f"{name}/features.npy", -Z)
        np.savetxt(f"{name}/targets.txt", Y, fmt="%d")
    store = read("lr*", pattern="lr{rate}")
    assert_clean(store, n_models=2)
    assert store.models["rate"].to_dict() == {"lr0.1": 0.1, "lr0.2": 0.2}
    np.testing.assert_array_equal(read("lr0.1", key="features").to_xarray("test")["logits"], [-Z])


def test_a_background_column_can_be_left_out():
    np.save("m.npy", np.c_[np.zeros(12), Z])
    assert_clean(read("m.npy", labels=Y, score_columns="1-3"))


@pytest.mark.parametrize(("paths", "axes"), [("m*.npz", None), ("s.h5", "example,model,class")])
def test_memory_is_taken_for_one_model_at_a_time(paths, axes):
    model = np.random.default_rng(0).normal(size=(2000, 100)).astype(np.float32)
    for number in range(20):
        np.savez(f"m{number}.npz", logits=model)
    save_hdf5("s.h5", logits=np.stack([model] * 20, axis=1))
    store = open_store("zoo", "a")
    tracemalloc.start()
    try:
        store.add_files(paths, split="test", axes=axes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(store.models) == 20
    assert peak < 6 * model.nbytes


def test_given_labels_must_agree_with_the_files_own():
    np.savez("m.npz", logits=Z, labels=Y[::-1])
    with pytest.raises(ValueError, match=r"labels of its own.*label_column=''"):
        read("m.npz", labels=Y)
    assert labels(read("m.npz", labels=Y, label_column="")) == Y.tolist()


@pytest.mark.parametrize(("shape", "message"), [((10**12, 3), "limit"), ((10**8, 10**6), "memory")])
@pytest.mark.parametrize("path", ["m.npy", "m.npz", "m.h5"])
def test_a_header_that_claims_too_much_is_refused(path, shape, message):
    with Path("m.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("m.npz", "w") as archive:
        archive.write("m.npy", "logits.npy")
    with h5py.File("m.h5", "w") as file:
        file.create_dataset("logits", shape, "f4", chunks=(1, 3))
    with pytest.raises(ValueError, match=f"{path}.*{message}"):
        read(path)


@pytest.mark.parametrize("path", ["m.npz", "m.h5", "m.pkl", "m.txt.gz"])
def test_a_half_copied_file_is_named(path):
    np.savez("m.npz", logits=Z)
    save_hdf5("m.h5", logits=Z)
    save_pickle(Z)
    np.savetxt("m.txt.gz", Z)
    Path(path).write_bytes(Path(path).read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{path} cannot be read"):
        read(path, allow_pickle=True)
