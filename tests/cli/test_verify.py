import shutil
from pathlib import Path

import numpy as np
import pytest

import ensemble_diag as ed

LOGITS = np.random.default_rng(0).normal(size=(3, 60, 3)).astype(np.float32)
LABELS = np.arange(60, dtype=np.int32) % 3


@pytest.fixture(autouse=True)
def stores(run):
    store = ed.LogitStore.from_arrays(LOGITS, LABELS, models=["a", "b", "c"], classes=["cat", "dog", "elk"])
    store.save("zoo")
    store.save("zoo.h5")


def file_of(pattern):
    (path,) = Path("zoo").rglob(pattern)
    return path


def blank(path, content):
    """Zero some bytes, as a copy that was cut short can."""
    assert content in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(content, bytes(len(content))))


@pytest.mark.parametrize("store", ["zoo", "zoo.h5"])
def test_a_sound_store_passes(run, store):
    assert run(f"verify {store}").words == (
        f"No file of {store} is damaged. Sets of logits that match their checksums: 3."
    )


def test_every_bad_file_is_named_though_the_catalogue_is_damaged(run):
    lost = [file_of(name) for name in ("store.json", "split.json", "class_names.json", "a-*.h5")]
    spoiled = {"b-*.h5": LOGITS[1, -1].tobytes(), "labels.h5": LABELS.tobytes(), "c-*.json": b"meta"}
    for path in lost:
        path.unlink()
    for name, content in spoiled.items():
        blank(file_of(name), content)
    outcome = run("verify zoo", status=1)
    causes = {Path("zoo", line.split(": ")[0]): line for line in outcome.out.splitlines()}
    assert set(causes) == {*lost, *map(file_of, spoiled)}
    assert all(causes[path].endswith("it is missing") for path in lost)
    assert "missing files: 7." in outcome.err
    assert "match their checksums: 1." in outcome.err


def test_a_copy_that_stopped_before_the_splits_is_noticed(run):
    shutil.rmtree("zoo/splits")
    assert run("verify zoo", status=1).out.count("it is missing") == 5


def test_leftovers_are_mentioned_but_are_no_damage(run):
    Path("zoo/.0123.tmp").write_bytes(b"half")
    for pattern in ("c-*.h5", "*+c-*"):
        file_of(pattern).unlink()
    words = run("verify zoo").words
    assert "temporary files: '.0123.tmp'" in words
    assert "no logits for 'c'" in words


def test_each_damaged_part_of_a_single_file_is_named(run):
    for content in (b"n_classes", LOGITS[0, 0].tobytes(), LOGITS[2, -1].tobytes(), LABELS.tobytes()):
        blank(Path("zoo.h5"), content)
    outcome = run("verify zoo.h5", status=1)
    assert len(outcome.out.splitlines()) == 4
    assert all(part in outcome.out for part in ("'a' on split 'test'", "'c' on split 'test'", "/labels"))
    assert "match their checksums: 1." in outcome.err


def test_a_cut_single_file_is_named(run):
    Path("zoo.h5").write_bytes(Path("zoo.h5").read_bytes()[:-1])
    assert run("verify zoo.h5", status=1).out.startswith("zoo.h5: ")


def test_what_cannot_be_verified(run):
    assert "no store at" in run("verify nowhere", status=1).err
    assert "not a store" in run("verify .", status=1).err
    Path("zoo/store.json").write_text('{"format": "ensemble-diag store", "version": 3}')
    assert "Upgrade" in run("verify zoo", status=1).err
