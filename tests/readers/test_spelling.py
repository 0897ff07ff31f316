"""Ids, labels and headings stay as they were written."""

import numpy as np
import pandas as pd
import pytest

from ensemble_diag import LogitStore
from ensemble_diag.records import ID_NAME
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, ids, provenance, read, saved

ODD = ["12e3", "1.0", "1.10", "007", "+7", "1e400", "9" * 25, "NA", "nan", "True", "1,10", "9" * 30_000]
NUMBERS = [str(number) for number in range(100, 112)]
ID_LISTS = {
    **{f"{odd[:25]} first {len(odd)}": [odd, *NUMBERS[1:]] for odd in ODD},
    "all": ODD,
    "versions": [f"1.{number}" for number in range(1, 10)] + ["1.10", "1.20", "1.30"],
}


def written(name, *columns, header):
    pd.DataFrame(dict(enumerate(columns))).to_csv(name, index=False, header=header)
    return name


@pytest.mark.parametrize("spelled", ID_LISTS.values(), ids=ID_LISTS)
def test_ids_keep_their_spelling_in_every_file(spelled):
    np.save("m.npy", Z)
    headed = written("headed.csv", spelled, *Z.T, header=["id", *CLASSES])
    bare_labels = written("y.csv", spelled[::-1], Y[::-1], header=False)
    stores = [
        read(headed, labels=written("headed_y.csv", spelled[::-1], Y[::-1], header=["id", "label"])),
        read(
            written("last.csv", *P.T, spelled, header=[*CLASSES, "Doc"]), id_column="doc", labels=bare_labels
        ),
        read(written("bare.csv", spelled, *Z.T, header=False), id_column=0, labels=Y),
        read("m.npy", example_ids=written("y.csv", spelled, Y, header=False), labels="y.csv"),
        read("m.npy", example_ids=written("ids.csv", spelled, header=["id"]), labels=Y),
        LogitStore.from_arrays([frame().assign(id=spelled)]),
    ]
    if "1,10" not in spelled:
        stores.append(read("m.npy", example_ids=written("ids.csv", spelled, header=False), labels=Y))
    for store in stores:
        assert ids(store) == spelled
        assert_clean(store)


@pytest.mark.parametrize(
    ("last", "expected"), [("999", [*range(1000)]), ("1e3", [*map(str, range(999)), "1e3"])]
)
def test_the_last_id_decides_between_integers_and_text(last, expected):
    rows = "".join(f"{number},0.25,0.75\n" for number in [*range(999), last])
    assert ids(read(saved("id,a,b\n" + rows))) == expected


@pytest.mark.parametrize("scores", [P, Z, P * 100])
@pytest.mark.parametrize("classes", [["de", "en", "id"], ["de", "id", "ms"]])
def test_a_class_may_be_named_id(scores, classes):
    store = read(written("m.csv", *scores.T, header=classes), kind="logits" if scores is Z else "probs")
    assert store.classes == classes


def test_a_label_matches_its_class_however_its_accents_are_encoded():
    labels = np.take(["cat", "e\u0301meu", "dog"], Y)
    store = read(written("m.csv", *P.T, labels, header=["cat", "\u00e9meu", "dog", "label"]))
    assert store.classes == ["cat", "\u00e9meu", "dog"]
    assert_clean(store)


@pytest.mark.parametrize("classes", [["0.5", "1.0", "1.10"], ["7", "07", "007"], ["1e3", "+1", "nan"]])
def test_classes_and_labels_that_look_like_numbers(classes):
    named = np.take(classes, Y)
    np.save("m.npy", Z)
    table = written("m.csv", IDS, *Z.T, named, header=["id", *classes, "label"])
    apart = {
        "labels": written("y.csv", named, header=False),
        "classes": written("c.csv", classes, header=False),
    }
    for store in (read(table, header=True), read("m.npy", **apart)):
        assert store.classes == classes
        assert_clean(store)


@pytest.mark.parametrize(
    ("heading", "expected"), [("Image ID", "Image ID"), ("", None), ("Unnamed: 0", None)]
)
def test_the_heading_of_the_ids_is_recorded(heading, expected):
    np.save("m.npy", Z)
    table = frame().rename(columns={"id": heading})
    table.to_csv("m.csv", index=False)
    table[[heading, "label"]].to_csv("y.csv", index=False)
    indexed = table.set_index(heading)
    stores = [
        read("m.csv"),
        read("m.npy", example_ids="y.csv"),
        read(written("bare.csv", IDS, *Z.T, header=False), id_column=0, labels="y.csv", classes=CLASSES),
        LogitStore.from_arrays([table]),
        LogitStore.from_arrays([indexed]),
        LogitStore.from_arrays([indexed["dog"]]),
        LogitStore.from_arrays([Z], example_ids=table[heading]),
        LogitStore.from_arrays([Z], indexed["label"], example_ids=IDS, classes=CLASSES),
    ]
    assert [provenance(store).get(ID_NAME) for store in stores] == [expected] * len(stores)


def test_the_heading_of_a_lone_column_is_recorded():
    column = pd.Series(P[:, 1], name="dog")
    column.to_csv("m.csv", index=False)
    np.savez("m.npz", probs=P[:, 1:2], classes=["dog"])
    options = {"classes": ["cat", "dog"]}
    stores = [read(file, **options) for file in ("m.csv", "m.npz")]
    stores += [LogitStore.from_arrays([given], **options) for given in (column, column.to_frame())]
    assert [provenance(store)["column_name"] for store in stores] == ["dog"] * 4
