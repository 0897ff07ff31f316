"""The file operations of a store: atomic publication, checksummed records, drafts and receipts.

Several jobs may write to one store, and any of them may be killed. So a file is written under a temporary
name and then linked into place, which never replaces another writer's file.
"""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ensemble_diag._atomic_write import copy_permissions
from ensemble_diag._machine import machine_id
from ensemble_diag.records import CLASS_FIELDS

KEY = r"[a-z0-9-]+-[0-9a-f]{16}"  # This matches the results of `file_key`.
TEMPORARY = r"\.draft_([0-9a-f]{12})_(\d{1,9})_[0-9a-f]{16}\.tmp"  # This matches `temporary_name`.
# The error codes with which file systems report an unsupported operation. On macOS, the first two differ.
_UNSUPPORTED = ("ENOTSUP", "EOPNOTSUPP", "ENOSYS", "EINVAL", "EPERM", "EACCES", "EXDEV", "EMLINK", "EBADF")


class DamagedFileError(ValueError):
    """A file of a store does not hold what was written to it."""

    def __init__(self, path: str | Path, cause: object) -> None:
        self.path, self.cause = str(path), str(cause)
        super().__init__(self.path, self.cause)

    def __str__(self) -> str:
        return (
            f"The file {self.path} is damaged or incomplete ({self.cause}). Copy it again, or restore it "
            "from a backup. `ensemble-diag verify` checks the rest of the store."
        )


def names_in(folder: Path, pattern: str) -> list[str]:
    """List the names in a folder that match a pattern. Unlike a glob, this raises if it may not be read."""
    try:
        return sorted(filter(re.compile(pattern).fullmatch, os.listdir(folder)))  # noqa: PTH208 (it is faster)
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_key(name: str) -> str:
    """Turn any name into a readable file name that is never a path, and is distinct in any letter case."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def temporary_name(folder: Path) -> Path:
    """Make a hidden name that identifies its writer, so that a later job can tell if it is still alive."""
    return folder / f".draft_{machine_id()}_{os.getpid()}_{secrets.token_hex(8)}.tmp"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make an `OSError` name `path`, since a failed write names no file or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def temporary_file(folder: Path, content: bytes | memoryview, *, sync: bool = True) -> Iterator[Path]:
    """Write a hidden file, sync it to disk, and remove it when the context ends."""
    path = temporary_name(folder)
    try:
        with naming(folder), path.open("xb") as file:
            file.write(content)
            file.flush()
            if sync:
                sync_file(file.fileno())
        del content  # Many files may be pending at once, so their content must not stay in memory.
        yield path
    finally:
        with suppress(OSError):  # A read-only disk raises an error even if the file does not exist.
            path.unlink()


def publish(temporary: Path, target: Path, *, overwrite: bool = False) -> bool:
    """Give a finished file its real name in one step. Return False if the name is taken."""
    with naming(target):
        make_folder(target.parent)
        if overwrite:
            copy_permissions(target, temporary)
            temporary.replace(target)
        elif not _link(temporary, target):
            return False
        sync_folder(target.parent)
    return True


def _link(temporary: Path, target: Path) -> bool:
    try:
        target.hardlink_to(temporary)  # Unlike a rename, a link never replaces another writer's file.
    except FileExistsError:
        return False
    except OSError as error:
        if not _is_unsupported(error):
            raise
        if target.exists():  # FAT and cloud drives have no hard links, so they support only one writer.
            return False
        temporary.rename(target)
    return True


def _is_unsupported(error: OSError) -> bool:
    return any(error.errno == getattr(errno, name) for name in _UNSUPPORTED)


@contextmanager
def folder_for(path: Path) -> Iterator[None]:
    """Make the folders above `path`. If the block fails, remove those that are new and still empty."""
    new = [folder for folder in path.parents if not folder.exists()]
    try:
        make_folder(path.parent)
        yield
    except BaseException:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()
        raise


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        with naming(folder):
            make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            sync_folder(folder.parent)


def nearest_existing(path: Path) -> Path:
    """Return an absolute path if it exists, or else its nearest ancestor that does."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def can_write_in(folder: Path) -> bool:
    """Return whether files can be added to a folder, or could be once it is made."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def sync_file(descriptor: int) -> None:
    """Make what was written survive a power cut, if the file system supports that."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not _is_unsupported(error):
            raise


def sync_folder(folder: Path) -> None:
    """Make a folder's new entries survive a power cut."""
    with suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def encode_record(value: Any) -> bytes:
    """Encode a small value as JSON with a checksum."""
    return json.dumps({"value": value, "crc32": _checksum(value)}).encode() + b"\n"


def decode_record(content: bytes) -> Any:
    record = json.loads(content)
    if _checksum(record["value"]) != record["crc32"]:
        raise ValueError("its checksum does not match")
    return record["value"]


def read_record(path: Path) -> Any:
    with parsing(path) as content:
        return decode_record(content)


@contextmanager
def parsing(path: Path) -> Iterator[bytes]:
    """Yield the bytes of a store's file, and report a failure to parse them as damage to that file."""
    try:
        yield path.read_bytes()
    except FileNotFoundError as error:
        raise DamagedFileError(path, "it is missing") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(path, error) from error


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


# Drafts are built under a hidden name, moved into place when complete, and removed if their writer died.

_ABANDONED_AFTER = 7 * 24 * 3600  # In seconds. We cannot tell if a writer on another machine is alive.
_WRITE_ORDER = (  # Each file is needed to interpret those after it.
    "store.json",
    *(f"{name}.json" for name in CLASS_FIELDS),
    "splits/*/split.json",
    "splits/*/example_ids.h5",
    "splits/*/labels.h5",
    "splits/*/columns/*",
    "models/*",
    "splits/*/logits/*",
    "train_counts.json",
    "receipts/*",
)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a hidden name for what will become `path`. Errors name `path` instead of the draft."""
    clear_abandoned(path)
    draft = temporary_name(path if path.is_dir() else nearest_existing(path.parent))
    try:
        yield draft
    except OSError as error:
        if not Path(str(error.filename)).is_relative_to(draft):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        _remove(draft)


def clear_abandoned(path: Path) -> None:
    """Remove the drafts that killed writers left in `path` or in the folders above it."""
    for folder in (path, *path.parents):
        with suppress(OSError):
            for name in names_in(folder, TEMPORARY) if os.access(folder, os.W_OK) else ():
                if _is_abandoned(folder / name):
                    _remove(folder / name)


def _is_abandoned(draft: Path) -> bool:
    machine, process = re.findall(TEMPORARY, draft.name)[0]
    if machine == machine_id():
        return not psutil.pid_exists(int(process))
    return time.time() - draft.lstat().st_mtime > _ABANDONED_AFTER


def _remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


def install_store(draft: Path, place: Path, *, joinable: bool) -> bool:
    """Move a finished folder to `place`. Return False if another writer has started a store there.

    If the folder must be moved file by file, a `joinable` store is valid after every step, so that other
    writers can add to it. A store that is not `joinable` cannot be opened until it is complete.
    """
    with naming(place), folder_for(place):
        if not place.exists():  # An existing folder may be a mount point or someone's working directory.
            with suppress(OSError):  # Buckets and some network drives cannot rename a folder.
                draft.rename(place)
        if not draft.exists():
            sync_folder(place.parent)
            return True
        order = _WRITE_ORDER if joinable else (*_WRITE_ORDER[1:], _WRITE_ORDER[0])
        files = [file.relative_to(draft) for pattern in order for file in sorted(draft.glob(pattern))]
        return _publish_all(draft, place, files)


def _publish_all(draft: Path, place: Path, files: list[Path]) -> bool:
    was_there, ours = place.exists(), set[Path]()
    try:
        for file in files:
            ours.update(place / part for part in (file, *file.parents))
            if not publish(draft / file, place / file):
                return False
    except BaseException:
        with suppress(OSError):
            found = [path for name in names_in(place, r"[^.].*") for path in _tree(place / name)]
            if ours.issuperset(found):  # Otherwise another writer has joined, and needs these files.
                for path in sorted(found, reverse=True) + ([] if was_there else [place]):
                    (path.rmdir if path.is_dir() else path.unlink)()
        raise
    return True


def _tree(path: Path) -> list[Path]:
    return [path, *path.rglob("*")]


class Receipts:
    """Empty files that record what a folder store has published, so that a lost file is noticed."""

    def __init__(self, store: Path) -> None:
        self._store, self._folder = store, store / "receipts"

    def issue(self, path: Path) -> None:
        with suppress(OSError):  # The file is already published, so a failed receipt must not raise.
            self._folder.mkdir(exist_ok=True)
            self._receipt(path).touch()

    def withdraw(self, path: Path) -> None:
        self._receipt(path).unlink(missing_ok=True)

    def expects(self, path: Path) -> bool:
        """Return whether a file exists or has a receipt."""
        return path.exists() or self._receipt(path).exists()

    def files(self) -> list[Path]:
        """List every file that has a receipt."""
        names = names_in(self._folder, r"(\w[\w.-]*\+)+")
        return [self._store.joinpath(*name.split("+")) for name in names]

    def _receipt(self, path: Path) -> Path:
        return self._folder / "".join(f"{part}+" for part in path.relative_to(self._store).parts)
