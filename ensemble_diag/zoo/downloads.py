"""Downloading, checking and unpacking the published files of a data set."""

import errno
import gzip
import hashlib
import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any

from ensemble_diag._extras import require
from ensemble_diag._messages import warn
from ensemble_diag._progress import notify
from ensemble_diag.manifests.schema import DataFile, DataManifest
from ensemble_diag.store.disk import draft_of
from ensemble_diag.zoo.images import reading

ROOT_VARIABLE = "ENSEMBLE_DIAG_DATASETS"
_ELSEWHERE = f"To use another place, give the folder above it as the data root, or set {ROOT_VARIABLE}."
_RETRIES = 3


def data_root(root: Path | None) -> Path:
    """Return the folder of data sets: the given one, the environment variable's, or the user's cache."""
    chosen = root or os.environ.get(ROOT_VARIABLE) or _pooch().os_cache("ensemble_diag")
    return Path(chosen).expanduser().absolute()


@dataclass(frozen=True)
class DatasetFolder:
    """The folder of one data set. If the data are already there, nothing is written to it."""

    manifest: DataManifest
    folder: Path
    download: bool

    def provide(self, *wanted: str) -> list[Path]:
        """Return the paths of these files or folders, downloading and unpacking any that are missing."""
        published = self.manifest.part.files
        self.fetch([name for name in wanted if name in self.manifest.files])
        if self.missing(wanted):
            packed = [name for name in published if name.endswith(_ARCHIVE_SUFFIXES)]
            self.fetch(packed)
            for name in packed:
                self.unpack(name, self.folder, unless=wanted)
        if missing := self.missing(wanted):
            raise ValueError(
                f"The data set {self.manifest.full_name!r} needs {self.folder / missing[0]}, which is not "
                f"there, and no file in its manifest contains it. Put it in {self.folder}. {_ELSEWHERE}"
            )
        return [self.folder / name for name in wanted]

    def fetch(self, names: Sequence[str], *, otherwise: str = "") -> None:
        """Check the published files that are present, and download the others."""
        files = {name: self.manifest.files.get(name, DataFile()) for name in names}
        missing = self.missing(names)
        if by_hand := [name for name in missing if not (self.download and files[name].url)]:
            steps = "".join(f"\n  {name}: {_how_to_get(files[name])}" for name in by_hand)
            raise ValueError(
                f"The data set {self.manifest.full_name!r} is not in {self.folder}. Put these files there:"
                f"{steps}\n{otherwise}{_ELSEWHERE}"
            )
        for name in names:
            if name in missing:
                self._download(name)
            elif difference := _difference(self.folder / name, files[name]):
                raise ValueError(
                    f"{self.folder / name} is not the published file: {difference}. Delete it, and "
                    + ("run again to download it." if files[name].url else "fetch it again.")
                )

    def unpack(self, name: str, into: Path, *, unless: Sequence[str]) -> None:
        """Unpack a fetched archive, unless another job has already created the paths in `unless`."""
        with self._scratch_folder() as scratch:
            if self.missing(unless):
                notify(f"Unpacking {self.folder / name}")
                _extract(self.folder / name, into, scratch=scratch)

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not _is_complete(self.folder / name)]

    def _download(self, name: str) -> None:
        file, target = self.manifest.files[name], self.folder / name
        by_hand = f"Nothing was kept. Run again, or get the file another way and save it as {target}."
        with self._scratch_folder() as scratch:
            if target.exists():  # Another job downloaded it first.
                return
            try:
                _transfer(file, scratch / target.name)
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and not hasattr(error, "response"):  # This is a disk error.
                    raise
                raise ValueError(f"The download of {file.url} failed: {error}. {by_hand}") from error
            if difference := _difference(scratch / target.name, file):
                raise ValueError(
                    f"The download of {file.url} is not the published file: {difference}. {by_hand}"
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            (scratch / target.name).replace(target)

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        """Lock the folder and yield an empty scratch folder, since parallel jobs need the same files."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                if lock := acquire_lock(self.folder / ".lock", wait=True):
                    stack.enter_context(lock)
                    scratch = self.folder / ".incomplete"
                    shutil.rmtree(scratch, ignore_errors=True)  # A killed job may have left it.
                    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                else:
                    warn(f"The file system of {self.folder} has no locks, so each job fetches for itself.")
                    scratch = stack.enter_context(draft_of(self.folder))
                scratch.mkdir()
                yield scratch
        except OSError as error:
            raise ValueError(f"The data cannot be written to {self.folder}: {error}. {_ELSEWHERE}") from error


def _transfer(file: DataFile, path: Path) -> None:
    """Download with pooch's retries. The checksum is checked later, so that a wrong file is not retried."""
    pooch = _pooch()
    agent = f"ensemble-diag/{metadata.version('ensemble-diag')}"  # Some hosts refuse the default agent.
    http = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**20, headers={"User-Agent": agent})

    def download(url: str, output: str, _: object) -> None:
        Path(output).unlink()  # pooch makes the file private, but data sets are often shared.
        http(url, output, None)
        if (size := Path(output).stat().st_size) < (file.size or 0):
            raise ValueError(f"it has {size:,} bytes, not {file.size:,}")

    fetcher = pooch.Pooch(path.parent, "", {path.name: None}, {path.name: file.url}, retry_if_failed=_RETRIES)
    fetcher.fetch(path.name, downloader=download)


def _difference(path: Path, file: DataFile) -> str | None:
    """Describe how a file differs from the published one, or return None if it matches."""
    if file.content_md5:
        try:
            with reading(path), gzip.open(path) as content:
                found = hashlib.file_digest(content, "md5").hexdigest()
        except ValueError as error:
            return f"it cannot be decompressed ({error.__cause__})"
        return _mismatch("decompressed md5", found, file.content_md5)
    if file.size not in (None, size := path.stat().st_size):
        return f"it has {size:,} bytes, not {file.size:,}"
    algorithm, expected = ("sha256", file.sha256) if file.sha256 else ("md5", file.md5)
    if expected is None:
        return None
    with reading(path):
        return _mismatch(algorithm, _pooch().file_hash(path, alg=algorithm), expected)


def _mismatch(algorithm: str, found: str, expected: str) -> str | None:
    return None if found == expected else f"its {algorithm} checksum is {found}, not {expected}"


def _how_to_get(file: DataFile) -> str:
    size = f" ({file.size:,} bytes)" if file.size else ""
    if file.url:
        return f"Allow downloads, or get it from {file.url}{size}"
    return (file.by_hand or "Its manifest does not say where it is published.") + size


def _pooch() -> Any:
    return require("pooch", extra="torch", to="fetch and check a data set")


# Unpacking, which writes nothing outside the folder and never shows a partly written file.

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def _extract(archive: Path, into: Path, *, scratch: Path) -> None:
    """Unpack an archive into the empty `scratch` folder, and then move the entries that `into` lacks."""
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
        raise ValueError(f"Nothing of {archive} was unpacked: {error}. Get an intact copy of it.") from error
    _move(scratch, into)


def _check_inside(name: str) -> None:
    path = PureWindowsPath(name)  # This class understands both kinds of slash, and drive letters.
    if path.anchor or ".." in path.parts:
        raise ValueError(f"its entry {name!r} would leave the folder")


def _plain_entry(entry: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """Accept only regular files and folders that stay inside the target folder."""
    _check_inside(entry.name)
    if not (entry.isfile() or entry.isdir()):
        raise ValueError(f"its entry {entry.name!r} is a link or a device, which could leave the folder")
    return tarfile.data_filter(entry, folder)


def _is_complete(path: Path) -> bool:
    """Return whether a path exists and is not inside a folder whose move was interrupted."""
    return path.exists() and not any(
        os.path.lexists(_unfinished_marker(place)) for place in (path, *path.parents)
    )


def _unfinished_marker(folder: Path) -> Path:
    """Return the path of the file that marks a folder as only partly moved."""
    return folder.parent / f".{folder.name}.unfinished"


def _move(source: Path, target: Path) -> None:
    """Move a file or a folder without replacing anything, entry by entry if it cannot be renamed."""
    if not source.is_dir():
        if not target.exists():
            source.replace(target)
        return
    if not target.exists():
        with suppress(OSError):  # Buckets and some network drives cannot rename a folder.
            source.rename(target)
        if source.exists():
            _unfinished_marker(target).touch()
            target.mkdir(exist_ok=True)
    if source.exists():
        for entry in list(source.iterdir()):
            _move(entry, target / entry.name)
    if _unfinished_marker(target).exists():
        _unfinished_marker(target).unlink(missing_ok=True)


# File locks between jobs, which the operating system releases when a job is killed.

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


def acquire_lock(path: Path, *, wait: bool) -> AbstractContextManager[Any] | None:
    """Acquire a lock and return the context that releases it, or None if the file system has no locks.

    Without `wait`, a lock that another job holds raises `filelock.Timeout`. filelock's fallback, a marker
    file, is turned off because the marker would outlive a killed job.
    """
    filelock = require("filelock", extra="torch", to="share a folder between jobs")
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return None
