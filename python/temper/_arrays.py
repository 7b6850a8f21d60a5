"""Converts the arrays of any library to NumPy arrays of Temper's element types."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from temper import _core

Array = np.ndarray[Any, Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "i32": np.dtype(np.int32),
    "bool": np.dtype(np.bool_),
}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# By DLDataTypeCode. `{}` stands for the number of bits.
DLPACK_DTYPE_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat16",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}
DLPACK_CPU = 1
DLPACK_HOST_DEVICES = (DLPACK_CPU, 3, 11)  # Also pinned memory, of CUDA and of ROCm.


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def is_on_accelerator(value: Any) -> bool:
    is_foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")
    return is_foreign and value.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES


def import_dlpack(value: Any, name: str) -> Array:
    if hasattr(value, "resolve_neg"):  # PyTorch exports no gradients, and negates lazily.
        capsule = value.detach().resolve_neg().cpu().__dlpack__()
    elif value.__dlpack_device__()[0] == DLPACK_CPU:
        capsule = value.__dlpack__()
    else:
        capsule = value.__dlpack__(max_version=(1, 0), dl_device=(DLPACK_CPU, 0), copy=True)
    code, bits = _core.import_dlpack(capsule)
    if code not in DLPACK_DTYPE_NAMES:
        raise TypeError(f"{name} has the DLPack type code {code}, which is not supported")
    return bits.view(DLPACK_DTYPE_NAMES[code].format(8 * bits.itemsize))


def to_array(value: Any, name: str, is_output: bool = False) -> Array:
    """Returns `value` with one of DTYPES. `name` appears in errors.

    Integers become i32 if they fit. A float64 output is rounded to f32; an input is not, since the
    kernel read other values.
    """
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = import_dlpack(value, name)
    else:
        raise TypeError(f"{name} is a {type(value).__name__}, expected a NumPy or DLPack array")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype in TYPE_NAMES:
        return array
    if array.dtype.kind in "iu":
        narrowed = array.astype(np.int32)
        if not np.array_equal(narrowed, array):
            raise ValueError(f"{name} has integers that do not fit in int32")
        return narrowed
    if array.dtype == np.float64 and is_output:
        return convert_array(array, "f32")
    raise TypeError(
        f"{name} is of {array.dtype}, expected one of {', '.join(map(str, TYPE_NAMES))}"
    )


def convert_array(array: Array, type_name: str) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(DTYPES[type_name])


def pack_array(array: Array) -> tuple[str, Sequence[int], Array]:
    return TYPE_NAMES[array.dtype], array.shape, np.ascontiguousarray(array).ravel().view(np.uint8)


def unpack_array(type_name: str, shape: Sequence[int], data: Any) -> Array:
    return np.frombuffer(data, DTYPES[type_name]).reshape(shape)


def describe_arrays(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{TYPE_NAMES[array.dtype]}{list(array.shape)}" for array in arrays)
