"""Writes a request's calls as one C file."""

import itertools
import struct
from collections.abc import Iterator

from ggml_binding import CUSTOM_OPS, CUSTOM_OPS_SOURCE, SESSION_SOURCE, get_backend_names
from ggml_builder import Argument, Call, Graph, Tensor
from ggml_lowering import get_session_arguments, lower_graphs
from protocol import Json

DIGITS_PER_LINE = 80
MAX_COMMENTED_VALUE_COUNT = 16
MAX_INLINE_BYTES = 4096


def format_argument(argument: Argument) -> str:
    return f"t[{argument.tensor_index}]" if isinstance(argument, Tensor) else str(argument)


def format_string(text: str) -> str:
    escaped = (
        chr(byte) if chr(byte).isascii() and chr(byte).isalnum() else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'


def get_tensor_index(call: Call) -> int:
    return (
        call.result or next(argument for argument in call.arguments if isinstance(argument, Tensor))
    ).tensor_index


def format_statement(call: Call, in_loop: bool = False) -> str:
    """Returns `call` as C. With `in_loop`, `i` stands for the index of the call's tensor."""
    relative = (
        {get_tensor_index(call): "t[i]", get_tensor_index(call) - 1: "t[i - 1]"} if in_loop else {}
    )
    arguments = [
        relative.pop(argument.tensor_index, format_argument(argument))
        if isinstance(argument, Tensor)
        else format_argument(argument)
        for argument in call.arguments
    ]
    result = (
        f"{relative.get(call.result.tensor_index, format_argument(call.result))} = "
        if call.result
        else ""
    )
    return f"{result}{call.function}({', '.join(arguments)});"


def format_statements(calls: list[Call]) -> Iterator[str]:
    """Yields `calls` as C statements. A chain of equal calls becomes a loop."""

    def get_loop_key(entry: tuple[int, Call]) -> tuple[str, int]:
        return format_statement(entry[1], in_loop=True), get_tensor_index(entry[1]) - entry[0]

    for (body, _), group in itertools.groupby(enumerate(calls), get_loop_key):
        chain = [call for _, call in group]
        if len(chain) < 4:
            yield from map(format_statement, chain)
        else:
            first, last = get_tensor_index(chain[0]), get_tensor_index(chain[-1])
            yield f"for (int i = {first}; i <= {last}; ++i) {body}"


def format_fills(graph: Graph) -> Iterator[str]:
    for leaf, data, offset in graph.fills:
        if offset is not None and len(data) > MAX_INLINE_BYTES:
            yield f"load_bytes({format_argument(leaf)}, {offset});"
            continue
        digits = data.hex()
        starts = range(0, len(digits), DIGITS_PER_LINE)
        lines = "\n    ".join(f'"{digits[start : start + DIGITS_PER_LINE]}"' for start in starts)
        comment = ""
        if leaf.type in ("f32", "i32") and len(data) <= 4 * MAX_COMMENTED_VALUE_COUNT:
            values = struct.iter_unpack(f"<{leaf.type[0]}", data)
            comment = "  // " + ", ".join(f"{value:.9g}" for (value,) in values)
        yield f"set_bytes({format_argument(leaf)}, {lines});{comment}"


def format_number(text: str) -> str:
    return repr(float(text)).replace("inf", "INFINITY").replace("nan", "NAN")


def format_main_body(request: Json, graphs: list[Graph]) -> Iterator[str]:
    yield f"static struct ggml_tensor* t[{max(graph.tensor_count for graph in graphs)}];"
    yield "load_backends(argument_count > 1 ? arguments[1] : NULL);"
    yield "// The arguments are graph_size, GPUs, threads, and the names of the backends."
    yield "struct session* s = open_session({}, {}, {}, {});".format(
        *get_session_arguments(request, graphs), format_string(get_backend_names())
    )
    if request["reserve"]:
        yield "build_0(s, t);"
        yield "if (!ggml_backend_sched_reserve(s->scheduler, s->graph)) return 1;"
    check = request.get("check", {})
    for index, graph in enumerate(graphs):
        yield f"build_{index}(s, t);"
        yield from format_statements(graph.pins)
        yield "if (!ggml_backend_sched_alloc_graph(s->scheduler, s->graph)) return 1;"
        yield from format_fills(graph)
        yield "if (ggml_backend_sched_graph_compute(s->scheduler, s->graph) != 0) return 1;"
        if checked_tensor := graph.outputs.get(check.get("node")):
            limits = f"{format_number(check['lowest'])}, {format_number(check['highest'])}"
            tensor = format_argument(checked_tensor)
            is_activation = checked_tensor.type == "q8_activation"
            function = "is_activation_within" if is_activation else "is_within"
            yield f"if (!{function}({tensor}, {check['element']}, {limits})) return 1;"
    yield "close_session(s);"
    yield "return 0;"


def format_function(head: str, body: Iterator[str]) -> str:
    return f"\n{head} {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def format_reproducer(request: Json) -> str:
    graphs = lower_graphs(request["nodes"])
    builders = (
        format_function(
            f"static void build_{index}(struct session* s, struct ggml_tensor** t)",
            itertools.chain(
                [f"begin_graph(s, {graph.tensor_count});"], format_statements(graph.build)
            ),
        )
        for index, graph in enumerate(graphs)
    )
    head = "int main(int argument_count, char** arguments)"
    main = format_function(head, format_main_body(request, graphs))
    has_custom_op = any(call.function in CUSTOM_OPS for graph in graphs for call in graph.build)
    custom_ops = CUSTOM_OPS_SOURCE.read_text() if has_custom_op else ""
    return SESSION_SOURCE.read_text() + custom_ops + "".join(builders) + main
