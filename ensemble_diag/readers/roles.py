"""Give every column of a table a role: scores, label, id, key, example column or ignored.

An option assigns a role, and otherwise the heading does (see `layout.HEADINGS`). The columns that are left
are the scores, unless their values cast doubt on that.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.readers.example_columns import as_columns, of_table, rows_of
from ensemble_diag.readers.layout import (
    LABEL_NAMES,
    MODEL_KEYS,
    SCORE_NAMES,
    SPLIT_NAMES,
    FileLayout,
    describing_options,
    listed_columns,
    plain,
    role_of,
)
from ensemble_diag.readers.tables import Table, id_name, look_computed, only, ranges
from ensemble_diag.records import (
    COLUMN_ROLES,
    COUNTING_HEADER,
    MODEL_KEY,
    SPLIT_KEY,
    ExampleColumn,
    Predictions,
    Provenance,
    TablePart,
)
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.scores.conversion import SLACK
from ensemble_diag.scores.detection import ENOUGH_ROWS
from ensemble_diag.validation.alignment import OtherRowsError
from ensemble_diag.validation.labels import category_order
from ensemble_diag.validation.meta import RESERVED, check_limits

_ROWS_FOR_ROLES = 100_000  # An even sample of this many rows shows which columns sum to 1.
_ESTIMATE = re.compile(r"(^|_)(pred(s|icted|ictions?)?|oof|y_?hat|outputs?)(_|$)")
_NUMBERED = re.compile(r"(\D*?)(-?\d{1,18})")
_PREFIX = re.compile(
    rf"\.?({'|'.join(SCORE_NAMES)}|log_prob|probability|score|pred|p)([_ .:]+(?=.)|(?=\d+$))", re.IGNORECASE
)


def table_predictions(
    frame: pd.DataFrame, where: str, layout: FileLayout, n_columns: int | None = None
) -> list[Predictions]:
    """Read a table, with a part for each model and split. `n_columns` is the number of scores, if known."""
    table = whole = Table(with_keys_as_columns(frame, layout), where)
    named = {table.position(column) for column in layout.named_columns if column != ""}
    split = split_key(table, layout, [at for at in range(len(table.names)) if at not in named])
    rows = np.arange(len(frame))
    if split is not None and layout.split is not None:  # other splits' rows may lack scores
        rows = rows_of_split(key_of(table, split, SPLIT_KEY), layout.split)
        table = table.of_rows(rows, f"The split {layout.split!r} of {where}")
    descriptions, described = of_table(table, layout)
    roles = _ColumnRoles.of(table, layout, named, split, described, n_columns)
    keys = [key_of(table, at, SPLIT_KEY if at == split else MODEL_KEY) for at in roles.keys]
    ids = None if layout.id_column == "" else table.ids(roles.id)
    provenance: Provenance = {COLUMN_ROLES: roles.shown(table), **id_name(ids)}
    found = Predictions(
        None, None, example_ids=ids, descriptions=(*descriptions, *keys), provenance=provenance
    )
    found = _with_scores(found, table, roles.scores)
    if predicted := [at for at in table.with_role("predicted") if at in roles.ignored]:
        found = replace(found, predicted=table.cells(predicted[0]).to_numpy())
    unlabelled = (
        np.ones(len(rows), bool) if roles.label is None else table.unlabelled_rows(roles.label, split)
    )
    if roles.label is not None and not unlabelled.all():
        if layout.model_column is None and all(key.role == SPLIT_KEY for key in keys):
            check_not_stacked(table, [*roles.ignored, *roles.described], roles.label)
        labels, categories = table.filled(roles.label, unlabelled), category_order(table.cells(roles.label))
        found = replace(found, labels=labels, categories=categories)
        found.provenance["labels_from"] = table.show([roles.label])
    if not keys:
        return [found]
    are_row_numbers = layout.id_column is None and (roles.id is None or table.roles[roles.id] == "row number")
    if ids is not None and are_row_numbers and keys[0].role == MODEL_KEY and ids.is_unique:
        order = ids.argsort()  # They number the stacked rows, and not the examples.
        found, rows, unlabelled = (
            replace(select_rows(found, order), example_ids=None),
            rows[order],
            unlabelled[order],
        )
    return [
        replace(
            each,
            labels=None if unlabelled[each.part.rows].all() else each.labels,
            part=replace(each.part, rows=rows[each.part.rows], n_table_rows=len(whole.frame)),
        )
        for each in pivoted(found, layout.split)
    ]


def column_models(table: Predictions) -> list[Predictions]:
    """Make a model of each column of scores, as `axes="example,model"` asks."""
    headings = [
        str(name) for name in (range(table.scores.shape[1]) if table.classes is None else table.classes)
    ]
    headings = [table.column_name] if table.column_name else headings
    names_itself = not all(map(str.isdigit, headings))
    shared = replace(
        table,
        classes=None,
        column_name=None,
        predicted=None,
        provenance=table.provenance | {COUNTING_HEADER: False},
    )
    names = ["-".join(filter(None, (heading, table.part.name))) for heading in headings]
    return [
        replace(
            shared, scores=table.scores[:, at], part=replace(table.part, name=name, names_itself=names_itself)
        )
        for at, name in enumerate(names)
    ]


def _with_scores(found: Predictions, table: Table, columns: list[int]) -> Predictions:
    if len(columns) == 1 and (lists := table.lists(columns[0])):
        return replace(found, scores=np.array(lists) if len(set(map(len, lists))) == 1 else lists)
    found = replace(found, scores=table.matrix(columns))
    _check_no_totals(found.scores, table.where)
    return _with_header(found, [table.names[at] for at in columns]) if table.has_header else found


@dataclass(frozen=True)
class _ColumnRoles:
    """The positions of the columns in each role."""

    scores: list[int]
    label: int | None
    id: int | None
    keys: list[int]  # those of the models, and then that of the split
    described: list[int]
    ignored: list[int]

    @classmethod
    def of(
        cls,
        table: Table,
        layout: FileLayout,
        named: set[int],
        split: int | None,
        described: set[int],
        n_columns: int | None,
    ) -> "_ColumnRoles":
        scores = [] if layout.score_columns is None else table.positions(layout.score_columns)
        if both := [at for at in scores if at in named]:
            raise ValueError(
                f"{option('score_columns')} takes in {table.show(both)} of {table.where}, which has another "
                "role. Give each column one role."
            )
        taken = {*scores, *named}
        label_like = [at for at in table.label_columns() if at not in taken]
        label = _chosen(table, layout.label_column, label_like, "labels", "label_column")
        free = [at for at in range(len(table.names)) if at not in {*taken, *label_like}]
        keys = model_keys(table, layout, free) + ([] if split is None else [split])

        taken -= described.intersection(table.id_columns()[0])  # "id" is still the ids
        id_like = [[at for at in rank if at not in {*taken, *keys}] for rank in table.id_columns()]
        first = [0] if 0 in free and 0 not in keys and _starts_with_ids(table) else []
        likeliest = next(filter(None, id_like), first)
        id_at = _chosen(table, layout.id_column, likeliest, "example ids", "id_column")

        bookkeeping = table.with_role("predicted", *MODEL_KEYS, "split", "fold", "ignored")
        known = {*likeliest, *keys, *bookkeeping}.union(*id_like)
        spare = [at for at in free if at not in known]
        if not scores and n_columns:
            scores = _expected_columns(table, layout, spare, n_columns)
            label = None if label in scores else label
        scores = scores or _score_columns(table, spare, of_models="model" in layout.axis_names)
        used = {*scores, label, id_at, *keys, *described}
        ignored = [at for at in range(len(table.names)) if at not in used]
        return cls(scores, label, id_at, keys, sorted(described), ignored)

    def shown(self, table: Table) -> dict[str, str]:
        by_role: dict[str, list[Any]] = {
            "scores": self.scores,
            "label": [self.label],
            "id": [self.id],
            "keys": self.keys,
        }
        by_role |= {"example columns": self.described, "ignored": self.ignored}
        return {role: table.show(found) for role, found in by_role.items() if found and None not in found}


def _chosen(table: Table, given: str | int | None, likely: list[int], what: str, name: str) -> int | None:
    if given is not None:
        return None if given == "" else table.position(given)
    return only(likely, f"The {what} of {table.where}", table.show(likely), f"Choose with {option(name)}.")


def _starts_with_ids(table: Table) -> bool:
    cells = table.cells(0)
    if not isinstance(cells.iloc[0], str) or table.lists(0, rows=1):
        return False
    if table.numeric[0]:  # no score is written 007
        return bool(cells.is_unique and cells.str.isdigit().all() and cells.str.match(r"0\d").any())
    return bool(cells.is_unique and not cells.str.fullmatch(r"\W*\d*[.,]\d+(e.?\d+)?\W*", case=False).any())


def _expected_columns(table: Table, layout: FileLayout, spare: list[int], n_columns: int) -> list[int]:
    """The scores, where their number settles it. In a few rows they may all be whole, as 0.0 is."""
    if len(spare) < n_columns:  # then a "target" or "pred" of 0.0 was taken for a class
        roles = ["predicted", "label"] if layout.label_column is None else ["predicted"]
        spare = sorted({*spare, *filter(table.has_decimals, table.with_role(*roles))})
    if len(spare) != n_columns or not table.numeric[spare].all():
        return []
    whole = ~table.fractional[spare]
    return spare if whole.all() or (whole.any() and len(table.frame) < ENOUGH_ROWS) else []


def _score_columns(table: Table, spare: list[int], *, of_models: bool) -> list[int]:
    """The columns left over, if there is no doubt that all of them are scores."""
    if lists := [at for at in spare if not table.numeric[at] and table.lists(at, rows=1)]:
        ranks = (["logits"], SCORE_NAMES, table.plain)
        lists = next(filter(None, ([at for at in lists if table.plain[at] in names] for names in ranks)))
        only(
            lists,
            f"The scores of {table.where}",
            table.show(lists),
            f"Choose with {option('score_columns')}.",
        )
        return lists
    values, roles = table.matrix(spare), np.array(table.roles, dtype=object)[spare]
    masked = (values == values[0]).all(axis=0) & (values[0] <= -1e4)
    whole, summary = ~table.fractional[spare] & ~masked, roles == "summary"
    if len(spare) == 1 and table.with_role("predicted") and re.search("conf|prob", table.plain[spare[0]]):
        return spare  # The check against the data tells whether it is the top class's confidence.
    if of_models and not whole.all():
        whole &= ~np.isin(values, (0, 1)).all(axis=0)  # a tree is sure of every row
    shares, dispensable = _shares(values[:: len(values) // _ROWS_FOR_ROLES + 1])
    suspect = dispensable & (whole | summary)
    if len(values) < ENOUGH_ROWS:  # so few rows may all give a class 0.0
        suspect[suspect] = [
            table.roles[at] == "summary" or not table.has_decimals(at) for at in np.compress(suspect, spare)
        ]
    if shares and ((table.has_header and not suspect.any()) or (whole.all() and values.max() == 1)):
        return spare
    if whole.all():
        advice = (
            f"pass {option('score_columns', ranges(spare))}"
            if spare
            else f"name them with {option('score_columns')}"
        )
        raise ValueError(
            f"{table.where} has no column of fractions, so it seems to hold no scores. Pass a file of true "
            f"classes as {option('labels')}. If whole numbers are the scores, {advice}; votes also need "
            f"{option('kind', 'probs')}. Name any ids with {option('id_column')}."
        )
    _check_task(table, spare, values[:, whole])
    prefixes = np.array([_prefix(table.names[at]) for at in spare])
    doubts = {
        "only whole numbers": whole,
        "a name that is not like a class's": summary | (roles == "id") & ~look_computed(values),
        "only a few distinct values": _settings(values),
        "another kind of name": prefixes != next(filter(None, prefixes), ""),
        "numbers beside probabilities": dispensable & (len(spare) > 2 and not shares),
        "numbers beside log-probabilities": _beside_log_probabilities(values),
    }
    for reason, odd in doubts.items():
        if odd.any():
            raise ValueError(
                f"It is not clear which columns of {table.where} are scores: it has {reason} in "
                f"{table.show(np.compress(odd, spare).tolist())}. Name the scores, as in "
                f"{option('score_columns', ranges(np.compress(~odd | odd.all(), spare).tolist()))} (counted "
                f"from 0; {ranges(spare)!r} if all are), any labels with {option('label_column')}, and any "
                f"ids with {option('id_column')}. {describing_options()}"
            )
    if not any(prefixes) and (odd := _out_of_place(table, spare)):
        likely = ranges(sorted(set(spare) - set(odd)))
        warn(
            f"{table.where} has columns of scores, and {table.show(odd)} beside them. All were taken for "
            "classes. If that is wrong, leave the others out (for files, with "
            f"{option('score_columns', likely)}, or {option('id_column')} for ids); regression is not "
            f"supported. {describing_options()}"
        )
    return spare


def _shares(values: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the rows are probabilities or percentages, and which columns they are so without."""
    bounded = values.clip(-1e6, 1e6)
    totals = bounded.sum(axis=1, keepdims=True)
    for total in (1, 100, 255):
        miss, miss_without = _miss(totals / total)[0], _miss((totals - bounded) / total)
        # A column of small numbers moves a sum of 100 only a little, but rounding moves it less.
        intrudes = total > 1 and miss > 2 * miss_without.min(initial=1) + 1e-6
        shares = miss <= SLACK and bounded.min() >= -SLACK * total and not intrudes
        if shares or (miss_without <= SLACK).any():
            return bool(shares), miss_without <= (min(SLACK, miss / 2) if intrudes else SLACK)
    return False, np.zeros(values.shape[1], dtype=bool)


def _beside_log_probabilities(values: np.ndarray) -> np.ndarray:
    """Which columns keep the others from being log-probabilities. A few rows could be so by chance."""
    shares = np.exp(np.minimum(values, 1))  # anything above 0 is too much already
    totals = shares.sum(axis=1, keepdims=True)
    return (
        (_miss(totals - shares) <= SLACK)
        & (len(values) >= 10 and values.shape[1] > 2)
        & (_miss(totals) > SLACK)
    )


def _settings(values: np.ndarray) -> np.ndarray:
    """Mark the columns with few values, such as a learning rate, among columns that hardly ever repeat."""
    sample = np.sort(values[:: len(values) // 1000 + 1], axis=0)
    counts = 1 + (sample[1:] != sample[:-1]).sum(axis=0)
    is_rare_class = sample[-1] <= sample[0, counts.argmax()]  # It is masked, or floored in every row.
    are_log_probabilities = _miss(np.exp(np.minimum(values[:1000], 1)).sum(axis=1)) <= SLACK
    are_varied = counts.max() > len(sample) / 10 and counts.max() >= ENOUGH_ROWS and not are_log_probabilities
    return (counts <= min(counts.max() / 20, 20)) & np.isfinite(sample[0]) & ~is_rare_class & are_varied


def _miss(totals: np.ndarray) -> np.ndarray:
    return np.abs(totals - 1).max(axis=0)


def _out_of_place(table: Table, spare: list[int]) -> list[int]:
    """Columns that may be classes, but hardly are: "age" beside class_0 to class_9, or a lone "target"."""
    stems = {at: match[1] for at in spare if (match := _NUMBERED.fullmatch(table.names[at]))}
    for stem, count in Counter(stems.values()).most_common(1):
        if 0 < len(odd := [at for at in spare if stems.get(at) != stem]) < count:
            return odd
    paired = len(spare) == 1 or table.named(("nontarget", "non_target", "n", "x")) or table.label_columns()
    return [] if paired else [at for at in table.named(LABEL_NAMES) if at in spare]


def _check_task(table: Table, spare: list[int], whole: np.ndarray) -> None:
    targets = [at for at in table.named(LABEL_NAMES) if at in spare]
    if targets and any(_ESTIMATE.search(table.plain[at]) for at in spare):
        task = f"regression: it has fractions in {table.show(targets)}, where true classes would be"
    elif (
        1 < whole.shape[1] == len(spare) / 2 and np.isin(whole, (0, 1)).all() and whole.sum(axis=1).max() > 1
    ):
        task = "a multi-label task: it has a column of 0 and 1 for each score, and rows with several 1s"
    else:
        return
    raise ValueError(
        f"{table.where} seems to be from {task}. That is not supported: each example needs one true class. "
        f"If it does hold the scores of classes, name them with {option('score_columns')}."
    )


def _check_no_totals(scores: np.ndarray, where: str) -> None:
    with np.errstate(all="ignore"):
        misses = np.abs(scores[:-1].sum(axis=0) / scores[-1] - 1)
    if len(scores) > 5 and misses.max() < 1e-5 and not is_whole(scores).all():
        raise ValueError(f"The last row of {where} holds the totals of the rows above it. Leave it out.")


def _prefix(name: str) -> str:
    return match[0] if (match := _PREFIX.match(name)) else ""


def _with_header(found: Predictions, names: list[str]) -> Predictions:
    """With the class names, if the header does more than count the columns."""
    if len(names) == 1:
        return replace(found, column_name=names[0])
    if len(prefixes := set(map(_prefix, names))) == 1:
        names = [name.removeprefix(*prefixes) for name in names]
    if names == list(map(str, range(len(names)))):
        return replace(found, provenance=found.provenance | {COUNTING_HEADER: True})
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({match[1] for match in numbered}) == 1:
        # A label of 2 means class_2 wherever its column stands, as after class_10 in a sorted header.
        order = np.argsort(
            [int(match[2].lstrip("-" if match[1] else "")) for match in numbered], kind="stable"
        )
        return replace(found, scores=found.scores[:, order], classes=[names[at] for at in order])
    return replace(found, classes=names)


# Long tables, in which key columns say which model or split each row belongs to.


def with_keys_as_columns(frame: pd.DataFrame, layout: FileLayout) -> pd.DataFrame:
    """Move the levels of the index that are keys into columns, after the others."""
    names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    named = (layout.split_column, *listed_columns(layout.model_column))
    levels = [name for name in names if role_of(name) in (*MODEL_KEYS, "split") or name in named]
    columns = {str(name): frame.index.get_level_values(name) for name in levels}
    return frame.assign(**columns).reset_index(levels, drop=True) if levels else frame


def split_key(table: Table, layout: FileLayout, free: list[int]) -> int | None:
    """Return the column that tells splits apart: one headed "split", or one of words such as "train"."""
    if layout.split_column is not None:
        return None if layout.split_column == "" else table.position(layout.split_column)
    headed = [at for at in table.with_role("split") if at in free]
    texts = (at for at in free if not table.numeric[at] and not table.roles[at] and not table.holds_lists(at))
    worded = (at for at in texts if all(_is_split_name(each) for each in table.cells(at).unique()))
    found = [at for at in headed or worded if names_splits(table.cells(at), layout)]
    return only(
        found, f"The splits of {table.where}", table.show(found), f"Choose with {option('split_column')}."
    )


def names_splits(cells: pd.Series, layout: FileLayout) -> bool:
    """Return whether a split column is a key. One with a single value only names an unnamed split."""
    return cells.nunique(dropna=False) > 1 or (layout.split is None and _is_split_name(cells.iloc[0]))


def _split_name(key: ExampleColumn, value: object) -> str:
    """Return the name of the split that a value stands for. `is_test` gives "test" and "not_test"."""
    if flag := re.fullmatch(r"is_(\w+)", plain(key.heading)):
        return flag[1] if value else f"not_{flag[1]}"
    return str(value).lower() if _is_split_name(value) else str(value)


def _is_split_name(value: object) -> bool:
    return str(value).lower() in SPLIT_NAMES


def model_keys(table: Table, layout: FileLayout, free: list[int]) -> list[int]:
    """Return the columns that tell models apart, in the order in which they make up a name."""
    if layout.model_column is not None:
        return [table.position(column) for column in listed_columns(layout.model_column)]
    headed = [at for at in table.with_role(*MODEL_KEYS) if at in free and not table.holds_lists(at)]
    # A class may be called "run", and a tree's probabilities of it may all be 0.0 or 1.0.
    headed = [
        at for at in headed if not (table.has_decimals(at) and np.isin(table.values[:, at], (0, 1)).all())
    ]
    named_folds = [] if layout.fold_column in (None, "") else [table.position(str(layout.fold_column))]
    folds = (named_folds or table.with_role("fold"))[:1]
    # This leaves out a column that is constant, and one such as the best epoch of each fold.
    keys = [at for at in headed if not _is_determined(table, at, folds)]
    for at in reversed([at for at in keys if table.roles[at] in ("run", "epoch")]):
        if len(keys) > 1 and _is_determined(table, at, [*folds, *(key for key in keys if key != at)]):
            keys.remove(at)
    return [
        at
        for at in headed
        if at in keys or (keys and table.roles[at] == "model" and _is_determined(table, at, []))
    ]


def _is_determined(table: Table, at: int, others: list[int]) -> bool:
    """Return whether a column has one value within each combination of the values of other columns."""
    columns = [table.cells(each) for each in (at, *others)]
    return bool(_group_numbers(columns).max() == (_group_numbers(columns[1:]).max() if others else 0))


def _group_numbers(columns: list[pd.Series]) -> np.ndarray:
    """Number the combinations of values in the order of their first rows."""
    first, *others = (cells.cat.codes if cells.dtype == "category" else cells for cells in columns)
    numbers = pd.factorize(first, use_na_sentinel=False)[0]
    for cells in others:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    return numbers


def key_of(table: Table, at: int, role: str) -> ExampleColumn:
    table.check_filled(at)
    return ExampleColumn(
        role, table.names[at] if table.has_header else f"column_{at}", table.cells(at), table.where
    )


def keys_of_arrays(
    file: object, arrays: dict[str, Any], layout: FileLayout, n_rows: int
) -> tuple[ExampleColumn, ...]:
    """Return the keys among the named arrays of a file, which are read as the columns of a table."""
    named = (layout.split_column, *listed_columns(layout.model_column))
    described = [column for _, column in layout.describing]
    columns = {
        name: entry.read(str(file))
        for name, entry in arrays.items()
        if (role_of(name) in (*MODEL_KEYS, "split") or name in named)
        and name not in described
        and entry.shape == (n_rows,)
    }
    if not columns:
        return ()
    table = Table(pd.DataFrame(columns), str(file))
    free = list(range(len(columns)))
    keys = [key_of(table, at, MODEL_KEY) for at in model_keys(table, replace(layout, fold_column=None), free)]
    return (
        *keys,
        *([] if (at := split_key(table, layout, free)) is None else [key_of(table, at, SPLIT_KEY)]),
    )


def _split_names(key: ExampleColumn) -> pd.Series:
    """Return the name of each row's split."""
    codes, values = pd.factorize(key.cells)
    renumbered, names = pd.factorize(
        pd.Index([_split_name(key, each) for each in _typed(key, pd.Series(values))])
    )
    return pd.Series(pd.Categorical.from_codes(renumbered[codes], names))


def rows_of_split(key: ExampleColumn, split: str) -> np.ndarray:
    """Return the positions of the rows of one split, whose name may be in any letter case."""
    of_rows = _split_names(key)
    names = of_rows.cat.categories.tolist()
    matching = [name for name in names if name.lower() == split.lower()]
    if not matching:
        raise ValueError(
            f"{key.file} has no rows of the split {split!r}: its column {key.heading!r} has "
            f"{listing(names)}. Give one of those as {option('split')}, or leave that option out to read "
            f"them all. If the column holds folds, pass {option('fold_column', key.heading)}; to ignore it, "
            f"{option('split_column', '')}."
        )
    return np.flatnonzero(of_rows.isin(matching))


def _typed(key: ExampleColumn, cells: pd.Series) -> list[Any]:
    """Return a key's values as whole numbers, fractions, booleans or text."""
    values = as_columns(replace(key, role=None, cells=cells))[key.heading]
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)
    return list((values.astype(str) if values.dtype.kind == "M" else values).tolist())


def pivoted(whole: Predictions, split: str | None) -> list[Predictions]:
    """Cut predictions into a part for each model and split that their keys name.

    With `split`, only the rows of that split are kept.
    """
    keys = [each for each in whole.descriptions if each.role in (MODEL_KEY, SPLIT_KEY)]
    if not keys:
        return [whole]
    whole = replace(whole, descriptions=tuple(each for each in whole.descriptions if each not in keys))
    rows = np.arange(len(whole.scores))
    if split is not None and keys[-1].role == SPLIT_KEY:
        rows = rows_of_split(keys[-1], split)
        keys[-1] = replace(keys[-1], cells=pd.Series(pd.Categorical([split])).repeat(len(whole.scores)))
    elif keys[-1].role == SPLIT_KEY:
        keys[-1] = replace(keys[-1], cells=_split_names(keys[-1]))
    numbers = _group_numbers(
        [key.cells.iloc[rows] if len(rows) < len(key.cells) else key.cells for key in keys]
    )
    headings = listing(key.heading for key in keys)
    check_limits(f"With a model for each value of {headings}, {keys[0].file}", models=numbers.max() + 1)
    groups = np.split(rows[np.argsort(numbers, kind="stable")], np.cumsum(np.bincount(numbers))[:-1])
    values = [_typed(key, key.cells.iloc[[each[0] for each in groups]]) for key in keys]
    return [
        _part(whole, each, dict(zip(keys, own, strict=True)), split)
        for each, *own in zip(groups, *values, strict=True)
    ]


def _part(
    whole: Predictions, rows: np.ndarray, values: dict[ExampleColumn, Any], split: str | None
) -> Predictions:
    part = replace(whole.part, rows=rows, n_table_rows=len(whole.scores))
    of_model = {key.heading: value for key, value in values.items() if key.role == MODEL_KEY}
    if of_model:
        words = [
            f"{heading}{value}" if isinstance(value, Real) else value for heading, value in of_model.items()
        ]
        meta = {_meta_name(heading, of_model): value for heading, value in of_model.items()}
        names_itself = any(isinstance(value, str) for value in of_model.values())
        is_only_name = names_itself and len(of_model) == 1 and role_of(*of_model) in ("model", "run")
        part = replace(
            part, name="-".join(words), names_itself=names_itself, meta={} if is_only_name else meta
        )
    for key, value in values.items():
        if key.role == SPLIT_KEY:
            part = replace(part, split=split or str(value))
    return replace(select_rows(whole, rows), part=replace(part, keys=tuple(key.heading for key in values)))


def _meta_name(heading: str, headings: dict[str, Any]) -> str:
    """Return the meta column of a key. Results already use the name "model"."""
    if heading.lower() in RESERVED:
        return "method" if heading.lower() == "model" and "method" not in headings else f"{heading}_key"
    return "seed" if role_of(heading) == "seed" else heading


def select_rows(whole: Predictions, rows: np.ndarray) -> Predictions:
    """Return the predictions of some of the rows."""
    fields = {name: getattr(whole, name) for name in ("scores", "labels", "example_ids", "predicted")}
    taken = {name: take(values, rows) for name, values in fields.items() if values is not None}
    return replace(whole, descriptions=rows_of(whole.descriptions, rows), **taken)


def take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.iloc[rows]
    return values[rows] if hasattr(values, "shape") else [values[row] for row in rows.tolist()]


@contextmanager
def advice_on_keys(part: TablePart) -> Iterator[None]:
    """Add to an error about rows that do not match that the rows were told apart by keys."""
    try:
        yield
    except OtherRowsError as error:
        if not part.keys:
            raise
        raise OtherRowsError(
            f"{error} The rows of the table were divided by {listing(part.keys)}. If the keys are other "
            f"columns, name them with {option('model_column')} and {option('split_column')} ('' for none). "
            f"If the ids only number the rows of the table, pass {option('id_column', '')}."
        ) from None


def check_not_stacked(table: Table, ignored: list[int], label: int) -> None:
    """Refuse a table in which an ignored column separates copies of the same examples."""
    columns = {
        table.show([at]): table.cells(at)
        for at in ignored
        if not table.fractional[at] and not table.holds_lists(at)
    }
    if table.frame.index.nlevels > 1:
        columns["the first level of its index"] = table.frame.index.get_level_values(0).to_series()
    for shown, cells in columns.items():
        numbers = _group_numbers([cells])
        sizes = np.bincount(numbers)
        if len(sizes) == 1 or sizes.min() < max(sizes.max(), ENOUGH_ROWS):
            continue
        labels = _group_numbers([table.cells(label)])[np.argsort(numbers, kind="stable")].reshape(
            len(sizes), -1
        )
        first, n_classes = labels[0], labels.max() + 1
        # Stratified folds of sorted or alternating labels also match one another.
        is_irregular = (
            np.count_nonzero(np.diff(first)) > n_classes and (first[n_classes:] != first[:-n_classes]).any()
        )
        if is_irregular and (labels == first).all():
            raise ValueError(
                f"{table.where} has the same {len(first):,} labels, in the same order, for each value of "
                f"{shown}, so it seems to hold {len(sizes):,} models of the same examples. Name that column "
                f"with {option('model_column')}, or pass {option('model_column', '')} if every row is "
                "another example."
            )
