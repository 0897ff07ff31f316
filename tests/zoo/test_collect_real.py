"""Published networks on real images."""

import shutil

import numpy as np
import pytest

import ensemble_diag as ed
from tests.cli.conftest import run  # noqa: F401
from tests.optional import needs
from tests.zoo.toys import provenance_of, torch

collect = needs("ensemble_diag.zoo").collect


@pytest.mark.slow
def test_resnet20_reaches_its_published_accuracy(run, data):  # noqa: F811
    checkpoint = data / "cifar10-checkpoints" / "resnet20-12fca82f.th"
    images = data / "cifar10-lt-images" / "test.npz"
    run("collect store --batch-size 16 --model", checkpoint, "--data", images)  # Small batches are faster.
    assert provenance_of(ed.open_store("store"))["accuracy"] == pytest.approx(0.9173, abs=0.0005)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "step"), [("resnet18.a1_in1k", 1), ("resnet50.a1_in1k", 10)])
def test_timm_models_give_the_logits_of_timms_own_loop(data, tmp_path, name, step):
    """The small network sees all 50 images, and the large one every tenth."""
    timm, sample, folder = needs("timm"), data / "imagenet-sample", tmp_path / "images"
    files = sorted(sample.glob("*/*.JPEG"))[::step]
    for file in files:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(sample))
    store = collect(ed.LogitStore(), f"timm/{name}", folder, split="val", device="cpu", batch_size=4)
    found = store.to_xarray("val")

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False)
    with torch.no_grad():
        images = (needs("PIL.Image").open(file).convert("RGB") for file in files)
        expected = torch.cat([model(transform(image).unsqueeze(0)) for image in images])
    wnids = (sample / "wnids.txt").read_text().split()

    assert found["labels"].values.tolist() == [wnids.index(file.parent.name) for file in files]
    np.testing.assert_allclose(found["logits"][0], expected, atol=1e-3)
    assert provenance_of(store, split="val")["accuracy"] > 0.7
    assert store.models.iloc[0].tolist() == name.split(".")
