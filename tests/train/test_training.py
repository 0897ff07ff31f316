"""Whole runs: what they store, and how they stop and go on."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.train.tiny import CLASSES, logits, save_colours, torch, train

loop = needs("ensemble_diag.train.loop")

JOINT = {"gammas": [0.5], "members": 2}
FOCAL = """
def focal(logits, labels, prior):
    log_p = logits.log_softmax(dim=1).gather(1, labels[:, None])[:, 0]
    return -((1 - log_p.exp()) ** 2) * log_p
"""
KILLED_IN_THE_THIRD_EPOCH = """
import itertools, os, signal, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from ensemble_diag.train import train

torch.set_num_threads(1)
steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == 22 and os.kill(os.getpid(), signal.SIGKILL))
train(*sys.argv[1:], device="cpu")
"""


@pytest.fixture
def epochs(monkeypatch):
    """The epochs that have been trained, counted from 0."""
    seen, train_epoch = [], loop._train_epoch

    def spy(run, members, optimiser, loader, epoch, progress):
        seen.append(epoch)
        train_epoch(run, members, optimiser, loader, epoch, progress)

    monkeypatch.setattr(loop, "_train_epoch", spy)
    return seen


def test_the_command_trains_models_that_learn_and_prints_their_table(run, recipe):
    outcome = run("train", recipe(models={"seeds": [0, 1], "losses": ["erm", "balanced-softmax"]}), "zoo")
    store = ed.open_store("zoo")
    assert (store.splits, store.classes, store.train_counts.tolist()) == (
        ["val", "test"],
        CLASSES,
        [75, 40, 20],
    )
    assert store.models.loc["resnet8-w4-balanced-softmax-seed1"].to_dict() == {
        "architecture": "resnet8-w4",
        "loss": "balanced-softmax",
        "seed": 1,
    }
    test = store.to_xarray("test")
    assert ((test["logits"].argmax("class") == test["labels"]).mean("example") > 0.7).all()  # chance is 1/3
    assert len(np.unique(logits(store)[:, 0, 0])) == 4
    pooled = test["logits"].values[2:].mean(0).argmax(1)
    assert f"logit {np.mean(pooled == test['labels'].values):.4f}" in outcome.words


def test_a_joint_run_is_one_family(recipe, tmp_path):
    store = train(recipe(models={"seeds": [0, 1], **JOINT}, training={"epochs": 1}), tmp_path / "zoo")
    assert store.models[["gamma", "run", "seed"]].values.tolist() == [[0.5, s // 2, s] for s in range(4)]
    assert ed.ensembles.families(store).sizes.tolist() == [2, 2, 4]


def test_at_gamma_1_a_member_learns_what_it_would_alone(recipe, tmp_path):
    alone = {"architectures": ["resnet8-w4"], "seeds": [0]}
    joint = {**alone, "gammas": [1, 0], "members": 2}
    single, first, second, first_at_0, _ = logits(
        train(recipe(models=[alone, joint], training={"epochs": 1}), tmp_path / "zoo")
    )
    np.testing.assert_allclose(first, single, atol=1e-5)
    assert abs(second - single).max() > 0.1
    assert abs(first_at_0 - single).max() > 0.1


@pytest.mark.slow
def test_a_run_killed_and_resumed_gives_the_logits_of_one_that_ran_through(recipe, tmp_path, epochs):
    path = recipe(models=JOINT, training={"epochs": 4, "warmup_epochs": 1, "weight_decay": 0.01})
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_EPOCH, path, tmp_path / "killed"])
    assert killed.returncode == -signal.SIGKILL
    resumed = train(path, tmp_path / "killed", device="cpu")
    assert epochs == [2, 3]
    np.testing.assert_array_equal(logits(resumed), logits(train(path, tmp_path / "through", device="cpu")))


def test_the_best_epoch_is_kept_across_an_interruption(recipe, tmp_path, monkeypatch):
    judged, seen = iter([0.2, 0.9, KeyboardInterrupt(), 0.5]), []

    def accuracy(members, loader):
        seen.append(loop.score(members, loader, "test").numpy())
        if isinstance(value := next(judged), KeyboardInterrupt):
            raise value
        return value

    monkeypatch.setattr(loop, "_accuracy", accuracy)
    path = recipe(training={"keep": "best"})
    with pytest.raises(KeyboardInterrupt):
        train(path, tmp_path / "zoo")
    np.testing.assert_array_equal(logits(train(path, tmp_path / "zoo")), seen[1])
    assert not np.array_equal(seen[1], seen[3])


def test_a_loss_that_turns_nan_stops_its_run_and_no_other(recipe, tmp_path):
    calls = []

    def fragile(logits, labels, prior):
        calls.append(None)
        return logits.square().mean() * (torch.nan if len(calls) > 12 else 1)

    with pytest.raises(ValueError, match=r"1 of 2 runs(.|\n)*fragile-seed0: Its loss turned NaN in epoch 2"):
        train(recipe(), tmp_path / "zoo", losses=[fragile, "erm"])
    assert ed.open_store(tmp_path / "zoo").models.index.tolist() == ["resnet8-w4-erm-seed0"]
    assert not list((tmp_path / "zoo-checkpoints").glob("*fragile*.pt"))


def test_the_command_takes_a_loss_from_a_file_and_any_network_of_timm(run, recipe):
    needs("timm")
    Path("beside_mine.py").write_text(FOCAL)
    Path("mine.py").write_text("from beside_mine import focal")
    path = recipe(training={"epochs": 1}, data={"size": 16, "per_class": 20})
    run("train", path, "zoo", "--loss", "mine.py:focal", "--architecture", "timm/test_resnet")
    assert ed.open_store("zoo").models.to_dict("index") == {
        "test_resnet-focal-seed0": {"architecture": "timm/test_resnet", "loss": "focal", "seed": 0}
    }
    assert "Did you mean 'focal'" in run("train", path, "zoo", "--loss", "mine.py:focus", status=1).err


def test_shards_make_the_whole_and_what_is_stored_is_skipped(recipe, tmp_path, epochs):
    path = recipe(models={"seeds": [0, 1, 2]}, training={"epochs": 1})
    assert train(path, tmp_path / "parts", shard="2/2").models["seed"].tolist() == [1]
    parts = train(path, tmp_path / "parts", shard="1/2")
    train(path, tmp_path / "parts")
    assert len(epochs) == 3
    whole = train(path, tmp_path / "whole").to_xarray("test")["logits"]
    assert parts.to_xarray("test")["logits"].sel(model=whole["model"]).equals(whole)


def test_a_run_that_another_job_holds_is_left_to_it(recipe, tmp_path):
    path, inner = recipe(training={"epochs": 1}), []

    def mine(logits, labels, prior):
        if len(labels) == 16 and not inner:  # while the outer job trains
            inner.append(None)
            with pytest.warns(UserWarning, match="Another job has yet to store 'resnet8-w4-mine-seed0'"):
                inner.append(len(train(path, tmp_path / "zoo", losses=mine).models))
        return logits.square().mean()

    assert len(train(path, tmp_path / "zoo", losses=mine).models) == 1
    assert inner == [None, 0]


def test_a_new_split_is_scored_with_the_kept_weights(recipe, tmp_path, epochs):
    train(recipe(), tmp_path / "zoo")
    store = train(recipe(splits={"again": "test.npz"}), tmp_path / "zoo")
    assert len(epochs) == 3
    np.testing.assert_array_equal(logits(store, "again"), logits(store, "test"))
    with pytest.raises(ValueError, match="lacks the split 'more', and its weights are not in"):
        train(recipe(splits={"more": "test.npz"}), tmp_path / "zoo", checkpoints=tmp_path / "elsewhere")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"epochs": 2}}, "was trained with epochs 1, but this job has 2"),
        ({"data": {"imbalance": 0.5}}, "trained on the class counts"),
        ({"data": {"seed": 1}}, "example ids|ids"),
        ({"splits": {"test": {"data": "test.npz", "noise": 0.1}}}, "'test' holds other images"),
    ],
)
def test_a_changed_recipe_is_not_mixed_into_a_store(recipe, tmp_path, epochs, change, message):
    train(recipe(training={"epochs": 1}), tmp_path / "zoo")
    with pytest.raises(ValueError, match=message):
        train(recipe(**{"training": {"epochs": 1}} | change), tmp_path / "zoo")
    assert len(epochs) == 1


def test_a_checkpoint_of_other_images_or_a_damaged_one_is_refused(recipe, tmp_path):
    path, kept = recipe(training={"epochs": 1}), tmp_path / "kept"
    train(path, tmp_path / "first", checkpoints=kept)
    save_colours(tmp_path / "train.npz", 80, seed=5)
    with pytest.raises(ValueError, match="was trained with training images"):
        train(path, tmp_path / "second", checkpoints=kept)
    next(kept.glob("*.pt")).write_bytes(b"PK")
    with pytest.raises(ValueError, match="is damaged"):
        train(path, tmp_path / "second", checkpoints=kept)


def test_running_out_of_memory_is_a_message(recipe, tmp_path):
    def greedy(logits, labels, prior):
        if len(labels) == 16:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits.sum()

    with pytest.raises(ValueError, match=r"greedy-seed0' ran out of memory.*batch_size"):
        train(recipe(), tmp_path / "zoo", losses=greedy)


def test_a_loss_may_be_an_object_and_a_model_at_chance_draws_no_warning(recipe, tmp_path):
    @dataclass
    class Always:
        label: int

        def __call__(self, logits, labels, prior):
            return -logits.log_softmax(dim=1)[:, self.label]

    save_colours(tmp_path / "test.npz", 200, seed=1)
    test = train(recipe(), tmp_path / "zoo", losses={"erm": "erm", "red": Always(0)}).to_xarray("test")
    good, lazy = (test["logits"].argmax("class") == test["labels"]).mean("example").values
    assert good > 0.7
    assert lazy == pytest.approx(1 / 3)


def test_names_stay_text_and_the_callers_random_numbers_stay_as_they_were(recipe, tmp_path):
    before = torch.get_rng_state()
    store = train(recipe(training={"epochs": 1}), tmp_path / "zoo", losses={"../a b": "erm"})
    assert store.models["loss"].tolist() == ["../a b"]
    assert [path.parent.name for path in tmp_path.rglob("*.pt")] == ["zoo-checkpoints"]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU")
def test_a_model_learns_on_a_gpu(recipe, tmp_path):
    test = train(recipe(training={"keep": "best"}), tmp_path / "zoo", device="cuda").to_xarray("test")
    assert (test["logits"].argmax("class") == test["labels"]).mean() > 0.7


def test_bfloat16_learns_what_float32_does_and_is_a_setting_of_the_run(recipe, tmp_path):
    plain = logits(train(recipe(), tmp_path / "plain", device="cpu"))
    mixed = logits(train(recipe(training={"bfloat16": True}), tmp_path / "mixed", device="cpu"))
    assert not np.array_equal(mixed, plain)
    assert np.mean(mixed.argmax(2) == plain.argmax(2)) > 0.9
    with pytest.raises(ValueError, match="trained with bfloat16 False, but this job has True"):
        train(recipe(training={"bfloat16": True}), tmp_path / "plain", device="cpu")


def test_a_run_from_before_that_setting_counts_as_float32():
    difference = needs("ensemble_diag.train.runs").difference
    assert difference({"epochs": 3}, {"epochs": 3, "bfloat16": False}) is None
    assert "bfloat16" in difference({"epochs": 3}, {"epochs": 3, "bfloat16": True})
