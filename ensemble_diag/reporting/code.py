"""The page's code, which runs as it stands."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.store import LogitStore, open_store, split_data

DOWNLOAD = "recipe.json"


@dataclass(frozen=True)
class Origin:
    """Where the page's store came from, and where its recipe was saved."""

    opening: str | None  # an expression that gives the store, or one that it is a part of
    whole: LogitStore | None  # what that gives
    recipe: Path | None

    @classmethod
    def of(cls, given: Any, store: LogitStore, recipe: Path | None) -> "Origin":
        path = given if isinstance(given, str | os.PathLike) else store._backend.path
        if path is None:
            return cls(None, None, recipe)
        return cls(
            f"ed.open_store({os.fspath(path)!r})", store if store is not given else open_store(path), recipe
        )

    def expression(self, store: LogitStore) -> str | None:
        """For just this store. None if it is in memory, or is some of a split's rows."""
        if self.whole is None or any(
            split_data(store, name).n_examples != split_data(self.whole, name).n_examples
            for name in store.splits
        ):
            return None
        models = store.models.index.tolist()
        return (
            self.opening
            if models == self.whole.models.index.tolist()
            else f"{self.opening}.sel(model={models!r})"
        )


def code(origin: Origin, blend: Blend) -> str:
    scope, path = blend.scope, os.fspath(origin.recipe or DOWNLOAD)
    store, load = origin.expression(scope.store), f"ed.Recipe.load({path!r})"
    keywords = ", ".join(f"{name}={value!r}" for name, value in blend.options.items())
    # A user's own metric is a function, which cannot be printed.
    select = (
        f"ed.select({'store' if store else _kept(blend)}, {keywords})"
        if isinstance(scope.metric, str)
        else ""
    )
    lines = ["import ensemble_diag as ed", ""]
    if not origin.recipe and not (store and select):  # there is nothing to open until the file is downloaded
        lines += [
            "def predict(scores):  # a dict of each member's name to its scores",
            f"    return {load}.apply(scores)",
        ]
        return "\n".join(lines + ["", "def select_again(store):", f"    return {select}"] * bool(select))
    lines += [f"store = {store}"] * bool(store)
    if origin.recipe:
        lines += [f"# Made by {select}"] * bool(select) + [f"recipe = {load}"]
    else:
        lines += [f"recipe = {select}", f"recipe.save({path!r})"]
    lines += [f"probabilities = recipe.predict_proba(store, split={scope.reference.name!r})"] * bool(store)
    return "\n".join([*lines, "# In a service: recipe.apply({name: scores, ...}), with each member's scores"])


def _kept(blend: Blend) -> str:
    left_out = blend.scope.left_out
    return f"store.sel(model=store.models.index.drop({left_out!r}))" if left_out else "store"
