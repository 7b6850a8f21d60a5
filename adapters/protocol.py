"""The target side of the protocol, for libraries that may abort and are slow to load."""

import json
import os
import resource
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

Json = dict[str, Any]
Tasks = Mapping[str, Callable[[Json], Json]]

# The exit status of a child that has sent its response and must be replaced by a new child.
RESTART_EXIT_STATUS = 75


class TargetError(Exception):
    """An error response. `code` is one of Temper's error codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class AdapterLimitError(TargetError):
    """Skips a case that the library could run, but its adapter cannot."""

    def __init__(self, message: str) -> None:
        super().__init__("unsupported", f"a limit of the adapter, not of the library: {message}")


def run_task(tasks: Tasks, request: Json) -> Json:
    """Returns the response to `request`.

    With the feature `shared_memory`, the task gets each leaf's "data" as a writable memoryview,
    and may return any contiguous buffer as an output's "data".
    """
    task = tasks[request["task"]]
    if request["task"] == "describe":
        description = task(request)
        return description | {"features": [*description.get("features", []), "restart"]}
    if "tensor_file" not in request:
        return task(request)
    with open(request["tensor_file"], "r+b") as file:
        leaves = memoryview(bytearray(os.fstat(file.fileno()).st_size))
        file.readinto(leaves)
        for node in request["nodes"]:
            if "offset" in node:
                node["data"] = leaves[node["offset"] : node["offset"] + node["size"]]
        response = task(request)
        end = len(leaves)
        for output in response.get("outputs", []):
            if output["data"] is not None:
                output["offset"] = end
                end += file.write(output.pop("data"))
    return response


def send_response(responses: BinaryIO, response: Json) -> None:
    responses.write(json.dumps(response).encode() + b"\n")
    responses.flush()


def handle_requests(tasks: Tasks, responses: BinaryIO) -> int:
    """Handles requests until stdin ends or a task fails. Returns the exit status of the child."""
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if request["task"] == "restart":
            send_response(responses, {})
            return RESTART_EXIT_STATUS
        try:
            send_response(responses, run_task(tasks, request))
        except TargetError as error:
            send_response(responses, {"error": error.code, "message": str(error)})
            if error.code not in ("unsupported", "not_found"):
                return RESTART_EXIT_STATUS
    return 0


def serve(tasks: Tasks) -> None:
    """Handles requests with `tasks` in a forked child, so a crash costs a fork, not a restart.

    The caller loads the library first, but must not open devices: CUDA is not fork-safe.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Redirect the library's stdout to the log, to keep it out of the responses.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    while True:
        if (child := os.fork()) == 0:
            try:
                os._exit(handle_requests(tasks, responses))
            except Exception:
                traceback.print_exc()
                os._exit(1)
        _, status = os.waitpid(child, 0)
        if status == 0:
            return
        if os.waitstatus_to_exitcode(status) != RESTART_EXIT_STATUS:
            send_response(responses, {"died": status})
