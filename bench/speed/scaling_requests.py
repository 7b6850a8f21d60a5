"""Requests to `temper serve` of a given size, through each API, for scaling.py.

The model is tiny, so the time is that of parsing, templates, grammars and sampling.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.error import HTTPError

from http_load import Server

Body = dict[str, object]
TEMPLATE = (
    "{{ if .Suffix }}{{ .Prompt }}|{{ .Suffix }}|{{ else }}{{ range .Tools }}"
    "{{ .Function.Name }}{{ end }}{{ range .Messages }}{{ .Role }}:"
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ range .ToolCalls }}"
    '<call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</call>'
    "{{ end }}</s>{{ end }}assistant:{{ end }}"
)
MAX_TOKENS = 16


def make_schema(property_count: int) -> Body:
    kinds = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"enum": ["a", "b"]}]
    properties = {f"p{index}": kinds[index % 3] for index in range(property_count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


@dataclass(frozen=True)
class Api:
    """How one route spells each feature."""

    path: str
    messages_key: str
    limit: Callable[[int], Body]
    schema: Callable[[Body], Body]
    tool: Callable[[str, Body], Body]
    required_call: object


def make_function_tool(name: str, schema: Body) -> Body:
    return {"type": "function", "function": {"name": name, "parameters": schema}}


OLLAMA = Api(
    "/api/chat",
    "messages",
    lambda count: {"stream": False, "options": {"num_predict": count, "temperature": 0}},
    lambda schema: {"format": schema},
    make_function_tool,
    "required",
)
OPENAI = Api(
    "/v1/chat/completions",
    "messages",
    lambda count: {"max_tokens": count, "temperature": 0},
    lambda schema: {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    },
    make_function_tool,
    "required",
)
RESPONSES = Api(
    "/v1/responses",
    "input",
    lambda count: {"max_output_tokens": count, "temperature": 0},
    lambda schema: {"text": {"format": {"type": "json_schema", "name": "s", "schema": schema}}},
    lambda name, schema: {"type": "function", "name": name, "parameters": schema},
    "required",
)
ANTHROPIC = Api(
    "/v1/messages",
    "messages",
    lambda count: {"max_tokens": count, "temperature": 0},
    lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    lambda name, schema: {"name": name, "input_schema": schema},
    {"type": "any"},
)
APIS = [OLLAMA, OPENAI, RESPONSES, ANTHROPIC]


def time_request(server: Server, path: str, body: Body) -> float:
    start = time.perf_counter()
    try:
        with server.request(path, body) as response:
            json.load(response)
    except HTTPError as error:
        sys.exit(f"{path} returned status {error.code}: {error.read().decode()}")
    return time.perf_counter() - start


def time_chat(server: Server, api: Api, fields: Body, token_count: int = MAX_TOKENS) -> float:
    messages = [{"role": "user", "content": server.text(4)}]
    body = {api.messages_key: messages} | api.limit(token_count) | fields
    return time_request(server, api.path, body)


def time_schema(api: Api, server: Server, property_count: int) -> float:
    # A property of its own keeps each API from reusing the grammar of another.
    schema = make_schema(property_count + APIS.index(api))
    return time_chat(server, api, api.schema(schema))


def time_tools(api: Api, server: Server, tool_count: int) -> float:
    names = [f"{APIS.index(api)}t{index}" for index in range(tool_count)]
    tools = [api.tool(name, make_schema(2 + index % 5)) for index, name in enumerate(names)]
    return time_chat(server, api, {"tools": tools, "tool_choice": api.required_call})


def time_history(api: Api, server: Server, turn_count: int) -> float:
    messages = []
    for _ in range(turn_count):
        thought = f"<think>{server.text(4)}</think>"
        messages.append({"role": "assistant", "content": thought + server.text(2)})
        messages.append({"role": "user", "content": server.text(2)})
    return time_chat(server, api, {api.messages_key: messages[1:]})


def time_logprobs(api: Api, server: Server, token_count: int) -> float:
    # The schema keeps the reply from ending early.
    schema: Body = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
    fields = {"logprobs": True, "top_logprobs": 20} | api.schema(schema)
    return time_chat(server, api, fields, token_count)


def time_choices(server: Server, choice_count: int) -> float:
    return time_chat(server, OPENAI, {"n": choice_count})


def time_logit_bias(server: Server, entry_count: int) -> float:
    return time_chat(server, OPENAI, {"logit_bias": dict.fromkeys(range(3, entry_count + 3), 1)})


def time_suffix(server: Server, word_count: int) -> float:
    body: Body = {"prompt": server.text(4), "suffix": server.text(word_count)}
    return time_request(server, "/api/generate", body | OLLAMA.limit(MAX_TOKENS))
