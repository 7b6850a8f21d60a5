#!/usr/bin/env python3
"""Times commands at their usual size and at ten times it, on inputs that it makes.

Each runs on one thread. Time is processor time, its workers' included, and memory is the peak of
its largest process; a request is timed by its client. Growth is the ratio of the times over the
ratio of the sizes: 1 is linear. The inputs need 6 GB in the temporary directory.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import scaling_requests as requests
from benchmarks import MIB, ProcessResult, run
from http_load import Server, serve

Node = dict[str, object]
# Synthetic shapes, by their millions of weights.
SHAPES = {135: "smollm2-135m", 1236: "llama-3.2-1b"}
PLANNED_SHAPES = {16: "llama-3.2-1b", 80: "llama-3.1-70b"}  # By layer count.
TINY_MODEL = "synthetic:tiny-llama:f16"
CRASH_LOG = Path(__file__).resolve().parents[2] / "regression/logs/fixed-table.txt"
FINDINGS_PER_SHARD = 20


def make_random_text(letters: int) -> str:
    """The vocabulary of a synthetic model has a token for each capital."""
    return "".join(random.Random(letters).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=letters))


def make_random_graph(count: int, seed: int = 0) -> Iterator[Node]:
    """Most nodes read recent ones, and some read any. Softmax keeps the values finite."""
    generator = random.Random(seed)
    for index in range(count):
        node: Node = {"id": f"n{index}"}
        if index < 2 or generator.random() < 0.1:
            yield node | {"op": "input", "shape": [16, 16]}
            continue
        near, far = generator.randrange(max(0, index - 8), index), generator.randrange(index)
        op = generator.choice(["add", "mul", "dot", "silu", "softmax", "softmax", "softmax"])
        sources = [near] if op in ("silu", "softmax") else [near, far]
        yield node | {"op": op, "in": [f"n{source}" for source in sources]}


def make_graph_with_cycle(count: int) -> Iterator[Node]:
    """Five nodes, far apart, read one another. The case expects no error, and so fails."""
    ring = [count * step // 6 for step in range(1, 6)]
    for index, node in enumerate(make_random_graph(count)):
        if index in ring:
            before = ring[ring.index(index) - 1]
            yield {"id": node["id"], "op": "add", "in": [f"n{before}", "n0"]}
        else:
            yield node


def make_routed_layer(token_count: int) -> Iterator[Node]:
    """Attention, a reduction, routing and experts: the ops of one layer of a mixture of experts."""
    yield {"id": "q", "op": "input", "type": "bf16", "shape": [8, token_count, 64]}
    yield {"id": "kv", "op": "input", "type": "bf16", "shape": [8, 256, 64]}
    yield {"id": "heads", "op": "dense_attention", "in": ["q", "kv", "kv"], "scale": 0.125}
    yield {"id": "sums", "op": "cumsum", "in": ["heads"], "axis": 1}
    yield {"id": "x", "op": "input", "shape": [token_count, 512]}
    yield {"id": "mean", "op": "mean", "in": ["x"], "axes": [1]}
    yield {"id": "logits", "op": "input", "shape": [token_count, 32]}
    yield {"id": "ids", "op": "top_k", "in": ["logits"], "k": 4}
    yield {"id": "gates", "op": "take_along_axis", "in": ["logits", "ids"], "axis": -1}
    yield {"id": "experts", "op": "weights", "type": "mxfp4", "shape": [32, 256, 512]}
    yield {"id": "codes", "op": "cast", "in": ["x"], "type": "q8_activation"}
    yield {"id": "rows", "op": "indexed_linear", "in": ["codes", "experts", "ids"]}


def write_case(path: Path, nodes: Iterable[Node]) -> Path:
    """A node at a time, since a child's peak memory starts from this process's."""
    with path.open("w") as file:
        file.write('{"format": 1, "nodes": [')
        for index, node in enumerate(nodes):
            file.write(("," if index else "") + json.dumps(node))
        file.write("]}")
    return path


class Jobs:
    """Each public method runs one job at a given size."""

    def __init__(self, temper: Path, directory: Path) -> None:
        self._temper = temper
        self._directory = directory

    def _run(self, *arguments: str | Path) -> ProcessResult:
        store = {"TEMPER_MODELS": str(self._directory / "store")}
        return run(self._temper, *arguments, environment=os.environ | store)

    def _model(self, weights: int, mix: str = "q4_k_m") -> Path:
        path = self._directory / f"{weights}-{mix}.gguf"
        if not path.exists():
            source = f"synthetic:{SHAPES[weights]}:{mix}"
            self._run("quantize", source, path, mix, "--no-calibration")
        # Into the page cache, so that no job is timed on the disk.
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
        return path

    def _create(self, source: Path, *flags: str) -> ProcessResult:
        modelfile = self._directory / "Modelfile"
        modelfile.write_text(f"FROM {source}\n")
        process_result = self._run("create", "made", "-f", modelfile, *flags)
        shutil.rmtree(self._directory / "store")
        return process_result

    def _verify(self, weights: int, tokens: int) -> ProcessResult:
        # BOS and a leading space make two.
        prompt = make_random_text(tokens - 2)
        process_result = self._run("verify", self._model(weights), "--prompt", prompt, "--json")
        if (seen := json.loads(process_result.output.splitlines()[-1])["tokens"]) != tokens:
            sys.exit(f"the prompt has {seen} tokens, and should have {tokens}")
        return process_result

    def load(self, weights: int) -> ProcessResult:
        # By then every weight is packed.
        return self._run("run", self._model(weights), "A", "--raw", "--max-tokens", "2")

    def run_speculation(self, tokens: int) -> ProcessResult:
        flags = ["--raw", "--temperature", "0", "--max-tokens", str(tokens)]
        return self._run("run", self._model(min(SHAPES)), "ABAB", *flags)

    def run_draft(self, tokens: int) -> ProcessResult:
        model = self._model(min(SHAPES))
        flags = ["--raw", "--seed", "1", "--max-tokens", str(tokens), "--draft", str(model)]
        return self._run("run", self._model(min(SHAPES), "f16"), "ABAB", *flags)

    def run_schema(self, properties: int) -> ProcessResult:
        schema = json.dumps(requests.make_schema(properties))
        return self._run("run", TINY_MODEL, "A", "--format", schema, "--max-tokens", "16")

    def embed(self, texts: int) -> ProcessResult:
        lines = [make_random_text(20 + index % 40) for index in range(texts)]
        return self._run("embed", "synthetic:tiny-nomic-bert:f16", *lines)

    def plan(self, layers: int) -> ProcessResult:
        model = f"synthetic:{PLANNED_SHAPES[layers]}:q4_k_m"
        return self._run("plan", model, "--rig", "sim:h100", "--json")

    def fuzz_production(self, cases: int) -> ProcessResult:
        flags = ["--profile", "production", "--seed", "1", "--cases", str(cases)]
        return self._run("fuzz", *flags, "--out", self._directory / f"production-{cases}")

    def replay_layer(self, tokens: int) -> ProcessResult:
        return self._run(
            "replay", write_case(self._directory / "case.json", make_routed_layer(tokens))
        )

    def triage(self, lines: int) -> ProcessResult:
        log = self._directory / "crash.log"
        noise = "".join(f"llama_model_loader: - tensor {index}: f32\n" for index in range(lines))
        log.write_text(noise + CRASH_LOG.read_text())
        return self._run("triage", log, "-o", self._directory / f"triaged-{lines}.json")

    @contextmanager
    def serve_tiny_model(self) -> Iterator[Server]:
        model = self._directory / "tiny.gguf"
        self._run("quantize", TINY_MODEL, model, "f16")
        instructions = f'TEMPLATE """{requests.TEMPLATE}"""\nPARAMETER num_ctx 8192\n'
        with serve([self._temper, "serve", "--rig", "cpu"], model, {}, instructions) as server:
            requests.time_schema(requests.OLLAMA, server, 1)  # Loads the model.
            yield server

    def verify_prompt(self, tokens: int) -> ProcessResult:
        return self._verify(min(SHAPES), tokens)

    def verify_model(self, weights: int) -> ProcessResult:
        return self._verify(weights, 5)

    def perplexity(self, tokens: int) -> ProcessResult:
        path = self._directory / "text"
        path.write_text(make_random_text(tokens))
        return self._run("perplexity", self._model(min(SHAPES)), path)

    def create(self, weights: int) -> ProcessResult:
        return self._create(self._model(weights))

    def create_quantized(self, weights: int) -> ProcessResult:
        # Not a K mix, which would give the two shapes different formats.
        return self._create(self._model(weights, "f16"), "--quantize", "q8_0")

    def replay_graph(self, nodes: int) -> ProcessResult:
        return self._run(
            "replay", write_case(self._directory / "case.json", make_random_graph(nodes))
        )

    def replay_directory(self, cases: int) -> ProcessResult:
        directory = self._directory / f"cases-{cases}"
        directory.mkdir()
        for seed in range(cases):
            write_case(directory / f"{seed}.json", make_random_graph(20, seed))
        return self._run("replay", directory)

    def reduce(self, nodes: int) -> ProcessResult:
        case = write_case(self._directory / "failing.json", make_graph_with_cycle(nodes))
        process_result = self._run("reduce", case, "-o", self._directory / "reduced.json", "--json")
        if (left := json.loads(process_result.output)["listed_nodes"]) > 10:
            sys.exit(f"reduce left {left} of {nodes} nodes")
        return process_result

    def report(self, shards: int) -> ProcessResult:
        """Copies of a real campaign and a real finding. Each finding is in some six shards."""
        real, campaign = self._directory / f"real-{shards}", self._directory / f"campaign-{shards}"
        self._run("fuzz", "--cases", "500", "--seed", "1", "--out", real)
        record = json.loads(next(real.glob("*.campaign")).read_text())
        finding = json.loads(self.reduce(30).output)
        generator = random.Random(shards)
        for shard in range(shards):
            directory = campaign / str(shard)
            for number in generator.sample(range(3 * shards), FINDINGS_PER_SHARD):
                finding_directory = directory / str(number)
                finding_directory.mkdir(parents=True)
                write_case(finding_directory / "case.json", make_random_graph(10, number))
                own = finding | {"name": f"wrong_error-{number:08x}"}
                (finding_directory / "finding.jsonl").write_text(json.dumps(own))
            timeline = [[60 * minute, minute] for minute in range(8 * 60)]
            own = record | {"shard": [shard, shards], "seconds": 8 * 3600, "timeline": timeline}
            own["seed"] = str(shard)  # Otherwise the records are copies of one shard's.
            (directory / "copy.campaign").write_text(json.dumps(own))
        return self._run("report", campaign, "-o", self._directory / "report.html")


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    sizes: tuple[int, ...]
    job: Callable[[Jobs, int], ProcessResult]

    def get_command(self) -> str:
        return self.name.split()[0]


ROWS = [
    Row("load", "M weights", tuple(SHAPES), Jobs.load),
    Row("run with speculation", "tokens", (50, 500), Jobs.run_speculation),
    Row("run --draft", "tokens", (20, 200), Jobs.run_draft),
    Row("run --format", "properties", (20, 200), Jobs.run_schema),
    Row("embed", "texts", (200, 2000), Jobs.embed),
    Row("plan on a GPU", "layers", tuple(PLANNED_SHAPES), Jobs.plan),
    Row("verify", "tokens", (32, 320), Jobs.verify_prompt),
    Row("verify", "M weights", tuple(SHAPES), Jobs.verify_model),
    Row("perplexity", "tokens", (2048, 20_480), Jobs.perplexity),
    Row("create", "M weights", tuple(SHAPES), Jobs.create),
    Row("create --quantize", "M weights", tuple(SHAPES), Jobs.create_quantized),
    Row("replay", "nodes", (10_000, 100_000), Jobs.replay_graph),
    Row("replay", "cases", (300, 3000), Jobs.replay_directory),
    Row("replay of a routed layer", "tokens", (256, 2560), Jobs.replay_layer),
    Row("fuzz --profile production", "cases", (10, 100), Jobs.fuzz_production),
    Row("triage", "lines", (2000, 20_000), Jobs.triage),
    Row("reduce", "nodes", (2000, 20_000), Jobs.reduce),
    Row("report", "shards", (16, 160), Jobs.report),
]


def list_requests() -> Iterator[tuple[str, str, int, Callable[[Server, int], float]]]:
    """Yields a route, a unit, the usual size and a function that times that request."""
    for api in requests.APIS:
        yield api.path, "schema properties", 20, partial(requests.time_schema, api)
        yield api.path, "tools", 12, partial(requests.time_tools, api)
        yield api.path, "turns with thoughts", 5, partial(requests.time_history, api)
    for api in (requests.OLLAMA, requests.OPENAI):
        yield api.path, "tokens with logprobs", 100, partial(requests.time_logprobs, api)
    yield requests.OPENAI.path, "choices", 4, requests.time_choices
    yield requests.OPENAI.path, "biases", 30, requests.time_logit_bias
    yield "/api/generate", "words of suffix", 100, requests.time_suffix


def print_row(
    name: str, unit: str, sizes: Sequence[int], seconds: Sequence[float], memory: str = ""
) -> None:
    growth = seconds[1] / seconds[0] * sizes[0] / sizes[1]
    print(
        f"| {name} | {sizes[0]:,} and {sizes[1]:,} {unit} "
        f"| {seconds[0]:.3f}, {seconds[1]:.3f} | {memory} | {growth:.2f} |",
        flush=True,
    )


def main() -> None:
    commands = sorted({row.get_command() for row in ROWS} | {"serve"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", type=Path, default=Path("build/release/temper"))
    parser.add_argument("--only", nargs="+", choices=commands, default=commands)
    arguments = parser.parse_args()

    # Temper starts a thread for each core that it may use.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| Job | Sizes | Seconds | Peak MiB | Growth |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        jobs = Jobs(arguments.temper.absolute(), Path(directory))
        for row in ROWS:
            if row.get_command() not in arguments.only:
                continue
            small, large = (row.job(jobs, size) for size in row.sizes)
            memory = f"{small.peak_bytes / MIB:,.0f}, {large.peak_bytes / MIB:,.0f}"
            print_row(row.name, row.unit, row.sizes, [small.cpu_seconds, large.cpu_seconds], memory)
        if "serve" not in arguments.only:
            return
        with jobs.serve_tiny_model() as server:
            for route, unit, size, time_request in list_requests():
                sizes = (size, 10 * size)
                print_row(route, unit, sizes, [time_request(server, each) for each in sizes])


if __name__ == "__main__":
    main()
