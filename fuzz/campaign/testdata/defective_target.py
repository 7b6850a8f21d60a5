#!/usr/bin/env python3
"""The example target with the defects that $DEFECTS lists, each as OP:TRIGGER:EFFECT.

For example, DEFECTS="add:rank4:last dot:always:zeros". $OPS replaces the declared ops, and with
DEFECTS=no-device every case is skipped.
"""

import json
import math
import os
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "adapters"))

import example  # noqa: E402

Values = list[float]


def add_ulps(values: Values, ulp_count: int) -> Values:
    bits = array("I", array("f", values).tobytes())
    return list(array("f", array("I", (word + ulp_count for word in bits)).tobytes()))


def hang(values: Values) -> Values:
    time.sleep(3600)
    return values


# Each takes the shape of the node's result, and its inputs.
TRIGGERS: dict[str, Callable[[list[int], list[example.Tensor]], bool]] = {
    "always": lambda shape, inputs: True,
    "rank3": lambda shape, inputs: len(shape) == 3,
    "rank4": lambda shape, inputs: len(shape) == 4,
    "long": lambda shape, inputs: math.prod(inputs[0][0][-1:]) > 8,
    "many": lambda shape, inputs: math.prod(shape) > 20,
    "tail": lambda shape, inputs: math.prod(shape[-1:]) % 4 == 3,
    "broadcast": lambda shape, inputs: len(inputs[0][1]) < len(inputs[-1][1]),
    "negative": lambda shape, inputs: min(inputs[0][1]) < 0,
}

# Each maps the correct values of the node to the defective ones.
EFFECTS: dict[str, Callable[[Values], Values]] = {
    "zeros": lambda values: [0.0 for _ in values],
    "negate": lambda values: [-value for value in values],
    "scale": lambda values: [value * 1.01 for value in values],
    "ulp": lambda values: add_ulps(values, 1),
    "first": lambda values: [values[0] + 1, *values[1:]],
    "last": lambda values: [*values[:-1], values[-1] + 1],
    "nan": lambda values: [*values[:-1], math.nan],
    "crash": lambda values: os.abort(),
    "hang": hang,
}

DEFECTS = [defect.split(":") for defect in os.environ.get("DEFECTS", "").split()]
compute_correctly = example.compute


def compute_with_defects(node: dict[str, Any], inputs: list[example.Tensor]) -> "array[float]":
    values = compute_correctly(node, inputs)
    for op, trigger, effect in DEFECTS:
        if op == node["op"] and TRIGGERS[trigger](node["shape"], inputs):
            values = array("f", EFFECTS[effect](list(values)))
    return values


def respond(request: dict[str, Any]) -> dict[str, Any]:
    if request["task"] == "describe":
        ops = os.environ.get("OPS", "add mul reshape dot").split()
        return example.DESCRIPTION | {"name": "defective", "ops": ops, "features": []}
    if DEFECTS == [["no-device"]]:
        return {"error": "not_found", "message": "no CUDA driver"}
    if any(math.prod(node["shape"]) > 500 for node in request["nodes"]):
        return {"error": "unsupported", "message": "larger tensors would slow the tests"}
    return example.run(request["nodes"])


example.compute = compute_with_defects
for line in sys.stdin:
    print(json.dumps(respond(json.loads(line))), flush=True)
