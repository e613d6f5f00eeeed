"""The requests and events of the embeddings and classification ensembles."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from despina_wire.base import BaseEvent, Owner, Record, TokenId
from despina_wire.errors import RequestError

MAX_INPUTS = 2048


class _PoolingRequest(Record, kw_only=True, tag_field="job"):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    """Cut each input to this many tokens, or to the model's limit if that is less, or this is -1."""
    truncation_side: Literal["left", "right"] = "right"
    """The side of an input that is cut off."""
    owner: Owner = ""


class InputsRequest(_PoolingRequest, kw_only=True):
    input: str | list[str | list[TokenId]]

    def inputs(self) -> list[tuple[str, str | list[int]]]:
        """Each behind the field to blame for it."""
        if isinstance(self.input, str):
            return [("input", self.input)]
        return [(f"input[{index}]", each) for index, each in enumerate(self.input)]

    def check(self) -> None:
        if not isinstance(self.input, str) and not 0 < len(self.input) <= MAX_INPUTS:
            raise RequestError(f"'input' must have 1 to {MAX_INPUTS} items.", "input")
        for param, each in self.inputs():
            if not each:
                raise RequestError(f"'{param}' must not be empty.", param)


class EmbeddingRequest(InputsRequest, kw_only=True, tag="embedding"):
    dimensions: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ClassifyRequest(InputsRequest, kw_only=True, tag="classify"):
    use_activation: bool = True


class ScoreRequest(_PoolingRequest, kw_only=True, tag="score"):
    queries: list[str]
    """One for all documents, or one for each."""
    documents: list[str]
    activation: Literal["model", "sigmoid", "none"] = "model"
    """What a cross-encoder's logit passes. An embedding model always gives a cosine."""
    max_tokens_per_query: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    max_tokens_per_doc: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """These two keep that many of a text's first tokens. 0 keeps all."""
    cuts_documents: bool = False
    """Cut a document that does not fit, even without `truncate_prompt_tokens`. Only that lets a query be cut."""
    instruction: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    params: tuple[str, str] = ("queries", "documents")
    """What errors call these two fields."""

    def query_of(self, index: int) -> tuple[str, str]:
        """The query of a document, behind the field to blame for it."""
        name = self.params[0]
        return (f"{name}[{index}]", self.queries[index]) if self.queries[1:] else (name, self.queries[0])

    def document_of(self, index: int) -> tuple[str, str]:
        return f"{self.params[1]}[{index}]", self.documents[index]

    def check(self) -> None:
        """An empty document is scored, since one blank chunk should not fail a search."""
        queries, documents = self.params
        if not 0 < len(self.documents) <= MAX_INPUTS:
            raise RequestError(f"'{documents}' must have 1 to {MAX_INPUTS} items.", documents)
        if len(self.queries) not in (1, len(self.documents)):
            raise RequestError(f"'{queries}' must have one text, or one for each of '{documents}'.", queries)
        for param, query in map(self.query_of, range(len(self.queries))):
            if not query:
                raise RequestError(f"'{param}' must not be empty.", param)


class Classified(BaseEvent, tag="classified"):
    """One input's number for each class. They come in any order."""

    index: int
    probs: list[float]
    label: str
    """Of the largest."""


class PairScored(BaseEvent, tag="pair_scored"):
    """One document's score. They come in any order."""

    index: int
    score: float
    is_truncated: bool = False
    """Whether the model read less than all of the pair."""


class Embedded(BaseEvent, tag="embedded"):
    """One input's embedding. They come in any order."""

    index: int
    vector: bytes
    """Little-endian float32. Base64 in JSON."""
