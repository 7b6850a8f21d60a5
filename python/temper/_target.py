"""Makes one Python function a target of `temper fuzz`."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from temper._arrays import DTYPES, Array, describe_arrays, pack_array, to_array, unpack_array
from temper._protocol import TargetError, serve

Json = dict[str, Any]


def compute_node(compute: Callable[..., Any], node: Json, values: list[Array]) -> Array:
    try:
        # Other nodes read the same inputs, and the function may overwrite its arguments.
        result = compute(node, *(values[source].copy() for source in node["in"]))
        array = to_array(result, "the result", is_output=True)
    except NotImplementedError as error:
        raise TargetError("unsupported", str(error)) from error
    except Exception as error:
        traceback.print_exc()
        raise TargetError("internal", f"{type(error).__name__}: {error}") from error
    if (array.dtype, list(array.shape)) != (DTYPES[node["type"]], node["shape"]):
        expected = f"{node['type']}{node['shape']}"
        raise TargetError(
            "internal", f"{node['op']} gave {describe_arrays([array])}, not {expected}"
        )
    return array.copy()


def serve_target(
    compute: Callable[..., Any],
    ops: Sequence[str],
    dtypes: Sequence[str] = ("f32",),
    *,
    features: Sequence[str] = (),
    contract: Mapping[str, Any] | None = None,
    **description: Any,
) -> None:
    """Runs this program as a target, until Temper closes its input.

    Args:
        compute: Called as `compute(node, *inputs)` with NumPy arrays, and returns the node's value.
            `node` is a dict with "op", the result's "type" and "shape", and the op's attributes.
            Raising NotImplementedError skips the case. It runs in a forked process.
        ops, dtypes: What `compute` supports.
        features, contract, description: The other keys of a target's description.
    """
    if unknown := set(dtypes) - DTYPES.keys():
        raise ValueError(f"dtypes has {sorted(unknown)}, expected some of {list(DTYPES)}")
    description = {"protocol": 1, "name": Path(sys.argv[0]).stem, "version": "1"} | description
    description |= {"ops": list(ops), "types": list(dtypes), "contract": dict(contract or {})}
    description["features"] = [*features, "shared_memory"]

    def run(request: Json) -> Json:
        values: list[Array] = []
        outputs = []
        for index, node in enumerate(request["nodes"]):
            if node["in"]:
                values.append(compute_node(compute, node, values))
            else:
                values.append(unpack_array(node["type"], node["shape"], node["data"]))
            if node.get("output"):
                outputs.append({"node": index, "data": pack_array(values[-1])[2]})
        return {"outputs": outputs}

    serve({"describe": lambda _: description, "run": run})
