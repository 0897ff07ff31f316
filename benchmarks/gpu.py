"""Time `collect` on a GPU, and `evaluate` on 1 to all cores beside torch on that GPU: make bench-gpu

With --small, the same code runs on tiny inputs on the CPU, which checks it but measures nothing.
"""

import argparse
from functools import partial

import numpy as np
import torch

import ensemble_diag as ed
from benchmarks import baselines, collect
from benchmarks.timing import machine, median_seconds
from ensemble_diag._machine import usable_cores
from ensemble_diag.zoo.devices import choose_device

# The numbers of models, examples, classes and ensembles.
SHAPES = [(137, 10_000, 10, 2_000), (40, 10_000, 100, 1_000), (78, 5_000, 1_000, 1_000)]
SMALL_SHAPES = [(6, 100, 10, 5)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="Run tiny inputs on the CPU.")
    small = parser.parse_args(arguments).small
    device = choose_device("cpu" if small else None)
    if device.type == "cpu" and not small:
        parser.error("torch finds no GPU. Pass --small to check the benchmark on the CPU.")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{machine('torch', 'timm')}, on {card}.\n\nImages per second, in float32 without TF32:\n")
    collect.print_table(collect.SMALL if small else collect.ON_A_GPU, device)

    print("\nEnsembles of four, with two poolings and seven metrics:\n")
    print("| Models x examples x classes | Method | ms for each ensemble | Speed relative to one core |")
    print("|---|---|---|---|")
    for shape in SMALL_SHAPES if small else SHAPES:
        time_sweep(*shape, device)


def time_sweep(n_models: int, n_examples: int, n_classes: int, count: int, device: torch.device) -> None:
    """Check that `evaluate` and torch agree, and print a row for torch and for each number of cores."""
    logits, labels = baselines.zoo(n_models, n_examples, n_classes)
    store, ensembles = ed.LogitStore.from_arrays(logits, labels), baselines.members(n_models, count)
    evaluate = partial(ed.evaluate, store, ensembles, metrics=baselines.METRICS, poolings=["logit", "prob"])
    on_device = [torch.from_numpy(array).to(device) for array in (logits, labels)]
    few = ensembles[:100]  # A loop takes the same time for each ensemble.

    def by_hand() -> np.ndarray:
        return torch.stack([torch.stack(row) for row in baselines.hand_torch(*on_device, few)]).cpu().numpy()

    expected = evaluate().to_dataarray().values.reshape(len(baselines.METRICS), -1).T
    # The loop's precision-recall curve lacks its first step, whose width is about 1 / n_examples.
    np.testing.assert_allclose(by_hand(), expected[: 2 * len(few)], atol=1e-3 + 2 / n_examples)

    cores = usable_cores()
    counts = sorted({2**power for power in range(cores.bit_length())} | {cores})
    calls = {f"`evaluate`, n_jobs={n_jobs}": partial(evaluate, n_jobs=n_jobs) for n_jobs in counts}
    each = {name: seconds / count for name, seconds in median_seconds(calls, rounds=3).items()}
    each[f"torch by hand on {device.type}"] = median_seconds({"": by_hand}, rounds=3)[""] / len(few)
    shape, one_core = f"{n_models} x {n_examples:,} x {n_classes:,}", next(iter(each.values()))
    for name, seconds in each.items():
        print(f"| {shape} | {name} | {1000 * seconds:.3f} | {one_core / seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
