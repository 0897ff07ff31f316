"""Downloads from a server on this machine, checksums and archives."""
# ruff: noqa: E402

import errno
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.optional import needs

needs("PIL")
pooch = needs("pooch")

from ensemble_diag.zoo.datasets import open_images
from ensemble_diag.zoo.downloads import data_root
from tests.store.helpers import no_folder_renames, no_locks, refusing
from tests.zoo.miniatures import encoded, idx, md5, shades, solid, tar, zipped

PETS = {"pets/cat/a.png": encoded(0), "pets/dog/a.png": encoded(1)}
ARCHIVE = tar(PETS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.agent = self.headers["User-Agent"]
        answer = vars(self.server) | (self.server.hiccups.pop() if self.server.hiccups else {})
        self.send_response(answer["status"])
        if answer["promised"]:
            self.send_header("Content-Length", answer["promised"])
        self.end_headers()
        self.wfile.write(answer["content"])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda _: None))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.promised, server.content = 0, 200, None, ARCHIVE
        server.hiccups = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, tmp_path):
    """Serve an archive, and write the manifest of a data set that lives in `tmp_path / "mine"`."""

    def publish(content=ARCHIVE, name="pets.tar"):
        server.content = content
        manifest = tmp_path / "mine.toml"
        manifest.write_text(f"""
            kind = "dataset"
            layout = "class-folders"
            options.folder = "pets"
            [files."{name}"]
            url = "http://127.0.0.1:{server.server_port}/{name}"
            size = {len(content)}
            md5 = "{md5(content)}"
        """)
        return manifest

    return publish


def kept(folder):
    return sorted(entry.name for entry in folder.iterdir() if entry.name != ".lock")


@pytest.mark.parametrize(
    ("name", "content"),
    [("pets.tar", ARCHIVE), ("pets.tar.gz", tar(PETS, "w:gz")), ("pets.zip", zipped(PETS))],
    ids=["tar", "tar.gz", "zip"],
)
def test_data_are_downloaded_once(publish, server, tmp_path, name, content):
    manifest = publish(content, name)
    images = open_images(manifest, root=tmp_path)
    assert images.labels.tolist() == shades(images) == [0, 1]
    assert (images.name, images.provenance["published_files"]) == ("mine", {name: md5(content)})
    assert kept(tmp_path / "mine") == ["pets", name]
    (tmp_path / "mine" / name).unlink()
    assert len(open_images(manifest, root=tmp_path)) == 2
    assert server.requests == 1


def test_jobs_that_start_together_share_one_download(publish, server, tmp_path):
    manifest = publish()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(open_images(manifest, root=tmp_path)), range(4))) == [2] * 4
    assert server.requests == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"content": ARCHIVE[::-1]}, f"md5 checksum is {md5(ARCHIVE[::-1])}, not {md5(ARCHIVE)}"),
        ({"content": ARCHIVE[:900], "promised": len(ARCHIVE)}, "pets.tar failed"),
        ({"content": ARCHIVE[:900]}, "has 900 bytes, not 10,240"),
        ({"status": 404}, "failed: 404"),
    ],
    ids=["wrong checksum", "cut", "cut unnoticed", "gone"],
)
def test_a_bad_download_leaves_nothing_and_can_be_repeated(publish, server, tmp_path, fault, message):
    manifest = publish()
    vars(server).update(fault)
    with pytest.raises(ValueError, match=f"{message}.*Nothing was kept"):
        open_images(manifest, root=tmp_path)
    assert kept(tmp_path / "mine") == []
    server.status, server.promised, server.content = 200, None, ARCHIVE
    assert len(open_images(manifest, root=tmp_path)) == 2


def test_a_download_names_this_library_and_outlasts_hiccups(publish, server, tmp_path):
    cut = {"content": ARCHIVE[:900]}
    server.hiccups = [{"status": 503}, cut, cut | {"promised": len(ARCHIVE)}]
    assert len(open_images(publish(), root=tmp_path)) == 2
    assert server.requests == 4
    assert server.agent.startswith("ensemble-diag/")


def test_a_download_has_the_permissions_of_any_new_file(publish, tmp_path):
    open_images(manifest := publish(), root=tmp_path)
    assert (tmp_path / "mine/pets.tar").stat().st_mode == manifest.stat().st_mode


@pytest.mark.parametrize(("fault", "tries"), [({"status": 429}, 4), ({"content": ARCHIVE[::-1]}, 1)])
def test_retries_end_and_a_complete_download_is_not_repeated(publish, server, tmp_path, fault, tries):
    manifest = publish()
    vars(server).update(fault)
    with pytest.raises(ValueError, match="Nothing was kept"):
        open_images(manifest, root=tmp_path)
    assert server.requests == tries


def test_a_killed_jobs_lock_marker_stops_no_download(publish, tmp_path, monkeypatch):
    no_locks(monkeypatch)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/.lock").write_text("4242\nanother-node\n")
    with pytest.warns(UserWarning, match="has no locks"):
        assert len(open_images(publish(), root=tmp_path)) == 2
    assert kept(tmp_path / "mine") == ["pets", "pets.tar"]


def test_a_folder_that_is_moved_file_by_file_counts_only_when_whole(publish, tmp_path, monkeypatch):
    no_folder_renames(monkeypatch)
    manifest, home = publish(), tmp_path / "mine"
    with monkeypatch.context() as failing:
        second = refusing(Path.replace, errno.EIO, lambda *_: any(home.glob("pets/*/*.png")))
        failing.setattr(Path, "replace", second)
        with pytest.raises(ValueError, match="cannot be written"):
            open_images(manifest, root=tmp_path)
    assert len(list(home.glob("pets/*/*.png"))) == 1
    assert shades(open_images(manifest, root=tmp_path)) == [0, 1]
    assert (kept(home), kept(home / "pets")) == (["pets", "pets.tar"], ["cat", "dog"])


def test_without_downloads_a_file_put_there_by_hand_is_checked_and_used(publish, server, tmp_path):
    manifest, file = publish(), tmp_path / "mine/pets.tar"
    with pytest.raises(ValueError, match=r"pets\.tar: Allow downloads, or get it from http://127"):
        open_images(manifest, root=tmp_path, download=False)
    file.parent.mkdir()
    file.write_bytes(ARCHIVE[::-1])
    with pytest.raises(ValueError, match=r"pets\.tar is not the published file"):
        open_images(manifest, root=tmp_path)
    assert file.read_bytes() == ARCHIVE[::-1]
    file.write_bytes(ARCHIVE)
    assert len(open_images(manifest, root=tmp_path, download=False)) == 2
    assert server.requests == 0


@pytest.mark.parametrize(("name", "pack"), [("pets.tar", tar), ("pets.zip", zipped)])
@pytest.mark.parametrize("entry", ["../../escaped", "pets/../../escaped", "{tmp_path}/escaped"])
def test_an_entry_that_leaves_its_folder_stops_the_unpacking(publish, tmp_path, name, pack, entry):
    manifest = publish(pack(PETS | {entry.format(tmp_path=tmp_path): b"out"}), name)
    with pytest.raises(ValueError, match="escaped' would leave the folder"):
        open_images(manifest, root=tmp_path)
    assert kept(tmp_path / "mine") == [name]
    assert not list(tmp_path.rglob("escaped"))


def test_a_link_stops_the_unpacking(publish, tmp_path):
    manifest = publish(tar(PETS | {"door": str(tmp_path), "door/escaped": b"out"}))
    with pytest.raises(ValueError, match="'door' is a link"):
        open_images(manifest, root=tmp_path)
    assert not list(tmp_path.rglob("escaped"))


def test_an_archive_that_breaks_off_leaves_no_images(publish, tmp_path):
    with pytest.raises(ValueError, match=r"Nothing of .*pets\.tar was unpacked"):
        open_images(publish(ARCHIVE[:1550]), root=tmp_path)
    assert kept(tmp_path / "mine") == ["pets.tar"]


def test_what_a_killed_job_left_is_not_taken_for_data(publish, tmp_path):
    (tmp_path / "mine/.incomplete/pets/ant").mkdir(parents=True)
    (tmp_path / "mine/pets.tar").write_bytes(ARCHIVE)
    assert open_images(publish(), root=tmp_path).class_names == ["cat", "dog"]


def test_an_archive_without_the_promised_folder(publish, tmp_path):
    with pytest.raises(ValueError, match="pets, which is not there"):
        open_images(publish(tar({"other/cat/a.png": encoded(0)})), root=tmp_path)


def test_a_root_that_cannot_be_written(publish):
    manifest = publish()
    with pytest.raises(ValueError, match="cannot be written to"):
        open_images(manifest, root=manifest)


def test_a_gzip_is_judged_by_its_content(tmp_path):
    pixels, labels = idx(solid([0, 1], (4, 4))), idx(np.array([0, 1], np.uint8))
    manifest = tmp_path / "mine.toml"
    manifest.write_text(f"""
        kind = "dataset"
        layout = "idx"
        options = {{ images = "images", labels = "labels.gz" }}
        files."labels.gz" = {{ size = 1, md5 = "{"0" * 32}", content_md5 = "{md5(labels)}" }}
    """)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/images").write_bytes(pixels)
    (tmp_path / "mine/labels.gz").write_bytes(gzip.compress(labels))
    assert open_images(manifest, root=tmp_path).labels.tolist() == [0, 1]
    for content, message in [(gzip.compress(pixels), "decompressed md5"), (labels, "cannot be decompressed")]:
        (tmp_path / "mine/labels.gz").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            open_images(manifest, root=tmp_path)


def test_the_root_is_the_argument_or_the_variable_or_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_DIAG_DATASETS", str(tmp_path / "named"))
    assert (data_root(tmp_path), data_root(None)) == (tmp_path, tmp_path / "named")
    monkeypatch.delenv("ENSEMBLE_DIAG_DATASETS")
    assert data_root(None) == pooch.os_cache("ensemble_diag")
