"""How `--device` spreads models over GPUs."""

import pytest

from despina_tools.settings import read_settings
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import SetupError


def repository_for(*flags):
    settings, repository = read_settings(list(flags)), Repository(default_repository())
    repository.set_checkpoints(settings.checkpoints)
    repository.override(settings.parameters)
    repository.set_devices(settings.devices)
    return repository


def test_models_and_single_stages_go_to_their_own_gpus():
    chosen = ["cuda:0", "images=cuda:1", "decode=cuda:2", "my/whisper=cpu"]
    flags = [word for each in chosen for word in ("--device", each)]
    entries = repository_for(*flags, "--checkpoint", "transcription=my/whisper").entries
    found = [entries[name].get("device") for name in ("generate", "denoise", "decode", "hear", "speak")]
    assert found == ["cuda:0", "cuda:1", "cuda:2", "cpu", ""]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "speech=cuda"], "no model or ensemble with these stages"),
        (["--device", "nothing=cpu"], "names 'nothing'"),
        (["--checkpoint", "talk=a/b"], "the ensembles are chat"),
        (["--checkpoint", "chat=a/b", "--checkpoint", "vision=a/b"], "both be called"),
    ],
)
def test_a_flag_that_names_nothing_is_refused(flags, cause):
    with pytest.raises(SetupError, match=cause):
        repository_for(*flags)
