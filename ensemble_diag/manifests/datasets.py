"""Checks a data set's manifest, and fills in what it may leave out."""

import re
from dataclasses import asdict, replace
from typing import Any

from ensemble_diag._messages import listing
from ensemble_diag.manifests import rules
from ensemble_diag.manifests.schema import LAYOUTS, DataFile, DataManifest, Options, Part
from ensemble_diag.manifests.tables import BadKey, child

_PATH_OPTIONS = ("images", "labels", "folder", "devkit", "meta")
_COMPANIONS = {"imbalance": "seed", "seed": "imbalance", "counts": "imbalance", "meta": "names_key"}


def completed_dataset(manifest: DataManifest) -> DataManifest:
    rules.check_choice("layout", manifest.layout, LAYOUTS)
    directory = manifest.directory or manifest.name
    rules.check_inside("directory", directory)
    for name, file in manifest.files.items():
        _check_file(child("files", name), name, file)
    _check_options("options", manifest.options, manifest.layout)

    manifest = replace(manifest, directory=directory, n_classes=_n_classes(manifest))
    parts = {name: _completed_part(name, part, manifest) for name, part in manifest.parts.items()}
    if not parts:
        _check_complete("options", manifest.options, None, manifest)
        parts = {"all": Part(files=tuple(manifest.files), options=manifest.options)}
    if not manifest.default_part and len(parts) > 1:
        raise BadKey("default_part", f"is missing. Name one of {listing(parts)}.")
    default = manifest.default_part or next(iter(parts))
    rules.check_choice("default_part", default, parts)
    return replace(manifest, parts=parts, default_part=default, part_name=default)


def _n_classes(manifest: DataManifest) -> int | None:
    rules.check_positive("n_classes", manifest.n_classes)
    rules.check_distinct("class_names", manifest.class_names)
    named = len(manifest.class_names)
    if named and manifest.n_classes not in (None, named):
        raise BadKey("n_classes", f"is {manifest.n_classes}, but `class_names` has {named} names.")
    return named or manifest.n_classes


def _check_file(key: str, name: str, file: DataFile) -> None:
    rules.check_inside(key, name)
    rules.check_positive(f"{key}.size", file.size)
    _check_digest(f"{key}.md5", file.md5, 32)
    _check_digest(f"{key}.sha256", file.sha256, 64)
    _check_digest(f"{key}.content_md5", file.content_md5, 32)
    for member, digest in file.members.items():
        rules.check_inside(child(f"{key}.members", member), member)
        _check_digest(child(f"{key}.members", member), digest, 32)
    if file.url is None:
        return
    if not file.url.startswith(("https://", "http://")):
        raise BadKey(f"{key}.url", f"must start with https:// or http://, but is {file.url!r}.")
    if not (file.md5 or file.sha256 or file.content_md5):
        raise BadKey(key, "has a url but no checksum. Add its `sha256` or `md5`.")


def _check_digest(key: str, digest: str | None, length: int) -> None:
    if digest is not None and not re.fullmatch(f"[0-9a-f]{{{length}}}", digest):
        raise BadKey(key, f"must be {length} hexadecimal digits in lower case, not {digest!r}.")


def _completed_part(name: str, part: Part, manifest: DataManifest) -> Part:
    key = child("parts", name)
    rules.check_plain_name(key, name)
    rules.check_positive(f"{key}.n_images", part.n_images)
    for file in part.files:
        rules.check_choice(f"{key}.files", file, manifest.files)
    _check_options(f"{key}.options", part.options, manifest.layout)
    options = replace(manifest.options, **_given(part.options))
    _check_complete(f"{key}.options", options, part.n_images, manifest)
    return replace(part, files=part.files or tuple(manifest.files), options=options)


def _given(options: Options) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if value not in (None, ())}


def _check_options(key: str, options: Options, layout: str) -> None:
    """Each option by itself, under the key where it was written."""
    allowed = LAYOUTS[layout].required + LAYOUTS[layout].optional
    for name, value in _given(options).items():
        if name not in allowed:
            raise BadKey(
                f"{key}.{name}", f"is not for the layout {layout!r}, which takes {listing(allowed)}."
            )
        if name in _PATH_OPTIONS:
            rules.check_inside(f"{key}.{name}", value)
    for batch in options.batches:
        rules.check_inside(f"{key}.batches", batch)
    if options.exclude == "":
        raise BadKey(f"{key}.exclude", "is empty, which would leave out every file. Remove it.")
    if options.severity is not None and not 1 <= options.severity <= 5:
        raise BadKey(f"{key}.severity", f"must be from 1 to 5, not {options.severity}.")
    if options.seed is not None and not 0 <= options.seed < 2**32:
        raise BadKey(f"{key}.seed", f"must be from 0 to 2**32 - 1, not {options.seed}.")
    if options.imbalance is not None and not 0 < options.imbalance <= 1:
        raise BadKey(
            f"{key}.imbalance",
            f"must be above 0 and at most 1, not {options.imbalance}. For a ratio of 100 to 1, write 0.01.",
        )


def _check_complete(key: str, options: Options, n_images: int | None, manifest: DataManifest) -> None:
    """A part's options together, with those of the whole manifest."""
    given = _given(options)
    for name in LAYOUTS[manifest.layout].required:
        if name not in given:
            raise BadKey(f"{key}.{name}", f"is missing. The layout {manifest.layout!r} needs it.")
    for name, companion in _COMPANIONS.items():
        if name in given and companion not in given:
            raise BadKey(f"{key}.{companion}", f"is missing. `{name}` needs it.")
    counts = options.counts
    if counts and manifest.n_classes not in (None, len(counts)):
        raise BadKey(f"{key}.counts", f"has {len(counts)} counts for {manifest.n_classes} classes.")
    if counts and n_images not in (None, sum(counts)):
        raise BadKey(f"{key}.counts", f"adds up to {sum(counts):,}, but `n_images` is {n_images:,}.")
