"""The `manifests` command, which lists the manifests or shows one. It needs no optional package."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from ensemble_diag._messages import listing
from ensemble_diag.cli.output import say
from ensemble_diag.manifests import DataManifest, StudyManifest, ZooManifest, load, names
from ensemble_diag.manifests.schema import DataFile, Manifest, PreprocessingSpec, ZooEntry

_HEADINGS = {"dataset": "Data sets", "zoo": "Zoos", "study": "Studies"}


def manifests(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]", help="The manifest to show: a name, NAME:PART, or the path of a .toml file."
        ),
    ] = None,
) -> None:
    """List the known data sets, model zoos and studies, or show one."""
    if name is None:
        _list_all()
        return
    manifest = load(name)
    _show_heading(manifest)
    if isinstance(manifest, DataManifest):
        _show_dataset(manifest)
    elif isinstance(manifest, ZooManifest):
        _show_zoo(manifest)
    else:
        _show_study(manifest)
    _section("Notes", manifest.notes)
    _section("Unconfirmed", manifest.unconfirmed)
    _section("Taken from third-party code", manifest.third_party)


def _list_all() -> None:
    for kind, heading in _HEADINGS.items():
        say(heading, style="bold")
        for name in names(kind):
            manifest = load(name, kind)
            say(f"  {name:<20} {manifest.title}")
            say(
                f"  {'':<20} "
                f"{_short_description(manifest)}{' *' if _has_unconfirmed_facts(manifest) else ''}",
                style="dim",
            )
        say()
    say("* Some facts are unconfirmed, or are taken from third-party code.")
    say("`ensemble-diag manifests NAME` shows them, and the rest of a manifest.")


def _has_unconfirmed_facts(manifest: Manifest) -> bool:
    inherited = isinstance(manifest, StudyManifest) and _inherited_caveats(manifest)
    return bool(manifest.unconfirmed or manifest.third_party or inherited)


def _short_description(manifest: DataManifest | ZooManifest | StudyManifest) -> str:
    if isinstance(manifest, ZooManifest):
        return f"{len(manifest.loadable)} of {len(manifest.models)} models can be loaded"
    if isinstance(manifest, StudyManifest):
        return f"{manifest.zoo} on {len(manifest.splits)} splits"
    parts = f"{len(manifest.parts)} parts" if len(manifest.parts) > 3 else ", ".join(manifest.parts)
    by_hand = any(file.url is None for file in manifest.files.values())
    return f"{parts}; {'fetched by hand' if by_hand else 'can be downloaded'}"


def _show_heading(manifest: Manifest) -> None:
    say(f"{manifest.name}: {manifest.title}" if manifest.title else manifest.name, style="bold")
    _facts({"Source": manifest.source, "Terms": manifest.terms, "Manifest": manifest.path})


def _facts(facts: dict[str, object]) -> None:
    """Print each fact that has a value, after its label."""
    for label, fact in facts.items():
        if fact:
            say(f"{label}: {fact}")


def _section(heading: str, lines: Iterable[str]) -> None:
    """Print a heading and a list, unless the list is empty."""
    if lines := list(lines):
        say()
        say(heading, style="bold")
        for line in lines:
            say(f"- {line}")


def _show_dataset(data: DataManifest) -> None:
    named = f" ({listing(data.class_names)})" if data.class_names else ""
    _facts(
        {
            "Layout": data.layout + (", already cropped" if data.already_cropped else ""),
            "Classes": data.n_classes and f"{data.n_classes:,}{named}",
            "Parts": ", ".join(
                f"{part} (default)" if part == data.default_part else part for part in data.parts
            ),
        }
    )
    size = f", {data.part.n_images:,} images" if data.part.n_images else ""
    options = (
        f"{name}: {', '.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in asdict(data.part.options).items()
        if value not in (None, ())
    )
    _section(f"The part {data.part_name}{size}", options)
    _section("Its files", (_file_text(name, data.files[name]) for name in data.part.files))


def _file_text(name: str, file: DataFile) -> str:
    digests = {"md5": file.md5, "sha256": file.sha256, "decompressed md5": file.content_md5}
    facts = [name, *([f"{file.size:,} bytes"] if file.size else [])]
    facts += [f"{label} {digest}" for label, digest in digests.items() if digest]
    return f"{', '.join(facts)}. {file.url or file.by_hand or ''}"


def _show_zoo(zoo: ZooManifest) -> None:
    say(f"{_short_description(zoo)}.")
    _section("Models, with their expected top-1 accuracy", map(_model_text, zoo.loadable))
    steps = [(_steps_text(entry.preprocessing), entry.name) for entry in zoo.models if entry.preprocessing]
    _section("Preprocessing", _grouped(steps))
    _section(
        "Unavailable", _grouped((entry.unavailable, entry.name) for entry in zoo.models if entry.unavailable)
    )


def _model_text(entry: ZooEntry) -> str:
    scores = [f"{value:.4f} on {data}" for data, value in entry.expected.items()]
    scores += [f"{value:.4f} on {data} cropped again" for data, value in entry.expected_recropped.items()]
    return ", ".join([f"{entry.name}: {entry.spec}", *scores])


def _steps_text(steps: PreprocessingSpec) -> str:
    resize = f"resize to {steps.resize} ({steps.interpolation}), " if steps.resize else ""
    crop = f"crop to {steps.crop}, " if steps.crop else ""
    return f"{resize}{crop}mean {steps.mean}, std {steps.std}"


def _grouped(texts_and_models: Iterable[tuple[str, str]]) -> list[str]:
    """Return one line for each distinct text, starting with the models that share it."""
    models: dict[str, list[str]] = {}
    for text, model in texts_and_models:
        models.setdefault(text, []).append(model)
    return [f"{', '.join(sharing)}: {text}" for text, sharing in models.items()]


def _show_study(study: StudyManifest) -> None:
    say(f"Zoo: {study.zoo}, where {_short_description(load(study.zoo))}")
    if study.recrop:
        say("Images that are already cropped are resized and cropped again.")
    _section("Splits", (f"{split}: {data}" for split, data in study.splits.items()))
    _section("Unconfirmed or third-party, in its zoo and data", _inherited_caveats(study))


def _inherited_caveats(study: StudyManifest) -> list[str]:
    """List the unconfirmed and third-party facts of a study's zoo and data sets."""
    used = map(load, [study.zoo, *study.splits.values()])
    caveats = (f"{each.name}: {caveat}" for each in used for caveat in each.unconfirmed + each.third_party)
    return list(dict.fromkeys(caveats))
