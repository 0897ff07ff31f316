"""Reading users' files and tables. Libraries parse them; this package decides what each part is."""

from ensemble_diag.store.readers.files import FilePredictions
from ensemble_diag.store.readers.layout import Layout
from ensemble_diag.store.readers.tables import frame_predictions

__all__ = ["FilePredictions", "Layout", "frame_predictions"]
