"""A stage of the operator's is on every path of its model, or the start is refused."""

import shutil

import pytest
from google.protobuf import text_format

from despina_backends import registry
from despina_tools.settings import read_settings
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.ensembles import chain, stage_config, with_probes
from despina_tools.supervisor.repository import Repository
from despina_wire.errors import SetupError
from support.media import data_uri, quarters, saved
from support.servers import ROOT, serving, user

RELEASED = ROOT / "tests/compatibility/released/model_repository"
VISION = ["prompt--vision", "see", "generate--vision"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "models")


def save(folder, config, **parameters):
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    (folder / config.name).mkdir(exist_ok=True)
    (folder / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))


def add_stage(folder, name="redact", without=(), **parameters):
    config = stage_config(name, has_carry=True)
    for tensors in (config.input, config.output):
        for tensor in [each for each in tensors if each.name in without]:
            tensors.remove(tensor)
    save(folder, config, **parameters)


def set_steps(folder, ensemble, steps):
    entries = Repository(folder).entries
    config = chain(ensemble, [entries[step].config for step in steps.split()])
    config.parameters.MergeFrom(entries.get(ensemble, entries["chat"]).config.parameters)
    save(folder, config)
    return config


def adapted(folder, *flags, **kinds):
    """`kinds` are the models on the command line, by name."""
    repository = Repository(folder)
    adapt_repository(repository, read_settings([*kinds, *flags]), [registry.KINDS_BY_NAME[n] for n in kinds.values()])
    return repository


def steps_of(repository):
    return {model.ensemble: model.cancel_at for model in repository.served_models()}


def test_the_released_repository_only_gains_a_turn_detector(folder, caplog):
    entries = adapted(folder).entries
    del entries["turn_detection"], entries["detect_turn"]
    assert entries == Repository(folder).entries and not caplog.records


@pytest.mark.parametrize(
    ("chat", "vision"),
    [
        ("redact prompt generate", "redact--vision prompt--vision see generate--vision"),
        ("prompt redact generate", "prompt--vision see redact--vision generate--vision"),
        ("prompt generate redact", "prompt--vision see generate--vision redact--vision"),
        (
            "audit redact prompt generate redact",
            "audit--vision redact--vision prompt--vision see generate--vision redact--vision",
        ),
    ],
)
def test_the_vision_model_inherits_a_stage_in_the_same_place(folder, chat, vision):
    add_stage(folder)
    add_stage(folder, "audit")
    set_steps(folder, "chat", chat)
    repository = adapted(folder)
    assert steps_of(repository)["vision"] == vision.split()
    assert [model.id for model in repository.served_models()] == [m.id for m in adapted(RELEASED).served_models()]
    joined = repository.entries[repository.join(["transcription", "vision", "speech"])]
    assert joined.steps == ["hear", *vision.split(), "speak"]


@pytest.mark.parametrize("has_vision", [True, False])
def test_every_model_on_the_command_line_gets_the_stage(folder, has_vision):
    add_stage(folder)
    set_steps(folder, "chat", "redact prompt generate")
    for name in () if has_vision else ("vision", *VISION):
        shutil.rmtree(folder / name)
    assert steps_of(adapted(folder, a="vision", b="chat", c="chat")) == {
        "vision": ["redact--vision", *VISION],
        "chat": ["redact", "prompt", "generate"],
        "chat--c": ["redact--c", "prompt--c", "generate--c"],
    }


def test_the_default_text_model_passes_its_stage_on_whatever_it_is_called(folder):
    add_stage(folder)
    set_steps(folder, "assistant", "redact prompt generate")
    assert steps_of(adapted(folder))["vision"] == ["redact--vision", *VISION]


def test_the_default_chat_model_passes_its_stage_on_behind_one_that_only_completes(folder):
    add_stage(folder)
    save(folder, set_steps(folder, "base", "prompt generate"), jobs="completion")
    set_steps(folder, "bot", "redact prompt generate")
    assert steps_of(adapted(folder))["vision"] == ["redact--vision", *VISION]


def test_steps_count_in_the_order_of_their_tensors_and_not_of_the_file(folder):
    add_stage(folder)
    config = set_steps(folder, "chat", "redact prompt generate")
    config.ensemble_scheduling.step.reverse()
    save(folder, config)
    repository = adapted(folder)
    assert repository.entries[repository.join(["chat", "speech"])].steps == ["redact", "prompt", "generate", "speak"]


def test_the_operator_may_place_the_stage_or_leave_it_out(folder):
    add_stage(folder)
    set_steps(folder, "chat", "redact prompt generate")
    set_steps(folder, "vision", "prompt--vision redact see generate--vision")
    assert steps_of(adapted(folder))["vision"] == ["prompt--vision", "redact", "see", "generate--vision"]
    config = set_steps(folder, "vision", " ".join(VISION))
    save(folder, config, skip_stages="redact")
    assert steps_of(adapted(folder))["vision"] == VISION


def test_an_edited_built_in_stage_is_inherited_and_a_comment_is_no_edit(folder, tmp_path):
    for name, addition in {"prompt": "TritonPythonModel.redacts = True\n", "prompt--vision": "# Ours.\n"}.items():
        path = folder / name / "1/model.py"
        path.write_text(path.read_text() + addition, "utf-8-sig", newline="\r\n")
    adapted(folder).write(tmp_path / "written", VISION)
    assert "redacts" in (tmp_path / "written/prompt--vision/1/model.py").read_text()


def test_a_stage_follows_the_models_checkpoint_but_keeps_another(folder):
    add_stage(folder, checkpoint=Repository(folder).checkpoint_of("chat"))
    add_stage(folder, "audit", checkpoint="my/classifier")
    set_steps(folder, "chat", "prompt redact generate audit")
    repository = adapted(folder, "--lora", "style=/adapter", a="chat", b="vision")
    found = {name: entry.get("checkpoint") for name, entry in repository.entries.items()}
    assert [found[name] for name in ("redact", "redact--vision")] == ["a", "b"]
    assert found["audit"] == found["audit--vision"] == "my/classifier"
    assert [name for name, entry in repository.entries.items() if entry.get("lora")] == ["generate"]


@pytest.mark.parametrize(
    ("ensemble", "steps", "without", "remedy"),
    [
        ("chat", "redact prompt generate", ["media", "carry_media"], "declare 'media' and 'carry_media' in redact/"),
        ("chat", "redact prompt generate", ["upstream"], "together with.*declare 'upstream' in redact/"),
        ("chat", "redact generate", [], "give 'chat' a 'prompt' stage.*'skip_stages' to 'redact'"),
        ("transcription", "hear redact", ["carry"], "declare 'carry' in redact/"),
        ("speech", "redact speak", [], "override its forward.*'handles_events'.*stop serving 'chat' and 'vision'"),
        ("images", "redact encode denoise decode", [], "would then get events and no request"),
    ],
)
def test_a_stage_that_cannot_be_on_a_path_stops_the_start(folder, ensemble, steps, without, remedy):
    add_stage(folder, without=without)
    set_steps(folder, ensemble, steps)
    with pytest.raises(SetupError, match=remedy):
        adapted(folder)
    # With no other model there is no other path.
    assert steps_of(adapted(folder, alone=ensemble))[ensemble] == steps.split()


@pytest.mark.parametrize("other", ["vision", "speech"])
def test_an_ensemble_that_is_no_chain_stops_the_start(folder, other):
    add_stage(folder)
    config = set_steps(folder, "chat", "redact prompt generate")
    config.ensemble_scheduling.step[1].input_map["request"] = "request"
    save(folder, config)
    with pytest.raises(SetupError, match="in 'chat', feed each step only"):
        adapted(folder, a="chat", b=other)


def test_a_stage_that_handles_events_may_stand_before_speak(folder):
    add_stage(folder, handles_events="true")
    set_steps(folder, "speech", "redact speak")
    repository = adapted(folder)
    probed = {
        name: [step.model_name for step in with_probes(repository.entries[name].config).ensemble_scheduling.step]
        for name in ("speech", repository.join(["chat", "speech"]))
    }
    assert probed == {
        "speech": ["redact", "speak", "speak"],
        "chat--then--speech": ["prompt", "generate", "generate", "redact", "speak"],
    }


@pytest.mark.parametrize("stage", ["speak", "encode"])
def test_an_edited_built_in_stage_that_a_chats_answer_would_bypass_stops_the_start(folder, stage):
    path = folder / stage / "1/model.py"
    path.write_text(path.read_text() + "class TritonPythonModel(TritonPythonModel):\n    def handle(self): ...\n")
    with pytest.raises(SetupError, match=f"the stage '{stage}' would then get events.*override its forward"):
        adapted(folder)
    path.write_text(path.read_text() + "    def forward(self): ...\n")
    adapted(folder)


def test_a_built_in_stage_that_is_no_python_is_named(folder):
    (folder / "prompt/1/model.py").write_text("class")
    with pytest.raises(SetupError, match=r"Cannot read the model.py in .*prompt: invalid syntax"):
        adapted(folder)


def test_a_stage_that_no_request_passes_is_reported(folder, caplog):
    add_stage(folder)
    adapted(folder)
    assert "The stage 'redact' is in the ensemble of no served model" in caplog.text


LIMIT = """
from despina_backends.stages.base import Stage
from despina_wire.errors import RequestError

class TritonPythonModel(Stage):
    def load(self, parameters): pass
    def unload(self): pass
    def handle(self, request, reply):
        if request.decode(dict).get("sampling", {}).get("seed") == 13:
            raise RequestError("Unlucky.", "seed")
        reply.close(request)
"""
CENSOR = """
from despina_backends.stages.base import Stage
from despina_wire.events import Delta

class TritonPythonModel(Stage):
    def load(self, parameters): pass
    def unload(self): pass
    def handle(self, request, reply): pass
    def forward(self, events, reply):
        for event in events:
            if isinstance(event, Delta):
                event.text = "beep " if event.text else ""
        super().forward(events, reply)
"""


@pytest.mark.slow
def test_stages_around_generate_serve_the_repositorys_own_models(folder, tiny, tiny_vlm, sine_voice):
    for name, code in {"limit": LIMIT, "censor": CENSOR}.items():
        add_stage(folder, name)
        (folder / name / "1").mkdir()
        (folder / name / "1/model.py").write_text(code)
    set_steps(folder, "chat", "prompt limit generate censor")
    models = {"chat": tiny("qwen3"), "vision": tiny_vlm("smolvlm"), "speech": sine_voice}
    flags = [f"--checkpoint={name}={model}" for name, model in models.items()]
    image = user([{"type": "image_url", "image_url": {"url": data_uri(saved(quarters()))}}])
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy"}}
    with serving("--model-repository", folder, *flags) as server:
        for fields in ({}, {"messages": image}, {"messages": image} | spoken):
            assert server.chat(seed=13, **fields).json()["error"]["message"] == "Unlucky."
            message = server.chat(**fields).json()["choices"][0]["message"]
            assert set((message["content"] or message["audio"]["transcript"]).split()) == {"beep"}
        assert "Traceback" not in server.log


def test_an_omni_model_has_a_second_ensemble_for_text_with_the_same_custom_stages(folder):
    add_stage(folder)
    set_steps(folder, "chat", "redact prompt generate")
    repository = adapted(folder, "--device", "talk=cuda:1", "--device", "generate=cuda:2", mine="omni")
    model = next(each for each in repository.served_models() if each.id == "mine")
    roles = [stage.role for stage in repository.stages_of(model.text_ensemble)]
    assert roles == ["redact", "prompt", "listen", "see", "generate"]
    devices = {stage.role: stage.get("device") for stage in repository.stages_of(model.ensemble)}
    assert devices == dict.fromkeys([*roles, "vocode"], "") | {"talk": "cuda:1", "generate": "cuda:2"}


def test_a_stage_that_edits_answers_is_not_passed_over_by_a_talker(folder):
    add_stage(folder)
    set_steps(folder, "chat", "prompt generate redact")
    with pytest.raises(SetupError, match=r"speaks its thinker's own tokens.*'skip_stages' to 'redact'"):
        adapted(folder, mine="omni")
