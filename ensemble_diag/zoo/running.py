"""One pass over the examples, for one model or for several models that share the images."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ensemble_diag._messages import check_name, checked_count
from ensemble_diag._progress import Progress
from ensemble_diag.scores.conversion import KINDS
from ensemble_diag.zoo.batches import ImageBatch
from ensemble_diag.zoo.devices import choose_device, is_out_of_memory, uses_tf32
from ensemble_diag.zoo.models import ModelSpec
from ensemble_diag.zoo.preprocessing import Preprocessing, from_user


@dataclass(eq=False)
class ModelRun:
    """The state of one model during a pass. It ends with either logits or an error."""

    model: ModelSpec
    module: nn.Module
    chunk: int = sys.maxsize  # The largest number of rows in one forward pass.
    outputs: list[torch.Tensor] = field(default_factory=list)
    error: Exception | None = None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Record any exception as this model's error, so that the other models continue."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Their variables hold GPU memory.
            self.outputs, self.error = [], error

    def logits(self) -> np.ndarray:
        return torch.cat(self.outputs).numpy()


@dataclass(frozen=True)
class Runner:
    """Feeds batches to models on a device, and gathers their logits."""

    device: torch.device
    half: bool
    n_classes: int | None  # This is None if the data do not give the number of classes.
    top_label: int = 0

    def run(
        self, runs: list[ModelRun], batches: Iterable[ImageBatch], total: int | None
    ) -> tuple[list[Any] | None, list[Any] | None]:
        """Fill the runs with logits, and return the labels and ids of the examples."""
        labels, ids = [], []
        with ExitStack() as stack:
            for run in runs:
                with run.guarded():
                    stack.enter_context(_in_eval_mode_on(run.module, self.device))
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
        """Run a model on a batch, halving the rows of a forward pass until it fits in memory."""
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
            # Some models modify their input, so a retry or the next model needs its own copy.
            output = module(rows.to(self.device, dtype, non_blocking=True, copy=True))
            logits = _logits_in(output, len(rows)).to("cpu", torch.float32, copy=True)
        _check_head(logits.shape[1], self.n_classes, self.top_label)
        return logits


@contextmanager
def _in_eval_mode_on(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a module to a device and into eval mode, and restore its device and modes afterwards."""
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
    """Extract the (example, class) logits from a model's output."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    elif isinstance(output, tuple | list) and output:
        # A tuple may also hold features or auxiliary heads, so only a name identifies the logits.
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
    """Check that a model has one output for each class."""
    if n_classes is None and top_label >= max(n_columns, 2):
        raise ValueError(f"Its head has {n_columns:,} columns, but the labels go up to {top_label:,}.")
    if n_classes in (None, max(n_columns, 2)):  # One column represents two classes.
        return
    advice = (
        "Column 0 is probably TensorFlow's background class: wrap the model so that it returns logits[:, 1:]."
        if (n_columns, n_classes) == (1001, 1000)
        else "It was trained on other classes: check the weights and the data."
    )
    raise ValueError(f"Its head has {n_columns:,} columns, but there are {n_classes:,} classes. {advice}")


@dataclass(frozen=True)
class Settings:
    """The options of a collection job, checked and with defaults that suit the device."""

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
