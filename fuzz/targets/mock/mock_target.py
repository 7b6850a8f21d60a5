#!/usr/bin/python3 -B
"""A configurable NumPy runtime for the harness's tests. It is correct unless --defect is given.

Like an optimizing compiler, it does not round an f32 value that is not an output. Flags are read
from $MOCK_FLAGS and then from the command line.
"""

import argparse
import json
import os
import shlex
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from mock_defects import DEFECTS
from mock_kernels import KERNELS, STORAGE_TYPES, Array, Json, Step, encode_output, round_to

TARGET_DEFECTS = ["no-device", "null-data"]


def parse_flags() -> argparse.Namespace:
    def split_names(text: str) -> list[str]:
        return text.replace(",", " ").split()

    parser = argparse.ArgumentParser(description=__doc__)
    names = [*DEFECTS, *TARGET_DEFECTS]
    parser.add_argument("--defect", action="append", default=[], choices=names, metavar="NAME")
    parser.add_argument("--list-defects", action="store_true")
    parser.add_argument("--ops", type=split_names, default=list(KERNELS))
    parser.add_argument("--types", type=split_names, default=list(STORAGE_TYPES))
    parser.add_argument("--features", type=split_names, default=["sequences"])
    parser.add_argument("--contract", type=json.loads, default={})
    parser.add_argument("--name", default="mock")
    parser.add_argument("--version", default="1")
    return parser.parse_args(shlex.split(os.environ.get("MOCK_FLAGS", "")) + sys.argv[1:])


def round_result(node: Json, result: Array, contract: Json) -> Array:
    """Rounds `result` as far as `contract` requires for `node`."""
    is_stored = node.get("output") or contract.get("reproducible") or node["op"] == "cache_write"
    if node["type"] == "f32" and not is_stored:
        return result
    if node["type"] != "i32" and contract.get("excess_precision") and not is_stored:
        return round_to(result, "f32")
    return round_to(result, node["type"])


def run_nodes(nodes: list[Json], flags: argparse.Namespace) -> Json:
    if "no-device" in flags.defect:
        return {"error": "not_found", "message": "no device driver"}
    defects = [DEFECTS[name] for name in flags.defect if name in DEFECTS]
    values: list[Array] = []
    outputs = []
    for index, node in enumerate(nodes):
        step = Step(nodes, index, values)
        result = np.asarray(KERNELS[node["op"]](step)).reshape(node["shape"])
        for defect in defects:
            if defect.op == node["op"]:
                result = np.asarray(defect.corrupt(step, result)).reshape(node["shape"])
        values.append(round_result(node, result, flags.contract))
        if node.get("output"):
            data = encode_output(step, result).hex()
            outputs.append({"node": index, "data": None if "null-data" in flags.defect else data})
    return {"outputs": outputs}


def handle_request(request: Json, flags: argparse.Namespace) -> Json:
    if request["task"] == "describe":
        keys = ("name", "version", "ops", "types", "features", "contract")
        return {"protocol": 1} | {key: getattr(flags, key) for key in keys}
    try:
        return run_nodes(request["nodes"], flags)
    except (IndexError, RuntimeError) as error:
        return {"error": "internal", "message": str(error)}


def main() -> None:
    flags = parse_flags()
    if flags.list_defects:
        print(*DEFECTS, *TARGET_DEFECTS, sep="\n")
        return
    np.seterr(all="ignore")
    for line in sys.stdin:
        print(json.dumps(handle_request(json.loads(line), flags)), flush=True)


if __name__ == "__main__":
    main()
