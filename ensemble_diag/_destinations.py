"""The one writer of result files: whole or not at all, with the user's path in every error."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ensemble_diag._messages import warn

_PREFIX = ".ensemble-diag-"


def check_writable(path: Path, suffixes: Collection[str], what: str) -> None:
    """Refuse, before any work, a file that could not be written. `what` is the user's name for the path."""
    start = f"{what} {str(path)!r}"
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{start} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ValueError(f"{start} is a folder. Name a file.")
    if _is_read_only(path):
        raise ValueError(f"{start} is read-only. Make it writable, or choose another.")
    if _is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent
    place = f"links into {str(folder)!r}," if path.is_symlink() else "is in"
    if not folder.is_dir():
        raise ValueError(f"{start} {place} a folder that does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{start} {place} a folder that cannot be written to. Choose another.")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8, as `replacing` does."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft of the same name to write to. Once it is complete and on disk, it takes the place of `path`.

    An older file keeps its mode and a symlink stays one. A pipe or a device is sent the complete draft.
    """
    given, path = os.fspath(path), Path(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder (name a file)", given)
    with suppress(FileNotFoundError):
        os.stat(given)  # noqa: PTH116 (a loop of links is refused, by the name as given)
    if _is_read_only(path):
        raise PermissionError(
            errno.EACCES, "The file is read-only (make it writable, or choose another)", given
        )
    target, is_stream = Path(os.path.realpath(path)), _is_stream(path)
    beside = not is_stream and (os.access(target.parent, os.W_OK) or not target.exists())
    try:
        with tempfile.TemporaryDirectory(
            prefix=_PREFIX, dir=target.parent if beside else None, ignore_cleanup_errors=True
        ) as folder:
            draft = Path(folder, path.name)
            yield draft
            if is_stream:
                _copy(draft, path)
            elif not (beside and _renamed(draft, target)):
                warn(f"{given!r} cannot be replaced in its folder, so it is written over, with no way back.")
                _copy(draft, path)
    except OSError as error:
        if error.filename and _PREFIX not in str(error.filename) and str(error.filename) != str(path):
            raise  # about a file that the caller was reading
        reason = os.strerror(error.errno) if error.errno else re.sub(f"{_PREFIX}\\w+/", "", str(error))
        raise OSError(error.errno or errno.EIO, f"{reason}, so this could not be written", given) from None


def drafts_of(path: Path) -> list[Path]:
    """Those that `replacing` has under way or left behind, each in a folder of its own."""
    return [draft for draft in path.parent.glob(f"{_PREFIX}*/*") if draft.name == path.name]


def _is_read_only(path: Path) -> bool:
    """By its mode too, since root has access to everything."""
    return path.is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def _is_stream(path: Path) -> bool:
    return (path.exists() and not path.is_file()) or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    """The open file that a name like /dev/stdout stands for. A shell may have pointed it at a plain file."""
    while path.exists():
        if re.fullmatch(rf"/dev/fd|/proc/{os.getpid()}/fd", os.path.realpath(path.parent)):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _copy(draft: Path, path: Path) -> None:
    descriptor = _descriptor(path)
    with (
        draft.open("rb") as source,
        path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as sink,
    ):
        shutil.copyfileobj(source, sink)


def _renamed(draft: Path, target: Path) -> bool:
    """False for a file that can be written but not replaced: mounted alone, or another's in /tmp."""
    with draft.open("rb") as file:
        with suppress(FileNotFoundError):
            _inherit(draft, target.stat())
        os.fsync(file.fileno())
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EPERM) and target.exists():
            return False
        raise
    with suppress(OSError):  # some file systems cannot sync a folder, and the file is in place by now
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return True


def _inherit(draft: Path, older: os.stat_result) -> None:
    for owner in ((-1, older.st_gid), (older.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.chown(draft, *owner)
    if draft.stat().st_mode != older.st_mode:  # a file system without modes would refuse
        draft.chmod(stat.S_IMODE(older.st_mode))
