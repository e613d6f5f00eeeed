"""A realtime session on an omni model, which gets the audio itself and speaks by itself."""

import pytest

from support.realtime import open_session, pcm
from support.servers import wait_until

pytestmark = pytest.mark.slow


def test_a_turn_is_heard_and_answered_by_the_one_model_and_speech_stops_it(omni):
    with open_session(omni, "?model=gpt-realtime") as client:
        assert client.session["output_modalities"] == ["audio"]
        client.update(max_output_tokens=4, return_stage_metrics=True, audio={"input": {"transcription": {}}})
        client.append(pcm("Good morning.", 1.0))
        item_id = client.until("response.output_audio.delta")["item_id"]
        client.listen(turn_detection={"type": "server_vad", "create_response": False})
        client.append(pcm("Wait a moment.", 1.0))
        while len(client.all("conversation.item.input_audio_transcription.completed")) < 2:
            assert not client.receive()["type"].endswith(("error", "failed"))
        wait_until(lambda: not omni.metric("despina_open_calls") and not omni.metric("despina_stage_requests"))
        client.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0)
        assert client.retrieve(item_id)["content"][0]["transcript"] == ""
        client.respond(output_modalities=["text"])
        stages = [each["name"] for each in client.events[-1]["metrics"]["stage_metrics"]]
        assert "listen" in stages and "hear" not in stages
        client.respond(output_modalities=["text"])
        usage = client.events[-1]["response"]["usage"]
        read = usage["input_token_details"]
        assert read["audio_tokens"] + read["text_tokens"] == usage["input_tokens"]
        assert 0 < read["cached_tokens_details"]["audio_tokens"] == read["audio_tokens"] < usage["input_tokens"]
