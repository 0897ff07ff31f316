"""Errors and warnings as single plain lines, in the words of the command line."""

import sys
from typing import Any

from ensemble_diag.cli.display import printable

# Python's names that are not simply the flag with underscores.
_RENAMED = {
    "n_jobs": "jobs",
    "n": "sample",
    "splits": "split",
    "metrics": "metric",
    "poolings": "pooling",
    "models": "model",
    "losses": "loss",
    "architectures": "architecture",
    "fractions": "fraction",
    "shuffles": "heterogeneous",
}


class Complaints:
    """Writes to standard error, and knows the program's flag for each of Python's options."""

    def __init__(self, program: Any) -> None:
        commands = program.commands.values()
        self._flags = {flag for command in commands for option in command.params for flag in option.opts}
        self._warned: set[str] = set()

    def warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in self._warned:
            self._warned.add(str(message))
            self._write("Warning", str(message))

    def error(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.strerror and error.filename:
            self._write("Error", f"{error.strerror}: {str(error.filename)!r}.")
        elif isinstance(error, MemoryError):
            self._write("Error", f"Out of memory. Ask for fewer ensembles or less detail. {error}")
        else:
            self._write("Error", str(error))

    def _write(self, level: str, message: str) -> None:
        print(f"{level}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)

    def as_flag(self, name: str, value: object) -> str | None:
        """Python's option as it is typed here, if any command has it. A value of `...` is left out."""
        flag = "--" + _RENAMED.get(name, name).replace("_", "-")
        if flag not in self._flags:
            return None
        if value is ... or value is True:
            return flag
        if value is False:
            return f"--no-{flag[2:]}"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"{flag} {text if text.replace('_', '').isalnum() else repr(text)}"
