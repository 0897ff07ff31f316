"""Batches of a split's examples, in which each example appears once with its own label and id."""

import hashlib
import multiprocessing
import os
import pickle
import shutil
import sys
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from ensemble_diag._machine import usable_cores
from ensemble_diag._messages import listing, option, warn
from ensemble_diag.zoo.datasets import open_images
from ensemble_diag.zoo.devices import BATCH_SIZE, cuda_batch_size
from ensemble_diag.zoo.images import ImageSet, Pixels
from ensemble_diag.zoo.preprocessing import Geometry, Transform

_KEYS = (
    ("image", "images", "input", "inputs", "pixel_values", "x"),
    ("label", "labels", "target", "targets", "y"),
    ("id", "ids", "example_id", "example_ids"),
)
_ITEMS = "an input, (input, label), (input, label, id), or a dict with the keys 'input', 'label' and 'id'"
_FINGERPRINT_ROWS = 64


class BadDataError(ValueError):
    """An error in the examples themselves, on which every model would fail."""


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """The inputs of one batch, with their labels and ids if the data have them."""

    inputs: torch.Tensor
    labels: list[Any] | None  # A list, because a tensor from a worker keeps a file open while it lives.
    ids: list[Any] | None

    def pin_memory(self) -> Self:
        """Pin the inputs, unless they are already on a GPU. A DataLoader calls this method."""
        return replace(self, inputs=self.inputs.pin_memory()) if self.inputs.is_cpu else self


@dataclass(frozen=True, eq=False)
class ImageExamples:
    """The examples of a split, whether they come from files or from the user's Dataset or DataLoader."""

    dataset: Any
    first: Any  # The data set's first item, whose size determines the default batch size and workers.
    provenance: dict[str, Any]
    images: ImageSet | None = None  # This is set if the user named a folder, a file or a manifest.
    loader: DataLoader | None = None  # The user's loader, whose settings are copied.
    raw: bool = True  # Whether the inputs are images that still need preprocessing.
    on_gpu: bool = False  # Whether the data set holds GPU tensors, which a forked process cannot use.

    @property
    def name(self) -> str | None:
        return None if self.images is None else self.images.name

    @property
    def size(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    def batches(
        self,
        transform: Transform | None,
        *,
        batch_size: int | None,
        workers: int | None,
        device: torch.device,
    ) -> Generator[ImageBatch, None, None]:
        """Yield batches in the order of the data set, even if the user's loader shuffles."""
        like = DataLoader(self.dataset, BATCH_SIZE) if self.loader is None else self.loader
        collate = partial(_collate, like.collate_fn, transform, self.images)
        if batch_size is None and self.loader is None and device.type == "cuda":
            batch_size = cuda_batch_size(self._first_input(collate), device)
        batch_size = batch_size or like.batch_size or BATCH_SIZE
        if self.images is not None and _can_slice(self.images, transform):
            yield from _slices(self.images, batch_size)
            return
        # A subclass or another collate function may change each item.
        if type(self.dataset) is TensorDataset and like.collate_fn is default_collate:
            for start in range(0, len(self.dataset), batch_size):
                yield _raise_if_error(_collate(tuple, None, None, self.dataset[start : start + batch_size]))
            return
        processes, threads = self._processes_and_threads(like, collate, workers, batch_size, device)
        loader = DataLoader(
            self.dataset,
            # A loader without a batch sampler has a data set that makes its own batches.
            batch_size=None if like.batch_sampler is None else batch_size,
            collate_fn=list if threads else collate,
            num_workers=processes,
            worker_init_fn=like.worker_init_fn,
            multiprocessing_context=like.multiprocessing_context if processes else None,
            pin_memory=device.type == "cuda" and not threads,
        )
        try:
            for batch in _map_on_threads(collate, loader, threads) if threads else loader:
                yield _raise_if_error(batch)
        except RuntimeError as error:
            if "exited unexpectedly" not in str(error) or _can_fork(like.multiprocessing_context):
                raise
            raise BadDataError(
                "A worker process ended. Here each worker imports your script again, so the script needs an "
                "`if __name__ == '__main__':` guard, and a data set's class must be in a file, not in a "
                f"notebook. Fix that, or pass {option('workers', 0)}."
            ) from error

    def _first_input(self, collate: Callable[[Any], Any]) -> torch.Tensor:
        return _raise_if_error(collate([self.first])).inputs

    def _processes_and_threads(
        self,
        like: DataLoader,
        collate: Callable[[Any], Any],
        asked: int | None,
        batch_size: int,
        device: torch.device,
    ) -> tuple[int, int]:
        """Return how many processes and threads prepare batches. At most one is above 0."""
        if isinstance(self.dataset, IterableDataset):  # Every worker would repeat the whole stream.
            return 0, 0
        forks = _can_fork(like.multiprocessing_context)
        if asked is None and self.loader is None:
            count = 0 if self.on_gpu else default_workers(device)
            if not count:
                return 0, 0
            if forks:
                fitting = _workers_that_fit(batch_size * self._first_input(collate).nbytes)
                if fitting >= count or self.images is None:
                    return min(fitting, count), 0
            elif self.images is None:  # The user's Dataset may not be thread-safe.
                warn(
                    "Worker processes cannot be forked here, so the main process reads the Dataset. If "
                    "that is slow, put the script under `if __name__ == '__main__':` and pass "
                    f"{option('workers')}."
                )
            return 0, count if self.raw else 0
        count = like.num_workers if asked is None else asked
        if count and not forks and (fault := _pickling_error((self.dataset, collate, like.worker_init_fn))):
            warn(
                f"The data cannot be sent to worker processes ({fault}), so the main process reads them. To "
                "use workers, define the data set and its functions at the top of a file, with no lambda."
            )
            return 0, 0
        return count, 0


def open_examples(data: Any, *, root: Any, download: bool) -> ImageExamples:
    """Check the `data` argument of `collect`, and open it."""
    if isinstance(data, str | os.PathLike):
        images = open_images(os.fspath(data), root=root, download=download)
        provenance = {**images.provenance, "name": images.name, "fingerprint": _fingerprint(images)}
        return ImageExamples(range(len(images)), 0, provenance, images)
    loader, dataset = (data, data.dataset) if isinstance(data, DataLoader) else (None, data)
    if not isinstance(dataset, Dataset) and loader is None:
        raise ValueError(
            "The data must be a DataLoader, a Dataset, an image folder, an .npz file or a manifest's name, "
            f"not {type(data).__name__}. Wrap tensors in torch.utils.data.TensorDataset."
        )
    first = _first_item(dataset)
    if loader is not None and not isinstance(dataset, IterableDataset):
        _check_sampler(loader)
    _warn_of_text_order(getattr(dataset, "classes", None))
    raw = loader is None and _is_image(_parts(first)[0])
    on_gpu = loader is None and any(torch.is_tensor(part) and not part.is_cpu for part in _parts(first))
    provenance = {"source": type(dataset).__name__, "fingerprint": _fingerprint(dataset)}
    examples = ImageExamples(dataset, first, provenance, loader=loader, raw=raw, on_gpu=on_gpu)
    if isinstance(dataset, IterableDataset) and all(part is None for part in _parts(first)[1:]):
        raise ValueError(
            "An IterableDataset with neither labels nor ids could come in a different order for each model "
            "without being noticed. Yield {'input': ..., 'id': ...}, or use a Dataset that has an index."
        )
    return examples


def _fingerprint(data: Any) -> str | None:
    """Describe the data by their size and a digest of a few examples, so that a later job notices a change.

    A data set other than a `TensorDataset` may compute its items at random, so only its size is used.
    """
    if not isinstance(data, Sized):
        return None
    rows, digest = np.linspace(0, len(data) - 1, _FINGERPRINT_ROWS, dtype=int), hashlib.sha256()
    if isinstance(data, ImageSet):
        digest.update(repr(None if data.labels is None else data.labels.tolist()).encode())
        for row in data.rows[rows]:
            digest.update(data.pictures.stored_bytes(row))
    elif isinstance(data, TensorDataset):
        for tensor in data.tensors:
            digest.update(
                tensor[rows.tolist()].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            )
    else:
        return f"{len(data):,} examples"
    return f"{len(data):,} examples with the digest {digest.hexdigest()[:12]}"


def _first_item(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset):
        if isinstance(dataset, Iterator):
            raise ValueError(
                "The data set is an iterator, which can be read only once. Define __iter__ to start afresh."
            )
        first = next(iter(dataset), None)
    else:
        first = dataset[0] if len(dataset) else None
    if first is None:
        raise ValueError("The data set is empty.")
    return first


def _check_sampler(loader: DataLoader) -> None:
    """Refuse a loader that would not give each example of its data set exactly once."""
    draws = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    counts = Counter(row for draw in draws for row in np.ravel(draw).tolist())
    faults = {
        "repeats": [row for row, count in counts.items() if count > 1],
        "leaves out": [row for row in range(len(loader.dataset)) if row not in counts],
    }
    for fault, rows in faults.items():
        if rows:
            raise ValueError(
                f"The DataLoader {fault} {len(rows):,} of {len(loader.dataset):,} examples (first: "
                f"{_example(loader.dataset, rows[0])}), as drop_last=True and weighted or distributed "
                "samplers do. Pass its Dataset to score every example, or a Subset of it to score some."
            )


def _example(dataset: Any, row: int) -> str:
    """Describe an example in a message, by its id if it has one."""
    item = dataset[row]
    has_id = isinstance(item, tuple | list) and len(item) == 3
    return f"id {np.asarray(item[2]).tolist()!r}" if has_id else f"row {row:,}"


def _warn_of_text_order(classes: Any) -> None:
    """Warn if numbered classes are sorted as text, as torchvision's ImageFolder sorts them."""
    names = [str(name) for name in classes] if isinstance(classes, list) else []
    if all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        warn(
            f"The data set numbers its classes in text order ({listing(names, most=4)}), so the class named "
            "'10' does not have label 10. If it should, pass the folder's path in place of the data set."
        )


def _is_image(value: Any) -> bool:
    return hasattr(value, "getbands")  # This recognises a PIL image without importing PIL.


def _parts(item: Any) -> tuple[Any, ...]:
    """Split an example or a batch into its input, label and id. A missing part is None."""
    if isinstance(item, Mapping):
        parts = tuple(next((item[key] for key in keys if key in item), None) for keys in _KEYS)
        if parts[0] is None:
            raise BadDataError(f"The examples have the keys {listing(item)}. Each must be {_ITEMS}.")
        return parts
    if not isinstance(item, tuple | list):
        return item, None, None
    if not 1 <= len(item) <= 3:
        raise BadDataError(f"The examples have {len(item)} parts. Each must be {_ITEMS}.")
    return (*item, None, None)[:3]


def _can_slice(images: ImageSet, transform: Transform | None) -> bool:
    """Return whether the images are in an array, and already have the size that the models need."""
    in_array = isinstance(images.pictures, Pixels)
    return in_array and isinstance(transform, Geometry) and not transform.changes(images.image(0))


def _slices(images: ImageSet, batch_size: int) -> Iterator[ImageBatch]:
    """Yield batches of bytes straight from an array. Grey images keep their single channel."""
    array = cast(Pixels, images.pictures).load()
    in_order = np.array_equal(images.rows, np.arange(len(array)))
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        block = array[rows if in_order else images.rows[rows]]
        pixels = torch.from_numpy(np.require(block, requirements=["C", "W"]))  # This copies only if needed.
        labels, ids = (
            None if column is None else column[rows].tolist() for column in (images.labels, images.ids)
        )
        yield ImageBatch(pixels.reshape(*pixels.shape[:3], -1), labels, ids)


def _raise_if_error(batch: ImageBatch | ValueError) -> ImageBatch:
    if isinstance(batch, ValueError):
        raise batch
    return batch


def _collate(
    collate: Callable[[Any], Any], transform: Transform | None, images: ImageSet | None, items: Any
) -> ImageBatch | ValueError:
    """Read, preprocess and stack the items of one batch, possibly in a worker process.

    A ValueError is returned instead of raised, because torch would add its traceback to the message.
    """
    try:
        if images is not None:
            items = [_read(images, row) for row in items]
        if transform is not None:
            items = _transformed(items, transform)
        inputs, labels, ids = _parts(collate(items))
        if not isinstance(inputs, torch.Tensor):
            raise BadDataError(f"The inputs of a batch must be one tensor, not a {type(inputs).__name__}.")
        # An expanded tensor cannot be pinned, and a model may need to view its input.
        batch = ImageBatch(inputs.contiguous(), _as_list(labels), _as_list(ids))
        if any(column is not None and len(column) != len(inputs) for column in (batch.labels, batch.ids)):
            raise BadDataError("A batch must have one label and one id for each input, if it has any.")
        return batch
    except ValueError as error:
        return error


def _read(images: ImageSet, row: int) -> tuple[Any, ...]:
    try:
        image = images.image(row)
    except (ValueError, OSError) as error:
        raise BadDataError(str(error)) from error
    return image, *(None if column is None else column[row].item() for column in (images.labels, images.ids))


def _transformed(items: list[Any], transform: Transform) -> list[dict[str, Any]]:
    done = []
    for image, label, name in map(_parts, items):
        parts = {"input": transform(image.convert("RGB")), "label": label, "id": name}
        done.append({key: part for key, part in parts.items() if part is not None})
    if len(shapes := {np.shape(item["input"]) for item in done}) > 1:
        raise ValueError(
            f"The images differ in size ({listing(sorted(map(tuple, shapes)), most=2)}), and this model's "
            "preprocessing does not make them equal. Give a preprocessing= with 'resize' and 'crop'."
        )
    return done


def _as_list(values: Any) -> list[Any] | None:
    if values is None:
        return None
    return values.tolist() if hasattr(values, "tolist") else list(values)


# Worker processes and threads.

_MAX_WORKERS = 16  # Each worker holds decoded batches in memory.


def default_workers(device: torch.device) -> int:
    """Return the default number of workers. It is 0 on a CPU, where the network needs every core."""
    return 0 if device.type == "cpu" else min(usable_cores() - 1, _MAX_WORKERS)


def _workers_that_fit(batch_bytes: int) -> int:
    """Return how many worker processes have room for their batches in shared memory.

    Docker gives a container only 64 MB by default, and a worker that finds it full is killed. Each worker
    keeps two batches there, and the main process up to two more.
    """
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:  # Only Linux keeps shared memory in a file system of limited size.
        return sys.maxsize
    return max(free // max(2 * batch_bytes, 1) - 1, 0)


def _can_fork(context: Any = None) -> bool:
    """Return whether workers are forked. Other start methods pickle the data and rerun the user's script."""
    if context is not None:
        return bool(context.get_start_method() == "fork")
    chosen = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return chosen == "fork" and not multiprocessing.current_process().daemon  # A daemon cannot fork.


def _pickling_error(work: object) -> str | None:
    """Return the reason why an object cannot be sent to a worker process, or None if it can."""
    try:
        with Path(os.devnull).open("wb") as nowhere:
            pickle.dump(work, nowhere, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return str(error)
    except RuntimeError:  # Shared values and locks can be pickled, but only while a process starts.
        pass
    return None


def _map_on_threads(work: Callable[[Any], Any], tasks: Iterable[Any], threads: int) -> Iterator[Any]:
    """Apply a function to tasks on threads, in order, keeping only a few results in memory."""
    with ThreadPoolExecutor(threads, thread_name_prefix="ensemble-diag-decoder") as pool:
        waiting: deque[Future[Any]] = deque()
        for task in tasks:
            waiting.append(pool.submit(work, task))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
