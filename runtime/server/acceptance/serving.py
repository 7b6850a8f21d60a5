"""A `temper serve` on a loopback port with its own store, and minimal clients for it."""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

TIMEOUT_SECONDS = 120  # Long enough for a sanitizer build on a busy machine.
Record = dict[str, Any]


def get_temper_path() -> str:
    return os.environ.get("TEMPER", str(Path(__file__).parents[3] / "build/release/temper"))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition was not met within the timeout")
        time.sleep(0.005)


def make_synthetic_weights(shape: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.gguf")
        command = [get_temper_path(), "quantize", f"synthetic:{shape}:f32", str(path), "f16"]
        subprocess.run(command, check=True, capture_output=True)
        return path.read_bytes()


def compute_digest(blob: bytes) -> str:
    return "sha256:" + hashlib.sha256(blob).hexdigest()


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def get_records(self) -> list[Record]:
        """Parses a JSON, NDJSON or server-sent-events body. Raises on invalid UTF-8."""
        lines = [line.removeprefix("data: ") for line in self.body.decode().split("\n") if line]
        return [{"done": True} if line == "[DONE]" else json.loads(line) for line in lines]

    def get_last_record(self) -> Record:
        return self.get_records()[-1]


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    def send(
        self, path: str, body: Any = None, method: str = "", headers: dict[str, str] | None = None
    ) -> http.client.HTTPConnection:
        """Sends a request, and returns the connection with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(
        self, path: str, body: Any = None, method: str = "", headers: dict[str, str] | None = None
    ) -> Response:
        return read_response(self.send(path, body, method, headers))

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)

    def create(self, name: str, weights: bytes, **fields: Any) -> None:
        self.fetch("/api/blobs/" + compute_digest(weights), weights)
        files = {"model.gguf": compute_digest(weights)}
        status = self.fetch(
            "/api/create", {"model": name, "files": files, **fields}
        ).get_last_record()
        if status != {"status": "success"}:
            raise RuntimeError(status)


def read_response(connection: http.client.HTTPConnection) -> Response:
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


class Server(Client):
    def __init__(self, *flags: str, api_key: str = "", thread_count: int = 1) -> None:
        self.directory = tempfile.TemporaryDirectory()
        self.store = Path(self.directory.name, "store")
        self.log = Path(self.directory.name, "log")
        self.environment = os.environ | {
            "TEMPER_MODELS": str(self.store),
            "OLLAMA_MODELS": str(Path(self.directory.name, "ollama")),
            "TEMPER_API_KEY": api_key,
            "TEMPER_REGISTRY": "",
            "TEMPER_HOST": "127.0.0.1:0",
        }
        command = [
            get_temper_path(),
            "serve",
            "--rig",
            "cpu",
            "--threads",
            str(thread_count),
            *flags,
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        assert self.process.stdout
        with self.process.stdout as output:
            super().__init__(int(output.readline().rpartition(":")[2]))
        self.environment["TEMPER_HOST"] = f"127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        try:
            status = self.process.wait(TIMEOUT_SECONDS)
        finally:
            self.process.kill()
        log = self.log.read_text()
        self.directory.cleanup()
        # A runner's sanitizer report appears only in the log.
        if status != 0 or "Sanitizer" in log:
            raise RuntimeError(f"the server ended with status {status}:\n{log[-20000:]}")

    def run(self, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [get_temper_path(), *arguments]
        return subprocess.run(
            command, env=self.environment, input=stdin, capture_output=True, text=True
        )

    def get_metric(self, name: str) -> float:
        lines = self.fetch("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("temper_" + name))

    def get_runner_pids(self) -> list[int]:
        """Returns the process ids of the server's children."""
        pids = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                if int(path.read_text().rpartition(")")[2].split()[1]) == self.process.pid:
                    pids.append(int(path.parent.name))
        return pids

    def signal_runners(self, number: int) -> None:
        for pid in self.get_runner_pids():
            os.kill(pid, number)


class WebSocket:
    """A minimal RFC 6455 client: unfragmented text frames, with an all-zero mask."""

    def __init__(self, client: Client, origin: str = "http://localhost") -> None:
        self.socket = client.connect()
        self.socket.sendall(
            b"GET /api/ws HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nOrigin: %s\r\n"
            b"Sec-WebSocket-Key: %s\r\n\r\n" % (origin.encode(), base64.b64encode(bytes(16)))
        )
        self.input = self.socket.makefile("rb")
        self.status = int(self.input.readline().split()[1])
        while self.input.readline().strip():
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.input.close()
        self.socket.close()

    def send(self, **message: Any) -> None:
        data = json.dumps(message).encode()
        short = len(data) < 126
        size = bytes([0x80 | len(data)]) if short else struct.pack(">BH", 0xFE, len(data))
        self.socket.sendall(b"\x81" + size + bytes(4) + data)

    def __iter__(self) -> Iterator[Record]:
        while (head := self.input.read(2))[:1] == b"\x81":
            extra = {126: 2, 127: 8}.get(head[1])
            size = int.from_bytes(self.input.read(extra)) if extra else head[1]
            yield json.loads(self.input.read(size).decode())


def is_final_record(record: Record) -> bool:
    return bool(record.get("done") or "error" in record or "embeddings" in record)
