"""Checks one output of a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from temper import _core
from temper._arrays import describe_arrays, is_on_accelerator, pack_array, to_array

Precision = Literal["ieee", "tf32", "tf32x3"]


@dataclass(frozen=True)
class CheckResult:
    """The verdict on one output. It is true if the output passed."""

    passed: bool
    #: If neither this nor `passed` is true, the bounds were too wide to check anything.
    is_wrong: bool
    message: str
    #: The largest error divided by its bound, or else that of the first wrong element.
    worst_ratio: float
    #: The elements that were compared with their bounds.
    checked_count: int
    #: Those of them whose bound is as large as their value.
    vacuous_count: int

    def __bool__(self) -> bool:
        return self.passed


def check_op(
    op: str,
    inputs: Sequence[Any],
    output: Any,
    *,
    precision: Precision = "ieee",
    tensor_cores: bool | None = None,
    rtol: float = 0,
    atol: float = 0,
    exhaustive: bool = False,
    **attributes: Any,
) -> CheckResult:
    """Checks that `output` is `op` of `inputs`, within the error bound derived from those inputs.

    Args:
        op: The name of an op, such as "dot" or "softmax".
        inputs: NumPy arrays, or objects with `__dlpack__` on any device, with any strides.
        output: The kernel's result, likewise.
        precision: How a product of f32 may round its operands.
        tensor_cores: Whether the sums of a 16-bit product may truncate. By default they may if
            `output` is not in host memory.
        rtol, atol: Added to the derived bound, for a kernel that approximates on purpose.
        exhaustive: Compare every element of a large product, not a sample and checksums.
        attributes: Those of the op, such as `epsilon=1e-6` or `axes=[-1]`.

    Raises:
        TypeError, ValueError: The arguments are not a valid use of the op.
    """
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs is a {type(inputs).__name__}, expected a list of arrays")
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol={rtol} and atol={atol} must be finite and not negative")
    arrays = [to_array(value, f"inputs[{index}]") for index, value in enumerate(inputs)]
    passed, is_wrong, message, *statistics = _core.check_op(
        op,
        attributes,
        [pack_array(array) for array in arrays],
        pack_array(to_array(output, "output", is_output=True)),
        precision,
        is_on_accelerator(output) if tensor_cores is None else tensor_cores,
        float(rtol),
        float(atol),
        exhaustive,
    )
    arguments = [
        describe_arrays(arrays),
        *(f"{key}={value!r}" for key, value in attributes.items()),
    ]
    worst_ratio, checked_count, vacuous_count = statistics
    message = f"{op}({', '.join(arguments)}): {message}"
    return CheckResult(
        passed, is_wrong, message, worst_ratio, int(checked_count), int(vacuous_count)
    )


def assert_within_bound(op: str, inputs: Sequence[Any], output: Any, **options: Any) -> None:
    """Raises AssertionError, which names the first wrong element, unless check_op() passes."""
    __tracebackhide__ = True  # For pytest.
    if not (result := check_op(op, inputs, output, **options)):
        raise AssertionError(result.message)
