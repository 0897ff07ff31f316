"""The `predict` command, which writes a blend's predictions as a CSV file."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._atomic_write import replacing
from ensemble_diag._messages import counted, listing, warn
from ensemble_diag.analysis.table_text import looks_like_formula
from ensemble_diag.cli.inputs import InputOptions
from ensemble_diag.cli.options import given, names, names_option
from ensemble_diag.cli.output import check_destination, print_table, say, write_csv
from ensemble_diag.cli.sample_submissions import SampleRoles, SampleSubmission
from ensemble_diag.recipes import display, labelled
from ensemble_diag.records import ID_NAME
from ensemble_diag.store.access import class_labels, positive_class_of
from ensemble_diag.validation.labels import (
    PositiveClass,
    checked_positive,
)

_SHOWN_ROWS, _SHOWN_COLUMNS = 5, 6  # The size of the preview on the screen.
_ANSWERED = "answered"


def predict(
    source: InputOptions,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .csv file to write.")],
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A recipe that select --out saved.")] = None,
    pooling: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="How to pool all models if there is no --recipe (default: logit, or prob for scores "
            "with zeros).",
        ),
    ] = None,
    top_class: Annotated[
        str | None, Option(metavar="COLUMN", help="Write only the predicted class, in a column of this name.")
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="FILE", help="A sample submission, whose header, ids and order are kept.")
    ] = None,
    probability: Annotated[
        list[str] | None,
        names_option(
            "With --like, the column for the positive class's probability, or one for each class.", "COLUMNS"
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, names_option("With --like, the columns to copy unchanged.", "COLUMNS")
    ] = None,
) -> None:
    """Write a blend's predictions, with your ids and class names.

    With a store, --id-column renames the column of ids. With --like, --positive-class says which class a
    single column refers to. A recipe also writes what it decides: the class under its threshold or costs,
    its prediction sets and its abstentions.
    """
    check_destination(out, [*source.inputs(), *filter(None, [like])], [".csv"])
    if recipe and pooling:
        raise ValueError("A recipe has its own pooling. Leave out --pooling or --recipe.")
    if (probability or keep) and not like:
        raise ValueError(
            "--probability and --keep name columns of a sample submission. Give one with --like."
        )
    sample = (
        SampleSubmission(like, SampleRoles(top_class, names(probability) or [], names(keep) or []))
        if like
        else None
    )
    blend = ed.Recipe.load(recipe) if recipe else None
    found, labels, positive, how = _probabilities(source, blend, pooling)

    has_ids = ID_NAME in found["example"].attrs
    probabilities = found.to_pandas().rename_axis(index=_id_name(source, found), columns=None)
    by_label = probabilities.set_axis(labels or probabilities.columns, axis=1)
    if (asked := source.reading.positive_class) is not None:
        positive = PositiveClass(checked_positive(asked, by_label.columns.tolist()), "option")
    predicted = blend._predicted(found.to_numpy()) if blend else found.to_numpy().argmax(axis=1)
    if sample:
        table, what = sample.filled(by_label, predicted, positive, has_ids=has_ids)
        how = f"{what} from {how}"
    else:
        classes = pd.Series(by_label.columns[predicted], by_label.index)
        decisions = _decision_columns(blend, by_label) if blend else {}
        if _ANSWERED in decisions:
            classes = classes.where(decisions[_ANSWERED], "")
        if blend and blend._has_rule and not top_class:
            decisions = {"prediction": classes.to_numpy()} | decisions
        values = classes.to_frame(top_class) if top_class else probabilities
        table, how = _output_table(values, decisions), f"from {how}"
    with replacing(out) as draft:
        if sample:  # A scoring program will match the sample's text, so it is copied exactly.
            table.to_csv(draft, index=False)
        else:
            write_csv(table, draft)

    first = table.iloc[:_SHOWN_ROWS, : 1 + _SHOWN_COLUMNS].map(
        lambda x: f"{x:.4f}" if isinstance(x, float) else x
    )
    print_table(first.set_index(first.columns[0]))
    say(
        f"Wrote {out}: {len(table):,} rows and {table.shape[1]:,} columns, {how} on split "
        f"{found.attrs['split']}."
    )
    if blend and sample and (blend.sets or blend.abstention):
        warn("The sample has no column for the recipe's sets or refusals. Leave out --like to write them.")
    elif blend and (guarantees := display.guarantees(blend)):
        say(" ".join(guarantees))
    if not has_ids and not sample:
        say("The predictions have no ids, so the rows are numbered from 0.")
    _warn_of_formulas(table, is_escaped=not sample)


def _warn_of_formulas(table: pd.DataFrame, *, is_escaped: bool) -> None:
    """Point out any text in the table that a spreadsheet would run as a formula."""
    texts = [*table.columns, *table.select_dtypes(exclude="number").to_numpy().ravel()]
    if not (formulas := listing(dict.fromkeys(filter(looks_like_formula, texts)), most=3)):
        return
    if is_escaped:
        warn(
            f"A spreadsheet would run {formulas}, so each is written after an apostrophe. For a submission, "
            "pass --like, which copies the sample's ids exactly."
        )
    else:
        say(f"A spreadsheet would take {formulas} for a formula, so do not open the file in one.")


def _probabilities(
    source: InputOptions, recipe: ed.Recipe | None, pooling: str | None
) -> tuple[xr.DataArray, list[str] | None, PositiveClass, str]:
    """Return the probabilities, the class labels, the positive class and a description of the blend."""
    if recipe is None:
        split, store = _only_split(source), _as_read(source).open()
        found = ed.predict(store, **given(pooling=pooling, split=split))
        n_models = len(store.models)
        models = (
            f"the {counted(n_models, 'picked model')}" if source.picks_models else f"all {n_models:,} models"
        )
        how = f"{found.attrs['pooling']} pooling of {models}"
        return found, class_labels(store), positive_class_of(store), how
    found = recipe_probabilities(_as_read(source), recipe)
    labels = recipe.labels if found["class"].to_numpy().tolist() == recipe.classes else None
    positive = PositiveClass(recipe._positive_or_second, recipe.positive_source)
    return found, labels, positive, f"the recipe's {counted(len(recipe.members), 'model')}"


def recipe_probabilities(source: InputOptions, recipe: ed.Recipe) -> xr.DataArray:
    """Apply a recipe to one split of a store, or to its members' files."""
    split = _only_split(source)
    if source.picks_models:
        kept = source.open().models.index
        if lacking := [name for name in recipe.members if name not in kept]:
            raise ValueError(
                f"The recipe needs {listing(lacking)}, which the picked models do not include. A recipe "
                "names its own models, so leave out --only and --where."
            )
    if source.is_store():
        return recipe.predict_proba(source.open(), split=split)
    return labelled.of_files(recipe, source.paths, split or "test", source.reading.options())


def _only_split(source: InputOptions) -> str | None:
    if len(source.splits or []) > 1:
        raise ValueError("This command reads one table of predictions. Give one --split.")
    return next(iter(source.splits or []), None)


def _as_read(source: InputOptions) -> InputOptions:
    """Leave out the options that, for a store, describe the output and not the input."""
    if not source.is_store():
        return source
    return replace(source, reading=replace(source.reading, id_column=None, positive_class=None))


def _id_name(source: InputOptions, found: xr.DataArray) -> str:
    """Choose the heading for the ids. --id-column renames them in a store, but locates them in files."""
    column = source.reading.id_column
    asked = None if column is None or re.fullmatch(r"-?\d+", column) else column
    own = found["example"].attrs.get(ID_NAME)
    return (asked or own if source.is_store() else own or asked) or "id"


def _decision_columns(recipe: ed.Recipe, probabilities: pd.DataFrame) -> dict[str, Any]:
    """Return the columns that a recipe's prediction sets and abstention add to the table."""
    values, classes = probabilities.to_numpy(), probabilities.columns.to_numpy()
    columns: dict[str, Any] = {}
    if recipe.sets:
        sets = recipe._in_sets(values)
        columns["prediction_set"] = [
            json.dumps(classes[held][np.argsort(-row[held], kind="stable")].tolist(), ensure_ascii=False)
            for row, held in zip(values, sets, strict=True)
        ]
        columns["set_size"] = sets.sum(axis=1)
    if recipe.abstention:
        columns[_ANSWERED] = recipe._answered(values)
    return columns


def _output_table(values: pd.DataFrame, decisions: dict[str, Any]) -> pd.DataFrame:
    """Join the ids, the predictions and the decisions, refusing duplicate headings."""
    if taken := [name for name in decisions if name in values.columns]:
        raise ValueError(
            f"The recipe's thresholds need the name {taken[0]!r} for a column of their own. Write the "
            "predicted class under another name, with --top-class."
        )
    values = values.assign(**decisions)
    if values.index.name in values.columns:
        raise ValueError(
            f"Two columns would be named {values.index.name!r}. Choose another name with --top-class or, for "
            "the ids of a store, --id-column."
        )
    return values.reset_index()
