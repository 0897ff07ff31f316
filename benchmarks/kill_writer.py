"""Kill a writer with SIGKILL at random moments, and check what it leaves. Any loss ends the run."""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

import ensemble_diag as ed
from ensemble_diag.store.saving import examine, is_store

BASE = np.random.default_rng(0).normal(size=(20_000, 10)).astype(np.float32)
LABELS = BASE.argmax(axis=1)
Contents = dict[tuple[str, str], int]  # for each split and model, the step that wrote it


def target(step: int) -> tuple[str, str]:
    """Every third step overwrites a model, and every sixth starts a split."""
    return f"split{step // 6}", f"model{step - (step % 3 == 2)}"


def add(store: ed.LogitStore, step: int) -> None:
    split, model = target(step)
    store.add(model, BASE + step, labels=LABELS, split=split, meta={"name": model}, overwrite=True)


def after(steps: int) -> Contents:
    return {target(step): step for step in range(steps)}


def write_for_ever(path: Path, returned) -> None:
    store = ed.open_store(path, "a")
    for step in count():
        add(store, step)
        returned.value = step + 1


def contents(path: Path) -> Contents:
    store, found = ed.open_store(path, "a"), {}
    assert all(store.models.loc[model, "name"] == model for model in store.models.index)
    for split in store.splits:
        dataset = store.to_xarray(split)
        np.testing.assert_array_equal(dataset["labels"], LABELS)
        for model, logits in zip(dataset["model"].to_numpy(), dataset["logits"].to_numpy(), strict=True):
            found[split, model] = step = round(float(logits[0, 0] - BASE[0, 0]))
            np.testing.assert_array_equal(logits, BASE + step)
    return found


def kill_once(path: Path, delay: float) -> Counter[str]:
    context = multiprocessing.get_context("fork")
    returned = context.RawValue("q", 0)
    writer = context.Process(target=write_for_ever, args=(path, returned))
    writer.start()
    time.sleep(delay)
    writer.kill()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL, "The writer failed by itself."

    steps, started = returned.value, is_store(path)
    found = contents(path)
    assert found in (after(steps), after(steps + 1)), f"After {steps} adds the store holds {found}."
    add(ed.open_store(path, "a"), steps)  # the job, run again
    findings = examine(path)
    assert (contents(path), findings.damage) == (after(steps + 1), [])
    return Counter(
        {
            "adds that had returned, all intact": steps,
            "kills before the store existed": int(not started),
            "kills that left the unfinished add whole": int(found != after(steps)),
            "kills that left temporary files": int(bool(findings.temporary)),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, tally = parser.parse_args().kills, Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        store, start = ed.open_store(folder, "a"), time.perf_counter()
        for step in range(8):  # warms the parent, and finds how long a writer should be left to run
            add(store, step)
        span = time.perf_counter() - start
    for _ in range(kills):
        with tempfile.TemporaryDirectory() as folder:
            tally.update(kill_once(Path(folder, "zoo"), random.uniform(0, span)))
    print(f"{kills} kills: no model lost, none partial")
    for what, number in tally.items():
        print(f"{number:6} {what}")


if __name__ == "__main__":
    main()
