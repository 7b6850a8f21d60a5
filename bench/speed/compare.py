#!/usr/bin/env python3
"""Measure Temper, its peers and the hardware's ceilings side by side, and print a Markdown table.

The contenders of a row run alternately, so that a drift in the machine's speed affects all
alike. Ratios are taken within a round, against the best peer, and more is better. Each cell is a
median, and a ratio has its lowest and highest value after it.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import CEILING, TEMPER, Benchmark, BenchmarkConfig
from contention import make_contention_benchmarks
from generation import WORKLOADS, make_memory_benchmark, make_rate_benchmark, make_start_benchmark
from http_load import Server, make_server_benchmark
from speculation import make_speculation_benchmarks
from utilities import make_dot_benchmark, make_quantize_benchmark, make_tokenize_benchmark

DEFAULT_ROWS = [*WORKLOADS, "start", "memory"]
ROWS = [*DEFAULT_ROWS, "speculation", "contention", "serve", "embed", "dot", "tokenize", "quantize"]


def make_benchmarks(
    config: BenchmarkConfig, row: str, flags: argparse.Namespace
) -> Iterator[Benchmark]:
    if row == "dot":
        yield make_dot_benchmark(config)
        return
    for model in flags.models:
        if row in WORKLOADS:
            yield make_rate_benchmark(config, model, WORKLOADS[row])
        elif row == "start":
            yield from (make_start_benchmark(config, model, tokens) for tokens in (1, 64))
        elif row == "memory":
            yield make_memory_benchmark(config, model)
        elif row == "speculation":
            yield from make_speculation_benchmarks(config, model)
        elif row == "contention":
            yield from make_contention_benchmarks(config, model)
        elif row == "quantize":
            yield make_quantize_benchmark(config, model)
        elif row == "tokenize":
            yield from (make_tokenize_benchmark(config, model, text) for text in flags.text)
        else:
            with ExitStack() as servers:
                load = Server.measure_chat_load if row == "serve" else Server.measure_embedding_load
                yield make_server_benchmark(config, model, load, servers)


def format_median(values: list[float]) -> str:
    middle = median(values)
    return f"{middle:,.0f}" if middle >= 100 else f"{middle:#.3g}"


def format_table_row(benchmark: Benchmark, row: str, measurements: dict[str, list[float]]) -> str:
    ours = measurements.pop(TEMPER)

    def format_comparison(theirs: list[float], name: str = "") -> list[str]:
        pairs = zip(ours, theirs, strict=True)
        ratios = [b / a if benchmark.lower_is_better else a / b for a, b in pairs]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        return [f"{format_median(theirs)} {name}".strip(), spread]

    ceiling = format_comparison(measurements.pop(CEILING)) if CEILING in measurements else ["", ""]
    choose = min if benchmark.lower_is_better else max
    best = choose(measurements, key=lambda name: median(measurements[name]), default=None)
    peer = ["", ""] if best is None else format_comparison(measurements[best], best)
    cells = [benchmark.input_name, f"{row}, {benchmark.unit}", format_median(ours), *peer, *ceiling]
    return f"| {' | '.join(cells)} |"


def report(benchmark: Benchmark, rounds: int) -> None:
    results = [
        {name: contender() for name, contender in benchmark.contenders.items()}
        for _ in range(rounds)
    ]
    for row in results[0][TEMPER]:
        measurements = {name: [one[name][row] for one in results] for name in benchmark.contenders}
        print(format_table_row(benchmark, row, measurements), flush=True)


def parse_existing_path(text: str) -> Path:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", type=parse_existing_path, nargs="*", metavar="MODEL", help="GGUF files"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=DEFAULT_ROWS)
    parser.add_argument(
        "--build", type=parse_existing_path, default="build/release", help="with its tests"
    )
    parser.add_argument(
        "--llama-cpp", type=parse_existing_path, help="the bin directory of ik_llama.cpp"
    )
    parser.add_argument(
        "--no-repack", dest="repack", action="store_false", help="leave out its runs with -rtr"
    )
    parser.add_argument("--ollama", type=parse_existing_path, help="the ollama program")
    parser.add_argument("--mkl", type=parse_existing_path, help="libmkl_rt.so")
    parser.add_argument(
        "--text", type=parse_existing_path, nargs="+", default=[], help="files to tokenize"
    )
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not flags.models and flags.rows != ["dot"]:
        parser.error("every row but dot needs a MODEL")
    if "tokenize" in flags.rows and not flags.text:
        parser.error("tokenize needs --text")
    return flags


def main() -> None:
    flags = parse_arguments()
    threads = len(os.sched_getaffinity(0))
    config = BenchmarkConfig(
        flags.build, threads, flags.llama_cpp, flags.repack, flags.ollama, flags.mkl
    )
    print("| Input | Row | Temper | Best peer | Ratio | Ceiling | Share |")
    print("|---|---|---|---|---|---|---|")
    try:
        for row in flags.rows:
            for benchmark in make_benchmarks(config, row, flags):
                report(benchmark, flags.rounds)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
