"""Each row of logits must end up with its own label and id."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import PLAIN, Function, Rows, logits_of, rows, torch

collect = needs("ensemble_diag.zoo").collect
Image = needs("PIL.Image")
DataLoader, Identity = torch.utils.data.DataLoader, torch.nn.Identity


def one(data, store=None, name="a", **options):
    return collect(
        ed.LogitStore() if store is None else store, {name: Identity()}, data, split="test", **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_are_widened_before_any_arithmetic(dtype):
    store = one(Rows(torch.tensor([[20, 18], [300, 296]], dtype=dtype), [0, 1]))
    result = ed.evaluate(store, [["a"]], metrics=["nll", "brier"], poolings=["prob"])
    assert result["nll"].item() == pytest.approx(2.072539, abs=1e-6)
    assert result["brier"].item() == pytest.approx(0.978560, abs=1e-6)


@pytest.fixture
def numbered(tmp_path):
    """The image in folder k has the shade k."""
    for number in range(12):
        (tmp_path / "images" / str(number)).mkdir(parents=True)
        Image.new("L", (4, 4), number).save(tmp_path / "images" / str(number) / "only.png")
    return tmp_path / "images"


def shade_reader(n_columns=12):
    return {"a": Function(lambda images: 5 * torch.eye(n_columns)[(255 * images[:, 0, 0, 0]).round().long()])}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_folder_named_by_number_is_that_class(numbered, workers):
    options = {"preprocessing": PLAIN, "batch_size": 5, "workers": workers}
    found = collect(ed.LogitStore(), shade_reader(), numbered, split="test", **options).to_xarray("test")
    assert sorted(found["labels"].values) == list(range(12))
    np.testing.assert_array_equal(found["logits"][0], 5 * np.eye(12)[found["labels"]])


def test_image_folder_of_torchvision_draws_a_warning_for_its_text_order(numbered):
    dataset = needs("torchvision.datasets").ImageFolder(numbered)
    with pytest.warns(UserWarning, match=r"text order.*pass the folder's path"):
        collect(ed.LogitStore(), shade_reader(), dataset, split="test", preprocessing=PLAIN)


def test_a_head_too_narrow_for_the_labels_is_named(numbered):
    models = {"a": Function(lambda images: images[:, :, 0, 0])}
    with pytest.raises(ValueError, match="head has 3 columns, but the labels go up to 11"):
        collect(ed.LogitStore(), models, numbered, split="test", preprocessing=PLAIN)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_image_stops_the_job_with_one_plain_message(numbered, workers):
    (numbered / "7" / "only.png").write_bytes(b"not a picture")
    never = Function(lambda _: pytest.fail("The second model ran."))
    options = {"preprocessing": PLAIN, "batch_size": 2, "workers": workers}
    with pytest.raises(
        ValueError, match=r"'a', 'b' on 'test': The image .*only.png cannot be read"
    ) as caught:
        collect(ed.LogitStore(), shade_reader() | {"b": never}, numbered, split="test", **options)
    assert "Traceback" not in str(caught.value)


def test_images_of_mixed_sizes_need_a_resize(numbered):
    Image.new("L", (9, 6), 7).save(numbered / "7" / "only.png")
    with pytest.raises(ValueError, match=r"differ in size.*'resize' and 'crop'"):
        collect(ed.LogitStore(), shade_reader(), numbered, split="test", preprocessing=PLAIN)
    sizes = {"resize": 4, "crop": 4}
    found = collect(ed.LogitStore(), shade_reader(), numbered, split="test", preprocessing=sizes)
    assert (logits_of(found)[0].argmax(axis=1) == found.to_xarray("test")["labels"]).all()


A = ([[2.0, 0], [0, 1], [0, 3]], [0, 1, 1], ["a", "b", "c"])
B = ([[0.0, 3], [2, 0], [0, 1]], [1, 0, 1], ["c", "a", "b"])


def test_rows_in_another_order_are_aligned_by_id():
    store = one(DataLoader(Rows(*B), 2, shuffle=True), one(DataLoader(Rows(*A), 2)), "b")
    result = ed.evaluate(store, metrics=["accuracy", "nll"], poolings=["logit", "prob"])
    np.testing.assert_array_equal(result["accuracy"], 1)
    np.testing.assert_allclose(result["nll"], 0.162926, atol=1e-6)


def test_rows_in_another_order_without_ids_are_refused():
    store = one(Rows(*A[:2]))
    with pytest.raises(ValueError, match=r"labels of 'b'.* differ from the split's"):
        one(Rows(*B[:2]), store, "b")
    assert list(store.models.index) == ["a"]


def test_a_shuffling_loader_is_read_in_the_order_of_its_data_set():
    inputs = rows(50).columns[0]
    np.testing.assert_array_equal(logits_of(one(DataLoader(Rows(inputs), 7, shuffle=True)))[0], inputs)


def five(ids):
    return Rows(5 * torch.eye(5)[ids], ids, ids)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (five([0, 1, 2, 3, 4, 0]), "repeat id 0"),
        (five([0, 1, 2, 3]), "Missing: id 4"),
        (DataLoader(five([0, 1, 2, 3, 4]), 2, sampler=[0, 1, 2, 3, 4, 0]), r"repeats 1 of 5 .*id 0"),
        (DataLoader(five([0, 1, 2, 3, 4]), 2, drop_last=True), r"leaves out 1 of 5 .*id 4"),
        (DataLoader(rows(5), batch_sampler=[[0, 1], [3, 4]]), r"leaves out 1 of 5 .*row 2"),
    ],
)
def test_repeated_or_dropped_rows_are_refused(data, message):
    store = one(five([0, 1, 2, 3, 4]))
    with pytest.raises(ValueError, match=message):
        one(data, store, "b")
    assert list(store.models.index) == ["a"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_stream_is_read_once_and_whole_whatever_its_loader_would_do():
    items = [{"image": torch.tensor(x), "label": y, "id": name} for x, y, name in zip(*A, strict=True)]
    found = one(DataLoader(Stream(items), 2, num_workers=1, drop_last=True), workers=2).to_xarray("test")
    np.testing.assert_array_equal(found["logits"][0], A[0])
    assert found["example"].values.tolist() == A[2]


def test_a_loader_keeps_its_own_way_of_making_batches():
    def doubled(items):
        return 2 * torch.stack([item[0] for item in items]), [item[1] for item in items]

    np.testing.assert_array_equal(logits_of(one(DataLoader(Rows(*A), 2, collate_fn=doubled)))[0] / 2, A[0])
    ready = [(torch.tensor(A[0][:2]), A[1][:2]), (torch.tensor(A[0][2:]), A[1][2:])]
    np.testing.assert_array_equal(logits_of(one(DataLoader(ready, batch_size=None)))[0], A[0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 2)), "Wrap tensors in"),
        (Rows(torch.zeros(0, 2)), "is empty"),
        (Rows(*A, A[1]), "have 4 parts"),
        (Stream([{"picture": 1}]), "keys 'picture'"),
        (Stream([torch.zeros(2)]), "neither labels nor ids"),
    ],
)
def test_bad_data_is_refused_before_a_store_is_made(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        one(data, tmp_path / "store")
    assert not (tmp_path / "store").exists()
