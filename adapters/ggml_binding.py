"""The part of ggml's interface that the adapter calls. The C compiler checks it at set-up."""

import ctypes
import hashlib
import itertools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

SESSION_SOURCE = Path(__file__).with_name("ggml_session.c")
CUSTOM_OPS_SOURCE = Path(__file__).with_name("ggml_custom_ops.c")


class TypeTraits(NamedTuple):
    number: int  # In `enum ggml_type`.
    block_size: int
    block_bytes: int


# Keyed by Temper's name of the type.
TYPES = {
    "f32": TypeTraits(0, 1, 4),
    "f16": TypeTraits(1, 1, 2),
    "bf16": TypeTraits(30, 1, 2),
    "i32": TypeTraits(26, 1, 4),
    "q4_0": TypeTraits(2, 32, 18),
    "q4_1": TypeTraits(3, 32, 20),
    "q5_0": TypeTraits(6, 32, 22),
    "q5_1": TypeTraits(7, 32, 24),
    "q8_0": TypeTraits(8, 32, 34),
    "q2_k": TypeTraits(10, 256, 84),
    "q3_k": TypeTraits(11, 256, 110),
    "q4_k": TypeTraits(12, 256, 144),
    "q5_k": TypeTraits(13, 256, 176),
    "q6_k": TypeTraits(14, 256, 210),
    "iq4_nl": TypeTraits(20, 32, 18),
    "iq4_xs": TypeTraits(23, 256, 136),
    "mxfp4": TypeTraits(39, 32, 17),
}
FLOAT_TYPES = ("f32", "f16", "bf16")


def get_type_constant(type: str) -> str:
    return f"GGML_TYPE_{type.upper()}"


CONSTANTS = {get_type_constant(name): traits.number for name, traits in TYPES.items()} | {
    "GGML_STATUS_SUCCESS": 0,
    "GGML_OP_POOL_MAX": 0,
    "GGML_SORT_ORDER_DESC": 1,
    "GGML_ROPE_TYPE_NEOX": 2,
}

CONTEXT = "struct ggml_context*"
GRAPH = "struct ggml_cgraph*"
TENSOR = "struct ggml_tensor*"
SESSION = "struct session*"
SCHEDULER = "ggml_backend_sched_t"
BACKEND = "ggml_backend_t"
DEVICE = "ggml_backend_dev_t"
STRING = "const char*"
EXTENTS = ["int64_t"] * 4

UNARY_OPS = ["cont", "silu", "gelu", "gelu_erf", "relu", "exp", "log", "sqrt", "tanh", "sigmoid"]
UNARY_OPS += ["soft_max", "sum_rows", "mean", "cumsum"]
BINARY_OPS = ["add", "sub", "mul", "div", "mul_mat", "get_rows"]
BINARY_OPS += ["swiglu_split", "geglu_split", "geglu_erf_split", "reglu_split"]

# Maps a function name to its return type, followed by its parameter types.
Signatures = Mapping[str, list[str]]
CUSTOM_OPS = {
    "quantize_activations": [TENSOR, CONTEXT, TENSOR],
    "dequantize_activations": [TENSOR, CONTEXT, TENSOR],
    "order_ties": [TENSOR, CONTEXT, TENSOR, TENSOR],
}
FUNCTIONS = {
    **CUSTOM_OPS,
    **{f"ggml_{name}": [TENSOR, CONTEXT, TENSOR] for name in UNARY_OPS},
    **{f"ggml_{name}": [TENSOR, CONTEXT, TENSOR, TENSOR] for name in BINARY_OPS},
    "ggml_new_tensor_4d": [TENSOR, CONTEXT, "enum ggml_type", *EXTENTS],
    "ggml_permute": [TENSOR, CONTEXT, TENSOR, *["int"] * 4],
    "ggml_view_4d": [TENSOR, CONTEXT, TENSOR, *EXTENTS, *["size_t"] * 4],
    "ggml_reshape_4d": [TENSOR, CONTEXT, TENSOR, *EXTENTS],
    "ggml_repeat_4d": [TENSOR, CONTEXT, TENSOR, *EXTENTS],
    "ggml_pad": [TENSOR, CONTEXT, TENSOR, *["int"] * 4],
    "ggml_cast": [TENSOR, CONTEXT, TENSOR, "enum ggml_type"],
    "ggml_concat": [TENSOR, CONTEXT, TENSOR, TENSOR, "int"],
    "ggml_scale": [TENSOR, CONTEXT, TENSOR, "float"],
    "ggml_clamp": [TENSOR, CONTEXT, TENSOR, "float", "float"],
    "ggml_norm": [TENSOR, CONTEXT, TENSOR, "float"],
    "ggml_rms_norm": [TENSOR, CONTEXT, TENSOR, "float"],
    "ggml_pool_1d": [TENSOR, CONTEXT, TENSOR, "enum ggml_op_pool", *["int"] * 3],
    "ggml_argsort": [TENSOR, CONTEXT, TENSOR, "enum ggml_sort_order"],
    "ggml_mul_mat_id": [TENSOR, CONTEXT, *[TENSOR] * 3],
    "ggml_set_rows": [TENSOR, CONTEXT, *[TENSOR] * 3],
    "ggml_rope_ext": [TENSOR, CONTEXT, *[TENSOR] * 3, *["int"] * 3, *["float"] * 6],
    "ggml_soft_max_ext": [TENSOR, CONTEXT, TENSOR, TENSOR, "float", "float"],
    "ggml_soft_max_add_sinks": ["void", TENSOR, TENSOR],
    "ggml_flash_attn_ext": [TENSOR, CONTEXT, *[TENSOR] * 4, *["float"] * 3],
    "ggml_set_input": ["void", TENSOR],
    "ggml_set_output": ["void", TENSOR],
    "ggml_build_forward_expand": ["void", GRAPH, TENSOR],
    "ggml_backend_name": [STRING, BACKEND],
    "ggml_backend_dev_name": [STRING, DEVICE],
    "ggml_backend_sched_reserve": ["bool", SCHEDULER, GRAPH],
    "ggml_backend_sched_alloc_graph": ["bool", SCHEDULER, GRAPH],
    "ggml_backend_sched_graph_compute": ["enum ggml_status", SCHEDULER, GRAPH],
    "ggml_backend_sched_get_tensor_backend": [BACKEND, SCHEDULER, TENSOR],
    "ggml_backend_tensor_get": ["void", f"const {TENSOR}", "void*", "size_t", "size_t"],
    "ggml_version": [STRING],
    "require_f32_sums": ["void", TENSOR],
    "set_attention_sinks": ["void", TENSOR, TENSOR],
    "load_backends": ["void", STRING],
    "get_device_rank": ["int", DEVICE],
    "get_selected_device": [DEVICE, STRING, "int"],
    "open_session": [SESSION, "size_t", "int", "int", STRING],
    "close_session": ["void", SESSION],
    "begin_graph": ["void", SESSION, "size_t"],
    "repack_weights": ["void", SESSION, TENSOR],
    "find_unsupported_op": [STRING, SESSION],
    "pin": ["void", SESSION, TENSOR, "int"],
    "write_tensor": ["void", TENSOR, "const void*"],
}

# Every other C type is a pointer.
SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "enum": ctypes.c_int,
    STRING: ctypes.c_char_p,
}


class Session(ctypes.Structure):
    """Mirrors the first members of `struct session` of ggml_session.c."""

    _fields_ = (
        ("backends", ctypes.c_void_p * 16),
        ("backend_count", ctypes.c_int),
        ("gpu_count", ctypes.c_int),
        ("scheduler", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("graph", ctypes.c_void_p),
    )


class Installation:
    """ggml in `prefix`: an install prefix, or a llama.cpp checkout that was built in `build`."""

    def __init__(self, prefix: Path, target_directory: Path) -> None:
        self.prefix = prefix
        self.target_directory = target_directory
        self.include_directory = self.find_directory("ggml-backend.h", "include", "ggml/include")
        self.library_directory = self.find_directory("libggml.so", "lib", "lib64", "build/bin")
        # Backends that are plug-ins are installed beside the programs.
        has_plugins = any(prefix.glob("bin/libggml-*.so"))
        self.backend_directory = prefix / "bin" if has_plugins else self.library_directory

    def find_directory(self, name: str, *candidates: str) -> Path:
        for candidate in candidates:
            if (self.prefix / candidate / name).is_file():
                return self.prefix / candidate
        sys.exit(f"there is no ggml in {self.prefix}: none of {', '.join(candidates)} has {name}")

    def get_compiler_flags(self) -> list[str]:
        directory = self.library_directory
        flags = [f"-I{self.include_directory}", f"-L{directory}", f"-Wl,-rpath,{directory}"]
        return [*flags, "-lggml", "-lggml-base", "-lm"]

    def load_library(self, source: str, functions: Signatures, *flags: str) -> ctypes.CDLL:
        """Compiles `source` after the session, unless that was done with the same headers."""
        functions = {**FUNCTIONS, **functions}
        source = SESSION_SOURCE.read_text() + CUSTOM_OPS_SOURCE.read_text() + source
        source += format_static_assertions(functions)
        digest = hashlib.sha256(source.encode())
        for header in sorted(
            {*self.include_directory.glob("ggml*.h"), *self.prefix.glob("include/llama.h")}
        ):
            digest.update(header.read_bytes())
        path = self.target_directory / f"session-{digest.hexdigest()[:16]}.so"
        if not path.is_file():
            self.compile_library(source, path, flags)
        library = ctypes.CDLL(str(path))
        for name, types in functions.items():
            function = getattr(library, name)
            kinds = ["enum" if type.startswith("enum") else type for type in types]
            function.restype, *function.argtypes = (
                SCALARS.get(kind, ctypes.c_void_p) for kind in kinds
            )
        return library

    def compile_library(self, source: str, path: Path, flags: tuple[str, ...]) -> None:
        # Parallel jobs may compile at the same time.
        temporary_path = path.with_suffix(f".{os.getpid()}")
        command = ["cc", "-O2", "-Wall", "-Wextra", "-Wno-deprecated-declarations", "-shared"]
        command += ["-fPIC", "-x", "c", "-", "-o", str(temporary_path)]
        command += [*self.get_compiler_flags(), *flags]
        if subprocess.run(command, input=source, text=True, check=False).returncode != 0:
            sys.exit(f"cc cannot compile the adapter against the ggml in {self.prefix}")
        temporary_path.replace(path)


def format_static_assertions(functions: Signatures) -> str:
    """Returns C that compiles only if the headers match CONSTANTS and `functions`."""
    assertions = {name: f"{name} == {value}" for name, value in CONSTANTS.items()}
    for name, (result, *parameters) in functions.items():
        signature = f"{result}({', '.join(parameters) or 'void'})"
        assertions[name] = f"__builtin_types_compatible_p(__typeof__({name}), {signature})"
    return "".join(
        f'_Static_assert({assertion}, "this ggml declares {name} differently");\n'
        for name, assertion in assertions.items()
    )


def get_backend_names() -> str:
    """Returns the user's comma-separated choice of devices and backends, or "" for all."""
    return os.environ.get("TEMPER_GGML_BACKENDS", "").replace(" ", "")


def list_devices(ggml: ctypes.CDLL, names: str) -> dict[str, bool]:
    """Maps each device that `names` selects, in the scheduler's order, to whether it is a GPU."""
    devices: dict[str, bool] = {}
    for index in itertools.count():
        if not (device := ggml.get_selected_device(names.encode(), index)):
            break
        devices[ggml.ggml_backend_dev_name(device).decode()] = ggml.get_device_rank(device) < 2
    return devices


def get_byte_count(type: str, value_count: int) -> int:
    # q8_activation exists only in ggml_custom_ops.c.
    _, block_size, block_bytes = (0, 32, 40) if type == "q8_activation" else TYPES[type]
    return value_count // block_size * block_bytes
