"""What `--default-mm-loras` makes of a repository, and what it refuses at the start."""

import json

import pytest

from despina_backends.llm.lora import default_adapters
from despina_tools.settings import read_settings
from despina_tools.supervisor.default_adapters import set_default_adapters
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import SetupError


def test_a_folder_goes_to_the_first_model_that_sees_and_is_registered_once(tmp_path):
    repository = Repository(default_repository())
    set_default_adapters(repository, {"image": str(tmp_path), "video": str(tmp_path)})
    seeing = repository.main_stage("vision")
    assert (seeing.get("lora"), seeing.get("default_mm_loras")) == (f"image={tmp_path}", "image=image\nvideo=image")
    assert not repository.main_stage("chat").get("lora")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"audio": "."}, "no language model that is served takes it"),
        ({"video": "missing"}, "no folder and no adapter of"),
        ({"video": "image"}, "no folder and no adapter of"),  # It belongs to the text model.
        ({"image": "."}, "that name is taken"),
    ],
)
def test_what_could_never_apply_is_refused(wanted, cause):
    repository = Repository(default_repository())
    repository.add_adapters(["image=elsewhere"])
    with pytest.raises(SetupError, match=cause):
        set_default_adapters(repository, wanted)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image=a", "give a JSON object"),
        ('[["image", "a"]]', "give a JSON object"),
        (json.dumps({"image": "a\nb=c"}), "give a JSON object"),
        ('{"picture": "a"}', "not one of image, video, audio"),
        ('{"image": "a", "image": "b"}', "given twice"),
    ],
)
def test_the_flag_takes_one_adapter_for_each_modality(capsys, text, cause):
    with pytest.raises(SystemExit):
        read_settings(["--default-mm-loras", text])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("listing", ["image=gone", "picture=a", "image=a\nimage=a"])
def test_a_stage_does_not_load_with_a_default_that_it_cannot_apply(listing):
    with pytest.raises(SetupError):
        default_adapters(listing, ["a"])
