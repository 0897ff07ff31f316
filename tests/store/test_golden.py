"""Stores as each format version wrote them. They are never regenerated: a new version adds a folder."""

import json
from pathlib import Path

import pytest

from ensemble_diag.store import open_store, split_data
from ensemble_diag.store.backends.version import VERSION
from ensemble_diag.store.verifying import examine


def contents(store):
    splits = {}
    for split in store.splits:
        data, logits = split_data(store, split), store.to_xarray(split)["logits"]
        splits[split] = {
            "labels": None if data.labels is None else data.labels.tolist(),
            "example_ids": data.example_ids.tolist(),
            "logits": dict(zip(logits["model"].to_numpy(), logits.to_numpy().tolist(), strict=True)),
        }
        if data.columns:
            splits[split]["columns"] = {
                name: [values.dtype.kind, values.astype(str).tolist()]
                for name, values in data.columns.items()
            }
    return {
        "classes": store.classes,
        "train_counts": store.train_counts.tolist(),
        "models": store.models.to_dict("index"),
        "splits": splits,
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("form", ["zoo", "zoo.h5"])
def test_an_old_store_gives_the_same_numbers(version, form):
    folder = Path(__file__).parents[1] / "golden" / f"format-{version}"
    expected = json.loads((folder / "expected.json").read_bytes())
    store = open_store(folder / form)
    assert contents(store) == expected
    assert (store.splits, store.models.index.tolist()) == (list(expected["splits"]), list(expected["models"]))
    assert examine(folder / form).damage == []
