"""Checks kernels against Temper's reference and its derived error bounds."""

from temper import _core
from temper._check import CheckResult, assert_within_bound, check_op
from temper._fuzz import FuzzReport, KernelFailure, fuzz_kernel
from temper._target import serve_target

__version__: str = _core.version
__all__ = [
    "CheckResult",
    "FuzzReport",
    "KernelFailure",
    "assert_within_bound",
    "check_op",
    "fuzz_kernel",
    "serve_target",
]
