"""The progress bar that every layer uses."""

import sys

from tqdm import tqdm


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def notify(text: str) -> None:
    """Explain a wait, wherever a progress bar would be shown."""
    if _is_watched():
        tqdm.write(text, sys.stderr)


class Progress(tqdm):
    """A bar for work that takes over a second, in a terminal or a notebook. It is hidden without a label."""

    monitor_interval = 0  # or tqdm leaves a thread behind

    def __init__(self, label: str | None, total: float | None) -> None:
        super().__init__(
            desc=ascii(label)[1:-1],  # it may hold a model's name, which must not steer the terminal
            total=total,
            delay=1,
            leave=False,
            miniters=0,
            disable=not (label and _is_watched()),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else None,
        )
