"""Write a file atomically: fill a temporary file beside it, then replace it in one step."""

import errno
import os
import re
import secrets
import shutil
import stat
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ensemble_diag._messages import warn

_ACL = "system.posix_acl_access"
# The permissions of an ACL's `group::` entry lie between its tag, 4, and its id, -1.
_OWNING_GROUP = re.compile(rb"(?<=\x04\0)[\0-\7](?=\0\xff{4})")


def check_writable(path: Path, suffixes: Collection[str], what: str) -> None:
    """Refuse, before any work, a file that could not be written. `what` is the user's name for the path."""
    start = f"{what} {str(path)!r}"
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{start} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ValueError(f"{start} is a folder. Name a file.")
    if _is_read_only(path):
        raise ValueError(f"{start} is read-only. Make it writable, or choose another.")
    folder = Path(os.path.realpath(path)).parent
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        place = f"links into {str(folder)!r}," if path.is_symlink() else "is in"
        fault = (
            "cannot be written to. Choose another" if folder.is_dir() else "does not exist. Create it first"
        )
        raise ValueError(f"{start} {place} a folder that {fault}.")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write text atomically, as UTF-8."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` if the block succeeds. Close it within the block.

    An existing file keeps its permissions, and a symlink is followed. A pipe, or a file that cannot be
    replaced, receives a copy of the finished file. Errors name `path`, not the temporary file.
    """
    given, target = Path(path), Path(os.path.realpath(path))
    draft = target.parent / f"{_draft_prefix(target)}{secrets.token_hex(8)}.tmp"
    try:
        if _is_read_only(given):
            raise PermissionError(errno.EACCES, "The file is read-only")
        with suppress(FileNotFoundError):
            given.stat()  # raises for a loop of symlinks
        stream = _standard_stream(given)
        in_place = stream or (given.exists() and not (target.is_file() and os.access(target.parent, os.W_OK)))
        if in_place:
            draft = Path(tempfile.gettempdir(), draft.name)
        draft.touch(0o600 if given.exists() else 0o666, exist_ok=False)
        yield draft
        if in_place or not _try_replace(draft, target):
            if given.is_file() and not stream:
                warn(f"{str(given)!r} cannot be replaced in its folder, so it is written over in place.")
            sink = os.fdopen(os.dup(stream), "wb") if stream else given.open("wb")
            with sink, draft.open("rb") as source:
                shutil.copyfileobj(source, sink)
    except OSError as error:
        if error.filename and str(error.filename) not in map(str, (draft, given, target)):
            raise  # it concerns a file that the caller was reading
        message = f"{error.strerror or error}, so this could not be written"
        raise OSError(error.errno or errno.EIO, message, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def drafts_of(path: Path) -> list[Path]:
    """List the temporary files of `path` that are being written, or that a killed process left behind."""
    return list(path.parent.glob(f"{_draft_prefix(path)}*.tmp"))


def copy_permissions(source: Path, draft: Path) -> None:
    """Give `draft` the group, POSIX ACL and mode of `source`, if that exists, and if possible its owner."""
    if not (hasattr(os, "chown") and source.exists()):  # Windows gives a file the permissions of its folder
        return
    old = source.stat()
    mode, acl = stat.S_IMODE(old.st_mode), _read_acl(source)
    with suppress(OSError):
        os.chown(draft, -1, old.st_gid)
    if draft.stat().st_gid != old.st_gid:  # the user is not in that group, and their own must gain nothing
        if acl:
            acl = _OWNING_GROUP.sub(b"\0", acl)
        else:
            shared = mode & (mode >> 3) & 0o7
            mode = (mode & 0o700) | (shared << 3) | shared
    if acl:
        os.setxattr(draft, _ACL, acl)
    elif _read_acl(draft):  # inherited from the folder
        os.removexattr(draft, _ACL)
    if stat.S_IMODE(draft.stat().st_mode) != mode:  # a file system without modes would refuse
        draft.chmod(mode)
    with suppress(OSError):  # only root may give a file away
        os.chown(draft, old.st_uid, -1)


def _try_replace(draft: Path, target: Path) -> bool:
    """Return False for a file that cannot be replaced: one mounted alone, or another user's in /tmp."""
    try:
        with draft.open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
    try:
        copy_permissions(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EPERM) and target.exists():
            return False
        raise
    return True


def _standard_stream(path: Path) -> int | None:
    """Find the descriptor behind a link such as /dev/stdout, so that a redirected log is not replaced."""
    with suppress(OSError):
        for descriptor in (1, 2):
            if path.is_symlink() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _read_acl(path: Path) -> bytes | None:
    with suppress(AttributeError, OSError):  # the system, the file system or the file has no POSIX ACL
        return os.getxattr(path, _ACL)
    return None


def _draft_prefix(path: Path) -> str:
    """A checksum stands for the name, which may already be as long as the file system allows."""
    return f".ensemble-diag-{zlib.crc32(os.fsencode(path.name)):08x}-"


def _is_read_only(path: Path) -> bool:
    """The mode is checked too, because root has access to every file."""
    return path.is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))
