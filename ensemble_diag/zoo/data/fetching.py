"""Brings a data set's published files into its folder, and checks them."""

import gzip
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from ensemble_diag._extras import require
from ensemble_diag._messages import warn
from ensemble_diag.manifests.schema import DataFile, DataManifest
from ensemble_diag.store.backends.drafts import draft_of
from ensemble_diag.zoo.data import archives
from ensemble_diag.zoo.data.arrays import reading
from ensemble_diag.zoo.locks import has_locks

ROOT_VARIABLE = "ENSEMBLE_DIAG_DATASETS"
_ELSEWHERE = f"To use another place, give the folder above it as the data root, or set {ROOT_VARIABLE}."
_PAUSES = (2, 10, 30)  # seconds before each further try of a download
_PASSING = (408, 429, 500, 502, 503, 504)  # statuses that may be gone by then


def data_root(root: Path | None) -> Path:
    chosen = root or os.environ.get(ROOT_VARIABLE) or _pooch().os_cache("ensemble_diag")
    return Path(chosen).expanduser().absolute()


@dataclass(frozen=True)
class Home:
    """The folder of one data set. Where the data are already there, it is only read."""

    manifest: DataManifest
    folder: Path
    download: bool

    def provide(self, *wanted: str) -> list[Path]:
        """These paths in the folder, fetched or unpacked from the part's files if they are not there."""
        published = self.manifest.part.files
        self.fetch([name for name in wanted if name in self.manifest.files])
        if self.missing(wanted):
            packed = [name for name in published if name.endswith(archives.SUFFIXES)]
            self.fetch(packed)
            for name in packed:
                self.unpack(name, self.folder, unless=wanted)
        if missing := self.missing(wanted):
            raise ValueError(
                f"The data set {self.manifest.full_name!r} needs {self.folder / missing[0]}, which is not "
                f"there, and no file of its manifest brings it. Put it in {self.folder}. {_ELSEWHERE}"
            )
        return [self.folder / name for name in wanted]

    def fetch(self, names: Sequence[str], *, otherwise: str = "") -> None:
        """Check those of these published files that are there, and download the others."""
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
            elif fault := _fault(self.folder / name, files[name]):
                raise ValueError(
                    f"{self.folder / name} is not the published file: {fault}. Delete it, and "
                    + ("run again to download it." if files[name].url else "fetch it again.")
                )

    def unpack(self, name: str, into: Path, *, unless: Sequence[str]) -> None:
        """Unpack a fetched archive, unless another job has brought those paths in the meantime."""
        with self._alone() as scratch:
            if self.missing(unless):
                _say(f"Unpacking {self.folder / name}")
                archives.unpack(self.folder / name, into, scratch=scratch)

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not archives.is_whole(self.folder / name)]

    def _download(self, name: str) -> None:
        file, target = self.manifest.files[name], self.folder / name
        by_hand = f"Nothing was kept. Run again, or get the file another way and save it as {target}."
        with self._alone() as scratch:
            if target.exists():  # another job was first
                return
            _say(f"Downloading {file.url} to {target}")
            try:
                _transfer(file, scratch / target.name)
            except OSError as error:
                if not _is_of_the_network(error):
                    raise
                raise ValueError(f"The download of {file.url} failed: {error}. {by_hand}") from error
            if fault := _fault(scratch / target.name, file):
                raise ValueError(f"The download of {file.url} is not the published file: {fault}. {by_hand}")
            target.parent.mkdir(parents=True, exist_ok=True)
            (scratch / target.name).replace(target)

    @contextmanager
    def _alone(self) -> Iterator[Path]:
        """An empty scratch folder, for one job at a time: the shards of a run all want the same files."""
        filelock = require("filelock", extra="torch", to="fetch a data set")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                if has_locks(self.folder):
                    stack.enter_context(filelock.FileLock(self.folder / ".lock"))
                    scratch = self.folder / ".incomplete"
                    shutil.rmtree(scratch, ignore_errors=True)  # what a killed job left
                    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                else:
                    warn(f"The file system of {self.folder} has no locks, so each job fetches for itself.")
                    scratch = stack.enter_context(draft_of(self.folder))
                scratch.mkdir()
                yield scratch
        except OSError as error:
            raise ValueError(f"The data cannot be written to {self.folder}: {error}. {_ELSEWHERE}") from error


def _transfer(file: DataFile, path: Path) -> None:
    """pooch's own retries would also repeat a 404, and gigabytes that have the wrong checksum."""
    agent = f"ensemble-diag/{metadata.version('ensemble-diag')}"  # some hosts refuse a library's default
    download = _pooch().HTTPDownloader(sys.stderr.isatty(), chunk_size=2**20, headers={"User-Agent": agent})
    for pause in _PAUSES:
        try:
            download(file.url, path, None)
        except OSError as error:
            response = getattr(error, "response", None)
            if not _is_of_the_network(error) or (
                response is not None and response.status_code not in _PASSING
            ):
                raise
            fault = str(error)
        else:
            if path.stat().st_size >= (file.size or 0):
                return
            fault = "it was cut short"
        print(f"The download of {file.url} failed ({fault}). Trying again in {pause} s.", file=sys.stderr)
        time.sleep(pause)
    download(file.url, path, None)


def _is_of_the_network(error: OSError) -> bool:
    return hasattr(error, "response")  # as all errors of requests have, and none of the disk


def _fault(path: Path, file: DataFile) -> str | None:
    """How the file at `path` differs from the published one, if it does."""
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


def _say(message: str) -> None:
    """Gigabytes take minutes, so a person who is watching is told why nothing else happens."""
    if sys.stderr.isatty():
        print(message, file=sys.stderr)


def _pooch() -> Any:
    return require("pooch", extra="torch", to="fetch and check a data set")
