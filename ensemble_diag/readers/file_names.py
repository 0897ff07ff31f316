"""Find users' files, and read model names, meta and folds from their paths."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensemble_diag._messages import listing, option
from ensemble_diag.records import PathLike

_FOLD_WORDS = "k?fold|cv"
_NUMBERED_FOLD = re.compile(r"(?:fold|(?<![a-z])cv)[-_. =]?(\d+)", re.IGNORECASE)
_SPLIT_WORDS = "oof|val|valid|validation|test|sub|submission"
_SEPARATORS = "-_. /"
_FIELD, _FOLD = "\0", "\1"  # These stand for the fields' values while a name is trimmed.


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Expand paths and globs in the order given. Among a glob's matches, seed2 precedes seed10."""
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
    """Return a folder's name, or a file's name without its suffix, which may be double as in .csv.gz."""
    if path.is_dir():
        return path.resolve().name if path.name in ("", "..") else path.name
    return Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name, flags=re.IGNORECASE)).stem


@dataclass(frozen=True)
class ModelFiles:
    """The file of one model, or its file for each fold."""

    name: str
    meta: dict[str, Any]
    files: dict[str, Path]  # The key is the fold, or "" if there are no folds.


@dataclass(frozen=True)
class Naming:
    """The options that turn paths into model names and meta. Each field is an option of `add_files`."""

    pattern: str | None = None
    models: Any = None
    join: str | None = None
    average: str | None = None

    def __post_init__(self) -> None:
        if self.join is not None and self.average is not None:
            raise ValueError(
                f"{option('join')} is for files with different rows, and {option('average')} for files with "
                "the same rows. Give only one of the two."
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
        """Group the files by model, with the meta that the pattern finds in their paths."""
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
        """Return the model's name, its meta as text, and the fold of one file."""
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
        rest = _name_without_fold(text, match, field, self.pattern or "") or stem(file.absolute().parent)
        fold = row.pop(field)
        return row.pop("model", rest), row, fold


def _name_without_fold(text: str, match: re.Match[str], field: str, pattern: str) -> str:
    """Name a model after a file, without the fold and without words such as "oof" or "test".

    The out-of-fold and the test files of one model thus give the same name.
    """
    values = [value for name, value in match.groupdict().items() if name != field]
    for name in reversed(match.groupdict()):
        text = text[: match.start(name)] + (_FOLD if name == field else _FIELD) + text[match.end(name) :]
    text = re.sub(rf"(?i)(^|[-_. /]+)({_FOLD_WORDS}|f|{field})?[-_. =]*{_FOLD}|{_FOLD}", "", text)
    prefix = text.partition(_FIELD)[0]
    # Keep the prefix before a number, which alone is a poor name, and where a * may tell two models apart.
    is_word = bool(values) and isinstance(typed_fields(values[:1])[0], str)
    if is_word and prefix.endswith(tuple(_SEPARATORS)) and "*" not in pattern:
        text = text.removeprefix(prefix)
    text = re.sub(rf"(?i)(^|[-_. /]+)({_SPLIT_WORDS})(?=[-_. /]|$)", "", text).strip(_SEPARATORS)
    first, *others = text.split(_FIELD)
    return first + "".join(value + after for value, after in zip(values, others, strict=True))


def _by_fold(files: dict[str, Path]) -> dict[str, Path]:
    return {fold: files[fold] for fold in sorted(files, key=_natural_order)}


def _match(file: Path, pattern: str) -> tuple[str, re.Match[str] | None]:
    """Return the end of the path to which the pattern applies, without its suffix, and the match."""
    folders = file.absolute().parent.parts[::-1][: pattern.count("/")][::-1]
    name = "/".join([*folders, stem(file)])
    suffix = file.name.removeprefix(stem(file))
    return name, _expression(pattern).fullmatch(name + suffix if pattern.endswith(suffix) else name)


def _expression(pattern: str) -> re.Pattern[str]:
    """Compile a pattern such as "{loss}-seed{seed}" to a regular expression."""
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
    """Convert texts to integers or floats if all of them can be, and otherwise leave them as text."""
    if all(re.fullmatch(r"[-+.\deE]+", text) for text in texts):  # Exclude "nan" and "1_0".
        for number in (int, float):
            with suppress(ValueError):
                return [number(text) for text in texts]
    return texts


def fold_advice(files: list[Path], naming: Naming) -> str:
    """Return advice on files that look like folds but were not declared as such, or else ""."""
    alike = [] if naming.fold_field else _look_like_folds(files, naming.pattern)
    if not alike:
        return ""
    field = "" if naming.pattern is None or "{fold}" in naming.pattern else " and put {fold} in the pattern"
    return (
        f"The files {listing(alike, most=3)} look like folds. If each holds its own fold's rows, pass "
        f"{option('join', 'fold')}{field}; if all hold the same rows, {option('average', 'fold')}. To keep "
        f"them as separate models, name them with {option('models')}."
    )


def missing_folds(sources: list[ModelFiles], naming: Naming) -> str:
    """Return a sentence about the first model that lacks a fold which others have, or else ""."""
    folds = list(dict.fromkeys(fold for source in sources for fold in source.files))
    for source in sources:
        if missing := [fold for fold in folds if fold not in source.files]:
            return f"{source.name!r} has no file for {naming.fold_field} {listing(missing)}, as others do."
    return ""


def _look_like_folds(files: list[Path], pattern: str | None) -> list[Path]:
    """Return a group of files whose paths differ only in the number of a fold, or an empty list."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        path = str(file.absolute())
        if pattern and (match := _match(file, pattern)[1]) and "fold" in match.groupdict():
            path = str(file.absolute().parent) if "/" not in pattern else ""
            path += repr({key: value for key, value in match.groupdict().items() if key != "fold"})
        groups.setdefault(_NUMBERED_FOLD.sub("", path), []).append(file)
    return next((group for group in groups.values() if len(set(group)) > 1), [])
