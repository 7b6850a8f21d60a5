"""ONNX Runtime as a target. install.py starts it with the name of an execution provider."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import onnx
import onnxruntime_session  # Before onnxruntime, whose telemetry it disables.
from onnxruntime_lowering import OPS, TYPES, ModelWriter
from protocol import Json, TargetError, serve
from python_reproducer import format_leaf, make_export

import onnxruntime  # isort: skip

GPU_PROVIDER_PREFIXES = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "WebGpu")
CONTRACT = {
    "tensor_cores": True,
    "rounds_products": True,
    "excess_precision": True,  # The CPU provider computes f16 operators in f32.
    # Its Sigmoid is 1/2 plus a rational function of x clamped to +-18, so the error is absolute:
    # 4 ULP of 1/2. Multiplying by x scales that by at most 18 wherever the result is small.
    "errors": {
        "sigmoid": {"absolute": 2**-22},
        "silu": {"relative": 2**-21, "absolute": 18 * 2**-22},
        # Its Tanh is x p(x) / q(x) with p(0) and q(0) near 2^-7.7, so x p(x) underflows before x.
        "tanh": {"absolute": 2**-142},
        # MatMulScaleFusion applies a constant factor of an operand to the product instead, even if
        # the scaled operand is an output. That skips one rounding, and adds another.
        "dot": {"relative": 2**-23},
        "linear": {"relative": 2**-23},
    },
}
# The errors by which it declines an input on purpose.
LIMIT_MESSAGES = (
    "NOT_IMPLEMENTED",
    "Size of X.shape[axis:] must be at least 1",
    "must be greater than 0",
)


def load_leaf(node: Json) -> np.ndarray[Any, Any]:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(TYPES[node["type"]][1])
    return np.frombuffer(node["data"], dtype).reshape(node["shape"])


def format_array(node: Json) -> str:
    array = load_leaf(node)
    dtype = f"np.dtype({array.dtype.name!r})"
    literal_call, buffer_call = f"np.array({{}}, {dtype})", f"np.frombuffer({{}}, {dtype})"
    return format_leaf(
        node, lambda: [value.item() for value in array.flat], literal_call, buffer_call
    )


class OnnxRuntime:
    def __init__(self, provider: str) -> None:
        if provider not in (available := onnxruntime.get_available_providers()):
            sys.exit(f"this ONNX Runtime has no {provider}, only {', '.join(available)}")
        self.provider = provider
        self.is_on_gpu = provider.startswith(GPU_PROVIDER_PREFIXES)

    def format_model(self, request: Json) -> str:
        return ModelWriter(request, has_bf16_kernels=self.is_on_gpu).format_model()

    def describe(self, _: Json) -> Json:
        features = ["empty_extents", "extreme_values", "threads", "integer_operands", "softcap"]
        features += ["export", "shared_memory"]
        return {
            "protocol": 1,
            "name": "ONNX Runtime",
            "version": f"{onnxruntime.__version__} ({self.provider})",
            "ops": OPS,
            "types": list(TYPES),
            "features": features + ["needs_cards"] * self.is_on_gpu,
            "contract": CONTRACT,
        }

    def run(self, request: Json) -> Json:
        nodes, text = request["nodes"], self.format_model(request)
        if not any(node["in"] for node in nodes):
            return {"outputs": []}
        leaves = {
            f"v{index}": load_leaf(node) for index, node in enumerate(nodes) if not node["in"]
        }
        try:
            arrays = onnxruntime_session.run_model(text, leaves, self.provider, request["threads"])
        except LookupError as error:
            raise TargetError("not_found", str(error)) from error
        except Exception as error:
            is_limit = any(message in str(error) for message in LIMIT_MESSAGES)
            raise TargetError("unsupported" if is_limit else "internal", str(error)) from error
        outputs = []
        for name, array in arrays.items():
            index = int(name[1:])
            if list(array.shape) != nodes[index]["shape"]:
                raise TargetError("internal", f"{nodes[index]['op']} has a wrong shape")
            details: Json = {"gpu": True} if self.is_on_gpu else {"precision": "ieee"}
            outputs.append({"node": index, "data": array.tobytes(), **details})
        return {"outputs": outputs, "message": f"on {self.provider}"}

    def export(self, request: Json) -> Json:
        statements = [f'MODEL = """\n{self.format_model(request)}"""', "arrays = {"]
        statements += [
            f"    'v{index}': {format_array(node)},"
            for index, node in enumerate(request["nodes"])
            if not node["in"]
        ]
        statements += [
            "}",
            f"outputs = run_model(MODEL, arrays, {self.provider!r}, {request['threads']})",
        ]
        return make_export(Path(onnxruntime_session.__file__).read_text(), statements, request)


def retain_freed_memory() -> None:
    """Otherwise glibc unmaps the arena of each session, and the next one faults it in again."""
    m_trim_threshold, m_mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, 256 << 20)
    libc.mallopt(m_mmap_threshold, 32 << 20)


def main() -> None:
    retain_freed_memory()
    target = OnnxRuntime(sys.argv[1])
    serve({"describe": target.describe, "run": target.run, "export": target.export})


if __name__ == "__main__":
    main()
