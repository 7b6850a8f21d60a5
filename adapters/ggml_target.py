"""ggml as a target. install.py starts it with the target directory and ggml's prefix."""

import ctypes
import math
import os
import re
import shlex
import sys
from pathlib import Path

import ggml_binding
from ggml_builder import Call, Graph, Tensor
from ggml_lowering import RULES, get_session_arguments, lower_graphs
from ggml_model import ModelTracer
from ggml_reproducer import format_reproducer
from protocol import Json, TargetError, serve

FEATURES = ["extreme_values", "cards", "threads", "sequences", "huge_graphs", "export"]
FEATURES += ["shared_memory", "softcap", "sinks", "model_traces"]
# Before this release, the CPU's flash attention sums f16 values in f16.
FIRST_F32_ATTENTION_VERSION = [0, 30]

ERRORS = {
    # ggml_gelu looks x up in a table of f16. Rounding x moves the result by 2^-11 |x gelu'(x)|,
    # which is under 1.3 |gelu(x)| + 0.18, and rounding the entry by 2^-11 |gelu(x)|.
    "gelu_tanh": {"relative": 2.3 * 2**-11, "absolute": 0.18 * 2**-11},
    # The adapter's product with the table's magnitudes may underflow too.
    "rope": {"absolute": 2**-148},
}
# The GPU kernels are compiled with fast math, which also flushes subnormals. CUDA's exp then errs
# by up to 2 + 1.2 |x| ulps, its division and roots by 2, and its tanh by 2^-11.
GPU_ERRORS = {
    **{
        op: {"relative": 2**-16, "absolute": 2**-120}
        for op in ("exp", "sigmoid", "silu", "softmax")
    },
    **{op: {"relative": 2**-21, "absolute": 2**-126} for op in ("div", "sqrt")},
    "log": {"relative": 2**-21, "absolute": 2**-21},
    "tanh": {"absolute": 2**-10},
}


def make_contract(version: str, has_gpu: bool) -> Json:
    release = [int(number) for number in re.findall(r"\d+", version)]
    return {
        # ggml_mul_mat converts its second operand to the type that suits the first.
        "rounds_activations": True,
        "quantizes_activations": True,
        "f16_attention": has_gpu or release < FIRST_F32_ATTENTION_VERSION,
        # An angle of up to 256 pi has three roundings, and may deviate by 2^-14 from the table.
        # Vulkan permits its sine an error of 2^-11.
        "rotation_error": 2**-12 + has_gpu * 2**-11,
        "f32": "tf32" if has_gpu else "ieee",
        "tensor_cores": True,
        "finite_only": True,
        "reproducible": not has_gpu,
        "errors": ERRORS | GPU_ERRORS if has_gpu else ERRORS,
    }


class SchedulerRun:
    """One scheduler, and the tensors of its current graph."""

    def __init__(self, ggml: ctypes.CDLL, request: Json, graphs: list[Graph]) -> None:
        self.ggml = ggml
        names = ggml_binding.get_backend_names().encode()
        self.address = ggml.open_session(*get_session_arguments(request, graphs), names)
        self.session = ggml_binding.Session.from_address(self.address)
        self.tensors: list[int] = []
        self.names = {
            backend: ggml.ggml_backend_name(backend).decode()
            for backend in self.session.backends[: self.session.backend_count]
        }
        self.gpus = self.session.backends[: self.session.gpu_count]

    def execute_calls(self, calls: list[Call]) -> None:
        session, tensors = self.session, self.tensors
        named = {"s": self.address, "s->context": session.context, "s->graph": session.graph}
        named |= ggml_binding.CONSTANTS | {"NULL": None}
        for function, arguments, result in calls:
            values = [
                tensors[argument.tensor_index]
                if type(argument) is Tensor
                else named[argument]
                if type(argument) is str
                else argument
                for argument in arguments
            ]
            returned = getattr(self.ggml, function)(*values)
            if result:
                tensors.append(returned)

    def build(self, graph: Graph) -> None:
        self.ggml.begin_graph(self.address, graph.tensor_count)
        self.tensors = []
        self.execute_calls(graph.build)
        if op := self.ggml.find_unsupported_op(self.address):
            raise TargetError("unsupported", f"no backend of ggml supports this {op.decode()}")

    def schedule(self, function: str) -> None:
        if not getattr(self.ggml, function)(self.session.scheduler, self.session.graph):
            raise TargetError("out_of_memory", f"{function} returned false")

    def compute(self, graph: Graph) -> list[Json]:
        self.build(graph)
        self.execute_calls(graph.pins)
        self.schedule("ggml_backend_sched_alloc_graph")
        for leaf, data, _ in graph.fills:
            start = ctypes.byref(ctypes.c_char.from_buffer(data))
            self.ggml.write_tensor(self.tensors[leaf.tensor_index], start)
        status = self.ggml.ggml_backend_sched_graph_compute(
            self.session.scheduler, self.session.graph
        )
        if status != 0:
            raise TargetError("internal", f"computing the graph gave status {status}")
        return [self.read_output(node, tensor) for node, tensor in graph.outputs.items()]

    def read_output(self, node: int, tensor: Tensor) -> Json:
        address = self.tensors[tensor.tensor_index]
        data = ctypes.create_string_buffer(
            ggml_binding.get_byte_count(tensor.type, math.prod(tensor.extents))
        )
        self.ggml.ggml_backend_tensor_get(address, data, 0, len(data))
        backend = self.ggml.ggml_backend_sched_get_tensor_backend(self.session.scheduler, address)
        device_keys: Json = {"gpu": True} if backend in self.gpus else {"precision": "ieee"}
        kernel = "adapter" if tensor.type == "q8_activation" else self.names[backend]
        return {"node": node, "data": data, "kernel": kernel, **device_keys}


class Ggml:
    def __init__(self, installation: ggml_binding.Installation) -> None:
        self.installation = installation
        self.ggml = installation.load_library("", {})

    def load_backends(self) -> None:
        self.ggml.load_backends(bytes(self.installation.backend_directory))

    def check_backend_names(self, names: str) -> None:
        for name in filter(None, names.split(",")):
            # Every selection includes the CPU.
            if name.upper() != "CPU" and len(ggml_binding.list_devices(self.ggml, name)) < 2:
                available = ", ".join(ggml_binding.list_devices(self.ggml, ""))
                print(f"TEMPER_GGML_BACKENDS names '{name}', but this ggml has only {available}")
                sys.stdout.flush()
                os._exit(1)

    def describe(self, _: Json) -> Json:
        self.load_backends()
        names = ggml_binding.get_backend_names()
        self.check_backend_names(names)
        devices = ggml_binding.list_devices(self.ggml, names)
        version = self.ggml.ggml_version().decode()
        target_name = self.installation.target_directory.name
        directories = {self.installation.library_directory, self.installation.backend_directory}
        return {
            "protocol": 1,
            "name": "ggml",
            "version": f"{version} ({target_name}; {', '.join(devices)})",
            "files": sorted(
                str(path) for directory in directories for path in directory.glob("libggml*.so")
            ),
            "ops": list(RULES),
            "types": [*ggml_binding.TYPES, "q8_activation"],
            "max_rank": 4,
            "features": FEATURES,
            "contract": make_contract(version, has_gpu=any(devices.values())),
        }

    def run(self, request: Json) -> Json:
        self.load_backends()
        graphs = lower_graphs(request["nodes"])
        run = SchedulerRun(self.ggml, request, graphs)
        try:
            if request["reserve"]:
                # Reserving modifies a graph, so it uses a separate copy.
                run.build(graphs[0])
                run.schedule("ggml_backend_sched_reserve")
            outputs = [output for graph in graphs for output in run.compute(graph)]
        finally:
            self.ggml.close_session(run.address)
        return {"outputs": outputs, "message": describe_backends(request, run)}

    def export(self, request: Json) -> Json:
        flags = shlex.join(self.installation.get_compiler_flags())
        backends = shlex.quote(str(self.installation.backend_directory))
        command = f"cc reproduce.c -o reproduce {flags} && ./reproduce {backends}"
        return {"extension": "c", "text": format_reproducer(request), "command": command}


def describe_backends(request: Json, run: SchedulerRun) -> str:
    requested_gpu_count = len(request["cards"]) or int(request["rig"] == "cuda")
    # ggml does not report a GPU's capability, so no real GPU can match a simulated one.
    is_fallback = request["rig"] == "sim" or len(run.gpus) < requested_gpu_count
    backends = ", ".join(run.names.values())
    return f"the case's GPUs are absent; ran on {backends}" if is_fallback else f"on {backends}"


def main() -> None:
    # Otherwise ggml starts a debugger at each abort.
    os.environ["GGML_NO_BACKTRACE"] = "1"
    installation = ggml_binding.Installation(Path(sys.argv[2]), Path(sys.argv[1]))
    target, tracer = Ggml(installation), ModelTracer(installation)
    tasks = {"describe": target.describe, "run": target.run, "export": target.export}
    serve({**tasks, **tracer.get_tasks()})


if __name__ == "__main__":
    main()
