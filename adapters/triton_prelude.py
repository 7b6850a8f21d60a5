"""Triton kernels, and a way to compile them for any GPU without having one."""

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_kernel(kernel: Any, types: list[str], capability: int, **options: int) -> Any:
    """Compiles `kernel`, whose arguments point to `types` and are aligned as PyTorch's are."""
    signature = {name: f"*{type}" for name, type in zip(kernel.arg_names, types, strict=True)}
    if hasattr(triton.compiler, "AttrsDescriptor"):  # Up to Triton 3.1.
        attributes = triton.compiler.AttrsDescriptor(tuple(range(len(types))), ())
    else:
        attributes = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(
        kernel, signature, {}, attributes if triton.__version__[:4] != "3.2." else None
    )
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@triton.jit
def convert_to_i32(x: tl.tensor) -> tl.tensor:
    """Saturates, which `to` leaves undefined."""
    clamped = tl.where(x != x, 0.0, tl.minimum(tl.maximum(x, -2147483648.0), 2147483520.0))
    return tl.where(x >= 2147483648.0, 2147483647, clamped.to(tl.int32))


@triton.jit
def convert_to_f8_e4m3(x: tl.tensor) -> tl.tensor:
    """Overflows to NaN, where `to` saturates."""
    return tl.where(tl.abs(x) > 464.0, float("nan"), x).to(tl.float8e4nv)


@triton.jit
def convert_to_f8_e5m2(x: tl.tensor) -> tl.tensor:
    """Overflows to infinity, where `to` saturates."""
    bits = x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    bits = tl.where(tl.abs(x) >= 61440.0, bits & 0x80 | 0x7C, bits)
    return bits.to(tl.uint8).to(tl.float8e5, bitcast=True)
