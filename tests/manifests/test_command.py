import pytest

from ensemble_diag.cli import main
from ensemble_diag.manifests import load, names


@pytest.fixture
def shown(capsys, monkeypatch):
    """What `ensemble-diag manifests` prints, without its line breaks."""
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def shown(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["manifests", *map(str, arguments)])
        assert stop.value.code == status
        return " ".join("".join(capsys.readouterr()).split())

    return shown


def test_the_list_has_every_manifest_and_marks_doubts(shown):
    words = shown()
    assert [name for name in names() if f"{name} {load(name).title}" not in words] == []
    assert "61 of 78 models can be loaded *" in words
    assert "v4, v6; can be downloaded cifar100" in words


@pytest.mark.parametrize("name", names())
def test_notes_and_doubts_are_shown(shown, name):
    manifest, words = load(name), shown(name)
    said = (manifest.source, *manifest.notes, *manifest.unconfirmed, *manifest.third_party)
    assert [text for text in said if text not in words] == []


def test_a_part_shows_only_its_own_files(shown):
    words = shown("imagenet-c:fog_3")
    assert "The part fog_3, 50,000 images - folder: fog/3" in words
    assert "weather.tar, 12,797,438,995 bytes" in words
    assert "noise.tar" not in words


def test_a_file_without_a_url_says_how_to_get_it(shown):
    assert "Register at https://image-net.org/download-images" in shown("imagenet")


def test_a_zoo_shows_specs_accuracies_and_reasons(shown):
    words = shown("imagenet-testbed")
    assert "resnet50: torchvision/resnet50.IMAGENET1K_V1, 0.7613 on imagenet" in words
    assert "FixResNet50_v2: From FixRes" in words


def test_a_study_shows_the_doubts_of_its_data(shown):
    assert "cinic10: The size and md5 of the archive." in shown("buchanan-cifar10")


def test_your_own_file_is_checked_and_its_text_stays_text(shown, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('kind = "dataset"\nlayout = "npz"\ntitle = "[bold]\\u001b[2J"\noptions.images = "a.npz"')
    assert r"mine: [bold]\x1b[2J" in shown(path)
    path.write_text('kind = "dataset"\nlayuot = "npz"')
    assert shown(path, status=1).startswith(f"Error: In the manifest '{path}', `layuot` is not a known key.")


def test_a_data_set_shows_its_layout_under_that_word(shown):
    assert " Layout: cifar-pickles " in shown("cifar10")
