"""The one writer of result files, and each result that goes through it."""

import errno
import json
import os
import stat
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import ensemble_diag as ed
from ensemble_diag._atomic_write import check_writable, replacing, write_text
from ensemble_diag.cli.output import write_result
from ensemble_diag.reporting import page
from ensemble_diag.reporting.answers import unanswered
from ensemble_diag.reporting.page import Section
from ensemble_diag.reporting.scope import MissingInput
from tests.store.helpers import refusing

ACL = "system.posix_acl_access"
RESULT = xr.Dataset({"nll": ("ensemble", np.arange(400.0))}, {"ensemble": [f"e{n}" for n in range(400)]})
WRITERS = {
    "x.md": lambda path: ed.summary(RESULT, by="ensemble").to_markdown(path),
    "x.tex": lambda path: ed.summary(RESULT, by="ensemble").to_latex(path),
    "x.csv": lambda path: write_result(RESULT, path),
    "x.json": lambda path: write_result(RESULT, path),
    "x.nc": lambda path: write_result(RESULT, path),
    "x.html": lambda path: ed.report(ed.LogitStore.from_arrays(np.eye(3)[None], kind="logits"), path),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_no_report_sections(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "sections", lambda *_: [Section("recipe", "", unanswered(MissingInput.LABELS))])


@pytest.fixture
def older():
    Path("x.md").write_text("older")
    return Path("x.md")


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_names_the_path_and_leaves_the_older_file(name):
    WRITERS[name](Path(name))
    before = contents()
    with pytest.raises(OSError, match=f"too large.*'{name}'$") as caught, files_of_at_most(2048):
        WRITERS[name](Path(name))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, name)
    assert contents() == before


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_stays_and_its_file_keeps_its_mode_or_is_refused(name, tmp_path_factory):
    target = tmp_path_factory.mktemp("elsewhere") / "no-suffix"
    target.write_text("older")
    Path(name).symlink_to(target)
    target.chmod(0o440)
    with pytest.raises((PermissionError, ValueError), match="read-only"):
        WRITERS[name](Path(name))
    assert target.read_text() == "older"
    target.chmod(0o640)
    WRITERS[name](Path(name))
    assert Path(name).readlink() == target
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_size > 2048) == (0o640, True)


def test_a_new_file_has_the_mode_of_the_umask_and_may_have_the_longest_name():
    path, umask = Path("x" * 252 + ".md"), os.umask(0o027)
    try:
        write_text(path, "é")
    finally:
        os.umask(umask)
    assert (stat.S_IMODE(path.stat().st_mode), contents()) == (0o640, {path.name: "é".encode()})


@pytest.mark.parametrize(("code", "expected"), [(errno.EINVAL, "newer"), (errno.EDQUOT, "older")])
def test_a_file_system_may_lack_fsync_but_a_failed_one_keeps_the_older_file(
    older, monkeypatch, code, expected
):
    monkeypatch.setattr(os, "fsync", refusing(os.fsync, code, lambda _: True))
    with suppress(OSError):
        write_text(older, "newer")
    assert contents() == {"x.md": expected.encode()}


def share_with_one_user(path, attribute=ACL, group=0):
    """Set the ACL `u::rw,u:4242:r,g::GROUP,m::r,o::-`, in the kernel's encoding."""
    entries = [(1, 6, -1), (2, 4, 4242), (4, group, -1), (16, 4, -1), (32, 0, -1)]
    try:
        os.setxattr(
            path, attribute, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries)
        )
    except (AttributeError, OSError):
        pytest.skip("This file system has no POSIX ACLs.")


def give_to_another_group(path):
    try:
        os.chown(path, 4242, 4343)
    except (AttributeError, OSError):
        pytest.skip("Only root can give a file away.")


def permissions(path):
    status = path.stat()
    acl = ACL in os.listxattr(path) and os.getxattr(path, ACL)
    return status.st_mode, status.st_uid, status.st_gid, acl


RESTRICTIONS = {
    "ACL": share_with_one_user,
    "default ACL of the folder": lambda path: share_with_one_user(path.parent, "system.posix_acl_default"),
    "group": give_to_another_group,
}


@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_replacing_a_file_does_not_change_who_can_read_it(older, restriction):
    older.chmod(0o640)
    RESTRICTIONS[restriction](older)
    before = permissions(older)
    with replacing(older) as draft:
        draft.write_text("newer")
        assert (draft.parent, draft.stat().st_mode & 0o077) == (Path.cwd(), 0)
    assert (permissions(older), contents()) == (before, {"x.md": b"newer"})


@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_overwriting_in_a_store_does_not_change_who_can_read_its_files(restriction):
    store, logits = ed.open_store("zoo", "a"), np.array([[2.0, -1], [-1, 3]])
    store.add("m", logits, labels=[0, 1], kind="logits")
    store.train_counts = [1, 2]
    files = [path for path in Path("zoo").rglob("*") if path.is_file()]
    for path in files:
        path.chmod(0o640)
        RESTRICTIONS[restriction](path)
    before = list(map(permissions, files))
    store.add("m", 2 * logits, kind="logits", meta={"seed": 1}, overwrite=True)
    store.train_counts = [3, 4]
    assert list(map(permissions, files)) == before
    np.testing.assert_array_equal(ed.open_store("zoo").to_xarray("test")["logits"][0], 2 * logits)


@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_a_group_that_cannot_be_kept_gives_its_access_to_no_other(older, monkeypatch, mode, expected):
    give_to_another_group(older)
    older.chmod(mode)
    monkeypatch.setattr(os, "chown", refusing(os.chown, errno.EPERM, lambda *_: True))
    write_text(older, "newer")
    assert (stat.S_IMODE(older.stat().st_mode), contents()) == (expected, {"x.md": b"newer"})


def test_users_named_in_an_acl_keep_access_if_the_group_cannot_be_kept(older, monkeypatch):
    share_with_one_user(older)
    without_group = os.getxattr(older, ACL)
    share_with_one_user(older, group=4)
    give_to_another_group(older)
    monkeypatch.setattr(os, "chown", refusing(os.chown, errno.EPERM, lambda *_: True))
    write_text(older, "newer")
    assert os.getxattr(older, ACL) == without_group


@pytest.mark.parametrize("name", ["missing/x.md", "folder", "loop", "x" * 300, "/dev/full"])
def test_every_error_names_the_path_as_given(name):
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match=f"'{name}'$") as caught:
        write_text(name, "text")
    assert caught.value.filename == name
    assert sorted(path.name for path in Path().iterdir()) == ["folder", "loop"]


def test_an_error_about_another_file_keeps_its_name(older):
    with pytest.raises(FileNotFoundError, match="'input'"), replacing(older) as draft:
        draft.write_text(Path("input").read_text())
    assert contents() == {"x.md": b"older"}


def test_a_read_only_file_or_a_link_to_nowhere_is_refused_early(older):
    older.chmod(0o444)
    with pytest.raises(ValueError, match=r"--out 'x\.md' is read-only"):
        check_writable(older, [".md"], "--out")
    Path("link.md").symlink_to("missing/x.md")
    with pytest.raises(ValueError, match=r"links into '.*missing', a folder that does not exist"):
        check_writable(Path("link.md"), [".md"], "--out")


def test_dates_in_json_are_iso_text():
    days = np.array(["2024-03-01T12:30:00.000250", "NaT"], "datetime64[ns]")
    write_result(xr.Dataset({"nll": ("example", [1.0, 2.0])}, {"day": ("example", days)}), Path("x.json"))
    assert [row["day"] for row in json.loads(Path("x.json").read_text())] == [
        "2024-03-01T12:30:00.000250",
        None,
    ]


def test_a_pipe_stays_a_pipe():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text("pipe", "text")
        assert (reader.read(), Path("pipe").is_fifo()) == ("text", True)


def test_standard_output_that_goes_to_a_file_is_added_to(older):
    code = "from ensemble_diag._atomic_write import write_text; write_text('/dev/stdout', ' a '); print('b')"
    with older.open("a") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert older.read_text() == "older a b\n"


@pytest.mark.parametrize("obstacle", ["mounted alone", "closed folder"])
def test_a_file_that_cannot_be_replaced_is_written_over_with_a_warning(older, monkeypatch, obstacle):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    if obstacle == "mounted alone":
        monkeypatch.setattr(Path, "replace", busy)
    else:
        monkeypatch.setattr(os, "access", lambda path, _: Path(path) != Path.cwd())
    check_writable(older, [".md"], "--out")
    with pytest.warns(UserWarning, match=r"'x\.md' cannot be replaced"):
        write_text(older, "newer")
    assert contents() == {"x.md": b"newer"}
