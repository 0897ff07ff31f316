"""Finds a manifest by name or path, and reads it."""

import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from ensemble_diag._messages import check_name, listing
from ensemble_diag.manifests import rules
from ensemble_diag.manifests.datasets import completed_dataset
from ensemble_diag.manifests.schema import DataManifest, StudyManifest, ZooManifest
from ensemble_diag.manifests.tables import BadKey, child, converted
from ensemble_diag.manifests.zoos import completed_zoo

AnyManifest = DataManifest | ZooManifest | StudyManifest

_CLASSES = {cls.kind: cls for cls in (DataManifest, ZooManifest, StudyManifest)}
_FOLDERS = {"dataset": "datasets", "zoo": "zoos", "study": "studies"}
_NOUNS = {"dataset": "data set", "zoo": "zoo", "study": "study", None: "manifest"}

# A wheel holds the manifests inside the package, and a checkout beside it.
_IN_WHEEL = Path(__file__).resolve().parents[1] / "data_manifests"
_SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_WHEEL.parents[1] / "data_manifests"


def names(kind: str | None = None) -> list[str]:
    """The names of the shipped manifests of one kind ("dataset", "zoo" or "study"), or of all."""
    return list(_shipped(kind))


@overload
def load(name_or_path: str | Path, kind: Literal["dataset"]) -> DataManifest: ...
@overload
def load(name_or_path: str | Path, kind: Literal["zoo"]) -> ZooManifest: ...
@overload
def load(name_or_path: str | Path, kind: Literal["study"]) -> StudyManifest: ...
@overload
def load(name_or_path: str | Path, kind: str | None = None) -> AnyManifest: ...
def load(name_or_path: str | Path, kind: str | None = None) -> AnyManifest:
    """Read and check a shipped manifest by its name, or any other by a path that ends in ".toml".

    "NAME:PART" picks a part of a data set. With `kind`, a manifest of another kind is refused.
    """
    name, part = _name_and_part(str(name_or_path))
    path = _find(name, kind)
    try:
        manifest = _read(path, kind)
    except BadKey as error:
        raise ValueError(f"In the manifest '{path}', {error}") from None
    if part is None:
        return manifest
    if not isinstance(manifest, DataManifest):
        raise ValueError(
            f"{name!r} is a {manifest.kind}, and only data sets have parts. Leave out ':{part}'."
        )
    check_name(f"{manifest.name} part", part, manifest.parts)
    return replace(manifest, part_name=part)


def _shipped(kind: str | None) -> dict[str, Path]:
    if kind is not None:
        check_name("kind of manifest", kind, _FOLDERS)
    folders = [_FOLDERS[kind]] if kind else list(_FOLDERS.values())
    return {
        path.stem: path
        for folder in folders
        for path in sorted((_SHIPPED / folder).glob("*.toml"), key=lambda path: path.stem)
    }


def _name_and_part(text: str) -> tuple[str, str | None]:
    name, colon, part = text.rpartition(":")
    return (name, part) if colon and not text.endswith(".toml") else (text, None)


def _find(name: str, kind: str | None) -> Path:
    known = _shipped(kind)
    if not name.endswith(".toml"):
        check_name(_NOUNS[kind], name, known)
        return known[name]
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise ValueError(f"There is no manifest at '{path}'. Check the path.")
    return path


def _read(path: Path, kind: str | None) -> AnyManifest:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The manifest '{path}' is not valid TOML: {error}") from None
    cls = _CLASSES[_popped_kind(table, kind)]
    manifest = converted({"name": path.stem} | table, cls)
    rules.check_plain_name("name", manifest.name)
    manifest = replace(manifest, path=path)
    if isinstance(manifest, DataManifest):
        return completed_dataset(manifest)
    if isinstance(manifest, ZooManifest):
        return completed_zoo(manifest, partial(_full_name, folder=path.parent, seen={}))
    return _completed_study(manifest)


def _popped_kind(table: dict[str, Any], wanted: str | None) -> str:
    if "kind" not in table:
        raise BadKey("kind", f"is missing. Set it, on the first line, to one of {listing(_CLASSES)}.")
    kind = converted(table.pop("kind"), str, "kind")
    rules.check_choice("kind", kind, _CLASSES)
    if wanted not in (None, kind):
        raise BadKey("kind", f"is {kind!r}, but a {_NOUNS[wanted]} is needed here.")
    return kind


def _completed_study(study: StudyManifest) -> StudyManifest:
    if not study.splits:
        raise BadKey("splits", 'is empty. Add a line such as test = "cifar10".')
    folder = study.path.parent
    zoo = _located(study.zoo, folder)
    splits = {split: _located(data, folder) for split, data in study.splits.items()}
    _mentioned("zoo", zoo, "zoo")
    for split, data in splits.items():
        _mentioned(child("splits", split), data, "dataset")
    return replace(study, zoo=zoo, splits=splits)


def _located(mention: str, folder: Path) -> str:
    """A path in a manifest starts at that manifest's folder."""
    is_path = _name_and_part(mention)[0].endswith(".toml")
    return str(folder / Path(mention).expanduser()) if is_path else mention


def _mentioned(key: str, mention: str, kind: str) -> Any:
    try:
        return load(mention, kind)
    except ValueError as error:
        raise BadKey(key, f"names a {_NOUNS[kind]} that cannot be used. {error}") from None


def _full_name(key: str, data: str, *, folder: Path, seen: dict[str, str]) -> str:
    """A misspelt data set would silently switch off the check of a model's accuracy, so it is refused."""
    if data not in seen:
        seen[data] = _mentioned(key, _located(data, folder), "dataset").full_name
    return seen[data]
