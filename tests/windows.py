"""The rules of the Windows file system and its `os` module, imitated on Linux."""

import errno
import os
import stat
import sys
from pathlib import Path

import psutil
import pytest

POSIX_ONLY = (
    *("chown", "fchown", "lchown", "fchmod", "getuid", "geteuid", "getgid"),
    *("getxattr", "setxattr", "listxattr", "removexattr", "O_DIRECTORY", "O_NOFOLLOW"),
)


def imitate_windows(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("The imitation needs Linux.")
    import fcntl

    def cannot_sync(descriptor):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        return is_read_only or stat.S_ISDIR(os.fstat(descriptor).st_mode)

    def is_folder(path, *_, **__):
        # `shutil.rmtree` opens folders on Linux only.
        return Path(path).is_dir() and sys._getframe(2).f_globals["__name__"] != "shutil"

    def is_in_use(*paths, **_):
        """Whether one of these is an open file, or a folder that holds one."""
        held = [Path(file.path) for file in psutil.Process().open_files()]
        return any(file.is_relative_to(Path(path).absolute()) for file in held for path in paths)

    def refuse(name, code, when):
        function = getattr(os, name)

        def refusing(*arguments, **options):
            if when(*arguments, **options):
                raise OSError(code, os.strerror(code), str(arguments[0]))
            return function(*arguments, **options)

        monkeypatch.setattr(os, name, refusing)

    refuse("fsync", errno.EBADF, cannot_sync)
    refuse("open", errno.EACCES, is_folder)
    for name in ("replace", "rename", "unlink", "remove"):
        refuse(name, errno.EACCES, is_in_use)
    refuse("rename", errno.EEXIST, lambda _, target: os.path.lexists(target))
    for name in POSIX_ONLY:
        monkeypatch.delattr(os, name)
    monkeypatch.setitem(sys.modules, "fcntl", None)
