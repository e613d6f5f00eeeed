"""Render a chat request as the text of its prompt, and work out the format of the reply that will follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
from msgspec.structs import replace

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.chat.history import callable_tools, renderable_tools, template_inputs
from despina_backends.llm.chat.template import ChatTemplate, Turn, load_templates
from despina_backends.llm.parsers.formats import EMULATED
from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking
from despina_backends.llm.tokenizer import named_tokens
from despina_wire.errors import RequestError
from despina_wire.requests import ChatRequest, NamedTool

_CUT = "despina-continues-here"
"""Appended to a final message that is to be continued. The prompt ends where it comes out."""
_EFFORT_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}
"""For a template that has no notion of effort."""
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class RenderedChat:
    text: str
    reply_format: ReplyFormat | None
    drops_space: bool
    """As in `Task`."""


class ChatRenderer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        escape: Callable[[Any], Any],
        trust_request_template: bool,
        hides_unusable_tools: bool = True,
    ) -> None:
        """`hides_unusable_tools` leaves the tools out of the prompt under `tool_choice: "none"`."""
        templates = load_templates(checkpoint)
        tool_use = templates.get("tool_use")
        self._default = templates.get("default", tool_use)
        # Calls in a format that no tool parser reads would come out as the answer.
        self._for_tools = tool_use if tool_use and not tool_use.has_unknown_tool_format() else self._default
        self.has_template = self._default is not None
        self._named_tokens = named_tokens(checkpoint)
        self._escape = escape
        self._hides_unusable_tools = hides_unusable_tools
        self._trust_request_template = trust_request_template

    def render(self, request: ChatRequest, arrange: Callable[[Turn], Turn] = dict) -> RenderedChat:
        """`arrange` may rewrite each turn, in order, just before the template gets it."""
        shows_tools = bool(request.tools) and request.tool_choice == "none" and not self._hides_unusable_tools
        shown = replace(request, tool_choice="auto") if shows_tools else request
        template = self._template_for(shown)
        variables = _variables(shown, template)
        variables["messages"] = [arrange(turn) for turn in variables["messages"]]
        param = "chat_template" if request.chat_template else request.names.messages
        try:
            variables = self._named_tokens | self._escape(variables)
        except RecursionError:  # A tool call's arguments are text until here, so nothing has bounded their depth.
            raise RequestError("The conversation holds JSON that is nested too deep.", request.names.messages) from None
        text = _render(template, variables, param)
        if request.continue_final_message:
            if _CUT not in text:
                raise RequestError("This chat template leaves out the final message.", "continue_final_message")
            text = text.rpartition(_CUT)[0]
        thinking = _thinking(request, template, text)
        if thinking and not request.continue_final_message:
            text += _toggle_thinking(request, template, thinking)
        drops_space = variables["add_generation_prompt"] and template.spaces_reply
        return RenderedChat(text, _reply_format(request, template, thinking, shows_tools), drops_space)

    def _template_for(self, request: ChatRequest) -> ChatTemplate:
        if not request.chat_template:
            template = self._for_tools if callable_tools(request) else self._default
            if template is None:
                raise RequestError("This model has no chat template; use /v1/completions.", request.names.messages)
            return template
        if not self._trust_request_template:
            message = "'chat_template' is refused, since the server runs without --trust-request-chat-template."
            raise RequestError(message, "chat_template")
        try:
            return ChatTemplate(request.chat_template)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise RequestError(f"'chat_template' is not valid Jinja: {error}", "chat_template") from None


def _variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    if request.documents and "documents" not in template.variables:
        raise RequestError("This model's chat template has no place for 'documents'.", "documents")
    messages, tools = template_inputs(request, template)
    if request.continue_final_message:
        messages[-1]["content"] += _CUT
    variables: dict[str, Any] = {
        "messages": messages,
        "documents": request.documents or None,
        "tools": tools,
        "add_generation_prompt": request.add_generation_prompt is not False and not request.continue_final_message,
    }
    if taken := sorted(request.chat_template_kwargs.keys() & {*variables, "chat_template", "continue_final_message"}):
        raise RequestError(f"Give '{taken[0]}' as a field, not in 'chat_template_kwargs'.", "chat_template_kwargs")
    if (wants_thinking := _wants_thinking(request)) is not None:
        variables[template.thinking_switch or "enable_thinking"] = wants_thinking
    effort = request.reasoning_effort
    if template.needs_effort and wants_thinking is not None:
        effort = (effort or request.chat_template_kwargs.get("reasoning_effort", "high")) if wants_thinking else None
    if isinstance(effort, str):
        variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(effort, effort)
    return request.chat_template_kwargs | variables


def _render(template: ChatTemplate, variables: dict[str, Any], param: str) -> str:
    try:
        return template.render(variables, param)
    except RequestError:
        tools = variables["tools"] and renderable_tools(variables["tools"], template)
        if tools == variables["tools"]:
            raise
        return template.render(variables | {"tools": tools}, param)


def _thinking(request: ChatRequest, template: ChatTemplate, prompt: str) -> Thinking | None:
    start, end = template.thinking_markers or (None, None)
    start, end = request.thinking_start_token or start, request.thinking_end_token or end
    if start is None or end is None:
        if start or end:
            missing = "thinking_end_token" if start else "thinking_start_token"
            raise RequestError(f"This model has no reasoning markers, so '{missing}' is needed too.", missing)
        if request.enable_thinking:
            message = "'enable_thinking' needs a model that reasons, or thinking_start_token and thinking_end_token."
            raise RequestError(message, "enable_thinking")
        return None
    thinking = Thinking(start=start, end=end, budget=request.thinking_budget, is_shown=request.include_reasoning)
    if thinking.budget is None and "reasoning_effort" not in template.variables:
        thinking.budget = _EFFORT_BUDGETS.get(request.reasoning_effort or "")
    # Only the reply's own turn counts: a user may well write about these markers.
    begun = request.messages[-1].content if request.continue_final_message else ""
    if prompt.rstrip().endswith(start.rstrip() or start) or begun.rfind(start) > begun.rfind(end):
        thinking.state = "open"
    elif begun.strip() or (prompt.rstrip().endswith(end) and not template.tool_format.answer_marker):
        thinking.state = "closed"
    return thinking


def _toggle_thinking(request: ChatRequest, template: ChatTemplate, thinking: Thinking) -> str:
    """Open or close the reasoning block where the template did not. Return the markers to append to the prompt."""
    is_off = thinking.state == "closed" or (thinking.state == "unopened" and template.thinking_switch)
    if _wants_thinking(request) is False and not is_off:
        opening, thinking.state = ("" if thinking.state == "open" else thinking.start), "closed"
        return opening + thinking.end
    if request.enable_thinking and thinking.state == "unopened" and "enable_thinking" not in template.variables:
        thinking.state = "open"
        return thinking.start
    if request.enable_thinking and thinking.state == "closed" and not template.thinking_switch:
        message = "'enable_thinking' cannot be met, since the chat template closes the reasoning block; leave it out."
        raise RequestError(message, "enable_thinking")
    return ""


def _wants_thinking(request: ChatRequest) -> bool | None:
    if request.enable_thinking is not None or request.reasoning_effort is None:
        return request.enable_thinking
    return request.reasoning_effort != "none"


def _reply_format(
    request: ChatRequest, template: ChatTemplate, thinking: Thinking | None, shows_tools: bool
) -> ReplyFormat | None:
    """`None` for a reply that is plain text. With `shows_tools`, the model sees tools that it may not call."""
    if request.continue_final_message and request.response_format is not None:
        param = request.names.response_format
        raise RequestError(f"'{param}' cannot hold a message that is half written.", param)
    tools, is_named = callable_tools(request), isinstance(request.tool_choice, NamedTool)
    reply_format = ReplyFormat(
        tool_parser=template.tool_parser,
        thinking=thinking,
        tools=tools,
        must_call=is_named or request.tool_choice == "required",
        many_calls=request.parallel_tool_calls and not is_named,
        ends_at_a_call=not tools and (shows_tools or any(message.tool_calls for message in request.messages)),
        schema=request.response_format,
        names=request.names,
    )
    if request.continue_final_message and template.tool_format.answer_marker:
        reply_format.tool_parser, reply_format.thinking = EMULATED, None  # The answer is open already.
    return reply_format if reply_format.thinking or reply_format.needs_grammar else None
