"""Everything that depends on the device: choosing it, copying to it, batch sizes and torch's settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ensemble_diag._machine import usable_cores
from ensemble_diag._messages import option, warn

_HAVE_TF32 = ("cuda",)  # The device types on which the TF32 switches have an effect.

BATCH_SIZE = 64  # The default on every device but CUDA.
_MAX_BATCH_SIZE = 1024
_MAX_BATCH_BYTES = 40 * 10**6  # Up to 16 workers each keep two batches in the host's memory.
# A rough allowance of GPU memory for each input value. It is twice what two of VGG's first feature maps,
# with 64 channels for every 3 of the input, and a workspace of the same size take in float32.
_BYTES_PER_VALUE = 700

# Only torch's CUDA allocator raises OutOfMemoryError. These parts of messages identify the other allocators.
_OUT_OF_MEMORY = (
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "DEVICE_ALLOCATION_FAILED",
    "MPS backend out of memory",
    "DefaultCPUAllocator",
)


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


def cuda_batch_size(example: torch.Tensor, device: torch.device) -> int:
    """Choose a power of two that suits the GPU's memory, given the input of one example.

    The total memory is used instead of the free memory, so that a job computes the same logits every time.
    If the estimate is too large, the runner halves it.
    """
    memory = torch.cuda.get_device_properties(device).total_memory
    on_device = memory // max(example.numel() * _BYTES_PER_VALUE, 1)
    on_host = _MAX_BATCH_BYTES // max(example.nbytes, 1)
    return 1 << (max(min(on_device, on_host, _MAX_BATCH_SIZE), 1).bit_length() - 1)


def upload(inputs: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, Callable[[], None]]:
    """Start to copy a tensor to the device. Return the copy, and a function that waits until it is made.

    Only a copy from the host to CUDA is asynchronous, because later kernels on its stream wait for it. In
    other directions, and on MPS, `non_blocking` can give wrong values.
    """
    if device.type == "cuda" and inputs.is_cpu:
        copy = inputs.pin_memory().to(device, non_blocking=True)
        return copy, torch.cuda.current_stream(device).record_event().synchronize
    if device.type == "mps" and inputs.dtype == torch.float64:  # MPS has no float64.
        inputs = inputs.float()
    return inputs.to(device), lambda: None


def is_out_of_memory(error: Exception | None) -> bool:
    """Return whether an error means that the device is out of memory."""
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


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
    """Set torch's current GPU, thread count and TF32 switches for a job, and restore them afterwards."""
    with ExitStack() as undo:
        if device.type == "cuda":  # A DataLoader's pinning thread would otherwise take memory on GPU 0.
            undo.enter_context(torch.cuda.device(device))
        threads, cores = torch.get_num_threads(), usable_cores()  # torch ignores a container's CPU quota.
        if threads > cores and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(cores)
        if device.type in _HAVE_TF32:
            _set_tf32(tf32, undo)
        yield


def _set_tf32(allowed: bool, undo: ExitStack) -> None:
    """Allow or forbid TF32 on CUDA, and register callbacks that restore every switch exactly.

    An operation's switch follows `cudnn.fp32_precision`, and that follows `backends.fp32_precision`, until
    it is set. The cuDNN operations start in a state that follows too but cannot be set again, so in that
    state they are steered only through their parent. torch's older `allow_tf32` switches raise when they are
    read unless they agree with these, so they are set too wherever that can be undone.
    """
    backends, cudnn = torch.backends, torch.backends.cudnn
    precision = "tf32" if allowed else "ieee"

    # A switch reports its own value only while its parents are unset.
    generic, backends.fp32_precision = backends.fp32_precision, "none"
    undo.callback(setattr, cudnn, "fp32_precision", cudnn.fp32_precision)
    cudnn.fp32_precision = "none"
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    own_values = [(switch, switch.fp32_precision) for switch in operations]
    cudnn.fp32_precision = "ieee"
    settable = [
        (switch, own) for switch, own in own_values if (own, switch.fp32_precision) != ("tf32", "ieee")
    ]
    cudnn.fp32_precision = "none"

    on_cpu = backends.mkldnn.matmul  # The old switch for matrix products sets this one too.
    for switch, own in [*settable, (on_cpu, on_cpu.fp32_precision)]:
        undo.callback(setattr, switch, "fp32_precision", own)
    with suppress(RuntimeError):  # The caller uses only the new switches.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if allowed else "highest")
    if len(settable) == len(operations):
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = allowed

    backends.fp32_precision, cudnn.fp32_precision = generic, precision
    for switch, _ in settable:
        switch.fp32_precision = precision
