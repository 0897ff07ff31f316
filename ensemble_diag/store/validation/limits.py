"""The largest input that a store takes. Past these, a file is more likely damaged than meant."""

import math
from collections.abc import Sequence

from ensemble_diag._machine import usable_memory

MOST_MODELS = 100_000
MOST_EXAMPLES = 100_000_000
MOST_CLASSES = 1_000_000

_LIMITS = {"models": MOST_MODELS, "examples": MOST_EXAMPLES, "classes": MOST_CLASSES}
_WORKING_COPIES = 3  # as float32: checked, put in the store's order, and encoded


def check_limits(where: str, **counts: int) -> None:
    """Refuse too many `models=`, `examples=` or `classes=`. `where` is the message's subject."""
    for what, count in counts.items():
        if count > _LIMITS[what]:
            raise ValueError(
                f"{where} has {count:,} {what}, past the limit of {_LIMITS[what]:,}. "
                "Check that it is intact and that its axes are in the right order, or split it up."
            )


def check_fits(where: str, shape: Sequence[int], itemsize: int = 0) -> None:
    """Refuse an array that this machine cannot take in. `itemsize` is 0 if it is mapped, not read."""
    needed, memory = math.prod(shape) * (itemsize + 4 * _WORKING_COPIES), usable_memory()
    if needed > memory:
        raise ValueError(
            f"{where} has shape {tuple(shape)}, which takes {needed / 1e9:,.1f} GB to read, and this process "
            f"may use {memory / 1e9:,.1f} GB of memory. Check that it is intact, or make it several splits."
        )
