"""Prefill, decode, start and memory, against llama.cpp's programs and the hardware's ceilings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import (
    CEILING,
    MIB,
    TEMPER,
    Benchmark,
    BenchmarkConfig,
    Contender,
    Measurements,
    run,
)

CONTEXT = 4096


@dataclass(frozen=True)
class Workload:
    """Each sequence reads a prompt, and then generates. A prompt of one token is not timed."""

    prompt: int
    generate: int
    sequences: int = 1

    def rows(self, prefill: float, decode: float) -> Measurements:
        rows = {}
        if self.prompt > 1:
            rows[f"prefill {self.prompt}"] = prefill
        if self.generate > 0:
            depth = f" after {self.prompt}" if self.prompt > 1 else ""
            sequences = f" x {self.sequences}" if self.sequences > 1 else ""
            rows[f"decode{depth}{sequences}"] = decode
        return rows


WORKLOADS = {
    "prefill": Workload(512, 0),
    "decode": Workload(1, 64),
    "long": Workload(CONTEXT, 64),
    "few": Workload(1, 32, 3),
    "parallel": Workload(1, 32, 8),
}


def list_peers(config: BenchmarkConfig) -> Iterator[tuple[str, Path, list[str]]]:
    """Yield a name, the directory of programs, and flags. Repacking wins only some rows."""
    if config.llama_cpp is None:
        return
    yield "llama.cpp", config.llama_cpp, []
    if config.repacks:
        yield "llama.cpp -rtr", config.llama_cpp, ["-rtr"]


def measure_temper_rates(config: BenchmarkConfig, model: Path, work: Workload) -> Measurements:
    def rate(phase: str, prompt: int, depth: int, generate: int) -> float:
        result = run(
            *(config.temper, "bench", model, "--rig", "cpu", "--threads", config.threads),
            *("--prompt", prompt, "--depth", depth, "--generate", generate),
            *("--parallel", work.sequences, "--json", "--no-speculation"),
        )
        return float(result.json()[f"{phase}_tokens_per_second"])

    return work.rows(
        rate("prefill", work.prompt, 0, 0) if work.prompt > 1 else 0,
        rate("decode", 0, work.prompt, work.generate) if work.generate > 0 else 0,
    )


def measure_peer_rates(command: list[object], work: Workload) -> Measurements:
    context = work.sequences * (work.prompt + work.generate) + 256
    sizes = ("-npp", work.prompt, "-ntg", work.generate, "-npl", work.sequences, "-c", context)
    process_result = run(*command, *sizes)
    table = re.findall(r"^\| *\d+ \|.*", process_result.output + process_result.log, re.MULTILINE)
    cells = table[-1].split("|")
    return work.rows(float(cells[6]), float(cells[8]))


def measure_ceilings(config: BenchmarkConfig, model: Path, work: Workload) -> Measurements:
    sizes = (work.prompt, work.generate, work.sequences, config.threads)
    result = run(config.build / "bench/ceiling", model, *sizes).json()
    return work.rows(result["prefill_tokens_per_second"], result["decode_tokens_per_second"])


def make_rate_benchmark(config: BenchmarkConfig, model: Path, work: Workload) -> Benchmark:
    contenders: dict[str, Contender] = {
        TEMPER: partial(measure_temper_rates, config, model, work),
        CEILING: partial(measure_ceilings, config, model, work),
    }
    for name, directory, flags in list_peers(config):
        command = [directory / "llama-batched-bench", "-m", model, "-t", config.threads, *flags]
        contenders[name] = partial(measure_peer_rates, command, work)
    return Benchmark(model.stem, "tokens/s", contenders)


def make_generation_commands(
    config: BenchmarkConfig, model: Path, prompt: str, tokens: int
) -> dict[str, list[object]]:
    """Return each contender's command that generates `tokens` tokens with a context of CONTEXT."""
    commands: dict[str, list[object]] = {
        TEMPER: [
            *(config.temper, "run", model, prompt, "--raw", "-n", tokens, "--rig", "cpu"),
            *("--temperature", 0, "--context", CONTEXT, "--threads", config.threads),
            "--no-speculation",  # A random model repeats itself, which would flatter speculation.
        ]
    }
    for name, directory, flags in list_peers(config):
        commands[name] = [
            *(directory / "llama-cli", "-m", model, "-p", prompt, "-n", tokens, "--no-warmup"),
            *("--temp", 0, "-c", CONTEXT, "-t", config.threads, *flags),
        ]
    return commands


def make_start_benchmark(config: BenchmarkConfig, model: Path, tokens: int) -> Benchmark:
    """Run each contender twice, since a virtual machine may be slow to provide idle memory."""

    def seconds(command: list[object]) -> Measurements:
        rows = (f"start to token {tokens}, {which}" for which in ("first run", "run again"))
        return {row: 1000 * run(*command).seconds for row in rows}

    commands = make_generation_commands(config, model, "a b c d e f g", tokens)
    contenders: dict[str, Contender] = {
        name: partial(seconds, argv) for name, argv in commands.items()
    }
    return Benchmark(model.stem, "ms", contenders, lower_is_better=True)


def make_memory_benchmark(config: BenchmarkConfig, model: Path) -> Benchmark:
    """Fill the context with words of one letter, which are one token each in usual vocabularies."""
    row = "peak resident memory"

    def peak(command: list[object]) -> Measurements:
        return {row: run(*command).peak_bytes / MIB}

    def get_weight_and_cache_size() -> Measurements:
        result = run(config.build / "bench/ceiling", model, CONTEXT, 0, 1, config.threads).json()
        return {row: (result["weight_bytes"] + result["cache_bytes"]) / MIB}

    commands = make_generation_commands(config, model, " ".join("a" * (CONTEXT - 16)), 1)
    contenders: dict[str, Contender] = {
        name: partial(peak, argv) for name, argv in commands.items()
    }
    return Benchmark(
        model.stem, "MiB", contenders | {CEILING: get_weight_and_cache_size}, lower_is_better=True
    )
