"""An encoder-decoder's tokenizer and input processor: turn a completion request into the encoder's token ids."""

from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.input_processor import BaseInputProcessor
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.tokenizer import Vocabulary
from despina_backends.llm.truncation import Affixes
from despina_backends.runtime.pretrained import from_pretrained
from despina_backends.seq2seq.task import Seq2SeqTask
from despina_wire.errors import RequestError, cannot_honour
from despina_wire.events import Prompt
from despina_wire.requests import ChatRequest, CompletionRequest, TokenizeRequest
from despina_wire.sampling import Sampling

_NO_CHAT = "an encoder-decoder model has no chat template"
_NUM_EXAMPLES = 4


class LanguageTokenizer:
    """Threads may share it: unlike transformers' own, it takes the source language with each text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = from_pretrained(AutoTokenizer, checkpoint)
        self._languages = _languages(self._tokenizer)
        self._language_ids = frozenset(self._languages.values())
        self.affixes = _affixes(self._tokenizer)
        self.vocabulary = Vocabulary(_decoding_tokenizer(self._tokenizer, self._language_ids))

    def language_id(self, code: str, param: str) -> int | None:
        if not code:
            return None
        if not self._languages:
            raise RequestError(f"'{param}' cannot be honoured: this model has no language tokens.", param)
        if code not in self._languages:
            alike_first = sorted(self._languages, key=lambda known: (known[:2] != code[:2].lower(), known))
            examples = ", ".join(alike_first[:_NUM_EXAMPLES])
            raise RequestError(f"'{param}' is not one of this model's language codes, such as {examples}.", param)
        return self._languages[code]

    def encode(self, text: str, add_special_tokens: bool, language_id: int | None = None) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not add_special_tokens:
            return token_ids
        return [
            *self._in_language(self.affixes.prefix, language_id),
            *token_ids,
            *self._in_language(self.affixes.suffix, language_id),
        ]

    def _in_language(self, added: list[int], language_id: int | None) -> list[int]:
        if language_id is None:
            return added
        return [language_id if token_id in self._language_ids else token_id for token_id in added]


def _languages(tokenizer: Any) -> dict[str, int]:
    """M2M-100's tokenizer has a table of codes. In NLLB's, the codes are the special tokens that have no role."""
    if table := getattr(tokenizer, "lang_code_to_id", None):
        return dict(table)
    if not getattr(tokenizer, "src_lang", None):
        return {}
    return {str(code): tokenizer.convert_tokens_to_ids(str(code)) for code in tokenizer.extra_special_tokens}


def _affixes(tokenizer: Any) -> Affixes:
    """The tokens that are added before and after a text in the default language."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    token_ids, is_added = probe["input_ids"], probe["special_tokens_mask"]
    start = is_added.index(0)
    return Affixes(token_ids[:start], token_ids[start + is_added.count(0) :])


def _decoding_tokenizer(tokenizer: Any, language_ids: frozenset[int]) -> Tokenizer:
    """A tokenizer that is good for decoding. One that runs on SentencePiece itself is given a table of its pieces."""
    if tokenizer.is_fast:
        backend: Tokenizer = tokenizer.backend_tokenizer
        return backend
    languages = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in language_ids}
    table = Tokenizer(models.WordLevel(tokenizer.get_vocab() | languages, tokenizer.unk_token))
    table.add_special_tokens([*tokenizer.all_special_tokens, *languages])
    table.decoder = decoders.Metaspace()
    return table


class Seq2SeqInputProcessor(BaseInputProcessor):
    def __init__(self, checkpoint: Checkpoint, options: PromptOptions) -> None:
        self._tokenizer = tokenizer = LanguageTokenizer(checkpoint)
        vocab_size = checkpoint.read("config.json")["vocab_size"]
        context_length = options.context_length or checkpoint.context_length()
        super().__init__(tokenizer.vocabulary, tokenizer.affixes, vocab_size, context_length)

    def task(self, request: ChatRequest | CompletionRequest) -> Seq2SeqTask:
        if isinstance(request, ChatRequest):
            raise cannot_honour(request.names.messages, _NO_CHAT)
        if request.echo:
            raise cannot_honour("echo", "an encoder-decoder's reply does not continue its prompt")
        if request.suffix:
            raise cannot_honour("suffix", "an encoder-decoder model does not fill in the middle")
        source_id = self._tokenizer.language_id(request.src_lang, "src_lang")
        target_id = self._tokenizer.language_id(request.tgt_lang, "tgt_lang")
        if request.src_lang and not (request.add_special_tokens and all(isinstance(p, str) for p in request.prompt)):
            raise cannot_honour("src_lang", "its token is added only to a text, and only with 'add_special_tokens'")
        return Seq2SeqTask(
            prompts=[self._prompt(prompt, request, source_id) for prompt in request.prompt],
            sampling=request.sampling_only(),
            num_beams=request.num_beams,
            length_penalty=request.length_penalty,
            early_stopping=request.early_stopping,
            first_token_id=target_id,
        )

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if isinstance(request.prompt, ChatRequest):
            raise cannot_honour("messages", _NO_CHAT)
        return self._tokenizer.encode(self._checked_text(request.prompt, "prompt"), request.add_special_tokens)

    def _prompt(self, prompt: str | list[int], request: CompletionRequest, source_id: int | None) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(self._fitted(prompt, request, has_affixes=False), len(self.detokenize(prompt, "prompt")))
        text = self._readable_text(prompt, request, "prompt")
        token_ids = self._tokenizer.encode(text, request.add_special_tokens, source_id)
        return Prompt(self._fitted(token_ids, request, request.add_special_tokens), len(text))

    def _prompt_room(self, sampling: Sampling) -> int:
        """The encoder has the whole context, whatever the reply's length."""
        return self._context_length
