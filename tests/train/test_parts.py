"""The subsets, the batches, the schedule and the networks."""

from dataclasses import replace

import numpy as np
import pytest

from tests.optional import needs
from tests.train.tiny import torch

training_and_validation_rows = needs("ensemble_diag.train.images").training_and_validation_rows
schema = needs("ensemble_diag.train.schema")
read_recipe = needs("ensemble_diag.train.schema").read_recipe
load_images = needs("ensemble_diag.train.images").load_images
BatchLoader = needs("ensemble_diag.train.images").BatchLoader
learning_rate = needs("ensemble_diag.train.loop").learning_rate
build = needs("ensemble_diag.train.networks").build

CIFAR10_LT = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]


def balanced(n_classes):
    return np.random.default_rng(0).permutation(50_000) % n_classes


def test_the_long_tailed_counts_are_the_published_ones():
    labels, data = balanced(10), schema.Data(train="cifar", imbalance=0.01)
    assert np.bincount(labels[training_and_validation_rows(labels, 10, data)[0]]).tolist() == CIFAR10_LT
    counts = np.bincount(balanced(100)[training_and_validation_rows(balanced(100), 100, data)[0]])
    assert (counts[0], counts[-1], counts.sum()) == (500, 5, 10_847)


def test_validation_is_balanced_unseen_and_costs_only_the_first_class():
    labels, data = balanced(10), schema.Data(train="cifar", imbalance=0.01)
    kept, held_out = training_and_validation_rows(labels, 10, replace(data, validation=100))
    assert np.bincount(labels[held_out]).tolist() == [100] * 10
    assert np.bincount(labels[kept]).tolist() == [4900, *CIFAR10_LT[1:]]
    assert not set(kept) & set(held_out)
    assert set(kept) < set(training_and_validation_rows(labels, 10, data)[0])


def test_a_set_with_its_own_tail_is_kept_or_capped():
    labels = np.repeat([0, 1, 2], [50, 20, 4])
    assert len(training_and_validation_rows(labels, 3, schema.Data(train="mine"))[0]) == 74
    kept, _ = training_and_validation_rows(labels, 3, schema.Data(train="mine", per_class=30, validation=2))
    assert np.bincount(labels[kept]).tolist() == [30, 18, 2]


def loader_of(path):
    read = read_recipe(path)
    return BatchLoader(load_images(read, root=None, download=False), read.training, torch.device("cpu"))


def as_pixels(loader, inputs):
    mean, std = loader.data.statistics
    return (inputs.permute(0, 2, 3, 1).numpy() * std + mean).round().astype(np.uint8)


def test_an_epoch_gives_each_image_once_as_a_shifted_or_mirrored_crop(recipe):
    loader = loader_of(recipe())
    train = loader.data.train
    sources = {}
    for row, image in enumerate(np.pad(train.pixels, [(0, 0), (1, 1), (1, 1), (0, 0)])):
        for top, left, mirrored in np.ndindex(3, 3, 2):
            crop = image[top : top + 8, left : left + 8]
            sources[(crop[:, ::-1] if mirrored else crop).tobytes()] = row, (top, left, mirrored)
    torch.manual_seed(0)
    inputs, labels = map(torch.cat, zip(*loader.epoch(), strict=True))
    rows, moves = zip(*(sources[image.tobytes()] for image in as_pixels(loader, inputs)), strict=True)
    assert sorted(rows) == list(range(len(train.pixels))) != list(rows)
    assert labels.tolist() == train.images.labels[list(rows)].tolist()
    assert len(set(moves)) == 18


def test_without_augmentation_the_inputs_are_the_standardised_images(recipe):
    loader = loader_of(recipe(training={"pad": 0, "flip": False}))
    inputs = torch.cat([inputs for inputs, _ in loader.epoch()])
    assert {one.tobytes() for one in as_pixels(loader, inputs)} == set(map(bytes, loader.data.train.pixels))
    np.testing.assert_allclose(inputs.mean((0, 2, 3)), 0, atol=1e-4)
    np.testing.assert_allclose(inputs.std((0, 2, 3)), 1, atol=1e-3)


def test_a_last_batch_of_one_is_left_out(recipe):
    loader = loader_of(recipe(training={"batch_size": 67}))  # of 135 images
    assert [len(labels) for _, labels in loader.epoch()] == [67, 67]


def test_noise_has_the_deviation_asked_for(recipe):
    splits = loader_of(recipe(splits={"noisy": {"data": "test.npz", "noise": 0.02}})).data.splits
    clean, noisy = (splits[name].pixels.astype(float) for name in ("test", "noisy"))
    assert (noisy - clean)[clean > 20].std() == pytest.approx(0.02 * 255, rel=0.03)


def test_the_schedules():
    cosine = schema.Training(epochs=10, batch_size=2, learning_rate=2.0, warmup_epochs=2)
    rates = [learning_rate(cosine, step, 5) for step in range(50)]
    np.testing.assert_allclose(rates[:11], [*np.linspace(0.2, 2, 10), 2])
    assert rates[30] == pytest.approx(1)
    assert 0 < rates[-1] < 0.01
    steps = replace(cosine, schedule="step", milestones=(6, 8))
    np.testing.assert_allclose(
        [learning_rate(steps, step, 5) for step in (29, 30, 39, 40)], [2, 0.2, 0.2, 0.02]
    )


@pytest.mark.parametrize(
    ("name", "n_weights"),
    [("resnet32", 464_154), ("resnet110", 1_727_962), ("resnet18", 11_173_962), ("densenet121", 6_956_426)],
)
def test_the_networks_have_their_known_sizes(name, n_weights):
    with torch.device("meta"):
        assert sum(weights.numel() for weights in build(name, 10).parameters()) == n_weights
