"""Draws the inputs and attributes of a kernel's calls."""

import inspect
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from temper import _core
from temper._arrays import DTYPES, Array, convert_array, is_float, pack_array, unpack_array

Shape = Sequence[int | str]
Axes = list[tuple[int, int]]  # Each is an input's index and one of its axes.

MAX_DRAW_COUNT = 1000
MAX_NAMED_EXTENT_BITS = 7
FINITE_FILLS = ["normal"] * 4 + [
    "integers",
    "signs",
    "large",
    "large",
    "offset",
    "outliers",
    "ties",
]
NON_FINITE_FILLS = ["special", "special", "wide", "masked"]
# The position of an op's indices, and that of the input whose `axis` they index.
INDEX_INPUTS = {"gather": (1, 0), "take_along_axis": (1, 0), "indexed_linear": (2, 1)}


@dataclass
class Call:
    inputs: list[Array]
    #: The attributes that were drawn, which the kernel takes as keyword arguments.
    keywords: dict[str, Any]
    #: The groups of axes that share a named extent. None if no shape was given.
    named_axes: list[Axes] | None


def normalize_shapes(shapes: Sequence[Any]) -> list[list[Shape]]:
    """Returns one list of shapes per entry of `shapes`, where one input's needs no list."""
    normalized: list[list[Shape]] = []
    for entry in shapes:
        if not isinstance(entry, list | tuple):
            raise TypeError(f"shapes has {entry!r}, expected a shape, or one shape per input")
        is_nested = len(entry) > 0 and all(isinstance(shape, list | tuple) for shape in entry)
        normalized.append(list(entry) if is_nested else [entry])
    if not normalized:
        raise ValueError("shapes is empty; pass None to have them drawn")
    return normalized


def read_signature(kernel: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(kernel)
    except (TypeError, ValueError):  # Many built-in functions have none.
        return None


@dataclass
class CallGenerator:
    op: str
    attributes: dict[str, Any]
    signature: inspect.Signature | None
    shapes: list[list[Shape]] | None
    allows_empty: bool
    allows_non_finite: bool
    random: random.Random

    def accepts_call(self, call: Call) -> bool:
        packed = [pack_array(array) for array in call.inputs]
        return _core.accepts_inputs(self.op, self.attributes | call.keywords, packed)

    def draw_extent(self) -> int:
        if self.allows_empty and self.random.random() < 0.02:
            return 0
        power = 1 << self.random.randint(0, MAX_NAMED_EXTENT_BITS)
        return max(
            self.random.choice([power - 1, power, power + 1, self.random.randint(1, power)]), 1
        )

    def fill_input(self, position: int, shapes: list[list[int]], dtype: str, fill: str) -> Array:
        seed = self.random.getrandbits(32)
        index_position, table_position = INDEX_INPUTS.get(self.op, (None, 0))
        if position == index_position:
            table_shape = shapes[table_position]
            extent = table_shape[self.attributes.get("axis", 0) % len(table_shape)]
            return np.random.default_rng(seed).integers(
                max(extent, 1), size=shapes[position], dtype=np.int32
            )
        dtype = "bool" if (self.op, position) == ("where", 0) else dtype
        return unpack_array(*_core.fill_tensor(dtype, shapes[position], fill, seed))

    def fill_shapes(self, shapes: list[Shape], dtype: str) -> tuple[list[Array], list[Axes]]:
        named_axes: dict[str, Axes] = {}
        for position, shape in enumerate(shapes):
            for axis, extent in enumerate(shape):
                if isinstance(extent, str):
                    named_axes.setdefault(extent, []).append((position, axis))
        extents: dict[int | str, int] = {name: self.draw_extent() for name in named_axes}
        concrete = [[int(extents.get(extent, extent)) for extent in shape] for shape in shapes]
        choices = FINITE_FILLS + NON_FINITE_FILLS * self.allows_non_finite
        # A long sum is exact, and so tightly checked, only if all inputs are integers.
        fills = self.random.choices(choices, k=self.random.choice([1, len(shapes)])) * len(shapes)
        inputs = [self.fill_input(n, concrete, dtype, fills[n]) for n in range(len(shapes))]
        return inputs, list(named_axes.values())

    def find_defect(self, call: Call, dtype: str) -> str:
        """Returns why `call` must not be sent, or "" if it may be."""
        data = call.inputs[1 if self.op == "where" and len(call.inputs) > 1 else 0]
        if data.dtype != DTYPES[dtype]:
            return f"{self.op} does not take {dtype}"
        if (
            call.named_axes is None
            and not self.allows_empty
            and any(x.size == 0 for x in call.inputs)
        ):
            return "an input is empty"
        with np.errstate(invalid="ignore"):
            is_finite = all(np.isfinite(x).all() for x in call.inputs)
        if not (is_finite or self.allows_non_finite):
            return "an input is not finite"
        if self.signature:
            try:
                self.signature.bind(*call.inputs, **call.keywords)
            except TypeError as error:
                return f"the kernel does not take {len(call.inputs)} inputs: {error}"
        if not self.accepts_call(call):
            return f"{self.op} does not take the shapes {[x.shape for x in call.inputs]}"
        return ""

    def draw_candidate(self, dtype: str, case_index: int) -> Call:
        drawn_attributes, tensors = _core.generate_inputs(
            self.op, dtype, self.allows_empty, self.allows_non_finite, self.random.getrandbits(32)
        )
        names = self.signature.parameters.keys() - self.attributes.keys() if self.signature else ()
        keywords = {name: value for name, value in drawn_attributes.items() if name in names}
        if self.shapes:
            inputs, named_axes = self.fill_shapes(self.shapes[case_index % len(self.shapes)], dtype)
            return Call(inputs, keywords, named_axes)
        inputs = [unpack_array(*tensor) for tensor in tensors]
        if dtype not in ("i32", "bool"):
            inputs = [convert_array(x, dtype) if is_float(x) else x for x in inputs]
        return Call(inputs, keywords, None)

    def draw_call(self, dtype: str, case_index: int) -> Call:
        for _ in range(MAX_DRAW_COUNT):
            call = self.draw_candidate(dtype, case_index)
            if not (defect := self.find_defect(call, dtype)):
                return call
        raise ValueError(f"no valid inputs were found in {MAX_DRAW_COUNT} draws: {defect}")
