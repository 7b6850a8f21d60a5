"""Writes a request's graph as fused Triton kernels.

Each stored node has one kernel, whose programs compute one tile each. The kernel computes the tiles
of its operands in place, recursively, down to stored nodes. At first only leaves and outputs are
stored. A node that cannot be computed for the tile that its consumer needs becomes stored too.
"""

import math
import random
from typing import NamedTuple

from protocol import AdapterLimitError, Json
from triton_block import (
    DTYPES,
    ZERO,
    Index,
    Indices,
    KernelBody,
    expand_index,
    format_address,
    format_mask,
    get_block_shape,
    get_dimension,
    replace_index,
)

MIN_DOT_TILE = 16
# Compilation takes seconds beyond these.
MAX_BLOCK_SIZE = 1 << 14
MAX_FUSED_REDUCTION_LENGTH = 1 << 10
MAX_IEEE_DOT_TILE = 32
MAX_STATEMENT_COUNT = 200
MAX_NODE_COUNT = 400

# Format strings over operands of f32 or i32.
ELEMENTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "less": "{0} < {1}",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "relu": "tl.where({0} < 0, 0, {0})",
    **{op: f"tl.{op}({{0}})" for op in ("exp", "log", "sqrt", "rsqrt")},
    "tanh": "2 / (1 + tl.exp(-2 * {0})) - 1",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "silu": "{0} / (1 + tl.exp(-{0}))",
    "gelu_tanh": "{0} / (1 + tl.exp(-1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0})))",
    "gelu_erf": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
}
REDUCTIONS = ("sum", "mean", "max")
ROW_OPS = ("softmax", "rms_norm", "layer_norm", "cumsum")
OTHER_OPS = ("permute", "slice", "reshape", "cast", "concat", "gather", "take_along_axis", "dot")
OPS = ["weights", "state", "linear", *ELEMENTWISE, *REDUCTIONS, *ROW_OPS, *OTHER_OPS]


class Config(NamedTuple):
    tiles: tuple[int, ...] = (4, 64, 64)  # For the last three axes. 1 gives a scalar index.
    k_tile: int = 64
    num_warps: int = 4
    num_stages: int = 3


class Kernel(NamedTuple):
    node: int
    source: str
    buffers: list[int]  # The stored nodes that are its arguments.
    program_count: int
    precisions: list[str]  # Of its dots.


class MustStoreError(Exception):
    def __init__(self, node: int) -> None:
        self.node = node


def draw_config(seed: int) -> Config:
    """Seed 0, which is that of a handwritten case, gives Triton's default options."""
    if seed == 0:
        return Config()
    generator = random.Random(seed)
    m_tile, n_tile, k_tile = (generator.choice([16, 32, 64, 64, 128]) for _ in range(3))
    num_warps = max(generator.choice([1, 2, 4, 4, 8, 8, 16]), m_tile * n_tile // 2048)
    tiles = (generator.choice([1, 2, 4]), m_tile, n_tile)
    return Config(tiles, k_tile, num_warps, generator.randint(1, 5))


def expand_products(nodes: list[Json]) -> list[Json]:
    """Rewrites each `linear`, and each `dot` of a vector, as a `dot` of matrices of one type.

    A node that stands for one of `nodes` has that one's index as "id".
    """
    result: list[Json] = []
    new_indices: list[int] = []

    def add_node(op: str, source: int, **keys: object) -> int:
        operand = result[source]
        result.append(
            {"op": op, "in": [source], "type": operand["type"], "shape": operand["shape"]}
        )
        result[-1].update(keys)
        return len(result) - 1

    for index, node in enumerate(nodes):
        node = node | {"id": index, "in": [new_indices[source] for source in node["in"]]}
        if node["op"] in ("dot", "linear"):
            left, right = node["in"]
            if node["op"] == "linear":
                right = add_node("permute", right, axes=[1, 0], shape=result[right]["shape"][::-1])
            if result[right]["type"] != result[left]["type"]:
                right = add_node("cast", right, type=result[left]["type"])
            shape = node["shape"]
            if len(result[right]["shape"]) == 1:
                right, shape = (
                    add_node("reshape", right, shape=[*result[right]["shape"], 1]),
                    [*shape, 1],
                )
            if len(result[left]["shape"]) == 1:
                left = add_node("reshape", left, shape=[1, *result[left]["shape"]])
                shape = [*shape[:-1], 1, shape[-1]]
            precision = node.get("precision", "ieee") if result[left]["type"] == "f32" else "16-bit"
            dot = {"op": "dot", "in": [left, right], "type": "f32", "precision": precision}
            if shape == node["shape"]:
                node |= dot
            else:
                result.append(dot | {"shape": shape})
                node |= {"op": "reshape", "in": [len(result) - 1]}
        new_indices.append(len(result))
        result.append(node)
    return result


def round_up_to_power_of_two(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def get_whole_axes(node: Json) -> list[int]:
    """Returns the axes of its first input along which `node` needs every element."""
    if node["op"] in ROW_OPS:
        return [node.get("axis", len(node["shape"]) - 1)]
    return sorted(node["axes"]) if node["op"] in REDUCTIONS else []


def convert(value: str, source_type: str, target_type: str) -> str:
    if source_type == target_type:
        return value
    if source_type not in ("f32", "i32"):
        wide_type = "i32" if source_type == "bool" else "f32"
        return convert(f"({value}).to({DTYPES[wide_type]})", wide_type, target_type)
    if target_type == "bool":
        return f"({value}) != 0"
    if source_type == "i32":
        return convert(f"({value}).to(tl.float32)", "f32", target_type)
    if target_type == "i32" or target_type.startswith("f8"):
        return f"convert_to_{target_type}({value})"
    return f"({value}).to({DTYPES[target_type]})"


class KernelWriter:
    def __init__(self, nodes: list[Json], stored: set[int], config: Config) -> None:
        self.nodes, self.stored, self.config = nodes, stored, config
        self.body = KernelBody()
        self.buffers: set[int] = set()
        self.precisions: list[str] = []
        self.has_dot = any(node["op"] == "dot" for node in nodes)

    def get_padded_extent(self, shape: list[int], axis: int) -> int:
        is_matrix_axis = self.has_dot and axis >= len(shape) - 2
        return max(round_up_to_power_of_two(shape[axis]), MIN_DOT_TILE if is_matrix_axis else 1)

    def load(self, source: int, shape: list[int], coordinates: list[str], mask: str) -> str:
        if source not in self.stored:
            raise MustStoreError(source)
        self.buffers.add(source)
        type_name = self.nodes[source]["type"]
        options = f", {mask}, {'0.0' if 'f' in type_name else '0'}" if mask else ""
        value = f"tl.load({format_address(f'v{source}', shape, coordinates)}{options})"
        return self.body.assign(f"{value} != 0" if type_name == "bool" else value)

    def load_block(self, source: int, shape: list[int], indices: Indices) -> str:
        axes = range(len(shape))
        coordinates = [expand_index(indices, axis) for axis in axes]
        return self.load(source, shape, coordinates, format_mask(indices, shape, axes))

    def emit(self, node_index: int, indices: Indices) -> str:
        """Returns a variable that has the block `indices` of the node, in the node's type."""
        if node_index in self.stored:
            return self.load_block(node_index, self.nodes[node_index]["shape"], indices)
        if (node_index, indices) not in self.body.variables:
            if len(self.body.lines) > MAX_STATEMENT_COUNT:
                raise MustStoreError(node_index)
            self.body.variables[node_index, indices] = self.compute(node_index, indices)
        return self.body.variables[node_index, indices]

    def emit_operand(self, source: int, shape: list[int], indices: Indices, type_name: str) -> str:
        """Like emit(), for `source` broadcast to `shape` and converted to `type_name`."""
        source_shape = self.nodes[source]["shape"]
        skipped_count = len(shape) - len(source_shape)
        aligned = tuple(
            index
            if axis >= skipped_count and source_shape[axis - skipped_count] == shape[axis]
            else ZERO
            for axis, index in enumerate(indices)
        )
        value = self.emit(source, aligned[skipped_count:])
        value = self.body.assign(convert(value, self.nodes[source]["type"], type_name))
        return self.body.broadcast(value, aligned, indices)

    def compute(self, node_index: int, indices: Indices) -> str:
        node = self.nodes[node_index]
        op, source = node["op"], node["in"][0]
        source_type = self.nodes[source]["type"]
        if op == "reshape":
            return self.load_block(source, node["shape"], indices)
        if op == "permute":
            return self.compute_permute(node, indices)
        if op == "slice":
            return self.emit(source, tuple(map(self.body.shift_index, indices, node["start"])))
        if op == "cast":
            return self.emit_operand(source, node["shape"], indices, node["type"])
        if op == "dot":
            return self.compute_dot(node_index, indices)
        if op in ("gather", "take_along_axis"):
            return self.body.assign(
                convert(self.compute_lookup(node, indices), source_type, node["type"])
            )
        operand_type = source_type if op == "less" else node["type"]
        wide_type = "i32" if operand_type in ("i32", "bool") else "f32"
        if op in ELEMENTWISE:
            operands = [self.emit_operand(n, node["shape"], indices, wide_type) for n in node["in"]]
            value = ELEMENTWISE[op].format(*operands)
        elif op == "concat":
            value = self.compute_concat(node, indices, wide_type)
        elif op in REDUCTIONS:
            value = self.compute_reduction(node_index, indices, wide_type)
        else:
            value = self.compute_row_op(node_index, indices, wide_type)
        value = self.body.assign(value)
        return value if op == "less" else self.body.assign(convert(value, wide_type, node["type"]))

    def compute_permute(self, node: Json, indices: Indices) -> str:
        source_indices = tuple(indices[node["axes"].index(axis)] for axis in range(len(indices)))
        value = self.emit(node["in"][0], source_indices)
        order = [get_dimension(source_indices, a) for a in node["axes"] if source_indices[a].size]
        if order == sorted(order):
            return value
        return self.body.assign(f"tl.permute({value}, {tuple(order)})")

    def compute_concat(self, node: Json, indices: Indices, wide_type: str) -> str:
        axis, end, result = node["axis"], 0, ""
        for source in node["in"]:
            shape = self.nodes[source]["shape"]
            start, end = end, end + shape[axis]
            if indices[axis].high <= start or indices[axis].low >= end:
                continue
            shifted = replace_index(indices, axis, self.body.shift_index(indices[axis], -start))
            value = self.emit_operand(source, shape, shifted, wide_type)
            if result:
                value = f"tl.where({expand_index(indices, axis)} >= {start}, {value}, {result})"
            result = self.body.assign(value)
        return result

    def compute_lookup(self, node: Json, indices: Indices) -> str:
        (table, ids), axis, shape = node["in"], node.get("axis", 0), node["shape"]
        table_shape = self.nodes[table]["shape"]
        if node["op"] == "gather":
            rows = self.body.broadcast(self.emit(ids, indices[:1]), (indices[0], ZERO), indices)
        else:
            rows = self.emit_operand(ids, shape, indices, "i32")
        coordinates = [
            rows if other == axis else ZERO.text if extent == 1 else expand_index(indices, other)
            for other, extent in enumerate(table_shape)
        ]
        conditions = [f"({rows} >= 0) & ({rows} < {table_shape[axis]})"]
        conditions += filter(None, [format_mask(indices, shape, range(len(shape)))])
        return self.load(table, table_shape, coordinates, " & ".join(conditions))

    def fill_padding(self, value: str, mask: str, fill: str) -> str:
        return self.body.assign(f"tl.where({mask}, {value}, {fill})" if mask else value)

    def compute_reduction(self, node_index: int, indices: Indices, wide_type: str) -> str:
        node = self.nodes[node_index]
        shape, axes = self.nodes[node["in"][0]]["shape"], get_whole_axes(node)
        whole, reduced = indices, indices
        for axis in axes:
            whole = replace_index(
                whole, axis, self.body.make_range(self.get_padded_extent(shape, axis))
            )
            reduced = replace_index(reduced, axis, ZERO)
        length = math.prod(whole[axis].size for axis in axes)
        is_too_long = node_index not in self.stored and length > MAX_FUSED_REDUCTION_LENGTH
        if is_too_long or math.prod(get_block_shape(whole)) > MAX_BLOCK_SIZE:
            raise MustStoreError(node_index)

        def reduce(function: str, value: str, identity: str) -> str:
            value = self.fill_padding(value, format_mask(whole, shape, axes), identity)
            for axis in reversed(axes):
                value = self.body.assign(f"tl.{function}({value}, {get_dimension(whole, axis)})")
            return value

        x = self.emit_operand(node["in"][0], shape, whole, wide_type)
        if node["op"] != "max":
            value = reduce("sum", x, "0")
            value += f" / {math.prod(shape[axis] for axis in axes)}.0" * (node["op"] == "mean")
        elif wide_type == "i32":
            value = reduce("max", x, "-2147483647 - 1")
        else:  # tl.max ignores NaN.
            nans = reduce("sum", f"tl.where({x} != {x}, {x}, 0.0)", "0.0")
            value = f"""{reduce("max", x, "float('-inf')")} + {nans}"""
        return self.body.broadcast(self.body.assign(value), reduced, indices)

    def compute_row_op(self, node_index: int, indices: Indices, wide_type: str) -> str:
        node = self.nodes[node_index]
        shape, (axis,) = node["shape"], get_whole_axes(node)
        if not indices[axis].covers(shape[axis]):
            raise MustStoreError(node_index)
        x, *parameters = (self.emit_operand(n, shape, indices, wide_type) for n in node["in"])
        dimension, mask = get_dimension(indices, axis), format_mask(indices, shape, [axis])

        def reduce(function: str, value: str, identity: str = "0.0") -> str:
            value = f"tl.{function}({self.fill_padding(value, mask, identity)}, {dimension})"
            return self.body.assign(value + (f"[{':, ' * dimension}None]" if dimension else ""))

        if node["op"] == "cumsum":
            return f"tl.cumsum({x}, {dimension})"
        if node["op"] == "softmax":
            maximum = reduce("max", x, "float('-inf')")
            terms = self.body.assign(f"tl.exp({x} - {maximum})")
            return f"{terms} / {reduce('sum', terms)}"
        if node["op"] == "layer_norm":
            x = self.body.assign(f"{x} - tl.div_rn({reduce('sum', x)}, {shape[axis]}.0)")
        variance = f"{reduce('sum', f'{x} * {x}')} / {shape[axis]}.0"
        return f"{x} * tl.rsqrt({variance} + {node['epsilon']:.9e}) * {' + '.join(parameters)}"

    def compute_dot(self, node_index: int, indices: Indices) -> str:
        node = self.nodes[node_index]
        (left, right), precision = node["in"], node["precision"]
        block_shape = get_block_shape(indices)
        is_too_large = precision == "ieee" and math.prod(block_shape) > 4 * MAX_IEEE_DOT_TILE**2
        if (
            min(indices[-2].size, indices[-1].size) < MIN_DOT_TILE
            or len(block_shape) > 3
            or is_too_large
        ):
            raise MustStoreError(node_index)
        self.precisions.append(precision)
        left_shape = self.nodes[left]["shape"]
        (*batch, m, n), k = node["shape"], left_shape[-1]
        size = min(self.config.k_tile, self.get_padded_extent(left_shape, len(left_shape) - 1))
        size = min(size, MAX_IEEE_DOT_TILE) if precision == "ieee" else size
        # FP8 tensor cores accumulate in fewer bits than f32 has.
        type_name = "f16" if self.nodes[left]["type"].startswith("f8") else self.nodes[left]["type"]
        option = "" if precision == "16-bit" else f", input_precision={precision!r}"
        total = self.body.declare(f"tl.zeros({block_shape}, tl.float32)")
        with self.body.loop_over_tiles(size, -(-k // size)) as k_index:
            operands = []
            for source, shape, axis in (
                (left, [*batch, m, k], len(batch) + 1),
                (right, [*batch, k, n], len(batch)),
            ):
                block = replace_index(indices, axis, k_index)
                value = self.emit_operand(source, shape, block, type_name)
                mask = "" if source in self.stored else format_mask(block, shape, [axis])
                operands.append(self.fill_padding(value, mask, f"tl.zeros_like({value})"))
            self.body.append(f"{total} = tl.dot({', '.join(operands)}, {total}{option})")
        return total

    def select_tiles(self, node: Json) -> list[int]:
        """Returns the tile size for each axis of `node`, or 0 for a scalar index."""
        shape, source_shape = node["shape"], self.nodes[node["in"][0]]["shape"]
        whole_sizes = {a: self.get_padded_extent(source_shape, a) for a in get_whole_axes(node)}
        budget = MAX_BLOCK_SIZE // math.prod(whole_sizes.values())
        if budget == 0:
            raise AdapterLimitError(f"it reduces at most {MAX_BLOCK_SIZE} elements at once")
        sizes = [whole_sizes.get(a, 0) if node["op"] in ROW_OPS else 0 for a in range(len(shape))]
        has_ieee_dot = any(other.get("precision") == "ieee" for other in self.nodes)
        for axis, tile in zip(
            reversed(range(len(shape))), reversed(self.config.tiles), strict=False
        ):
            size = min(tile, self.get_padded_extent(shape, axis), budget)
            size = min(size, MAX_IEEE_DOT_TILE) if has_ieee_dot else size
            if axis not in whole_sizes and min(tile, budget) > 1:
                sizes[axis], budget = size, budget // size
        return sizes

    def write_kernel(self, node_index: int) -> Kernel:
        node = self.nodes[node_index]
        shape, program_count, index_list = node["shape"], 1, []
        for extent, size in zip(shape, self.select_tiles(node), strict=True):
            count = -(-extent // max(size, 1))
            tile = ZERO.text
            if count > 1:
                tile = self.body.assign(f"tl.program_id(0) // {program_count} % {count}")
            index_list.append(
                self.body.make_range(size, tile, count) if size else Index(tile, 0, 0, count)
            )
            program_count *= count
        indices, axes = tuple(index_list), range(len(shape))
        value = self.compute(node_index, indices) + ".to(tl.uint8)" * (node["type"] == "bool")
        address = format_address(f"v{node_index}", shape, [expand_index(indices, a) for a in axes])
        mask = format_mask(indices, shape, axes)
        self.body.append(f"tl.store({address}, {value}{', ' if mask else ''}{mask})")
        buffers = [*sorted(self.buffers), node_index]
        head = f"@triton.jit\ndef kernel_{node_index}({', '.join(f'v{n}' for n in buffers)}):"
        source = "\n".join([head, *self.body.lines, ""])
        return Kernel(node_index, source, buffers, program_count, self.precisions)


def write_kernels(nodes: list[Json], config: Config) -> list[Kernel]:
    """Returns the kernels of `nodes`, which come from expand_products(), in launch order."""
    if len(nodes) > MAX_NODE_COUNT:
        raise AdapterLimitError(f"it compiles at most {MAX_NODE_COUNT} nodes")
    stored = {index for index, node in enumerate(nodes) if node.get("output") or not node["in"]}
    while True:
        try:
            roots = [index for index in sorted(stored) if nodes[index]["in"]]
            return [KernelWriter(nodes, stored, config).write_kernel(root) for root in roots]
        except MustStoreError as error:
            assert error.node not in stored, "select_tiles() suits every op"
            stored.add(error.node)
