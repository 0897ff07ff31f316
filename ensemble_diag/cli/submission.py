"""The command `predict`: pooled probabilities as a table that is fit to submit."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._destinations import replacing
from ensemble_diag._messages import listing, warn
from ensemble_diag.cli.display import print_table, say
from ensemble_diag.cli.export import check_destination, looks_like_formula, write_csv
from ensemble_diag.cli.options import Source, given, names
from ensemble_diag.store import split_data
from ensemble_diag.store.file_names import find_files, names_and_meta
from ensemble_diag.store.readers.formats import opened
from ensemble_diag.store.readers.layout import Layout

_SHOWN_ROWS, _SHOWN_COLUMNS = 5, 6


def predict(
    source: Source,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .csv to write.")],
    recipe: Annotated[Path | None, Option(metavar="FILE", help="What select --out saved.")] = None,
    pooling: Annotated[
        str | None,
        Option(metavar="NAME", help="Without --recipe, pool all models: logit (the default) or prob."),
    ] = None,
    top_class: Annotated[
        str | None, Option(metavar="COLUMN", help="Write only the likeliest class, in a column of this name.")
    ] = None,
) -> None:
    """Write a blend's predictions, with your ids and class names.

    With a store, --id-column names the column of ids that is written.
    """
    check_destination(out, source.inputs(), [".csv"])
    if recipe and pooling:
        raise ValueError("A recipe has its own pooling. Leave out --pooling or --recipe.")
    splits = source.splits or []
    if len(splits) > 1:
        raise ValueError("predict writes one table. Give one --split.")
    split = next(iter(splits), None)

    blend = ed.Recipe.load(recipe) if recipe else None
    needed = _needed(source, blend)
    store = needed.open()
    if blend:
        probabilities = blend.predict_proba(store, split=split)
        how = f"the recipe's {len(blend.members):,} models"
    else:
        probabilities = ed.predict(store, **given(pooling=pooling, split=split))
        how = f"{probabilities.attrs['pooling']} pooling of all {len(store.models):,} models"

    split = probabilities.attrs["split"]
    has_ids = split_data(store, split).example_ids is not None
    found = _name_in_files(needed, probabilities["example"].to_index()) if has_ids else None
    table = _table(probabilities, found or _name_given(source) or "id", top_class)
    with replacing(out) as draft:
        write_csv(table, draft)

    first = table.set_index(table.columns[0]).iloc[:_SHOWN_ROWS, :_SHOWN_COLUMNS]
    print_table(first if top_class else first.map("{:.4f}".format))
    say(f"Wrote {out}: {len(table):,} rows and {table.shape[1]:,} columns, from {how} on split {split}.")
    if not has_ids:
        say("The predictions have no ids, so the rows are numbered from 0.")
    texts = [*table.columns, *table.select_dtypes(exclude="number").to_numpy().ravel()]
    if changed := dict.fromkeys(filter(looks_like_formula, texts)):
        warn(f"A spreadsheet would run {listing(changed, most=3)}, so each is written after an apostrophe.")


def _needed(source: Source, recipe: ed.Recipe | None) -> Source:
    """The source without the files of models that the recipe does not use, which are then never read."""
    reading = source.reading
    if source.is_store():
        return replace(source, reading=replace(reading, id_column=None))
    if recipe is None or Layout(key=reading.key, axes=reading.axes).has_many_models:
        return source
    models = _model_of_each_file(source)
    if missing := [name for name in recipe.members if name not in models.values()]:
        raise ValueError(
            f"The recipe needs the scores of {listing(missing)}, "
            f"but the files are of {listing(models.values())}. "
            "Give each model the name that it had when the recipe was made, with --pattern or --model."
        )
    used = {file: name for file, name in models.items() if name in recipe.members}
    # Where only its folder names a model, a file left alone would lose that name.
    renamed = reading.models or names_and_meta(list(used), reading.pattern)[0] != list(used.values())
    return replace(
        source, paths=list(used), reading=replace(reading, models=list(used.values()) if renamed else None)
    )


def _model_of_each_file(source: Source) -> dict[Path, str]:
    reading = source.reading
    companions = [value for value in reading.options().values() if isinstance(value, Path) and value.exists()]
    files = [file for file in find_files(source.paths) if not any(map(file.samefile, companions))]
    if named := names(reading.models):
        if len(named) != len(files):
            raise ValueError(
                f"--model gives {len(named):,} names for {len(files):,} files. Give one for each."
            )
        return dict(zip(files, named, strict=True))
    if reading.pattern is not None:
        # If none matches, the pattern is at fault, and its own error says how.
        files = [file for file in files if _matches(file, reading.pattern)] or files
    return dict(zip(files, names_and_meta(files, reading.pattern)[0], strict=True))


def _matches(file: Path, pattern: str) -> bool:
    with suppress(ValueError):
        names_and_meta([file], pattern)
        return True
    return False


def _name_in_files(source: Source, ids: pd.Index) -> str | None:
    """The heading of the column that the ids came from, if they came from a table."""
    if source.is_store():
        return None
    reading, wanted = source.reading, set(ids.astype(str))
    layout = Layout(header=reading.header, allow_pickle=reading.allow_pickle)
    for file in filter(Path.is_file, [find_files(source.paths)[0], *filter(None, [reading.example_ids])]):
        with opened(file, layout) as table:
            if isinstance(table, pd.DataFrame) and not table.attrs.get("headerless"):
                columns = [*table.items(), (table.index.name, table.index)]
                holding = [str(name) for name, cells in columns if name and set(cells.astype(str)) == wanted]
                if holding := [name for name in holding if not name.startswith("Unnamed: ")]:
                    return reading.id_column if reading.id_column in holding else holding[0]
    return None


def _name_given(source: Source) -> str | None:
    """--id-column, unless it is a position."""
    column = source.reading.id_column
    return None if column is None or re.fullmatch(r"-?\d+", column) else column


def _table(probabilities: xr.DataArray, id_name: str, top_class: str | None) -> pd.DataFrame:
    table = probabilities.to_pandas().rename_axis(index=id_name, columns=None)
    if top_class:
        table = table.idxmax(axis=1).to_frame(top_class)
    if id_name in table.columns:
        raise ValueError(f"Two columns would be named {id_name!r}. Name the ids otherwise with --id-column.")
    return table.reset_index()
