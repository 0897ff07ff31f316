"""A store that other recipes, jobs and commands fill too."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.train.tiny import CLASSES, save_colours, train, write

collect = needs("ensemble_diag.zoo").collect
CifarResNet = needs("ensemble_diag.zoo.networks").CifarResNet

BRIEF = {"epochs": 1, "batch_size": 64}


def test_the_seeds_of_a_family_share_their_settings_and_other_families_need_not(recipe, tmp_path):
    train(recipe(training=BRIEF), tmp_path / "zoo")
    longer = recipe(models={"seeds": [1]}, training=BRIEF | {"epochs": 2})
    with pytest.raises(ValueError, match=r"epochs 1, but this job has 2, so '.*-seed1' would pass for"):
        train(longer, tmp_path / "zoo")
    assert len(list((tmp_path / "zoo-checkpoints").glob("*.pt"))) == 1
    assert len(train(longer, tmp_path / "zoo", losses="mse").models) == 2


def test_what_another_job_stores_meanwhile_is_checked_too(recipe, tmp_path):
    rival = [recipe(models={"seeds": [1]}, training=BRIEF | {"epochs": 2}).rename(tmp_path / "rival.toml")]

    def mine(logits, labels, prior):
        if len(labels) == 64 and rival:  # while the outer job trains
            train(rival.pop(), tmp_path / "zoo", losses=mine)
        return logits.square().mean()

    with pytest.raises(ValueError, match="epochs 2, but this job has 1"):
        train(recipe(training=BRIEF), tmp_path / "zoo", losses=mine)
    assert ed.open_store(tmp_path / "zoo").models["seed"].tolist() == [1]


def test_a_new_split_is_not_scored_with_other_weights_of_the_same_name(recipe, tmp_path):
    for store, loss in {"zoo": "erm", "other": "mse"}.items():
        train(recipe(training=BRIEF), tmp_path / store, losses={"mine": loss})
    more = recipe(training=BRIEF, splits={"again": "test.npz"})
    with pytest.raises(ValueError, match="scored with other weights"):
        train(more, tmp_path / "zoo", losses={"mine": "erm"}, checkpoints=tmp_path / "other-checkpoints")
    assert ed.open_store(tmp_path / "zoo").splits == ["val", "test"]


def test_the_training_counts_follow_the_stores_order_of_classes(recipe, tmp_path):
    ed.open_store(tmp_path / "zoo", "a").add("old", [[2.0, 0, 1]], split="old", classes=np.roll(CLASSES, 1))
    for _ in range(2):  # the second job finds them there
        store = train(recipe(training=BRIEF), tmp_path / "zoo")
    assert dict(zip(store.classes, store.train_counts, strict=True)) == {"red": 75, "green": 40, "blue": 20}


def test_classes_may_be_named_by_numbers_in_any_order(recipe, tmp_path):
    for name in ("train.npz", "test.npz"):
        save_colours(tmp_path / name, 20, classes=["2", "0", "1"])
    test = train(recipe(training=BRIEF), tmp_path / "zoo").to_xarray("test")
    assert (test["class"].values.tolist(), test["labels"].values[:3].tolist()) == (["2", "0", "1"], [0, 1, 2])


def test_noisy_images_and_collected_clean_ones_never_share_a_split(recipe, tmp_path):
    manifest = {"kind": "dataset", "layout": "npz", "directory": ".", "options": {"images": "test.npz"}}
    data = write(tmp_path / "clean.toml", manifest)
    noisy = recipe(training=BRIEF, splits={"test": {"data": "clean.toml", "noise": 0.1}})

    def collect_into(store):
        models = {"net": CifarResNet(8, n_classes=3)}
        collect(store, models, data, split="test", preprocessing={"mean": 0.5}, data_root=tmp_path)

    collect_into(tmp_path / "collected")
    with pytest.raises(ValueError, match="'test' holds other images"):
        train(noisy, tmp_path / "collected", data_root=tmp_path)
    with pytest.raises(ValueError, match="holds images with added noise, not 'clean'"):
        collect_into(train(noisy, tmp_path / "trained", data_root=tmp_path))
