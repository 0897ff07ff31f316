import errno
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

X = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 0.0]])
Y = [0, 1, 1]


def logits_of(store, model, split="test"):
    return store.to_xarray(split)["logits"].sel(model=model).to_numpy()


def labels_of(store, split="test"):
    return store.to_xarray(split)["labels"].to_numpy().tolist()


def nll(store, model, split="test"):
    log_probs = log_softmax(logits_of(store, model, split).astype(float), axis=1)
    return -log_probs[np.arange(len(log_probs)), labels_of(store, split)].mean()


def refusing(function, code, when):
    """The function, on a file system that gives this error for some arguments."""

    def refuse(*arguments):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return function(*arguments)

    return refuse


def no_folder_renames(monkeypatch):
    monkeypatch.setattr(Path, "rename", refusing(Path.rename, errno.ENOSYS, lambda path, _: path.is_dir()))


def no_locks(monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", refusing(fcntl.flock, errno.ENOSYS, lambda *_: True))


def _state(store):
    folder = store._backend.path
    files = (
        {} if folder is None else {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    )
    splits = [store.to_xarray(split).to_dict() for split in store.splits]
    return repr(store), store.classes, repr(splits), files  # as text, NaN equals NaN


@contextmanager
def refused(store, message):
    """The call raises this message and changes nothing, in memory or on disk."""
    before = _state(store)
    with pytest.raises(ValueError, match=message):
        yield
    assert _state(store) == before
