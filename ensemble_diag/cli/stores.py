"""The commands that fill, annotate, describe and verify a store."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import counted, listing
from ensemble_diag.cli.inputs import ReadOptions
from ensemble_diag.cli.options import (
    ExampleColumns,
    FoldColumn,
    GroupColumn,
    WeightColumn,
    names,
    names_option,
)
from ensemble_diag.cli.output import print_table, printable, say
from ensemble_diag.ensembles.builders import as_text
from ensemble_diag.readers.file_names import find_files
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.records import AVERAGED, COLUMN_ROLES, FOLDS, Provenance, SplitData
from ensemble_diag.store import accuracies, split_data
from ensemble_diag.store.access import annotate_from, filled_store
from ensemble_diag.store.display import column_list, positive_clause
from ensemble_diag.store.ingestion import reading_of
from ensemble_diag.store.saving import examine


def import_files(
    store: Annotated[Path, Argument(metavar="STORE", help="A folder, which is created if it is new.")],
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="The predictions, with a file or a folder for each model."),
    ],
    reading: ReadOptions,
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="The split to fill (default: test, or those that a table names)."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace models that the split already has.")
    ] = False,
) -> None:
    """Add prediction files to a store."""
    if store.is_file():
        raise ValueError(
            f"{str(store)!r} is a file. Name the store's folder first, then the files to import."
        )
    if split and "," in split:
        raise ValueError(f"--split {split!r} names several splits. Import each split's files separately.")
    found, before = find_files(files), set[object]()

    def add(opened: ed.LogitStore) -> None:
        before.update(source for name in opened.splits for source in split_data(opened, name).sources)
        opened.add_files(found, split=split, overwrite=overwrite, **reading.options())

    opened = filled_store(store, add)
    added = {name: _new_models(split_data(opened, name), before) for name in opened.splits}
    added = {name: models for name, models in added.items() if models}
    if not added:
        say("The store has these models already, with the same scores.")
    for name, models in added.items():
        if len(added) > 1:
            say(f"Split {name!r}", style="bold")
        _report_import(opened, name, models)
    _say_classes(opened)
    for name in added:
        if split_data(opened, name).columns:
            _say_columns(opened, name)
    say(f"The store {store} has {counted(len(opened.models), 'model')}, on {listing(opened.splits)}.")


def _new_models(data: SplitData, before: Container[object]) -> dict[int, Provenance]:
    """Return the provenance of the models that this import added, by position in the store."""
    return {
        row: source.provenance for row, source in enumerate(data.sources) if source and source not in before
    }


def _report_import(store: ed.LogitStore, split: str, added: dict[int, Provenance]) -> None:
    """Print how each file was interpreted, so that the user can spot a misreading at once."""
    data, rows, last_roles = split_data(store, split), np.array(list(added)), None
    for name, provenance, accuracy in zip(
        store.models.index[rows], added.values(), accuracies(data, rows), strict=True
    ):
        labels = (
            "no labels"
            if data.labels is None
            else f"labels from {provenance.get('labels_from', 'the store')}"
        )
        say(name if data.labels is None else f"{name}: accuracy {accuracy:.4f}", style="bold")
        say(f"  {data.n_examples} x {data.n_classes} {_describe_source(provenance, store.classes)}, {labels}")
        if (roles := provenance.get(COLUMN_ROLES, {})) != last_roles:
            for role, columns in roles.items():
                say(f"  {role}: {columns}")
        last_roles = roles
    say()


def _describe_source(provenance: Provenance, classes: list[str]) -> str:
    """Describe the kind of scores that a model has, and the files that they came from."""
    reading, file = reading_of(provenance), Path(provenance["source"]).name
    text = f"{reading.kind}{' (rescaled)' if reading.rescaled else ''} from {file}"
    if (n_files := provenance.get(AVERAGED) or len(provenance.get(FOLDS, ()))) > 1:
        text += f" and {counted(n_files - 1, 'more file')}, {'joined' if FOLDS in provenance else 'averaged'}"
    return (
        f"{text}, one column for class {classes[reading.columns == 'second']!r}"
        if reading.is_one_column
        else text
    )


def _say_classes(store: ed.LogitStore) -> None:
    say(f"{len(store.classes):,} classes: {listing(store.classes)}{positive_clause(store.positive_class)}")


def _say_columns(store: ed.LogitStore, split: str) -> None:
    say(f"Columns of split {split!r}: {column_list(split_data(store, split).columns) or 'none'}")


def annotate(
    path: Annotated[Path, Argument(metavar="STORE", help="An existing folder store.")],
    table: Annotated[
        Path | None, Argument(metavar="[TABLE]", help="A table with a row for each example.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The split to annotate, if there are several.")
    ] = None,
    group_column: GroupColumn = None,
    weight_column: WeightColumn = None,
    fold_column: FoldColumn = None,
    example_columns: ExampleColumns = None,
    id_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of example ids, or '' to match rows by position."),
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
    ] = None,
    drop: Annotated[list[str] | None, names_option("Remove a column, such as sample_weight.")] = None,
) -> None:
    """Add groups, weights, folds or other columns to a split's examples."""
    layout = FileLayout(
        id_column=id_column,
        header=header,
        group_column=group_column,
        weight_column=weight_column,
        fold_column=fold_column,
        example_columns=names(example_columns),
    )
    if bool(table) != bool(layout.column_options) or bool(table) == bool(drop):
        raise ValueError(
            "Give a table with --group-column, --weight-column, --fold-column or --example-columns; or else "
            "--drop alone."
        )
    splits = ed.open_store(path).splits  # Opening with mode="a" would create a missing store.
    if split is None and len(splits) != 1:
        raise ValueError(f"Name one of the store's splits with --split: {listing(splits) or 'it has none'}.")
    store, split = ed.open_store(path, mode="a"), split or splits[0]
    if table is None:
        store.drop_columns(split, names(drop) or [])
    elif not table.is_file():
        raise ValueError(f"There is no file {str(table)!r}. Name one table, with a row for each example.")
    else:
        annotate_from(store, split, table, layout)
    _say_columns(store, split)


def info(path: Annotated[Path, Argument(metavar="STORE", help="A folder store or an .h5 file.")]) -> None:
    """List a store's classes, splits and models."""
    store = ed.open_store(path)
    meta = store.models
    if not len(meta):
        say(f"The store {path} is empty.")
        return
    say(f"Store {path}", style="bold")
    _say_classes(store)
    say()
    data = {split: split_data(store, split) for split in store.splits}
    splits = {
        "examples": [f"{each.n_examples:,}" for each in data.values()],
        "labels": ["no" if each.labels is None else "yes" for each in data.values()],
        "models": [f"{each.present.sum():,}" for each in data.values()],
    }
    print_table(pd.DataFrame(splits, index=pd.Index(list(data), name="split")))
    if annotated := [split for split, each in data.items() if each.columns]:
        for split in annotated:
            _say_columns(store, split)
        say()

    models = pd.DataFrame({column: as_text(values) for column, values in meta.items()}, index=meta.index)
    lacking = [", ".join(split for split in data if not data[split].present[row]) for row in range(len(meta))]
    if any(lacking):
        models.insert(models.shape[1], "lacks", lacking, allow_duplicates=True)
    print_table(models.rename_axis("model"))


def verify(store: Annotated[Path, Argument(metavar="STORE", help="A folder store or an .h5 file.")]) -> None:
    """Read a whole store, and list every damaged or missing file."""
    found = examine(store)
    for path, cause in found.damage:
        # These lines are not wrapped, so that a path can be copied.
        print(printable(f"{path.relative_to(found.root)}: {cause}"))
    if found.temporary:
        say(
            f"Unfinished writes left temporary files: {listing(path.name for path in found.temporary)}. "
            "Delete them when nothing is writing to the store."
        )
    if found.without_logits:
        say(
            f"There is a record but no logits for {listing(found.without_logits)}: either the job that was "
            "adding them stopped, or a copy of the store did."
        )
    sound = f"Sets of logits that match their checksums: {found.n_sound:,}."
    if found.damage:
        raise ValueError(
            f"The store {str(store)!r} has damaged or missing files: {len(dict(found.damage)):,}. "
            f"Copy them again, or restore them from a backup. {sound}"
        )
    say(f"No file of {store} is damaged. {sound}")
