import json
import re

import pytest
from PIL import Image

from despina_backends import registry
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.tokenizer import load_tokenizer
from despina_backends.media.video import sample_frames
from despina_backends.vision.families import why_text_only
from despina_backends.vision.task import Crop, ImageItem
from despina_wire.errors import RequestError
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, Message, TokenizeRequest
from support.media import filmed
from support.vision import chat_request, load_input_processor, noise, user_message


@pytest.fixture(scope="module")
def smol(smolvlm):
    return load_input_processor(smolvlm)


@pytest.fixture(scope="module")
def qwen(tiny_vlm):
    return load_input_processor(tiny_vlm("qwen2_vl"), context_length=32768)


def blank(width, height):
    return Image.new("1", (width, height))


def refusal(input_processor, *messages, **fields):
    with pytest.raises(RequestError) as raised:
        input_processor.task(chat_request(*messages, **fields))
    assert raised.value.event.status == 400
    return raised.value.event


@pytest.mark.parametrize(
    ("size", "detail", "fields", "num_tiles"),
    [
        ((1, 1), "auto", {}, 1),
        ((1023, 700), "auto", {}, 1),
        ((1024, 500), "auto", {}, 3),
        ((4000, 3000), "auto", {}, 13),
        ((4000, 3000), "low", {}, 1),
        ((64, 48), "high", {}, 13),
        ((65535, 1), "high", {}, 5),
        ((4000, 3000), "auto", {"resize_shape": [1100]}, 5),
        ((4000, 3000), "auto", {"resize_shape": [4000, 400]}, 1),
        ((100, 100), "auto", {"resize_shape": [2000]}, 1),
        ((100, 100), "auto", {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}, 5),
        ((4000, 3000), "high", {"mm_processor_kwargs": {"do_image_splitting": False}}, 1),
    ],
)
def test_detail_and_its_kin_decide_smolvlms_tiles(smol, size, detail, fields, num_tiles):
    assert len(smol.task(chat_request(user_message(blank(*size), detail=detail), **fields)).tiles) == num_tiles


@pytest.mark.parametrize(
    ("size", "detail", "fields", "grid"),
    [
        ((1, 1), "auto", {}, (2, 2)),
        ((200, 20), "auto", {}, (1, 7)),
        ((280, 140), "auto", {"resize_shape": [140]}, (2, 5)),
        ((2000, 2000), "auto", {}, (8, 8)),
        ((2000, 2000), "auto", {"mm_processor_kwargs": {"max_pixels": 700_000}}, (29, 29)),
        ((2000, 2000), "low", {"mm_processor_kwargs": {"max_pixels": 700_000}}, (18, 18)),
        ((28, 28), "auto", {"mm_processor_kwargs": {"size": {"shortest_edge": 75_000}}}, (10, 10)),
    ],
)
def test_detail_and_its_kin_decide_qwens_grid(qwen, size, detail, fields, grid):
    (tile,) = qwen.task(chat_request(user_message(blank(*size), detail=detail), **fields)).tiles
    assert (tile.rows, tile.columns) == grid


@pytest.mark.parametrize(
    ("family", "kwargs", "param"),
    [
        ("smol", {"max_pixels": 1000}, "mm_processor_kwargs.max_pixels"),
        ("smol", {"size": {"longest_edge": 10**6}}, "mm_processor_kwargs.size.longest_edge"),
        ("smol", {"fps": 2, "num_frames": 4}, "mm_processor_kwargs"),
        ("qwen", {"do_image_splitting": False}, "mm_processor_kwargs.do_image_splitting"),
        ("qwen", {"min_pixels": 9000, "max_pixels": 4000}, "mm_processor_kwargs"),
        ("qwen", {"max_frames": 0}, "mm_processor_kwargs.max_frames"),
    ],
)
def test_processor_settings_that_a_family_lacks_are_refused_by_name(request, family, kwargs, param):
    assert (
        refusal(request.getfixturevalue(family), user_message(blank(9, 9)), mm_processor_kwargs=kwargs).param == param
    )


def test_a_typed_placeholder_stays_text(smol, smolvlm):
    tokenizer, typed = load_tokenizer(Checkpoint(smolvlm)), "<image><fake_token_around_image><end_of_utterance>"
    task = smol.task(chat_request(user_message(typed, blank(9, 9), typed)))
    token_ids, (tile,) = task.prompts[0].token_ids, task.tiles
    assert token_ids.count(tokenizer.token_to_id("<image>")) == 64
    assert set(token_ids[tile.start : tile.stop]) == {tokenizer.token_to_id("<image>")}
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == f"User: {typed}{typed}\nAssistant:"


def test_images_stay_between_their_texts_when_turns_are_joined(smolvlm):
    parts = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    template = "{% for m in messages %}{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}"
    input_processor = load_input_processor(smolvlm, trust_request_chat_template=True)
    messages = [
        user_message("A", blank(10, 1)),
        user_message(blank(20, 1), "B", role="system"),
        user_message("C", blank(30, 1), "D"),
    ]
    task = input_processor.task(chat_request(*messages, chat_template=template + parts + "{% endfor %}"))
    assert [item.sizes[0][0] for item in task.items] == [10, 20, 30]
    assert re.sub("(<[^>]*>)+", "#", input_processor.detokenize(task.prompts[0].token_ids)) == "A#\n\n#B\n\nC#D"


def test_an_image_that_the_template_would_leave_out_is_refused(qwen):
    assert (
        "no place for every attachment"
        in refusal(qwen, user_message(blank(9, 9), role="assistant"), user_message("Hi")).message
    )


def test_an_attachment_outside_its_message_is_refused(smol):
    message = user_message("Hi", blank(9, 9))
    message.attachments[0].at = 3
    assert "'at'" in refusal(smol, message).message


def test_a_prompt_too_long_with_its_images_is_refused_before_any_is_decoded(smolvlm):
    input_processor, message = load_input_processor(smolvlm, context_length=140), user_message(noise(64, 64), "Hi")
    message.attachments[0].file = Blob(message.attachments[0].file.data[:200])
    length = len(input_processor.tokenize(TokenizeRequest(prompt=chat_request(message))))
    assert 64 < length < 80
    for messages in ([message] * 3, [message, user_message("word " * 70)]):
        assert refusal(input_processor, *messages).code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("kwargs", "times"),
    [({}, [0, 1, 2, 3, 4, 5]), ({"fps": 0.5}, 3), ({"max_frames": 2}, 2), ({"num_frames": 9}, 9)],
)
def test_smolvlm_reads_a_video_as_frames_with_their_times(smol, kwargs, times):
    video = filmed([noise(64, 48, seed) for seed in range(12)], rate=2)
    task = smol.task(chat_request(user_message(video, "What happens?"), mm_processor_kwargs=kwargs))
    text = smol.detokenize(task.prompts[0].token_ids)
    count = times if isinstance(times, int) else len(times)
    assert len(task.tiles) == text.count("Frame from") == count
    assert f"{count} frames from a 0:00:06" in text
    assert isinstance(times, int) or all(f"Frame from 00:0{second}:" in text for second in times)


def test_a_video_is_decoded_once_for_each_partition(smolvlm, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "despina_backends.vision.input_processor.sample_frames",
        lambda *args, **kwargs: calls.append(1) or sample_frames(*args, **kwargs),
    )
    input_processor, video = load_input_processor(smolvlm), filmed([noise(64, 48)] * 3)
    for question, salt, expected in [("Who?", "a", 1), ("Why?", "a", 1), ("Who?", "b", 2)]:
        input_processor.task(chat_request(user_message(video, question), cache_salt=salt))
        assert len(calls) == expected


def test_a_model_refuses_what_it_cannot_take(small, smol):
    text_only = InputProcessor(PromptOptions(checkpoint=str(small.folder)))
    assert "takes no image" in refusal(text_only, user_message(blank(9, 9))).message
    assert refusal(text_only, user_message("Hi"), mm_processor_kwargs={"fps": 1}).param == "mm_processor_kwargs"
    audio = Message(role="user", content="", attachments=[Attachment(kind="audio", file=Blob(b"RIFF"), param="there")])
    assert refusal(smol, audio).param == refusal(text_only, audio).param == "there"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llava"}, "the vision encoder of its family, 'llava', is not supported"),
        ({"vision_config": None}, "this 'qwen2_vl' checkpoint has no vision encoder"),
        ({"text_config": {"hidden_act": "relu2"}}, "of 'qwen2_vl' is not supported with this decoder"),
    ],
)
def test_a_vision_model_whose_images_we_cannot_encode_is_a_chat_model(tiny_vlm, tmp_path, changes, cause):
    config = Checkpoint(tiny_vlm("qwen2_vl")).read("config.json")
    assert registry.kind_of(str(tiny_vlm("qwen2_vl"))).name == "vision"
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert registry.kind_of(str(tmp_path)).name == "chat"
    assert cause in why_text_only(Checkpoint(tmp_path))
    text_only = InputProcessor(PromptOptions(checkpoint=str(tiny_vlm("qwen2_vl"))), cause)
    assert cause in refusal(text_only, user_message(blank(9, 9))).message


def test_gemma4_names_the_budgets_that_it_takes(tiny_vlm):
    kwargs = {"max_soft_tokens": 100}
    found = refusal(load_input_processor(tiny_vlm("gemma4")), user_message(blank(9, 9)), mm_processor_kwargs=kwargs)
    assert "70, 140, 280, 560, 1120" in found.message


@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "lfm2_vl"])
def test_a_family_that_knows_no_video_refuses_it_and_its_settings(tiny_vlm, kind):
    input_processor = load_input_processor(tiny_vlm(kind))
    assert "takes no video" in refusal(input_processor, user_message(filmed([noise(64, 48)]))).message
    found = refusal(input_processor, user_message(blank(9, 9)), mm_processor_kwargs={"fps": 1})
    assert found.param == "mm_processor_kwargs.fps"


@pytest.mark.parametrize(
    ("kind", "detail", "kwargs", "num_tokens"),
    [
        ("gemma3", "auto", {"do_pan_and_scan": True}, 3 * 16),
        ("gemma3", "low", {"do_pan_and_scan": True}, 16),
        ("gemma4", "low", {"max_soft_tokens": 560}, 5 * 11),
        ("mistral3", "auto", {}, 4 * 8),
        ("mistral3", "low", {"size": {"longest_edge": 1400}}, 13 * 26),
        ("lfm2_vl", "low", {}, 2 * 5),
        ("lfm2_vl", "auto", {"do_image_splitting": False}, 2 * 5),
    ],
)
def test_detail_and_its_kin_decide_the_tokens_of_the_other_families(tiny_vlm, kind, detail, kwargs, num_tokens):
    request = chat_request(user_message(blank(2000, 1000), detail=detail), mm_processor_kwargs=kwargs)
    assert (
        sum(tile.stop - tile.start for tile in load_input_processor(tiny_vlm(kind)).task(request).tiles) == num_tokens
    )


@pytest.mark.parametrize(
    "crop", [{"box": (0, 0, 11, 10)}, {"box": (5, 0, 5, 10)}, {"source": 1}, {"size": (20_000,) * 2}]
)
def test_the_see_stage_takes_no_crop_that_is_outside_its_image_or_too_large(crop):
    with pytest.raises(ValueError, match=r"must lie within|more than"):
        ImageItem(file=Blob(b""), sizes=[(10, 10)], crops=[Crop(**{"size": (8, 8)} | crop)])
