#!/usr/bin/env python3
"""Clients cancel, disconnect, switch models and overfill the queue, while runners are killed.

Checks that every request gets exactly one final record, that none starves, and that the server's
memory, threads and descriptors do not grow. $TEMPER names the program, which may be sanitized.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Record, Server, WebSocket, is_final_record, make_synthetic_weights, wait_until

SHAPES = ["tiny-llama", "tiny-gemma3", "tiny-qwen3"]
ROUND_COUNT = 4  # The server's resources are measured after each, when it is idle.
MEMORY_SLACK = 1.25  # Relative to the first round, which fills the allocator's arenas.


class SimulatedClient:
    def __init__(self, server: Server, seed: int) -> None:
        self.server = server
        self.random = random.Random(seed)
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.longest_seconds = 0.0

    def make_request(self) -> Record:
        rng = self.random
        return {
            "model": rng.choice(SHAPES),
            "prompt": "once upon a time " * rng.randint(1, 8),
            "options": {"num_predict": rng.randint(1, 24), "num_ctx": rng.choice([256, 512])},
            "stream": rng.random() < 0.7,
            "priority": rng.choice([-1, 0, 0, 0, 1]),
            "keep_alive": rng.choice([0, 0.05, 60, -1]),
        }

    def record_outcome(self, records: list[Record], status: int) -> None:
        if [index for index, record in enumerate(records) if is_final_record(record)] != [
            len(records) - 1
        ]:
            raise AssertionError(f"expected exactly one final record, at the end: {records}")
        error = str(records[-1].get("error", ""))
        causes = {"is busy": "queue full", "signal 9": "killed", "was cancelled": "cancelled"}
        found = [name for expected_text, name in causes.items() if expected_text in error]
        if (error or status != 200) and not found:
            raise AssertionError(f"an error with an unexpected cause: {status} {records[-1]}")
        self.outcomes[found[0] if found else "done"] += 1
        if "queue full" in found:
            time.sleep(self.random.uniform(0, 0.5))

    def generate(self) -> None:
        response = self.server.fetch("/api/generate", self.make_request())
        self.record_outcome(response.get_records(), response.status)

    def complete(self) -> None:
        response = self.server.fetch("/v1/completions", self.make_request() | {"stream": True})
        self.record_outcome(response.get_records(), response.status)

    def embed(self) -> None:
        request = self.make_request() | {"input": ["a", "b c"] * 3}
        del request["prompt"]
        response = self.server.fetch("/api/embed", request)
        self.record_outcome(response.get_records(), response.status)

    def disconnect(self) -> None:
        with contextlib.closing(
            self.server.send("/api/generate", self.make_request())
        ) as connection:
            if self.random.random() < 0.5:
                connection.getresponse().close()
            else:
                time.sleep(self.random.uniform(0, 0.3))
        self.outcomes["disconnected"] += 1

    def use_websocket(self) -> None:
        calls: dict[str, list[Record]] = {name: [] for name in "abc"}
        with WebSocket(self.server) as socket:
            for name in calls:
                socket.send(id=name, type="generate", **self.make_request())
            time.sleep(self.random.uniform(0, 0.2))
            socket.send(id="b", type="cancel")
            for record in socket:
                calls[record["id"]].append(record)
                if all(any(map(is_final_record, records)) for records in calls.values()):
                    break
        for records in calls.values():
            self.record_outcome(records, 200)

    def run_until(self, deadline: float) -> None:
        actions = [self.generate, self.complete, self.embed, self.disconnect, self.use_websocket]
        while (start := time.monotonic()) < deadline:
            self.random.choice(actions)()
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - start)


def kill_runners(server: Server, deadline: float, rng: random.Random) -> int:
    kill_count = 0
    while time.monotonic() < deadline:
        time.sleep(rng.uniform(0.2, 2))
        if pids := server.get_runner_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice(pids), signal.SIGKILL)
                kill_count += 1
    return kill_count


def measure_idle_resources(server: Server) -> dict[str, int]:
    wait_until(
        lambda: server.get_metric("requests_waiting") + server.get_metric("requests_running") == 0
    )
    for shape in SHAPES:
        server.fetch("/api/generate", {"model": shape, "keep_alive": 0})
    wait_until(lambda: server.get_metric("runners") == 0 and not server.get_runner_pids())
    time.sleep(0.5)  # For the last connection's worker.
    directory = Path("/proc", str(server.process.pid))
    pages = int((directory / "statm").read_text().split()[1])
    return {
        "threads": len(os.listdir(directory / "task")),
        "descriptors": len(os.listdir(directory / "fd")),
        "memory_kib": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sanitized", action="store_true", help="do not check memory growth")
    flags = parser.parse_args()

    with Server("--max-loaded", "2", "--max-queue", "32", "--parallel", "3") as server:
        for shape in SHAPES:
            server.create(shape, make_synthetic_weights(shape))
        start = measure_idle_resources(server)
        clients = [
            SimulatedClient(server, flags.seed * flags.clients + n) for n in range(flags.clients)
        ]
        rng, kill_count, idle_resources = random.Random(flags.seed), 0, []
        for _ in range(ROUND_COUNT):
            deadline = time.monotonic() + flags.seconds / ROUND_COUNT
            with ThreadPoolExecutor(len(clients)) as threads:
                futures = [threads.submit(client.run_until, deadline) for client in clients]
                kill_count += kill_runners(server, deadline, rng)
                for future in futures:
                    future.result()
            idle_resources.append(measure_idle_resources(server))
        summary = {
            "endings": sum((client.outcomes for client in clients), collections.Counter[str]()),
            "longest_seconds": round(max(client.longest_seconds for client in clients), 1),
            "kills": kill_count,
            "loads": int(server.get_metric("loads")),
            "evictions": int(server.get_metric("evictions")),
            "at_rest": idle_resources,
        }
    print(json.dumps(summary))

    limits = {
        "descriptors": start["descriptors"],
        "threads": start["threads"] + 16,  # Two pools keep up to 8 idle workers each.
        "memory_kib": idle_resources[0]["memory_kib"] * MEMORY_SLACK,
    }
    if flags.sanitized:  # A sanitizer retains freed memory.
        del limits["memory_kib"]
    exceeded = [
        name for name, limit in limits.items() if any(rest[name] > limit for rest in idle_resources)
    ]
    if exceeded:
        print("Resources that exceed their limit:", *exceeded, file=sys.stderr)
    return 1 if exceeded else 0


if __name__ == "__main__":
    sys.exit(main())
