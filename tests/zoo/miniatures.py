"""Tiny data sets in the layouts of the real ones. A picture is one shade of grey, which identifies it."""

import hashlib
import io
import struct
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.io import savemat

from ensemble_diag.manifests import load
from ensemble_diag.manifests.schema import DataFile
from ensemble_diag.zoo.downloads import DatasetFolder


def solid(values, shape=(4, 4, 3)):
    return np.stack([np.full(shape, value, dtype=np.uint8) for value in values])


def shades(images):
    return [images.image(row).getpixel((0, 0))[0] for row in range(len(images))]


def paint(folder, shade_by_path):
    for path, shade in shade_by_path.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade,) * 3).save(folder / path)
    return folder


def encoded(shade, file_format="PNG"):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8), (shade,) * 3).save(stream, file_format)
    return stream.getvalue()


def md5(content):
    return hashlib.md5(content).hexdigest()


def tar(entries, mode="w"):
    """An archive of {name: bytes}. Text in place of bytes makes a link to that path."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def zipped(entries):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return stream.getvalue()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def cifar_batch(rows, **lists_of_labels):
    """A pickle as Python 2 and the NumPy of 2009 wrote it."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    def numbers(values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + numbers([-1, -1, 0]) + b"tb"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array = empty + b"(K\x01" + numbers(rows.shape) + b"\x86" + dtype + b"\x89" + text(rows.tobytes()) + b"tb"
    labels = [text(key.encode()) + b"](" + numbers(values) + b"e" for key, values in lists_of_labels.items()]
    return b"\x80\x02}(" + text(b"data") + array + b"".join(labels) + b"u."


def devkit(wnids, truth):
    """ImageNet's devkit, whose class number k is `wnids[k - 1]`."""
    synsets = np.array(
        [(number, wnid, "a thing") for number, wnid in enumerate(wnids, start=1)],
        dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")],
    )
    meta = io.BytesIO()
    savemat(meta, {"synsets": synsets[:, None]})
    lines = "".join(f"{number}\n" for number in truth).encode()
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": lines}
    return tar({f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in files.items()}, "w:gz")


def shrunk(name, root, files, *, n_images, members=None):
    """A shipped manifest with `files` in place of the published ones, which are put into its folder."""
    manifest = load(name, "dataset")
    assert set(files) <= set(manifest.files)
    folder = root / manifest.directory
    folder.mkdir(parents=True, exist_ok=True)
    described = {key: DataFile(by_hand=file.by_hand) for key, file in manifest.files.items()}
    for key, content in files.items():
        (folder / key).write_bytes(content)
        digests = {member: md5(members[member]) for member in manifest.files[key].members}
        described[key] = replace(described[key], size=len(content), md5=md5(content), members=digests)
    parts = {manifest.part_name: replace(manifest.part, n_images=n_images)}
    return DatasetFolder(replace(manifest, files=described, parts=parts), folder, download=False)
