"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for.

tokenizer.json is only part of a tokenizer: other files add tokens, and many classes replace that file's pipeline. So
transformers builds it once, and it is cached in a form that a stage can read without transformers.
"""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.disk_cache import cached
from despina_backends.runtime import builder
from despina_wire.errors import SetupError

FORMAT = 2
"""Raise this with any change to what a build writes."""

TOKENIZER_FILE = "tokenizer.json"
NAMED_TOKENS_FILE = "special_tokens_map.json"

_SOURCES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
_CLASS_KEYS = ("model_type", "model_name", "tokenizer_class")
"""What `AutoTokenizer` reads in config.json."""


_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


_BYTE_LEVEL = _byte_level_alphabet()


def find_tokenizer(checkpoint: Checkpoint) -> Path:
    """Its folder in the cache. The key is the files' content, so fine-tunes of one model share a build."""
    if checkpoint.is_gguf:  # Its tokenizer.json was written here, and is the whole of it.
        return checkpoint.folder
    config = checkpoint.read("config.json")
    paths = [path for pattern in _SOURCES for path in checkpoint.folder.glob(pattern) if path.is_file()]
    key = {
        "format": FORMAT,
        "tokenizer": {path.name: _digest(path) for path in paths},
        "class": [config.get(name) for name in _CLASS_KEYS],
        "libraries": {name: version(name) for name in ("tokenizers", "transformers")},
    }
    build = partial(builder.build_in_child, f"the tokenizer of {checkpoint.folder}", partial(_build, checkpoint))
    return cached(key, build, lineage=("tokenizer", checkpoint.folder))


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and their kind, which chat templates use as variables."""
    return Checkpoint(find_tokenizer(checkpoint)).read(NAMED_TOKENS_FILE)


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def _build(checkpoint: Checkpoint, folder: Path) -> None:
    from transformers import AutoTokenizer, TokenizersBackend

    tokenizer = None
    with suppress(ValueError):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    # A class that is the checkpoint's own code, or is written in Python, gives way to the generic one.
    if not isinstance(tokenizer, TokenizersBackend):
        tokenizer = TokenizersBackend.from_pretrained(checkpoint.folder)
    (folder / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    (folder / NAMED_TOKENS_FILE).write_text(json.dumps(tokenizer.special_tokens_map))


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """It gives the ids that `AutoTokenizer` gives."""
    return read_tokenizer(find_tokenizer(checkpoint))


def read_tokenizer(folder: Path) -> Tokenizer:
    """From the folder of a build."""
    path = folder / TOKENIZER_FILE
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"Cannot read {path}: {error}.") from None
    # Some files ask for these, which would cut a long prompt silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Vocabulary:
    """The exact bytes of each token, for byte-level BPE and for SentencePiece alike."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self.added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._is_byte_level = self._decode("a", "Ġ") == "a "
        self._has_byte_tokens = self._decode("a", "<0x41>") == "aA"
        self.drops_first_space = self._decode("▁a") == "a"
        """SentencePiece marks a text's first word with a space that is not part of the text."""
        self.bytes_of = cache(self._bytes_of)

    def all_bytes(self, vocab_size: int) -> list[bytes]:
        return [self._bytes_of(token_id) for token_id in range(vocab_size)]

    def ids_of(self, special_tokens: Collection[str]) -> frozenset[int]:
        return frozenset(i for i in self.special_ids if self._added[i].content in special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that does not start a text, so that SentencePiece puts no space before it."""
        lead = "\x02" if self.drops_first_space else ""
        token_ids: list[int] = self._tokenizer.encode(lead + text, add_special_tokens=False).ids
        return token_ids[len(self._tokenizer.encode(lead, add_special_tokens=False).ids) :] if lead else token_ids

    def _decode(self, *pieces: str) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(list(pieces))) if decoder else " ".join(pieces)

    def _bytes_of(self, token_id: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token_id)
        if piece is None:  # Many models have more rows than tokens.
            return b""
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if not self._is_byte_level:
            return self._decode("a", piece)[1:].encode()
        if token_id in self._added or not _BYTE_LEVEL.keys() >= set(piece):
            return piece.encode()
        return bytes(_BYTE_LEVEL[character] for character in piece)
