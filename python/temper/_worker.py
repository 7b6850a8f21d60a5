"""Calls a kernel in a child process, so that a crash or a hang is a result."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle

from temper._arrays import Array, is_on_accelerator, pack_array, to_array

StartMethod = Literal["auto", "fork", "spawn"]
Framework = Literal["numpy", "torch"]

STARTUP_TIMEOUT = 300
OMP_PAUSE_HARD = 2
SPAWN_SOURCE = """\
import sys
sys.path[:] = sys.argv[2:]
from temper._worker import serve_spawned
serve_spawned(int(sys.argv[1]))
"""


class Failure(NamedTuple):
    kind: str  # Reduction preserves it: "mismatch", "timeout", a signal or an exception's type.
    message: str


class Output(NamedTuple):
    array: Array
    is_on_accelerator: bool


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    framework: Framework
    device: str

    def convert_input(self, array: Array) -> Any:
        if self.framework == "numpy":
            return array
        import torch

        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        if array.size > 0:
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(pack_array(array)[2]))
        return tensor.to(self.device)

    def call(self, inputs: list[Array], keywords: dict[str, Any]) -> Output | Failure:
        try:
            result = self.function(*(self.convert_input(x.copy()) for x in inputs), **keywords)
            array = to_array(result, "the kernel's result", is_output=True)
            return Output(array, is_on_accelerator(result))
        except Exception as error:
            return Failure(type(error).__name__, f"the kernel raised:\n{traceback.format_exc()}")


def serve_calls(kernel: Kernel, connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    connection.send(None)
    with contextlib.suppress(EOFError):
        while True:
            result = kernel.call(*connection.recv())
            sys.stdout.flush()
            connection.send(result)


def serve_spawned(descriptor: int) -> None:
    connection = Connection(descriptor)
    serve_calls(pickle.loads(connection.recv_bytes()), connection)


def list_mapped_files() -> set[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {line[line.index("/") :] for line in lines if "/" in line}


def is_fork_safe() -> bool:
    """A forked child can use neither its parent's GPU driver nor the threads of JAX."""
    devices = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(devices):
                return False
    return "jax" not in sys.modules


def release_openmp_threads() -> None:
    """GNU OpenMP would wait forever, in a forked child, for the threads of its parent."""
    for path in list_mapped_files():
        if Path(path).name.startswith("libgomp"):
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(path).omp_pause_resource_all(OMP_PAUSE_HARD)


class Worker:
    """The child starts at the first call, and again after it has died or been stopped."""

    def __init__(self, kernel: Kernel, start_method: StartMethod) -> None:
        self.kernel = kernel
        self.is_forked = start_method == "fork" or (start_method == "auto" and is_fork_safe())
        self.child: tuple[int, Connection] | None = None

    def fork_child(self, parent_end: Connection, child_end: Connection) -> int:
        release_openmp_threads()
        sys.stdout.flush()
        sys.stderr.flush()
        if (process_id := os.fork()) == 0:
            try:
                parent_end.close()
                serve_calls(self.kernel, child_end)
            finally:
                os._exit(1)
        return process_id

    def spawn_child(self, child_end: Connection) -> int:
        os.set_inheritable(child_end.fileno(), True)
        arguments = ["-c", SPAWN_SOURCE, str(child_end.fileno()), *map(str, sys.path)]
        return os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ)

    def pickle_kernel(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self.kernel))
        except Exception as error:
            raise TypeError(
                "the kernel must be pickled to run in a spawned process, and cannot be. Pass a "
                f"function that is defined at the top level of an importable module: {error}"
            ) from error

    def start(self) -> Connection:
        pickled_kernel = None if self.is_forked else self.pickle_kernel()
        connection, child_end = Pipe()
        with child_end:
            if pickled_kernel:
                self.child = self.spawn_child(child_end), connection
            else:
                self.child = self.fork_child(connection, child_end), connection
        try:
            if pickled_kernel:
                connection.send_bytes(pickled_kernel)
            if not connection.poll(STARTUP_TIMEOUT):
                raise TimeoutError
            connection.recv()
        except (EOFError, OSError) as error:
            raise RuntimeError("the kernel's process did not start; see its stderr") from error
        return connection

    def stop(self) -> int:
        """Kills the child, if there is one. Returns its exit code, or minus its signal."""
        if not self.child:
            return 0
        (process_id, connection), self.child = self.child, None
        os.kill(process_id, signal.SIGKILL)
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])

    def call(
        self, inputs: list[Array], keywords: dict[str, Any], timeout: float
    ) -> Output | Failure:
        connection = self.child[1] if self.child else self.start()
        try:
            connection.send((inputs, keywords))
            if not connection.poll(timeout):
                self.stop()
                return Failure("timeout", f"the kernel did not return within {timeout:g} s")
            result: Output | Failure = connection.recv()
        except (EOFError, OSError):
            code = self.stop()
            cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            return Failure(cause, f"the kernel's process {cause}")
        if isinstance(result, Failure) and "CUDA" in result.message:
            self.stop()  # Most CUDA errors persist until the process ends.
        return result
