"""Time `collect` beside a tuned bare loop and the networks alone: python -m benchmarks.collect

Weights and images are random. The bare loop decodes each batch once for all the models, normalises it on the
device, and fetches the logits at the end. Both it and `collect` open the data each time, and `collect` also
writes a new store. The networks alone run on one batch that is already on the device.
"""

import argparse
import io
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import datasets, transforms

from benchmarks.timing import machine, median_seconds
from ensemble_diag._machine import usable_cores
from ensemble_diag.zoo import collect
from ensemble_diag.zoo.batches import default_workers
from ensemble_diag.zoo.devices import computing
from ensemble_diag.zoo.networks import CifarResNet
from ensemble_diag.zoo.preprocessing import IMAGENET_STATISTICS


@dataclass(frozen=True)
class Workload:
    """The networks to run, the bare loop's batch sizes, and limits on the number of images."""

    depths: tuple[int, ...]  # The depths of the CIFAR ResNets.
    networks: tuple[str, ...]  # The timm networks that run on JPEGs.
    array_batch: int
    jpeg_batch: int
    max_arrays: int
    max_jpegs: int
    seconds: float  # Fewer images are used if the networks alone would take longer than this.
    rounds: int
    crop: int = 224
    clock: Callable[[], float] = time.perf_counter


ON_A_CPU = Workload((20,), ("resnet18",), 64, 16, 50_000, 128, seconds=3, rounds=3)
ON_A_GPU = Workload(
    (20, 32, 44, 20, 32, 44),
    ("resnet50", "resnet18", "resnet34", "efficientnet_b0", "mobilenetv3_large_100", "densenet121"),
    array_batch=1024,
    jpeg_batch=128,
    max_arrays=50_000,
    max_jpegs=1024 * min(usable_cores(), 16),
    seconds=10,
    rounds=2,
)
SMALL = Workload((8, 8), ("test_resnet",) * 2, 8, 2, 16, 4, seconds=1, rounds=1, crop=32)


def print_table(workload: Workload, device: torch.device) -> None:
    """Print the images per second of each job, counting an image once for each model."""
    print("| Job | Images | Networks alone | Bare loop | `collect` | `collect` / alone | `collect` / loop |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, computing(device, tf32=False), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The store notices that the weights are random.
        folders = (Path(scratch, str(number)) for number in itertools.count())
        trivial = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
        for most in (workload.max_arrays // 5, workload.max_arrays):  # A new store has a fixed cost.
            brief = replace(workload, max_arrays=most, rounds=3 * workload.rounds)
            time_arrays("a trivial model", [trivial], brief, device, next(folders))
        for count in sorted({1, len(workload.depths)}):
            depths = workload.depths[:count]
            title = f"{count} CIFAR ResNets" if count > 1 else f"ResNet-{depths[0]}"
            time_arrays(title, [CifarResNet(depth) for depth in depths], workload, device, next(folders))
        for count in sorted({1, len(workload.networks)}):
            names = workload.networks[:count]
            title = f"{count} timm networks" if count > 1 else names[0]
            time_jpegs(title, [timm.create_model(name) for name in names], workload, device, next(folders))


def time_arrays(
    title: str, models: list[nn.Module], workload: Workload, device: torch.device, folder: Path
) -> None:
    race = Race(models, device, workload, torch.randn(workload.array_batch, 3, 32, 32, device=device))
    n_images, path = race.affordable(workload.max_arrays), folder / "images.npz"
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(n_images, 32, 32, 3), dtype=np.uint8)
    np.savez(path, images=pixels, labels=np.arange(n_images) % 10)

    def batches() -> Iterable[Tensor]:
        with np.load(path) as arrays:
            images = torch.from_numpy(arrays["images"]).to(device)
        return images.permute(0, 3, 1, 2).split(workload.array_batch)

    race.run(f"32 x 32 arrays, {title}", path, n_images, batches, IMAGENET_STATISTICS)


def time_jpegs(
    title: str, models: list[nn.Module], workload: Workload, device: torch.device, folder: Path
) -> None:
    crop, resize = workload.crop, workload.crop * 8 // 7
    race = Race(models, device, workload, torch.randn(workload.jpeg_batch, 3, crop, crop, device=device))
    n_images, path, rng = race.affordable(workload.max_jpegs), folder / "images", np.random.default_rng(0)
    (path / "0").mkdir(parents=True)
    files = [io.BytesIO() for _ in range(min(n_images, 50))]
    for file in files:
        blotches = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
        blotches.resize((500, 375)).save(file, "JPEG", quality=90)
    for number in range(n_images):
        (path / "0" / f"{number:06}.jpg").write_bytes(files[number % len(files)].getvalue())

    def batches() -> Iterable[Tensor]:
        steps = [transforms.Resize(resize), transforms.CenterCrop(crop), transforms.PILToTensor()]
        loader = torch.utils.data.DataLoader(
            datasets.ImageFolder(path, transforms.Compose(steps)),
            workload.jpeg_batch,
            num_workers=default_workers(device),
            pin_memory=device.type == "cuda",
        )
        return (pixels.to(device, non_blocking=device.type == "cuda") for pixels, _ in loader)

    preprocessing = {**IMAGENET_STATISTICS, "resize": resize, "crop": crop}
    race.run(f"500 x 375 JPEGs, {title}", path, n_images, batches, preprocessing)


class Race:
    """Three ways to run the same models. Each ends by fetching its logits, which waits for the device."""

    def __init__(
        self, models: list[nn.Module], device: torch.device, workload: Workload, resident: Tensor
    ) -> None:
        self.models = {f"model{number}": model.to(device).eval() for number, model in enumerate(models)}
        self.device, self.workload, self.resident = device, workload, resident

    def affordable(self, most: int) -> int:
        """Return the number of images that the networks alone get through in the workload's time."""
        self.logits([self.resident], len(self.resident))  # The first call loads the kernels.
        start = self.workload.clock()
        self.logits([self.resident], len(self.resident))
        n_batches = int(self.workload.seconds / max(self.workload.clock() - start, 1e-6))
        return min(max(n_batches, 1) * len(self.resident), most)

    @torch.inference_mode()
    def logits(self, inputs: Iterable[Tensor], n_images: int) -> Tensor:
        """Gather the logits in one tensor, since a small one for each batch would fragment the memory."""
        outputs, start = None, 0
        for batch in inputs:
            logits = torch.stack([model(batch) for model in self.models.values()])
            if outputs is None:
                outputs = logits.new_empty(len(self.models), n_images, logits.shape[2])
            outputs[:, start : start + len(batch)] = logits
            start += len(batch)
        return outputs.cpu()

    def run(
        self,
        title: str,
        data: Path,
        n_images: int,
        batches: Callable[[], Iterable[Tensor]],
        preprocessing: dict[str, object],
    ) -> None:
        """Check that `collect` and the bare loop agree, time all three, and print a row of the table."""
        stores = (data.with_name(f"store{number}") for number in itertools.count())
        options = {"split": "test", "device": self.device, "preprocessing": preprocessing, "kind": "logits"}
        mean, std = (
            torch.tensor(IMAGENET_STATISTICS[name], device=self.device).view(3, 1, 1)
            for name in ("mean", "std")
        )

        def alone() -> Tensor:
            starts = range(0, n_images, len(self.resident))
            return self.logits((self.resident[: n_images - start] for start in starts), n_images)

        def loop() -> Tensor:
            floats = (pixels.to(torch.float32, memory_format=torch.contiguous_format) for pixels in batches())
            return self.logits((inputs.div_(255).sub_(mean).div_(std) for inputs in floats), n_images)

        calls = {
            "alone": alone,
            "loop": loop,
            "collect": lambda: collect(next(stores), self.models, data, **options),
        }
        expected, found = calls["loop"]().numpy(), calls["collect"]().to_xarray("test")["logits"].values
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
        seconds = median_seconds(calls, self.workload.rounds, self.workload.clock)
        alone, loop, ours = (n_images * len(self.models) / each for each in seconds.values())
        rates = f"{alone:,.0f} | {loop:,.0f} | {ours:,.0f} | {ours / alone:.2f} | {ours / loop:.2f}"
        print(f"| {title} | {n_images:,} | {rates} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="Use one thread, and count its CPU time.")
    workload = ON_A_CPU
    if parser.parse_args().cpu_time:  # Other programs on a busy machine disturb this much less.
        torch.set_num_threads(1)
        workload = replace(workload, clock=time.process_time)
    print(f"{machine('torch', 'timm')}. The rates are images per second on the CPU.\n")
    print_table(workload, torch.device("cpu"))


if __name__ == "__main__":
    main()
