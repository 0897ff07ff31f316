"""Reading users' files: one `Predictions` for each model, one model at a time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.store.file_names import PathLike, find_files, names_and_meta
from ensemble_diag.store.in_memory import model_names
from ensemble_diag.store.meta import meta_rows
from ensemble_diag.store.records import Predictions


class FilePredictions:
    """The models in some files. `shared` holds the options that apply to all of them."""

    def __init__(
        self, paths: PathLike | Iterable[PathLike], shared: Predictions, pattern: str | None, models: Any
    ) -> None:
        companions = {
            option: _one_file(value, option)
            for option in ("labels", "example_ids", "classes")
            if isinstance(value := getattr(shared, option), str | os.PathLike)
        }
        # A glob such as "*.npy" finds the labels too.
        self.files = [file for file in find_files(paths) if not any(map(file.samefile, companions.values()))]
        self.names, found = names_and_meta(self.files, pattern)
        if models is not None:
            self.names = model_names(models, len(self.files))
        self._check_names_differ()
        given = meta_rows(shared.meta, self.names)
        self.meta = [(row | (extra or {})) or None for row, extra in zip(found, given, strict=True)]
        loaded: dict[str, Any] = {option: np.array(_read_array(file)) for option, file in companions.items()}
        self.shared = replace(shared, **loaded)

    def __iter__(self) -> Iterator[Predictions]:
        for file, name, meta in zip(self.files, self.names, self.meta, strict=True):
            provenance = {"source": str(file)}
            yield replace(self.shared, name=name, scores=_read_array(file), meta=meta, provenance=provenance)

    def _check_names_differ(self) -> None:
        for name, count in Counter(self.names).most_common(1):
            if count > 1:
                files = [file for file, other in zip(self.files, self.names, strict=True) if other == name]
                raise ValueError(
                    f"The files {listing(files)} would all be the model {name!r}. Name them with models=, "
                    f"or by their folders with a pattern such as '{{model}}/{files[0].stem}'."
                )


def _one_file(path: PathLike, option: str) -> Path:
    first, *others = find_files(path)
    if others:
        raise ValueError(f"{option}= names one file, but {str(path)!r} matches {listing([first, *others])}.")
    return first


def _read_array(file: Path) -> np.ndarray:
    if file.is_dir():
        raise ValueError(f"{file} is a folder. Name the files in it, as in {str(file / '*.npy')!r}.")
    if file.suffix.lower() != ".npy":
        raise ValueError(
            f"{file} is not a .npy file. Load it yourself, and pass the array to from_arrays or add."
        )
    try:
        # Mapping never unpickles, and allocates nothing on the word of a header.
        return np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, OverflowError, TokenError) as error:
        raise ValueError(
            f"{file} cannot be read as a NumPy array ({error}). Check that it is complete and was written "
            "by np.save, from numbers or text (.astype(str)) rather than Python objects."
        ) from error
