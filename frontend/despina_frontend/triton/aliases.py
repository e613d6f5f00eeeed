"""The names that stand for a model, besides its id."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from despina_wire.catalogue import ServedModel

DEFAULT = "default"
"""Stands for the first model that is served for a job."""

OPENAI_IMAGE_NAMES = (
    *("dall-e-2", "dall-e-3", "chatgpt-image-latest"),
    *("gpt-image-1", "gpt-image-1-mini", "gpt-image-1.5", "gpt-image-2", "gpt-image-2-2026-04-21"),
)
_DEFAULT_NAMES = {
    **dict.fromkeys(("", DEFAULT), ""),
    **dict.fromkeys(("whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"), "transcription"),
    **dict.fromkeys(("tts-1", "tts-1-hd", "gpt-4o-mini-tts"), "speech"),
    **dict.fromkeys(("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002"), "embedding"),
    **dict.fromkeys(OPENAI_IMAGE_NAMES, "image"),
}
"""Each with the job that it is for."""
_OPENAI_NAME = re.compile(r"gpt-[3-9]|chatgpt-|o[1-9](-|$)|text-embedding-(3|ada)-|(text-)?davinci-|babbage-")
_MAX_LENGTH = 256
"""Of a name that a pattern catches, since each chunk of a stream repeats it."""


class Aliases:
    def __init__(self, aliases: dict[str, str], served_names: Iterable[str]) -> None:
        """An alias is a name, or a pattern with `*`, and its model. `served_names` are for the first model of all."""
        self._served_names = list(served_names)
        self._exact = {name: target for name, target in aliases.items() if "*" not in name}
        self._patterns = {name.replace("[", "[[]"): target for name, target in aliases.items() if "*" in name}

    def target(self, name: str, models: list[ServedModel]) -> str:
        """The id that a name stands for, or `DEFAULT`. That model need not be served."""
        if named := self._operators_target(name, models):
            return named
        return DEFAULT if name in _DEFAULT_NAMES and all(model.id != name for model in models) else name

    def is_alias(self, name: str, models: list[ServedModel]) -> bool:
        return bool(self._operators_target(name, models))

    def listed(self, models: list[ServedModel]) -> dict[str, str]:
        """Each name that is no pattern, with its target."""
        successors = _successors(models)
        named = {name: models[0].first_id or models[0].id for name in self._served_names if models} | self._exact
        return successors | {name: successors.get(target, target) for name, target in named.items()}

    def unserved(self, models: list[ServedModel]) -> list[str]:
        """The targets that are no model's id."""
        targets = dict.fromkeys([*self._exact.values(), *self._patterns.values()])
        return [target for target in targets if target not in (DEFAULT, *(model.id for model in models))]

    def _operators_target(self, name: str, models: list[ServedModel]) -> str:
        if target := self.listed(models).get(name):
            return target
        if len(name) > _MAX_LENGTH or any(model.id == name for model in models):
            return ""
        if name in _DEFAULT_NAMES:
            return self.pattern_for(name, _DEFAULT_NAMES[name], models)
        return next(self._matches(name, models, self._patterns), "")

    def pattern_for(self, name: str, job: str, models: list[ServedModel]) -> str:
        """The target for a name that means a job. `gpt-*` for a chat model must not catch `gpt-image-1`."""
        targets = self._matches(name, models, (pattern for pattern in self._patterns if pattern != "*"))
        unfit = {model.id for model in models if job not in model.jobs}
        return next((target for target in targets if job and target not in unfit), "")

    def _matches(self, name: str, models: list[ServedModel], patterns: Iterable[str]) -> Iterator[str]:
        targets = (self._patterns[pattern] for pattern in patterns if fnmatchcase(name, pattern))
        return (_successors(models).get(target, target) for target in targets)


def _successors(models: list[ServedModel]) -> dict[str, str]:
    """By the id of each model that was replaced, the one in its place. Another replica may still serve the first."""
    former = {name: model.id for model in models if not model.parent for name in model.former_ids}
    return {name: own for name, own in former.items() if all(model.id != name for model in models)}


def stands_in_for_openai(name: str, model: ServedModel) -> bool:
    """Whether a client that asked for `name` takes the model for one of OpenAI's, and so has tiktoken's token ids."""
    return name != model.id and bool(_OPENAI_NAME.match(name))
