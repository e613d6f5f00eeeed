import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from despina_backends.llm.lora import read_adapters
from despina_wire.errors import SetupError
from despina_wire.sampling import Lora
from support.checkpoints import load_reference, reference_greedy, write_adapter
from support.engines import Run, running_engine
from support.servers import serving

pytestmark = pytest.mark.slow

PROMPT = list(range(500, 540))
GREEDY = {"max_tokens": 12, "ignore_eos": True}


@pytest.mark.parametrize(("kind", "some"), [("qwen3", ["k_proj", "up_proj"]), ("gpt2", ["c_attn"])])
def test_adapters_match_peft_in_one_batch_and_never_share_a_prefix(tiny, tmp_path, kind, some):
    base, conv = tiny(kind), {"fan_in_fan_out": kind == "gpt2"}
    patterns = {"rank_pattern": {some[0]: 2}, "alpha_pattern": {some[0]: 32}, "use_rslora": True}
    uses = [None, Lora(name="all"), Lora(name="all", scale=2.0), Lora(name="some")]
    models = [
        load_reference(base),
        write_adapter(base, tmp_path / "all", 1, **conv),
        write_adapter(base, tmp_path / "twice", 1, lora_alpha=16, **conv),
        write_adapter(base, tmp_path / "some", 2, torch.bfloat16, target_modules=some, **patterns, **conv),
    ]
    expected = [reference_greedy(model, PROMPT, 12) for model in models]
    assert len(set(map(tuple, expected))) == 4
    with running_engine(base, precision="fp32", lora=f"all={tmp_path}/all\nsome={tmp_path}/some") as engine:
        for num_cached in (0, len(PROMPT) - 1):
            runs = [Run(engine, PROMPT, lora=lora, **GREEDY) for lora in uses]
            assert [run.token_ids() for run in runs] == expected
            assert [run.usage.cached_tokens for run in runs] == [num_cached] * 4


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("qwen3", {"use_dora": True}, "use_dora"),
        ("qwen3", {"modules_to_save": ["norm"]}, "also holds"),
        ("gpt_neox", {}, "does not fit"),
        ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}, "changes experts"),
    ],
)
def test_an_adapter_that_cannot_be_applied_in_full_is_refused(tiny, tmp_path, kind, config, cause):
    write_adapter(tiny(kind), tmp_path, 0, **config)
    with pytest.raises(SetupError, match=cause), running_engine(tiny("qwen3"), lora=f"a={tmp_path}"):
        pass


def test_modules_that_training_left_unchanged_need_not_fit(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    factors = {
        f"base_model.model.{module}.lora_{half}.weight": np.full((2, 2), value, np.float32)
        for module, up in [("decoder", 1), ("tower", 0)]
        for half, value in [("A", 1), ("B", up)]
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    assert list(read_adapters(f"a={tmp_path}")[0].factors) == ["decoder"]


def test_a_server_lists_its_adapters_and_takes_every_spelling(tiny, tmp_path):
    base = tiny("qwen3")
    first, second = (
        reference_greedy(write_adapter(base, tmp_path / n, seed), PROMPT, 8) for seed, n in enumerate("ab")
    )
    plain = reference_greedy(load_reference(base), PROMPT, 8)
    shutil.copytree(tmp_path / "a", tmp_path / "unlisted")
    with serving(base, "--precision", "fp32", "--lora", "a=a", "--lora", f"b={tmp_path}/b", cwd=tmp_path) as server:
        assert [(model.id, model.parent) for model in server.client.models.list()] == [
            ("qwen3", None),
            ("a", "qwen3"),
            ("b", "qwen3"),
        ]
        for fields, expected in [
            ({}, plain),
            ({"model": "a"}, first),
            ({"adapter": "b"}, second),
            ({"adapter_path": f"{tmp_path}/b"}, second),
            ({"model": "b", "adapter_path": f"{tmp_path}/b"}, second),
            ({"lora": {"name": "a"}}, first),
            ({"model": "a", "lora": {"scale": 0}}, plain),
        ]:
            assert (
                server.complete(PROMPT, return_token_ids=True, **fields).json()["choices"][0]["token_ids"] == expected
            )
        assert server.complete(lora={"name": "a", "scale": 2}, lora_scale=3).json()["error"]["param"] == "lora_scale"
        for fields in (
            {"adapter_path": str(tmp_path / "unlisted")},
            {"adapter": "a", "adapter_path": str(tmp_path / "unlisted")},
            {"model": "a", "adapter": "b"},
            {"lora": "a", "adapter": "b"},
        ):
            assert server.complete(PROMPT, **fields).json()["error"]["param"] == "lora"
