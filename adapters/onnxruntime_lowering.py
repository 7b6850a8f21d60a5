"""Writes a request's graph in ONNX's text format."""

import math
from collections.abc import Callable, Sequence

from protocol import AdapterLimitError, Json

HEADER = '<ir_version: 11, opset_import: ["" : 23]>'
# The name in the text format, and the number in TensorProto.DataType.
TYPES = {
    "f32": ("float", 1),
    "f16": ("float16", 10),
    "bf16": ("bfloat16", 16),
    "f8_e4m3": ("float8e4m3fn", 17),
    "f8_e5m2": ("float8e5m2", 19),
    "i32": ("int32", 6),
    "bool": ("bool", 9),
}
INT64, DOUBLE = 7, 11

# Ops that are one ONNX operator without attributes.
DIRECT_OPS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "less": "Less",
    "where": "Where",
    "relu": "Relu",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "dot": "MatMul",
}
REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}
# These only move values, so they take every type but FP8 as it is.
COPYING_OPS = {"permute", "slice", "reshape", "concat", "take_along_axis", "gather"}
# These compute in f32, since they are several operators and must round only once.
COMPOSITE_OPS = {"silu", "gelu_erf", "rsqrt", "dense_attention", "indexed_linear"}
REAL_OPS = {"div", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "mean"}


class ModelWriter:
    """The request's seed selects what is constant and what is decomposed, since the optimizer
    matches other patterns in each form."""

    def __init__(self, request: Json, has_bf16_kernels: bool) -> None:
        self.nodes: list[Json] = request["nodes"]
        self.has_bf16_kernels = has_bf16_kernels
        self.max_constant_rank = (-1, 1, 8)[request["seed"] % 3]
        self.is_decomposed = request["seed"] // 3 % 2 == 1
        self.statements: list[tuple[str, str]] = []
        # Names by type and value. Initializers load faster than Constant nodes.
        self.constants: dict[tuple[str, str], str] = {}

    def emit(self, operator: str, *operands: str) -> str:
        name = f"t{len(self.statements)}"
        self.statements.append((name, f"{operator}({', '.join(operands)})"))
        return name

    def emit_constant(self, type_text: str, value_text: str) -> str:
        return self.constants.setdefault((type_text, value_text), f"c{len(self.constants)}")

    def emit_integers(self, values: Sequence[int]) -> str:
        return self.emit_constant(f"int64[{len(values)}]", ", ".join(map(str, values)))

    def emit_scalar(self, value: float, type_name: str = "float") -> str:
        return self.emit_constant(type_name, repr(value))

    def emit_cast(self, value: str, source_type: str, target_type: str) -> str:
        if source_type == target_type:
            return value
        saturation = ", saturate = 0" if target_type.startswith("f8") else ""
        return self.emit(f"Cast<to = {TYPES[target_type][1]}{saturation}>", value)

    def emit_reshape(self, value: str, shape: Sequence[int]) -> str:
        attribute = "<allowzero = 1>" if 0 in shape else ""
        return self.emit(f"Reshape{attribute}", value, self.emit_integers(shape))

    def emit_expand(self, value: str, shape: Sequence[int]) -> str:
        return self.emit("Expand", value, self.emit_integers(shape))

    def emit_slice(self, value: str, start: int, stop: int, step: int = 1) -> str:
        """Slices the last axis."""
        return self.emit(
            "Slice", value, *(self.emit_integers([n]) for n in (start, stop, -1, step))
        )

    def get_shapes(self, node: Json) -> list[list[int]]:
        return [self.nodes[source]["shape"] for source in node["in"]]

    def lower_cast(self, node: Json, value: str) -> str:
        source_type = self.nodes[node["in"][0]]["type"]
        if source_type == node["type"]:
            return self.emit("Identity", value)
        if node["type"] != "i32" or source_type == "bool":
            return self.emit_cast(value, source_type, node["type"])
        # ONNX leaves the conversion of NaN and of values out of range undefined.
        value = self.emit(f"Cast<to = {DOUBLE}>", value)
        zero, lowest, highest = (self.emit_scalar(n, "double") for n in (0, -(2**31), 2**31 - 1))
        value = self.emit("Where", self.emit("IsNaN", value), zero, value)
        return self.emit_cast(self.emit("Clip", value, lowest, highest), "f64", "i32")

    def lower_permute(self, node: Json, value: str) -> str:
        return self.emit(f"Transpose<perm = {node['axes']}>" if node["axes"] else "Identity", value)

    def lower_slice(self, node: Json, value: str) -> str:
        if not node["shape"]:
            return self.emit("Identity", value)
        stops = [start + size for start, size in zip(node["start"], node["shape"], strict=True)]
        return self.emit("Slice", value, *map(self.emit_integers, (node["start"], stops)))

    def lower_reshape(self, node: Json, value: str) -> str:
        return self.emit_reshape(value, node["shape"])

    def lower_rsqrt(self, _: Json, value: str) -> str:
        return self.emit("Reciprocal", self.emit("Sqrt", value))

    def lower_silu(self, _: Json, value: str) -> str:
        return self.emit("Mul", value, self.emit("Sigmoid", value))

    def lower_gelu_tanh(self, _: Json, value: str) -> str:
        return self.emit('Gelu<approximate = "tanh">', value)

    def lower_gelu_erf(self, _: Json, value: str) -> str:
        if not self.is_decomposed:
            return self.emit("Gelu", value)
        erf = self.emit("Erf", self.emit("Div", value, self.emit_scalar(math.sqrt(2))))
        half = self.emit("Mul", value, self.emit_scalar(0.5))
        return self.emit("Mul", half, self.emit("Add", erf, self.emit_scalar(1.0)))

    def lower_reduction(self, node: Json, value: str) -> str:
        if not node["axes"]:
            return self.emit("Identity", value)
        if node["op"] == "mean" and 0 in (self.get_shapes(node)[0][axis] for axis in node["axes"]):
            raise AdapterLimitError("ONNX leaves the mean of no elements undefined")
        axes = self.emit_integers(node["axes"])
        if (node["op"], node["type"]) != ("sum", "i32"):
            return self.emit(REDUCTIONS[node["op"]], value, axes)
        # ONNX leaves an overflow of the sum undefined, but a narrowing Cast wraps.
        total = self.emit("ReduceSum", self.emit(f"Cast<to = {INT64}>", value), axes)
        return self.emit_cast(total, "i64", "i32")

    def lower_cumsum(self, node: Json, value: str) -> str:
        return self.emit("CumSum", value, self.emit_scalar(node["axis"], "int64"))

    def lower_concat(self, node: Json, *values: str) -> str:
        return self.emit(f"Concat<axis = {node['axis']}>", *values)

    def lower_top_k(self, node: Json, value: str) -> str:
        if node["k"] == 0:
            raise AdapterLimitError("ONNX requires a positive k")
        indices = self.emit("TopK", value, self.emit_integers([node["k"]]))
        self.statements[-1] = (f"{indices}_values, {indices}", self.statements[-1][1])
        return self.emit_cast(indices, "i64", "i32")

    def lower_take_along_axis(self, node: Json, value: str, indices: str) -> str:
        axis, (value_shape, index_shape) = node["axis"], self.get_shapes(node)
        shape = list(node["shape"])
        indices = indices if index_shape == shape else self.emit_expand(indices, shape)
        shape[axis] = value_shape[axis]
        value = value if value_shape == shape else self.emit_expand(value, shape)
        return self.emit(f"GatherElements<axis = {axis}>", value, indices)

    def emit_normalization(self, node: Json, value: str, weight: str) -> str:
        squares = self.emit("Pow", value, self.emit_scalar(2.0))
        mean = self.emit("ReduceMean", squares, self.emit_integers([-1]))
        root = self.emit("Sqrt", self.emit("Add", mean, self.emit_scalar(node["epsilon"])))
        return self.emit("Mul", self.emit("Div", value, root), weight)

    def lower_rms_norm(self, node: Json, value: str, weight: str) -> str:
        if self.is_decomposed:
            return self.emit_normalization(node, value, weight)
        return self.emit(f"RMSNormalization<epsilon = {node['epsilon']:e}>", value, weight)

    def lower_layer_norm(self, node: Json, value: str, weight: str, bias: str) -> str:
        if not self.is_decomposed:
            operator = f"LayerNormalization<epsilon = {node['epsilon']:e}>"
            return self.emit(operator, value, weight, bias)
        mean = self.emit("ReduceMean", value, self.emit_integers([-1]))
        normalized = self.emit_normalization(node, self.emit("Sub", value, mean), weight)
        return self.emit("Add", normalized, bias)

    def lower_rope(self, node: Json, value: str, cos_sin: str) -> str:
        (token_count, head_count, head_dim), (_, pair_count, _) = self.get_shapes(node)
        if pair_count == 0 or head_count == 0:
            return self.emit("Identity", value)
        even_dim = head_dim // 2 * 2  # RotaryEmbedding takes no odd head.
        cos, sin = (
            self.emit_reshape(self.emit_slice(cos_sin, n, n + 1), [1, token_count, pair_count])
            for n in (0, 1)
        )
        operator = (
            f"RotaryEmbedding<interleaved = {int(node['pairing'] == 'adjacent')}, "
            f"num_heads = {head_count}, rotary_embedding_dim = {2 * pair_count}>"
        )
        heads = value if even_dim == head_dim else self.emit_slice(value, 0, even_dim)
        rows = self.emit_reshape(heads, [1, token_count, head_count * even_dim])
        rotated = self.emit(operator, rows, cos, sin)
        rotated = self.emit_reshape(rotated, [token_count, head_count, even_dim])
        if even_dim == head_dim:
            return rotated
        return self.emit("Concat<axis = -1>", rotated, self.emit_slice(value, even_dim, head_dim))

    def lower_gather(self, _: Json, table: str, ids: str) -> str:
        return self.emit("Gather", table, ids)

    def lower_linear(self, node: Json, value: str, weights: str) -> str:
        if len(node["shape"]) == 2 and not self.is_decomposed:
            return self.emit("Gemm<transB = 1>", value, weights)
        return self.emit("MatMul", value, self.emit("Transpose<perm = [1, 0]>", weights))

    def lower_indexed_linear(self, node: Json, value: str, weights: str, ids: str) -> str:
        token_count, *counts, width = self.get_shapes(node)[0]
        columns = self.emit_reshape(value, [token_count, *(counts or [1]), width, 1])
        product = self.emit("MatMul", self.emit("Gather", weights, ids), columns)
        return self.emit_reshape(product, node["shape"])

    def lower_dense_attention(self, node: Json, *operands: str) -> str:
        if len(operands) == 5 or node["scale"] <= 0:
            raise AdapterLimitError("ONNX's Attention has no sinks, and only a positive scale")
        shapes = [[1, *shape] if len(shape) == 2 else shape for shape in self.get_shapes(node)[:3]]
        shapes += [[*shapes[0][:-1], shapes[1][-2]]]
        batch = shapes[0][:-3]
        inputs = [
            self.emit_reshape(
                self.emit_expand(value, [*batch, *shape[-3:]]), [math.prod(batch), *shape[-3:]]
            )
            for value, shape in zip(operands, shapes, strict=False)
        ]
        operator = f"Attention<scale = {node['scale']:e}, softcap = {node.get('softcap', 0):e}>"
        return self.emit_reshape(self.emit(operator, *inputs), node["shape"])

    def select_compute_type(self, op: str, type_name: str) -> str:
        """Returns the type in which `op` computes on operands of `type_name`."""
        if type_name.startswith("f8") or op in COMPOSITE_OPS:
            return "f32"
        if op in COPYING_OPS:
            return type_name
        if type_name in ("i32", "bool"):
            return "f32" if op in REAL_OPS else "i32"
        return "f32" if type_name == "bf16" and not self.has_bf16_kernels else type_name

    def lower_node(self, node: Json) -> str:
        op = node["op"]
        if op == "cast":
            return self.lower_cast(node, f"v{node['in'][0]}")
        types = [self.nodes[source]["type"] for source in node["in"]]
        compute_type = self.select_compute_type(op, types[1 if op == "where" else 0])
        # Conditions, masks and indices keep their types.
        kept = {"where": 0, "take_along_axis": 1, "gather": 1, "indexed_linear": 2}.get(op)
        if op == "dense_attention" and types[3:4] == ["bool"]:
            kept = 3
        operands = [
            self.emit_cast(f"v{source}", type_name, type_name if position == kept else compute_type)
            for position, (source, type_name) in enumerate(zip(node["in"], types, strict=True))
        ]
        if op in DIRECT_OPS:
            value = self.emit(DIRECT_OPS[op], *operands)
        else:
            name = "reduction" if op in REDUCTIONS else op
            lower: Callable[..., str] = getattr(self, f"lower_{name}")
            value = lower(node, *operands)
        return (
            value if op in ("less", "top_k") else self.emit_cast(value, compute_type, node["type"])
        )

    def format_model(self) -> str:
        """Returns the model. The leaves that are not among its inputs must become initializers."""
        inputs, outputs = [], []
        first_operands = {node["in"][0] for node in self.nodes if node["in"]}
        for index, node in enumerate(self.nodes):
            declaration = f"{TYPES[node['type']][0]}{node['shape'] or ''} v{index}"
            if node["in"]:
                # Every lowering ends with the statement that computes its result.
                self.lower_node(node)
                self.statements[-1] = (f"v{index}", self.statements[-1][1])
                outputs += [declaration] if node.get("output") else []
            elif node["op"] != "weights" and (
                index in first_operands or len(node["shape"]) > self.max_constant_rank
            ):
                inputs.append(declaration)
        body = "".join(f"  {name} = {call}\n" for name, call in self.statements)
        constants = ", ".join(
            f"{type_text} {name} = {{{value_text}}}"
            for (type_text, value_text), name in self.constants.items()
        )
        signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
        return f"{HEADER}\nmodel {signature}\n<{constants}>\n{{\n{body}}}\n"


OPS = [
    "weights",
    *DIRECT_OPS,
    *REDUCTIONS,
    *(
        name.removeprefix("lower_")
        for name in vars(ModelWriter)
        if name.startswith("lower_") and name not in ("lower_node", "lower_reduction")
    ),
]
