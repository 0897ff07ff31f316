"""Unpacks an archive so that nothing lands outside its folder, and nothing appears half written."""

import os
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path, PureWindowsPath

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def unpack(archive: Path, into: Path, *, scratch: Path) -> None:
    """Unpack all of `archive` into the empty `scratch`, and only then move what `into` lacks."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for name in zipped.namelist():
                    _check_inside(name)
                zipped.extractall(scratch)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(scratch, filter=_plain_entry)
    except (EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise ValueError(f"Nothing of {archive} was unpacked: {error}. Get a sound copy of it.") from error
    _move(scratch, into)


def _check_inside(name: str) -> None:
    path = PureWindowsPath(name)  # knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts:
        raise ValueError(f"its entry {name!r} would leave the folder")


def _plain_entry(entry: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    _check_inside(entry.name)
    if not (entry.isfile() or entry.isdir()):
        raise ValueError(f"its entry {entry.name!r} is a link or a device, which could leave the folder")
    return tarfile.data_filter(entry, folder)


def is_whole(path: Path) -> bool:
    """Whether it is there, and no part of a folder that was left half moved."""
    return path.exists() and not any(os.path.lexists(_flag(place)) for place in (path, *path.parents))


def _flag(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.unfinished"


def _move(source: Path, target: Path) -> None:
    if not source.is_dir():
        if not target.exists():
            source.replace(target)
        return
    if not target.exists():
        with suppress(OSError):  # buckets and some network drives cannot rename a folder
            source.rename(target)
        if source.exists():
            _flag(target).touch()
            target.mkdir(exist_ok=True)
    if source.exists():
        for entry in list(source.iterdir()):
            _move(entry, target / entry.name)
    if _flag(target).exists():
        _flag(target).unlink(missing_ok=True)
