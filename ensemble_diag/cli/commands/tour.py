"""The command `demo`: one screen on what the two poolings give, and why."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.display import print_table, say
from ensemble_diag.cli.export import check_destination
from ensemble_diag.reporting import SUFFIXES


def demo(
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Also write the full report, as .html.")
    ] = None,
) -> None:
    """See what logit and probability pooling give, and why."""
    if out:
        check_destination(out, [], SUFFIXES)
    store = ed.demo_store()
    by_loss = {loss: list(models.index) for loss, models in store.models.groupby("loss", sort=False)}
    test = store.sel(split="test")

    say(
        f"{len(store.models)} small ResNets, trained with three losses on long-tailed Fashion-MNIST. An "
        "ensemble of five seeds averages their logits or their probabilities; single is their own mean. "
        "Test accuracy in percent, overall and on the hardest class:"
    )
    say()
    print_table(_accuracy_table(test, by_loss))
    say(
        "Logit pooling lowers the NLL by the members' diversity: how far their predictions differ. "
        "Prob pooling lowers it by their dependency: how far they differ on the true class. The larger wins."
    )
    say()
    print_table(_reasons_table(ed.decompose(test, by_loss).isel(split=0)))
    if out:
        from ensemble_diag.reporting.page import write_report  # matplotlib takes a while to import

        write_report(store, out, ("ed.demo_store()", store), title="Long-tailed Fashion-MNIST")
    say(f"Wrote {out}: the answers in full." if out else "For the answers in full, add -o report.html.")
    say("Try yours: ensemble-diag report model-*.npy --labels labels.npy")


def _accuracy_table(test: ed.LogitStore, by_loss: dict[str, list[str]]) -> pd.DataFrame:
    overall, by_class = (
        100 * ed.evaluate(test, by_loss, metrics="accuracy", per=per)["accuracy"].isel(split=0)
        for per in (None, "class")
    )
    hardest = by_class.mean(["ensemble", "pooling"]).idxmin("class").item()
    on_it = by_class.sel({"class": hardest}).to_pandas().add_prefix(f"{hardest}: ")
    return overall.to_pandas().join(on_it).map("{:.1f}".format).rename_axis(index="loss", columns=None)


def _reasons_table(terms: xr.Dataset) -> pd.DataFrame:
    table = pd.DataFrame({name: terms[name].to_series() for name in ("diversity", "dependency")})
    lead = table["diversity"] - table["dependency"]
    verdicts = [f"{'logit' if value > 0 else 'prob'}, by {abs(value):.3f}" for value in lead]
    return table.map("{:.3f}".format).assign(**{"lower NLL": verdicts}).rename_axis("loss")
