#!/usr/bin/env python3
"""A complete target: a tiny f32 runtime that Temper can fuzz. docs/protocol.md explains it."""

import itertools
import json
import math
import operator
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

DESCRIPTION = {
    "protocol": 1,
    "name": "example",
    "version": "1",
    "ops": ["add", "mul", "reshape", "dot"],
    "types": ["f32"],
    "max_rank": 4,
    "features": ["empty_extents", "extreme_values", "sequences"],
    "contract": {},  # It keeps Temper's own: IEEE f32, and sums in any order.
}

Tensor = tuple[list[int], Sequence[float]]  # A shape, and values in row-major order.


def indices(shape: list[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def element(tensor: Tensor, index: tuple[int, ...]) -> float:
    """Broadcasts as NumPy does: leading axes may be missing, and an extent of 1 stretches."""
    shape, values = tensor
    offset = 0
    for extent, position in zip(shape, index[len(index) - len(shape) :], strict=True):
        offset = offset * extent + position % extent
    return values[offset]


def dot(left: Tensor, right: Tensor, shape: list[int]) -> Iterator[float]:
    if len(right[0]) == 1:  # A vector is one column on the right, and one row on the left.
        right, shape = ([*right[0], 1], right[1]), [*shape, 1]
    if len(left[0]) == 1:
        shape = [*shape[:-1], 1, shape[-1]]
    for *batch, row, column in indices(shape):
        yield sum(
            element(left, (*batch, row, k)) * element(right, (*batch, k, column))
            for k in range(left[0][-1])
        )


def compute(node: dict[str, Any], inputs: list[Tensor]) -> "array[float]":
    if node["op"] == "input":
        return array("f", bytes.fromhex(node["data"]))
    if node["op"] == "reshape":
        return array("f", inputs[0][1])
    left, right = inputs
    if node["op"] == "dot":
        return array("f", dot(left, right, node["shape"]))
    apply = operator.add if node["op"] == "add" else operator.mul
    return array(
        "f", (apply(element(left, at), element(right, at)) for at in indices(node["shape"]))
    )


def run(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    if any(math.prod(node["shape"]) > 10_000 for node in nodes):
        return {"error": "unsupported", "message": "that would be slow in Python"}
    tensors: list[Tensor] = []
    outputs = []
    for number, node in enumerate(nodes):
        values = compute(node, [tensors[source] for source in node["in"]])
        tensors.append((node["shape"], values))
        if node.get("output"):
            outputs.append({"node": number, "data": values.tobytes().hex()})
    return {"outputs": outputs}


for line in sys.stdin:
    request = json.loads(line)
    answer = DESCRIPTION if request["task"] == "describe" else run(request["nodes"])
    print(json.dumps(answer), flush=True)
