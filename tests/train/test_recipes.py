"""Mistakes in recipes, and the recipes that are shipped."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from ensemble_diag import manifests
from tests.optional import needs
from tests.train.tiny import logits, save_colours, train, write

schema = needs("ensemble_diag.train.schema")
runs_of = needs("ensemble_diag.train.runs").runs_of


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"epoch": 3}}, "`training.epoch` is not a known key. Did you mean 'epochs'"),
        ({"training": {"epochs": None}}, "`training.epochs` is missing"),
        ({"training": {"epochs": 0}}, "`training.epochs` must be at least 1"),
        ({"training": {"learning_rate": "0.1"}}, "`training.learning_rate` must be a number"),
        ({"training": {"learning_rate": float("nan")}}, "must be above 0"),
        ({"training": {"weight_decay": float("inf")}}, "`training.weight_decay` must be"),
        ({"training": {"momentum": 1}}, "below 1"),
        ({"training": {"batch_size": 1}}, "at least 2"),
        ({"training": {"warmup_epochs": 4}}, "from 0 to 3"),
        ({"training": {"pad": 8}}, "`training.pad`"),
        ({"training": {"schedule": "Cosine"}}, "Did you mean 'cosine'"),
        ({"training": {"schedule": "step"}}, "go together"),
        ({"training": {"milestones": [2]}}, "go together"),
        ({"training": {"schedule": "step", "milestones": [160]}}, "from 1 to 2"),
        ({"training": {"keep": "best"}, "data": {"validation": 0}}, "needs a split 'val'"),
        ({"models": {"losses": ["erm", "balanced_softmax"]}}, "Did you mean 'balanced-softmax'"),
        ({"models": {"architectures": ["resnet8-w4", "resnet50"]}}, "no network 'resnet50'.*timm/NAME"),
        ({"models": {"architectures": ["timm/resnet5O"]}}, "Did you mean 'timm/resnet50'"),
        ({"models": {"architectures": ["timm/test_vit"]}}, "cannot take images of 8 x 8"),
        ({"models": {"seeds": 5}}, "must be a list"),
        ({"models": {"seeds": []}}, "is empty"),
        ({"models": {"seeds": [1, 1]}}, "twice"),
        ({"models": {"seeds": [-1]}}, "must be from 0"),
        ({"models": {"gammas": [0.5]}}, "go together"),
        ({"models": {"gammas": [0.5], "members": 1}}, "from 2"),
        ({"models": {"gammas": [0.5, 0.50000001], "members": 2}}, "would share the names"),
        ({"data": {"imbalance": 100}}, "write 0.01"),
        ({"data": {"imbalance": 0.001}}, "leaves the last class no image"),
        ({"data": {"per_class": 500}}, "needs 500 images of class 0"),
        ({"data": {"validation": 80}}, "holds out 80"),
        ({"data": {"size": 100_000}}, "half the memory"),
        ({"data": {"train": "missing.npz"}}, "missing.npz' is not a folder or file"),
        ({"data": {"train": "cifar-10:train"}}, "Did you mean 'cifar10'"),
        ({"data": {"train": "cifar10"}}, "cifar10:train"),
        ({"data": {"validation": 0}, "splits": {"test": None}}, "nothing would be stored"),
        ({"splits": {"val": "test.npz"}}, "Keep one of them"),
        ({"splits": {"cifar10": {"1": "cifar10.1"}}}, "needs quotes"),
        ({"splits": {"noisy": {"data": "test.npz", "noise": 25}}}, "from 0 to 1"),
        ({"splits": {"other": "large.npz"}}, "has 12 x 12 pixels.*`data.size`"),
        ({"splits": {"other": "reordered.npz"}}, "in the same order"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(recipe, tmp_path, change, message):
    save_colours(tmp_path / "large.npz", 2, side=12)
    save_colours(tmp_path / "reordered.npz", 2, classes=["blue", "green", "red"])
    with pytest.raises(ValueError, match=message):
        train(recipe(**change), tmp_path / "zoo", download=False, data_root=tmp_path)
    assert not list(tmp_path.glob("zoo*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": lambda logits, labels, prior: 0}, "has no name"),
        ({"losses": {"mine": lambda logits, labels: 0}}, r"loss\(logits, labels, prior\)"),
        ({"losses": {"mine": lambda logits, labels, prior: logits}}, r"returns the shape \(4, 3\)"),
        ({"losses": {"mine": lambda logits, labels, prior: logits.detach().sum()}}, "has no gradient"),
        ({"losses": {"erm": lambda logits, labels, prior: logits.sum()}}, "name of a built-in"),
        ({"losses": {"erm": "mse"}}, "name of a built-in"),
        ({"checkpoints": __file__}, "a file is in the way"),
        ({"checkpoints": Path(__file__) / "below"}, "a file is in the way"),
        ({"checkpoints": True}, "checkpoints as a path"),
        ({"losses": []}, "at least one loss"),
        ({"architectures": "resnet33"}, "Did you mean 'resnet32'"),
        ({"shard": "0/2"}, "from 1 to N"),
        ({"device": "gpu"}, "cannot use the device"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(recipe, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(recipe(), tmp_path / "zoo", **options)
    assert not list(tmp_path.glob("zoo*"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\ndef mine(:", "'b.py' fails with SyntaxError.*line 2"),
        ("raise SystemExit(0)", "'b.py' fails with SystemExit"),
        ("def mine(logits, labels, prior): return logits.sum()", "Two losses are named 'mine'"),
    ],
)
def test_the_command_refuses_a_bad_file_of_losses(run, recipe, code, message):
    Path("a.py").write_text("def mine(logits, labels, prior): return logits.mean()")
    Path("b.py").write_text(code)
    assert re.search(message, run("train --loss a.py:mine --loss b.py:mine", recipe(), "zoo", status=1).err)
    assert not list(Path().glob("zoo*"))


def test_splits_must_agree_on_classes_that_the_training_set_does_not_name(recipe, tmp_path):
    with np.load(tmp_path / "train.npz") as named:
        np.savez(tmp_path / "bare.npz", images=named["images"], labels=named["labels"])
    save_colours(tmp_path / "reordered.npz", 2, classes=["blue", "green", "red"])
    with pytest.raises(ValueError, match="in the same order"):
        train(recipe(data={"train": "bare.npz"}, splits={"other": "reordered.npz"}), tmp_path / "zoo")


def test_a_recipe_that_cannot_be_found_or_read_is_named(tmp_path):
    (tmp_path / "broken.toml").write_text("[data\n")
    for name, message in {
        "buchanan-cifar10": "Did you mean 'buchanan-cifar10-lt'",
        tmp_path / "absent.toml": "There is no recipe at",
        tmp_path / "broken.toml": "not valid TOML.*line 1",
    }.items():
        with pytest.raises(ValueError, match=message):
            train(name, tmp_path / "zoo")


def test_swapping_a_loss_in_trains_each_run_once():
    runs = runs_of(schema.read_recipe("abe-cifar10"), architectures="resnet18", losses="mse")
    assert len(runs) == 8 * 4 + 5
    assert {(run.architecture, run.loss_name) for run in runs} == {("resnet18", "mse")}


def test_a_swapped_loss_gets_the_seeds_of_one_table():
    losses = ["weighted", "d-weighted", "mse"]
    runs = runs_of(schema.read_recipe("buchanan-cifar10-lt"), architectures="resnet32", losses=losses)
    seeds = [[run.seed for run in runs if run.loss_name == loss] for loss in losses]
    assert seeds == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [0, 1, 2, 3, 4]]


def miniature(data, folder):
    """A few images with the classes of the manifest that a recipe names."""
    manifest = manifests.load(data, "dataset")
    classes = list(manifest.class_names or map(str, range(manifest.n_classes)))
    save_colours(folder / f"{data.replace(':', '-')}.npz", 2 if "train" in data else 1, classes=classes)
    return f"{data.replace(':', '-')}.npz"


@pytest.mark.slow
@pytest.mark.parametrize("name", schema.SHIPPED)
def test_each_shipped_recipe_runs_for_a_few_steps(name, tmp_path, monkeypatch):
    """Every network and every loss is trained briefly. After its first run, a tiny network stands in."""
    loop, built = needs("ensemble_diag.train.loop"), set()

    def build_once(architecture, n_classes, build=loop.build):
        network = build("resnet8-w4" if architecture in built else architecture, n_classes)
        built.add(architecture)
        return network

    monkeypatch.setattr(loop, "build", build_once)
    tables = tomllib.loads(schema.SHIPPED[name].read_text())
    splits = schema.read_recipe(name).splits
    tables["splits"] = {
        split: {"data": miniature(one.data, tmp_path), "noise": one.noise} for split, one in splits.items()
    }
    data, training = tables["data"], tables["training"]
    data |= {
        "train": miniature(data["train"], tmp_path),
        "validation": 1,
        "imbalance": data.get("imbalance") and 0.5,
    }
    training |= {"epochs": 2, "warmup_epochs": 1, "batch_size": 50}
    training |= {"milestones": [1]} if "milestones" in training else {}
    for models in tables["models"]:
        models |= {"seeds": models["seeds"][:1]}
        models |= {"gammas": models["gammas"][-1:], "members": 2} if "gammas" in models else {}

    store = train(write(tmp_path / "small.toml", tables), tmp_path / "zoo", device="cpu")
    assert store.splits == ["val", *splits]
    assert set(map(tuple, store.models[["architecture", "loss"]].values)) == {
        (run.architecture, run.loss_name)
        for run in runs_of(schema.read_recipe(name), architectures=None, losses=None)
    }
    assert (np.ptp(logits(store), axis=1) > 0).all()


def test_the_manual_names_every_key_and_counts_every_recipes_models():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    for name, table in {"data": schema.Data, "models": schema.ModelGrid, "training": schema.Training}.items():
        assert [key for key in table.__annotations__ if f"`{name}.{key}`" not in page] == []
    for name in schema.SHIPPED:
        runs = runs_of(schema.read_recipe(name), architectures=None, losses=None)
        assert re.search(rf"\| `{name}` .*\| {sum(run.n_members for run in runs)} \|", page)
