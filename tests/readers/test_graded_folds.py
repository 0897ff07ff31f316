"""Methods, seeds and folds of graded scans, with the rows of each fold scattered through the training set."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ensemble_diag import LogitStore
from ensemble_diag.readers.file_names import Naming

GRADES = ["none", "mild", "moderate", "severe"]
CODES = np.arange(120) // 2 % 4
TRAIN = pd.DataFrame(0.1 + 0.6 * np.eye(4)[CODES], columns=GRADES)[sorted(GRADES)].assign(
    scan_id=[f"S{row}" for row in range(120)], label=np.array(GRADES)[CODES]
)
FIELDS = "{method}_seed{seed}_fold{fold}"
MODELS = ["knn_seed0", "knn_seed1", "rf_seed0", "rf_seed1"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joined(table=TRAIN, pattern=FIELDS, **options):
    for model, fold in product(MODELS, range(2)):
        table[fold::2].to_csv(f"oof_{model}_fold{fold}.csv", index=False)
        table.to_csv(f"test_{model}_fold{fold}.csv", index=False)
    return LogitStore.from_files("oof_*", pattern=f"oof_{pattern}", join="fold", split="val", **options)


def test_out_of_fold_and_test_files_are_the_same_models():
    store = joined()
    store.add_files("test_*", pattern=f"test_{FIELDS}", average="fold", split="test")
    assert store.models.index.tolist() == MODELS
    assert store.sel(model="rf_seed1").splits == ["val", "test"]


@pytest.mark.parametrize(
    ("pattern", "file", "name"),
    [
        ("holdout_preds_{method}_fold{fold}", "holdout_preds_knn_fold0", "knn"),
        ("{method}_fold{fold}_oof", "best_val_fold0_oof", "best_val"),
        ("fold{fold}/test_{method}", "fold0/test_knn", "knn"),
        ("oof_lgbm_seed{seed}_fold{fold}", "oof_lgbm_seed3_fold0", "lgbm_seed3"),
        ("lgbm_{seed}_fold{fold}", "lgbm_3_fold0", "lgbm_3"),
        ("*_{method}_fold{fold}", "oof_june_knn_fold0", "june_knn"),
        (None, "lgbm_test_fold0", "lgbm"),
        (None, "subnet_fold0", "subnet"),
        (None, "vgg/oof_fold0", "vgg"),
    ],
)
def test_the_name_of_a_model_of_folds(pattern, file, name):
    assert Naming(pattern, join="fold").sources([Path(f"{file}.csv")])[0].name == name


def test_a_model_field_beside_a_seed_gets_a_pattern_that_works():
    with pytest.raises(ValueError, match="whole name") as error:
        joined(pattern="{model}_seed{seed}_fold{fold}")
    assert f"pattern='oof_{FIELDS}'" in str(error.value)


def test_twins_under_other_names_draw_a_warning():
    with pytest.warns(UserWarning, match=r"'knn_seed0' for 'a'.*models=\['a', 'b', 'c', 'd'\]"):
        joined(models=list("abcd")).add_files(
            "test_*", pattern=f"test_{FIELDS}", average="fold", split="test"
        )


def test_labels_in_each_fold_put_the_blame_on_the_classes():
    with pytest.warns(
        UserWarning, match="another order than the labels count.*'mild', 'mod.*classes="
    ) as caught:
        joined(TRAIN.assign(label=CODES).pipe(blurred))
    assert "Save ids" not in str(caught[0].message)
    labels = joined(TRAIN.assign(label=CODES), classes=GRADES).examples("val")["label"]
    assert labels[TRAIN["scan_id"]].tolist() == TRAIN["label"].tolist()


def blurred(table):
    """Half the rows get the next grade's scores, so that no one swap stands out."""
    table, moved = table.copy(), np.arange(120) // 8 % 2 == 1
    table.loc[moved, GRADES] = np.roll(table.loc[moved, GRADES].to_numpy(), -1, axis=1)
    return table


def test_a_default_index_is_sent_to_the_ids():
    store, train = joined(), TRAIN.assign(patient=np.arange(120) % 10)
    with pytest.raises(ValueError, match=r"set_index\('scan_id'\).*in fold order"):
        store.annotate("val", groups=train["patient"])
    store.annotate("val", groups=train.set_index("scan_id")["patient"])
    assert store.examples("val")["groups"][train["scan_id"]].tolist() == train["patient"].tolist()


def test_a_default_index_beside_folds_without_ids():
    with pytest.warns(UserWarning, match="taken by position.*in fold order"):
        joined(TRAIN.drop(columns="scan_id")).annotate("val", site=TRAIN["label"])
