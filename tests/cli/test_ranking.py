"""`leaderboard`, `contributions`, Holm's correction, and a breakdown by a column."""

import numpy as np
import pytest
import xarray as xr

import ensemble_diag as ed
from ensemble_diag.analysis.inference import holm

pytestmark = pytest.mark.usefixtures("zoo")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("leaderboard zoo --jobs 1 --memory 100MB", lambda: ed.leaderboard("zoo")),
        (
            "leaderboard zoo --by loss --metric brier",
            lambda: ed.leaderboard("zoo", by="loss", metric="brier"),
        ),
        (
            "leaderboard zoo --size 2 --by loss --pooling prob",
            lambda: ed.leaderboard(
                "zoo", ed.ensembles.subsets("zoo", 2, by="loss"), by="loss", pooling="prob"
            ),
        ),
        (
            "contributions zoo --where loss=erm",
            lambda: ed.contributions(ed.open_store("zoo").sel(loss="erm")),
        ),
        ("contributions zoo --no-shapley", lambda: ed.contributions("zoo", shapley=False)),
        ("compare zoo --correction holm", lambda: ed.compare("zoo", correction="holm")),
    ],
)
def test_a_command_gives_what_its_function_does(run, line, expected):
    words = run(f"{line} -o got.nc").words
    xr.testing.assert_equal(xr.load_dataset("got.nc"), expected())
    assert ("leave_one_out" if line.startswith("contributions") else "Holm") in words


def test_loose_files_are_ranked_best_first(run):
    lines = run("leaderboard *-seed*.npy --labels labels.npy -o got.csv").out.splitlines()
    leader = ed.leaderboard("zoo")["score"].idxmin("group").item()
    assert lines[3].split()[:2] == [leader, "1"]
    assert lines[3].split()[-1] == "best"


def test_kinds_of_ensembles_are_ranked_and_corrected_together(run):
    run("leaderboard zoo --heterogeneous 2 -o board.nc")
    assert set(xr.load_dataset("board.nc")["ensemble_kind"].values) == {"like", "mixed"}
    for name, options in (("plain", ""), ("holm", "--correction holm")):
        run(f"compare zoo --heterogeneous 2 {options} -o {name}.nc")
    plain, adjusted = (xr.load_dataset(f"{name}.nc")["p_value"].values[0] for name in ("plain", "holm"))
    np.testing.assert_allclose(adjusted, holm(plain))


@pytest.mark.parametrize("command", ["evaluate", "decompose", "calibrate", "diversity", "pairwise"])
def test_a_breakdown_by_a_column_says_what_it_used(run, command):
    rows = np.arange(60)
    site = np.where(rows % 2, "north", "south")
    ed.open_store("zoo", mode="a").annotate("test", site=site, groups=rows // 3, sample_weight=1 + rows % 4)
    words = run(f"{command} zoo --per site -o got.nc").words
    assert xr.load_dataset("got.nc")["site"].values.tolist() == ["north", "south"]
    for said in ("north", "south", "weights (test)", "test (20)"):
        assert said in words
    assert "Did you mean 'site'" in run(f"{command} zoo --per sight", status=1).err
