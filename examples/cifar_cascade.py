"""Time a cascade of real networks beside the full blend and the best single model. This needs PyTorch.

It takes a folder of CIFAR ResNet checkpoints, such as `pretrained_models/` of the repository
akamaster/pytorch_resnet_cifar10, and an .npz file with uint8 `images` (N, 32, 32, 3) and `labels` that the
networks were not trained on:

    python examples/cifar_cascade.py checkpoints/ cifar10-test.npz --images 2000
"""

import argparse
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import torch

import ensemble_diag as ed
from ensemble_diag.zoo.networks import load_checkpoint

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class TimedNetwork:
    """A function from a batch of images to logits, which adds up the time that it takes."""

    def __init__(self, path: Path) -> None:
        self.network, self.seconds = load_checkpoint(path).eval(), 0.0

    @torch.inference_mode()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        start = perf_counter()
        logits = self.network(((images / 255 - MEAN) / STD).permute(0, 3, 1, 2))
        self.seconds += perf_counter() - start
        return logits


def main(checkpoints: Path, data: Path, count: int, batch_size: int, max_change: float) -> None:
    models = {path.stem.split("-")[0]: TimedNetwork(path) for path in sorted(checkpoints.glob("*.th"))}
    with np.load(data) as arrays:
        images, labels = torch.from_numpy(arrays["images"]), arrays["labels"]
    if len(labels) < 3 * count:
        raise SystemExit(f"{data} has enough images for --images {len(labels) // 3} at most.")
    val, new = np.split(np.random.default_rng(0).permutation(len(labels))[: 3 * count], [2 * count])

    # Predict once on the validation images. That also measures what each network costs.
    logits = {name: [] for name in models}
    for batch in images[val].split(batch_size):
        for name, model in models.items():
            logits[name].append(model(batch))
    milliseconds = {name: 1e3 * model.seconds / len(val) for name, model in models.items()}
    scores = {name: torch.cat(batches) for name, batches in logits.items()}
    store = ed.LogitStore.from_arrays(scores, labels[val], split="val").hold_out("val")

    blend = ed.select(store)
    recipes = {
        "best single model": ed.select(store, max_models=1),
        "full blend": blend,
        "cascade": blend.with_cascade(store, cost=milliseconds, max_change=max_change),
    }
    print(recipes["cascade"], end="\n\n")

    # The recipes take turns on each batch, so that other work on the machine slows them all alike.
    predicted = {name: [] for name in recipes}
    seconds, in_networks = (pd.Series(0.0, list(recipes)) for _ in range(2))
    for batch in images[new].split(batch_size):
        for name, recipe in recipes.items():
            before, start = sum(model.seconds for model in models.values()), perf_counter()
            predicted[name].extend(recipe.run(models, batch, outputs="label"))
            seconds[name] += perf_counter() - start
            in_networks[name] += sum(model.seconds for model in models.values()) - before

    found = pd.DataFrame(predicted)
    table = {
        "accuracy": found.eq(labels[new], axis=0).mean(),
        "changed": found.ne(found["full blend"], axis=0).mean(),
        "seconds": seconds,
        "share of full time": seconds / seconds["full blend"],
        "added by run": seconds / in_networks - 1,
    }
    print(f"On {count:,} new images, in batches of {batch_size}:\n{pd.DataFrame(table).round(4).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoints", type=Path, help="A folder of .th files.")
    parser.add_argument("data", type=Path, help="An .npz file with images and labels.")
    parser.add_argument("--images", type=int, default=2000, help="The size of each of the three sets.")
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--max-change", type=float, default=0.01)
    options = parser.parse_args()
    main(options.checkpoints, options.data, options.images, options.batch_size, options.max_change)
