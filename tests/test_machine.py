"""A container's or a batch job's limits, in made-up cgroup folders."""

import joblib
import numba
import numpy as np
import psutil
import pytest

import ensemble_diag as ed
from ensemble_diag import _machine
from ensemble_diag.analysis.context import check_room
from ensemble_diag.engine.resources import Resources

V1 = "4:memory:/batch/job\n2:cpu,cpuacct:/batch/job\n1:name=systemd:/\n0::/"
V2 = "0::/batch/job"
LIMITS = {
    "version 2, in a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000000"}),
    "version 2, set on a parent": (
        V2,
        {
            "batch/cpu.max": "300000 100000",
            "batch/memory.max": "1000000",
            "batch/job/cpu.max": "max 100000",
            "batch/job/memory.max": "2000000",
            "other/memory.max": "5",
        },
    ),
    **{
        f"version 1, {where}": (
            V1,
            {
                f"cpu/{group}cpu.cfs_quota_us": "150000",
                f"cpu/{group}cpu.cfs_period_us": "50000",
                f"memory/{group}memory.limit_in_bytes": "1000000",
            },
        )
        for where, group in {"in a container": "", "in a job": "batch/job/"}.items()
    },
}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts the process in these groups, on a machine of 64 cores."""
    monkeypatch.setattr(_machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(_machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 64)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)

    def confine(groups, files):
        for name, text in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return confine


@pytest.mark.parametrize("limits", LIMITS)
def test_threads_and_memory_obey_the_limits(confine, limits):
    confine(*LIMITS[limits])
    assert Resources.checked() == Resources(threads=3, memory=500_000)
    with pytest.raises(ValueError, match=r"1\.0 MB of memory"):
        check_room(2_000_000, "")
    with pytest.raises(ValueError, match="GB of memory"):
        ed.LogitStore.from_arrays([np.full((50_000, 4), 2.0)])


def test_without_limits_the_machine_is_used(confine):
    whole = 64, psutil.virtual_memory().total
    assert (_machine.usable_cores(), _machine.usable_memory()) == whole
    unlimited = {
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory.max": "max",
    }
    confine(V1, unlimited)
    assert (_machine.usable_cores(), _machine.usable_memory()) == whole


def test_what_the_user_asks_for_outranks_the_limits(confine, monkeypatch):
    confine(*LIMITS["version 2, in a container"])
    assert Resources.checked(8, "2GB") == Resources(threads=8, memory=2 * 10**9)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "64")
    assert Resources.checked().threads == 64
