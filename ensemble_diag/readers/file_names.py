"""Finding users' files, and reading model names and meta out of their paths."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.records import FOLDS, ID_NAME, ExampleColumn, PathLike, Predictions
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.conversion import as_matrix, checked_values
from ensemble_diag.scores.detection import are_probabilities, surely_probabilities

_FOLD_WORDS = "k?fold|cv"
_NUMBERED_FOLD = re.compile(r"(?:fold|(?<![a-z])cv)[-_. =]?(\d+)", re.IGNORECASE)
_SPLIT_WORDS = "oof|val|valid|validation|test|sub|submission"
_SEPARATORS = "-_. /"
_FIELD, _FOLD = "\0", "\1"  # stand for fields' values while a name is trimmed


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Paths in the order given, and each glob's matches in natural order (seed2 before seed10)."""
    found = []
    for given in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(given, str | os.PathLike):
            raise ValueError(
                f"Expected a path or a glob, not a {type(given).__name__}. Arrays go to from_arrays or add."
            )
        path = Path(given).expanduser()
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not matches:
            raise ValueError(f"No file matches {str(given)!r}. Relative paths start from {Path.cwd()}.")
        found += [Path(match) for match in sorted(matches, key=_natural_order)]
    return found


def _natural_order(text: str) -> list[Any]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", text))]


def stem(path: Path) -> str:
    """A folder's whole name, or a file's without its suffix, which may be double as in .csv.gz."""
    if path.is_dir():
        return path.resolve().name if path.name in ("", "..") else path.name
    return Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name, flags=re.IGNORECASE)).stem


@dataclass(frozen=True)
class ModelFiles:
    """The file of a model, or its file for each fold."""

    name: str
    meta: dict[str, Any]
    files: dict[str, Path]  # by fold; under "" if there are no folds


@dataclass(frozen=True)
class Naming:
    """Each field is the option of `add_files` with that name."""

    pattern: str | None = None
    models: Any = None
    join: str | None = None
    average: str | None = None

    def __post_init__(self) -> None:
        if self.join is not None and self.average is not None:
            raise ValueError(
                f"{option('join')} is for files with different rows, and {option('average')} for files with "
                "the same. Give one."
            )
        field = self.fold_field
        if field is not None and (not isinstance(field, str) or not field.isidentifier() or field == "model"):
            raise ValueError(
                f"{option(self.option)} names the field in which files differ, such as 'fold', not {field!r}."
            )
        if field and self.pattern is not None and f"{{{field}}}" not in self.pattern:
            raise ValueError(
                f"{option(self.option, field)} names a field that the pattern {self.pattern!r} lacks. "
                f"Put it in, as in '{{model}}_{field}{{{field}}}'."
            )

    @property
    def fold_field(self) -> str | None:
        return self.average if self.join is None else self.join

    @property
    def option(self) -> str:
        return "average" if self.join is None else "join"

    def matches(self, file: Path) -> bool:
        return self.pattern is None or _match(file, self.pattern)[1] is not None

    def sources(self, files: list[Path]) -> list[ModelFiles]:
        """The files by model, with the meta that the pattern finds in their paths."""
        # Files that all have one name, such as scores.npy, are told apart by their folders.
        alike = len(files) > 1 and len({file.name for file in files}) == 1
        named = [self._read_name(file, alike) for file in files]
        rows = [row for _, row, _ in named]
        columns = {
            column: typed_fields([row[column] for row in rows]) for column in (rows[0] if rows else ())
        }
        sources: dict[object, ModelFiles] = {}
        for at, (file, (name, row, fold)) in enumerate(zip(files, named, strict=True)):
            meta = {column: values[at] for column, values in columns.items()}
            source = sources.setdefault(
                (name, *row.values()) if self.fold_field else at, ModelFiles(name, meta, {})
            )
            if fold in source.files:
                raise ValueError(
                    f"The files {listing([source.files[fold], file])} are both fold {fold} of {name!r}. "
                    f"Leave one out, or tell them apart with {{model}} in {option('pattern')}."
                )
            source.files[fold] = file
        return [ModelFiles(each.name, each.meta, _by_fold(each.files)) for each in sources.values()]

    def _read_name(self, file: Path, by_folder: bool) -> tuple[str, dict[str, str], str]:
        """The model's name, its meta as text, and the fold."""
        field = self.fold_field
        if self.pattern is not None:
            text, match = _match(file, self.pattern)
        else:
            text = stem(file.absolute().parent if by_folder else file)
            match = re.search(rf"{field}[-_. =]?(?P<{field}>\d+)" if field else "", text, re.IGNORECASE)
        if match is None and self.pattern is None:
            raise ValueError(
                f"The name of {file} has no numbered {field}. Say where it is, as in "
                f"{option('pattern', '{model}_{' + str(field) + '}')}."
            )
        if match is None:
            raise ValueError(
                f"The pattern {self.pattern!r} does not match {text!r}, from the file {file}. "
                "Change the pattern, or leave the file out."
            )
        row = match.groupdict()
        if field is None:
            return row.pop("model", text), row, ""
        rest = _name_of_folds(text, match, field, self.pattern or "") or stem(file.absolute().parent)
        fold = row.pop(field)
        return row.pop("model", rest), row, fold


def _name_of_folds(text: str, match: re.Match[str], field: str, pattern: str) -> str:
    """A file's name less its fold and what tells its split, so that out-of-fold and test files meet."""
    values = [value for name, value in match.groupdict().items() if name != field]
    for name in reversed(match.groupdict()):
        text = text[: match.start(name)] + (_FOLD if name == field else _FIELD) + text[match.end(name) :]
    text = re.sub(rf"(?i)(^|[-_. /]+)({_FOLD_WORDS}|f|{field})?[-_. =]*{_FOLD}|{_FOLD}", "", text)
    prefix = text.partition(_FIELD)[0]
    # A number is no name without the words before it, and a * may be all that tells two models apart.
    is_word = bool(values) and isinstance(typed_fields(values[:1])[0], str)
    if is_word and prefix.endswith(tuple(_SEPARATORS)) and "*" not in pattern:
        text = text.removeprefix(prefix)
    text = re.sub(rf"(?i)(^|[-_. /]+)({_SPLIT_WORDS})(?=[-_. /]|$)", "", text).strip(_SEPARATORS)
    first, *others = text.split(_FIELD)
    return first + "".join(value + after for value, after in zip(values, others, strict=True))


def look_like_folds(files: list[Path], pattern: str | None) -> list[Path]:
    """Some files whose paths differ only in the number of a fold, if there are any."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        path = str(file.absolute())
        if pattern and (match := _match(file, pattern)[1]) and "fold" in match.groupdict():
            path = str(file.absolute().parent) if "/" not in pattern else ""
            path += repr({key: value for key, value in match.groupdict().items() if key != "fold"})
        groups.setdefault(_NUMBERED_FOLD.sub("", path), []).append(file)
    return next((group for group in groups.values() if len(set(group)) > 1), [])


def _by_fold(files: dict[str, Path]) -> dict[str, Path]:
    return {fold: files[fold] for fold in sorted(files, key=_natural_order)}


def _match(file: Path, pattern: str) -> tuple[str, re.Match[str] | None]:
    """The end of the path that the pattern is for, without its suffix, and what the pattern finds in it."""
    folders = file.absolute().parent.parts[::-1][: pattern.count("/")][::-1]
    name = "/".join([*folders, stem(file)])
    suffix = file.name.removeprefix(stem(file))
    return name, _expression(pattern).fullmatch(name + suffix if pattern.endswith(suffix) else name)


def _expression(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"\{([^{}]*)\}", pattern)
    parts[::2] = [re.escape(text).replace(r"\*", "[^/]*") for text in parts[::2]]
    fields = parts[1::2]
    if not all(field.isidentifier() for field in fields) or len(set(fields)) < len(fields):
        raise ValueError(
            f"Each field of the pattern {pattern!r} needs a plain name of its own, "
            "as in '{loss}-seed{seed}'."
        )
    parts[1::2] = [f"(?P<{field}>[^/]+?)" for field in fields]
    return re.compile("".join(parts))


def typed_fields(texts: list[str]) -> list[Any]:
    """A column as integers or floats if all of it reads so, or else as text."""
    if all(re.fullmatch(r"[-+.\deE]+", text) for text in texts):  # Python also reads "nan" and "1_0"
        for number in (int, float):
            with suppress(ValueError):
                return [number(text) for text in texts]
    return texts


# Files that each hold one fold of a model's predictions.


def fold_advice(files: list[Path], naming: Naming) -> str:
    """What to do about files that look like folds and were not said to be. Empty if none do."""
    alike = [] if naming.fold_field else look_like_folds(files, naming.pattern)
    if not alike:
        return ""
    field = "" if naming.pattern is None or "{fold}" in naming.pattern else " and put {fold} in the pattern"
    return (
        f"The files {listing(alike, most=3)} look like folds. If each holds its own fold's rows, pass "
        f"{option('join', 'fold')}{field}; if all hold the same rows, {option('average', 'fold')}. To keep "
        f"them as separate models, name them with {option('models')}."
    )


def missing_folds(sources: list[ModelFiles], naming: Naming) -> str:
    """A sentence on the first model that lacks a fold of another's. Empty if none does."""
    folds = list(dict.fromkeys(fold for source in sources for fold in source.files))
    for source in sources:
        if missing := [fold for fold in folds if fold not in source.files]:
            return f"{source.name!r} has no file for {naming.fold_field} {listing(missing)}, as others do."
    return ""


def joined(by_fold: dict[str, Predictions]) -> Predictions:
    """The folds' rows end to end."""
    parts, first = list(by_fold.values()), next(iter(by_fold.values()))
    files = [part.provenance["source"] for part in parts]
    scores = [_in_order_of(first, part) for part in parts]
    sure = [surely_probabilities(values) for values in scores]
    other = [are_probabilities(values).mean() < 0.5 for values in scores]
    if any(sure) and any(other):
        raise ValueError(
            f"{files[sure.index(True)]} holds probabilities, but {files[other.index(True)]} does not. "
            "Save every fold alike."
        )
    return replace(
        first,
        scores=np.concatenate(scores),
        labels=_end_to_end([part.labels for part in parts], scores, files, "labels"),
        example_ids=_ids(parts, scores, files),
        column_name=_heading(by_fold),
        predicted=None
        if any(part.predicted is None for part in parts)
        else np.concatenate([part.predicted for part in parts]),
        part=replace(first.part, rows=None),
        descriptions=_descriptions(parts, scores, files),
        provenance=first.provenance | {FOLDS: dict(zip(by_fold, map(len, scores), strict=True))},
    )


def _in_order_of(first: Predictions, part: Predictions) -> np.ndarray:
    """A fold's scores, with the columns of the first fold."""
    file = part.provenance["source"]
    values = checked_values(as_matrix(part.scores, file)[None], [file])[0]
    own, wanted = (pd.Index(_class_names(each)) for each in (part, first))
    if own.equals(wanted):
        return values
    # A label that is a number counts the columns from the left, so it would not survive a new order.
    by_name = part.labels is None or np.isin(np.asarray(part.labels).astype(str), own).all()
    if own.is_unique and sorted(own) == sorted(wanted) and by_name:
        return values[:, own.get_indexer(wanted)]
    raise ValueError(
        f"{file} has the columns {listing(own)}, but {first.provenance['source']} has {listing(wanted)}. "
        "Give every fold the same columns, with zeros for a class that its model never saw."
    )


def _class_names(part: Predictions) -> np.ndarray:
    shape = np.shape(part.scores)
    names = np.arange(shape[1] if len(shape) > 1 else 1) if part.classes is None else part.classes
    return as_array(names, "The class names").astype(str)


def _heading(by_fold: dict[str, Predictions]) -> str | None:
    """That of a lone column. Headings that number the folds, as in pred_0 and pred_1, name no class."""
    headings = {fold: part.column_name for fold, part in by_fold.items()}
    if len(set(headings.values())) == 1:
        return next(iter(headings.values()))
    if len({str(heading).replace(fold, "") for fold, heading in headings.items()}) > 1:
        raise ValueError(
            f"The folds head their one column of scores {listing(dict.fromkeys(headings.values()))}, which "
            "could be for different classes. Give every fold the same heading."
        )
    return None


def _end_to_end(columns: list[Any], scores: list[np.ndarray], files: list[str], what: str) -> Any:
    if all(column is None for column in columns):
        return None
    for column, values, file in zip(columns, scores, files, strict=True):
        if column is None or len(column) != len(values):
            raise ValueError(
                f"{file} has {len(values):,} rows and {0 if column is None else len(column):,} {what}. "
                f"Save {what} for every row of every fold, or for none."
            )
    arrays = [as_array(column, f"The {what} of {file}") for column, file in zip(columns, files, strict=True)]
    as_text = any(array.dtype.kind == "U" for array in arrays)
    return np.concatenate([array.astype(str) if as_text else array for array in arrays])


def _descriptions(
    parts: list[Predictions], scores: list[np.ndarray], files: list[str]
) -> tuple[ExampleColumn, ...]:
    by_name = [{(each.role, each.heading.lower()): each for each in part.descriptions} for part in parts]
    whole = []
    for name, first in {name: each for own in by_name[::-1] for name, each in own.items()}.items():
        for own, values, file in zip(by_name, scores, files, strict=True):
            if name not in own or len(own[name].cells) != len(values):
                raise ValueError(
                    f"{file} does not have a {first.heading!r} for each of its {len(values):,} rows. Save "
                    "one for every row of every fold."
                )
        cells = pd.concat([own[name].cells for own in by_name], ignore_index=True)
        whole.append(replace(first, cells=cells, file=f"{files[0]} and its other folds"))
    return tuple(whole)


def _ids(parts: list[Predictions], scores: list[np.ndarray], files: list[str]) -> Any:
    ids = _end_to_end([part.example_ids for part in parts], scores, files, "ids")
    if ids is None or (index := pd.Index(ids)).is_unique:
        return ids
    counting = np.array_equal(ids, np.concatenate([np.arange(len(values)) for values in scores]))
    if counting and ID_NAME not in parts[0].provenance:
        return None  # pandas' own index, which starts again in each file
    repeated = listing(index[index.duplicated()].unique(), most=3)
    if (index.value_counts() == len(parts)).all():
        advice = (
            f"If each is a fold's model on the same rows, use {option('average')} in place of "
            f"{option('join')}."
        )
    else:
        advice = (
            "Out of fold, each example is in one file. For repeated cross-validation, join each repeat alone."
        )
    numbered = (
        f" If the ids only number each file's rows, ignore them with {option('id_column', '')}."
        if counting
        else ""
    )
    raise ValueError(f"The folds {listing(files, most=3)} repeat the ids {repeated}. {advice}{numbered}")
