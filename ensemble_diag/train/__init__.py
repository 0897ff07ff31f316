"""Train the models of a recipe, and put their logits in a store. This needs the `torch` extra."""

from ensemble_diag._extras import require as _require

_require("torch", extra="torch", to="train networks")

from ensemble_diag.train.training import train  # noqa: E402

__all__ = ["train"]
