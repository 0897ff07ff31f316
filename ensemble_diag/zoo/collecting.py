"""`collect`, as users call it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ensemble_diag.store import LogitStore, open_store
from ensemble_diag.store.collecting import refresh
from ensemble_diag.zoo.batches import open_examples
from ensemble_diag.zoo.checks import warn_of_mixed_weights
from ensemble_diag.zoo.job import CollectionJob, raise_failures
from ensemble_diag.zoo.model_list import listed_models, shard_of
from ensemble_diag.zoo.preprocessing import Transform
from ensemble_diag.zoo.settings import Settings


def collect(
    store: LogitStore | str | os.PathLike[str],
    models: Any,
    data: Any,
    *,
    split: str,
    meta: Any = None,
    preprocessing: Transform | Mapping[str, Any] | None = None,
    recrop: bool = False,
    kind: str | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    device: Any = None,
    batch_size: int | None = None,
    workers: int | None = None,
    share: int | None = None,
    half: bool = False,
    tf32: bool = False,
    trust_hub: bool = False,
    data_root: str | os.PathLike[str] | None = None,
    download: bool = True,
) -> LogitStore:
    """Run models on one split, add their logits to a store, and return the store.

    Models that the split has are skipped. If some fail, the rest are stored before a ValueError names them.

    Parameters
    ----------
    store
        A store that can be written to, or the path of a folder, which is created if it is new.
    models
        A name such as "timm/resnet18.a1_in1k", "torchvision/resnet50.IMAGENET1K_V1" or
        "hub/OWNER/REPO/ENTRY", a CIFAR ResNet's checkpoint or a zoo; a list of these; or a dict of name to
        one of these or to a `torch.nn.Module`.
    data
        An image folder, an .npz file, a manifest's name, a Dataset or a DataLoader. The items of the last two
        are an input, (input, label) or (input, label, id).
    meta
        A DataFrame or a dict of columns with a row for each model, in place of `architecture` and `weights`.
    preprocessing
        In place of each model's own: a function from a PIL image to a tensor, or a dict of `mean`, `std`,
        `resize`, `crop` and `interpolation`.
    recrop
        Whether to resize and crop images that are already cropped, as those of ImageNet-C are.
    kind
        What the models return, as in `store.add`. By default it is detected for modules and hub entries.
    shard
        "I/N" runs the Ith of N parts of the models, counted from 1.
    device
        By default CUDA, or else MPS, or else the CPU.
    batch_size, workers
        By default a DataLoader's own; otherwise 64, and on a GPU a worker for each spare core. Where
        processes are not forked, as on macOS and Windows, those default workers are threads.
    share
        The most models that share one decoding of the images: by default 8 on a GPU and 1 on a CPU.
    half
        Whether to compute in half precision, which is quicker on a GPU and changes the logits.
    tf32
        Whether CUDA may round to TF32 in convolutions and products, which is quicker and changes the logits.
    trust_hub
        Whether torch.hub may download and run the code of the repositories that are named.
    data_root, download
        Where manifests' data sets are kept, and whether missing files may be fetched.

    Notes
    -----
    | A `DataLoader` that | is |
    |---|---|
    | shuffles | read in its data set's order, with its own batch size, workers and `collate_fn` |
    | drops or repeats examples | refused before any work: pass its `Dataset`, or a `Subset` |
    | has another order than the split | aligned by id, or else refused if the labels differ |
    | wraps an `IterableDataset` | read whole, without workers. It needs labels or ids |

    Items may also be dicts with the keys `input` (or `image`), `label` and `id`. PIL images get each model's
    preprocessing, and tensors go in as they are.

    **Workers.** macOS and Windows start processes by `spawn`, and Linux by `forkserver` from Python 3.14.
    Both import your script again and pickle the data, so by default processes are started only where they can
    be forked. Elsewhere a folder, an .npz or a manifest is read by threads, which also call `preprocessing`;
    a `Dataset` is read by the main thread, with a warning, and its PIL images are preprocessed on threads.
    Threads share Python's lock, so if a fast GPU waits for images, pass `workers`. That, or a `DataLoader`'s
    own workers, starts processes, and a script then needs `if __name__ == "__main__":`. Data that do not
    pickle are read without workers, with a warning, and tensors on a GPU get none. The default is at most 16.

    **Sharing.** No model joins a pass once the weights and logits in it take 2 GB, and one that does not fit
    beside the others runs alone. Batches for CUDA are pinned, unless they are on a GPU already or come from
    threads.

    **Precision.** `half` is autocast: float16 on a GPU and bfloat16 on a CPU, which can make ties. torch's
    own default is TF32 for convolutions; `collect` sets torch's switches for the whole process while it runs,
    and puts them back. It also holds torch's threads to the usable cores, unless `OMP_NUM_THREADS` or
    `MKL_NUM_THREADS` is set.
    """
    if not isinstance(store, LogitStore | str | os.PathLike):
        raise ValueError(f"Expected a LogitStore or the path of a folder, but got {type(store).__name__}.")
    settings = Settings.checked(
        device=device,
        batch_size=batch_size,
        workers=workers,
        share=share,
        half=half,
        tf32=tf32,
        preprocessing=preprocessing,
        recrop=recrop,
        kind=kind,
        overwrite=overwrite,
    )
    chosen = shard_of(listed_models(models, meta=meta, trust_hub=trust_hub, recrop=recrop), shard)
    examples = open_examples(data, root=None if data_root is None else Path(data_root), download=download)
    job = CollectionJob(chosen, examples, split, settings)
    opened = store if isinstance(store, LogitStore) else open_store(store, mode="a")
    refresh(opened)
    job.check(opened)
    outcomes = list(job.run(opened))
    refresh(opened)
    if overwrite:
        warn_of_mixed_weights(opened, chosen)
    raise_failures(outcomes)
    return opened
