"""A team's own Triton models, in the repository with or without Despina's."""

import shutil
import signal

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from despina_backends import registry
from despina_tools.settings import Settings
from despina_tools.supervisor.blueprints import Blueprint
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import SetupError
from support.plain_models import TENSORS, multiplied, write_model, write_multiplier, write_twice
from support.servers import free_port, serving, wait_until


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(default_repository(), tmp_path / "models")


def adapted(folder, **kinds):
    repository = Repository(folder)
    adapt_repository(repository, Settings(list(kinds)), [registry.KINDS_BY_NAME[kind] for kind in kinds.values()])
    return repository


def test_a_model_is_ours_by_its_tensors_and_not_by_its_name_or_parameters(tmp_path):
    for name in ("generate", "chat", "control"):
        write_multiplier(tmp_path, name, 2, 'parameters { key: "jobs", value { string_value: "4" } }')
    write_model(tmp_path, "newer", "a_field_of_a_later_triton: true")
    (tmp_path / "notes").mkdir()
    repository = adapted(tmp_path, a="chat")
    faults = {name: model.fault[:9] for name, model in repository.plain_models.items()}
    assert faults == {"chat": "", "generate": "", "control": "rename it", "newer": ""}
    assert [(each.ensemble, each.cancel_at) for each in repository.served_models()] == [
        ("chat--a", ["prompt--a", "generate--a"])
    ]


def test_an_ensemble_over_our_stages_is_told_what_it_lacks(folder):
    write_twice(folder, "mine", "generate")
    assert "its step 'generate' is one of Despina's" in adapted(folder).plain_models["mine"].fault


def test_a_name_that_a_plain_model_has_had_is_never_written_to(tmp_path):
    write_multiplier(tmp_path, "generate", 2)
    live = adapted(tmp_path)
    live.reserve_names({})
    ensemble = Blueprint.of(Repository(default_repository()), "chat").add_to(live, "chat")
    assert live.entries[ensemble].steps == ["prompt--v2", "generate--v2"]


def test_a_python_model_with_no_code_is_kept_from_triton(tmp_path):
    for name, policy, version in [("new", "", 1), ("old", "", 2), ("every", "version_policy { all {} }", 2)]:
        write_multiplier(tmp_path, name, 2, policy, version)
        (tmp_path / name / str(3 - version)).mkdir()
    faults = {name: model.fault for name, model in adapted(tmp_path).plain_models.items()}
    assert faults == {"new": "it has no 2/model.py", "old": "", "every": "it has no 1/model.py"}


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(SetupError, match="is no model repository"):
        adapted(tmp_path)


def test_each_built_in_model_names_its_checkpoint_once(folder):
    repository = Repository(folder)
    for ensemble in (entry for entry in repository.entries.values() if entry.steps):
        texts = [(folder / step / "config.pbtxt").read_text() for step in ensemble.steps]
        assert sum('"checkpoint"' in text for text in texts) == 1
        assert {stage.get("checkpoint") for stage in repository.stages_of(ensemble.name)} == {
            repository.checkpoint_of(ensemble.name)
        }


def test_two_models_that_list_one_prompt_stage_get_a_tokenizer_each(folder):
    for old, new, before, after in [
        ("generate", "generate--b", "360M", "135M"),
        ("chat", "other", '"generate"', '"generate--b"'),
    ]:
        config = shutil.copytree(folder / old, folder / new) / "config.pbtxt"
        config.write_text(config.read_text().replace(before, after))
    repository = adapted(folder)
    for name, size in (("chat", "360M"), ("other", "135M")):
        assert [size in stage.get("checkpoint") for stage in repository.stages_of(name)] == [True, True]


def test_a_model_with_no_checkpoint_is_refused_by_name(folder):
    config = folder / "generate/config.pbtxt"
    config.write_text(config.read_text().rpartition("parameters")[0])
    with pytest.raises(SetupError, match=r"'chat' has jobs and names no checkpoint.* its stage 'generate'"):
        adapted(folder)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("theirs")
    write_multiplier(folder, "generate", 2)
    write_multiplier(folder, "versions", 10, "version_policy { all {} }")
    write_multiplier(folder, "versions", 20, "version_policy { all {} }", version=2)
    write_multiplier(folder, "bare", 3, None)
    write_twice(folder, "twice", "generate")
    write_model(folder, "by_platform", f'platform: "onnxruntime_onnx"\n{TENSORS}', "model.onnx")
    write_model(folder, "by_file", None, "model.plan")
    write_model(folder, "broken", f'backend: "python"\n{TENSORS}', "model.py", "import no_such_library")
    write_multiplier(folder, "a name", 2)
    port = free_port()
    with serving(tiny("llama"), "--model-repository", folder, "--triton-http-port", port, "--threads", 1) as server:
        server.triton_http = f"http://127.0.0.1:{port}"
        yield server


@pytest.mark.slow
def test_their_models_answer_on_both_ports_beside_ours(mixed):
    answers = [multiplied(mixed, name) for name in ("generate", "bare", "twice", "versions", "versions/versions/1")]
    assert answers == [2, 3, 4, 20, 10]
    with triton.InferenceServerClient(mixed.triton) as client:
        tensor = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.array([5], np.float32))
        assert client.infer("twice", [tensor]).as_numpy("y")[0] == 20
    assert mixed.complete().status_code == 200 and mixed.status() == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("by_platform", "this Triton has no 'onnxruntime' backend; run Despina in its Triton image"),
        ("by_file", "this Triton has no 'tensorrt' backend"),
        ("broken", "No module named 'no_such_library'"),
        ("a name", "rename it"),
    ],
)
def test_a_model_that_cannot_load_is_named_with_the_cause(mixed, name, cause):
    assert any(f"'{name}' is not served" in line and cause in line for line in mixed.log.splitlines()), mixed.log


@pytest.mark.slow
def test_their_model_comes_back_after_its_death_and_ours_go_on(mixed):
    before = mixed.stages()
    before["generate"].send_signal(signal.SIGKILL)
    wait_until(lambda: "The Triton model 'generate' died" in mixed.log)
    assert mixed.complete().status_code == 200 and mixed.status() == 200
    wait_until(lambda: httpx.get(f"{mixed.triton_http}/v2/models/twice/ready", trust_env=False).is_success)
    assert multiplied(mixed, "twice") == 4
    assert all(mixed.stages()[name] == before[name] for name in ("tritonserver", "generate--llama"))


@pytest.mark.slow
def test_a_repository_of_only_theirs_serves_without_one_that_kills_triton(tmp_path):
    write_multiplier(tmp_path, "sound", 2)
    write_model(tmp_path, "fatal", f'backend: "python"\n{TENSORS}', "model.py", "import os; os.kill(os.getppid(), 9)")
    port = free_port()
    with serving("--model-repository", tmp_path, "--triton-http-port", port) as server:
        server.triton_http = f"http://127.0.0.1:{port}"
        assert multiplied(server, "sound") == 2 and server.status() == 200
        assert "'fatal' is not served: Triton died while it loaded" in server.log
        assert server.http.get("/v1/models").json()["data"] == [] and server.chat().status_code == 404
