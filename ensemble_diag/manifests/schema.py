"""What a manifest holds. Each field is the TOML key of the same name, unless it is marked as derived."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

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
class Part:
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
    parts: Mapping[str, Part] = field(default_factory=dict)  # by default a single one, "all"
    default_part: str = ""  # may be left out where there is one part
    part_name: str = field(default="", metadata=DERIVED)  # the PART of "NAME:PART", or else the default

    @property
    def part(self) -> Part:
        """The part that was asked for."""
        return self.parts[self.part_name]

    @property
    def full_name(self) -> str:
        """The name, with the part unless it is the default. Expected accuracies are filed under it."""
        return self.name if self.part_name == self.default_part else f"{self.name}:{self.part_name}"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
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
    preprocessing: Preprocessing | None = None  # by default the zoo's, or else the model's own
    expected: Mapping[str, float] = field(default_factory=dict)  # top-1 in [0, 1] by a data set's full name
    expected_recropped: Mapping[str, float] = field(default_factory=dict)  # holds only under `recrop`


@dataclass(frozen=True, kw_only=True)
class ZooManifest(Manifest):
    kind: ClassVar[str] = "zoo"

    preprocessing: Preprocessing | None = None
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
