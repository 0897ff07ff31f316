"""Descriptions of data sets, model zoos and studies, read from TOML."""

from ensemble_diag.manifests.loading import load, names
from ensemble_diag.manifests.schema import DataManifest, StudyManifest, ZooManifest

__all__ = ["DataManifest", "StudyManifest", "ZooManifest", "load", "names"]
