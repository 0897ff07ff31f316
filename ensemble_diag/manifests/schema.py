"""What a manifest holds. Each field is the TOML key of the same name, unless it is marked as derived."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path, PureWindowsPath
from types import UnionType
from typing import Any, ClassVar, NamedTuple, get_args, get_origin

from ensemble_diag._messages import suggestion

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
DERIVED = {"derived": True}  # filled in by `load`, and not a key of the file


@dataclass(frozen=True, kw_only=True)
class Manifest:
    kind: ClassVar[str]

    name: str  # by default the file's name, without ".toml"
    title: str = ""
    source: str = ""
    terms: str = ""
    notes: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    third_party: tuple[str, ...] = ()  # facts that rest on code other than the publisher's
    path: Path = field(default=Path(), metadata=DERIVED)


@dataclass(frozen=True, kw_only=True)
class DataFile:
    """A file as it is published. Its key in `DataManifest.files` is its path in the data set's folder."""

    url: str | None = None
    by_hand: str | None = None  # how to get a file that has no url
    size: int | None = None
    md5: str | None = None
    sha256: str | None = None
    content_md5: str | None = None  # once decompressed; a gzip that has it is right whatever its size and md5
    members: Mapping[str, str] = field(default_factory=dict)  # md5 by path inside an archive


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where a layout finds a part. Paths start in the data set's folder, where archives are unpacked too."""

    images: str | None = None
    labels: str | None = None
    folder: str | None = None  # holds the class folders
    exclude: str | None = None  # files whose base name contains this are left out
    devkit: str | None = None
    severity: int | None = None  # picks one of five equal blocks of rows, counted from 1
    batches: tuple[str, ...] = ()
    label_key: str | None = None
    meta: str | None = None  # the pickle that holds the class names, under `names_key`
    names_key: str | None = None
    imbalance: float | None = None  # class i of C keeps int(n_max * imbalance ** (i / (C - 1))) images
    seed: int | None = None  # of the RandomState that picks them
    counts: tuple[int, ...] = ()  # what the recipe must leave of each class


class DataLayout(NamedTuple):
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
    "imagenet": DataLayout(
        ("images", "devkit", "folder")
    ),  # the prepared `folder`, or else the tar and devkit
    "npz": DataLayout(("images",)),  # the .npz, which holds the labels too
}


@dataclass(frozen=True, kw_only=True)
class DatasetPart:
    """One set of images. Once loaded, its `options` include those that the manifest gives all parts."""

    files: tuple[str, ...] = ()  # the keys of `DataManifest.files` that it needs; by default all
    n_images: int | None = None
    options: Options = Options()


@dataclass(frozen=True, kw_only=True)
class DataManifest(Manifest):
    kind: ClassVar[str] = "dataset"

    layout: str
    directory: str = ""  # the data set's folder under the data root; by default its name
    n_classes: int | None = None  # by default the number of class names
    class_names: tuple[str, ...] = ()  # in label order; empty where the files say, or nothing does
    already_cropped: bool = False
    files: Mapping[str, DataFile] = field(default_factory=dict)
    options: Options = Options()
    parts: Mapping[str, DatasetPart] = field(default_factory=dict)  # by default a single one, "all"
    default_part: str = ""  # may be left out where there is one part
    part_name: str = field(default="", metadata=DERIVED)  # the PART of "NAME:PART", or else the default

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
    """Resize the shorter side, crop the centre, scale to [0, 1] and normalise. None skips a step."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int | None = None
    crop: int | None = None
    interpolation: str = "bilinear"


@dataclass(frozen=True, kw_only=True)
class ZooEntry:
    name: str
    spec: str | None = None  # such as "timm/resnet18.a1_in1k"; None exactly where `unavailable` says why
    unavailable: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: PreprocessingSpec | None = None  # by default the zoo's, or else the model's own
    expected: Mapping[str, float] = field(default_factory=dict)  # top-1 in [0, 1] by a data set's full name
    expected_recropped: Mapping[str, float] = field(default_factory=dict)  # holds only under `recrop`


@dataclass(frozen=True, kw_only=True)
class ZooManifest(Manifest):
    kind: ClassVar[str] = "zoo"

    preprocessing: PreprocessingSpec | None = None
    models: tuple[ZooEntry, ...]

    @property
    def loadable(self) -> tuple[ZooEntry, ...]:
        return tuple(entry for entry in self.models if entry.unavailable is None)


@dataclass(frozen=True, kw_only=True)
class StudyManifest(Manifest):
    """Once loaded, a path in `zoo` or `splits` is absolute, so that each can be handed to `load`."""

    kind: ClassVar[str] = "study"

    zoo: str
    splits: Mapping[str, str]  # the data of each split: "NAME" or "NAME:PART"
    recrop: bool = False  # resize and crop even those images that are already cropped


# TOML tables into dataclasses, led by their annotations, with messages that name the key.

_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class BadKey(ValueError):
    """What is wrong with one key. Whoever knows the file adds its name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")


def child(key: str, name: str) -> str:
    """The dotted key of an entry in a table, as TOML spells it."""
    spelled = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"{key}.{spelled}" if key else spelled


def converted(value: Any, annotation: Any, key: str = "") -> Any:
    """`value` as the annotated type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:  # always `X | None`, and TOML has no null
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
    if type(value) is not wanted:  # isinstance would take `true` for a whole number
        found = _TYPE_NAMES[type(value)] if isinstance(value, list | dict) else repr(value)
        hint = ' A key with a dot in it needs quotes, as in "cifar10.1".' if isinstance(value, dict) else ""
        raise BadKey(key, f"must be {_TYPE_NAMES[wanted]}, not {found}.{hint}")
    return value


def _instance(table: dict[str, Any], cls: Any, key: str) -> Any:
    known = {field.name: field for field in fields(cls) if not field.metadata.get("derived")}
    for name in table:
        if name not in known:
            raise BadKey(child(key, name), f"is not a known key. {suggestion(name, known)}")
    for name, each in known.items():
        if name not in table and each.default is MISSING and each.default_factory is MISSING:
            raise BadKey(child(key, name), "is missing. Add it.")
    return cls(**{name: converted(item, known[name].type, child(key, name)) for name, item in table.items()})


# Checks on single values that the three kinds of manifest share.


def check_choice(key: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise BadKey(key, f"cannot be {value!r}. {suggestion(value, known)}")


def check_plain_name(key: str, name: str) -> None:
    """These names become folders, and the two halves of "NAME:PART"."""
    if not re.fullmatch(r"\w[\w .+()-]*", name):
        raise BadKey(key, f"cannot be {name!r}. Start with a letter or digit, and use no '/' or ':'.")


def check_inside(key: str, path: str) -> None:
    windows = PureWindowsPath(path)  # knows both kinds of slash, and drives
    if not path or windows.anchor or ".." in windows.parts:
        raise BadKey(
            key, f"must be a path inside the data set's folder, not {path!r}. Make it relative, without '..'."
        )


def check_positive(key: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise BadKey(key, f"must be above 0, not {value}.")


def check_distinct(key: str, values: Collection[str]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise BadKey(key, f"has {value!r} twice. Give each only once.")
        seen.add(value)
