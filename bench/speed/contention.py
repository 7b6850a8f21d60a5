"""Decoding with more threads than free cores, against one thread on an idle machine."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import TEMPER, Benchmark, BenchmarkConfig, Measurements
from generation import WORKLOADS, measure_temper_rates

THREADS_PER_CORE = 4


def measure_decode(row: str, config: BenchmarkConfig, model: Path) -> Measurements:
    return {row: measure_temper_rates(config, model, WORKLOADS["decode"])["decode"]}


def measure_beside_busy_process(row: str, config: BenchmarkConfig, model: Path) -> Measurements:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
            return measure_decode(row, config, model)
        finally:
            process.kill()


def make_contention_benchmarks(config: BenchmarkConfig, model: Path) -> Iterator[Benchmark]:
    thread_count = THREADS_PER_CORE * config.threads
    for row, measure, settings in (
        ("decode beside a busy process", measure_beside_busy_process, config),
        (
            f"decode with {thread_count} threads",
            measure_decode,
            replace(config, threads=thread_count),
        ),
    ):
        single = partial(measure_decode, row, replace(config, threads=1), model)
        yield Benchmark(
            model.stem,
            "tokens/s",
            {TEMPER: partial(measure, row, settings, model), "one thread": single},
        )
