"""The state of a run after its last whole epoch, in a file of its own."""

import hashlib
import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ensemble_diag._destinations import drafts_of, replacing
from ensemble_diag._messages import option, warn
from ensemble_diag.zoo.locks import acquire_lock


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

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Raises `filelock.Timeout` on entry while another job holds it."""
        if lock := acquire_lock(self.path.with_suffix(".lock"), wait=False):
            with lock:
                for draft in drafts_of(self.path):  # of a job that was killed while it saved
                    with suppress(OSError):
                        draft.unlink()
                yield
        else:
            warn(
                f"The file system of {self.folder} has no locks, so this job trains every run that is "
                "not stored, even if another job is at it. Give jobs that run at once each its own "
                f"{option('shard')}."
            )
            yield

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
        content = io.BytesIO()  # torch would turn a full disk into an error about its zip format
        torch.save({**state, "settings": self.settings}, content)
        with replacing(self.path) as draft:
            draft.write_bytes(content.getbuffer())


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first setting that has changed, in words."""
    earlier = {"bfloat16": False} | earlier  # what does not record it was trained in float32
    changed = (name for name in now if name in earlier and earlier[name] != now[name])
    return next((f"{name} {earlier[name]}, but this job has {now[name]}" for name in changed), None)
