"""Writes the statements of a Triton kernel over blocks, which are tiles of tensors.

A block is selected by one Index per axis of its tensor, and has a dimension for each Index that is
a range. Elements outside the tensor are padding: loads and stores mask them, and whatever combines
elements must exclude them.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

DTYPES = {
    "f32": "tl.float32",
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
    "f8_e4m3": "tl.float8e4nv",
    "f8_e5m2": "tl.float8e5",
    "i32": "tl.int32",
    "bool": "tl.int1",
}


class Index(NamedTuple):
    text: str
    size: int  # Of the range, or 0 for a scalar.
    low: int  # Its values are in [low, high).
    high: int

    def covers(self, extent: int) -> bool:
        """Returns whether this is a range from 0 that includes every index below `extent`."""
        return self.low == 0 and self.high == self.size >= extent


ZERO = Index("0", 0, 0, 1)
Indices = tuple[Index, ...]


def get_block_shape(indices: Indices) -> tuple[int, ...]:
    return tuple(index.size for index in indices if index.size)


def get_dimension(indices: Indices, axis: int) -> int:
    return len(get_block_shape(indices[:axis]))


def replace_index(indices: Indices, axis: int, index: Index) -> Indices:
    return (*indices[:axis], index, *indices[axis + 1 :])


def expand_index(indices: Indices, axis: int) -> str:
    """Returns the index of `axis` as an expression that broadcasts to the block."""
    rank = len(get_block_shape(indices))
    if not indices[axis].size or rank == 1:
        return indices[axis].text
    subscripts = ["None"] * rank
    subscripts[get_dimension(indices, axis)] = ":"
    return f"{indices[axis].text}[{', '.join(subscripts)}]"


def format_mask(indices: Indices, shape: Sequence[int], axes: Sequence[int]) -> str:
    """Returns the condition that excludes the padding along `axes`, or "" if there is none."""
    conditions = []
    for axis in axes:
        if indices[axis].low < 0:
            conditions.append(f"({expand_index(indices, axis)} >= 0)")
        if indices[axis].high > shape[axis]:
            conditions.append(f"({expand_index(indices, axis)} < {shape[axis]})")
    return " & ".join(conditions)


def format_address(buffer: str, shape: Sequence[int], coordinates: Sequence[str]) -> str:
    terms = [buffer]
    for axis, coordinate in enumerate(coordinates):
        stride = math.prod(shape[axis + 1 :])
        if coordinate != ZERO.text:
            terms.append(coordinate if stride == 1 else f"{coordinate} * {stride}")
    return " + ".join(terms)


class KernelBody:
    """A list of statements, in which an expression is computed once per scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: ChainMap[object, str] = ChainMap()

    def append(self, statement: str) -> None:
        self.lines.append("    " * len(self.variables.maps) + statement)

    def declare(self, expression: str) -> str:
        name = f"t{len(self.lines)}"
        self.append(f"{name} = {expression}")
        return name

    def assign(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self.variables:
            self.variables[expression] = self.declare(expression)
        return self.variables[expression]

    def make_range(self, size: int, tile: str = "0", tile_count: int = 1) -> Index:
        """Returns the range of `size` indices of `tile`, which is one of `tile_count`."""
        offsets = self.assign(f"tl.arange(0, {size})")
        text = offsets if tile_count == 1 else self.assign(f"{tile} * {size} + {offsets}")
        return Index(text, size, 0, size * tile_count)

    def shift_index(self, index: Index, offset: int) -> Index:
        if offset == 0:
            return index
        text = str(index.low + offset)
        if not index.text.lstrip("-").isdigit():
            text = self.assign(f"{index.text} + {offset}")
        return Index(text, index.size, index.low + offset, index.high + offset)

    @contextmanager
    def loop_over_tiles(self, size: int, tile_count: int) -> Iterator[Index]:
        if tile_count == 1:
            yield self.make_range(size)
            return
        tile = f"k{len(self.lines)}"
        self.append(f"for {tile} in range({tile_count}):")
        self.variables = self.variables.new_child()
        yield self.make_range(size, tile, tile_count)
        self.variables = self.variables.parents

    def broadcast(self, value: str, source: Indices, target: Indices) -> str:
        """Broadcasts the block `value`. `source` is `target` with scalars for some ranges."""
        if get_block_shape(source) == get_block_shape(target):
            return value
        if get_block_shape(source):
            pairs = zip(source, target, strict=True)
            value += f"[{', '.join(':' if old.size else 'None' for old, new in pairs if new.size)}]"
        return self.assign(f"tl.broadcast_to({value}, {get_block_shape(target)})")
