"""The GPU's paged runner through real Triton, on the CPU."""

import random

import pytest

from support.checkpoints import load_reference, reference_greedy, write_tiny
from support.servers import serving

pytestmark = pytest.mark.slow


def test_64_chats_of_1000_tokens_share_a_pool_of_eight_contexts(tmp_path):
    folder = write_tiny("qwen3", tmp_path / "qwen3", max_position_embeddings=8192)
    model = load_reference(folder)
    token_bytes = 2 * model.config.num_hidden_layers * model.config.num_key_value_heads * model.config.head_dim * 4
    flags = "--runner", "torch", "--kv-cache-mb", str(-(-64 * 1024 * token_bytes >> 20)), "--draft-tokens", "0"
    prompts = [random.Random(seed).choices(range(999), k=900) for seed in range(64)]
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with serving(folder, *flags, "--device", "cpu") as server:
        card = server.http.get("/v1/models/qwen3").json()
        assert (card["context_length"], card["max_sequences"], card["runs_on"][0]["runner"]) == (8192, 64, "torch")
        create, replies = server.client.completions.create, {}
        for chunk in create(model="qwen3", prompt=prompts, max_tokens=100, stream=True, extra_body=fields):
            for choice in chunk.choices:
                replies.setdefault(choice.index, []).extend(getattr(choice, "token_ids", None) or ())
                assert len(replies) == 64 or not choice.finish_reason
        assert {len(reply) for reply in replies.values()} == {100}
        assert replies[63][:8] == reference_greedy(model, prompts[63], 8)
        again = create(model="qwen3", prompt=prompts[63] + replies[63][:50], max_tokens=8, extra_body=fields)
        assert again.usage.prompt_tokens_details.cached_tokens == 949
        assert again.choices[0].token_ids == replies[63][50:58]
