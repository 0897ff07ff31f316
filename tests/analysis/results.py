"""What the tests of several analyses share."""

import numpy as np
import xarray as xr
from hypothesis import settings

import ensemble_diag as ed
from tests.reference_values import FOLDER, SPLITS

half_as_many = settings(max_examples=settings().max_examples // 2)  # for a test whose examples are slow


def resnets(data):
    store = None
    for split in SPLITS:
        folder = data / FOLDER / split
        paths, options = folder / "resnet18-*.npy", {"labels": folder / "labels.npy", "split": split}
        if store is None:
            store = ed.LogitStore.from_files(paths, **options)
        else:
            store.add_files(paths, **options)
    return store


def add_split(store, split, logits, labels=None):
    """With fewer logits than models, the last models lack the split."""
    for name, values in zip(store.models.index, logits, strict=False):
        store.add(name, values, labels=labels, split=split, kind="logits")


def assert_survives_netcdf(result, folder):
    result.to_netcdf(folder / "result.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(folder / "result.nc", engine="h5netcdf"), result)


def all_nan(result):
    return all(np.isnan(values).all() for values in result.data_vars.values())
