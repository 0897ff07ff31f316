"""Opening, copying and verifying a store in either of its forms, a folder or a single file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ensemble_diag._messages import advice_for
from ensemble_diag.records import CLASS_FIELDS, Axes, Columns, PathLike
from ensemble_diag.store import disk, folder, hdf5
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.disk import DamagedFileError, Receipts
from ensemble_diag.store.folder import FolderBackend
from ensemble_diag.store.hdf5 import FORMAT, VERSION, LogitFile, LogitSlice, identity_of


def is_store(path: PathLike) -> bool:
    """Return whether a path is a store of either form, and not a user's own HDF5 file or folder."""
    place = absolute(path)
    if not place.is_file():
        return folder.looks_like_store(place)
    try:
        with hdf5.opened(place) as file:
            return hdf5.states_format(file)
    except DamagedFileError:
        return False


def open_backend(path: PathLike, *, writable: bool) -> Backend:
    place = absolute(path)
    if not names_single_file(place):
        return folder.FolderBackend(place, writable=writable)
    if writable:
        hdf5.refuse_writing(place)
    if not place.exists():
        raise ValueError(f"There is no store at {place}. Check the path.")
    return hdf5.SingleFileBackend(place)


def save_copy(backend: Backend, models: list[str], splits: list[str], path: PathLike) -> None:
    """Copy some models and splits to a new store, whose form follows from `path`."""
    place = absolute(path)
    (_save_file if names_single_file(place) else _save_folder)(backend, models, splits, place)


def absolute(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def names_single_file(place: Path) -> bool:
    """Return whether a path is for a single-file store, by its suffix or else by its contents."""
    return not place.is_dir() and (place.suffix.lower() in (".h5", ".nc") or is_store(place))


# A copy is all or nothing, and holds one model in memory at a time.


def _save_folder(source: Backend, models: list[str], splits: list[str], path: Path) -> None:
    """Build the copy under a hidden name, so that a failure leaves no partial store."""
    how = advice_for(python='open_store(path, mode="a")', command="`ensemble-diag import`")
    taken = ValueError(f"{path} already exists. Save to a new or empty folder, or extend a store with {how}.")
    if path.exists() and not _is_empty_folder(path):
        raise taken
    if not disk.nearest_existing(path).is_dir():
        raise ValueError(f"A store is a folder, but a file is in the way of {path}.")
    with disk.draft_of(path) as draft:
        _fill_folder(source, models, splits, FolderBackend(draft, writable=True))
        if (path.exists() and not _is_empty_folder(path)) or not disk.install_store(
            draft, path, joinable=False
        ):
            raise taken


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(re.fullmatch(disk.TEMPORARY, entry.name) for entry in path.iterdir())


def _fill_folder(source: Backend, models: list[str], splits: list[str], target: Backend) -> None:
    for split in splits:
        target.settle(split, source.axes(split))
        target.set_columns(split, source.columns(split))
    for model in models:
        for split in splits:
            if model in source.splits[split]:
                provenance = source.logits(split, model).provenance
                with target.stage(split, model, _read_logits(source, split, model), provenance) as staged:
                    target.publish(split, model, staged, source.models[model], overwrite=False)
    target.set_train_counts(source.train_counts)


def _read_logits(source: Backend, split: str, model: str) -> np.ndarray:
    logits = np.empty(source.axes(split).shape, dtype="<f4")
    source.logits(split, model).read_into(0, len(logits), logits)
    return logits


def _save_file(source: Backend, models: list[str], splits: list[str], path: Path) -> None:
    taken = ValueError(f"{path} already exists. Save under a new name, or delete that file first.")
    if path.exists():
        raise taken
    with disk.draft_of(path) as temporary:
        with _DeferredErrorFile(temporary, "x+") as draft:
            with h5py.File(draft, "w", libver=hdf5.LIBVER) as file:
                _fill_file(source, _catalogue(source, models, splits), file, draft)
            draft.check()
            with disk.naming(path):
                disk.sync_file(draft.fileno())
        with disk.naming(path), disk.folder_for(path):
            if not disk.publish(temporary, path):
                raise taken


class _DeferredErrorFile(io.FileIO):
    """A file that defers a write error until `check`, because HDF5 cannot close after a failed write."""

    _failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return 0

    def check(self) -> None:
        if self._failure:
            with disk.naming(Path(str(self.name))):
                raise self._failure


def _catalogue(source: Backend, models: list[str], splits: list[str]) -> dict[str, Any]:
    """Build the record that lists a single file's classes, models and splits."""
    records = []
    for number, split in enumerate(splits):
        axes, present = source.axes(split), [model for model in models if model in source.splits[split]]
        records.append(
            {
                "name": split,
                "group": f"split{number}",
                "n_examples": axes.n_examples,
                "has_example_ids": axes.example_ids is not None,
                "has_labels": axes.labels is not None,
                "models": present,
                "provenance": [source.logits(split, model).provenance for model in present],
            }
        )
    kept = [model for model in models if any(model in source.splits[split] for split in splits)]
    return {
        **source.axes(None).of_classes,
        "train_counts": None if source.train_counts is None else source.train_counts.tolist(),
        "models": [{"name": model, "meta": source.models[model]} for model in kept],
        "splits": records,
    }


def _fill_file(
    source: Backend, catalogue: dict[str, Any], file: h5py.File, draft: _DeferredErrorFile
) -> None:
    hdf5.set_text(file, format=FORMAT)
    file.attrs["version"] = VERSION
    columns = {record["name"]: source.columns(record["name"]) for record in catalogue["splits"]}
    for record in catalogue["splits"]:
        if columns[record["name"]]:
            record["columns"] = list(columns[record["name"]])
    file["catalogue"] = np.bytes_(disk.encode_record(catalogue))
    for record in catalogue["splits"]:
        split, group = record["name"], file.create_group(record["group"])
        _lay_out(group, split, record["models"], source.axes(split), columns[split])
        for position, model in enumerate(record["models"]):
            logits = _read_logits(source, split, model)
            group["logits"][position], group["crc32"][position] = logits, hdf5.run_checksums(logits)
            del logits  # Free the memory before the next model is read.
            draft.check()


def _lay_out(group: h5py.Group, split: str, models: list[str], axes: Axes, columns: Columns) -> None:
    """Create the datasets of one split, with room for its logits and their checksums."""
    hdf5.set_text(group, split=split)
    for name, values in {"model": models, "example": axes.example_ids, "class": axes.class_names}.items():
        if values is not None:
            hdf5.add_column(group, name, np.asarray(values))
    if axes.labels is not None:
        hdf5.name_axes(hdf5.add_column(group, "labels", axes.labels), "example")
        group["labels"].attrs["label_base"] = 0
    for name, column in columns.items():
        hdf5.name_axes(hdf5.add_column(group, name, column), "example")
    logits = group.create_dataset("logits", (len(models), *axes.shape), dtype="<f4")
    hdf5.name_axes(logits, "model", "example", "class")
    hdf5.set_text(logits, kind="logits")
    run_rows = hdf5.rows_per_run(axes.shape[1])
    checksums = group.create_dataset(
        "crc32", (len(models), len(range(0, axes.shape[0], run_rows))), dtype="<u4"
    )
    hdf5.name_axes(checksums, "model", "run")
    checksums.attrs["run_rows"] = run_rows


# Verification reads every value against its checksum, and does not trust the store's catalogue.

_RUNS_AT_ONCE = 64


@dataclass
class VerificationResult:
    """What `examine` found in a store."""

    root: Path  # The folder that holds all the files.
    n_sound: int = 0  # The number of (model, split) pairs whose logits are intact.
    damage: list[tuple[Path, str]] = field(default_factory=list)
    temporary: list[Path] = field(default_factory=list)
    without_logits: list[str] = field(default_factory=list)

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        """Record any damage that the block raises, so that the search can go on."""
        try:
            yield
        except DamagedFileError as error:
            self._note(Path(error.path), error.cause)
        except OSError as error:
            self._note(Path(error.filename or self.root), f"it cannot be read: {error.strerror}")

    def _note(self, path: Path, cause: str) -> None:
        if (path, cause) not in self.damage:
            self.damage.append((path, cause))


def examine(path: PathLike) -> VerificationResult:
    """Find everything that is wrong with a store. Raise `ValueError` if it is not one, or is too new."""
    place = absolute(path)
    return _examine_file(place) if place.exists() and names_single_file(place) else _examine_folder(place)


def _examine_folder(path: Path) -> VerificationResult:
    found, receipts = VerificationResult(path), Receipts(path)
    with found.noting_damage():
        folder.check_format(path)
    held = folder.logit_keys(path)
    n_classes = None
    if held:
        with found.noting_damage():
            n_classes = disk.read_record(path / "n_classes.json")
    shared = [path / f"{name}.json" for name in (*CLASS_FIELDS, "train_counts") if name != "n_classes"]
    for optional in filter(receipts.expects, shared):
        with found.noting_damage():
            disk.read_record(optional)
    with_logits = set().union(*held.values())
    recorded = {Path(name).stem for name in disk.names_in(path / "models", rf"{disk.KEY}\.json")}
    for key in sorted(with_logits | recorded):
        with found.noting_damage():
            record = folder.read_named(path / "models" / f"{key}.json", key)
            if key not in with_logits:
                found.without_logits.append(record["name"])
    for split, models in sorted(held.items()):
        _examine_split(found, path / "splits" / split, sorted(models), n_classes)
    found.temporary = [path / name for name in disk.names_in(path, r"\.\w+\.tmp")]
    return found


def _examine_split(found: VerificationResult, path: Path, models: list[str], n_classes: int | None) -> None:
    n_examples = None
    with found.noting_damage():
        record = folder.read_named(path / "split.json", path.name)
        n_examples = record["n_examples"]
        for change in folder.change_files(found.root, path):
            with found.noting_damage():
                hdf5.read_changes(change, record["name"], n_examples)
    for name in folder.COLUMNS:
        if Receipts(found.root).expects(path / f"{name}.h5"):
            with found.noting_damage(), hdf5.opened(path / f"{name}.h5") as file:
                hdf5.expect("split", disk.file_key(file.attrs["split"].decode()), path.name)
                hdf5.expect("shape", file[name].shape, (n_examples or len(file[name]),))
                hdf5.read_column(file[name])
    for model in models:
        place = path / "logits" / f"{model}.h5"
        with found.noting_damage():
            with hdf5.opened(place) as file:
                split, name = file.attrs["split"].decode(), file.attrs["model"].decode()
                hdf5.expect("split", disk.file_key(split), path.name)
                hdf5.expect("model", disk.file_key(name), model)
                rows, columns = file["logits"].shape
            shape = n_examples or rows, n_classes or columns
            _read_through(found, LogitFile(str(place), identity_of(place), split, name, shape))


def _examine_file(path: Path) -> VerificationResult:
    found, groups = VerificationResult(path.parent), []
    with found.noting_damage():
        backend = hdf5.SingleFileBackend(path)
        for split in backend.splits:
            with found.noting_damage():
                backend.axes(split)
    with found.noting_damage(), hdf5.opened(path) as file:
        groups = [name for name in file if name != "catalogue"]
    for group in groups:
        with found.noting_damage():
            _examine_group(found, path, group)
    return found


def _examine_group(found: VerificationResult, path: Path, name: str) -> None:
    for column in ("example", "class", "labels"):
        with found.noting_damage(), hdf5.opened(path) as file:
            if column in file[name] and "crc32" in file[name][column].attrs:
                hdf5.read_column(file[name][column])
    with hdf5.opened(path) as file:
        split, shape = file[name].attrs["split"].decode(), file[name]["logits"].shape[1:]
        models = hdf5.read_column(file[name]["model"]).tolist()
    for position, model in enumerate(models):
        with found.noting_damage():
            _read_through(
                found, LogitSlice(str(path), identity_of(path), split, model, shape, name, position)
            )


def _read_through(found: VerificationResult, logits: LogitFile) -> None:
    n_examples, n_classes = logits.shape
    block = np.empty((min(_RUNS_AT_ONCE * hdf5.rows_per_run(n_classes), n_examples), n_classes), dtype="<f4")
    for start in range(0, n_examples, len(block)):
        stop = min(start + len(block), n_examples)
        logits.read_into(start, stop, block[: stop - start])
    found.n_sound += 1
