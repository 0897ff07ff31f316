"""Real predictions, from files into a store on disk and through the command."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tests import reference_values as reference


@pytest.fixture
def analyse(run, data):
    for split in reference.SPLITS:
        folder = data / reference.FOLDER / split
        options = f"import zoo --split {split} --pattern {{architecture}}-seed{{seed}} --labels"
        run(options, folder / "labels.npy", *sorted(folder.glob("resnet18-*.npy")))

    def analyse(line):
        run(f"{line} --out result.nc")
        return xr.load_dataset("result.nc", engine="h5netcdf").sel(split=reference.SPLITS)

    return analyse


def test_every_metric(analyse):
    result = analyse("evaluate zoo --metric all").sel(ensemble="all", pooling=reference.POOLINGS)
    assert set(result.data_vars) >= set(reference.METRICS)
    for metric, expected in reference.METRICS.items():
        tolerance = reference.ECE_TOLERANCE if metric == "ece" else reference.TOLERANCE
        np.testing.assert_allclose(result[metric], expected, atol=tolerance, err_msg=metric)


def test_vote(analyse):
    result = analyse("evaluate zoo --metric accuracy --pooling vote")
    np.testing.assert_allclose(
        result["accuracy"].squeeze(), reference.VOTE_ACCURACY, atol=reference.TOLERANCE
    )


@pytest.mark.parametrize(("loss", "estimator", "pooling"), reference.DECOMPOSITIONS)
def test_decompositions(analyse, loss, estimator, pooling):
    result = analyse(f"decompose zoo --loss {loss} --estimator {estimator} --pooling {pooling}").squeeze()
    for name, expected in (reference.DECOMPOSITIONS[loss, estimator, pooling] | {"residual": 0}).items():
        np.testing.assert_allclose(result[name], expected, atol=reference.TOLERANCE, err_msg=name)


def test_four_of_the_five_keep_their_familys_bias_and_variance(analyse):
    result = analyse("decompose zoo --size 4").sel(split="test", pooling="logit", ensemble="size4/0")
    assert "seed4" not in result["members"].item()
    got = {name: result[name].item() for name in reference.FIRST_FOUR}
    assert got == pytest.approx(reference.FIRST_FOUR, abs=reference.TOLERANCE)


@pytest.mark.parametrize("row", range(len(reference.SPLITS)))
def test_loose_files_print_and_write_the_same_values(run, data, row):
    folder = data / reference.FOLDER / reference.SPLITS[row]
    outcome = run("evaluate --out scores.csv --labels", folder / "labels.npy", folder / "resnet18-*.npy")
    expected = reference.METRICS["nll"][row]
    np.testing.assert_allclose(pd.read_csv("scores.csv")["nll"], expected, atol=reference.TOLERANCE)
    assert all(f"{value:.4f}" in outcome.out for value in expected)
