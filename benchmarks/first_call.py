"""Time whole processes on the demo zoo: with no kernel cached, the same again, and with the usual cache."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.timing import machine, median_seconds

CALLS = {"decompose": "ed.decompose(ed.demo_store())", "report": "ed.report(ed.demo_store(), 'report.html')"}
ROUNDS = 3


def run(call: str, folder: str, **settings: str) -> None:
    command = [sys.executable, "-c", f"import ensemble_diag as ed; {call}"]
    subprocess.run(
        command, check=True, cwd=folder, env=os.environ | {"ENSEMBLE_DIAG_PATH": "auto"} | settings
    )


def measure(call: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        run(call, folder, ENSEMBLE_DIAG_PATH="tuned")  # fills the usual cache
        first, second = ([str(Path(folder, f"cache-{n}")) for n in range(ROUNDS)] for _ in range(2))
        calls = {
            "empty cache": lambda: run(call, folder, NUMBA_CACHE_DIR=first.pop()),
            "second run": lambda: run(call, folder, NUMBA_CACHE_DIR=second.pop()),
            "all compiled": partial(run, call, folder),
        }
        return median_seconds(calls, ROUNDS)


if __name__ == "__main__":
    seconds = pd.DataFrame({name: measure(call) for name, call in CALLS.items()}).T
    ratios = {f"first / {name}": seconds["empty cache"] / seconds[name] for name in seconds.columns[1:]}
    print(f"{machine()}\n\n{seconds.assign(**ratios).to_markdown(floatfmt='.2f')}")
