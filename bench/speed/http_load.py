"""Eight clients of Ollama's API, against `temper serve` and Ollama, timed by the clients' clock."""

from __future__ import annotations

import json
import os
import random
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

from benchmarks import TEMPER, Benchmark, BenchmarkConfig, Measurements, run

CLIENTS = 8
PROMPT_TOKENS = 128
COMPLETION_TOKENS = 64
TEXTS_PER_REQUEST = 8
START_SECONDS = 30


class Server:
    """A client of a server with a model named `model`. Each server gets the same unique texts."""

    def __init__(self, address: str, options: dict[str, int]) -> None:
        self.address = address
        self.options = options
        self.random = random.Random(0)
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def text(self, tokens: int) -> str:
        """Return words of one letter, which are one token each in any usual vocabulary."""
        return " ".join(self.random.choices(string.ascii_lowercase, k=tokens))

    def request(self, path: str, body: dict[str, object] | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body | {"model": "model"}).encode()
        response: HTTPResponse = self.opener.open(f"http://{self.address}{path}", data)
        return response

    def is_up(self) -> bool:
        try:
            self.request("/api/version").close()
        except OSError:
            return False
        return True

    def generate(self, prompt: str) -> tuple[float, int]:
        """Return the seconds until the first token, and the number of tokens."""
        options = self.options | {"num_predict": COMPLETION_TOKENS, "num_ctx": 512, "seed": 1}
        start = time.perf_counter()
        body = {"prompt": prompt, "raw": True, "options": options}
        with self.request("/api/generate", body) as stream:
            first = stream.readline()
            wait = time.perf_counter() - start
            return wait, json.loads([first, *stream][-1])["eval_count"]

    def measure_chat_load(self) -> Measurements:
        prompts = [self.text(PROMPT_TOKENS) for _ in range(CLIENTS)]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            waits, counts = zip(*clients.map(self.generate, prompts), strict=True)
        return {
            "8 clients, tokens": sum(counts) / (time.perf_counter() - start),
            "8 clients, 1 / time to first token": 1 / statistics.mean(waits),
        }

    def embed(self, texts: list[str]) -> None:
        with self.request("/api/embed", {"input": texts, "options": self.options}) as response:
            response.read()

    def measure_embedding_load(self) -> Measurements:
        requests = [
            [self.text(self.random.randint(8, 120)) for _ in range(TEXTS_PER_REQUEST)]
            for _ in range(4 * CLIENTS)
        ]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(self.embed, requests))
        seconds = time.perf_counter() - start
        return {"8 clients, embeddings": len(requests) * TEXTS_PER_REQUEST / seconds}


@contextmanager
def serve(
    command: list[object], model: Path, options: dict[str, int], instructions: str = ""
) -> Iterator[Server]:
    """Run a server on a loopback port, with its own store. `instructions` go in the Modelfile."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(f"127.0.0.1:{free.getsockname()[1]}", options)
    with tempfile.TemporaryDirectory() as home, open(Path(home, "log"), "w") as log:
        environment = {
            "HOME": home,
            "PATH": os.defpath,
            "TEMPER_HOST": server.address,
            "OLLAMA_HOST": server.address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(CLIENTS),
        }
        argv = [str(word) for word in command]
        with subprocess.Popen(argv, env=environment, stdout=log, stderr=log) as process:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not server.is_up():
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"{argv[0]} did not start:\n{Path(log.name).read_text()}")
                    time.sleep(0.1)
                Path(home, "model.gguf").symlink_to(model)
                modelfile = Path(home, "Modelfile")
                modelfile.write_text(f"FROM ./model.gguf\n{instructions}")
                run(argv[0], "create", "model", "-f", modelfile, environment=environment)
                yield server
            finally:
                process.terminate()


def make_server_benchmark(
    config: BenchmarkConfig, model: Path, load: Callable[[Server], Measurements], servers: ExitStack
) -> Benchmark:
    flags = ["--rig", "cpu", "--parallel", CLIENTS, "--threads", config.threads]
    running = {TEMPER: servers.enter_context(serve([config.temper, "serve", *flags], model, {}))}
    if config.ollama is not None:
        options = {"num_thread": config.threads, "num_gpu": 0}
        running["ollama"] = servers.enter_context(serve([config.ollama, "serve"], model, options))
    for server in running.values():
        load(server)  # Warm-up: loads the model.
    return Benchmark(model.stem, "/s", {name: partial(load, one) for name, one in running.items()})
