"""Runs a model in ONNX's text format on ONNX Runtime."""

import ctypes
import os
from typing import Any

# Otherwise the official wheels upload events, errors included. They read this as they are loaded.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx.numpy_helper
import onnx.parser
import onnxruntime

Arrays = dict[str, np.ndarray[Any, Any]]
# InferenceSession.run(), which is faster than run_with_ort_values(), takes only these.
NUMPY_TYPES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "INT32", "BOOL")}


def to_ort_value(array: np.ndarray[Any, Any]) -> Any:
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx_type)


def to_array(value: Any) -> np.ndarray[Any, Any]:
    """Unlike OrtValue.numpy(), this also reads bfloat16 and FP8."""
    array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size > 0:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run_model(text: str, arrays: Arrays, provider: str, thread_count: int) -> Arrays:
    """Runs with all optimizations. Those of `arrays` that are not inputs become initializers."""
    model = onnx.parser.parse_model(text)
    inputs = {value.name: arrays[value.name] for value in model.graph.input}
    for name, array in arrays.items():
        if name not in inputs:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    provider_options = {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [provider], [provider_options], enable_fallback=0
    )
    if provider not in session.get_providers():
        raise LookupError(f"ONNX Runtime could not load {provider}")
    names = [value.name for value in model.graph.output]
    types = {
        value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)
    }
    if types <= NUMPY_TYPES:
        return dict(zip(names, session.run(names, inputs), strict=True))
    values = {name: to_ort_value(array) for name, array in inputs.items()}
    return dict(zip(names, map(to_array, session.run_with_ort_values(names, values)), strict=True))
