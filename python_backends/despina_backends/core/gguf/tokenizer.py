"""The tokenizer that a GGUF file's vocabulary came from, and its named tokens.

A file has the tokens and their merges or scores, and only a name for how text is split before they apply.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from despina_backends.core.gguf.header import Header
from despina_backends.core.gguf.manifest import UnusableError

_SPACE = "▁"

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class _Splitting:
    pattern: str
    takes_whole_words: bool = False
    """A word that is a token is taken at once, whatever the merges would make of it."""
    composes: bool = False
    """Text is brought to NFC."""
    adds_bos: bool = False
    """Where the file does not say."""


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        # llama.cpp first splits off the digits of SmolLM2 and Granite 3. `AutoTokenizer`, whose ids we give, does not.
        "gpt-2 smollm refact": _Splitting(_GPT2),
        "llama-bpe llama3 llama-v3 lfm2": _Splitting(_by_words(3), takes_whole_words=True, adds_bos=True),
        "smaug-bpe": _Splitting(_by_words(3), takes_whole_words=True),
        "dbrx": _Splitting(_by_words(3)),
        "qwen2 deepseek-r1-qwen": _Splitting(_by_words(1), composes=True),
        "qwen35": _Splitting(_by_words(1, r"\p{L}\p{M}"), composes=True),
        "tekken pixtral": _Splitting(_by_case(1), takes_whole_words=True, adds_bos=True),
        "gpt-4o": _Splitting(_by_case(3, f"{_SUFFIX}?"), takes_whole_words=True),
    }.items()
    for name in names.split()
}

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
"""A file keeps one end token of a model's several, so the others are known by their text."""
_KEEP_BLANKS = ("<unk>", "<s>", "<|endoftext|>")
"""Phi-3's other added tokens swallow the blanks that follow them."""


class FileVocabulary:
    def __init__(self, header: Header) -> None:
        self._architecture = header.architecture
        self._settings = {key.removeprefix("tokenizer.ggml."): value for key, value in header.metadata.items()}
        self._tokens: list[str] = list(self._settings["tokens"])
        self._types: list[int] = list(self._settings.get("token_type") or [TokenType.NORMAL] * len(self._tokens))
        while self._types[-1] == TokenType.UNUSED:  # Padding, up to the embeddings' rows.
            del self._tokens[-1], self._types[-1]

    def id_of(self, role: str) -> int | None:
        token_id = self._settings.get(f"{role}_token_id")
        return int(token_id) if token_id is not None and 0 <= token_id < len(self._tokens) else None

    def named_tokens(self) -> dict[str, str]:
        return {name: self._tokens[i] for name, role in _NAMED.items() if (i := self.id_of(role)) is not None}

    def end_ids(self) -> list[int]:
        known = {token: i for i, token in enumerate(self._tokens) if token in _ENDS and self._is_special(i)}
        if "<|return|>" in known:  # In Harmony, a reply goes on after a message's end.
            known.pop("<|end|>", None)
        return [i for i in dict.fromkeys([*map(self.id_of, ("eos", "eot", "eom")), *known.values()]) if i is not None]

    def tokenizer(self) -> Tokenizer:
        model, name = self._settings["model"], self._settings.get("pre", "default")
        if model in ("llama", "gemma4") or name == "gemma4":
            tokenizer, adds_bos = self._sentencepiece(), True
        elif model == "gpt2" and name in _SPLITTINGS:
            tokenizer, adds_bos = self._byte_level(_SPLITTINGS[name]), _SPLITTINGS[name].adds_bos
        else:
            remedy = (
                "give a newer conversion" if (model, name) == ("gpt2", "default") else "serve the original checkpoint"
            )
            raise UnusableError(
                f"its tokenizer is '{model}' with the pre-tokenizer '{name}', which is not read; {remedy}"
            )
        strips = (self._architecture, model) == ("phi3", "llama")
        tokenizer.add_tokens(
            [
                AddedToken(
                    token, special=self._is_special(i), normalized=False, rstrip=strips and token not in _KEEP_BLANKS
                )
                for i, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
                if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
            ]
        )
        if self._settings.get("add_bos_token", adds_bos) and (bos := self.id_of("bos")) is not None:
            marks = [{"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}]
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=marks)
        return tokenizer

    def _is_special(self, token_id: int) -> bool:
        """Some markers are stored as plain added tokens, so that llama.cpp prints them."""
        token, kind = self._tokens[token_id], self._types[token_id]
        is_marker = token.startswith("<|") or token.endswith(("|>", "_of_turn>"))
        return kind in (TokenType.CONTROL, TokenType.UNKNOWN) or (kind == TokenType.USER_DEFINED and is_marker)

    def _byte_level(self, splitting: _Splitting) -> Tokenizer:
        tokenizer = self._bpe(self._stated_merges(), ignore_merges=splitting.takes_whole_words)
        if self._settings.get("normalizer.nfc", splitting.composes):
            tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(splitting.pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        # The converter writes an added run of marked spaces as spaces.
        self._tokens = [token if token.strip(" ") else _SPACE * len(token) for token in self._tokens]
        merges = self._stated_merges() if "merges" in self._settings else self._merges_by_score()
        unknown = self.named_tokens().get("unk_token")
        tokenizer = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        marks_spaces = normalizers.Replace(" ", _SPACE)
        if not self._settings.get("add_space_prefix", self._settings["model"] == "llama"):
            tokenizer.normalizer, tokenizer.decoder = marks_spaces, decoders.Sequence(steps)
            return tokenizer
        if self._architecture == "phi3":  # It marks the start of the text after each added token too.
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), marks_spaces])
        else:
            scheme = self._settings.get("metaspace.prepend_scheme", "first")
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        return tokenizer

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
        ids = {token: token_id for token_id, token in reversed(list(enumerate(self._tokens)))}
        try:
            return Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # The library raises nothing narrower.
            raise UnusableError(f"its vocabulary is damaged ({error}); download it again") from None

    def _stated_merges(self) -> list[tuple[str, str]]:
        return [(left, right) for merge in self._settings["merges"] for left, _, right in [merge.partition(" ")]]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best piece. Added runs of spaces come first."""
        tokens, scores = self._tokens, self._settings["scores"]
        normal = [i for i, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        runs = [tokens[i] for i, kind in enumerate(self._types) if kind == TokenType.USER_DEFINED]
        pieces = sorted((run for run in runs if not run.strip(_SPACE)), key=len, reverse=True)
        pieces += [tokens[i] for i in sorted(normal, key=lambda i: -scores[i])]
        known = set(pieces)
        cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
        return [(left, right) for left, right in cuts if left in known and right in known]
