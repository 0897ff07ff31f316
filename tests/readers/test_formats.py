"""JSON, workbooks, Arrow files and safetensors, and the columns of polars and Arrow."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ensemble_diag import LogitStore
from tests.optional import needs
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, ids, labels, log_probs, read


def save(table, path):
    if path.endswith(".xlsx"):
        needs("openpyxl")
        table.to_excel(path, index=False)
    elif path.endswith((".feather", ".arrow")):
        arrow, ipc = needs("pyarrow").Table.from_pandas(table), needs("pyarrow.ipc")
        with (ipc.new_file if path.endswith(".feather") else ipc.new_stream)(path, arrow.schema) as writer:
            writer.write_table(arrow)
    else:
        table.to_json(path, orient="records", lines=not path.endswith(".json"), double_precision=15)
    return path


TABLES = [".jsonl", ".ndjson", ".jsonl.gz", ".jsonl.xz", ".json", ".xlsx", ".feather", ".arrow"]


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_keeps_its_values_and_spelling(suffix):
    store = read(save(frame(), f"net{suffix}"))
    assert_clean(store)
    assert (store.models.index.tolist(), store.classes, ids(store)) == (["net"], CLASSES, IDS)


@pytest.mark.parametrize("suffix", TABLES)
def test_a_file_of_labels_is_matched_by_id(suffix):
    table = frame().assign(id=[f"2020-01-{day:02}" for day in range(1, 13)])
    table.drop(columns="label").to_csv("net.csv", index=False)
    store = read("net.csv", labels=save(table[["id", "label"]][::-1].reset_index(drop=True), f"y{suffix}"))
    assert_clean(store)
    assert ids(store) == table["id"].tolist()


@pytest.mark.parametrize("suffix", TABLES)
def test_a_half_copied_table_is_named(suffix):
    path = Path(save(frame(), f"net{suffix}"))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{path} cannot be read"):
        read(path)


def test_json_lines_keep_large_ids_and_masks():
    logits = np.c_[Z, np.full(12, -np.inf)].tolist()
    rows = [json.dumps({"id": 2**62 + n, "logits": logits[n], "label": int(Y[n])}) for n in range(12)]
    Path("net.jsonl.gz").write_bytes(gzip.compress(("\r\n\r\n".join(rows) + "\n\n").encode("utf-8-sig")))
    with pytest.warns(UserWarning, match="floor"):
        store = read("net.jsonl.gz")
    assert ids(store) == [2**62 + n for n in range(12)]
    np.testing.assert_allclose(np.exp(log_probs(store))[0], np.c_[P, np.zeros(12)], atol=1e-6)


def test_a_broken_line_is_named():
    Path("net.jsonl").write_text('{"a": 0.5}\n\n{"a": 0.5}\n{"a": oops}\n')
    with pytest.raises(ValueError, match="line 4"):
        read("net.jsonl")


def test_a_null_among_scores_is_refused_only_if_it_is_read():
    holed = [[None, 1.5, 0.5], *Z[1:].tolist()]
    for content in (holed[:2], {"logits": holed, "loss": P[:, 0].tolist()}):
        Path("net.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match="row 0"):
            read("net.json")
    Path("net.json").write_text(json.dumps({"logits": Z.tolist(), "labels": Y.tolist(), "size": [None, 3]}))
    assert_clean(read("net.json"))


RECORDS = frame().to_dict("records")


@pytest.mark.parametrize(
    "content",
    [
        {"logits": Z.tolist(), "labels": Y.tolist(), "history": [{"loss": 0.5}]},
        {"model": "net", "predictions": RECORDS},
        [{"probs": dict(zip("abc", p, strict=True)), "label": y} for p, y in zip(P, Y.tolist(), strict=True)],
    ],
)
def test_other_shapes_of_json(content):
    Path("net.json").write_text(json.dumps(content))
    assert_clean(read("net.json"))


def test_a_key_chooses_among_lists_of_records():
    Path("net.json").write_text(json.dumps({"val": RECORDS[:5], "test": RECORDS}))
    with pytest.raises(ValueError, match="key="):
        read("net.json")
    assert_clean(read("net.json", key="test"))
    with pytest.raises(ValueError, match="key="):
        read(save(frame(), "net.jsonl"), key="test")


def test_settings_and_weights_in_a_folder_are_not_scores():
    Path("net").mkdir()
    np.save("net/oof.npy", Z)
    for name in ("config.json", "labels.json", "log.jsonl", "model.safetensors"):
        Path("net", name).write_text("{}")
    save(frame()[["label"]].assign(label=Y), "net/labels.jsonl")
    assert_clean(read("net"))


def test_a_title_and_blank_rows_in_a_workbook_do_no_harm():
    book = needs("openpyxl").Workbook()
    rows = frame().to_numpy().tolist()
    for row in [["Results, final"], [], list(frame()), *rows[:5], [], *rows[5:]]:
        book.active.append([None, *row])
    book.create_sheet("empty")
    book.save("net.xlsx")
    store = read("net.xlsx")
    assert_clean(store)
    assert (store.classes, ids(store)) == (CLASSES, IDS)


def test_a_workbook_without_a_header():
    needs("openpyxl")
    pd.DataFrame(P).to_excel("net.xlsx", header=False, index=False)
    pd.Series(Y).to_excel("y.xlsx", header=False, index=False)
    assert_clean(read("net.xlsx", labels="y.xlsx"))
    frame()[:0].to_excel("net.xlsx", index=False)
    with pytest.raises(ValueError, match=r"^net\.xlsx"):
        read("net.xlsx")


def test_a_key_chooses_among_sheets():
    needs("openpyxl")
    with pd.ExcelWriter("net.xlsx") as book:
        frame()[:5].to_excel(book, sheet_name="val", index=False)
        frame().to_excel(book, sheet_name="test", index=False)
    for key in (None, "train"):
        with pytest.raises(ValueError, match=r"'val', 'test'.*key="):
            read("net.xlsx", key=key)
    assert_clean(read("net.xlsx", key="test"))


def test_safetensors():
    save_file = needs("safetensors.numpy").save_file
    save_file({"logits": Z, "labels": Y, "step": np.array(3)}, "a.safetensors")
    assert_clean(read("a.safetensors"))
    save_file({"stack": np.stack([Z, Z])}, "b.safetensors")
    assert_clean(read("b.safetensors", axes="model,example,class", labels="a.safetensors"), n_models=2)
    save_file({"fc.weight": Z}, "net.safetensors")
    with pytest.raises(ValueError, match="weights"):
        read("net.safetensors")
    Path("a.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a\.safetensors cannot be read"):
        read("a.safetensors")


def test_safetensors_in_bfloat16():
    logits = needs("torch").tensor(Z).bfloat16()
    needs("safetensors.torch").save_file({"logits": logits}, "net.safetensors")
    np.testing.assert_array_equal(read("net.safetensors").to_xarray("test")["logits"][0], logits.float())


GRADES = ["low", "mid", "high"]


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_ordered_labels_keep_their_order(library):
    truth = pd.Categorical(np.take(GRADES, Y), GRADES, ordered=True)
    if library == "polars":
        column = pl.Series(truth.tolist(), dtype=pl.Enum(GRADES))
    else:
        column = needs("pyarrow").table({"label": truth})["label"]
    store = LogitStore.from_arrays({"net": pd.DataFrame(P, columns=GRADES)[sorted(GRADES)]}, column)
    assert (store.classes, labels(store)) == (GRADES, Y.tolist())


@pytest.mark.parametrize("library", ["polars", "pyarrow", "parquet"])
def test_large_integers_beside_a_null_stay_distinct(library):
    patients = [2**60 + n for n in range(11)]
    columns = {"patient": [*patients, None]}
    if library == "parquet":
        table = needs("pyarrow").table(columns | {"logits": Z.tolist()})
        needs("pyarrow.parquet").write_table(table, "net.parquet")
        store = read("net.parquet", example_columns="patient")
    else:
        table = pl.DataFrame(columns) if library == "polars" else needs("pyarrow").table(columns)
        store = LogitStore.from_arrays({"net": Z}, Y)
        store.annotate("test", patient=table["patient"])
    assert store.to_xarray("test")["patient"].values.tolist() == [*map(str, patients), ""]


def test_a_range_index_in_an_arrow_table_gives_the_ids():
    table = needs("pyarrow").Table.from_pandas(pd.DataFrame(P, pd.RangeIndex(100, 112), CLASSES))
    assert ids(LogitStore.from_arrays({"net": table}, Y)) == list(range(100, 112))
