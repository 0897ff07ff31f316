"""Errors and warnings as single plain lines, in the words of the command line."""

import re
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
_CALLS = {
    "sample(store, size, n)": "--sample N",
    "add or add_files": "`ensemble-diag import`",
    "store.save(path)": "`ensemble-diag import`",
    ", or set store.train_counts": "; a store takes them through `ensemble-diag import`, with --overwrite",
    "store.models": "`ensemble-diag info`",
    "with LogitStore.from_files": "by naming them, as in FOLDER/*.npy",
}

# Quoted text is the user's own, and is matched first so that it stays as it is.
_QUOTED_OR_OPTION = re.compile(
    r"""(?<!\w)'[^']*' | (?<![^\s(`]) (?P<name>\w+)= (?P<value> '[^']*' | "[^"]*" | \[\] | \w+ )?""",
    re.VERBOSE,
)


class Complaints:
    """Writes to standard error, with Python's option names (`kind=`) shown as the program's flags."""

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
        message = _QUOTED_OR_OPTION.sub(self._rewritten, " ".join(message.splitlines()))
        for call, flag in _CALLS.items():
            message = message.replace(call, flag)
        print(f"{level}: {printable(message)}", file=sys.stderr)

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

    def _rewritten(self, match: re.Match[str]) -> str:
        name, value = match["name"] or "", match["value"]
        flag = "--" + _RENAMED.get(name, name).replace("_", "-")
        if flag not in self._flags:
            return match[0]
        if value in (None, "True"):
            return flag
        if value == "False":
            return f"--no-{flag[2:]}"
        return f"{flag} ''" if value == "[]" else f"{flag} " + re.sub(r"""^['"](\w+)['"]$""", r"\1", value)
