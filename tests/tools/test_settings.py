"""How the flags of `despina serve` become its settings."""

import pytest

from despina_tools.settings import read_settings
from despina_wire.errors import SetupError

FRONTEND = "--frontend-only --triton-port 1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{FRONTEND} --prefix-cache-mb 0", "--prefix-cache-mb has no effect with --frontend-only"),
        (f"{FRONTEND} a/model", "MODEL has no effect with --frontend-only"),
        (f"{FRONTEND} --verbose", "--verbose has no effect with --frontend-only"),
        (f"{FRONTEND} --triton-address triton:1", "--triton-port has no effect with --triton-address"),
        ("--triton-only --port 0", "--port has no effect with --triton-only"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, message):
    with pytest.raises(SetupError, match=message):
        read_settings(flags.split())


@pytest.mark.parametrize("mode", [FRONTEND, "--triton-only"])
def test_each_half_takes_the_flags_that_both_need(mode):
    flags = "--allow-host a.example --drain-seconds 0 --log-format json --log-prompts --triton-host localhost"
    assert read_settings(f"{mode} {flags}".split()).drain_seconds == 0


def test_the_flags_of_stages_become_their_parameters():
    settings = read_settings(["--draft-tokens=0", "--global-priority", "--device=cpu", "--device=see=cuda", "--port=1"])
    assert settings.parameters == {"draft_tokens": "0", "global_priority": "true", "device": "cpu"}
    assert settings.devices == {"see": "cuda"}


def test_a_variable_that_holds_no_key_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("DESPINA_API_KEY", " , ")
    with pytest.raises(SetupError, match="DESPINA_API_KEY cannot be used"):
        read_settings([])


@pytest.mark.parametrize("url", ["http://vllm:8000", "http://vllm:8000/", "http://vllm:8000/v1/"])
def test_an_engine_takes_its_key_from_the_environment(monkeypatch, url):
    monkeypatch.setenv("DESPINA_ENGINE_KEY", "secret")
    settings = read_settings(["--triton-only", "--engine-url", url])
    assert (settings.engine_url, settings.engine_key) == ("http://vllm:8000", "secret")
    assert "secret" not in repr(settings)


@pytest.mark.parametrize("url", ["http://me:secret@vllm", "http://vllm?key=secret", "secret:8000"])
def test_an_engine_url_that_may_hold_a_secret_is_refused_unseen(capsys, url):
    with pytest.raises(SystemExit):
        read_settings(["--engine-url", url])
    error = capsys.readouterr().err
    assert "--engine-url" in error and "secret" not in error


def test_an_engine_key_needs_an_engine():
    with pytest.raises(SetupError, match="--engine-key has no effect without --engine-url"):
        read_settings(["--engine-key", "secret"])


def test_the_admin_key_leaves_the_environment_and_is_no_api_key(monkeypatch):
    monkeypatch.setenv("DESPINA_ADMIN_KEY", "boss")
    assert read_settings(["--triton-only"]).admin_key == "boss" and not read_settings([]).admin_key
    with pytest.raises(SetupError, match="is an API key too"):
        read_settings(["--api-key", "boss", "--admin-key", "boss"])
