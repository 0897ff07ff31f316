"""The choice of a device, and torch's process-wide settings while a job runs on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ensemble_diag._machine import usable_cores
from ensemble_diag._messages import option, warn

_HAVE_TF32 = ("cuda",)  # The device types on which the TF32 switches have an effect.


def choose_device(asked: str | torch.device | None) -> torch.device:
    """Return the requested device after checking that it works, or else the best available one."""
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(
            f"torch cannot use the device {str(asked)!r} here. Leave {option('device')} out to use the best "
            "available one."
        ) from error
    return torch.device(asked)


def is_out_of_memory(error: Exception | None) -> bool:
    """Return whether an error means that the device is out of memory. MPS raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def uses_tf32(asked: bool, device: torch.device) -> bool:
    """Return whether TF32 takes effect, and warn if it is requested on a device that lacks it."""
    if asked and device.type not in _HAVE_TF32:
        warn(
            f"{option('tf32', True)} has no effect on the device {str(device)!r}, which computes in full "
            "float32."
        )
        return False
    return bool(asked)


@contextmanager
def computing(device: torch.device, *, tf32: bool) -> Iterator[None]:
    """Set torch's thread count and TF32 switches for a job, and restore them afterwards."""
    with ExitStack() as undo:
        threads, cores = torch.get_num_threads(), usable_cores()  # torch ignores a container's CPU quota.
        if threads > cores and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(cores)
        if device.type in _HAVE_TF32:
            _set_tf32(tf32, undo)
        yield


def _set_tf32(allowed: bool, undo: ExitStack) -> None:
    """Set both the old and the new TF32 switches, because reading an old one raises unless they agree."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    for switch in [*switches, backends.mkldnn.matmul]:  # The old matmul switch also sets the CPU's.
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):  # The caller uses only the new switches.
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = allowed
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if allowed else "highest")
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed else "ieee"
