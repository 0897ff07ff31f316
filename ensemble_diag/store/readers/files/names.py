"""Finding users' files, and reading model names and meta out of their paths."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensemble_diag._messages import listing, option
from ensemble_diag.store.records import PathLike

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
class Source:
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

    def sources(self, files: list[Path]) -> list[Source]:
        """The files by model, with the meta that the pattern finds in their paths."""
        # Files that all have one name, such as scores.npy, are told apart by their folders.
        alike = len(files) > 1 and len({file.name for file in files}) == 1
        named = [self._read_name(file, alike) for file in files]
        rows = [row for _, row, _ in named]
        columns = {
            column: typed_fields([row[column] for row in rows]) for column in (rows[0] if rows else ())
        }
        sources: dict[object, Source] = {}
        for at, (file, (name, row, fold)) in enumerate(zip(files, named, strict=True)):
            meta = {column: values[at] for column, values in columns.items()}
            source = sources.setdefault(
                (name, *row.values()) if self.fold_field else at, Source(name, meta, {})
            )
            if fold in source.files:
                raise ValueError(
                    f"The files {listing([source.files[fold], file])} are both fold {fold} of {name!r}. "
                    f"Leave one out, or tell them apart with {{model}} in {option('pattern')}."
                )
            source.files[fold] = file
        return [Source(each.name, each.meta, _by_fold(each.files)) for each in sources.values()]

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
