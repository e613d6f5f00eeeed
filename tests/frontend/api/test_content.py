"""From a chat's body to the files that cross Triton."""

import asyncio
import base64
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_frontend import media
from despina_frontend.media import FileLoader
from despina_wire.errors import RequestError
from despina_wire.packing import pack
from despina_wire.requests import decode_request
from support.media import data_uri
from support.parsing import parse_chat
from support.servers import user

FILE = random.Random(0).randbytes(3001)
URI, PLAIN = data_uri(FILE), base64.b64encode(FILE).decode()
PART = "messages[0].content[0]"


def sent(messages, **fields):
    request = parse_chat({"messages": messages} | fields, {})
    asyncio.run(FileLoader().load(request))
    return decode_request(pack(request))


def refusal(messages, **fields):
    with pytest.raises(RequestError) as caught:
        sent(messages, **fields)
    assert caught.value.event.status == 400 and PLAIN[:20] not in caught.value.event.message
    return caught.value.event


@pytest.mark.parametrize(
    ("part", "kind", "detail"),
    [
        ({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}, "image", "low"),
        ({"type": "image_url", "image_url": {"url": URI, "detail": None}, "text": ""}, "image", "auto"),
        ({"type": "image_url", "image_url": URI}, "image", "auto"),
        ({"type": "input_image", "image_url": URI, "detail": "original", "file_id": None}, "image", "high"),
        ({"type": "image", "url": URI}, "image", "auto"),
        ({"image": PLAIN}, "image", "auto"),
        ({"type": "video_url", "video_url": {"url": URI}}, "video", "auto"),
        ({"type": "input_audio", "input_audio": {"data": PLAIN, "format": "wav"}}, "audio", "auto"),
        ({"type": "input_audio", "input_audio": {"data": data_uri(FILE, "audio/webm;codecs=opus")}}, "audio", "auto"),
        ({"type": "audio_url", "audio_url": {"url": URI}}, "audio", "auto"),
    ],
    ids=range(10),
)
def test_each_spelling_of_a_part(part, kind, detail):
    (found,) = sent(user([part])).messages[0].attachments
    assert (found.kind, found.detail, found.param, found.file.data) == (kind, detail, PART, FILE)


def test_files_keep_their_places_in_the_text():
    parts = [{"image": URI}, "é", {"type": "text", "text": "b", "image_url": ""}, {"image": URI}, {"text": "c"}]
    (message,) = sent(user(parts)).messages
    assert (message.content, [each.at for each in message.attachments]) == ("é\nbc", [0, 3])


def test_image_options_are_carried():
    request = sent(user("Hi"), resize_shape=224, mm_processor_kwargs={"fps": 2, "max_pixels": None})
    assert (request.resize_shape, request.mm_processor_kwargs) == ([224], {"fps": 2})
    assert refusal(user("Hi"), resize_shape=[1, 2, 3]).param == "resize_shape"


@given(st.binary(min_size=1, max_size=60), st.booleans(), st.booleans(), st.integers(1, 20), st.integers(1, 20))
def test_base64_may_be_wrapped_unpadded_or_url_safe(data, is_url_safe, is_padded, line, piece):
    text = (base64.urlsafe_b64encode if is_url_safe else base64.b64encode)(data).decode()
    text = text if is_padded else text.rstrip("=")
    wrapped = "".join(f"{text[at : at + line]}\r\n" for at in range(0, len(text), line))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media, "_CHUNK_CHARACTERS", piece)
        assert media.decode_inline(wrapped, "p") == data


@pytest.mark.parametrize(
    ("part", "place", "cause"),
    [
        ({"image": "data:image/png;base64,"}, "", "empty"),
        ({"image": f"{URI}!"}, "", "valid base64"),
        ({"image": "AAAAA"}, "", "valid base64"),
        ({"image": "data:image/svg+xml,<svg/>"}, "", ";base64"),
        ({"image": __file__}, "", "paths are never opened"),
        ({"image": f"file://{__file__}"}, "", "paths are never opened"),
        ({"image": URI, "video": URI}, "", "one thing"),
        ({"type": "image_url"}, ".image_url", "must give its file"),
        ({"type": "image_url", "image_url": {"url": 5}}, ".image_url", "must give its file"),
        ({"type": "image_url", "image_url": {"url": URI, "detail": "some"}}, ".image_url.detail", "'auto', 'low'"),
        ({"type": "input_audio", "image_url": URI}, ".type", "does not fit"),
        ({"type": "input_image", "file_id": "file-1"}, ".file_id", "files from /v1/files"),
        ({"type": "file", "file": {"file_data": URI}}, "", "parts other than"),
    ],
    ids=range(13),
)
def test_a_bad_part_is_named_with_its_cause(part, place, cause):
    event = refusal(user([part]))
    assert event.param == PART + place and cause in event.message


def test_too_many_files_are_refused():
    assert "500 files" in refusal(user([{"image": "AAAA"}] * 501)).message


def test_an_earlier_spoken_reply_stands_for_its_transcript():
    spoken = {"id": "audio_1"}
    for fields in ({"audio": spoken, "content": "Paris."}, {"audio": spoken | {"transcript": "Paris."}}):
        assert sent([{"role": "assistant"} | fields]).messages[0].content == "Paris."
    assert refusal([{"role": "assistant", "audio": {"id": "audio_1"}}]).param == "messages[0].audio.id"
    assert refusal([{"role": "user", "content": "Hi", "audio": spoken}]).param == "messages[0].audio"
