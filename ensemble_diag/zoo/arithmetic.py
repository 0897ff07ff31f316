"""torch's settings for the whole process, as a job needs them, and afterwards as they were."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ensemble_diag._machine import usable_cores
from ensemble_diag._messages import option, warn

_HAVE_TF32 = ("cuda",)


def uses_tf32(asked: bool, device: torch.device) -> bool:
    if asked and device.type not in _HAVE_TF32:
        warn(
            f"{option('tf32', True)} has no effect on the device {str(device)!r}, which computes in full "
            "float32."
        )
        return False
    return bool(asked)


@contextmanager
def computing(device: torch.device, *, tf32: bool) -> Iterator[None]:
    with ExitStack() as undo:
        threads, cores = torch.get_num_threads(), usable_cores()  # torch does not look at a CPU quota
        if threads > cores and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(cores)
        if device.type in _HAVE_TF32:
            _set_tf32(tf32, undo)
        yield


def _set_tf32(allowed: bool, undo: ExitStack) -> None:
    """torch has old switches and new ones, and reading an old one raises unless they agree."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    for switch in [*switches, backends.mkldnn.matmul]:  # the old switch for matrices moves the CPU's too
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):  # the caller has left the old ones behind
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = allowed
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if allowed else "highest")
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed else "ieee"
