"""Tests a kernel on generated inputs, and reports a failure as code."""

import os
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from temper._arrays import DTYPES, Array, convert_array, describe_arrays, is_float
from temper._check import CheckResult, Precision, check_op
from temper._generate import Call, CallGenerator, normalize_shapes, read_signature
from temper._reduce import reduce_call
from temper._worker import Failure, Framework, Kernel, StartMethod, Worker

MAX_LITERAL_VALUE_COUNT = 512
REDUCTION_TIME_LIMIT = 30
# A timeout is reduced with this fraction of it, since each failing candidate takes all of it.
REDUCTION_TIMEOUT_FRACTION = 1 / 16


@dataclass(frozen=True)
class FuzzReport:
    #: The cases that passed. The bounds of the others were too wide to check anything.
    checked_case_count: int
    checked_value_count: int
    worst_ratio: float


class KernelFailure(AssertionError):
    """A kernel was wrong, raised an exception, crashed or timed out."""

    #: The reduced inputs, and the attributes of the op.
    inputs: list[Array]
    attributes: dict[str, Any]
    #: Statements that reproduce the failure, given the name `kernel`. They end the message.
    code: str


def format_values(values: Array) -> str:
    if not is_float(values):
        return repr(values.tolist())
    # The shortest decimal that identifies an f32 also identifies a narrower float.
    text = np.array2string(
        convert_array(values, "f32"),
        separator=", ",
        threshold=MAX_LITERAL_VALUE_COUNT,
        formatter={"float_kind": str},
    )
    return text.replace("inf", "np.inf").replace("nan", "np.nan")


def format_input(name: str, array: Array, kernel: Kernel) -> list[str]:
    storage = "np.float32" if is_float(array) else f"np.{array.dtype.name}".replace("bool", "bool_")
    nonzero = np.flatnonzero(array)
    if array.size > 0 and array.size <= min(4 * len(nonzero) + 16, MAX_LITERAL_VALUE_COUNT):
        lines = [f"{name} = np.array({format_values(array)}, {storage})"]
    elif len(nonzero) <= MAX_LITERAL_VALUE_COUNT:
        lines = [f"{name} = np.zeros({array.shape}, {storage})"]
        if len(nonzero) > 0:
            lines += [f"{name}.flat[{nonzero.tolist()}] = {format_values(array.flat[nonzero])}"]
    else:
        descriptor, path = tempfile.mkstemp(prefix="temper-input-", suffix=".npy")
        with os.fdopen(descriptor, "wb") as file:
            np.save(file, convert_array(array, "f32") if is_float(array) else array)
        lines = [f"{name} = np.load({path!r})"]
    if kernel.framework == "torch":
        return [*lines, f"{name} = torch.tensor({name}).to({kernel.device!r}, torch.{array.dtype})"]
    if is_float(array) and array.dtype != np.float32:
        lines += [f"{name} = {name}.astype({array.dtype.name!r})"]
    return lines


def format_code(op: str, call: Call, kernel: Kernel, options: dict[str, Any]) -> str:
    def format_keywords(keywords: dict[str, Any]) -> str:
        return "".join(f", {name}={value!r}" for name, value in keywords.items())

    names = [f"x{position}" for position in range(len(call.inputs))]
    lines = ["import numpy as np, temper" + ", torch" * (kernel.framework == "torch")]
    for name, array in zip(names, call.inputs, strict=True):
        lines += format_input(name, array, kernel)
    copy = "clone" if kernel.framework == "torch" else "copy"
    arguments = ", ".join(f"{name}.{copy}()" for name in names) + format_keywords(call.keywords)
    keywords = format_keywords(options | call.keywords)
    lines += [f"output = kernel({arguments})"]
    lines += [f"temper.assert_within_bound({op!r}, [{', '.join(names)}], output{keywords})"]
    return "\n".join(lines)


@dataclass
class Campaign:
    generator: CallGenerator
    worker: Worker
    options: dict[str, Any]  # For check_op(), with the fixed attributes.
    timeout: float

    def run_call(self, call: Call, timeout: float) -> CheckResult | Failure:
        output = self.worker.call(call.inputs, call.keywords, timeout)
        if isinstance(output, Failure):
            return output
        options = {"tensor_cores": output.is_on_accelerator} | self.options | call.keywords
        result = check_op(self.generator.op, call.inputs, output.array, **options)
        if not result.is_wrong:
            return result
        # A wrong shape or type has no compared element.
        return Failure("mismatch" if result.checked_count else "wrong type", result.message)

    def report_failure(self, call: Call, failure: Failure, origin: str) -> KernelFailure:
        def reproduce(candidate: Call, timeout: float) -> Failure | None:
            result = self.run_call(candidate, timeout)
            return result if isinstance(result, Failure) and result.kind == failure.kind else None

        timeout = self.timeout * (REDUCTION_TIMEOUT_FRACTION if failure.kind == "timeout" else 1)
        reduced = reduce_call(
            call,
            lambda other: self.generator.accepts_call(other) and bool(reproduce(other, timeout)),
            REDUCTION_TIME_LIMIT,
        )
        self.worker.stop()
        if confirmed := reproduce(reduced, self.timeout):
            note = f"reduced from {describe_arrays(call.inputs)}"
            call, failure = reduced, confirmed
        else:
            note = "not reduced, since it did not recur in a new process"
        code = format_code(self.generator.op, call, self.worker.kernel, self.options)
        error = KernelFailure(f"{failure.message}\n{origin}, {note}. To reproduce:\n\n{code}")
        error.inputs, error.attributes = call.inputs, self.generator.attributes | call.keywords
        error.code = code
        return error

    def run_cases(self, dtypes: Sequence[str], case_count: int, seed: int) -> FuzzReport:
        __tracebackhide__ = True  # For pytest.
        results: list[CheckResult] = []
        unchecked_dtypes = set(dtypes)
        for index in range(case_count):
            dtype = dtypes[index % len(dtypes)]
            call = self.generator.draw_call(dtype, index // len(dtypes))
            result = self.run_call(call, self.timeout)
            if isinstance(result, Failure):
                raise self.report_failure(call, result, f"Case {index} of seed {seed}")
            if result.passed:
                results.append(result)
                unchecked_dtypes.discard(dtype)
        if unchecked_dtypes:
            raise AssertionError(
                f"every bound for {sorted(unchecked_dtypes)} was too wide to check"
            )
        value_count = sum(result.checked_count for result in results)
        return FuzzReport(len(results), value_count, max(result.worst_ratio for result in results))


def fuzz_kernel(
    kernel: Callable[..., Any],
    op: str,
    dtypes: Sequence[str] = ("f32",),
    shapes: Sequence[Any] | None = None,
    case_count: int = 1000,
    seed: int = 0,
    *,
    framework: Framework = "numpy",
    device: str = "cpu",
    allow_empty: bool = False,
    allow_non_finite: bool = False,
    timeout: float = 60,
    start_method: StartMethod = "auto",
    precision: Precision = "ieee",
    tensor_cores: bool | None = None,
    rtol: float = 0,
    atol: float = 0,
    **attributes: Any,
) -> FuzzReport:
    """Calls `kernel` on generated inputs in a child process, and checks each result as `op`.

    Args:
        kernel: Any callable that takes the op's inputs and returns an array. If it has a parameter
            that is named after an attribute of the op, that attribute is drawn and passed.
        dtypes: Some of "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "i32" and "bool".
        shapes: Used in turn, and drawn if None. Each entry is a shape, or one shape per input. An
            extent that is a string is drawn, and is equal wherever that string appears.
        framework, device: The kind of array that `kernel` gets, and with "torch" its device.
        allow_empty, allow_non_finite: Also draw extents of 0; infinities, NaN and subnormals.
        timeout: In seconds, per call.
        start_method: "auto" forks, unless this process has opened a GPU or imported JAX.
        precision, tensor_cores, rtol, atol, attributes: As for check_op().

    Raises:
        KernelFailure: An AssertionError with reduced inputs, and code that reproduces it.
    """
    __tracebackhide__ = True  # For pytest.
    if not callable(kernel):
        raise TypeError(f"kernel is a {type(kernel).__name__}, expected a callable")
    if not dtypes or not set(dtypes) <= DTYPES.keys():
        raise ValueError(f"dtypes is {dtypes!r}, expected a list of some of {list(DTYPES)}")
    if framework not in get_args(Framework) or (framework == "numpy" and device != "cpu"):
        raise ValueError(f"{framework!r} on {device!r} is neither 'numpy' on 'cpu' nor 'torch'")
    if start_method not in get_args(StartMethod):
        raise ValueError(
            f"start_method is {start_method!r}, expected one of {get_args(StartMethod)}"
        )
    if shapes is not None and op in ("attention", "cache_write"):
        raise ValueError(f"the page tables of {op} can only be drawn with their shapes")
    shape_lists = None if shapes is None else normalize_shapes(shapes)
    if case_count < (min_count := len(dtypes) * len(shapes or [()])):
        raise ValueError(f"case_count is {case_count}, but dtypes and shapes need {min_count}")

    options: dict[str, Any] = {"precision": precision} if precision != "ieee" else {}
    options |= {name: value for name, value in {"rtol": rtol, "atol": atol}.items() if value}
    options |= {} if tensor_cores is None else {"tensor_cores": tensor_cores}
    signature = read_signature(kernel)
    generator = CallGenerator(
        op, attributes, signature, shape_lists, allow_empty, allow_non_finite, random.Random(seed)
    )
    worker = Worker(Kernel(kernel, framework, device), start_method)
    try:
        campaign = Campaign(generator, worker, options | attributes, timeout)
        return campaign.run_cases(dtypes, case_count, seed)
    finally:
        worker.stop()
