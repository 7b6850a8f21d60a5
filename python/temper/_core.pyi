"""The extension module. Invalid arguments raise ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
# A type's name, a shape, and row-major bytes.
_Tensor = tuple[str, Sequence[int], _Array]
_NewTensor = tuple[str, list[int], bytearray]

version: str

def check_op(
    op: str,
    attributes: dict[str, Any],
    inputs: Sequence[_Tensor],
    output: _Tensor,
    precision: str,
    uses_tensor_cores: bool,
    relative_tolerance: float,
    absolute_tolerance: float,
    is_exhaustive: bool,
    /,
) -> tuple[bool, bool, str, float, int, int]:
    """Returns the fields of CheckResult, in order."""

def accepts_inputs(op: str, attributes: dict[str, Any], inputs: Sequence[_Tensor], /) -> bool:
    """Returns whether `inputs` satisfy the op's shape rule, and have no index out of range."""

def generate_inputs(
    op: str, dtype: str, allows_empty: bool, allows_non_finite: bool, seed: int, /
) -> tuple[dict[str, Any], list[_NewTensor]]:
    """Returns attributes and inputs. Float inputs are of f32 or of `dtype`."""

def fill_tensor(dtype: str, shape: Sequence[int], fill: str, seed: int, /) -> _NewTensor:
    """Returns a tensor with the values of a case file's `fill`."""

def import_dlpack(capsule: object, /) -> tuple[int, _Array]:
    """Returns the DLPack type code, and a view of the host tensor as unsigned integers."""
