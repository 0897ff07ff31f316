"""Reading every value of a store against its checksums, with no trust in its catalogue."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ensemble_diag.store.backends import disk, folder, hdf5, single_file
from ensemble_diag.store.backends.disk import DamagedFileError
from ensemble_diag.store.backends.receipts import Receipts
from ensemble_diag.store.backends.stored_logits import LogitFile, LogitSlice, identity_of
from ensemble_diag.store.opening import absolute, names_single_file
from ensemble_diag.store.records import CLASS_FIELDS, PathLike

_RUNS_AT_ONCE = 64


@dataclass
class Findings:
    root: Path  # the folder that holds all the files
    n_sound: int = 0  # sets of logits, each one model's on one split
    damage: list[tuple[Path, str]] = field(default_factory=list)
    temporary: list[Path] = field(default_factory=list)
    without_logits: list[str] = field(default_factory=list)

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        """Damage ends the block, but not the search."""
        try:
            yield
        except DamagedFileError as error:
            self._note(Path(error.path), error.cause)
        except OSError as error:
            self._note(Path(error.filename or self.root), f"it cannot be read: {error.strerror}")

    def _note(self, path: Path, cause: str) -> None:
        if (path, cause) not in self.damage:
            self.damage.append((path, cause))


def examine(path: PathLike) -> Findings:
    """Everything that is wrong with a store. What is no store, or a newer one, raises ValueError."""
    place = absolute(path)
    return _examine_file(place) if place.exists() and names_single_file(place) else _examine_folder(place)


def _examine_folder(path: Path) -> Findings:
    found, receipts = Findings(path), Receipts(path)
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


def _examine_split(found: Findings, path: Path, models: list[str], n_classes: int | None) -> None:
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


def _examine_file(path: Path) -> Findings:
    found, groups = Findings(path.parent), []
    with found.noting_damage():
        backend = single_file.SingleFileBackend(path)
        for split in backend.splits:
            with found.noting_damage():
                backend.axes(split)
    with found.noting_damage(), hdf5.opened(path) as file:
        groups = [name for name in file if name != "catalogue"]
    for group in groups:
        with found.noting_damage():
            _examine_group(found, path, group)
    return found


def _examine_group(found: Findings, path: Path, name: str) -> None:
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


def _read_through(found: Findings, logits: LogitFile) -> None:
    n_examples, n_classes = logits.shape
    block = np.empty((min(_RUNS_AT_ONCE * hdf5.rows_per_run(n_classes), n_examples), n_classes), dtype="<f4")
    for start in range(0, n_examples, len(block)):
        stop = min(start + len(block), n_examples)
        logits.read_into(start, stop, block[: stop - start])
    found.n_sound += 1
