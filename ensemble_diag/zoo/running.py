"""One pass over the examples, for one model or for several that share a preprocessing."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ensemble_diag._machine import usable_cores
from ensemble_diag._messages import check_name, checked_count, option, warn
from ensemble_diag._progress import Progress
from ensemble_diag.scores.conversion import KINDS
from ensemble_diag.zoo.batches import ImageBatch
from ensemble_diag.zoo.models import ModelSpec
from ensemble_diag.zoo.preprocessing import Preprocessing, from_user


def is_out_of_memory(error: Exception | None) -> bool:
    """MPS raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@dataclass(eq=False)
class ModelRun:
    """A model on its way through the examples. It ends with logits, or with an error."""

    model: ModelSpec
    module: nn.Module
    chunk: int = sys.maxsize  # the most rows that it is given at once
    outputs: list[torch.Tensor] = field(default_factory=list)
    error: Exception | None = None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A model may raise anything, and that must stop no other."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold on to the GPU's memory
            self.outputs, self.error = [], error

    def logits(self) -> np.ndarray:
        return torch.cat(self.outputs).numpy()


@dataclass(frozen=True)
class Runner:
    device: torch.device
    half: bool
    n_classes: int | None  # None where only a model's head can tell
    top_label: int = 0

    def run(
        self, runs: list[ModelRun], batches: Iterable[ImageBatch], total: int | None
    ) -> tuple[list[Any] | None, list[Any] | None]:
        """Fill the runs, and return the labels and ids of the batches that they saw."""
        labels, ids = [], []
        with ExitStack() as stack:
            for run in runs:
                with run.guarded():
                    stack.enter_context(_lent(run.module, self.device))
            label = runs[0].model.name + (f" and {len(runs) - 1} more" if runs[1:] else "")
            progress = stack.enter_context(Progress(label, total))
            for batch in batches:
                if not (alive := [run for run in runs if run.error is None]):
                    break
                for run in alive:
                    with run.guarded():
                        self._feed(run, batch.inputs)
                labels += batch.labels or []
                ids += batch.ids or []
                progress.update(len(batch.inputs))
        return labels or None, ids or None

    def _feed(self, run: ModelRun, inputs: torch.Tensor) -> None:
        while len(inputs):
            rows = inputs[: run.chunk]
            try:
                run.outputs.append(self._forward(run.module, rows))
                inputs = inputs[len(rows) :]
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(rows) == 1:
                    raise
                run.chunk = len(rows) // 2

    def _forward(self, module: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        dtype = next(floats, rows.dtype) if rows.is_floating_point() else rows.dtype
        with torch.inference_mode(), ExitStack() as precision:
            if self.half:
                precision.enter_context(torch.autocast(self.device.type))
            # A copy, since some models change their input, which a retry or the next model would see.
            output = module(rows.to(self.device, dtype, non_blocking=True, copy=True))
            logits = _logits_in(output, len(rows)).to("cpu", torch.float32, copy=True)
        _check_head(logits.shape[1], self.n_classes, self.top_label)
        return logits


@contextmanager
def _lent(module: nn.Module, device: torch.device) -> Iterator[None]:
    """The module on the device and in eval mode, and afterwards as it came."""
    modes = {part: part.training for part in module.modules()}
    home = next((tensor.device for tensor in [*module.parameters(), *module.buffers()]), device)
    try:
        module.to(device)
        module.eval()
        yield
    finally:
        module.to(home)
        for part, training in modes.items():
            part.training = training


def _logits_in(output: Any, n_rows: int) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    elif isinstance(output, tuple | list) and output:
        # Of features, auxiliary heads and logits, only a name can say which is which.
        output = getattr(output, "logits", output[0] if len(output) == 1 else output)
    if not isinstance(output, torch.Tensor):
        raise ValueError(
            f"It returns a {type(output).__name__} with nothing named 'logits'. "
            "Wrap it in a module that returns only the logits."
        )
    if output.ndim not in (1, 2) or len(output) != n_rows:
        raise ValueError(
            f"It returns the shape {tuple(output.shape)} for {n_rows:,} examples. "
            "A classifier returns (example, class)."
        )
    return output.reshape(n_rows, -1)


def _check_head(n_columns: int, n_classes: int | None, top_label: int) -> None:
    if n_classes is None and top_label >= max(n_columns, 2):
        raise ValueError(f"Its head has {n_columns:,} columns, but the labels go up to {top_label:,}.")
    if n_classes in (None, max(n_columns, 2)):  # one column stands for two classes
        return
    advice = (
        "Column 0 is probably TensorFlow's background class: wrap the model so that it returns logits[:, 1:]."
        if (n_columns, n_classes) == (1001, 1000)
        else "It was trained on other classes: check the weights and the data."
    )
    raise ValueError(f"Its head has {n_columns:,} columns, but there are {n_classes:,} classes. {advice}")


# How a job runs: the user's options, checked, with defaults that suit the device.


@dataclass(frozen=True)
class Settings:
    device: torch.device
    batch_size: int | None
    workers: int | None
    share: int
    half: bool
    tf32: bool
    preprocessing: Preprocessing | None
    recrop: bool
    kind: str | None
    overwrite: bool

    @classmethod
    def checked(
        cls,
        *,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
        share: int | None = None,
        half: bool = False,
        tf32: bool = False,
        preprocessing: Any = None,
        recrop: bool = False,
        kind: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        for name, value, least in (
            ("batch_size", batch_size, 1),
            ("workers", workers, 0),
            ("share", share, 1),
        ):
            if value is not None:
                checked_count(name, value, least)
        if kind is not None:
            check_name("kind", kind, KINDS)
        chosen = choose_device(device)
        # On a CPU the network costs far more than decoding, and a model that runs alone is stored sooner.
        share = share or (1 if chosen.type == "cpu" else 8)
        users = None if preprocessing is None else from_user(preprocessing)
        tf32 = uses_tf32(tf32, chosen)
        return cls(chosen, batch_size, workers, share, bool(half), tf32, users, recrop, kind, overwrite)


def choose_device(asked: str | torch.device | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(
            f"torch cannot use the device {str(asked)!r} here. Leave {option('device')} out to take the best "
            "there is."
        ) from error
    return torch.device(asked)


# torch's settings for the whole process, as a job needs them, and afterwards as they were.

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
