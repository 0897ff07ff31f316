"""On real zoos of tabular models, nothing on the page contradicts its recommendation or its file."""

import warnings

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.consistency import check_against_compare, check_consistent

ZOOS = {
    "tabular-zoos": "abalone ada contraceptive hypothyroid kc1 mammographic page-blocks pima satimage splice "
    "sylva vowel",
    "strong-zoos": "balance ccpp compactiv fars german hiva led7digit maternal puma32h wdbc "
    "wine-red wine-white",
}
CASES = [(folder, name) for folder, names in ZOOS.items() for name in names.split()]


def zoo_store(path, splits):
    store = ed.LogitStore()
    with np.load(path) as zoo, warnings.catch_warnings(action="ignore", category=UserWarning):
        for split in splits:
            for name, probs in zip(zoo["models"].tolist(), zoo[split], strict=True):
                store.add(name, probs, labels=zoo[f"{split}_labels"], split=split, kind="probs")
    return store


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name"), CASES)
def test_the_page_agrees_with_itself_and_with_the_file(data, read, folder, name):
    """Every other zoo has no test split, so its page rests on cross-validation alone."""
    has_test = CASES.index((folder, name)) % 2
    store = zoo_store(data / folder / f"{name}.npz", ["val", "test"] if has_test else ["val"])
    page = read(store)
    assert "may have a leak" not in page.text
    check_consistent(page)
    if has_test:
        check_against_compare(page, store)

    recipe = page.recipe()
    assert page.numbers("size", "The recipe takes", 1) == [len(recipe.members)]
    assert ("a stack fits its own" in page.says("pooling")) == (
        bool(recipe.parts) and len(recipe.members) > 1
    )
    suspect = ed.inspect(store, recipe, split=store.splits[-1])["suspect_label"].sum().item()
    assert "second look" not in page.says("mistakes") or f" {suspect:,} label" in page.says("mistakes")
