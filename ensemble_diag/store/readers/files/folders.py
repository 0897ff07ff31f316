"""A folder for each model, with fixed file names such as scores.npy and targets.npy."""

from dataclasses import replace
from pathlib import Path

from ensemble_diag._messages import as_loose_files, listing, option
from ensemble_diag.store.readers.files.formats import is_data_file
from ensemble_diag.store.readers.files.keys import ID_KEYS
from ensemble_diag.store.readers.files.names import stem
from ensemble_diag.store.readers.layout import CLASS_NAMES, LABEL_NAMES, SCORE_NAMES, FileLayout, plain
from ensemble_diag.store.readers.tables.columns import only

_ROLES = {"labels": LABEL_NAMES, "example_ids": ID_KEYS, "classes": CLASS_NAMES}


def scores_file(path: Path, layout: FileLayout) -> tuple[Path, FileLayout]:
    """The file that holds a model's scores, and the options that are left for it."""
    if not path.is_dir():
        return path, layout
    files = _data_files(path)
    if chosen := [file for file in files if layout.key in (file.name, stem(file))]:
        found, layout = chosen, replace(layout, key=None)
    else:
        free = [file for file in files if not any(_is_named(file, names) for names in _ROLES.values())]
        found = [file for file in free if _is_named(file, SCORE_NAMES)] or free
    if len(found) != 1:
        raise ValueError(
            f"{path} is a folder, but not a store, and it is not clear which file has one model's scores: it "
            f"holds {listing(file.name for file in files) or 'no data files'}. If each file is a model, "
            f"read them {as_loose_files()}. If the folder is one model, name its file with {option('key')}."
        )
    return found[0], layout


def files_beside(path: Path, scores: Path, layout: FileLayout) -> dict[str, Path]:
    """The labels, ids and class names in a model's own folder, where `path` is the folder or its scores."""
    if not path.is_dir() and not _is_named(scores, SCORE_NAMES):
        return {}
    files, beside = [file for file in _data_files(scores.parent) if file != scores], {}
    for role, names in _ROLES.items():
        ignored = {"labels": layout.label_column, "example_ids": layout.id_column}.get(role) == ""
        found = [] if ignored else [file for file in files if _is_named(file, names)]
        names_found = listing(file.name for file in found)
        if file := only(found, f"The {role} of {scores}", names_found, "Keep one of them in the folder."):
            beside[role] = file
    return beside


def _data_files(folder: Path) -> list[Path]:
    return sorted(filter(is_data_file, folder.iterdir()))


def _is_named(file: Path, names: tuple[str, ...]) -> bool:
    return plain(stem(file)) in names
