"""A user's manifests, good and bad."""

import re
from pathlib import Path

import pytest

from ensemble_diag.manifests import load

MD5 = "0" * 32
DATA = 'kind = "dataset"\nlayout = "class-folders"\n'
FOLDERS = DATA + 'options.folder = "images"\n'
PICKLES = 'kind = "dataset"\nlayout = "cifar-pickles"\noptions.batches = ["a"]\noptions.label_key = "y"\n'
THINNED = PICKLES + "options.imbalance = 0.5\noptions.seed = 0\n"
ZOO = 'kind = "zoo"\n[[models]]\nname = "a"\n'
MODEL = ZOO + 'spec = "a.pt"\n'
STUDY = 'kind = "study"\nzoo = "cifar10-public"\n'

BAD = [
    ('layout = "npz"', "`kind` is missing"),
    ('kind = "datset"', "Did you mean 'dataset'?"),
    ("kind = [1]", "`kind` must be text, not a list"),
    ("kind = dataset", "is not valid TOML: Invalid value (at line 1"),
    ('kind = "dataset"', "`layout` is missing"),
    ('kind = "dataset"\nlayout = "class_folder"', "Did you mean 'class-folders'?"),
    (FOLDERS + 'clas_names = ["a"]', "`clas_names` is not a known key. Did you mean 'class_names'?"),
    (FOLDERS + "shipped = true", "`shipped` is not a known key"),
    (FOLDERS + 'parts.val.options.exlude = "x"', "`parts.val.options.exlude` is not a known key"),
    (FOLDERS + 'n_classes = "10"', "`n_classes` must be a whole number, not '10'"),
    (FOLDERS + "n_classes = true", "`n_classes` must be a whole number"),
    (FOLDERS + "n_classes = 0", "`n_classes` must be above 0"),
    (FOLDERS + 'class_names = "abc"', "`class_names` must be a list"),
    (FOLDERS + 'class_names = ["a", 2]', "`class_names[1]` must be text"),
    (FOLDERS + 'class_names = ["a", "a"]', "has 'a' twice"),
    (FOLDERS + 'class_names = ["a", "b"]\nn_classes = 3', "is 3, but `class_names` has 2"),
    (FOLDERS + 'name = "../up"', "`name` cannot be '../up'"),
    (FOLDERS + 'directory = "../up"', "`directory` must be a path inside"),
    (FOLDERS + 'files."../a.tar" = {}', '`files."../a.tar"` must be a path inside'),
    (FOLDERS + f'files.a.members."/b" = "{MD5}"', '`files.a.members."/b"` must be a path inside'),
    (DATA + 'options.folder = "/images"', "`options.folder` must be a path inside"),
    (DATA + "options.folder = 'C:images'", "`options.folder` must be a path inside"),
    (DATA + r"parts.val.options.folder = 'a\..\..'", "`parts.val.options.folder` must be a path inside"),
    (PICKLES + 'parts.val.options.batches = ["../a"]', "`parts.val.options.batches` must be a path inside"),
    (FOLDERS + 'files.a.url = "https://example.invalid/a"', "`files.a` has a url but no checksum"),
    (FOLDERS + f'files.a = {{ url = "a.tar", md5 = "{MD5}" }}', "`files.a.url` must start with https://"),
    (FOLDERS + f'files.a.sha256 = "{MD5}"', "`files.a.sha256` must be 64 hexadecimal digits"),
    (DATA, "`options.folder` is missing"),
    (DATA + "parts.val = {}", "`parts.val.options.folder` is missing"),
    (FOLDERS + "options.severity = 1", "`options.severity` is not for the layout 'class-folders'"),
    (FOLDERS + 'options.exclude = ""', "would leave out every file"),
    (FOLDERS + "parts = { a = {}, b = {} }", "`default_part` is missing. Name one of 'a', 'b'"),
    (FOLDERS + 'default_part = "tset"\nparts.test = {}', "Did you mean 'test'?"),
    (FOLDERS + 'parts."a:b" = {}', "cannot be 'a:b'"),
    (FOLDERS + 'files.archive = {}\nparts.a.files = ["archiv"]', "Did you mean 'archive'?"),
    ('kind = "dataset"\nlayout = "cifar-c"\noptions.severity = 0', "must be from 1 to 5"),
    (PICKLES + "options.imbalance = 100", "For a ratio of 100 to 1, write 0.01"),
    (PICKLES + "options.imbalance = 0.01", "`options.seed` is missing"),
    (PICKLES + "options.seed = -1", "`options.seed` must be from 0"),
    (THINNED + "options.counts = [4, 2]\nn_classes = 3", "has 2 counts for 3 classes"),
    (THINNED + "options.counts = [4, 2]\nparts.a.n_images = 7", "adds up to 6, but `n_images` is 7"),
    ('kind = "zoo"\nmodels = []', "`models` is empty"),
    (ZOO, "`models[0]` ('a') needs either a `spec`"),
    (MODEL + 'unavailable = "Lost."', "`models[0]` ('a') needs either a `spec`"),
    (MODEL + '[[models]]\nname = "a"\nspec = "b.pt"', "has 'a' twice"),
    (ZOO + 'spec = "torchvision/resnet50"', "does not say which weights"),
    (ZOO + 'spec = "hub/owner/repo"', "Write it like 'hub/OWNER/REPO/ENTRY'"),
    (MODEL + "meta.seed = [1]", "`models[0].meta.seed` must be text, a number"),
    (MODEL + "expected.cifar10 = 92.6", "For 76.1%, write 0.761"),
    (MODEL + "expected.cifar10 = nan", "must be from 0 to 1"),
    (MODEL + "expected.cifar-10 = 0.9", "Did you mean 'cifar10'?"),
    (MODEL + "preprocessing = { mean = [0, 0, 0] }", "`models[0].preprocessing.std` is missing"),
    (MODEL + "preprocessing = { mean = [0, 0], std = [1, 1] }", "must be 3 numbers"),
    (MODEL + "preprocessing = { mean = [0, 0, 0], std = [1, 0, 1] }", "std` must be above 0"),
    (STUDY + "splits = {}", "`splits` is empty"),
    (STUDY + 'splits.test = "cifar10:tset"', "`splits.test` names a data set that cannot be used"),
    (STUDY + 'splits.test = "absent.toml"', "There is no manifest at"),
    (STUDY + 'splits.test = "mine.toml"', "`kind` is 'study', but a data set is needed here"),
    (
        STUDY + '[splits]\ncifar10.1 = "cifar10.1"',
        "`splits.cifar10` must be text, not a table. A key with a dot",
    ),
    ('kind = "study"\nzoo = "cifar10"\nsplits.test = "cifar10"', "There is no zoo 'cifar10'"),
]


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_manifest_is_refused_with_its_file_and_key(write, text, message):
    path = write(text)
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("imagenetv2", None, "There is no manifest 'imagenetv2'. Did you mean 'imagenet-v2'?"),
        ("imagenet-c:fog3", "dataset", "There is no imagenet-c part 'fog3'. Did you mean 'fog_3'?"),
        ("cifar10:", "dataset", "There is no cifar10 part ''"),
        ("cifar10-public:test", None, "only data sets have parts"),
        ("cifar10", "zoo", "Did you mean 'cifar10-public'?"),
        ("cifar10", "zoos", "There is no kind of manifest 'zoos'"),
    ],
)
def test_a_wrong_name_is_refused(name, kind, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(name, kind)


def test_a_short_manifest_is_filled_in(write):
    data = load(write(FOLDERS + 'class_names = ["cat", "dog"]\nfiles."a.tar" = {}'))
    assert (data.full_name, data.directory, data.n_classes) == ("mine", "mine", 2)
    assert (data.part.files, data.part.options.folder) == (("a.tar",), "images")


def test_a_parts_options_override_the_manifests(write):
    text = THINNED.replace("seed = 0", "seed = 5")
    path = write(text + 'default_part = "a"\nparts = { a = {}, b = { options.seed = 0 } }')
    default, other = load(f"{path}:a"), load(f"{path}:b")
    assert default == load(path)
    assert (default.full_name, default.part.options.seed) == ("mine", 5)
    assert (other.full_name, other.part.options.seed, other.part.options.imbalance) == ("mine:b", 0, 0.5)


def test_paths_start_at_the_manifest_that_holds_them(write, tmp_path, monkeypatch):
    write(FOLDERS + "parts.val = {}", "pets.toml")
    second = '[[models]]\nname = "b"\nspec = "cifar-resnet/runs/b.pt"'
    write(MODEL + 'expected = { "pets.toml:val" = 0.5, "cifar10:test" = 1 }\n' + second, "zoo.toml")
    write('kind = "study"\nzoo = "zoo.toml"\nsplits = { val = "pets.toml:val", test = "cifar10" }')
    monkeypatch.chdir(tmp_path.parent)
    study = load(f"{tmp_path.name}/mine.toml")
    assert study.splits == {"val": f"{tmp_path / 'pets.toml'}:val", "test": "cifar10"}
    a, b = load(study.zoo).models
    assert (a.spec, b.spec) == (str(tmp_path / "a.pt"), f"cifar-resnet/{tmp_path / 'runs' / 'b.pt'}")
    assert a.expected == {"pets": 0.5, "cifar10": 1.0}


def test_the_manuals_examples_are_valid(write):
    page = (Path(__file__).parents[2] / "docs" / "manifests.md").read_text()
    examples = re.findall(r"```toml\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert [load(write(text, name)).kind for name, text in examples] == ["dataset", "zoo", "study"]
