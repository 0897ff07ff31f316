"""Time a store of 2,000 models and its reads, and measure the memory that importing files takes."""

import multiprocessing
import resource
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np

import ensemble_diag as ed
from benchmarks.timing import machine, median_seconds
from ensemble_diag.store import split_data

RNG = np.random.default_rng(0)
SMALL, LARGE = (1_000, 10), (50_000, 100)
MODELS, ROUNDS = 2_000, 21


def many_models(folder: Path) -> None:
    logits = RNG.normal(size=SMALL).astype(np.float32)
    labels, seeds = logits.argmax(axis=1), count()

    def add(store: ed.LogitStore) -> None:
        seed = next(seeds)
        store.add(f"model{seed}", logits, labels=labels, meta={"loss": "erm", "seed": seed})

    def filled(name: str, n_models: int) -> ed.LogitStore:
        store = ed.open_store(folder / name, "a")
        for _ in range(n_models):
            add(store)
        return store

    full = filled("zoo", MODELS - ROUNDS)
    nines = iter([filled(f"nine{n}", 9) for n in range(ROUNDS)])
    adds = median_seconds({"tenth": lambda: add(next(nines)), "last": lambda: add(full)}, ROUNDS)
    print(
        f"Add the tenth model: {1000 * adds['tenth']:.1f} ms; one of the last: {1000 * adds['last']:.1f} ms"
    )
    full.save(folder / "zoo.h5")
    opens = {name: lambda name=name: ed.open_store(folder / name).models for name in ("zoo", "zoo.h5")}
    for name, seconds in median_seconds(opens).items():
        print(f"Open {name} and list its {len(full.models):,} models: {seconds:.3f} s")


def import_and_measure(files: list[Path], path: Path) -> float:
    """Megabytes by which importing raises the peak resident memory of a fresh process."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ed.open_store(path, "a").add_files(files, split="test")
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit / 1e6


def large_models(folder: Path) -> None:
    logits = RNG.standard_normal(LARGE, dtype=np.float32)
    files = [folder / f"model{n}.npy" for n in range(32)]
    for file in files:
        np.save(file, logits)
    for n_files in (2, 32):
        shutil.rmtree(folder / "large", ignore_errors=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
            megabytes = fresh.submit(import_and_measure, files[:n_files], folder / "large").result()
        print(
            f"Import {n_files} files of {logits.nbytes / 1e6:.0f} MB: peak memory rises by {megabytes:.0f} MB"
        )
    ed.open_store(folder / "large").save(folder / "large.h5")
    reads = {name: lambda name=name: stream(folder / name) for name in ("large", "large.h5")}
    for name, seconds in median_seconds(reads).items():
        print(f"Read {name}, cached, on one thread: {len(files) * logits.nbytes / seconds / 1e9:.1f} GB/s")


def stream(path: Path, rows: int = 2048) -> None:
    data = split_data(ed.open_store(path), "test")
    models = np.flatnonzero(data.present)
    out = np.empty((len(models), rows, data.n_classes), dtype=np.float32)
    for start in range(0, data.n_examples, rows):
        data.read(models, start, min(start + rows, data.n_examples), out)


if __name__ == "__main__":
    print(machine("h5py"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        many_models(Path(scratch))
        large_models(Path(scratch))
