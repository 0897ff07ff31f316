"""Image folders and .npz files."""
# ruff: noqa: E402

import pickle

import numpy as np
import pytest

from tests.optional import needs

needs("torch")
Image = needs("PIL.Image")

from ensemble_diag.zoo.datasets import open_images
from tests.zoo.miniatures import paint, shades, solid


def test_folders_named_by_number_are_that_number(tmp_path):
    images = open_images(paint(tmp_path, {f"{k}/a.png": k for k in range(12) if k != 4}))
    assert images.labels.tolist() == shades(images)
    assert sorted(images.labels) == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11]
    assert (images.n_classes, images.class_names, images.name) == (None, None, None)


def test_wordnet_folders_get_imagenet_indices_and_pair_by_file_name(tmp_path):
    needs("timm")
    images = open_images(paint(tmp_path, {"n01443537/b.JPEG": 9, "n15075141/images/a.JPEG": 7}))
    assert images.labels.tolist() == [999, 1]
    assert images.ids.tolist() == ["a.JPEG", "b.JPEG"]
    assert shades(images) == [7, 9]
    assert images.n_classes == len(images.class_names) == 1000


def test_wordnet_folders_that_repeat_file_names_have_paths_for_ids(tmp_path):
    needs("timm")
    images = open_images(paint(tmp_path, {"n01443537/0.png": 0, "n01440764/0.png": 0}))
    assert images.ids.tolist() == ["n01440764/0.png", "n01443537/0.png"]


def test_a_real_imagenet_sample(data):
    needs("timm")
    folder = data / "imagenet-sample"
    images = open_images(folder)
    wnids = (folder / "wnids.txt").read_text().split()
    assert images.class_names == wnids
    assert images.labels.tolist() == [wnids.index(name.partition("_")[0]) for name in images.ids]
    assert [images.image(row).mode for row in range(len(images))] == ["RGB"] * 50


def test_named_folders_are_sorted_and_an_empty_one_keeps_its_place(tmp_path):
    paint(tmp_path, {"dog/b.PNG": 2, "dog/a.png": 2, "ant/a.png": 0, ".cache/a.png": 9, "dog/._a.png": 9})
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog/notes.txt").write_text("good dogs")
    images = open_images(str(tmp_path))
    assert images.class_names == ["ant", "cat", "dog"]
    assert images.ids.tolist() == ["ant/a.png", "dog/a.png", "dog/b.PNG"]
    assert images.labels.tolist() == shades(images) == [0, 2, 2]
    assert images.provenance == {"data": str(tmp_path), "labels_from": "sorted names"}


def test_a_class_list_fixes_the_order_and_covers_missing_folders(tmp_path):
    paint(tmp_path, {"dog/a.png": 0, "ant/a.png": 2})
    (tmp_path / "classes.txt").write_text("dog\r\ncat\r\nant\r\n\r\n")
    images = open_images(tmp_path)
    assert images.labels.tolist() == shades(images) == [2, 0]
    assert images.n_classes == 3


@pytest.mark.parametrize(
    ("listed", "message"),
    [("dog\ncat", "'ant', which are not among"), ("dog\n\nant", "blank"), ("ant\ndog\nant", "repeated")],
)
def test_a_class_list_that_does_not_fit(tmp_path, listed, message):
    paint(tmp_path, {"dog/a.png": 0, "ant/a.png": 2})
    (tmp_path / "classes.txt").write_text(listed)
    with pytest.raises(ValueError, match=message):
        open_images(tmp_path)


def test_a_flat_folder_has_no_labels(tmp_path):
    images = open_images(paint(tmp_path, {"b.png": 1, "a.png": 0}))
    assert images.labels is None
    assert shades(images) == [0, 1]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "holds no images"),
        (["cat/a.png", "b.png"], "outside its class folders: 'b.png'"),
        (["train/cat/a.png", "val/cat/a.png"], "more than one folder down"),
        (["1/n01443537/a.png", "2/n01443537/a.png"], "more than one folder down"),
        (["0/a.png", "10/a.png", "misc/a.png"], "named by number, but not 'misc'"),
        (["1/a.png", "01/a.png"], "have the same number"),
        (["n01443537/a.png", "misc/a.png"], "named by WordNet id, but not 'misc'"),
        (["n01443537/a.png", "n00000001/b.png"], "'n00000001', which are not among"),
    ],
)
def test_folders_whose_labels_are_in_doubt_are_refused(tmp_path, paths, message):
    needs("timm")
    with pytest.raises(ValueError, match=message):
        open_images(paint(tmp_path, dict.fromkeys(paths, 0)))


def test_links_are_followed_but_not_in_circles(tmp_path):
    paint(tmp_path, {"set/ant/a.png": 0, "elsewhere/a.png": 1})
    (tmp_path / "set/cat").symlink_to(tmp_path / "elsewhere")
    assert open_images(tmp_path / "set").labels.tolist() == [0, 1]
    (tmp_path / "set/ant/again").symlink_to(tmp_path / "set")
    with pytest.raises(ValueError, match="links back"):
        open_images(tmp_path / "set")


@pytest.mark.parametrize("kept", [0, 10, 2000])
def test_a_broken_image_is_named(tmp_path, kept):
    file = tmp_path / "cut.jpg"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(99, 99, 3), dtype=np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.jpg cannot be read"):
        open_images(tmp_path).image(0)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_every_colour_mode_becomes_rgb(tmp_path, mode):
    Image.new("RGB", (4, 4), "white").convert(mode).save(tmp_path / "a.tif")
    assert open_images(tmp_path).image(0).getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bits_are_not_clipped_in_silence(tmp_path):
    Image.fromarray(np.full((4, 4), 3000, np.uint16)).save(tmp_path / "scan.png")
    with pytest.raises(ValueError, match=r"scan\.png has over 8 bits"):
        open_images(tmp_path).image(0)


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1), (5, 6, 3)])
@pytest.mark.parametrize("labels", [[1, 0], [[1], [0]], [1.0, 0.0], ["ant", "dog"]])
def test_an_npz(tmp_path, shape, labels):
    file = tmp_path / "set.npz"
    np.savez(
        file, images=solid([7, 8], shape), labels=labels, class_names=["dog", "ant", "cat"], ids=[b"x", b"y"]
    )
    images = open_images(file)
    assert (images.labels.tolist(), images.labels.dtype, images.n_classes) == ([1, 0], np.int64, 3)
    assert images.ids.tolist() == ["x", "y"]
    assert (images.image(1).size, images.image(1).getpixel((0, 0))) == ((6, 5), (8, 8, 8))


def test_a_pickle_leaves_the_pixels_behind(tmp_path):
    np.savez(tmp_path / "set.npz", images=solid(range(100), (32, 32, 3)))
    sent = pickle.dumps(open_images(tmp_path / "set.npz").take(np.array([9, 3])))
    assert len(sent) < 2000
    assert shades(pickle.loads(sent)) == [9, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": None, "x": [0]}, "holds 'labels', 'x'"),
        ({"labels": None, "targets": [0, 1]}, "holds 'images', 'targets'"),
        ({"images": np.zeros((2, 4, 4, 3))}, "float64. Save them as uint8"),
        ({"images": solid([0, 1], (3, 8, 8))}, r"transpose\(0, 2, 3, 1\)"),
        ({"images": solid([0, 1], (16,))}, r"shape \(2, 16\)"),
        ({"labels": [0, 1, 2]}, "2 images, but labels of shape"),
        ({"labels": [0, -1]}, "row 1 has -1"),
        ({"labels": [0.5, np.nan]}, "row 0 has 0.5"),
        ({"labels": [1, 2], "class_names": ["a", "b"]}, "from 0 to 1, but row 1 has 2"),
        ({"labels": ["a", "b"]}, "not among its class_names"),
        ({"labels": np.array([0, 1], dtype=object)}, "Save plain arrays"),
        ({"class_names": ["a", "a"]}, "a different name for each class"),
        ({"ids": [5, 5]}, "ids of .* 2 distinct"),
    ],
)
def test_a_wrong_npz(tmp_path, change, message):
    arrays = {"images": solid([0, 1]), "labels": [0, 1]} | change
    np.savez(tmp_path / "set.npz", **{key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=message):
        open_images(tmp_path / "set.npz")


def test_a_cut_npz(tmp_path):
    file = tmp_path / "set.npz"
    np.savez(file, images=solid([0, 1]))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"set\.npz cannot be read"):
        open_images(file)
