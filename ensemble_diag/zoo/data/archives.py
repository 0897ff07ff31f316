"""Unpacks an archive so that nothing lands outside its folder, and nothing appears half written."""

import tarfile
import zipfile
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


def _move(source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
    elif source.is_dir():
        for entry in list(source.iterdir()):
            _move(entry, target / entry.name)
