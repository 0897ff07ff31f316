"""Models by name, their preprocessing, and what is recorded of them."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.zoo.toys import PLAIN, Function, logits_of, provenance_of, save_checkpoint, save_images, torch

collect = needs("ensemble_diag.zoo").collect
models, networks = needs("ensemble_diag.zoo.models"), needs("ensemble_diag.zoo.networks")
Image = needs("PIL.Image")


@pytest.fixture
def images(tmp_path):
    return save_images(tmp_path / "images.npz")


@pytest.fixture
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(333, 500, 3), dtype=np.uint8))


@pytest.mark.parametrize(("depth", "weights"), [(20, 269_722), (32, 464_154), (110, 1_727_962)])
def test_cifar_resnets_have_their_known_sizes(depth, weights):
    assert sum(weight.numel() for weight in networks.CifarResNet(depth).parameters()) == weights


def test_other_depths_are_refused():
    with pytest.raises(ValueError, match=r"6n \+ 2.* not 18"):
        networks.CifarResNet(18)


def test_a_checkpoint_tells_its_depth_and_is_recorded(tmp_path, images):
    path = save_checkpoint(tmp_path / "run.pt", depth=14)
    store = collect(tmp_path / "store", f"cifar-resnet/{path}", images, split="test")
    assert store.models.to_dict("index") == {"run": {"architecture": "resnet14", "weights": "run.pt"}}
    recorded = provenance_of(ed.open_store(tmp_path / "store"))
    assert recorded["preprocessing"] == {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    assert recorded["weights"].startswith("sha256:")
    assert recorded["versions"]["torch"] == torch.__version__


def test_the_users_meta_takes_the_place_of_ours_and_is_kept(tmp_path, images):
    named = {f"s{seed}": save_checkpoint(tmp_path / f"{seed}.pt", seed) for seed in range(2)}
    store = collect(ed.LogitStore(), named, images, split="val", meta={"loss": "erm", "seed": [0, 1]})
    collect(store, named, images, split="test")
    assert store.models.to_dict("list") == {"loss": ["erm", "erm"], "seed": [0, 1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"fc.weight": torch.zeros(2)}, "not a checkpoint of a CIFAR ResNet"),
        (lambda: networks.CifarResNet(8).state_dict() | {"extra": torch.zeros(1)}, "does not fit.*extra"),
        (lambda: networks.CifarResNet(8), "holds more than tensors"),
    ],
)
def test_a_file_that_is_no_checkpoint_fails_plainly(tmp_path, images, content, message):
    torch.save(content(), tmp_path / "odd.pt")
    with pytest.raises(ValueError, match=message):
        collect(ed.LogitStore(), tmp_path / "odd.pt", images, split="test")


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("timm/resnet18", r"does not say which weights.*timm/resnet18\.a1_in1k"),
        ("timm/resnet18.a1_in1", "Did you mean 'a1_in1k'"),
        ("timm/resnett18.a1_in1k", "Did you mean 'resnet18'"),
        ("torchvision/resnet50", "IMAGENET1K_V1, IMAGENET1K_V2"),
        ("torchvision/resnet50.DEFAULT", "no torchvision/resnet50 weights tag 'DEFAULT'"),
        ("hub/owner/entry", "hub/OWNER/REPO/ENTRY"),
        ("cifar-resnet/lost.pt", "no checkpoint at"),
        ("resnet18", "no model, file or zoo 'resnet18'"),
        (["timm/resnet18.a1_in1k"] * 2, "Several models would be named"),
        (torch.nn.Identity(), "needs a name"),
        ([], "at least one model"),
    ],
)
def test_bad_names_are_refused_before_a_store_is_made(tmp_path, images, named, message):
    with pytest.raises(ValueError, match=message):
        collect(tmp_path / "store", named, images, split="test")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "name", ["resnet50.IMAGENET1K_V2", "inception_v3.IMAGENET1K_V1", "swin_t.IMAGENET1K_V1"]
)
def test_torchvision_preprocessing_is_that_of_the_weights(picture, name):
    architecture, tag = name.split(".")
    theirs = needs("torchvision.models").get_model_weights(architecture)[tag].transforms()
    ours = models.from_spec(f"torchvision/{name}", trust_hub=False).preprocessing
    inputs = ours.normaliser(torch.device("cpu"))(ours.transform(picture)[None])
    assert torch.equal(inputs[0], theirs(picture))


def test_torchvision_weights_are_loaded_by_their_tag(monkeypatch, tmp_path, picture):
    vision, asked = needs("torchvision.models"), []
    network = vision.squeezenet1_1().eval()
    monkeypatch.setattr(
        vision.WeightsEnum, "get_state_dict", lambda tag, **_: asked.append(tag) or network.state_dict()
    )
    np.savez(tmp_path / "one.npz", images=np.asarray(picture)[None], labels=[999])
    store = collect(
        ed.LogitStore(), "torchvision/squeezenet1_1.IMAGENET1K_V1", tmp_path / "one.npz", split="test"
    )
    assert asked == [vision.SqueezeNet1_1_Weights.IMAGENET1K_V1]
    expected = network(asked[0].transforms()(picture)[None]).detach()
    np.testing.assert_allclose(logits_of(store)[0], expected, atol=1e-3)


def test_a_timm_module_brings_its_own_preprocessing(tmp_path):
    module = needs("timm").create_model("test_resnet.r160_in1k", num_classes=10)
    store = collect(ed.LogitStore(), {"a": module}, save_images(tmp_path / "images.npz", 10), split="test")
    assert provenance_of(store)["preprocessing"]["input_size"] == [3, 160, 160]
    assert store.models["architecture"].tolist() == ["test_resnet"]


def test_a_module_with_no_known_preprocessing_draws_a_warning(images):
    pixels = {"a": Function(lambda inputs: 2 * inputs[:, 0, 0, :10])}
    with pytest.warns(UserWarning, match=r"No preprocessing is known for 'a'.*\[0, 1\]"):
        store = collect(ed.LogitStore(), pixels, images, split="test")
    np.testing.assert_allclose(
        logits_of(store)[0], np.load(images)["images"][:, 0, :10, 0] / 127.5, rtol=1e-6
    )


def test_a_function_can_be_the_preprocessing(images):
    def corner(image):
        return torch.tensor(np.asarray(image)[0, :10, 0], dtype=torch.float32) + 0.5

    store = collect(ed.LogitStore(), {"a": torch.nn.Identity()}, images, split="test", preprocessing=corner)
    np.testing.assert_array_equal(logits_of(store)[0], np.load(images)["images"][:, 0, :10, 0] + 0.5)


def test_hub_code_runs_only_when_it_is_trusted(monkeypatch, tmp_path, images):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.urlopen", lambda *_, **__: pytest.fail("torch.hub left its cache."))
    cached, mark = tmp_path / "hub" / "owner_repo_v1", tmp_path / "ran"
    cached.mkdir(parents=True)
    (cached / "hubconf.py").write_text(
        f"import torch\nopen({str(mark)!r}, 'w').close()\n"
        "def tiny(pretrained):\n    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))"
    )
    job = (ed.LogitStore(), "hub/owner/repo:v1/tiny", images)
    with pytest.raises(ValueError, match=r"runs its code.*trust_hub=True"):
        collect(*job, split="test", preprocessing=PLAIN)
    assert not mark.exists()
    store = collect(*job, split="test", preprocessing=PLAIN, trust_hub=True)
    assert mark.exists()
    assert store.models.iloc[0].to_dict() == {"architecture": "tiny", "weights": "owner/repo:v1"}


def test_every_loadable_imagenet_model_resolves_with_a_preprocessing():
    listed_models = needs("ensemble_diag.zoo.models").listed_models
    found = listed_models("imagenet-testbed", meta=None, trust_hub=False, recrop=False)
    assert len(found) == 61
    assert all(model.preprocessing and model.expected["imagenet"] for model in found)
    (alone,) = listed_models("torchvision/resnet50.IMAGENET1K_V1", meta=None, trust_hub=False, recrop=False)
    assert alone.expected["imagenet"] == 0.7613
