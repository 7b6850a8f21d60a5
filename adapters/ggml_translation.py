"""Expresses one node of a llama.cpp graph as a case, whose last node has the same values."""

import array
import json
import math
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ggml_binding import FLOAT_TYPES, TYPES
from protocol import AdapterLimitError, Json

# These map an op of ggml to Temper's.
UNARY = {
    op.upper(): op for op in ("silu", "gelu_erf", "relu", "exp", "log", "sqrt", "tanh", "sigmoid")
}
UNARY["GELU"] = "gelu_tanh"
GATED = {"SWIGLU": "silu", "GEGLU": "gelu_tanh", "GEGLU_ERF": "gelu_erf", "REGLU": "relu"}

# The sign of a zero result depends on the backend: the CPU omits SCALE's bias if it is 0, and
# REGLU's product if the gate is negative.
UNSIGNED_ZERO_OPS = ("SCALE", "CLAMP", "REGLU")

F16_ZERO, F16_MINUS_INFINITY = 0, 0xFC00
# Replaces -infinity in a softmax mask: ggml's contract leaves infinite inputs unspecified, so a
# replay would pass.
FINITE_MASK = -65504.0


class FileRange(NamedTuple):
    path: str
    offset: int
    size: int


class Node(NamedTuple):
    """A tensor of ggml."""

    name: str
    op: str
    type: str
    shape: list[int]  # Row-major, of rank 4.
    byte_count: int
    parameters: bytes
    sources: list[Any]  # A Node for each source, or None. Empty in a source.
    read_bytes: Callable[[], bytearray]

    def get_int(self, index: int) -> int:
        return int(struct.unpack_from("i", self.parameters, 4 * index)[0])

    def get_float(self, index: int) -> float:
        return float(struct.unpack_from("f", self.parameters, 4 * index)[0])

    def read_values(self) -> list[Any]:
        code = {"f32": "f", "f16": "e", "i32": "i", "i64": "q"}[self.type]
        return list(struct.unpack(f"{math.prod(self.shape)}{code}", self.read_bytes()))


def require(condition: object, what: str) -> None:
    if not condition:
        raise AdapterLimitError(f"it does not translate {what}")


class Translation:
    """The case for one node. A leaf's bytes are in the model's files, or are written to `path`."""

    def __init__(
        self, stored_tensors: Mapping[str, FileRange], path: Path, gpu_index: int | None = None
    ) -> None:
        self.stored_tensors, self.path, self.gpu_index = stored_tensors, path, gpu_index
        self.nodes: list[Json] = []
        self.leaves: list[Json] = []
        self.data = bytearray()
        self.rotation_error = 0.0
        # Maps the bytes of ggml's result to those of the case's last node.
        self.convert_output: Callable[[bytearray], bytes] = bytes

    def add_op(self, op: str, *inputs: str, **attributes: object) -> str:
        id = f"{op}_{len(self.nodes)}"
        self.nodes.append({"id": id, "op": op, **({"in": inputs} if inputs else {}), **attributes})
        return id

    def add_data(
        self, op: str, type: str, shape: list[int], data: bytes | bytearray | FileRange
    ) -> str:
        if not isinstance(data, FileRange):
            offset = len(self.data)
            self.data += data
            data = FileRange(str(self.path), offset, len(data))
        self.leaves.append({"node": len(self.nodes), **data._asdict()})
        return self.add_op(op, type=type, shape=shape)

    def add_values(self, type: str, values: Iterable[float], *shape: int) -> str:
        """`type` is f32 or i32."""
        return self.add_data("input", type, list(shape), array.array(type[0], values).tobytes())

    def add_leaf(self, tensor: Node, *shape: int, op: str = "input") -> str:
        """Weights are read from the file, so that their upload and repacking are checked too."""
        is_storable = (
            tensor.type in FLOAT_TYPES or op == "weights" or (op, tensor.type) == ("state", "q8_0")
        )
        require(tensor.type in TYPES and is_storable, f"an operand of type {tensor.type}")
        # The scheduler names its copy on another device BACKEND#NAME#INDEX.
        stored = self.stored_tensors.get(re.sub(r"^[^#]*#(.*)#\d+$", r"\1", tensor.name))
        is_stored = stored and stored.size == tensor.byte_count and tensor.op == "NONE"
        data = stored if stored and is_stored else tensor.read_bytes()
        return self.add_data(op, tensor.type, list(shape) or tensor.shape, data)

    def add_f32(self, tensor: Node, *shape: int) -> str:
        leaf = self.add_leaf(tensor, *shape)
        return leaf if tensor.type == "f32" else self.add_op("cast", leaf, type="f32")

    def add_scalar_op(self, op: str, x: str, scalar: float) -> str:
        return self.add_op(op, x, self.add_values("f32", [scalar], 1))

    def add_product(self, op: str, x: str, weights: Node, shape: list[int], *ids: str) -> str:
        if weights.type not in FLOAT_TYPES:
            x = self.add_op("cast", x, type="q8_activation")
        return self.add_op(op, x, self.add_leaf(weights, *shape, op="weights"), *ids)

    def to_json(self, threads: int) -> Json:
        self.path.write_bytes(self.data)
        if self.gpu_index is not None:
            for node in self.nodes:
                if node["op"] not in ("input", "permute", "slice"):
                    node["device"] = self.gpu_index
        rig = "cpu" if self.gpu_index is None else "auto"
        case = json.dumps({"format": 1, "rig": rig, "threads": threads, "nodes": self.nodes})
        return {"case": case, "leaves": self.leaves, "rotation_error": self.rotation_error}


def translate_binary(case: Translation, node: Node, left: Node, right: Node) -> None:
    extents = zip(left.shape, right.shape, strict=True)
    require(all(other in (1, extent) for extent, other in extents), "a tiled operand")
    case.add_op(node.op.lower(), case.add_f32(left), case.add_f32(right))


def translate_unary(case: Translation, node: Node, source: Node) -> None:
    x = case.add_f32(source)
    match node.op:
        case "SQR":
            case.add_op("mul", x, x)
        case "SCALE":
            case.add_scalar_op(
                "add", case.add_scalar_op("mul", x, node.get_float(0)), node.get_float(1)
            )
        case "CLAMP":
            case.add_scalar_op(
                "maximum", case.add_scalar_op("minimum", x, node.get_float(1)), node.get_float(0)
            )
        case "SUM_ROWS" | "MEAN":
            case.add_op("mean" if node.op == "MEAN" else "sum", x, axes=[3])
        case _:
            case.add_op(UNARY[node.op], x)


def translate_copy(case: Translation, node: Node, source: Node, _: Node | None) -> None:
    require(node.type in FLOAT_TYPES, f"a copy to {node.type}")
    case.add_op("cast", case.add_f32(source), type="f32")


def translate_concat(case: Translation, node: Node, left: Node, right: Node) -> None:
    case.add_op("concat", case.add_f32(left), case.add_f32(right), axis=3 - node.get_int(0))


def translate_gated(case: Translation, node: Node, first: Node, second: Node | None) -> None:
    gate = case.add_f32(first)
    if second:
        up = case.add_f32(second)
    else:
        *outer, width = node.shape
        starts = (width, 0) if node.get_int(1) else (0, width)
        gate, up = [
            case.add_op("slice", gate, start=[0, 0, 0, start], stop=[*outer, start + width])
            for start in starts
        ]
    if node.op != "SWIGLU_OAI":
        case.add_op("mul", case.add_op(GATED[node.op], gate), up)
        return
    alpha, limit = node.get_float(2), node.get_float(3)
    gate = case.add_scalar_op("minimum", gate, limit)
    gate = case.add_op("mul", gate, case.add_op("sigmoid", case.add_scalar_op("mul", gate, alpha)))
    up = case.add_scalar_op("maximum", case.add_scalar_op("minimum", up, limit), -limit)
    case.add_op("mul", gate, case.add_scalar_op("add", up, 1))


def translate_norm(case: Translation, node: Node, source: Node) -> None:
    width = node.shape[3]
    inputs = [case.add_f32(source), case.add_values("f32", [1] * width, width)]
    if node.op == "NORM":
        inputs.append(case.add_values("f32", [0] * width, width))
    case.add_op(
        "layer_norm" if node.op == "NORM" else "rms_norm", *inputs, epsilon=node.get_float(0)
    )


def add_gather(case: Translation, table: Node, ids: Iterable[int]) -> str:
    ids = list(ids)
    weights = case.add_leaf(table, math.prod(table.shape[:3]), table.shape[3], op="weights")
    return case.add_op("gather", weights, case.add_values("i32", ids, len(ids)))


def translate_get_rows(case: Translation, _: Node, table: Node, ids: Node) -> None:
    require(table.type != "i32", "a table of i32")
    # Each row of `ids` selects from its own matrix.
    id_count, row_count = ids.shape[3], table.shape[2]
    add_gather(
        case,
        table,
        (index // id_count * row_count + id for index, id in enumerate(ids.read_values())),
    )


def translate_add_id(case: Translation, _: Node, x: Node, biases: Node, ids: Node) -> None:
    rows = case.add_f32(x, math.prod(x.shape[:3]), x.shape[3])
    case.add_op("add", rows, add_gather(case, biases, ids.read_values()))


def translate_set_rows(
    case: Translation, node: Node, rows: Node, slots: Node, _: Node | None
) -> None:
    require(node.shape[:2] == [1, 1], "several caches at once")
    row_count, width = rows.shape[2:]
    cache = case.add_leaf(node, op="state")
    case.add_op(
        "cache_write",
        cache,
        case.add_f32(rows, row_count, 1, width),
        case.add_values("i32", slots.read_values(), row_count),
    )


def translate_matmul(case: Translation, _: Node, matrix: Node, rows: Node) -> None:
    if matrix.shape[:2] == [1, 1]:
        case.add_product("linear", case.add_f32(rows), matrix, matrix.shape[2:])
        return
    require(rows.shape[0] == 1, "a batch of rank 2")
    (batch, *matrix_shape), (head_count, row_count, width) = matrix.shape[1:], rows.shape[1:]
    group_size = head_count // batch
    if matrix.type in FLOAT_TYPES:
        left = case.add_op(
            "cast", case.add_f32(rows, batch, group_size, row_count, width), type=matrix.type
        )
        right = case.add_op(
            "permute", case.add_leaf(matrix, batch, 1, *matrix_shape), axes=[0, 1, 3, 2]
        )
        case.add_op("dot", left, right)
        return
    x = case.add_op("permute", case.add_f32(rows, *rows.shape[1:]), axes=[1, 0, 2])
    ids = case.add_values(
        "i32", [head // group_size for head in range(head_count)] * row_count, row_count, head_count
    )
    product = case.add_product("indexed_linear", x, matrix, matrix.shape[1:], ids)
    case.add_op("permute", product, axes=[1, 0, 2])


def translate_indexed_matmul(
    case: Translation, _: Node, experts: Node, rows: Node, ids: Node
) -> None:
    indices = ids.read_values()
    require(min(indices) >= 0 and rows.shape[2] in (1, ids.shape[3]), "skipped or tiled experts")
    x, chosen = case.add_f32(rows, *rows.shape[1:]), case.add_values("i32", indices, *ids.shape[2:])
    case.add_product("indexed_linear", x, experts, experts.shape[1:], chosen)


def translate_sort(case: Translation, node: Node, source: Node) -> None:
    """Compares the selected values, since ggml may order equal values in any way."""
    require(
        source.type == "f32" and (node.op == "TOP_K" or node.get_int(0) == 1), "an ascending sort"
    )
    x, values = case.add_f32(source), source.read_values()
    width, count = source.shape[3], node.shape[3]
    case.add_op("take_along_axis", x, case.add_op("top_k", x, k=count), axis=3)

    def select_values(data: bytearray) -> bytes:
        indices, selected = memoryview(data).cast("i"), array.array("f")
        for row in range(len(indices) // count):
            chosen = list(indices[row * count : (row + 1) * count])
            is_valid = len(set(chosen)) == count and min(chosen) >= 0 and max(chosen) < width
            row_values = [values[row * width + index] if is_valid else math.nan for index in chosen]
            # The result of TOP_K is in no particular order.
            selected.extend(sorted(row_values, reverse=True) if node.op == "TOP_K" else row_values)
        return selected.tobytes()

    case.convert_output = select_values


def translate_softmax(
    case: Translation, node: Node, scores: Node, mask: Node | None, sinks: Node | None
) -> None:
    require(node.get_float(1) == 0, "ALiBi")
    x = case.add_scalar_op("mul", case.add_f32(scores), node.get_float(0))
    batch, head_count, row_count, width = scores.shape
    if mask:
        require(mask.shape[:2] == [1, 1], "a mask for each head")
        values = (max(value, FINITE_MASK) for value in mask.read_values()[: row_count * width])
        x = case.add_op("add", x, case.add_values("f32", values, row_count, width))
    if sinks:
        column = [sink for sink in sinks.read_values() for _ in range(row_count)] * batch
        x = case.add_op(
            "concat", x, case.add_values("f32", column, batch, head_count, row_count, 1), axis=3
        )
    x = case.add_op("softmax", x)
    if sinks:
        case.add_op("slice", x, start=[0, 0, 0, 0], stop=scores.shape)


def compute_frequencies(node: Node, factors: list[float]) -> tuple[list[float], float]:
    """Returns each pair's angle per position, and the magnitude, with YaRN's corrections."""
    dimension_count, original_context = node.get_int(1), node.get_int(4)
    base, scale, extrapolation, magnitude, *betas = map(node.get_float, range(5, 11))
    frequencies = [
        base ** (-2 * pair / dimension_count) / factor for pair, factor in enumerate(factors)
    ]
    if extrapolation == 0:
        return [frequency * scale for frequency in frequencies], magnitude
    low, high = (
        dimension_count * math.log(original_context / (beta * math.tau)) / (2 * math.log(base))
        for beta in betas
    )
    if node.get_int(3) == 0:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dimension_count - 1)
    for pair in range(len(factors)):
        mix = extrapolation * (1 - min(1, max(0, (pair - low) / max(0.001, high - low))))
        frequencies[pair] *= scale * (1 - mix) + mix
    return frequencies, magnitude * (1 - 0.1 * math.log(scale))


def translate_rope(
    case: Translation, node: Node, x: Node, positions: Node, factors: Node | None
) -> None:
    pair_count, mode = node.get_int(1) // 2, node.get_int(2)
    require(
        mode in (0, 2) and node.get_int(15) == 0 and x.shape[0] == 1,
        f"RoPE of mode {mode} or with an offset",
    )
    frequencies, magnitude = compute_frequencies(
        node, factors.read_values()[:pair_count] if factors else [1.0] * pair_count
    )
    tokens = positions.read_values()
    angles = [position * frequency for position in tokens for frequency in frequencies]
    table = (magnitude * part(angle) for angle in angles for part in (math.cos, math.sin))
    inputs = (
        case.add_f32(x, *x.shape[1:]),
        case.add_values("f32", table, len(tokens), pair_count, 2),
    )
    case.add_op("rope", *inputs, pairing="halves" if mode == 2 else "adjacent")
    # The CPU reaches pair i by i products with a rounded ratio, and scaling adds under 32
    # roundings. A GPU's approximate pow and sine err more.
    is_on_gpu = case.gpu_index is not None
    roundings = max(
        frequency * (2 * pair + 32 + 128 * is_on_gpu) for pair, frequency in enumerate(frequencies)
    )
    case.rotation_error = max(tokens) * roundings * 2**-24 + (2**-11 if is_on_gpu else 2**-20)


def find_ranges(mask: Node, token_count: int) -> list[int] | None:
    """Returns (0, first, end) for each token, or None unless `mask` only selects such ranges."""
    entries, width = memoryview(mask.read_bytes()).cast("H"), mask.shape[3]
    ranges = []
    for token in range(token_count):
        row = list(entries[token * width : (token + 1) * width])
        count = row.count(F16_ZERO)
        first = row.index(F16_ZERO) if count else 0
        if any(row[first : first + count]) or count + row.count(F16_MINUS_INFINITY) < width:
            return None
        ranges += [0, first, first + count]
    return ranges


def translate_flash_attention(
    case: Translation,
    node: Node,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None,
    sinks: Node | None,
) -> None:
    require(node.get_float(1) == 0, "ALiBi")
    require(queries.shape[0] == 1 and (not mask or mask.shape[:2] == [1, 1]), "several sequences")
    _, head_count, token_count, _ = queries.shape
    attributes = {"scale": node.get_float(0), "softcap": node.get_float(2)}
    x = case.add_f32(queries, *queries.shape[1:])
    optional = [case.add_f32(sinks, head_count)] if sinks else []
    ranges = find_ranges(mask, token_count) if mask else [0, 0, keys.shape[2]] * token_count
    if ranges and (keys.type, keys.shape) == (values.type, values.shape):
        inputs = [case.add_op("permute", x, axes=[1, 0, 2])]
        inputs += [case.add_leaf(cache, op="state") for cache in (keys, values)]
        inputs += [
            case.add_values("i32", [0], 1, 1),
            case.add_values("i32", ranges, token_count, 3),
        ]
        case.add_op("attention", *inputs, *optional, **attributes)
        return
    require(keys.type == values.type, "keys and values of different types")
    shape = [token_count, keys.shape[2]]
    size = 2 * math.prod(shape)
    inputs = [x, *(case.add_leaf(cache, *cache.shape[1:]) for cache in (keys, values))]
    inputs.append(
        case.add_data("input", "f16", shape, mask.read_bytes()[:size] if mask else bytes(size))
    )
    case.add_op(
        "permute", case.add_op("dense_attention", *inputs, *optional, **attributes), axes=[1, 0, 2]
    )


# Each rule takes the case, the node, and the node's sources.
RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), translate_binary),
    **dict.fromkeys((*UNARY, "SQR", "SCALE", "CLAMP", "SUM_ROWS", "MEAN"), translate_unary),
    **dict.fromkeys(("CPY", "CONT", "DUP"), translate_copy),
    **dict.fromkeys((*GATED, "SWIGLU_OAI"), translate_gated),
    **dict.fromkeys(("NORM", "RMS_NORM"), translate_norm),
    **dict.fromkeys(("ARGSORT", "TOP_K"), translate_sort),
    "CONCAT": translate_concat,
    "GET_ROWS": translate_get_rows,
    "ADD_ID": translate_add_id,
    "SET_ROWS": translate_set_rows,
    "MUL_MAT": translate_matmul,
    "MUL_MAT_ID": translate_indexed_matmul,
    "SOFT_MAX": translate_softmax,
    "ROPE": translate_rope,
    "FLASH_ATTN_EXT": translate_flash_attention,
}


def clear_zero_signs(data: bytearray) -> bytes:
    return array.array("f", (value + 0.0 for value in memoryview(data).cast("f"))).tobytes()


def translate_node(case: Translation, node: Node) -> None:
    """Raises AdapterLimitError if no case has the values of `node`."""
    require(node.op in RULES, "this op")
    rule = RULES[node.op]
    source_count = rule.__code__.co_argcount - 2
    require(not any(node.sources[source_count:]), "its optional operands")
    rule(case, node, *node.sources[:source_count])
    if node.op in UNSIGNED_ZERO_OPS and node.type == "f32":
        case.add_scalar_op("add", case.nodes[-1]["id"], 0)
        case.convert_output = clear_zero_signs
    if node.type in ("f16", "bf16") and node.op != "SET_ROWS":
        case.add_op("cast", case.nodes[-1]["id"], type=node.type)
