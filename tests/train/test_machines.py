"""File systems and devices that this machine may not have."""

import errno
import multiprocessing
from pathlib import Path

import numpy as np
import pytest

from tests.optional import needs
from tests.store.helpers import no_locks, refusing
from tests.train.tiny import logits, torch, train
from tests.windows import imitate_windows
from tests.zoo.toys import provenance_of, tf32_switches

loop, feeding = needs("ensemble_diag.train.loop"), needs("ensemble_diag.train.images")
Checkpoint = needs("ensemble_diag.train.runs").Checkpoint

BRIEF = {"epochs": 1, "batch_size": 64}
RUN = "resnet8-w4-erm-seed0"


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "zoo-checkpoints").mkdir()
    return Checkpoint(tmp_path / "zoo-checkpoints", RUN, {})


def test_a_killed_jobs_lock_marker_stops_no_run(recipe, tmp_path, monkeypatch, checkpoint):
    no_locks(monkeypatch)
    checkpoint.path.with_suffix(".lock").write_text("4242\nanother-node\n")
    with pytest.warns(UserWarning, match="has no locks.*shard="):
        assert train(recipe(training=BRIEF), tmp_path / "zoo").models.index.tolist() == [RUN]


def test_a_checkpoint_that_cannot_be_written_is_named_and_the_last_one_stays(checkpoint, monkeypatch):
    checkpoint.save({"epochs": 1})
    monkeypatch.setattr(Path, "write_bytes", refusing(Path.write_bytes, errno.ENOSPC, lambda *_: True))
    with pytest.raises(OSError, match="No space") as caught:
        checkpoint.save({"epochs": 2})
    assert (caught.value.filename, checkpoint.load()["epochs"]) == (str(checkpoint.path), 1)
    assert list(checkpoint.folder.iterdir()) == [checkpoint.path]


def test_the_draft_of_a_killed_save_is_cleared_and_no_other_runs(checkpoint):
    replacing = needs("ensemble_diag._atomic_write").replacing
    unfinished = [replacing(path) for path in (checkpoint.path, checkpoint.folder / "other.pt")]
    drafts = [writer.__enter__() for writer in unfinished]
    for draft in drafts:
        draft.touch()
    with checkpoint.lock():
        assert [draft.exists() for draft in drafts] == [False, True]


def test_training_starts_no_process(recipe, tmp_path, monkeypatch):
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    assert len(train(recipe(training=BRIEF), tmp_path / "zoo").models) == 1


@pytest.mark.parametrize(("devices", "plain"), [(("cpu",), False), (("cuda",), True)])
def test_other_devices_see_nothing_with_channels_last(recipe, tmp_path, monkeypatch, devices, plain):
    monkeypatch.setattr(feeding, "_CHANNELS_LAST", devices)
    seen = set()

    def look(module, inputs):
        if isinstance(module, torch.nn.BatchNorm2d) and inputs[0].shape[2] > 1:
            seen.add(inputs[0].is_contiguous())

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        train(recipe(training=BRIEF), tmp_path / "zoo")
    assert seen == {plain}


@pytest.mark.parametrize(("flags", "precision"), [([], "ieee"), (["--tf32"], "tf32")])
def test_tf32_is_off_unless_asked_and_recorded(run, recipe, monkeypatch, flags, precision):
    monkeypatch.setattr("ensemble_diag.zoo.devices._HAVE_TF32", ("cpu",))
    path, before, seen, objective = recipe(training=BRIEF), tf32_switches(), set(), loop.objective
    monkeypatch.setattr(loop, "objective", lambda *given: seen.update(tf32_switches()) or objective(*given))
    run("train", path, "zoo", "--shard", "1/1", *flags)
    assert (seen, tf32_switches()) == ({precision}, before)
    assert provenance_of(train(path, "zoo", tf32=bool(flags)))["tf32"] is bool(flags)
    with pytest.raises(ValueError, match=f"trained with tf32 {bool(flags)}"):
        train(path, "zoo", tf32=not flags)


def test_a_checkpoint_from_before_tf32_was_recorded_resumes(checkpoint):
    checkpoint.save({"epochs": 1})
    assert Checkpoint(checkpoint.folder, RUN, {"tf32": False}).load()["epochs"] == 1


def test_members_that_do_not_fit_together_are_trained_in_turn_to_the_same_logits(
    recipe, tmp_path, monkeypatch
):
    build = loop.build
    monkeypatch.setattr(loop, "build", lambda *what: torch.nn.Sequential(torch.nn.Dropout(0.1), build(*what)))
    path = recipe(models={"gammas": [0.5], "members": 3}, training={"epochs": 2, "batch_size": 64})
    roomy = train(path, tmp_path / "roomy")
    held = []

    def keep(tensor):
        """There is room for the activations of one member, and not of three."""
        held.append(tensor)
        if len(held) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tensor.detach()

    def new_step(module, _):
        if isinstance(module, loop.JointNetworks):
            held.clear()

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(new_step),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        pytest.warns(UserWarning, match="do not fit in the memory of cpu together"),
    ):
        cramped = train(path, tmp_path / "cramped", device="cpu")
    np.testing.assert_array_equal(logits(cramped), logits(roomy))


def test_a_checkpoint_is_written_and_replaced_under_the_rules_of_windows(checkpoint, monkeypatch):
    with checkpoint.lock(), monkeypatch.context() as windows:
        imitate_windows(windows)
        for epochs in (1, 2):
            checkpoint.save({"epochs": epochs})
            assert checkpoint.load()["epochs"] == epochs
    assert list(checkpoint.folder.glob("*.tmp")) == []
