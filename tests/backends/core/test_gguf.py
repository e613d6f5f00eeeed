"""Finding a GGUF model's files, reading its tokenizer and settings, and refusing what cannot be served."""

import io
import os
import random
import struct

import gguf
import huggingface_hub
import numpy as np
import pytest
import sentencepiece
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from despina_backends.core import hub as hub_client
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.gguf import convert, folder
from despina_backends.core.gguf.source import find_files, served_name
from despina_backends.llm.chat.template import load_templates
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.tokenizer import load_tokenizer, named_tokens
from despina_backends.registry import kind_of
from despina_backends.runtime.emit.torch_io import Weights
from despina_wire.errors import SetupError
from despina_wire.requests import ChatRequest, Message
from quality import PROSE
from support.checkpoints import sentencepiece_tokenizer, write_tiny
from support.gguf_files import converted, vocabulary_of, write_file
from support.servers import serving

_PIECES = [" ", "  ", " " * 40, "\n", "\r\n", "\t", "'S", "'ll", "12345", "٣", "e\u0301", "the", "wORLD", "中文", "🦙"]
AWKWARD = ["".join(random.Random(seed).choices([*_PIECES, "\u00a0", "<", "|>", "/"], k=7)) for seed in range(300)]
PUBLISHED = [
    *("M-Q4_K_M.gguf", "M-Q4_K_S.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M-UD-Q4_K_XL.gguf", "m.iq4_xs.gguf"),
    *("M-F16.gguf", "mmproj-F16.gguf", "BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"),
]


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return converted(write_tiny("llama", tmp_path_factory.mktemp("llama"), vocab_size=288), "llama")


@pytest.fixture
def write(contents, tmp_path):
    def write(metadata=(), tensors=(), architecture="llama", name="model.gguf", **options):
        own = {key.replace("llama.", f"{architecture}."): value for key, value in contents[0].items()}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_file(tmp_path / name, architecture, own | dict(metadata), contents[1] | dict(tensors), **options)
        return tmp_path / name

    return write


def with_files(home, names):
    for name in names:
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).touch()
    return home


def words(*tokens, kind=gguf.TokenType.CONTROL):
    """The small vocabulary, with these added from 267 on."""
    own = vocabulary_of(sentencepiece_tokenizer())
    more = {"tokens": list(tokens), "token_type": [int(kind)] * len(tokens), "scores": [0.0] * len(tokens)}
    return {f"tokenizer.ggml.{key}": own[f"tokenizer.ggml.{key}"] + added for key, added in more.items()}


def test_a_byte_level_tokenizer_gives_the_originals_ids(write, small):
    original = AutoTokenizer.from_pretrained(small.folder).backend_tokenizer
    found = load_tokenizer(find_checkpoint(str(write(vocabulary_of(original, pre="smollm")))))
    for text in [*AWKWARD, PROSE.read_text(), "<|im_start|>user\n a<|im_end|>\n"]:
        assert found.encode(text).ids == original.encode(text).ids


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "lfm2", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_text_is_split_as_the_named_pre_tokenizer_does(write, name):
    tokens = ["a", "b", "ab"]
    own = {"model": "gpt2", "pre": name, "tokens": tokens, "token_type": [1] * 3, "merges": ["a b"]}
    found = load_tokenizer(find_checkpoint(str(write({f"tokenizer.ggml.{key}": own[key] for key in own}))))
    wanted = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")
    for text in AWKWARD:
        spans = [[span for _, span in each.pre_tokenize_str(text)] for each in (found.pre_tokenizer, wanted)]
        assert spans[0] == spans[1]


@pytest.mark.parametrize("marks_start", [True, False])
def test_scores_give_sentencepieces_own_ids(write, marks_start):
    sentencepiece.SentencePieceTrainer.train(
        input=PROSE,
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=marks_start,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), list(range(600))
    types = [2, 3, 3, *(6 if original.is_byte(i) else 1 for i in ids[3:])]
    own = {"tokens": original.id_to_piece(ids), "scores": original.get_score(ids), "token_type": types}
    own["add_space_prefix"] = marks_start
    found = load_tokenizer(find_checkpoint(str(write({f"tokenizer.ggml.{key}": own[key] for key in own}))))
    for text in [PROSE.read_text().strip(), *(f"a{text}" for text in AWKWARD)]:
        assert found.encode(text).ids == [1, *original.encode(text)]
        assert found.decode(found.encode(text).ids) == text


def test_gemmas_runs_of_spaces_are_tokens(write):
    metadata = words("  ", "   ", kind=gguf.TokenType.USER_DEFINED) | {"tokenizer.ggml.add_space_prefix": False}
    found = load_tokenizer(find_checkpoint(str(write(metadata))))
    assert found.encode("b   a", add_special_tokens=False).tokens == ["b", "▁▁▁", "a"]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (words("<|im_end|>", "<|im_start|>", "<|end|>"), {2, 267, 269}),
        (words("<|end|>", "<|return|>", "<|call|>"), {2, 268, 269}),
        (words("<eos>", "<end_of_turn>", kind=gguf.TokenType.USER_DEFINED), {2, 268}),
        (words("<stop>") | {"tokenizer.ggml.eot_token_id": 267}, {2, 267}),
    ],
)
def test_every_end_of_a_turn_ends_a_reply(write, added, ends):
    assert TextModel.read(find_checkpoint(str(write(added)))).eos_ids == ends


def test_templates_named_tokens_and_sampling_defaults_are_the_files(write):
    templates = {"tokenizer.chat_template": "é{{ messages }}", "tokenizer.chat_template.tool_use": "{{ tools }}"}
    checkpoint = find_checkpoint(str(write(templates | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})))
    defaults = TextModel.read(checkpoint).defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, None)
    assert named_tokens(checkpoint) == {"bos_token": "<s>", "eos_token": "</s>"}
    assert load_templates(checkpoint).keys() == {"default", "tool_use"}


def test_metadata_is_parsed_again_only_when_the_file_changes(write, monkeypatch):
    first = find_checkpoint(str(write()))
    with monkeypatch.context() as patch:
        patch.delattr(convert, "write_folder")
        assert find_checkpoint(str(first.weight_files()[0])) == find_checkpoint(str(first.folder)) == first
    assert find_checkpoint(str(write({"llama.context_length": 99}))).context_length() == 99


def test_a_split_file_is_read_whole_from_any_of_its_parts(write, tmp_path):
    whole = Weights(find_checkpoint(str(write())))
    write(name="split/é.gguf", split_max_tensors=16)
    parts = sorted((tmp_path / "split").iterdir())
    split = Weights(find_checkpoint(str(parts[1])))
    assert len(parts) == 3 and set(split) == set(whole)
    assert all(np.array_equal(split.weight(name), whole.weight(name)) for name in whole)
    parts[2].unlink()
    with pytest.raises(SetupError, match=r"é-00003-of-00003\.gguf is missing; put all"):
        kind_of(str(parts[0]))
    with pytest.raises(SetupError, match="it is one of 3 files; put them all in one folder"):
        kind_of(str(parts[0].rename(tmp_path / "renamed.gguf")))


def test_a_file_is_known_by_its_first_bytes_too(write):
    assert kind_of(str(write(name="sha256-0a"))).name == "chat"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("models/Qwen3-0.6B-Q8_0.gguf", "Qwen3-0.6B-Q8_0"),
        ("~/M-BF16-00001-of-00002.GGUF", "M-BF16"),
        ("owner/M-GGUF:Q4_K_M", "owner/M-GGUF:Q4_K_M"),
        ("./models/:Q4_K_M", "models:Q4_K_M"),
        ("owner/M-GGUF:M-Q8_0.gguf", "owner/M-GGUF:M-Q8_0.gguf"),
    ],
)
def test_served_names(source, name):
    assert served_name(source) == name


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", PUBLISHED[:1]),
        (":q4_k_s", ["M-Q4_K_S.gguf"]),
        (":Q6_K", ["M-Q6_K.gguf"]),
        (":Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        (":IQ4_XS", ["m.iq4_xs.gguf"]),
        (":F16", ["M-F16.gguf"]),
        (":bf16", PUBLISHED[-2:]),
        (":M-Q6_K_L.gguf", ["M-Q6_K_L.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tmp_path, tag, chosen):
    assert find_files(f"{with_files(tmp_path, [*PUBLISHED, 'config.json'])}{tag}").names == chosen


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (
            PUBLISHED,
            ":Q4",
            r"no GGUF file for 'Q4'.* are BF16, F16, IQ4_XS, Q4_K_M, Q4_K_S, Q6_K, Q6_K_L, UD-Q4_K_XL\.$",
        ),
        (PUBLISHED[1:3], "", r"several GGUF files; name one as '.*:Q4_K_S'"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":Q8_0", r"choices are a-Q8_0\.gguf, b-Q8_0\.gguf"),
        (["model.safetensors"], ":Q8_0", "lists no GGUF file of a model; leave out the tag"),
        (PUBLISHED[:-1], ":BF16", r"00002-of-00002\.gguf is missing"),
        ([], "/absent.gguf", "There is no file"),
    ],
)
def test_a_tag_that_chooses_none_or_several_is_refused_with_the_choices(tmp_path, names, tag, message):
    with pytest.raises(SetupError, match=message):
        kind_of(f"{with_files(tmp_path, names)}{tag}")


def test_only_a_models_own_file_is_chosen(tmp_path):
    names = ["M-Imatrix-Q4_K_M.gguf", "._M-Imatrix-Q4_K_M.gguf", "imatrix.gguf"]
    assert find_files(str(with_files(tmp_path, names))).names == names[:1]


def test_a_file_that_is_replaced_is_never_read_by_its_old_offsets(write):
    checkpoint = find_checkpoint(str(write()))
    replaced = write({"tokenizer.chat_template": "{{ bos_token }}" * 9})
    with pytest.raises(SetupError, match=r"model\.gguf has changed"):
        Weights(checkpoint)
    assert "model.norm.weight" in Weights(find_checkpoint(str(replaced)))


@pytest.mark.parametrize(("adds", "start", "count"), [(True, "", 1), (True, "{{ bos_token }}", 1), (False, "", 0)])
def test_a_chat_starts_with_one_first_token_if_the_file_asks_for_it(write, adds, start, count):
    path = write({"tokenizer.chat_template": start + "{{ messages[0].content }}", "tokenizer.ggml.add_bos_token": adds})
    task = InputProcessor(PromptOptions(checkpoint=str(path))).task(
        ChatRequest(messages=[Message(role="user", content="a")])
    )
    assert task.prompts[0].token_ids.count(1) == count


def test_with_no_tag_other_weights_come_before_gguf_files(tmp_path):
    assert find_files(str(with_files(tmp_path, ["a-Q8_0.gguf"]))).names == ["a-Q8_0.gguf"]
    assert find_files(str(with_files(tmp_path, ["unet/model.safetensors"]))) is None


def test_a_repository_gives_only_the_tags_files_and_then_needs_no_hub(hub, write, tmp_path, monkeypatch):
    write(name="remote/m-Q4_K_M.gguf", split_max_tensors=20)
    hub.publish(with_files(tmp_path / "remote", ["m-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "config.json"]))
    monkeypatch.setattr(folder, "_HEADER_BYTES", 20_000)
    assert kind_of("a/b:q4_k_m").name == "chat"
    assert not list((tmp_path / "hub-cache").rglob("*.gguf"))
    checkpoint = find_checkpoint("a/b:q4_k_m")
    assert len(checkpoint.weight_files()) == len(list((tmp_path / "hub-cache").rglob("*.gguf"))) == 2
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub_client._listing.cache_clear()
    assert (kind_of("a/b").name, find_checkpoint("a/b")) == ("chat", checkpoint)


def test_a_repositorys_architecture_is_refused_before_its_weights_are_downloaded(hub, write, tmp_path):
    hub.publish(write(architecture="rwkv7", name="remote/rwkv-Q8_0.gguf").parent)
    with pytest.raises(SetupError, match=r"read for gemma2, .* this is a 'rwkv7'; serve the original checkpoint"):
        kind_of("a/b:Q8_0")
    assert not list((tmp_path / "hub-cache").rglob("*.gguf"))


def test_a_mirror_that_lists_nothing_serves_a_file_by_its_name(hub, write):
    hub.publish(write(name="remote/named-Q8_0.gguf").parent)
    hub.lists_files = False
    with pytest.raises(SetupError, match=r"lists no files.*a/b:FILE\.gguf"):
        kind_of("a/b:Q8_0")
    assert "lm_head.weight" in Weights(find_checkpoint("a/b:named-Q8_0.gguf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "clip"}, "an mmproj file.*give the model's own file"),
        ({"metadata": {"general.type": "adapter"}}, "only an adapter"),
        ({"metadata": {"llama.pooling_type": 3}}, "an embedding model"),
        ({"metadata": {"llama.block_count": 30}}, "holds 2 of 30 layers"),
        ({"metadata": {"llama.block_count": None}}, "no 'llama.block_count'"),
        ({"metadata": {"llama.attention.key_length": "wide"}}, "metadata is damaged"),
        ({"metadata": {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "poro"}}, "pre-tokenizer 'poro'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "vocabulary is damaged"),
        ({"tensors": {"blk.0.attn_q.scale": np.ones(1)}}, r"tensor blk\.0\.attn_q\.scale is not"),
        ({"tensors": {"rope_freqs.weight": np.arange(16, 0, -1)}}, "rope_freqs are not Llama 3's"),
        ({"tensors": {"output.weight": (np.zeros((2, 292), "u1"), gguf.GGMLQuantizationType.Q8_K)}}, "type Q8_K"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_would_not_be_the_model_is_refused(write, changes, message):
    with pytest.raises(SetupError, match=rf"Cannot serve '.*model\.gguf': .*{message}"):
        kind_of(str(write(**changes)))


def test_a_file_that_is_cut_off_anywhere_is_refused(write):
    path = write()
    for size in [path.stat().st_size - 40, 20_000, *range(9000, 3, -433), 4]:
        os.truncate(path, size)
        with pytest.raises(SetupError, match=r"model\.gguf is cut off.*download it again"):
            kind_of(str(path))
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SetupError, match="is not a GGUF file"):
        kind_of(str(path))


@pytest.mark.parametrize("after", [b"GGUF", b"GGUF\3\0\0\0", b"ggml.tokens", b"ggml.scores\t\0\0\0", b"output.weight"])
def test_a_damaged_header_is_refused(write, after):
    path = write()
    start = (data := path.read_bytes()).index(after) + len(after)
    path.write_bytes(data[:start] + struct.pack("<Q", 2**63 + 77) + data[start + 8 :])
    with pytest.raises(SetupError, match=r"(damaged|cut off).*download it again"):
        kind_of(str(path))


@pytest.mark.slow
def test_a_server_answers_from_a_file_and_drafts_with_one(write):
    path = write({"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}, name="é-F32.gguf")
    with serving(path, "--draft-model", path) as server:
        assert [model.id for model in server.client.models.list()] == ["é-F32"]
        usage = server.chat("ab ab", model="é-F32", max_tokens=5, ignore_eos=True).json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, 5)
