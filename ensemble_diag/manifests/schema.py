"""The format of a manifest. Each field is the TOML key of the same name, unless it is marked as derived."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, NamedTuple, get_args, get_origin

from ensemble_diag._messages import suggestion

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
DERIVED = {"derived": True}  # Marks a field that `load` fills in, and that is not a key of the file.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The keys that every kind of manifest has."""

    kind: ClassVar[str]

    name: str  # The default is the file's name without ".toml".
    title: str = ""
    source: str = ""
    terms: str = ""
    notes: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    third_party: tuple[str, ...] = ()  # Facts that come from code other than the publisher's.
    path: Path = field(default=Path(), metadata=DERIVED)


@dataclass(frozen=True, kw_only=True)
class DataFile:
    """A file as it is published. Its key in `DataManifest.files` is its path in the data set's folder."""

    url: str | None = None
    by_hand: str | None = None  # Instructions for getting a file that has no url.
    size: int | None = None
    md5: str | None = None
    sha256: str | None = None
    content_md5: str | None = None  # The md5 of a gzip's content. It overrides the size and the md5.
    members: Mapping[str, str] = field(default_factory=dict)  # The md5 of each path inside an archive.


@dataclass(frozen=True, kw_only=True)
class Options:
    """The locations and settings of a layout's files. Paths are relative to the data set's folder."""

    images: str | None = None
    labels: str | None = None
    folder: str | None = None  # The folder that holds the class folders.
    exclude: str | None = None  # Files whose base name contains this text are left out.
    devkit: str | None = None
    severity: int | None = None  # This selects one of five equal blocks of rows, counted from 1.
    batches: tuple[str, ...] = ()
    label_key: str | None = None
    meta: str | None = None  # The pickle that holds the class names, under `names_key`.
    names_key: str | None = None
    imbalance: float | None = None  # Class i of C keeps int(n_max * imbalance ** (i / (C - 1))) images
    seed: int | None = None  # The seed of the RandomState that selects those images.
    counts: tuple[int, ...] = ()  # The number of images that each class must have afterwards.


class DataLayout(NamedTuple):
    """The names of the options that a layout requires, and of those that it also accepts."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


LAYOUTS = {
    "cifar-pickles": DataLayout(
        ("batches", "label_key"), ("meta", "names_key", "imbalance", "seed", "counts")
    ),
    "npy-pair": DataLayout(("images", "labels")),
    "cifar-c": DataLayout(("images", "labels", "severity")),
    "idx": DataLayout(("images", "labels")),
    "class-folders": DataLayout(("folder",), ("exclude",)),
    "numbered-folders": DataLayout(("folder",), ("exclude",)),
    "wnid-folders": DataLayout(("folder",), ("exclude",)),
    "imagenet": DataLayout(("images", "devkit", "folder")),
    "npz": DataLayout(("images",)),  # The .npz file holds the labels too.
}


@dataclass(frozen=True, kw_only=True)
class DatasetPart:
    """One set of images. Once loaded, its `options` include those that the manifest gives all parts."""

    files: tuple[str, ...] = ()  # The keys of `DataManifest.files` that it needs. The default is all.
    n_images: int | None = None
    options: Options = Options()


@dataclass(frozen=True, kw_only=True)
class DataManifest(Manifest):
    """The description of a data set: its files, their layout, and its parts."""

    kind: ClassVar[str] = "dataset"

    layout: str
    directory: str = ""  # The data set's folder under the data root. The default is its name.
    n_classes: int | None = None  # The default is the number of class names.
    class_names: tuple[str, ...] = ()  # The names in label order, if the manifest gives them.
    already_cropped: bool = False
    files: Mapping[str, DataFile] = field(default_factory=dict)
    options: Options = Options()
    parts: Mapping[str, DatasetPart] = field(default_factory=dict)  # The default is one part, "all".
    default_part: str = ""  # This may be omitted if there is only one part.
    part_name: str = field(default="", metadata=DERIVED)  # The PART of "NAME:PART", or the default part.

    @property
    def part(self) -> DatasetPart:
        """The part that was asked for."""
        return self.parts[self.part_name]

    @property
    def full_name(self) -> str:
        """The name, with the part unless it is the default. Expected accuracies are filed under it."""
        return self.name if self.part_name == self.default_part else f"{self.name}:{self.part_name}"


@dataclass(frozen=True, kw_only=True)
class PreprocessingSpec:
    """The steps that resize the shorter side, crop the centre and normalise. None skips a step."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int | None = None
    crop: int | None = None
    interpolation: str = "bilinear"


@dataclass(frozen=True, kw_only=True)
class ZooEntry:
    """One model of a zoo."""

    name: str
    spec: str | None = None  # For example "timm/resnet18.a1_in1k". It is None if `unavailable` is set.
    unavailable: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: PreprocessingSpec | None = None  # The default is the zoo's, and then the model's own.
    expected: Mapping[str, float] = field(default_factory=dict)  # The top-1 accuracy on each data set.
    expected_recropped: Mapping[str, float] = field(default_factory=dict)  # The same, under `recrop`.


@dataclass(frozen=True, kw_only=True)
class ZooManifest(Manifest):
    """The description of a collection of pretrained models."""

    kind: ClassVar[str] = "zoo"

    preprocessing: PreprocessingSpec | None = None
    models: tuple[ZooEntry, ...]

    @property
    def loadable(self) -> tuple[ZooEntry, ...]:
        return tuple(entry for entry in self.models if entry.unavailable is None)


@dataclass(frozen=True, kw_only=True)
class StudyManifest(Manifest):
    """A zoo and the data of each split. After loading, paths in `zoo` and `splits` are absolute."""

    kind: ClassVar[str] = "study"

    zoo: str
    splits: Mapping[str, str]  # The data of each split, as "NAME" or "NAME:PART".
    recrop: bool = False  # Whether to resize and crop images that are already cropped.


# Conversion of TOML tables into dataclasses, with errors that name the key. Training recipes use it too.

_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class BadKey(ValueError):
    """An error in one key of a TOML file. The caller adds the name of the file."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")


def child(key: str, name: str) -> str:
    """Return the dotted key of an entry in a table, quoted as TOML requires."""
    spelled = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"{key}.{spelled}" if key else spelled


def converted(value: Any, annotation: Any, key: str = "") -> Any:
    """Convert a TOML value to the annotated type, or raise `BadKey`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:  # The union is always `X | None`, and TOML has no null.
        return converted(value, arguments[0], key)
    if origin is tuple:
        items = enumerate(_of_type(value, list, key))
        return tuple(converted(item, arguments[0], f"{key}[{i}]") for i, item in items)
    if origin is Mapping:
        table = _of_type(value, dict, key)
        return {name: converted(item, arguments[1], child(key, name)) for name, item in table.items()}
    if is_dataclass(annotation):
        return _instance(_of_type(value, dict, key), annotation, key)
    return value if annotation is Any else _of_type(value, annotation, key)


def _of_type(value: Any, wanted: type, key: str) -> Any:
    if wanted is float and type(value) is int:
        return float(value)
    if type(value) is not wanted:  # isinstance would accept `true` as an integer.
        found = _TYPE_NAMES[type(value)] if isinstance(value, list | dict) else repr(value)
        hint = ' A key with a dot in it needs quotes, as in "cifar10.1".' if isinstance(value, dict) else ""
        raise BadKey(key, f"must be {_TYPE_NAMES[wanted]}, not {found}.{hint}")
    return value


def _instance(table: dict[str, Any], cls: Any, key: str) -> Any:
    """Build a dataclass from a table, refusing unknown keys and missing ones."""
    known = {field.name: field for field in fields(cls) if not field.metadata.get("derived")}
    for name in table:
        if name not in known:
            raise BadKey(child(key, name), f"is not a known key. {suggestion(name, known)}")
    for name, each in known.items():
        if name not in table and each.default is MISSING and each.default_factory is MISSING:
            raise BadKey(child(key, name), "is missing. Add it.")
    return cls(**{name: converted(item, known[name].type, child(key, name)) for name, item in table.items()})


def check_choice(key: str, value: str, known: Collection[str]) -> None:
    """Raise `BadKey` with a suggestion unless the value is one of the known ones."""
    if value not in known:
        raise BadKey(key, f"cannot be {value!r}. {suggestion(value, known)}")


def check_distinct(key: str, values: Collection[str]) -> None:
    """Raise `BadKey` if a value occurs twice."""
    seen = set()
    for value in values:
        if value in seen:
            raise BadKey(key, f"has {value!r} twice. Give each only once.")
        seen.add(value)
