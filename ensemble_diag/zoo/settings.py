"""How a job runs: the user's options, checked, with defaults that suit the device."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ensemble_diag._messages import check_name, checked_count, option
from ensemble_diag.scores.reading import KINDS
from ensemble_diag.zoo.arithmetic import uses_tf32
from ensemble_diag.zoo.preprocessing import Preprocessing, from_user


@dataclass(frozen=True)
class Settings:
    device: torch.device
    batch_size: int | None
    workers: int | None
    share: int
    half: bool
    tf32: bool
    preprocessing: Preprocessing | None
    recrop: bool
    kind: str | None
    overwrite: bool

    @classmethod
    def checked(
        cls,
        *,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
        share: int | None = None,
        half: bool = False,
        tf32: bool = False,
        preprocessing: Any = None,
        recrop: bool = False,
        kind: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        for name, value, least in (
            ("batch_size", batch_size, 1),
            ("workers", workers, 0),
            ("share", share, 1),
        ):
            if value is not None:
                checked_count(name, value, least)
        if kind is not None:
            check_name("kind", kind, KINDS)
        chosen = choose_device(device)
        # On a CPU the network costs far more than decoding, and a model that runs alone is stored sooner.
        share = share or (1 if chosen.type == "cpu" else 8)
        users = None if preprocessing is None else from_user(preprocessing)
        tf32 = uses_tf32(tf32, chosen)
        return cls(chosen, batch_size, workers, share, bool(half), tf32, users, recrop, kind, overwrite)


def choose_device(asked: str | torch.device | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(
            f"torch cannot use the device {str(asked)!r} here. Leave {option('device')} out to take the best "
            "there is."
        ) from error
    return torch.device(asked)
