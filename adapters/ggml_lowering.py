"""Lowers a request's nodes to ggml calls."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ggml_attention
from ggml_builder import Builder, Call, Graph, Tensor, get_extents, replace_axis
from protocol import AdapterLimitError, Json, TargetError

LEAVES = ("input", "weights", "state")
VIEWS = ("permute", "slice", "reshape")
# These map an op of Temper to ggml's.
UNARY = {op: op for op in ("silu", "gelu_erf", "relu", "exp", "log", "sqrt", "tanh", "sigmoid")}
UNARY["gelu_tanh"] = "gelu"
GATED = {"silu": "swiglu", "gelu_tanh": "geglu", "gelu_erf": "geglu_erf", "relu": "reglu"}
# ggml has no arithmetic on integers.
I32_OPS = {*LEAVES, *VIEWS, "cast", "concat", "take_along_axis"}


def get_host_values(nodes: list[Json], index: int) -> Sequence[Any] | None:
    """Returns the row-major values of an f32 or i32 leaf, or of a view of one; otherwise None."""
    node = nodes[index]
    if node["op"] in LEAVES:
        formats = {"f32": "f", "i32": "i"}
        return node["data"].cast(formats[node["type"]]) if node["type"] in formats else None
    values = get_host_values(nodes, node["in"][0]) if node["op"] in VIEWS else None
    if values is None or node["op"] == "reshape":
        return values
    source_shape = nodes[node["in"][0]]["shape"]
    axes = node.get("axes", range(len(source_shape)))
    starts = node.get("start", [0] * len(source_shape))
    offsets = [
        [(start + step) * math.prod(source_shape[axis + 1 :]) for step in range(extent)]
        for axis, start, extent in zip(axes, starts, node["shape"], strict=True)
    ]
    return [values[sum(parts)] for parts in itertools.product(*offsets)]


class Lowering(Builder):
    """Each lower_* method takes a node and the tensors of its inputs."""

    def __init__(self, nodes: list[Json]) -> None:
        super().__init__()
        self.nodes = nodes
        self.tensors: dict[int, Tensor] = {}
        self.use_counts = collections.Counter(source for node in nodes for source in node["in"])

    def require_host_values(self, node: Json, operand: int) -> Sequence[Any]:
        if (values := get_host_values(self.nodes, node["in"][operand])) is None:
            raise AdapterLimitError(f"input {operand} of {node['op']} must be a leaf or its view")
        return values

    def get_axis(self, node: Json, axis: int) -> int:
        """Converts an axis of the first input of `node` to ggml's numbering."""
        rank = len(self.nodes[node["in"][0]]["shape"])
        return rank - 1 - axis % rank

    def find_fusable_input(self, node: Json, *ops: str) -> Json | None:
        """Returns the first input of `node`, if it is an f32 node of `ops` and not an output."""
        source = self.nodes[node["in"][0]]
        is_fusable = source["op"] in ops and source["type"] == "f32" and "output" not in source
        return source if is_fusable else None

    def lower_leaf(self, node: Json, _: list[Tensor]) -> Tensor:
        return self.emit_leaf(
            node["type"], get_extents(node["shape"]), node["data"], node["offset"]
        )

    def lower_view(self, node: Json, inputs: list[Tensor]) -> Tensor:
        extents = get_extents(node["shape"])
        if node["op"] == "permute":
            sources = [self.get_axis(node, axis) for axis in reversed(node["axes"])]
            return self.emit_permute(inputs[0], (*sources, *range(len(sources), 4)))
        if node["op"] == "slice":
            return self.emit_slice(inputs[0], tuple(reversed(node["start"])), extents)
        return self.emit_reshape(inputs[0], *extents)

    def lower_cast(self, node: Json, inputs: list[Tensor]) -> Tensor:
        x, type = inputs[0], node["type"]
        if type == "q8_activation":
            return self.emit_tensor(
                "quantize_activations", type, x.extents, self.ensure_contiguous(x)
            )
        if type == "i32" and x.type != type:
            raise TargetError("unsupported", "ggml's cast to i32 is undefined out of range")
        if x.type == "i32" and type not in ("i32", "f32"):
            x = self.emit_cast(x, "f32")
        return self.emit_cast(x, type)

    def lower_binary(self, node: Json, inputs: list[Tensor]) -> Tensor:
        activation = self.find_fusable_input(node, *GATED) if node["op"] == "mul" else None
        if activation and inputs[0].extents == inputs[1].extents:
            gate, up = map(self.ensure_contiguous, (self.tensors[activation["in"][0]], inputs[1]))
            name = f"{GATED[activation['op']]}_split"
            if activation["op"] in ("relu", "gelu_tanh"):
                return self.emit_with_signed_zeros(name, gate, up, inputs[0])
            return self.emit_same_shape(name, gate, up)
        return self.emit_binary(node["op"], *inputs)

    def emit_with_signed_zeros(
        self, name: str, gate: Tensor, up: Tensor, unfused: Tensor
    ) -> Tensor:
        """Returns -name(gate, -up) + tanh(unfused * up) * 0. `unfused` is the activation of `gate`.

        ReGLU and GEGLU give +0 for a low gate, where a product has the sign of `up`, or is NaN.
        The tanh keeps an infinite product from becoming NaN.
        """
        minus_one, zero = (self.emit_constant("f32", [value]) for value in (-1, 0))
        negated = self.emit_same_shape(name, gate, self.emit_binary("mul", up, minus_one))
        bounded = self.emit_same_shape("tanh", self.emit_binary("mul", unfused, up))
        signed_zeros = self.emit_binary("mul", bounded, zero)
        return self.emit_binary("add", self.emit_binary("mul", negated, minus_one), signed_zeros)

    def lower_unary(self, node: Json, inputs: list[Tensor]) -> Tensor:
        x = self.ensure_type(inputs[0], "f32") if node["type"] == "bf16" else inputs[0]
        result = self.emit_same_shape(UNARY[node["op"]], self.ensure_contiguous_rows(x))
        return self.ensure_type(result, node["type"])

    def lower_softmax(self, node: Json, inputs: list[Tensor]) -> Tensor:
        # softmax(x * scale + mask) is one op of ggml.
        masked = self.find_fusable_input(node, "add")
        if masked and (scaled := self.find_fusable_input(masked, "mul")):
            x, factor, mask = (self.tensors[index] for index in (*scaled["in"], masked["in"][1]))
            scale = (
                get_host_values(self.nodes, scaled["in"][1]) if max(factor.extents) == 1 else None
            )
            fits = x.extents == inputs[0].extents and mask.extents[:2] == x.extents[:2]
            if scale and math.isfinite(scale[0]) and fits:
                x, mask = map(self.ensure_contiguous, (x, mask))
                return self.emit_same_shape("soft_max_ext", x, mask, scale[0], 0.0)
        x = self.ensure_contiguous(self.ensure_type(inputs[0], "f32"))
        return self.ensure_type(self.emit_same_shape("soft_max", x), node["type"])

    def lower_reduction(self, node: Json, inputs: list[Tensor]) -> Tensor:
        """ggml reduces rows, so other axes are first moved into the rows."""
        axes = sorted(self.get_axis(node, axis) for axis in node["axes"])
        x = self.ensure_type(inputs[0], "f32")
        width = math.prod(x.extents[axis] for axis in axes)
        if axes != [0] or node["op"] == "max":
            x = self.emit_permute(x, (*axes, *(axis for axis in range(4) if axis not in axes)))
            x = self.emit_reshape(x, width, math.prod(x.extents) // width)
        name = {"sum": "sum_rows", "mean": "mean", "max": "pool_1d"}[node["op"]]
        arguments = ("GGML_OP_POOL_MAX", width, width, 0) if name == "pool_1d" else ()
        extents = replace_axis(x.extents, 0, 1)
        result = self.emit_tensor(name, "f32", extents, self.ensure_contiguous_rows(x), *arguments)
        return self.emit_reshape(
            self.ensure_type(result, node["type"]), *get_extents(node["shape"])
        )

    def lower_cumsum(self, node: Json, inputs: list[Tensor]) -> Tensor:
        axis = self.get_axis(node, node["axis"])
        x = self.ensure_contiguous_rows(self.ensure_type(self.swap_axes(inputs[0], 0, axis), "f32"))
        return self.ensure_type(
            self.swap_axes(self.emit_same_shape("cumsum", x), 0, axis), node["type"]
        )

    def lower_concat(self, node: Json, inputs: list[Tensor]) -> Tensor:
        if len(inputs) == 1:
            return self.emit_same_shape("cont", inputs[0])
        return self.emit_concat(inputs, self.get_axis(node, node["axis"]))

    def lower_top_k(self, node: Json, inputs: list[Tensor]) -> Tensor:
        x = self.ensure_contiguous(self.ensure_type(inputs[0], "f32"))
        order = self.emit_tensor("argsort", "i32", x.extents, x, "GGML_SORT_ORDER_DESC")
        order = self.emit_same_shape("order_ties", order, x)
        return self.emit_slice(order, (), get_extents(node["shape"]))

    def lower_take_along_axis(self, node: Json, inputs: list[Tensor]) -> Tensor:
        """A ggml_get_rows of rows with one value, as llama.cpp selects the experts' weights."""
        (x, indices), extents = inputs, get_extents(node["shape"])
        axis = self.get_axis(node, node["axis"])
        width = x.extents[axis]
        if self.nodes[node["in"][1]]["op"] != "top_k":
            non_negative = (index % width for index in self.require_host_values(node, 1))
            indices = self.emit_constant("i32", non_negative, *indices.extents)
        x = self.swap_axes(self.emit_broadcast(x, replace_axis(extents, axis, width)), 0, axis)
        indices = self.swap_axes(self.emit_broadcast(indices, extents), 0, axis)
        row_count = math.prod(indices.extents[1:])
        taken = self.emit_get_rows(
            self.emit_reshape(x, 1, width, row_count),
            self.emit_reshape(indices, extents[axis], row_count),
        )
        taken = self.emit_reshape(self.ensure_type(taken, x.type), *indices.extents)
        return self.swap_axes(taken, 0, axis)

    def lower_dot(self, node: Json, inputs: list[Tensor]) -> Tensor:
        is_vector = len(self.nodes[node["in"][1]]["shape"]) == 1
        matrix = inputs[1] if is_vector else self.swap_axes(inputs[1], 0, 1)
        result, extents = self.emit_matmul(matrix, inputs[0]), get_extents(node["shape"])
        return result if result.extents == extents else self.emit_reshape(result, *extents)

    def lower_linear(self, node: Json, inputs: list[Tensor]) -> Tensor:
        x, weights, *ids = inputs
        # ggml_mul_mat takes floats, and quantizes them itself.
        if x.type == "q8_activation":
            x = self.emit_tensor("dequantize_activations", "f32", x.extents, x)
        if node["op"] == "linear":
            result = self.emit_matmul(weights, x)
        else:
            width, token_count = x.extents[0], ids[0].extents[1]
            row_count = math.prod(x.extents[1:]) // token_count
            x = self.emit_reshape(self.ensure_type(x, "f32"), width, row_count, token_count)
            extents, experts = get_extents(node["shape"]), self.ensure_contiguous_rows(ids[0])
            result = self.emit_tensor("mul_mat_id", "f32", extents, weights, x, experts)
            self.emit_call("require_f32_sums", result)
        if self.use_counts[node["in"][1]] == 1:
            self.emit_call("repack_weights", "s", result)
        return result

    def lower_gather(self, _: Json, inputs: list[Tensor]) -> Tensor:
        return self.emit_get_rows(*inputs)

    def lower_norm(self, node: Json, inputs: list[Tensor]) -> Tensor:
        name = "norm" if node["op"] == "layer_norm" else "rms_norm"
        result = self.emit_same_shape(
            name, self.ensure_contiguous(inputs[0]), float(node["epsilon"])
        )
        for step, parameter in zip(("mul", "add"), inputs[1:], strict=False):
            result = self.emit_binary(step, result, parameter)
        return result

    def lower_rope(self, node: Json, inputs: list[Tensor]) -> Tensor:
        return ggml_attention.emit_rope(self, node, inputs[0], self.require_host_values(node, 1))

    def lower_cache_write(self, node: Json, inputs: list[Tensor]) -> Tensor:
        slots = self.require_host_values(node, 2)
        return ggml_attention.emit_cache_write(self, inputs[0], inputs[1], slots)

    def lower_attention(self, node: Json, inputs: list[Tensor]) -> Tensor:
        if node["op"] == "dense_attention":
            return ggml_attention.emit_dense_attention(self, node, inputs)
        tables, ranges = self.require_host_values(node, 3), self.require_host_values(node, 4)
        return ggml_attention.emit_paged_attention(self, node, inputs, tables, ranges)

    def lower_node(self, index: int, is_last: bool) -> None:
        node = self.nodes[index]
        inputs = [self.tensors[source] for source in node["in"]]
        if node["op"] not in I32_OPS and inputs[0].type == "i32":
            raise TargetError("unsupported", "ggml has no arithmetic on i32")
        tensor = self.tensors[index] = RULES[node["op"]](self, node, inputs)
        if "device" in node and not tensor.strides:
            gpu = -1 if node["device"] == "cpu" else node["device"]
            self.graph.pins.append(Call("pin", ("s", tensor, gpu)))
        if is_output := "output" in node:
            tensor = self.graph.outputs[index] = self.materialize(tensor)
            self.emit_call("ggml_set_output", tensor)
        # Expand only as often as the node order requires: models expand long chains at once.
        if is_output or is_last or index not in self.nodes[index + 1]["in"]:
            self.emit_call("ggml_build_forward_expand", "s->graph", tensor)


RULES: dict[str, Callable[[Lowering, Json, list[Tensor]], Tensor]] = {
    **dict.fromkeys(LEAVES, Lowering.lower_leaf),
    **dict.fromkeys(VIEWS, Lowering.lower_view),
    **dict.fromkeys(("add", "sub", "mul", "div"), Lowering.lower_binary),
    **dict.fromkeys(UNARY, Lowering.lower_unary),
    **dict.fromkeys(("sum", "mean", "max"), Lowering.lower_reduction),
    **dict.fromkeys(("linear", "indexed_linear"), Lowering.lower_linear),
    **dict.fromkeys(("rms_norm", "layer_norm"), Lowering.lower_norm),
    **dict.fromkeys(("attention", "dense_attention"), Lowering.lower_attention),
    "cast": Lowering.lower_cast,
    "softmax": Lowering.lower_softmax,
    "cumsum": Lowering.lower_cumsum,
    "concat": Lowering.lower_concat,
    "top_k": Lowering.lower_top_k,
    "take_along_axis": Lowering.lower_take_along_axis,
    "dot": Lowering.lower_dot,
    "gather": Lowering.lower_gather,
    "rope": Lowering.lower_rope,
    "cache_write": Lowering.lower_cache_write,
}


def lower_graphs(nodes: list[Json]) -> list[Graph]:
    graphs = []
    for _, group in itertools.groupby(range(len(nodes)), lambda index: nodes[index]["graph"]):
        lowering, indices = Lowering(nodes), list(group)
        for index in indices:
            lowering.lower_node(index, is_last=index == indices[-1])
        graphs.append(lowering.graph)
    return graphs


def get_session_arguments(request: Json, graphs: list[Graph]) -> tuple[int, int, int]:
    """Returns the numbers for open_session(). 2 of the 16 backends are reserved for the host."""
    # Without `reserve`, the table gets spare capacity, so that its overflows mask no other bug.
    graph_size = request["reserve"] or max(graph.tensor_count for graph in graphs) * 9 // 8 + 1
    gpu_count = 0 if request["rig"] == "cpu" else min(len(request["cards"]) or 14, 14)
    return graph_size, gpu_count, request["threads"]
