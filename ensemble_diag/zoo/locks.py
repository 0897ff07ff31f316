"""Whether a lock in a folder would show that a job is at work."""

import sys
import tempfile
from pathlib import Path


def has_locks(folder: Path) -> bool:
    """Without `flock`, filelock fails or uses a marker file, and a marker outlives a killed job."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
