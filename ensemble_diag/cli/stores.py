"""The commands that fill and describe a store."""

from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import listing
from ensemble_diag.cli.display import print_table, say
from ensemble_diag.cli.options import Reading
from ensemble_diag.ensembles.groups import as_text
from ensemble_diag.store import split_data
from ensemble_diag.store.file_names import find_files


def import_files(
    store: Annotated[Path, Argument(metavar="STORE", help="A folder, which is created if it is new.")],
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Predictions, one file for each model.")],
    reading: Reading,
    split: Annotated[str, Option(metavar="NAME", help="The split that these predictions are for.")] = "test",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace models that the split has.")] = False,
) -> None:
    """Add files of predictions to a store."""
    if store.is_file():
        raise ValueError(
            f"{str(store)!r} is a file. Name the store's folder first, then the files to import."
        )
    found = find_files(files)  # first, so that a mistyped path creates no store
    opened = ed.open_store(store, mode="a")
    opened.add_files(found, split=split, overwrite=overwrite, **reading.options())
    _describe(opened, store)


def info(store: Annotated[Path, Argument(metavar="STORE")]) -> None:
    """List a store's classes, splits and models."""
    _describe(ed.open_store(store), store)


def _describe(store: ed.LogitStore, path: Path) -> None:
    meta = store.models
    if not len(meta):
        say(f"The store {path} is empty.")
        return
    say(f"Store {path}", style="bold")
    say(f"{len(store.classes):,} classes: {listing(store.classes)}")
    say()
    data = {split: split_data(store, split) for split in store.splits}
    splits = {
        "examples": [f"{each.n_examples:,}" for each in data.values()],
        "labels": ["no" if each.labels is None else "yes" for each in data.values()],
        "models": [f"{each.present.sum():,}" for each in data.values()],
    }
    print_table(pd.DataFrame(splits, index=pd.Index(list(data), name="split")))

    models = pd.DataFrame({column: as_text(values) for column, values in meta.items()}, index=meta.index)
    lacking = [", ".join(split for split in data if not data[split].present[row]) for row in range(len(meta))]
    if any(lacking):
        models.insert(models.shape[1], "lacks", lacking, allow_duplicates=True)
    print_table(models.rename_axis("model"))
