"""Records ggml calls, which are then executed or written out as C.

An operand is copied only where ggml's op requires it, so that ggml's own strided paths get tested.
"""

import array
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ggml_binding import CUSTOM_OPS, get_byte_count, get_type_constant

AxisTuple = tuple[int, ...]  # One number for each of ggml's axes. The first varies fastest.


class Tensor(NamedTuple):
    tensor_index: int  # In the graph's array of tensors.
    type: str
    extents: AxisTuple
    strides: AxisTuple | None  # In values. None unless it is a view.


# A string is C: a constant, NULL, or a member of the session `s`.
Argument = Tensor | int | float | str


class Call(NamedTuple):
    function: str
    arguments: tuple[Argument, ...]
    result: Tensor | None = None


class Fill(NamedTuple):
    leaf: Tensor
    data: memoryview  # Writable bytes.
    offset: int | None  # In the request's tensor file. None for a constant of the adapter.


@dataclass
class Graph:
    tensor_count: int = 0
    build: list[Call] = field(default_factory=list)
    pins: list[Call] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)  # Applied after allocation.
    outputs: dict[int, Tensor] = field(default_factory=dict)  # By node index.


def pad_extents(*extents: int) -> AxisTuple:
    return (*extents, 1, 1, 1, 1)[:4]


def get_extents(shape: list[int]) -> AxisTuple:
    return pad_extents(*reversed(shape))


def get_strides(tensor: Tensor) -> AxisTuple:
    return tensor.strides or tuple(math.prod(tensor.extents[:axis]) for axis in range(4))


def replace_axis(values: AxisTuple, axis: int, value: int) -> AxisTuple:
    return (*values[:axis], value, *values[axis + 1 :])


class Builder:
    def __init__(self) -> None:
        self.graph = Graph()

    def emit_call(self, function: str, *arguments: Argument) -> None:
        self.graph.build.append(Call(function, arguments))

    def emit_tensor(
        self,
        name: str,
        type: str,
        extents: AxisTuple,
        *arguments: Argument,
        strides: AxisTuple | None = None,
    ) -> Tensor:
        tensor = Tensor(self.graph.tensor_count, type, extents, strides)
        self.graph.tensor_count += 1
        function = name if name in CUSTOM_OPS else f"ggml_{name}"
        self.graph.build.append(Call(function, ("s->context", *arguments), tensor))
        return tensor

    def emit_leaf(
        self, type: str, extents: AxisTuple, data: memoryview, offset: int | None = None
    ) -> Tensor:
        leaf = self.emit_tensor("new_tensor_4d", type, extents, get_type_constant(type), *extents)
        self.emit_call("ggml_set_input", leaf)
        self.graph.fills.append(Fill(leaf, data, offset))
        return leaf

    def emit_constant(self, type: str, values: Iterable[float], *extents: int) -> Tensor:
        """`type` is f32 or i32. Without `extents` the result is a vector."""
        data = array.array({"f32": "f", "i32": "i"}[type], values)
        return self.emit_leaf(
            type, pad_extents(*extents or [len(data)]), memoryview(data).cast("B")
        )

    def emit_same_shape(self, name: str, first: Tensor, *others: Argument) -> Tensor:
        return self.emit_tensor(name, first.type, first.extents, first, *others)

    def materialize(self, tensor: Tensor) -> Tensor:
        return self.emit_same_shape("cont", tensor) if tensor.strides else tensor

    def ensure_contiguous_rows(self, tensor: Tensor) -> Tensor:
        return tensor if not tensor.strides or tensor.strides[0] == 1 else self.materialize(tensor)

    def ensure_contiguous(self, tensor: Tensor) -> Tensor:
        is_dense = get_strides(tensor) == get_strides(tensor._replace(strides=None))
        return tensor if is_dense else self.materialize(tensor)

    def emit_cast(self, tensor: Tensor, type: str) -> Tensor:
        return self.emit_tensor("cast", type, tensor.extents, tensor, get_type_constant(type))

    def ensure_type(self, tensor: Tensor, type: str) -> Tensor:
        return tensor if tensor.type == type else self.emit_cast(tensor, type)

    def emit_broadcast(self, tensor: Tensor, extents: AxisTuple) -> Tensor:
        tensor = self.ensure_contiguous_rows(tensor)
        if tensor.extents == extents:
            return tensor
        return self.emit_tensor("repeat_4d", tensor.type, extents, tensor, *extents)

    def emit_reshape(self, tensor: Tensor, *extents: int) -> Tensor:
        extents = pad_extents(*extents)
        strides = get_strides(tensor._replace(extents=extents, strides=None))
        source = self.ensure_contiguous(tensor)
        return self.emit_tensor(
            "reshape_4d", tensor.type, extents, source, *extents, strides=strides
        )

    def emit_permute(self, tensor: Tensor, sources: AxisTuple) -> Tensor:
        """`sources` gives each result axis's source axis; ggml takes the inverse permutation."""
        extents = tuple(tensor.extents[axis] for axis in sources)
        strides = tuple(get_strides(tensor)[axis] for axis in sources)
        destinations = map(sources.index, range(4))
        return self.emit_tensor(
            "permute", tensor.type, extents, tensor, *destinations, strides=strides
        )

    def swap_axes(self, tensor: Tensor, first: int, second: int) -> Tensor:
        sources = replace_axis(replace_axis((0, 1, 2, 3), first, second), second, first)
        return tensor if first == second else self.emit_permute(tensor, sources)

    def emit_slice(self, tensor: Tensor, start: AxisTuple, extents: AxisTuple) -> Tensor:
        tensor = self.ensure_contiguous_rows(tensor)
        strides = get_strides(tensor)
        pitches = [get_byte_count(tensor.type, stride) for stride in strides]
        offset = sum(first * pitch for first, pitch in zip(start, pitches, strict=False))
        arguments = (*extents, *pitches[1:], offset)
        return self.emit_tensor(
            "view_4d", tensor.type, extents, tensor, *arguments, strides=strides
        )

    def emit_binary(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        """ggml broadcasts only the second operand."""
        extents = tuple(map(max, left.extents, right.extents))
        if left.extents != extents and name in ("add", "mul"):
            left, right = right, left
        return self.emit_same_shape(
            name, self.emit_broadcast(left, extents), self.ensure_contiguous_rows(right)
        )

    def emit_concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        result, *others = map(self.ensure_contiguous_rows, tensors)
        for other in others:
            extents = replace_axis(result.extents, axis, result.extents[axis] + other.extents[axis])
            result = self.emit_tensor("concat", result.type, extents, result, other, axis)
        return result

    def emit_get_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        type = "i32" if table.type == "i32" else "f32"
        extents = (table.extents[0], *ids.extents[:3])
        return self.emit_tensor(
            "get_rows", type, extents, *map(self.ensure_contiguous, (table, ids))
        )

    def emit_matmul(self, matrix: Tensor, rows: Tensor) -> Tensor:
        """Both operands have the reduction axis first. Only `matrix` is broadcast."""
        batch = tuple(map(max, matrix.extents[2:], rows.extents[2:]))
        operands = (
            self.ensure_contiguous_rows(matrix),
            self.emit_broadcast(rows, rows.extents[:2] + batch),
        )
        extents = (matrix.extents[1], rows.extents[1], *batch)
        result = self.emit_tensor("mul_mat", "f32", extents, *operands)
        self.emit_call("require_f32_sums", result)
        return result
