"""One pass over the examples, for one model or for several models that share the images.

Each batch is uploaded once, and every model makes its own input from that copy. Logits stay on the device
until many have accumulated, so the host prepares the next batch while the device computes.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ensemble_diag._messages import check_name, checked_count
from ensemble_diag._progress import Progress
from ensemble_diag.scores.conversion import KINDS
from ensemble_diag.zoo.batches import ImageBatch
from ensemble_diag.zoo.devices import choose_device, is_out_of_memory, upload, uses_tf32
from ensemble_diag.zoo.models import ModelSpec
from ensemble_diag.zoo.preprocessing import Normaliser, Preprocessing, from_user

_MAX_PENDING_BYTES = 2**24  # The size of each model's buffer of logits on the device.


@dataclass(eq=False)
class ModelRun:
    """The state of one model during a pass. It ends with either logits or an error."""

    model: ModelSpec
    module: nn.Module
    normalise: Normaliser | None = None
    chunk: int = sys.maxsize  # The largest number of rows in one forward pass.
    n_rows: int = 0  # The number of examples that have logits.
    pending: torch.Tensor | None = None  # A buffer on the device, whose first rows are not yet fetched.
    n_pending: int = 0
    fetched: list[torch.Tensor] = field(default_factory=list)
    error: Exception | None = None

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The floating-point type of the model's weights, if it has any."""
        return next((weight.dtype for weight in self.module.parameters() if weight.is_floating_point()), None)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Record any exception as this model's error, so that the other models continue."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Their variables hold GPU memory.
            self.pending, self.fetched, self.error = None, [], error

    def append(self, logits: torch.Tensor) -> None:
        """Copy logits into the buffer as float32, and fetch its contents whenever it is full.

        The model may reuse its output. Keeping a small tensor for each batch would also fragment the memory.
        """
        n_columns = logits.shape[1]
        if self.pending is None:
            shape = max(_MAX_PENDING_BYTES // max(4 * n_columns, 1), 1), n_columns
            self.pending = torch.empty(shape, dtype=torch.float32, device=logits.device)
        if n_columns != self.pending.shape[1]:
            raise ValueError(
                f"It returns {n_columns:,} columns at example {self.n_rows:,}, and {self.pending.shape[1]:,} "
                "before it. A classifier returns the same classes for every batch."
            )
        while count := min(logits.shape[0], self.pending.shape[0] - self.n_pending):
            self.pending[self.n_pending : self.n_pending + count] = logits[:count]
            self.n_pending += count
            self.n_rows += count
            logits = logits[count:]
            if self.n_pending == self.pending.shape[0]:
                self.fetch()

    def fetch(self) -> None:
        """Copy the pending logits to the host. This waits for the device."""
        if self.pending is not None:
            self.fetched.append(self.pending[: self.n_pending].to("cpu", copy=True))
            self.n_pending = 0

    def logits(self) -> np.ndarray:
        return torch.cat(self.fetched).numpy()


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
        labels, ids, n_rows = [], [], 0
        with ExitStack() as stack:
            for run in runs:
                with run.guarded():
                    stack.enter_context(_in_eval_mode_on(run.module, self.device))
                    if run.model.preprocessing:
                        run.normalise = run.model.preprocessing.normaliser(self.device)
            label = runs[0].model.name + (f" and {len(runs) - 1} more" if runs[1:] else "")
            progress = stack.enter_context(Progress(label, total))
            for batch in batches:
                if all(run.error is not None for run in runs):
                    break
                self._feed_batch(runs, batch.inputs, n_rows)
                n_rows += len(batch.inputs)
                labels += batch.labels or []
                ids += batch.ids or []
                progress.update(len(batch.inputs))
            for run in runs:
                with run.guarded():
                    run.fetch()
                    run.pending = None
        return labels or None, ids or None

    def _feed_batch(self, runs: list[ModelRun], inputs: torch.Tensor, first_row: int) -> None:
        """Run every model on a batch that starts at the example `first_row`.

        This normally takes one upload. A model that runs out of memory falls behind the others, and catches
        up on smaller uploads, so that the batch itself need not fit on the device.
        """
        end = first_row + len(inputs)
        while unfinished := [run for run in runs if run.error is None and run.n_rows < end]:
            start = min(run.n_rows for run in unfinished)
            behind = [run for run in unfinished if run.n_rows == start]
            stop = min(start + max(run.chunk for run in behind), end)
            self._feed(behind, inputs[start - first_row : stop - first_row])

    def _feed(self, runs: list[ModelRun], inputs: torch.Tensor) -> None:
        """Upload inputs and run models on them. One that runs out of memory halves its chunk and stops."""
        uploaded = wait = None
        for run in runs:
            ran_out = False
            with run.guarded():
                try:
                    if uploaded is None:
                        uploaded, wait = upload(inputs, self.device)
                    for start in range(0, len(inputs), run.chunk):
                        self._forward(run, uploaded[start : start + run.chunk])
                except RuntimeError as error:
                    if not is_out_of_memory(error) or len(inputs) == 1:
                        raise
                    ran_out = True
                if ran_out:  # The traceback, which held the failed attempt's tensors, is gone by now.
                    run.chunk = max(min(run.chunk, len(inputs)) // 2, 1)
                    torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use the memory that torch has cached.
        del uploaded  # A failed model's traceback keeps this frame alive.
        if wait is not None:
            # The upload follows the previous batch's kernels, and this batch's are queued behind it. The
            # device therefore stays busy, the host stays one batch ahead, and a data set may reuse its
            # buffer.
            wait()

    def _forward(self, run: ModelRun, rows: torch.Tensor) -> None:
        """Run a model on some uploaded rows, and append its logits."""
        with torch.inference_mode():
            # Some models modify their input, so each forward pass gets a new tensor.
            inputs = run.normalise(rows) if run.normalise else rows.clone()
            if inputs.is_floating_point():
                inputs = inputs.to(dtype=run.dtype)
            with torch.autocast(self.device.type) if self.half else nullcontext():
                logits = _logits_in(run.module(inputs), len(rows))
            _check_head(logits.shape[1], self.n_classes, self.top_label)
            run.append(logits)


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
        else "Check the weights and the data. If a stored model has the wrong head, start a new store."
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
