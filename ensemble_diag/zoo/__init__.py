"""Fill a store by running networks on images. This needs the `torch` extra."""

from ensemble_diag._extras import require as _require

_require("torch", extra="torch", to="run networks")

from ensemble_diag.zoo.collecting import collect  # noqa: E402

__all__ = ["collect"]
