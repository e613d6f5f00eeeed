"""Windows, recurrent layers and experts through a real server, in a KV cache too small for all that runs."""

import random

import pytest

from support.checkpoints import load_reference, reference_greedy
from support.servers import serving, user

SCHEMA = {
    "type": "object",
    "properties": {"yes": {"type": "boolean"}},
    "required": ["yes"],
    "additionalProperties": False,
}


@pytest.mark.slow
def test_preempted_sequences_resume_and_a_conversation_stays_cached(tiny):
    kinds, prompts = ("gpt_oss", "qwen3_5_moe_text"), [random.Random(n).choices(range(49152), k=150) for n in range(12)]
    with serving(*map(tiny, kinds), "--precision", "fp32", "--kv-cache-mb", 1, "--prefix-cache-mb", 8) as server:
        for kind in kinds:
            fields, model = {"model": kind, "ignore_eos": True, "return_token_ids": True}, load_reference(tiny(kind))
            choices = server.complete(prompts, max_tokens=100, **fields).json()["choices"]
            for index in (0, 7, 11):
                assert choices[index]["token_ids"] == reference_greedy(model, prompts[index], 100)
            turn = server.complete(prompts[11] + choices[11]["token_ids"] + [9], **fields).json()
            assert turn["usage"]["prompt_tokens_details"]["cached_tokens"] == 249
            shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True}}
            reply = server.client.chat.completions.create(model=kind, messages=user("Well?"), response_format=shape)
            assert "".join(reply.choices[0].message.content.split()) in ('{"yes":true}', '{"yes":false}')
        assert "Traceback" not in server.log
