"""/models as Anthropic's clients read it."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Request
from pydantic import Field

from despina_frontend.api.schema import Schema, parse
from despina_frontend.http.body import Body
from despina_wire.errors import RequestError


class _PageQuery(Schema):
    limit: Annotated[int, Field(ge=1, le=1000)] = 20
    after_id: str = ""
    before_id: str = ""


def model_info(card: Body) -> Body:
    """OpenAI's card, with Anthropic's fields too. A prompt and its reply share the context."""
    created_at = datetime.fromtimestamp(card["created"], UTC).isoformat()
    limits = dict.fromkeys(("max_input_tokens", "max_tokens"), card.get("context_length"))
    return (
        card | {"type": "model", "display_name": card["id"], "created_at": created_at, "lifecycle": "active"} | limits
    )


def model_page(request: Request, cards: list[Body]) -> Body:
    """Of the models that can write a message."""
    query = parse(_PageQuery, dict(request.query_params))
    stages = request.query_params.getlist("lifecycle[]") + request.query_params.getlist("lifecycle") or ["active"]
    cards = [card for card in cards if "chat" in card["jobs"] and "active" in stages]
    ids = [card["id"] for card in cards]
    for param, name in (("after_id", query.after_id), ("before_id", query.before_id)):
        if name and name not in ids:
            raise RequestError(f"'{param}' is not the id of a listed model.", param)
    start = ids.index(query.after_id) + 1 if query.after_id else 0
    rest = cards[start : ids.index(query.before_id) if query.before_id else None]
    page = rest[-query.limit :] if query.before_id else rest[: query.limit]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    data = list(map(model_info, page))
    return {"object": "list", "data": data, "has_more": len(rest) > len(page), "first_id": first_id, "last_id": last_id}
