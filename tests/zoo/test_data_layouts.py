"""The shipped manifests, each on a miniature of its published files."""
# ruff: noqa: E402

import gzip
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.optional import needs

needs("PIL")
needs("pooch")
needs("timm")

from ensemble_diag import LogitStore
from ensemble_diag.manifests import load
from ensemble_diag.manifests.schema import LAYOUTS
from ensemble_diag.zoo.datasets import READERS, long_tailed, open_images, read_part
from ensemble_diag.zoo.images import ImageSet
from tests.zoo import miniatures as mini
from tests.zoo.miniatures import encoded, shades, shrunk, solid, tar

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
TENCH, GOLDFISH, SEA_SNAKE, TISSUE = "n01440764", "n01443537", "n01751748", "n15075141"  # 0, 1, 65 and 999


def cifar10(root, name="cifar10", *, n_images=2, test_batch=None):
    planes = np.repeat(np.array([[1, 2, 3], [4, 5, 6]], dtype=np.uint8), 1024, axis=1)
    planes[0, 1] = 99  # the second red pixel of the top row
    batches = {
        f"data_batch_{k}": mini.cifar_batch(solid([k] * 10, (3072,)), labels=range(10)) for k in range(1, 6)
    }
    batches["test_batch"] = test_batch or mini.cifar_batch(planes, labels=[3, 8])
    batches["batches.meta"] = pickle.dumps({"label_names": CIFAR10}, protocol=2)
    members = {f"cifar-10-batches-py/{key}": content for key, content in batches.items()}
    return shrunk(
        name, root, {"cifar-10-python.tar.gz": tar(members, "w:gz")}, n_images=n_images, members=members
    )


def with_options(home, **changes):
    part = replace(home.manifest.part, options=replace(home.manifest.part.options, **changes))
    return replace(home, manifest=replace(home.manifest, parts={home.manifest.part_name: part}))


def cifar10_1(root):
    files = {"cifar10.1_v6_data.npy": solid([7, 9]), "cifar10.1_v6_labels.npy": np.array([7, 9], np.int32)}
    return shrunk("cifar10.1", root, {name: mini.npy(array) for name, array in files.items()}, n_images=2)


def cinic10(root, n_images=2):
    files = {
        "test/truck/n04467665_1.png": encoded(9),
        "test/truck/cifar10-train-7.png": encoded(50),
        "test/bird/n01503061_1.png": encoded(2),
        "test/bird/cifar-10-test-7.png": encoded(50),
        "valid/cat/n02121620_1.png": encoded(50),
    }
    return shrunk("cinic10", root, {"CINIC-10.tar.gz": tar(files, "w:gz")}, n_images=n_images)


def imagenet(root):
    files = {f"ILSVRC2012_val_0000000{k}.JPEG": encoded(k, "JPEG") for k in (3, 1, 2)}
    devkit = mini.devkit([TISSUE, GOLDFISH, SEA_SNAKE, "n00001740"], truth=[3, 1, 2])
    archives = {"ILSVRC2012_img_val.tar": tar(files), "ILSVRC2012_devkit_t12.tar.gz": devkit}
    return shrunk("imagenet", root, archives, n_images=3)


def imagenet_c(root):
    files = {
        f"fog/{severity}/{wnid}/ILSVRC2012_val_0000000{k}.JPEG": encoded(10 * severity + k, "JPEG")
        for severity in (1, 3)
        for k, wnid in enumerate([SEA_SNAKE, TISSUE, GOLDFISH], start=1)
    }
    return shrunk("imagenet-c:fog_3", root, {"weather.tar": tar(files)}, n_images=3)


def imagenet_v2(root, labels=(0, 1, 2, 10, 100)):
    files = {f"imagenetv2-matched-frequency-format-val/{k}/ab.jpeg": encoded(k % 256, "JPEG") for k in labels}
    return shrunk("imagenet-v2", root, {"imagenetv2-matched-frequency.tar.gz": tar(files)}, n_images=5)


def test_every_layout_has_a_reader():
    assert set(READERS) == set(LAYOUTS)


def test_cifar10_rows_are_colour_planes(tmp_path):
    images = read_part(cifar10(tmp_path))
    assert (images.name, images.labels.tolist(), images.class_names) == ("cifar10", [3, 8], CIFAR10)
    for copy in (images, pickle.loads(pickle.dumps(images))):
        assert [copy.image(0).getpixel(at) for at in [(0, 0), (1, 0), (0, 1)]] == [
            (1, 2, 3),
            (99, 2, 3),
            (1, 2, 3),
        ]


def test_cifar10_train_joins_its_batches_in_order(tmp_path):
    images = read_part(cifar10(tmp_path, "cifar10:train", n_images=50))
    assert images.name == "cifar10:train"
    assert shades(images) == np.repeat([1, 2, 3, 4, 5], 10).tolist()


def test_cifar100_has_the_fine_labels(tmp_path):
    names = [f"fine {k}" for k in range(100)]
    batch = mini.cifar_batch(solid([0, 0], (3072,)), coarse_labels=[1, 2], fine_labels=[49, 99])
    meta = pickle.dumps({"coarse_label_names": names[:20], "fine_label_names": names}, protocol=2)
    members = {"cifar-100-python/train": b"", "cifar-100-python/test": batch, "cifar-100-python/meta": meta}
    files = {"cifar-100-python.tar.gz": tar(members, "w:gz")}
    images = read_part(shrunk("cifar100", tmp_path, files, n_images=2, members=members))
    assert (images.labels.tolist(), images.class_names) == ([49, 99], names)


def test_a_changed_pickle_is_not_read(tmp_path):
    home = cifar10(tmp_path)
    read_part(home)
    batch = home.folder / "cifar-10-batches-py/test_batch"
    batch.write_bytes(mini.cifar_batch(solid([0, 0], (3072,)), labels=[0, 0]))
    with pytest.raises(ValueError, match="test_batch was not unpickled: its md5"):
        read_part(home)
    batch.unlink()
    assert read_part(home).labels.tolist() == [3, 8]


def test_a_pickle_without_a_checksum_is_not_read(tmp_path):
    with pytest.raises(ValueError, match="no checksum for 'other'"):
        read_part(with_options(cifar10(tmp_path), batches=("other",)))


def test_a_pickle_cannot_run_code_even_with_the_right_checksum(tmp_path):
    makes_a_folder = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    with pytest.raises(ValueError, match=r"asks for os\.mkdir"):
        read_part(cifar10(tmp_path, test_batch=makes_a_folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "head", "tail", "total"),
    [
        ("cifar10-lt", [5000, 2997, 1796, 1077, 645], [387, 232, 139, 83, 50], 12406),
        ("cifar100-lt", [500], [5], 10847),
    ],
)
def test_long_tailed_counts(name, head, tail, total):
    manifest = load(f"{name}:train")
    options, labels = manifest.part.options, np.arange(50000) % manifest.n_classes
    images = long_tailed(ImageSet(None, np.arange(50000), labels), options.imbalance, options.seed)
    counts = np.bincount(images.labels).tolist()
    assert (counts[: len(head)], counts[-len(tail) :], len(images)) == (head, tail, total)
    assert counts == list(options.counts) == images.provenance["counts"]

    legacy = np.random.RandomState(0)
    recipe = [legacy.permutation(np.flatnonzero(labels == k))[:count] for k, count in enumerate(counts)]
    assert images.ids.tolist() == images.rows.tolist() == np.concatenate(recipe).tolist()


def test_only_the_train_part_is_thinned(tmp_path):
    home = cifar10(tmp_path, "cifar10-lt:train", n_images=9)
    images = read_part(with_options(home, counts=(5, 2, 1, 1, 0, 0, 0, 0, 0, 0)))
    assert shades(images) == (images.ids // 10 + 1).tolist()
    assert images.labels.tolist() == (images.ids % 10).tolist()
    with pytest.raises(ValueError, match=r"leaves the class counts \[5, 2, 1"):
        read_part(home)
    assert len(read_part(cifar10(tmp_path, "cifar10-lt"))) == 2


def test_cifar10_1(tmp_path):
    images = read_part(cifar10_1(tmp_path))
    assert images.labels.tolist() == shades(images) == [7, 9]
    assert images.labels.dtype == np.int64


def test_cifar10_c_takes_the_block_of_its_severity(tmp_path):
    arrays = {"fog.npy": solid(range(10)), "labels.npy": np.array([3, 8] * 5, np.uint8)}
    archive = tar({f"CIFAR-10-C/{name}": mini.npy(array) for name, array in arrays.items()})
    images = read_part(shrunk("cifar10-c:fog_4", tmp_path, {"CIFAR-10-C.tar": archive}, n_images=2))
    assert (shades(pickle.loads(pickle.dumps(images))), images.labels.tolist()) == ([6, 7], [3, 8])


def test_fashion_mnist(tmp_path):
    arrays = {"images-idx3": solid([9, 2], (28, 28)), "labels-idx1": np.array([9, 2], np.uint8)}
    files = {f"t10k-{name}-ubyte.gz": gzip.compress(mini.idx(array)) for name, array in arrays.items()}
    images = read_part(shrunk("fashion-mnist", tmp_path, files, n_images=2))
    assert [images.class_names[label] for label in images.labels] == ["Ankle boot", "Pullover"]
    assert (shades(images), images.image(0).size) == ([9, 2], (28, 28))


def test_cinic10_drops_cifar_files_and_keeps_labels_without_some_folders(tmp_path):
    images = read_part(cinic10(tmp_path / "beside-cifar"))
    assert images.labels.tolist() == shades(images) == [2, 9]


def test_a_copy_that_lacks_images_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"has 2 images \(none of class 'airplane', .* expects 10\."):
        read_part(cinic10(tmp_path, n_images=10))


def test_imagenet_labels_go_through_the_devkit(tmp_path):
    images = read_part(imagenet(tmp_path))
    assert (images.labels.tolist(), shades(images), images.n_classes) == ([65, 999, 1], [1, 2, 3], 1000)


def test_a_gap_in_imagenet_does_not_shift_its_labels(tmp_path):
    home = imagenet(tmp_path)
    read_part(home)
    (home.folder / "val/ILSVRC2012_val_00000001.JPEG").unlink()
    with pytest.raises(ValueError, match="holds 2 images, but the devkit has labels for 3"):
        read_part(home)


def test_prepared_and_corrupted_imagenet_pair_with_the_published_one(tmp_path):
    published, foggy = read_part(imagenet(tmp_path)), read_part(imagenet_c(tmp_path))
    assert (shades(foggy), foggy.already_cropped, foggy.name) == ([31, 32, 33], True, "imagenet-c:fog_3")
    shutil.copytree(tmp_path / "imagenet-c/fog/1", tmp_path / "other/imagenet/val")
    prepared = read_part(shrunk("imagenet", tmp_path / "other", {}, n_images=3))
    for images in (foggy, prepared):
        assert images.ids.tolist() == published.ids.tolist()
        assert images.labels.tolist() == published.labels.tolist()


def test_missing_imagenet_says_what_to_fetch_and_where_to_put_it(tmp_path):
    with pytest.raises(ValueError, match="Register at") as error:
        open_images("imagenet", root=tmp_path, download=False)
    for words in ["ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz", str(tmp_path / "imagenet/val")]:
        assert words in str(error.value)


def test_imagenet_v2_labels_are_the_folder_numbers(tmp_path):
    images = read_part(imagenet_v2(tmp_path))
    assert images.labels.tolist() == shades(images)
    assert images.n_classes == 1000
    with pytest.raises(ValueError, match="has the label 1000, but its manifest expects 0 to 999"):
        read_part(imagenet_v2(tmp_path / "other", labels=(1, 1000)))


@pytest.mark.parametrize(
    "family", [(imagenet, imagenet_v2, imagenet_c), (imagenet_v2, imagenet_c), (cifar10, cinic10, cifar10_1)]
)
def test_related_data_sets_share_a_store(tmp_path, family):
    store = LogitStore()
    for miniature in family:
        images = read_part(miniature(tmp_path))
        logits = np.eye(images.n_classes)[images.labels] * 5 - 1
        known = {"labels": images.labels, "classes": images.class_names, "example_ids": images.ids}
        store.add("model", logits, split=miniature.__name__, **known)
    assert len(store.splits) == len(family)
    assert list(store.classes) == images.class_names


def test_an_npz_must_agree_with_its_manifest(tmp_path):
    (tmp_path / "pets").mkdir()
    np.savez(tmp_path / "pets/all.npz", images=solid([0, 1]), labels=[0, 1], class_names=["dog", "cat"])
    manifest = tmp_path / "pets.toml"
    manifest.write_text('kind = "dataset"\nlayout = "npz"\noptions.images = "all.npz"\n')
    assert open_images(f"{manifest}:all", root=tmp_path).class_names == ["dog", "cat"]
    manifest.write_text(manifest.read_text() + 'class_names = ["cat", "dog"]')
    with pytest.raises(
        ValueError, match="has the classes 'dog', 'cat', but its manifest expects 'cat', 'dog'"
    ):
        open_images(manifest, root=tmp_path)


def test_a_misspelt_name_draws_a_suggestion(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'cinic10'"):
        open_images("cinic-10", root=tmp_path, download=False)


def test_a_folder_named_as_a_data_set_needs_its_dot(tmp_path, monkeypatch):
    monkeypatch.chdir(mini.paint(tmp_path, {"cifar10/cat/a.png": 0}))
    assert len(open_images("./cifar10", download=False)) == 1
    with (
        pytest.warns(UserWarning, match=r"write './cifar10'"),
        pytest.raises(ValueError, match="Allow downloads"),
    ):
        open_images("cifar10", root=tmp_path / "root", download=False)
