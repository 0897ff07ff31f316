"""Finding users' files, and reading model names and meta out of their paths."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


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
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name, flags=re.IGNORECASE)).stem


def names_and_meta(files: list[Path], pattern: str | None) -> tuple[list[str], list[dict[str, Any]]]:
    """Each file's model name, and the meta that `pattern`, such as "{loss}-seed{seed}", finds in its path."""
    if pattern is None:
        # Files that all have one name, such as scores.npy, are told apart by their folders.
        alike = len(files) > 1 and len({file.name for file in files}) == 1
        return [stem(file.absolute().parent if alike else file) for file in files], [{} for _ in files]
    expression = _expression(pattern)
    names, rows = [], []
    for file in files:
        folders = file.absolute().parent.parts[::-1][: pattern.count("/")][::-1]
        name = "/".join([*folders, stem(file)])
        suffix = file.name.removeprefix(stem(file))
        match = expression.fullmatch(name + suffix if pattern.endswith(suffix) else name)
        if match is None:
            raise ValueError(
                f"The pattern {pattern!r} does not match {name!r}, from the file {file}. "
                "Change the pattern, or leave the file out."
            )
        row = match.groupdict()
        names.append(row.pop("model", name))
        rows.append(row)
    columns = {column: _typed([row[column] for row in rows]) for column in (rows[0] if rows else ())}
    return names, [{column: values[row] for column, values in columns.items()} for row in range(len(rows))]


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


def _typed(texts: list[str]) -> list[Any]:
    """A column as integers or floats if all of it reads so, or else as text."""
    if all(re.fullmatch(r"[-+.\deE]+", text) for text in texts):  # Python also reads "nan" and "1_0"
        for number in (int, float):
            with suppress(ValueError):
                return [number(text) for text in texts]
    return texts
