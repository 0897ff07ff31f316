"""Long jobs, mostly through the command: restarts, shards, zoos and studies."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import ensemble_diag as ed
from tests.cli.conftest import run  # noqa: F401
from tests.optional import needs
from tests.zoo.toys import Function, logits_of, provenance_of, rows, save_checkpoint, save_images, torch

collect = needs("ensemble_diag.zoo").collect

ALL = "--model a.pt --model b.pt --model c.pt --data images.npz --device cpu"
KILLED_IN_THE_SECOND_MODEL = """
import itertools, os, signal, sys, torch
from ensemble_diag.cli import main
from ensemble_diag.zoo.networks import CifarResNet

calls, forward = itertools.count(), CifarResNet.forward
def dying(network, images):
    if next(calls) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return forward(network, images)
CifarResNet.forward = dying
torch.set_num_threads(1)
main(sys.argv[1:])
"""


@pytest.fixture
def command(run, tmp_path):  # noqa: F811
    """The command, in a folder with three checkpoints and twelve images."""
    for seed, name in enumerate("abc"):
        save_checkpoint(tmp_path / f"{name}.pt", seed)
    save_images(tmp_path / "images.npz")
    return lambda line, **options: run(f"collect {line}", **options)


def names(path):
    return list(ed.open_store(path).models.index)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="There is no SIGKILL")
def test_a_killed_job_started_again_gives_the_store_of_one_that_ran_through(command):
    line = f"{ALL} --batch-size 4"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_SECOND_MODEL, "collect", "cut", *line.split()]
    )
    assert killed.returncode == -signal.SIGKILL
    assert names("cut") == ["a"]
    assert "a on test: already stored b on test: accuracy" in command(f"cut {line}").words
    command(f"whole {line}")
    cut, whole = ed.open_store("cut"), ed.open_store("whole")
    xr.testing.assert_identical(cut.to_xarray("test"), whole.to_xarray("test"))
    assert provenance_of(cut, 2) == provenance_of(whole, 2)


def test_shards_fill_one_store(command):
    command(f"store {ALL} --shard 2/2")
    assert names("store") == ["b"]
    assert "already" not in command(f"store {ALL} --shard 1/2").out
    assert names("store") == ["b", "a", "c"]
    assert "Running 0 models" in command(f"store {ALL} --shard 4/4").out


def test_what_another_job_stores_meanwhile_is_skipped(tmp_path):
    data, path = rows(), tmp_path / "store"

    def overtaken(inputs):
        for name in "ab":
            ed.open_store(path, "a").add(name, 2 * inputs, labels=data.columns[1])
        return inputs

    models = {"a": Function(overtaken), "b": Function(lambda _: pytest.fail("It was run again."))}
    store = collect(path, models, data, split="test", share=1)
    np.testing.assert_array_equal(logits_of(store), [2 * data.columns[0]] * 2)


def test_failures_come_at_the_end_and_a_second_run_tries_only_them(command, tmp_path):
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:1000])
    failed = command(f"store {ALL}", status=1)
    assert "1 of 3 failed" in failed.err
    assert "a.pt cannot be read as a checkpoint" in failed.err
    assert names("store") == ["b", "c"]
    save_checkpoint(tmp_path / "a.pt")
    assert command(f"store {ALL}").out.count("already stored") == 2


@pytest.mark.parametrize("split", ["test", "val"])
def test_other_weights_under_a_stored_name_are_not_skipped(command, tmp_path, split):
    command(f"store {ALL}")
    before = logits_of(ed.open_store("store"))
    save_checkpoint(tmp_path / "b.pt", seed=9)
    assert "'b' on split 'test' with weights" in command(f"store {ALL} --split {split}", status=1).err
    command(f"store {ALL} --split {split} --overwrite")
    assert (logits_of(ed.open_store("store"), split) == before).all(axis=(1, 2)).tolist() == [
        True,
        False,
        True,
    ]


def test_other_settings_or_other_examples_are_not_skipped(command, tmp_path):
    command(f"store {ALL}")
    assert "with half False" in command(f"store {ALL} --half", status=1).err
    save_images(tmp_path / "images.npz", 11)
    assert "split" in command(f"store {ALL}", status=1).err


@pytest.fixture
def study(command, tmp_path):
    """Writes a study of two data sets with the same images, one of which counts as already cropped."""
    for name, cropped in [("clean", "false"), ("foggy", "true")]:
        (tmp_path / name).mkdir()
        save_images(tmp_path / name / "images.npz")
        (tmp_path / f"{name}.toml").write_text(
            f'kind = "dataset"\nlayout = "npz"\nn_classes = 10\nalready_cropped = {cropped}\n'
            'options.images = "images.npz"\n'
        )

    def write(*, expected="", recrop="false"):
        (tmp_path / "zoo.toml").write_text(
            'kind = "zoo"\n'
            f'[[models]]\nname = "plain"\nspec = "a.pt"\nmeta.loss = "erm"\n{expected}\n'
            '[[models]]\nname = "cropping"\nspec = "a.pt"\n'
            "preprocessing = { mean = [0.5, 0.5, 0.5], std = [0.2, 0.2, 0.2], resize = 40, crop = 32 }\n"
            '[[models]]\nname = "lost"\nunavailable = "Never published."\n'
        )
        (tmp_path / "study.toml").write_text(
            f'kind = "study"\nzoo = "zoo.toml"\nrecrop = {recrop}\n'
            'splits = { test = "clean.toml", fog = "foggy.toml" }\n'
        )
        return "--study study.toml --data-root . --device cpu"

    return write


@pytest.mark.parametrize(("recrop", "resize"), [("false", 32), ("true", 40)])
def test_a_study_is_one_command(command, study, recrop, resize):
    command(f"store {study(recrop=recrop)} --share 2")
    store = ed.open_store("store")
    assert (store.splits, names("store")) == (["test", "fog"], ["plain", "cropping"])
    assert store.models.loc["plain"].to_dict() == {
        "architecture": "resnet8",
        "weights": "a.pt",
        "loss": "erm",
    }
    assert provenance_of(store, 1, "fog")["preprocessing"]["resize"] == resize
    assert not np.array_equal(*logits_of(store))
    assert np.array_equal(logits_of(store)[1], logits_of(store, "fog")[1]) == (recrop == "true")


def test_a_split_keeps_to_one_data_set(command, study):
    command(f"store {study()} --split test")
    assert ed.open_store("store").splits == ["test"]
    refused = command("store --zoo zoo.toml --data foggy.toml --data-root .", status=1)
    assert "holds 'clean', not 'foggy'" in refused.err


def test_a_model_far_from_its_expected_accuracy_draws_a_warning(command, study):
    assert command(f"first {study()}").err == ""
    accuracy = provenance_of(ed.open_store("first"))["accuracy"]
    near = study(expected=f'expected."clean.toml" = {accuracy + 0.01}')
    assert command(f"near {near}").err == ""
    far = study(expected=f'expected."clean.toml" = {accuracy + 0.05}')
    assert "Warning: 'plain' has accuracy" in (warned := command(f"far {far}").err)
    assert "Likely causes: a wrong preprocessing" in warned
    wild = study(expected='expected."clean.toml" = 0.93')
    assert "labels or classes in another order" in command(f"wild {wild}").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model a.pt", "together with --data"),
        ("--study buchanan-cifar10 --data images.npz", "names its own data"),
        ("--study buchanan-cifar10 --split tset", "Did you mean 'test'"),
        ("--study buchanan-cifar10 --no-download", "pass --trust-hub"),
        ("--zoo a.pt --data images.npz", "a.pt"),
        ("--model a.pt --data lost.npz", "lost.npz"),
        (f"{ALL} --split a --split b", "--split once"),
        (f"{ALL} --shard 3/2", "--shard must be I/N"),
    ],
)
def test_a_mistake_in_the_command_makes_no_store(command, tmp_path, line, message):
    assert message in command(f"store {line}", status=1).err
    assert not (tmp_path / "store").exists()


def test_a_read_only_store_is_refused(tmp_path):
    collect(tmp_path / "store", {"a": torch.nn.Identity()}, rows(), split="test")
    with pytest.raises(ValueError, match="read-only"):
        collect(ed.open_store(tmp_path / "store"), {"b": torch.nn.Identity()}, rows(), split="test")


def test_another_file_of_images_for_a_split_draws_a_warning(command, tmp_path):
    with np.load(save_images(tmp_path / "copy.npz")) as clean:
        np.savez(tmp_path / "fog.npz", images=clean["images"] // 2, labels=clean["labels"])
    assert command("zoo --model a.pt --data images.npz").err == ""
    assert command("zoo --model b.pt --data copy.npz").err == ""
    assert "was made from" in command("zoo --model c.pt --data fog.npz").err


def test_a_stored_model_is_not_skipped_once_the_data_have_changed(tmp_path):
    inputs, labels = rows().columns[0], torch.arange(10) % 3
    models, dataset = {"a": torch.nn.Identity()}, torch.utils.data.TensorDataset
    collect(tmp_path / "store", models, dataset(inputs, labels), split="test")
    collect(tmp_path / "store", models, dataset(inputs.clone(), labels), split="test")
    for changed in (dataset(2 * inputs, labels), dataset(inputs[:5], labels[:5])):
        with pytest.raises(ValueError, match="overwrite=True"):
            collect(tmp_path / "store", models, changed, split="test")
    store = collect(tmp_path / "store", models, dataset(2 * inputs, labels), split="test", overwrite=True)
    np.testing.assert_array_equal(logits_of(store)[0], 2 * inputs)


def test_each_model_can_have_its_own_preprocessing(tmp_path):
    images = save_images(tmp_path / "images.npz")
    models = {name: Function(lambda inputs: inputs[:, 0, 0, :10]) for name in "ab"}
    own = {"a": {"mean": 0.5, "std": 0.25}, "b": {"mean": 0.1, "std": 0.1}}
    options = {"split": "test", "kind": "logits"}
    store = collect(tmp_path / "store", models, images, preprocessing=own, share=2, **options)
    with np.load(images) as saved:
        pixels = saved["images"][:, 0, :10, 0] / 255
    np.testing.assert_allclose(logits_of(store), [(pixels - 0.5) / 0.25, (pixels - 0.1) / 0.1], atol=1e-5)
    with pytest.raises(ValueError, match="no model 'c'"):
        collect(tmp_path / "other", models, images, preprocessing={"c": own["a"]}, **options)
    with pytest.raises(ValueError, match="by 255"):
        collect(tmp_path / "other", models, images, preprocessing={"mean": 127.5, "std": 127.5}, **options)


def test_overwriting_one_split_warns_of_those_that_keep_the_old_weights(command, tmp_path):
    for split in ("val", "test"):
        command(f"zoo --model a.pt --data images.npz --split {split}")
    save_checkpoint(tmp_path / "a.pt", 9)
    again = "zoo --model a.pt --data images.npz --overwrite --split"
    assert "'a' on 'val' still come from other weights" in command(f"{again} test").err
    assert command(f"{again} val").err == ""
