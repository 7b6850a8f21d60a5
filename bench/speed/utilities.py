"""Batched dots against MKL, and `tokenize` and `quantize` against llama.cpp's tools."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import TEMPER, Benchmark, BenchmarkConfig, Contender, Measurements, run

QUANTIZED_TYPES = ("q4_0", "q4_k_m", "q6_k", "q8_0")


def make_dot_benchmark(config: BenchmarkConfig) -> Benchmark:
    environment = os.environ | {"MKL_NUM_THREADS": str(config.threads)}

    def rates(family: str, *library: Path) -> Measurements:
        flags = (f"--benchmark_filter=^{family}/", "--benchmark_format=json")
        program = config.build / "bench/kernel_benchmark"
        rows = run(program, *flags, *library, environment=environment).json()["benchmarks"]
        return {"dot {1} x {2}^3".format(*row["name"].split("/")): row["GMAC"] for row in rows}

    contenders: dict[str, Contender] = {TEMPER: partial(rates, "dot")}
    if config.mkl is not None:
        contenders["mkl"] = partial(rates, "blas", config.mkl)
    return Benchmark("f32", "GMAC/s", contenders)


def make_tokenize_benchmark(config: BenchmarkConfig, model: Path, text: Path) -> Benchmark:
    def measure_time(*command: object) -> Measurements:
        return {f"tokenize {text.name}": 1000 * run(*command, stdin=text).seconds}

    contenders: dict[str, Contender] = {
        TEMPER: partial(measure_time, config.temper, "tokenize", model)
    }
    if config.llama_cpp is not None:
        program = config.llama_cpp / "llama-tokenize"
        contenders["llama.cpp"] = partial(measure_time, program, "-m", model, "--stdin", "--ids")
    return Benchmark(model.stem, "ms", contenders, lower_is_better=True)


def make_quantize_benchmark(config: BenchmarkConfig, model: Path) -> Benchmark:
    def measure_times(before: list[object], after: list[object]) -> Measurements:
        measurements = {}
        for name in QUANTIZED_TYPES:
            with tempfile.TemporaryDirectory() as directory:
                process_result = run(
                    *before, model, Path(directory, "out.gguf"), name, *after, config.threads
                )
            measurements[f"quantize {name}"] = process_result.seconds
        return measurements

    contenders: dict[str, Contender] = {
        TEMPER: partial(measure_times, [config.temper, "quantize"], ["--rig", "cpu", "--threads"])
    }
    if config.llama_cpp is not None:
        contenders["llama.cpp"] = partial(measure_times, [config.llama_cpp / "llama-quantize"], [])
    return Benchmark(model.stem, "s", contenders, lower_is_better=True)
