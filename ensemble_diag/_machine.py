"""The cores and memory that this process may use, which a container or a batch job can limit."""

import hashlib
import math
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that the affinity mask and the cgroup quotas allow."""
    import joblib  # slow to import

    counts = [joblib.cpu_count()]  # it knows the affinity mask, but only the topmost group's quota
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                counts.append(math.ceil(quota / period))
    return int(min(counts))


def usable_memory() -> int:
    """Return the bytes of memory that the machine and the cgroup limits allow."""
    files = (group / name for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return int(min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))]))


@cache
def machine_id() -> str:
    """Return an id that two processes share only if process ids mean the same to both."""
    facts = [platform.node()]
    with suppress(OSError):  # on Linux, where containers and cloned machines may share a name
        facts.append((_PROC / "sys/kernel/random/boot_id").read_text())
        facts.append(str((_PROC / "self/ns/pid").readlink()))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits also apply."""
    try:
        lines = (_PROC / "self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            top, own = _CGROUPS / (controllers and controller), PurePosixPath(name.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the numbers in some files. A missing file, or one that says "max", sets no limit."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
