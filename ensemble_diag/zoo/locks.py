"""File locks between jobs, which the operating system releases when a job is killed."""

import errno
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ensemble_diag._extras import require

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


def acquire_lock(path: Path, *, wait: bool) -> AbstractContextManager[Any] | None:
    """Acquire a lock and return the context that releases it, or None if the file system has no locks.

    Without `wait`, a lock that another job holds raises `filelock.Timeout`. filelock's fallback, a marker
    file, is turned off because the marker would outlive a killed job.
    """
    filelock = require("filelock", extra="torch", to="share a folder between jobs")
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return None
