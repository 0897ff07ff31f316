"""The command `demo`: one screen on what the two poolings give, and why."""

import pandas as pd
import xarray as xr

import ensemble_diag as ed
from ensemble_diag.cli.display import print_table, say


def demo() -> None:
    """See what logit and probability pooling give, and why."""
    store = ed.demo_store()
    scores = ed.evaluate(store, splits="test", metrics=["accuracy", "nll"]).sel(split="test")
    terms = ed.decompose(store, splits="test").sel(split="test")

    say(
        f"{len(store.models)} digit classifiers, just fitted. An ensemble averages its members' logits "
        "(logit) or their probabilities (prob); single is their own mean score."
    )
    say()
    print_table(_scores_table(scores))
    say(
        "Why? Logit pooling lowers the NLL by the members' diversity: how far their predictions differ. "
        "Prob pooling lowers it by their dependency: how far they differ on the true class. The larger wins."
    )
    say()
    print_table(_reasons_table(terms))
    say("Try yours: ensemble-diag evaluate model-*.npy --labels labels.npy")


def _scores_table(scores: xr.Dataset) -> pd.DataFrame:
    headings = {"accuracy": "acc.", "nll": "NLL"}
    columns = {
        f"{heading} {pooling}": scores[metric].sel(pooling=pooling).to_series().map("{:.3f}".format)
        for metric, heading in headings.items()
        for pooling in scores["pooling"].values
    }
    return pd.DataFrame(columns)


def _reasons_table(terms: xr.Dataset) -> pd.DataFrame:
    table = pd.DataFrame({name: terms[name].to_series() for name in ("diversity", "dependency")})
    lead = table["diversity"] - table["dependency"]
    verdicts = [f"{'logit' if value > 0 else 'prob'}, by {abs(value):.3f}" for value in lead]
    return table.map("{:.3f}".format).assign(**{"lower NLL": verdicts})
