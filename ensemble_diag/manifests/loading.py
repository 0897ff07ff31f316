"""Finding a manifest by name or path, checking it, and filling in its defaults."""

import math
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, overload

from ensemble_diag._messages import check_name, listing
from ensemble_diag.manifests.schema import (
    INTERPOLATIONS,
    LAYOUTS,
    BadKey,
    DataFile,
    DataManifest,
    DatasetPart,
    Options,
    PreprocessingSpec,
    StudyManifest,
    ZooEntry,
    ZooManifest,
    check_choice,
    check_distinct,
    child,
    converted,
)

AnyManifest = DataManifest | ZooManifest | StudyManifest

_CLASSES = {cls.kind: cls for cls in (DataManifest, ZooManifest, StudyManifest)}
_FOLDERS = {"dataset": "datasets", "zoo": "zoos", "study": "studies"}
_NOUNS = {"dataset": "data set", "zoo": "zoo", "study": "study", None: "manifest"}

# A wheel holds the manifests inside the package, and a checkout beside it.
_IN_WHEEL = Path(__file__).resolve().parents[1] / "data_manifests"
_SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_WHEEL.parents[1] / "data_manifests"


def names(kind: str | None = None) -> list[str]:
    """List the shipped manifests of one kind ("dataset", "zoo" or "study"), or of all kinds."""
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
    _check_plain_name("name", manifest.name)
    manifest = replace(manifest, path=path)
    if isinstance(manifest, DataManifest):
        return _completed_dataset(manifest)
    if isinstance(manifest, ZooManifest):
        return _completed_zoo(manifest, partial(_full_name, folder=path.parent, seen={}))
    return _completed_study(manifest)


def _popped_kind(table: dict[str, Any], wanted: str | None) -> str:
    """Remove the key `kind` from a table, check it, and return it."""
    if "kind" not in table:
        raise BadKey("kind", f"is missing. Set it, on the first line, to one of {listing(_CLASSES)}.")
    kind = converted(table.pop("kind"), str, "kind")
    check_choice("kind", kind, _CLASSES)
    if wanted not in (None, kind):
        raise BadKey("kind", f"is {kind!r}, but a {_NOUNS[wanted]} is needed here.")
    return kind


def _completed_study(study: StudyManifest) -> StudyManifest:
    """Check a study, and make its paths absolute."""
    if not study.splits:
        raise BadKey("splits", 'is empty. Add a line such as test = "cifar10".')
    folder = study.path.parent
    zoo = _located(study.zoo, folder)
    splits = {split: _located(data, folder) for split, data in study.splits.items()}
    _load_reference("zoo", zoo, "zoo")
    for split, data in splits.items():
        _load_reference(child("splits", split), data, "dataset")
    return replace(study, zoo=zoo, splits=splits)


def _located(reference: str, folder: Path) -> str:
    """Resolve a path relative to the manifest's folder. The name of a manifest is returned unchanged."""
    is_path = _name_and_part(reference)[0].endswith(".toml")
    return str(folder / Path(reference).expanduser()) if is_path else reference


def _load_reference(key: str, reference: str, kind: str) -> Any:
    """Load a manifest that another one refers to under `key`."""
    try:
        return load(reference, kind)
    except ValueError as error:
        raise BadKey(key, f"names a {_NOUNS[kind]} that cannot be used. {error}") from None


def _full_name(key: str, data: str, *, folder: Path, seen: dict[str, str]) -> str:
    """Return a data set's full name. A misspelling is refused, as it would disable an accuracy check."""
    if data not in seen:
        seen[data] = _load_reference(key, _located(data, folder), "dataset").full_name
    return seen[data]


# Manifests of data sets.

_PATH_OPTIONS = ("images", "labels", "folder", "devkit", "meta")
# Each of these options needs the other one to be given too.
_COMPANIONS = {"imbalance": "seed", "seed": "imbalance", "counts": "imbalance", "meta": "names_key"}


def _completed_dataset(manifest: DataManifest) -> DataManifest:
    """Check the manifest of a data set, and fill in its defaults."""
    check_choice("layout", manifest.layout, LAYOUTS)
    directory = manifest.directory or manifest.name
    _check_inside("directory", directory)
    for name, file in manifest.files.items():
        _check_file(child("files", name), name, file)
    _check_options("options", manifest.options, manifest.layout)

    manifest = replace(manifest, directory=directory, n_classes=_n_classes(manifest))
    parts = {name: _completed_part(name, part, manifest) for name, part in manifest.parts.items()}
    if not parts:
        _check_complete("options", manifest.options, None, manifest)
        parts = {"all": DatasetPart(files=tuple(manifest.files), options=manifest.options)}
    if not manifest.default_part and len(parts) > 1:
        raise BadKey("default_part", f"is missing. Name one of {listing(parts)}.")
    default = manifest.default_part or next(iter(parts))
    check_choice("default_part", default, parts)
    return replace(manifest, parts=parts, default_part=default, part_name=default)


def _n_classes(manifest: DataManifest) -> int | None:
    _check_positive("n_classes", manifest.n_classes)
    check_distinct("class_names", manifest.class_names)
    named = len(manifest.class_names)
    if named and manifest.n_classes not in (None, named):
        raise BadKey("n_classes", f"is {manifest.n_classes}, but `class_names` has {named} names.")
    return named or manifest.n_classes


def _check_file(key: str, name: str, file: DataFile) -> None:
    _check_inside(key, name)
    _check_positive(f"{key}.size", file.size)
    _check_digest(f"{key}.md5", file.md5, 32)
    _check_digest(f"{key}.sha256", file.sha256, 64)
    _check_digest(f"{key}.content_md5", file.content_md5, 32)
    for member, digest in file.members.items():
        _check_inside(child(f"{key}.members", member), member)
        _check_digest(child(f"{key}.members", member), digest, 32)
    if file.url is None:
        return
    if not file.url.startswith(("https://", "http://")):
        raise BadKey(f"{key}.url", f"must start with https:// or http://, but is {file.url!r}.")
    if not (file.md5 or file.sha256 or file.content_md5):
        raise BadKey(key, "has a url but no checksum. Add its `sha256` or `md5`.")


def _check_digest(key: str, digest: str | None, length: int) -> None:
    if digest is not None and not re.fullmatch(f"[0-9a-f]{{{length}}}", digest):
        raise BadKey(key, f"must be {length} hexadecimal digits in lower case, not {digest!r}.")


def _completed_part(name: str, part: DatasetPart, manifest: DataManifest) -> DatasetPart:
    """Check a part, and merge the manifest's options into its own."""
    key = child("parts", name)
    _check_plain_name(key, name)
    _check_positive(f"{key}.n_images", part.n_images)
    for file in part.files:
        check_choice(f"{key}.files", file, manifest.files)
    _check_options(f"{key}.options", part.options, manifest.layout)
    options = replace(manifest.options, **_given(part.options))
    _check_complete(f"{key}.options", options, part.n_images, manifest)
    return replace(part, files=part.files or tuple(manifest.files), options=options)


def _given(options: Options) -> dict[str, Any]:
    """Return the options that are set."""
    return {name: value for name, value in asdict(options).items() if value not in (None, ())}


def _check_options(key: str, options: Options, layout: str) -> None:
    """Check each option on its own, under the key where it was written."""
    allowed = LAYOUTS[layout].required + LAYOUTS[layout].optional
    for name, value in _given(options).items():
        if name not in allowed:
            raise BadKey(
                f"{key}.{name}", f"is not for the layout {layout!r}, which takes {listing(allowed)}."
            )
        if name in _PATH_OPTIONS:
            _check_inside(f"{key}.{name}", value)
    for batch in options.batches:
        _check_inside(f"{key}.batches", batch)
    if options.exclude == "":
        raise BadKey(f"{key}.exclude", "is empty, which would leave out every file. Remove it.")
    if options.severity is not None and not 1 <= options.severity <= 5:
        raise BadKey(f"{key}.severity", f"must be from 1 to 5, not {options.severity}.")
    if options.seed is not None and not 0 <= options.seed < 2**32:
        raise BadKey(f"{key}.seed", f"must be from 0 to 2**32 - 1, not {options.seed}.")
    if options.imbalance is not None and not 0 < options.imbalance <= 1:
        raise BadKey(
            f"{key}.imbalance",
            f"must be above 0 and at most 1, not {options.imbalance}. For a ratio of 100 to 1, write 0.01.",
        )


def _check_complete(key: str, options: Options, n_images: int | None, manifest: DataManifest) -> None:
    """Check that a part's merged options are complete and consistent."""
    given = _given(options)
    for name in LAYOUTS[manifest.layout].required:
        if name not in given:
            raise BadKey(f"{key}.{name}", f"is missing. The layout {manifest.layout!r} needs it.")
    for name, companion in _COMPANIONS.items():
        if name in given and companion not in given:
            raise BadKey(f"{key}.{companion}", f"is missing. `{name}` needs it.")
    counts = options.counts
    if counts and manifest.n_classes not in (None, len(counts)):
        raise BadKey(f"{key}.counts", f"has {len(counts)} counts for {manifest.n_classes} classes.")
    if counts and n_images not in (None, sum(counts)):
        raise BadKey(f"{key}.counts", f"adds up to {sum(counts):,}, but `n_images` is {n_images:,}.")


# Manifests of zoos.

_NAMED_SPECS = {  # For each prefix, the pattern of the rest of the spec and an example.
    "timm": (r"[^.]+\..+", "timm/resnet18.a1_in1k"),
    "torchvision": (r"[^.]+\..+", "torchvision/resnet50.IMAGENET1K_V1"),
    "hub": (r"[^/]+/.+/[^/]+", "hub/OWNER/REPO/ENTRY"),
}


def _completed_zoo(zoo: ZooManifest, full_name: Callable[[str, str], str]) -> ZooManifest:
    """Check a zoo, and fill in its defaults. `full_name(key, data)` resolves the name of a data set."""
    if not zoo.models:
        raise BadKey("models", "is empty. Add a [[models]] table for each model.")
    check_distinct("models", [entry.name for entry in zoo.models])
    _check_preprocessing("preprocessing", zoo.preprocessing)
    models = (_completed_entry(f"models[{i}]", entry, zoo, full_name) for i, entry in enumerate(zoo.models))
    return replace(zoo, models=tuple(models))


def _completed_entry(
    key: str, entry: ZooEntry, zoo: ZooManifest, full_name: Callable[[str, str], str]
) -> ZooEntry:
    if not entry.name.strip():
        raise BadKey(f"{key}.name", "is empty. Name the model.")
    if (entry.spec is None) == (entry.unavailable is None):
        raise BadKey(key, f"({entry.name!r}) needs either a `spec` or a reason in `unavailable`.")
    for name, value in entry.meta.items():
        if not isinstance(value, str | int | float):
            raise BadKey(child(f"{key}.meta", name), f"must be text, a number, true or false, not {value!r}.")
    _check_preprocessing(f"{key}.preprocessing", entry.preprocessing)
    return replace(
        entry,
        spec=None if entry.spec is None else _located_spec(f"{key}.spec", entry.spec, zoo.path.parent),
        preprocessing=entry.preprocessing or zoo.preprocessing,
        expected=_accuracies(f"{key}.expected", entry.expected, full_name),
        expected_recropped=_accuracies(f"{key}.expected_recropped", entry.expected_recropped, full_name),
    )


def _located_spec(key: str, spec: str, folder: Path) -> str:
    """Check a model's spec, and resolve a checkpoint's path relative to the manifest's folder."""
    source, _, rest = spec.partition("/")
    if source in _NAMED_SPECS:
        pattern, example = _NAMED_SPECS[source]
        if not re.fullmatch(pattern, rest):
            raise BadKey(key, f"is {spec!r}, which does not say which weights. Write it like {example!r}.")
        return spec
    if not spec.strip():
        raise BadKey(key, "is empty. Name a model, or the path of a checkpoint.")
    return f"{source}/{folder / rest}" if source == "cifar-resnet" else str(folder / spec)


def _accuracies(
    key: str, given: Mapping[str, float], full_name: Callable[[str, str], str]
) -> dict[str, float]:
    """Check expected accuracies, and key them by the full name of each data set."""
    for data, accuracy in given.items():
        if not 0 <= accuracy <= 1:
            raise BadKey(child(key, data), f"must be from 0 to 1, not {accuracy}. For 76.1%, write 0.761.")
    return {full_name(child(key, data), data): accuracy for data, accuracy in given.items()}


def _check_preprocessing(key: str, steps: PreprocessingSpec | None) -> None:
    if steps is None:
        return
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        if len(values) != 3 or not all(map(math.isfinite, values)):
            raise BadKey(f"{key}.{name}", f"must be 3 numbers, for red, green and blue, not {list(values)}.")
    _check_positive(f"{key}.std", min(steps.std))
    _check_positive(f"{key}.resize", steps.resize)
    _check_positive(f"{key}.crop", steps.crop)
    check_choice(f"{key}.interpolation", steps.interpolation, INTERPOLATIONS)


def _check_plain_name(key: str, name: str) -> None:
    """Check a name that is used as a folder name or as one half of "NAME:PART"."""
    if not re.fullmatch(r"\w[\w .+()-]*", name):
        raise BadKey(key, f"cannot be {name!r}. Start with a letter or digit, and use no '/' or ':'.")


def _check_inside(key: str, path: str) -> None:
    """Check that a path cannot leave the data set's folder."""
    windows = PureWindowsPath(path)  # This class understands both kinds of slash, and drive letters.
    if not path or windows.anchor or ".." in windows.parts:
        raise BadKey(
            key, f"must be a path inside the data set's folder, not {path!r}. Make it relative, without '..'."
        )


def _check_positive(key: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise BadKey(key, f"must be above 0, not {value}.")
