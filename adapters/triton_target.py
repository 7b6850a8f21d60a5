"""Triton as a target: a graph's kernels run on a GPU of the case that is present, and are compiled
for the others."""

import functools
import gc
import importlib.util
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
import triton_prelude
from protocol import Json, TargetError, serve
from python_reproducer import make_export
from torch_lowering import DTYPE_NAMES
from triton_lowering import OPS, Kernel, draw_config, expand_products, write_kernels

PRELUDE = Path(triton_prelude.__file__).read_text()
POINTER_TYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "f8_e4m3": "fp8e4nv",
    "f8_e5m2": "fp8e5",
    "i32": "i32",
    "bool": "u8",
}
# Triton's README lists no older GPUs as supported.
MIN_CAPABILITY = 80
# The errors by which Triton declines a GPU, a type on that GPU, or a tile that exceeds its memory.
LIMIT_MESSAGES = (
    "is not defined for option 'gpu-name'",
    "not supported in this architecture",
    "is not supported on CUDA arch",
    "out of resource",
)
# Triton's own switch, which runs kernels on the CPU and compiles nothing.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# On NVIDIA GPUs, `/`, tl.sqrt and tl.rsqrt are PTX's approximate instructions, within 2 ULP and
# with subnormals flushed to zero. tl.exp(x) is ex2.approx(x * log2(e)): for |x| < 104, rounding
# that constant and that product adds a relative error below 2^-16.
APPROXIMATE = {"relative": 2**-22, "absolute": 2**-126}
EXPONENTIAL = {"relative": 2**-16, "absolute": 2**-119}
CONTRACT = {
    "tensor_cores": True,
    "errors": {
        **dict.fromkeys(("div", "sqrt", "rsqrt", "mean"), APPROXIMATE),
        **dict.fromkeys(("exp", "sigmoid", "silu", "gelu_tanh", "softmax"), EXPONENTIAL),
        "tanh": {"absolute": 2**-21},  # One division, whose quotient is at most 2.
    },
}


class Gpu(NamedTuple):
    capability: int
    device: str | None  # The PyTorch device name, if this GPU is present.


@functools.cache
def list_present_gpus() -> list[Gpu]:
    """Returns this machine's GPUs; none without PyTorch, through which Triton launches."""
    if importlib.util.find_spec("torch") is None or not os.path.exists("/dev/nvidiactl"):
        return []
    import torch

    levels = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [
        Gpu(10 * major + minor, f"cuda:{ordinal}") for ordinal, (major, minor) in enumerate(levels)
    ]


def select_gpus(request: Json) -> list[Gpu]:
    if IS_INTERPRETED:
        return [Gpu(MIN_CAPABILITY, "cpu")]
    present = list_present_gpus()
    if request["rig"] == "sim":
        gpus = [Gpu(level, dict(present).get(level)) for level in request["cards"]]
    elif max(request["cards"], default=0) >= len(present):
        raise TargetError("not_found", f"Triton finds {len(present)} GPUs (it requires PyTorch)")
    else:
        gpus = [present[ordinal] for ordinal in request["cards"]] or present
    gpus = [gpu for gpu in dict.fromkeys(gpus) if gpu.capability >= MIN_CAPABILITY]
    if not gpus:
        raise TargetError("unsupported", "Triton requires a capability of 8.0 or more")
    return gpus


class Program:
    """The source of a request's kernels, and the statements that compile and launch them."""

    def __init__(self, request: Json) -> None:
        self.nodes = expand_products(request["nodes"])
        self.config = draw_config(request["seed"])
        self.kernels = write_kernels(self.nodes, self.config)
        self.source = "\n\n".join([PRELUDE, *(kernel.source for kernel in self.kernels)])
        self.gpus = select_gpus(request)
        self.running_gpu = next((gpu for gpu in self.gpus if gpu.device), None)
        self.leaves = {index: node for index, node in enumerate(self.nodes) if not node["in"]}

    def format_options(self, num_warps: int) -> str:
        return f"num_warps={num_warps}, num_stages={self.config.num_stages}"

    def format_compilations(self, gpu: Gpu) -> Iterator[str]:
        for kernel in self.kernels:
            types = [POINTER_TYPES[self.nodes[buffer]["type"]] for buffer in kernel.buffers]
            warp_counts = [] if gpu == self.running_gpu else [self.config.num_warps]
            # How several dots share their warps depends on the count, so a second one is compiled.
            if len(kernel.precisions) > 1 and not IS_INTERPRETED:
                warp_counts.append(4 if self.config.num_warps == 8 else 8)
            for num_warps in warp_counts:
                yield (
                    f"binary_{kernel.node} = compile_kernel(kernel_{kernel.node}, {types}, "
                    f"{gpu.capability}, {self.format_options(num_warps)})"
                )

    def format_launches(self, device: str) -> Iterator[str]:
        """The statements read each leaf from the variable that is named after it."""
        yield "import torch"
        yield from [] if IS_INTERPRETED else [f"torch.cuda.set_device({device!r})"]
        for index, node in self.leaves.items():
            yield f"v{index} = v{index}.to({device!r})" + ".byte()" * (node["type"] == "bool")
        for kernel in self.kernels:
            node, name = self.nodes[kernel.node], f"v{kernel.node}"
            dtype = "uint8" if node["type"] == "bool" else DTYPE_NAMES[node["type"]]
            yield f"{name} = torch.empty({node['shape']}, dtype=torch.{dtype}, device={device!r})"
            yield f"{name}.view(-1).view(torch.uint8).fill_(255)  # An unwritten float is NaN."
            arguments = ", ".join(f"v{buffer}" for buffer in kernel.buffers)
            yield (
                f"binary_{kernel.node} = kernel_{kernel.node}[({kernel.program_count},)]"
                f"({arguments}, {self.format_options(self.config.num_warps)})"
            )
        outputs = (
            f"'v{node['id']}': v{i}.cpu()" for i, node in enumerate(self.nodes) if "output" in node
        )
        yield f"outputs = {{{', '.join(outputs)}}}"

    def format_statements(self, gpu: Gpu) -> list[str]:
        launches = (
            self.format_launches(gpu.device) if gpu.device and gpu == self.running_gpu else []
        )
        return [*self.format_compilations(gpu), *launches]


@contextmanager
def use_temporary_cache(scratch: str | None) -> Iterator[Path]:
    """Uses an empty cache under `scratch`, so the user's cache is neither read nor written."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = directory
        yield Path(directory)


def execute_program(program: Program, gpu: Gpu, path: Path) -> dict[str, Any]:
    """Returns the program's variables. Triton reads a kernel's source from its file, at `path`."""
    leaves = {}
    if gpu == program.running_gpu:
        import torch_tensors

        leaves = {f"v{i}": torch_tensors.load_leaf(node) for i, node in program.leaves.items()}
    path.write_text("\n".join([program.source, *program.format_statements(gpu)]))
    try:
        return runpy.run_path(str(path), leaves)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(error, file=sys.stderr)
        is_limit = any(message in f"{error} {cause}" for message in LIMIT_MESSAGES)
        summary = getattr(cause, "error_message", None) or cause
        message = f"{type(cause).__name__}: {summary}"
        raise TargetError("unsupported" if is_limit else "internal", message) from error


def make_output(program: Program, kernel: Kernel, gpu: Gpu, variables: dict[str, Any]) -> Json:
    node = program.nodes[kernel.node]
    output: Json = {"node": node["id"], "data": None}
    if gpu == program.running_gpu:
        import torch_tensors

        data = torch_tensors.get_bytes(variables["outputs"][f"v{node['id']}"])
        output |= {"data": data, "gpu": not IS_INTERPRETED}
    if IS_INTERPRETED or not kernel.precisions:
        return output
    ptx = variables[f"binary_{kernel.node}"].asm["ptx"]
    if re.search(r"mma\S*tf32", ptx) and not {"tf32", "tf32x3"} & set(kernel.precisions):
        raise TargetError("internal", "an ieee dot was compiled to instructions of lower precision")
    instruction = re.search(r"\b(tcgen05\.mma|wgmma|mma\.sync)\b", ptx)
    output["kernel"] = instruction[1] if instruction else "fma"
    if node["op"] == "dot":
        is_rounded = instruction and node["precision"] != "16-bit"
        output["precision"] = node["precision"] if is_rounded else "ieee"
    return output


def run(request: Json) -> Json:
    program = Program(request)
    outputs, notes, limits = [], [], []
    with use_temporary_cache(request["scratch"]) as directory:
        for position, gpu in enumerate(program.gpus):
            try:
                variables = execute_program(program, gpu, directory / f"kernels_{position}.py")
            except TargetError as error:
                if error.code != "unsupported" or gpu == program.running_gpu:
                    raise
                limits.append(error)
                continue
            kernels = [
                kernel for kernel in program.kernels if "output" in program.nodes[kernel.node]
            ]
            outputs += [make_output(program, kernel, gpu, variables) for kernel in kernels]
            action = f"ran on {gpu.device}" if gpu == program.running_gpu else "compiled"
            notes.append(f"{action} for {gpu.capability // 10}.{gpu.capability % 10}")
    if not notes:
        raise limits[0]
    return {"outputs": outputs, "message": ", ".join(notes)}


def export(request: Json) -> Json:
    program = Program(request)
    statements = []
    if program.running_gpu:
        import torch_tensors

        statements += ["import torch"]
        statements += [f"v{i} = {torch_tensors.format_leaf(n)}" for i, n in program.leaves.items()]
    statements += [line for gpu in program.gpus for line in program.format_statements(gpu)]
    return make_export(program.source, statements, request, "TRITON_INTERPRET=1 " * IS_INTERPRETED)


def describe(_: Json) -> Json:
    return {
        "protocol": 1,
        "name": "Triton",
        "version": triton.__version__,
        "ops": OPS,
        # The interpreter computes with NumPy, which has neither bf16 nor FP8.
        "types": ["f32", "f16", "i32", "bool"] if IS_INTERPRETED else list(POINTER_TYPES),
        "oldest_card": MIN_CAPABILITY,
        "features": [
            "needs_cards",
            "masks",
            "integer_operands",
            "sequences",
            "export",
            "shared_memory",
        ],
        "contract": CONTRACT,
    }


@triton.jit
def do_nothing(pointer: tl.tensor) -> None:
    pass


def main() -> None:
    if IS_INTERPRETED or os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # Each child would otherwise do this.
    if not IS_INTERPRETED:
        # The first compilation hashes all of Triton, which each child would otherwise do again.
        with use_temporary_cache(None):
            triton_prelude.compile_kernel(do_nothing, ["i32"], MIN_CAPABILITY)
        # Its MLIR context has threads, and a child that collected it would wait for them forever.
        gc.collect()
    serve({"describe": describe, "run": run, "export": export})


if __name__ == "__main__":
    main()
