"""How often a model with emulated tools begins a call: when one is needed, when none is, after a result, and later.

python benchmarks/emulation.py [MODEL...]
"""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import PromptOptions
from despina_wire.requests import ChatRequest, Message, TokenizeRequest, Tool, ToolCall

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


def tool(name: str, description: str, **types: str) -> Tool:
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return Tool(name=name, description=description, parameters=schema)


_TIDE = tool("tide", "The time of the next high tide at a port.", port="string")
CASES = [
    (
        [tool("get_weather", "Get the current weather in a city.", city="string")],
        ["What is the weather in Paris?", "Is it raining in Tokyo right now?", "How warm is it in Oslo today?"],
        ["Hi!", "What is the capital of France?", "Write a short poem about the sea."],
        ({"city": "Paris"}, "Sunny, 18 degrees.", "It is sunny in Paris.", "And in Rome?"),
    ),
    (
        [_TIDE, tool("stock_price", "The price of a stock.", ticker="string")],
        ["When is high tide in Brest?", "What is the stock price of AAPL?", "Get me the next high tide at Dover."],
        ["Hello, how are you?", "Who wrote Hamlet?", "What did I ask you before?"],
        ({"port": "Brest"}, "06:42", "At 06:42.", "And in Calais?"),
    ),
    (
        [tool("order_status", "Look up the status of an order.", order_id="string")],
        ["What is the status of order 1234?", "Has my order A-77 shipped?", "Check order 555 for me."],
        ["Good morning.", "Tell me a joke.", "Explain what a prime number is."],
        ({"order_id": "1234"}, '{"status": "shipped"}', "It has shipped.", "What about 5678?"),
    ),
    (
        [tool("add", "Add two numbers.", a="number", b="number"), tool("search", "Search the web.", query="string")],
        ["What is 1234 plus 987?", "Search the web for news about Mars.", "Add 17 and 25."],
        ["Thanks, that is all.", "Translate 'cat' into French.", "Who are you?"],
        ({"a": 1234, "b": 987}, "2221", "It is 2221.", "Now add 50 to that."),
    ),
]
"""Tools; questions that need one; others that need none; and the first one's call, result, answer and follow-up."""


def requests() -> dict[str, list[ChatRequest]]:
    found: dict[str, list[ChatRequest]] = {"needed": [], "not needed": [], "after the result": [], "follow-up": []}
    for tools, needed, others, (arguments, result, answer, follow_up) in CASES:
        for kind, questions in (("needed", needed), ("not needed", others)):
            found[kind] += [ChatRequest(messages=[Message(role="user", content=q)], tools=tools) for q in questions]
        call = ToolCall(id="1", name=tools[0].name, arguments=json.dumps(arguments))
        messages = [
            Message(role="user", content=needed[0]),
            Message(role="assistant", content="", tool_calls=[call]),
            Message(role="tool", content=result, tool_call_id="1"),
        ]
        found["after the result"].append(ChatRequest(messages=messages, tools=tools))
        later = [Message(role="assistant", content=answer), Message(role="user", content=follow_up)]
        found["follow-up"].append(ChatRequest(messages=messages + later, tools=tools))
    return found


@torch.inference_mode()
def measure(source: str) -> None:
    folder = find_checkpoint(source).folder
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompter = InputProcessor(PromptOptions(checkpoint=str(folder)))
    marker = prompter.tokenize(TokenizeRequest(prompt="<tool_call", add_special_tokens=False))
    for kind, asked in requests().items():
        num_calls, chance = 0, 0.0
        for request in asked:
            token_ids = prompter.tokenize(TokenizeRequest(prompt=request)) + marker[:-1]
            chances = model(torch.tensor([token_ids]), logits_to_keep=len(marker)).logits[0].softmax(-1)
            num_calls += chances.argmax(-1).tolist() == marker
            chance += float(chances[range(len(marker)), marker].prod()) / len(asked)
        print(f"{source}, {kind}: {num_calls} of {len(asked)} at temperature 0, {chance:.0%} at 1", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    for source in parser.parse_args().models:
        measure(source)


if __name__ == "__main__":
    main()
