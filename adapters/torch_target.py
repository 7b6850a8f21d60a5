"""PyTorch as a target. install.py starts it with the mode: mixed, eager or compile."""

import importlib
import os
import sys
from typing import Any, NamedTuple

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch
import torch_lowering
import torch_tensors
from protocol import Json, TargetError, serve
from python_reproducer import make_export

# Compiling a case takes several hundred times as long as running it eagerly.
COMPILED_CASE_PERIOD = 256
MATMUL_OPS = ("dot", "linear", "indexed_linear", "dense_attention")
CONTRACT = {
    "tensor_cores": True,
    "rounds_products": True,
    "excess_precision": True,  # Inductor keeps 16-bit intermediates in f32.
    # On x86 this is MKL's vsSqrt in the mode VML_HA, which is within 1 ULP, not correctly rounded.
    "errors": {"sqrt": {"relative": 2**-23}},
}


class Settings(NamedTuple):
    device: str
    is_compiled: bool
    allows_tf32: bool


def select_device(request: Json) -> str:
    if request["rig"] == "cpu":
        return "cpu"
    ordinal = 0 if request["rig"] == "sim" else next(iter(request["cards"]), 0)
    if ordinal < torch.cuda.device_count():
        return f"cuda:{ordinal}"
    if request["rig"] == "cuda":
        raise TargetError("not_found", f"PyTorch finds {torch.cuda.device_count()} GPUs")
    return "cpu"


def format_call(request: Json, settings: Settings) -> list[str]:
    """Returns the statements that compute `outputs` from `graph` and `inputs`."""
    lines = [f"torch.set_num_threads({request['threads']})"]
    if settings.device != "cpu":
        lines += [
            f"torch.backends.cuda.matmul.allow_tf32 = {settings.allows_tf32}",
            "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
            "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
            f"inputs = [x.to({settings.device!r}) for x in inputs]",
        ]
    if settings.is_compiled:
        lines += ["torch.compiler.reset()", "graph = torch.compile(graph, fullgraph=True)"]
    return [*lines, "outputs = graph(*inputs)"]


class Torch:
    def __init__(self, mode: str) -> None:
        self.mode = mode

    def select_settings(self, request: Json) -> Settings:
        device = select_device(request)
        is_sampled = request["seed"] % COMPILED_CASE_PERIOD == COMPILED_CASE_PERIOD - 1
        # PyTorch has one switch for all products.
        allows_tf32 = device != "cpu" and all(
            node.get("precision") == "tf32" for node in request["nodes"] if node["op"] in MATMUL_OPS
        )
        is_compiled = self.mode == "compile" or (self.mode == "mixed" and is_sampled)
        return Settings(device, is_compiled, allows_tf32)

    def describe(self, _: Json) -> Json:
        return {
            "protocol": 1,
            "name": "PyTorch",
            "version": f"{torch.__version__} ({self.mode})",
            "ops": ["weights", *torch_lowering.EXPRESSIONS],
            "types": list(torch_lowering.DTYPE_NAMES),
            "features": [
                *("empty_extents", "extreme_values", "threads", "cards"),
                *("integer_operands", "softcap", "sinks", "export", "shared_memory"),
            ],
            "contract": CONTRACT,
        }

    def run(self, request: Json) -> Json:
        nodes, settings = request["nodes"], self.select_settings(request)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = request["scratch"]
        source = "\n".join([torch_lowering.format_graph(nodes), *format_call(request, settings)])
        namespace: dict[str, Any] = {
            "inputs": [torch_tensors.load_leaf(node) for node in nodes if not node["in"]]
        }
        try:
            exec(source, namespace)
            tensors = {int(name[1:]): value.cpu() for name, value in namespace["outputs"].items()}
        except Exception as error:
            is_unsupported = "not implemented for" in str(error)
            message = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            print(error, file=sys.stderr)
            raise TargetError("unsupported" if is_unsupported else "internal", message) from error
        kernel = "torch.compile" if settings.is_compiled else "eager"
        details: Json = {"kernel": kernel, "gpu": settings.device != "cpu"}
        details |= {} if settings.allows_tf32 else {"precision": "ieee"}
        outputs = []
        for index, tensor in tensors.items():
            dtype = getattr(torch, torch_lowering.DTYPE_NAMES[nodes[index]["type"]])
            if (tensor.dtype, list(tensor.shape)) != (dtype, nodes[index]["shape"]):
                raise TargetError("internal", f"{nodes[index]['op']} has a wrong shape or dtype")
            outputs.append({"node": index, "data": torch_tensors.get_bytes(tensor), **details})
        return {"outputs": outputs, "message": f"{kernel} on {settings.device}"}

    def export(self, request: Json) -> Json:
        nodes = request["nodes"]
        leaves = [f"    {torch_tensors.format_leaf(node)}," for node in nodes if not node["in"]]
        statements = ["inputs = [", *leaves, "]"]
        statements += format_call(request, self.select_settings(request))
        return make_export(torch_lowering.format_graph(nodes), statements, request)


def main() -> None:
    target = Torch(sys.argv[1])
    # Each child would otherwise import the compiler. With a GPU, that import may initialize CUDA.
    if target.mode != "eager" and not os.path.exists("/dev/nvidiactl"):
        importlib.import_module("torch._inductor.compile_fx")
    serve({"describe": target.describe, "run": target.run, "export": target.export})


if __name__ == "__main__":
    main()
