"""The files that the manual's examples expect the reader to have."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import ensemble_diag as ed
from tests.reader_folder import write_reader_folder

_MODELS = ["logistic", "mlp", "forest", "lgbm", "lgbm-sampled"]


def write_demo_files(folder: Path) -> None:
    """Write the demo zoo as a store, and as the `.npy` files of the tutorial."""
    store = ed.demo_store()
    store.save(folder / "zoo")
    store.save(folder / "zoo.h5")
    for split in ("val", "test"):
        data = store.to_xarray(split)
        logits, labels = data["logits"].values, data["labels"].values
        (folder / split).mkdir()
        np.save(folder / split / "labels.npy", labels)
        for name, values in zip(store.models.index, logits, strict=True):
            np.save(folder / split / f"{name}.npy", values)
    np.savetxt(folder / "votes.csv", np.column_stack([labels, logits[0]]), fmt="%g", delimiter=",")
    with h5py.File(folder / "snapshots.h5", "w") as file:
        file["logits"] = logits[:3]


def write_competition_files(folder: Path, data: Path | None) -> None:
    """Write the reader's folder, a sample submission, and two of its models with a file for each fold.

    Without the real predictions in `data`, simulated ones take their place.
    """
    new_labels = write_reader_folder(data or _simulated_zoo(folder / "simulated"), folder)
    pd.Series(0.5, new_labels.index, name="target").to_csv(folder / "sample_submission.csv")
    (folder / "cv").mkdir()
    for model in _MODELS[:2]:
        oof, new = (pd.read_csv(folder / part / f"{model}.csv") for part in ("oof", "new"))
        for fold in range(5):
            oof[fold::5].to_csv(folder / "cv" / f"oof_{model}_fold{fold}.csv", index=False)
            new.to_csv(folder / "cv" / f"test_{model}_fold{fold}.csv", index=False)


def _simulated_zoo(data: Path) -> Path:
    rng, arrays = np.random.default_rng(0), {"models": np.array(_MODELS)}
    for split in ("val", "test"):
        log_odds = rng.normal(-2, 1.5, 633)
        probs = 1 / (1 + np.exp(-rng.normal(log_odds, 0.6, (len(_MODELS), 633))))
        arrays[split] = np.stack([1 - probs, probs], axis=-1)
        arrays[f"{split}_labels"] = (rng.logistic(size=633) < log_odds).astype(int)
    (data / "tabular-zoos").mkdir(parents=True)
    np.savez(data / "tabular-zoos" / "kc1.npz", **arrays)
    return data


def write_question_files(folder: Path) -> None:
    """Write three simulated models' answers, as plain records and as lm-evaluation-harness 0.4 logs them."""
    rng, count = np.random.default_rng(0), 600
    sizes = rng.choice([3, 4, 4, 4, 5], count)
    labels, subjects = rng.integers(sizes), rng.choice(["biology", "history", "law"], count)
    shared = rng.normal(size=(count, 5))
    (folder / "answers").mkdir()
    for model, skill in {"small": 1, "medium": 1.4, "large": 1.6}.items():
        values = 2 * (shared + rng.normal(size=(count, 5)) + skill * np.eye(5)[labels]) - 20
        scores = [row[:size].tolist() for row, size in zip(values.round(3), sizes, strict=True)]
        table = pd.DataFrame({"id": range(count), "subject": subjects, "label": labels, "scores": scores})
        table.to_json(folder / "answers" / f"{model}.jsonl", orient="records", lines=True)
        samples = [
            {"doc_id": number, "target": str(label), "filtered_resps": [[str(each), "False"] for each in row]}
            for number, (label, row) in enumerate(zip(labels, scores, strict=True))
        ]
        (folder / "results" / model).mkdir(parents=True)
        path = folder / "results" / model / "samples_arc_easy_2025-01-01.jsonl"
        path.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))
