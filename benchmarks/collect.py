"""Images a second of `collect`, beside a bare torch loop: python -m benchmarks.collect"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

from benchmarks.timing import machine, median_seconds
from ensemble_diag.zoo import collect
from ensemble_diag.zoo.networks import CifarResNet
from ensemble_diag.zoo.preprocessing import IMAGENET_STATISTICS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS, SCALE = (4, 30) if DEVICE == "cuda" else (0, 1)
BATCH_SIZE = 64


class Archive(torch.utils.data.Dataset):
    """An .npz, read as torchvision reads CIFAR-10."""

    def __init__(self, path, transform):
        with np.load(path) as arrays:
            self.images, self.labels, self.transform = arrays["images"], arrays["labels"], transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


def bare_loop(model, dataset):
    loader = torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, num_workers=WORKERS, pin_memory=DEVICE == "cuda"
    )
    model.to(DEVICE).eval()
    with torch.inference_mode():
        return torch.cat([model(images.to(DEVICE, non_blocking=True)).cpu() for images, _ in loader]).numpy()


def race(title, model, data, dataset, **options):
    """Both sides open the data each time, and `collect` also writes a new store."""
    stores = (data.with_name(f"{data.stem}-store{number}") for number in itertools.count())
    options |= {"split": "test", "device": DEVICE, "batch_size": BATCH_SIZE, "workers": WORKERS}
    calls = {
        "bare": lambda: bare_loop(model, dataset()),
        "collect": lambda: collect(next(stores), {"model": model}, data, **options),
    }
    expected, store = (call() for call in calls.values())
    np.testing.assert_allclose(store.to_xarray("test")["logits"][0], expected, rtol=1e-3, atol=1e-2)
    bare, ours = (len(expected) / seconds for seconds in median_seconds(calls, rounds=3).values())
    print(f"| {title} | {len(expected):,} | {bare:,.1f} | {ours:,.1f} | {ours / bare:.2f} |")


def small_images(folder, rng):
    path, n = folder / "small.npz", 2048 * SCALE
    np.savez(path, images=rng.integers(256, size=(n, 32, 32, 3), dtype=np.uint8), labels=np.arange(n) % 10)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**IMAGENET_STATISTICS)])
    title, model = "ResNet-20, 32 x 32 in an .npz", CifarResNet(20)
    race(title, model, path, lambda: Archive(path, transform), preprocessing=IMAGENET_STATISTICS)


def photographs(folder, rng):
    path = folder / "photographs"
    for number in range(128 * SCALE):
        (path / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
        blotches.resize((500, 375)).save(path / f"class{number % 2}" / f"{number:06}.jpg", quality=90)
    model = timm.create_model("resnet18", num_classes=2)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    race("ResNet-18, 500 x 375 JPEGs", model, path, lambda: datasets.ImageFolder(path, transform))


if __name__ == "__main__":
    print(f"{machine('torch', 'timm')}, on {DEVICE}. Weights and images are random.\n")
    print("| Job | Images | Bare loop, images/s | `collect`, images/s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for job in (small_images, photographs):
            job(Path(scratch), np.random.default_rng(0))
