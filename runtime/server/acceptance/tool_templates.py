"""Minimal chat templates with the markup of each family's tool calls, for random weights."""

import struct


def make_jinja_template(calls: str, generation_prompt: str = "") -> str:
    """`calls` writes the calls of the message `m`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.name }}:"
        "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant :" + generation_prompt + "{% endif %}"
    )


def repeat_for_calls(text: str) -> str:
    return "{% for c in m.tool_calls %}" + text + "{% endfor %}"


HERMES_CALLS = repeat_for_calls("<tool_call>\n{{ c.function | tojson }}\n</tool_call>\n")
JINJA_TEMPLATES = {
    "hermes": make_jinja_template(HERMES_CALLS),
    "llama": make_jinja_template(
        '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
        '"parameters": {{ f.arguments | tojson }}}'
    ),
    "mistral": make_jinja_template(
        "[TOOL_CALLS]["
        + repeat_for_calls('{{ c.function | tojson }}{{ "]" if loop.last else ", " }}')
    ),
    "mistral-small": make_jinja_template(
        repeat_for_calls(
            "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
            "{{ c.function.arguments | tojson }}"
        )
    ),
    "qwen-coder": make_jinja_template(
        repeat_for_calls(
            "<tool_call>\n<function={{ c.function.name }}>\n"
            "{% for key, value in c.function.arguments | items %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>"
        )
    ),
    "harmony": (
        "{{ tools | tojson }}{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}"
        "<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
# The prompt ends inside a thought.
THINKING_TEMPLATE = make_jinja_template(HERMES_CALLS, "<think>")

# For make_echo_weights(). After a user's message the prompt ends with the start of a call, so the
# model calls a tool without tool_choice.
EAGER_GO_TEMPLATE = (
    "{{ .Tools }}{{ $role := 0 }}{{ range .Messages }}{{ $role = .Role }}{{ .Role }}:{{ .Content }}"
    "{{ range .ToolCalls }}<{{ .Function.Name }}>{{ .Function.Arguments }}{{ end }}</s>{{ end }}"
    '{{ if eq $role "user" }}assistant:<{{ else if eq $role "tool" }}assistant:!{{ end }}'
)


def make_echo_weights(weights: bytes) -> bytes:
    """Returns the tiny Gemma `weights`, changed so that greedy sampling repeats the last token."""
    # With a large epsilon the layers add nothing, and the tied embeddings determine the logits.
    key = b"layer_norm_rms_epsilon"
    start = weights.index(key) + len(key) + 4
    return weights[:start] + struct.pack("<f", 1e4) + weights[start + 4 :]


def replace_jinja_template(weights: bytes, source: str) -> bytes:
    """Returns the GGUF file `weights` with another tokenizer.chat_template."""
    key = b"tokenizer.chat_template"
    start = weights.index(key) + len(key) + 4
    size = int.from_bytes(weights[start : start + 8], "little")
    # A comment keeps the tensors aligned.
    text = b"{#" + b" " * ((size - len(source.encode()) - 4) % 64) + b"#}" + source.encode()
    return weights[:start] + struct.pack("<Q", len(text)) + text + weights[start + 8 + size :]
