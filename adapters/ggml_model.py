"""Traces a model in llama.cpp for `temper verify`. docs/protocol.md describes the messages."""

import array
import ctypes
import math
import os
import queue
import re
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import ggml_binding
from ggml_binding import DEVICE, STRING, TENSOR
from ggml_translation import FileRange, Node, Translation, translate_node
from protocol import AdapterLimitError, Json, TargetError, Tasks

MODEL = "struct llama_model*"
CONTEXT = "struct llama_context*"
CALLBACK = "ggml_backend_sched_eval_callback"
FUNCTIONS = {
    "describe_tensor": ["void", f"const {TENSOR}", "struct tensor_info*"],
    "find_node_device": [DEVICE, f"const {TENSOR}", STRING],
    "read_tensor": ["void", f"const {TENSOR}", "char*"],
    "visit_file_tensors": ["void", STRING, "tensor_visitor"],
    "load_model": [MODEL, STRING, STRING, "int"],
    "tokenize_prompt": ["int", MODEL, STRING, "int", "int32_t*", "int"],
    "open_context": [CONTEXT, MODEL, "int", "int", "enum ggml_type", "bool", CALLBACK],
    "get_output_width": ["int", CONTEXT],
    "decode_tokens": ["int", CONTEXT, "const int32_t*", "int", "int", "float*"],
    "llama_get_memory": ["llama_memory_t", f"const {CONTEXT}"],
    "llama_synchronize": ["void", CONTEXT],
    "llama_free": ["void", CONTEXT],
}
EvaluationCallback = ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p
)
TensorVisitor = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t)

VIEW_OPS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
SUMMING_OPS = ("MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT")
DEFAULT_TOKEN_COUNT = 32  # For a model without a tokenizer.


class TensorInfo(ctypes.Structure):
    """Mirrors `struct tensor_info` of ggml_model.c."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("op", ctypes.c_char_p),
        ("type", ctypes.c_char_p),
        ("extents", ctypes.c_int64 * 4),
        ("byte_count", ctypes.c_size_t),
        ("parameters", ctypes.c_int32 * 16),
        ("sources", ctypes.c_void_p * 16),
    )


def list_model_files(path: str) -> list[str]:
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path)):
        return [path]
    return [f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf" for part in range(int(split[2]))]


def find_stage(name: str) -> str | None:
    """Returns the stage that llama.cpp's name of a tensor belongs to, if it shows one."""
    if layer := re.match(r"(?:[\w.]+-|cache_[kv]_l)(\d+)\b", name):
        return f"layer {layer[1]}"
    return "output" if name == "norm" or name.startswith("result_") else None


def is_finite(data: bytes | bytearray) -> bool:
    return math.isfinite(sum(memoryview(data).cast("f")))


class ModelRun:
    """A loaded model. `send` passes a message to Temper, and returns at its next request."""

    def __init__(self, llama: ctypes.CDLL, request: Json, send: Callable[[Json], None]) -> None:
        self.llama, self.request, self.send = llama, request, send
        self.backend_names = (
            b"CPU" if request["rig"] == "cpu" else ggml_binding.get_backend_names().encode()
        )
        self.model = llama.load_model(
            os.fsencode(request["path"]), self.backend_names, request["gpu_layers"]
        )
        if not self.model:
            raise TargetError("invalid_model", "llama.cpp cannot load the model")
        self.devices = ggml_binding.list_devices(llama, self.backend_names.decode())
        if request["rig"] == "cuda" and not any(self.devices.values()):
            raise TargetError("not_found", f"llama.cpp has only {', '.join(self.devices)}")
        self.stored_tensors: dict[str, FileRange] = {}
        for path in list_model_files(request["path"]):
            self.index_file(path)
        self.tokens = self.tokenize_prompt()
        self.context = 0
        self.stage = ""
        # Of the node that is being computed.
        self.translation = Translation(self.stored_tensors, Path(request["scratch"]) / "inputs")
        self.announcement: Json = {}

    def index_file(self, path: str) -> None:
        def add_tensor(name: bytes, offset: int, size: int) -> None:
            self.stored_tensors[name.decode(errors="replace")] = FileRange(path, offset, size)

        self.llama.visit_file_tensors(os.fsencode(path), TensorVisitor(add_tensor))

    def tokenize_prompt(self) -> "array.array[int]":
        text = self.request["prompt"].encode()
        # Normalization may expand a character, and special tokens are added.
        tokens = array.array("i", [0]) * (4 * len(text) + 16)
        count = self.llama.tokenize_prompt(self.model, text, len(text), *tokens.buffer_info())
        if count == 0:
            raise TargetError(
                "invalid_argument", "the prompt is empty, and this model adds no BOS token"
            )
        return tokens[:count] if count > 0 else array.array("i", range(DEFAULT_TOKEN_COUNT))

    def describe_tensor(self, address: int, with_sources: bool = True) -> Node:
        info = TensorInfo()
        self.llama.describe_tensor(address, ctypes.byref(info))

        def read_bytes() -> bytearray:
            data = bytearray(info.byte_count)
            self.llama.read_tensor(address, (ctypes.c_char * len(data)).from_buffer(data))
            return data

        sources = info.sources if with_sources else ()
        return Node(
            name=info.name.decode(errors="replace"),
            op=info.op.decode(),
            type=info.type.decode().lower(),
            shape=list(reversed(info.extents)),
            byte_count=info.byte_count,
            parameters=bytes(info.parameters),
            sources=[source and self.describe_tensor(source, False) for source in sources],
            read_bytes=read_bytes,
        )

    def prepare_node(self, address: int, node: Node) -> bool:
        """Reads the inputs of `node`, which it may overwrite. Returns whether it can be checked."""
        self.llama.llama_synchronize(self.context)
        self.stage = find_stage(node.name) or self.stage
        device = self.llama.find_node_device(address, self.backend_names)
        backend = self.llama.ggml_backend_dev_name(device).decode()
        gpu_index = list(self.devices).index(backend) if self.devices.get(backend) else None
        self.announcement = {
            "node": node.name,
            "op": node.op,
            "stage": self.stage,
            "backend": backend,
        }
        self.announcement["gpu"] = gpu_index is not None
        self.translation = Translation(self.stored_tensors, self.translation.path, gpu_index)
        try:
            translate_node(self.translation, node)
        except AdapterLimitError as error:
            self.announcement["unchecked"] = str(error)
            return False
        self.announcement |= self.translation.to_json(self.request["threads"])
        return True

    def send_output(self, data: bytearray) -> None:
        self.send({"output": self.write_file("output", self.translation.convert_output(data))})

    def write_file(self, name: str, data: bytes | bytearray) -> Json:
        path = Path(self.request["scratch"]) / name
        path.write_bytes(data)
        return FileRange(str(path), 0, len(data))._asdict()

    def trace_node(self, address: int, is_before: bool) -> bool:
        """Sends every node, before and after it is computed."""
        node = self.describe_tensor(address, with_sources=is_before)
        if not is_before:
            if "unchecked" not in self.announcement:
                self.send_output(node.read_bytes())
        elif node.op in VIEW_OPS or node.byte_count == 0:
            return False
        else:
            # A sum of thousands of terms in f16 has no useful bound.
            if node.op in SUMMING_OPS:
                self.llama.require_f32_sums(address)
            self.prepare_node(address, node)
            self.send(self.announcement)
        return True

    def find_overflow(self, address: int, is_before: bool) -> bool:
        """Leaves the accumulators as they are, and sends only a sum that is not finite."""
        node = self.describe_tensor(address, with_sources=is_before)
        if is_before:
            # A node's inputs are computed only if the callback asks for them.
            self.announcement = {}
            if node.op in SUMMING_OPS and node.type == "f32" and node.byte_count > 0:
                self.prepare_node(address, node)
        elif "case" in self.announcement and not is_finite(data := node.read_bytes()):
            self.send(self.announcement)
            self.send_output(data)
        return True

    def run_prompt(self, on_node: Callable[[int, bool], bool] | None) -> bytes:
        """Returns the model's outputs for each token. The last token has a pass of its own."""

        def call_or_exit(address: int, is_before: bool, _: int) -> bool:
            try:
                return bool(on_node and on_node(address, is_before))
            except Exception:  # ctypes would discard it, and llama.cpp would continue.
                traceback.print_exc()
                os._exit(1)

        request, token_count = self.request, len(self.tokens)
        callback = EvaluationCallback(call_or_exit) if on_node else None
        cache_type = ggml_binding.TYPES[request["cache_type"]].number
        settings = (request["threads"], cache_type, request["flash_attention"])
        self.context = self.llama.open_context(self.model, token_count, *settings, callback)
        if not self.context:
            raise TargetError("invalid_argument", "llama.cpp cannot create a context")
        outputs = array.array("f", [0]) * (token_count * self.llama.get_output_width(self.context))
        is_decoder = self.llama.llama_get_memory(self.context)
        starts = (
            [*range(0, token_count - 1, request["batch"]), token_count - 1] if is_decoder else [0]
        )
        tokens_address, outputs_address = self.tokens.buffer_info()[0], outputs.buffer_info()[0]
        for first, end in zip(starts, [*starts[1:], token_count], strict=True):
            self.stage = "layer 0"
            if status := self.llama.decode_tokens(
                self.context, tokens_address, first, end - first, outputs_address
            ):
                raise TargetError("internal", f"llama_decode returned {status}")
        self.llama.llama_free(self.context)
        return bytes(outputs)

    def run_all_passes(self) -> Json:
        traced = self.write_file("traced", self.run_prompt(self.trace_node))
        normal = self.run_prompt(None)
        if not is_finite(normal):
            self.run_prompt(self.find_overflow)
        return {
            "tokens": list(self.tokens),
            "traced": traced,
            "normal": self.write_file("normal", normal),
        }


class ModelTracer:
    """Runs the model in a thread, which is suspended inside llama.cpp between two requests."""

    def __init__(self, installation: ggml_binding.Installation) -> None:
        self.installation = installation
        self.responses: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self.resume_signal = threading.Semaphore(0)

    def get_tasks(self) -> Tasks:
        return {"start_model": self.start_model, "resume_model": self.resume_model}

    def start_model(self, request: Json) -> Json:
        threading.Thread(target=self.run_model, args=[request], daemon=True).start()
        return self.responses.get()

    def resume_model(self, _: Json) -> Json:
        self.resume_signal.release()
        return self.responses.get()

    def send_and_wait(self, response: Json) -> None:
        self.responses.put(response)
        self.resume_signal.acquire()

    def load_library(self) -> ctypes.CDLL:
        installation = self.installation
        if not (installation.library_directory / "libllama.so").is_file():
            raise TargetError(
                "not_found", f"{installation.library_directory} has ggml, but no libllama.so"
            )
        source = Path(__file__).with_suffix(".c").read_text()
        llama = installation.load_library(
            source, FUNCTIONS, f"-I{installation.prefix}/include", "-lllama"
        )
        llama.load_backends(bytes(installation.backend_directory))
        return llama

    def run_model(self, request: Json) -> None:
        try:
            self.responses.put(
                ModelRun(self.load_library(), request, self.send_and_wait).run_all_passes()
            )
        except TargetError as error:
            self.responses.put({"error": error.code, "message": str(error)})
        except BaseException:
            traceback.print_exc()
            os._exit(1)
