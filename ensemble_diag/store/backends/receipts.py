"""Empty files that say what a folder store has published, so that a lost file is not taken for none."""

from contextlib import suppress
from pathlib import Path

from ensemble_diag.store.backends import disk


class Receipts:
    def __init__(self, store: Path) -> None:
        self._store, self._folder = store, store / "receipts"

    def issue(self, path: Path) -> None:
        with suppress(OSError):  # the file is safely published, so its writer must not hear of a failure
            self._folder.mkdir(exist_ok=True)
            self._receipt(path).touch()

    def withdraw(self, path: Path) -> None:
        self._receipt(path).unlink(missing_ok=True)

    def expects(self, path: Path) -> bool:
        """Whether the file is there, or should be."""
        return path.exists() or self._receipt(path).exists()

    def files(self) -> list[Path]:
        """Every file that has a receipt."""
        names = disk.names_in(self._folder, r"(\w[\w.-]*\+)+")
        return [self._store.joinpath(*name.split("+")) for name in names]

    def _receipt(self, path: Path) -> Path:
        return self._folder / "".join(f"{part}+" for part in path.relative_to(self._store).parts)
