"""Which arrays of a container are the scores, the labels, the ids and the class names."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from ensemble_diag._messages import listing, option, suggestion
from ensemble_diag.store.readers.files.entries import Entry
from ensemble_diag.store.readers.layout import (
    CLASS_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    ROW_NUMBER_NAMES,
    SCORE_NAMES,
    Column,
    FileLayout,
    plain,
)
from ensemble_diag.store.readers.tables.columns import only

ID_KEYS = (*ID_NAMES, *filter(None, ROW_NUMBER_NAMES), "filenames", "paths")
_SCORE_WORD = re.compile(rf"(?<![a-z])({'|'.join(SCORE_NAMES)})(?![a-z])", re.IGNORECASE)


class Keys:
    """The entries of one file, and the rules that find each role among them."""

    def __init__(self, file: Path | str, entries: dict[str, Entry], layout: FileLayout) -> None:
        if not entries:
            raise ValueError(
                f"{file} holds no arrays. Save the scores as an (example, class) array, or as one list with "
                "a record for each example, as pandas does with orient='records'."
            )
        self.file, self.entries = file, entries
        self._describing = [_name(str(column)) for _, column in layout.describing]

    def scores(self, key: str | int | None) -> list[str]:
        """The key of each model's scores. `key` names an array or a group, and with a * several."""
        if key is None:
            return [self._scores_among(list(self.entries))]
        wanted = str(key).strip("/")
        depth = wanted.count("/") + 1
        heads = dict.fromkeys("/".join(name.split("/")[:depth]) for name in self.entries)
        found = [head for head in heads if head == wanted]
        if "*" in wanted:
            found = [head for head in heads if fnmatchcase(head, wanted) and not self._has_other_role(head)]
        if not found:
            raise ValueError(
                f"{self.file} has no key {wanted!r}. {suggestion(wanted, filter(None, self.entries))}"
            )
        return [head if head in self.entries else self._scores_among(self._under(head)) for head in found]

    def labels(self, scores: str, chosen: Column | None) -> str | None:
        if chosen is not None:
            return self.chosen(scores, chosen)
        found = self._beside(scores, LABEL_NAMES)
        if not found and _is_unnamed(scores):
            found = [key for key in self._siblings(scores) if _is_unnamed(key) and self._may_be_labels(key)]
        return only(
            found, f"The labels of {self.file}", listing(found), f"Choose with {option('label_column')}."
        )

    def ids(self, scores: str, chosen: Column | None) -> str | None:
        if chosen is not None:
            return self.chosen(scores, chosen)
        found = [key for key in self._beside(scores, ID_KEYS) if self.entries[key].is_column]
        return only(
            found, f"The example ids of {self.file}", listing(found), f"Choose with {option('id_column')}."
        )

    def classes(self, scores: str) -> str | None:
        return next(iter(self._beside(scores, CLASS_NAMES)), None)

    def _scores_among(self, keys: list[str]) -> str:
        if any(key.endswith(".weight") for key in keys):
            raise ValueError(
                f"{self.file} holds a network's weights, not its predictions. Run it, and save its outputs."
            )
        free = [key for key in keys if not self._has_other_role(key)]
        real = [key for key in free if self.entries[key].kind == "f"]
        matrices = [key for key in real if not self.entries[key].is_column]
        named = [key for key in real if _SCORE_WORD.search(_name(key))]
        found = [key for key in named if key in matrices] or named or matrices or real or free
        if len({_group(key) for key in found}) == 1 and all(_name(key) in SCORE_NAMES for key in found):
            found = [key for key in found if _name(key) == "logits"] or found  # the rest are made from them
        if len(found) == 1:
            return found[0]
        shapes = ", ".join(f"{key!r} {self.entries[key].shape}" for key in keys[:12])
        raise ValueError(
            f"It is not clear which array of {self.file} holds the scores: it has {shapes}. Choose one, as "
            f"in {option('key', (found or keys)[-1])}, or make a model of each with a *, as in "
            f"{option('key', '*')}."
        )

    def _has_other_role(self, key: str) -> bool:
        return key in self.entries and _name(key) in (*LABEL_NAMES, *ID_KEYS, *CLASS_NAMES, *self._describing)

    def _may_be_labels(self, key: str) -> bool:
        entry = self.entries[key]
        return _name(key) not in self._describing and (entry.is_column or entry.kind in "iub")

    def _under(self, group: str) -> list[str]:
        return [key for key in self.entries if key.startswith(f"{group}/")]

    def _siblings(self, scores: str) -> list[str]:
        return [key for key in self.entries if _group(key) == _group(scores) and key != scores]

    def _beside(self, scores: str, names: tuple[str, ...]) -> list[str]:
        """The nearest keys with one of these names: "val_labels" for "val_logits", or else up the groups."""
        twins = {_SCORE_WORD.sub(name, _name(scores)) for name in names}
        found = [key for key in self._siblings(scores) if _name(key) in twins]
        group = scores
        while group and not found:
            group = _group(group)
            found = [key for key in self.entries if _group(key) == group and _name(key) in names]
        return [key for key in found if key != scores]

    def chosen(self, scores: str, chosen: Column) -> str | None:
        if chosen == "":
            return None
        for key in (f"{_group(scores)}/{chosen}".lstrip("/"), str(chosen)):
            if key in self.entries:
                return key
        raise ValueError(
            f"{self.file} has no array {str(chosen)!r}. {suggestion(chosen, filter(None, self.entries))}"
        )


def _group(key: str) -> str:
    return key.rpartition("/")[0]


def _name(key: str) -> str:
    return plain(key.rpartition("/")[2])


def _is_unnamed(key: str) -> bool:
    return re.fullmatch(r"(arr_)?\d+", _name(key)) is not None
