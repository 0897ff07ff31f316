"""The option `kind=`: one kind for every model, or a dict of model name to kind."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ensemble_diag._messages import advice_for, check_name, option, suggestion
from ensemble_diag.scores.reading import KINDS

Kind = str | Mapping[str, str]
OTHERS = "*"  # the key for the models that a dict does not name


def check_kind(kind: Kind, models: Collection[str]) -> None:
    if not isinstance(kind, Mapping):
        check_name("kind", kind, KINDS)
        return
    for name, each in kind.items():
        check_name("kind", each, KINDS)
        if name != OTHERS and name not in models:
            raise ValueError(
                f"{option('kind')} names {name!r}, which is no model here. "
                f"{suggestion(name, map(str, models))}"
            )


def kind_of(kind: Kind, model: str) -> str:
    return kind.get(model, kind.get(OTHERS, "auto")) if isinstance(kind, Mapping) else kind


def for_model(model: str, kind: str) -> str:
    """How the user would declare one model's kind."""
    return advice_for(python=f"kind={ {model: kind}!r}", command=f"--kind {shlex.quote(f'{model}={kind}')}")


@dataclass(frozen=True)
class Whose:
    """How messages name a model, as in "'vgg' on split 'val'", and how they ask for its kind."""

    phrase: str
    among_others: str | None = None  # its name, if the call has other models, which may be of other kinds

    def __str__(self) -> str:
        return self.phrase

    def kind(self, kind: str) -> str:
        if self.among_others is None:
            return option("kind", kind)
        return f"{option('kind', kind)} (for this model alone, {for_model(self.among_others, kind)})"
