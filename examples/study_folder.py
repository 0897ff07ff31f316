"""What the study scripts share: their arguments, and the folder that takes their tables and figures."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import ensemble_diag as ed


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        (path / "tables.md").write_text("")

    def table(self, title: str, table: pd.DataFrame, **options: int) -> None:
        """Print a table, and add it to tables.md."""
        text = f"## {title}\n\n{table.to_markdown(**options)}\n\n"
        print(text, end="")
        with (self.path / "tables.md").open("a", encoding="utf-8") as file:
            file.write(text)

    def verdicts(self, title: str, result: xr.Dataset) -> None:
        """A result of `ed.compare`."""
        self.table(title, ed.summary(result[["difference", "ci_low", "ci_high", "verdict", "seed_noise"]]))

    @contextmanager
    def figure(self, name: str, columns: int, rows: int = 1) -> Iterator[np.ndarray]:
        """A grid of axes, saved as PNG and PDF."""
        figure = Figure(figsize=(4.4 * columns, 3.6 * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False).ravel()
        for suffix in ("png", "pdf"):
            figure.savefig(self.path / f"{quote(name, safe='')}.{suffix}", dpi=130)


def arguments(description: str | None, *, meta: Sequence[str] = ()) -> tuple[ed.LogitStore, Folder]:
    """The store, which must have these meta columns and a labelled split `test`, and the folder."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", help="a store, as train or collect fills it")
    parser.add_argument("folder", type=Path, help="where tables.md and the figures are written")
    given = parser.parse_args()
    try:
        store = ed.open_store(given.store)
    except ValueError as error:
        parser.error(str(error))
    if "test" not in store.splits:
        parser.error(f"the study needs a split 'test', and the store has {store.splits}")
    test = store.sel(split="test")
    if "labels" not in test.sel(model=test.models.index[0]).to_xarray("test"):
        parser.error("the study needs labels on the split 'test'")
    if lacking := [column for column in meta if column not in store.models]:
        parser.error(f"the study needs the meta columns {lacking}, which `ensemble-diag train` writes")
    return store, Folder(given.folder)


def reported(store: ed.LogitStore) -> list[str]:
    """The splits that no choice was made on, with `test` first."""
    return ["test", *(split for split in store.splits if split not in ("val", "test"))]
