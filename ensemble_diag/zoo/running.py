"""One pass over the examples, for one model or for several that share a preprocessing."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ensemble_diag._progress import Progress
from ensemble_diag.zoo.batches import Batch
from ensemble_diag.zoo.models import Model


def is_out_of_memory(error: Exception | None) -> bool:
    """MPS raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@dataclass(eq=False)
class ModelRun:
    """A model on its way through the examples. It ends with logits, or with an error."""

    model: Model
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
        self, runs: list[ModelRun], batches: Iterable[Batch], total: int | None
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
