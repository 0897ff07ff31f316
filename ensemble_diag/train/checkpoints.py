"""The state of a run after its last whole epoch, in a file of its own."""

import hashlib
import os
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: str
    settings: dict[str, Any]  # all that decides what the run learns

    @property
    def path(self) -> Path:
        """A name may hold anything, so the file's is a safe part of it and a digest of the whole."""
        legible = re.sub(r"[^\w.-]", "_", self.run, flags=re.ASCII)[:100]
        return self.folder / f"{legible}-{hashlib.sha256(self.run.encode()).hexdigest()[:8]}.pt"

    def lock(self) -> FileLock:
        """Raises `filelock.Timeout` on entry while another job holds it."""
        return FileLock(self.path.with_suffix(".lock"), timeout=0)

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise ValueError(f"The checkpoint {self.path} is damaged. Delete it to start afresh.") from error
        if change := difference(state["settings"], self.settings):
            raise ValueError(
                f"The checkpoint {self.path} was trained with {change}. Delete it to start afresh, or choose "
                "another store."
            )
        return state

    def save(self, state: dict[str, Any]) -> None:
        unfinished = self.path.with_suffix(".part")
        with unfinished.open("wb") as file:
            torch.save({**state, "settings": self.settings}, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.path)


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first setting that has changed, in words."""
    changed = (name for name in now if name in earlier and earlier[name] != now[name])
    return next((f"{name} {earlier[name]}, but this job has {now[name]}" for name in changed), None)
