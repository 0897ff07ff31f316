"""A page takes nothing from the process's settings, and leaves nothing in them."""

import base64
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import matplotlib.style
import pytest

import ensemble_diag as ed
from ensemble_diag._messages import warn
from ensemble_diag.reporting import page as page_module
from ensemble_diag.reporting.images import Figure
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of

SPOILERS = {
    "text.usetex": True,
    "font.family": "serif",
    "svg.image_inline": False,
    "savefig.bbox": "tight",
    "image.origin": "lower",
    "ytick.minor.visible": True,
    "axes.formatter.use_mathtext": True,
}


def lacking(name):
    """A store whose page has a heat map, and a note about the model `name`."""
    logits, _ = noisy(3, examples=50)
    return store_of(models=["a", "猫", name], other=(logits, None), test=(logits[:2], None))


def test_pages_from_threads_are_the_serial_ones_and_no_setting_moves(tmp_path, monkeypatch):
    stores = {name: lacking(name) for name in ("first", "second", "third")}

    def written(name):
        return ed.report(stores[name], tmp_path / f"{name}.html").read_bytes()

    serial = [written(name) for name in stores]
    settings, together, sections = dict(matplotlib.rcParams), threading.Barrier(3), page_module.sections

    def in_step(*arguments, **options):
        together.wait(60)
        with pytest.raises(UserWarning, match="someone else's"):  # as the tests' filter has it
            warnings.warn("someone else's", stacklevel=1)
        return sections(*arguments, **options)

    monkeypatch.setattr(page_module, "sections", in_step)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(written, stores)) == serial
    assert dict(matplotlib.rcParams) == settings
    assert "left out: 'second'." in Page(tmp_path / "second.html").text
    with pytest.raises(UserWarning, match="still heard"):
        warn("still heard")


@pytest.mark.slow
def test_a_report_never_sets_rcparams_nor_has_a_library_ignore_warnings(tmp_path, monkeypatch):
    """Even for a moment, since a thread that overlaps it can restore the wrong state for good."""
    store = store_of(test=noisy(4, examples=100), meta={"loss": list("aabb")}, train_counts=[90, 30, 9, 3])
    ed.report(store, tmp_path / "imports-and-kernels.html")
    changes = []
    monkeypatch.setattr(matplotlib.RcParams, "__setitem__", lambda _, key, value: changes.append(key))
    for name in ("simplefilter", "filterwarnings"):
        monkeypatch.setattr(warnings, name, lambda action, *_, **__: changes.append(action))
    ed.report(store, tmp_path / "report.html")
    assert set(changes) <= {"always"}  # pandas', around the name of a dtype


@pytest.mark.parametrize(("plot", "analysis"), [("heat_map", "pairwise"), ("reliability", "curves")])
def test_a_figure_is_the_same_under_any_style(plot, analysis):
    result = getattr(ed, analysis)(store_of(test=noisy(2, examples=200), models=["猫", "$x$"]))
    plain = Figure("", "", getattr(ed.plot, plot), result).data_url()
    with matplotlib.style.context(["fivethirtyeight", "seaborn-v0_8", "dark_background", SPOILERS]):
        assert Figure("", "", getattr(ed.plot, plot), result).data_url() == plain
    assert ">split: test" in base64.b64decode(plain.partition(",")[2]).decode()
