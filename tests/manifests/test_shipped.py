"""The manifests that come with the package."""

import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from ensemble_diag.manifests import load, names
from ensemble_diag.manifests.schema import LAYOUTS
from tests.optional import needs

REPOSITORY = Path(__file__).parents[2]

DATA = {  # classes, parts, images in the default part
    "cifar10": (10, 2, 10_000),
    "cifar10-c": (10, 19 * 5, 10_000),
    "cifar10-lt": (10, 2, 10_000),
    "cifar10.1": (10, 2, 2_000),
    "cifar100": (100, 2, 10_000),
    "cifar100-lt": (100, 2, 10_000),
    "cinic10": (10, 3, 70_000),
    "fashion-mnist": (10, 2, 10_000),
    "imagenet": (1000, 1, 50_000),
    "imagenet-c": (1000, 7 * 5, 50_000),
    "imagenet-v2": (1000, 1, 10_000),
}


def imagenet_models(library):
    """The architecture, weights tag and expected accuracy of the zoo's models from one library."""
    return [
        (*entry.spec.removeprefix(f"{library}/").split("."), entry.expected["imagenet"])
        for entry in load("imagenet-testbed").loadable
        if entry.spec.startswith(f"{library}/")
    ]


@pytest.mark.parametrize("kind", ["dataset", "zoo", "study"])
def test_every_manifest_is_valid_and_says_where_it_is_from(kind):
    assert names(kind)
    for name in names(kind):
        manifest = load(name)
        assert (manifest.name, manifest.kind) == (name, kind)
        assert manifest.title
        assert manifest.source


def test_no_file_is_hidden_by_another_of_its_name():
    assert len(names()) == len(list((REPOSITORY / "data_manifests").rglob("*.toml")))


def test_data_sets_have_their_sizes():
    found = {name: load(name) for name in names("dataset")}
    assert {name: (d.n_classes, len(d.parts), d.part.n_images) for name, d in found.items()} == DATA
    assert load("cifar10.1:v4").part.n_images == 2021
    assert [name for name, data in found.items() if data.already_cropped] == ["imagenet-c"]


@pytest.mark.parametrize("name", DATA)
def test_every_file_has_a_checksum_and_a_way_to_get_it(name):
    data = load(name)
    for file in data.files.values():
        assert file.md5 or file.sha256
        assert file.url or file.by_hand
    assert {file for part in data.parts.values() for file in part.files} == set(data.files)


@pytest.mark.parametrize("name", ["cifar10", "cifar10-lt", "cifar100", "cifar100-lt"])
def test_every_pickle_has_a_checksum(name):
    data = load(name)
    (archive,) = data.files.values()
    pickles = {path for part in data.parts.values() for path in (*part.options.batches, part.options.meta)}
    assert pickles == set(archive.members)


@pytest.mark.parametrize(("name", "n_max", "total"), [("cifar10", 5000, 12_406), ("cifar100", 500, 10_847)])
def test_long_tailed_counts_follow_the_recipe(name, n_max, total):
    data, balanced = load(f"{name}-lt:train"), load(name)
    options, last = data.part.options, data.n_classes - 1
    assert (options.imbalance, options.seed, sum(options.counts)) == (0.01, 0, total)
    assert options.counts == tuple(int(n_max * 0.01 ** (i / last)) for i in range(last + 1))
    assert data.parts["test"] == balanced.parts["test"]
    assert (data.directory, data.files) == (balanced.directory, balanced.files)


def test_corrupted_parts_are_what_their_names_say():
    for name, part in load("cifar10-c").parts.items():
        assert name == f"{Path(part.options.images).stem}_{part.options.severity}"
    for name, part in load("imagenet-c").parts.items():
        assert name == part.options.folder.replace("/", "_")
        assert part.files == (("noise.tar",) if "noise" in name else ("weather.tar",))


def test_the_imagenet_zoo_has_78_models():
    zoo = load("imagenet-testbed")
    sources = Counter(entry.spec and entry.spec.split("/")[0] for entry in zoo.models)
    assert sources == {"torchvision": 31, "timm": 30, None: 17}
    assert len({entry.spec for entry in zoo.loadable}) == 61
    assert all("imagenet" in entry.expected for entry in zoo.loadable)


@pytest.mark.parametrize(("data", "listed", "red_std"), [("cifar10", 32, 0.2023), ("cifar100", 19, 0.2673)])
def test_the_cifar_zoos_bring_their_preprocessing(data, listed, red_std):
    zoo = load(f"{data}-public")
    assert (len(zoo.models), len(zoo.loadable)) == (listed, 19)
    for entry in zoo.loadable:
        assert entry.spec.endswith(f"/{data}_{entry.name}")
        assert (list(entry.expected), entry.preprocessing.std[0]) == ([data], red_std)


def test_studies_name_their_splits():
    corrupted = [f"{corruption}_{level}" for corruption in ("fog", "gaussian_noise") for level in (1, 3, 5)]
    assert {name: list(load(name).splits) for name in names("study")} == {
        "buchanan-cifar10": ["test", "cinic10", "cifar10.1"],
        "buchanan-imagenet": ["test", "imagenet-v2"],
        "buchanan-imagenet-c": ["test", *corrupted],
    }


def test_accuracies_on_imagenet_c_are_found_under_the_studys_data():
    study = load("buchanan-imagenet-c")
    (resnet50,) = (entry for entry in load(study.zoo).models if entry.name == "resnet50")
    assert study.recrop
    assert {load(data).full_name for data in study.splits.values()} == {
        "imagenet",
        *resnet50.expected_recropped,
    }


def test_torchvision_has_the_zoos_weights_and_lists_their_accuracies():
    models = needs("torchvision").models
    entries = imagenet_models("torchvision")
    assert len(entries) == 31
    for arch, tag, expected in entries:
        listed = models.get_model_weights(arch)[tag].meta["_metrics"]["ImageNet-1K"]["acc@1"]
        assert listed / 100 == pytest.approx(expected, abs=0.0014 if arch == "mnasnet0_5" else 0.0003), arch


def test_timm_has_the_zoos_weights():
    timm = needs("timm")
    wanted = {f"{arch}.{tag}" for arch, tag, _ in imagenet_models("timm")}
    assert len(wanted) == 30
    assert wanted - set(timm.list_pretrained()) == set()
    assert {timm.get_pretrained_cfg(name).num_classes for name in wanted} == {1000}


@pytest.mark.slow
def test_a_package_laid_out_as_the_wheel_finds_them_without_torch(tmp_path):
    wheel = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    for source, target in {**{name: name for name in wheel["packages"]}, **wheel["force-include"]}.items():
        shutil.copytree(REPOSITORY / source, tmp_path / target, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import sys
from ensemble_diag.cli import main
try:
    main(["manifests"])
except SystemExit as stop:
    assert stop.code == 0
from ensemble_diag.manifests import load, names
assert not {"torch", "torchvision", "timm", "pooch", "PIL"} & set(sys.modules)
print(len(names()), load("cifar10").path)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    count, path = done.stdout.splitlines()[-1].split(maxsplit=1)
    assert int(count) == len(names())
    assert Path(path).is_relative_to(tmp_path / "ensemble_diag")


def test_the_manual_lists_every_manifest_and_layout():
    page = (REPOSITORY / "docs" / "manifests.md").read_text()
    assert [name for name in [*names(), *LAYOUTS] if f"`{name}`" not in page] == []
