"""The input processor: turn a chat or completion request into a `Task`, and serve /tokenize and /detokenize."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate

from tokenizers import Tokenizer

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.chat.encoder import ChatEncoder
from despina_backends.llm.chat.renderer import ChatRenderer, RenderedChat
from despina_backends.llm.detokenizer import decode_with_offsets
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.task import Task, check_prompt_length, require_known
from despina_backends.llm.tokenizer import Vocabulary, load_tokenizer
from despina_backends.llm.truncation import Affixes, cut, without_oldest_turns
from despina_wire.errors import RequestError, cannot_honour, context_exceeded
from despina_wire.events import Prompt
from despina_wire.requests import ChatRequest, CompletionRequest, TokenizeRequest
from despina_wire.sampling import Sampling

_INFILL_ENDS = ("<|endoftext|>", "<\uff5cend▁of▁sentence\uff5c>", "▁<EOT>", "<EOT>")
_INFILL_PADS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>")
_FILE_STARTS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>", "<|repo_name|>", "<repo_name>")


@dataclass(frozen=True)
class _InfillFormat:
    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False


_INFILL_FORMATS = (
    _InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite, Stable Code
    _InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _InfillFormat("<PRE>", "<SUF>", "<MID>"),
    _InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _InfillFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    _InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
    _InfillFormat("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True),  # Codestral
)


class _Infill:
    """Fill in the middle: the prompt that asks a code model for what lies between a prefix and a suffix."""

    def __init__(self, markers: _InfillFormat, tokenizer: Tokenizer) -> None:
        self._is_suffix_first = markers.is_suffix_first
        self._prefix, self._suffix, self._middle = (
            _ids(tokenizer, marker) for marker in (markers.prefix, markers.suffix, markers.middle)
        )
        self.end_ids = [
            *self._prefix,
            *self._suffix,
            *self._middle,
            *_ids(tokenizer, *_INFILL_ENDS, *_INFILL_PADS, *_FILE_STARTS),
        ]
        """A model ends a middle as it ends a file, which is seldom how it ends a turn of a chat."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "_Infill | None":
        known = (each for each in _INFILL_FORMATS if len(_ids(tokenizer, each.prefix, each.suffix)) == 2)
        return next((cls(markers, tokenizer) for markers in known), None)

    def prompt(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before, after = self._prefix + prefix, self._suffix + suffix
        return (after + before if self._is_suffix_first else before + after) + self._middle


def _ids(tokenizer: Tokenizer, *tokens: str | None) -> list[int]:
    return [token_id for token in tokens if token and (token_id := tokenizer.token_to_id(token)) is not None]


def refuse_attachments(request: ChatRequest, *kinds: str, cause: str = "") -> None:
    for message in request.messages:
        for each in message.attachments:
            if each.kind in kinds:
                since = cause and f", since {cause}"
                raise RequestError(f"This model takes no {each.kind}, as in '{each.param}'{since}.", each.param)


class BaseInputProcessor(ABC):
    """What decoder-only and encoder-decoder models share: the limits on a prompt, and its truncation."""

    can_chat = False
    why_no_images = ""
    """As in `Described`."""

    def __init__(self, vocabulary: Vocabulary, affixes: Affixes, vocab_size: int, context_length: int) -> None:
        self._vocabulary = vocabulary
        self._affixes = affixes
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._max_characters = max(1 << 20, 16 * context_length)
        """Tokenizing takes 100 bytes a character, so a text that cannot possibly fit is not tokenized."""

    @abstractmethod
    def task(self, request: ChatRequest | CompletionRequest) -> Task: ...

    @abstractmethod
    def tokenize(self, request: TokenizeRequest) -> list[int]: ...

    def detokenize(self, token_ids: list[int], param: str = "tokens") -> str:
        require_known(token_ids, self._vocab_size, param)
        return decode_with_offsets(self._vocabulary, token_ids)[0]

    @abstractmethod
    def _prompt_room(self, sampling: Sampling) -> int:
        """The longest prompt that leaves room for a reply."""

    def _checked_text(self, text: str, param: str) -> str:
        if len(text) > self._max_characters:
            raise context_exceeded(self._context_length, f"has {len(text)} characters", param)
        return text

    def _readable_text(self, text: str, sampling: Sampling, param: str) -> str:
        """As much of a prompt's text as is worth tokenizing."""
        if sampling.truncate_prompt_tokens is None:
            return self._checked_text(text, param)
        return cut(text, self._max_characters, sampling.truncation_side)

    def _truncated(self, token_ids: list[int], sampling: Sampling, has_affixes: bool) -> list[int]:
        if (wanted := sampling.truncate_prompt_tokens) is None:
            return token_ids
        length = wanted if 0 < wanted < self._context_length else self._prompt_room(sampling)
        affixes = self._affixes if has_affixes else Affixes([], [])
        return affixes.truncated(token_ids, length, sampling.truncation_side)

    def _fitted(self, token_ids: list[int], sampling: Sampling, has_affixes: bool) -> list[int]:
        """A completion's prompt: truncated if the request asks for that, and refused if it does not fit."""
        token_ids = self._truncated(token_ids, sampling, has_affixes)
        check_prompt_length(len(token_ids), self._context_length, "prompt")
        return token_ids


class InputProcessor(BaseInputProcessor):
    def __init__(self, options: PromptOptions, why_no_images: str = "") -> None:
        checkpoint = find_checkpoint(options.checkpoint, with_weights=False)
        tokenizer = load_tokenizer(checkpoint)
        vocab_size = max(tokenizer.get_vocab_size(), checkpoint.text_config().get("vocab_size", 0))
        context_length = options.context_length or checkpoint.context_length()
        super().__init__(Vocabulary(tokenizer), Affixes.of(tokenizer), vocab_size, context_length)
        self._encoder = ChatEncoder(tokenizer)
        self._renderer = ChatRenderer(
            checkpoint,
            self._encoder.escape,
            options.trust_request_chat_template,
            options.exclude_tools_when_tool_choice_none,
        )
        self.can_chat = self._renderer.has_template or options.trust_request_chat_template
        self.why_no_images = why_no_images
        self._infill = _Infill.of(tokenizer)

    def task(self, request: ChatRequest | CompletionRequest) -> Task:
        task = self._fitted_chat_task(request) if isinstance(request, ChatRequest) else self._completion_task(request)
        if request.prediction:
            predicted = self._encoder.encode(request.prediction[: self._max_characters], add_special_tokens=False)
            task.prediction, task.sampling.prediction = predicted.ids[: self._context_length], ""
        return task

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if isinstance(request.prompt, ChatRequest):
            return self._fitted_chat_task(request.prompt).prompts[0].token_ids
        return list(self._encoder.encode(self._checked_text(request.prompt, "prompt"), request.add_special_tokens).ids)

    def _prompt_room(self, sampling: Sampling) -> int:
        """Many clients give a `max_tokens` that they never reach, so it takes at most half of the context."""
        context_length = self._context_length
        reply = context_length // 8 if sampling.max_tokens is None else min(sampling.max_tokens, context_length // 2)
        return max(1, context_length - max(reply, sampling.min_tokens))

    def _fitted_chat_task(self, request: ChatRequest) -> Task:
        if request.drop_oldest_turns:
            return without_oldest_turns(request, self._prompt_room(request), self._chat_task)
        return self._chat_task(request)

    def _chat_task(self, request: ChatRequest) -> Task:
        refuse_attachments(request, "image", "video", cause=self.why_no_images)
        refuse_attachments(request, "audio")
        if request.mm_processor_kwargs:
            raise RequestError("'mm_processor_kwargs' is for models that take images.", "mm_processor_kwargs")
        return self._rendered_task(request, self._renderer.render(request))

    def _rendered_task(self, request: ChatRequest, rendered: RenderedChat) -> Task:
        text, param = rendered.text, request.names.messages
        token_ids = self._encoder.encode_chat(self._readable_text(text, request, param), request.add_special_tokens)
        token_ids = self._truncated(token_ids, request, request.add_special_tokens)
        return Task(
            prompts=[Prompt(token_ids, len(text), request.messages[-1].content if request.echo else "")],
            sampling=request.sampling_only(),
            prompt_field=param,
            starts_text=not request.continue_final_message,
            drops_space=rendered.drops_space,
            reply_format=rendered.reply_format,
            modalities=sorted({each.kind for message in request.messages for each in message.attachments}),
            speech=request.speech,
            brief=request.brief,
            stages=list(request.earlier_stages),
        )

    def _completion_task(self, request: CompletionRequest) -> Task:
        for name in ("num_beams", "length_penalty", "early_stopping", "src_lang", "tgt_lang"):
            if getattr(request, name) != getattr(CompletionRequest(prompt=[]), name):
                raise RequestError(f"'{name}' is for encoder-decoder models, and this is not one.", name)
        sampling = request.sampling_only()
        if request.echo and request.logprobs is not None:
            sampling.prompt_logprobs = max(request.logprobs, request.prompt_logprobs or 0)
        if request.suffix:
            return self._infill_task(request, sampling)
        return Task(prompts=[self._completion_prompt(prompt, request) for prompt in request.prompt], sampling=sampling)

    def _completion_prompt(self, prompt: str | list[int], request: CompletionRequest) -> Prompt:
        scored = request.echo and request.logprobs is not None
        if isinstance(prompt, str):
            text = self._readable_text(prompt, request, "prompt")
            encoding = self._encoder.encode(text, request.add_special_tokens, scored)
            token_ids = self._fitted(encoding.ids, request, request.add_special_tokens)
            if len(token_ids) == len(encoding):
                offsets = list(accumulate((start for start, _ in encoding.offsets), max)) if scored else []
                return Prompt(token_ids, len(text), text if request.echo else "", offsets)
        else:
            token_ids = self._fitted(prompt, request, has_affixes=False)
            require_known(token_ids, self._vocab_size, "prompt")
        text, offsets = decode_with_offsets(self._vocabulary, token_ids)
        return Prompt(token_ids, len(text), text if request.echo else "", offsets if scored else [])

    def _infill_task(self, request: CompletionRequest, sampling: Sampling) -> Task:
        if (infill := self._infill) is None:
            raise cannot_honour("suffix", "this model has no tokens for filling in the middle")
        encode, prompts = self._vocabulary.encode_continuation, []
        suffix = encode(self._checked_text(request.suffix, "suffix"))
        for prompt in request.prompt:
            if isinstance(prompt, str):
                opening = self._affixes.prefix if request.add_special_tokens else []
                # The prefix starts a text, so SentencePiece's space comes before it, whether or not it has its own.
                lead = " " if prompt and self._vocabulary.drops_first_space else ""
                token_ids = opening + infill.prompt(encode(lead + self._checked_text(prompt, "prompt")), suffix)
            else:
                require_known(prompt, self._vocab_size, "prompt")
                token_ids = infill.prompt(prompt, suffix)
            if self._truncated(token_ids, request, has_affixes=False) != token_ids:
                message = "'truncate_prompt_tokens' cannot cut a prompt that has a 'suffix'."
                raise RequestError(message, "truncate_prompt_tokens")
            check_prompt_length(len(token_ids), self._context_length, "prompt")
            prefix = prompt if isinstance(prompt, str) else self.detokenize(prompt)
            prompts.append(Prompt(token_ids, len(prefix)))
        return Task(prompts=prompts, sampling=sampling, end_ids=infill.end_ids)
