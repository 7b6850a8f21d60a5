"""Shared types of the comparisons: contenders that run alternately, and their measurements."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
TEMPER = "temper"
CEILING = "ceiling"
Measurements = dict[str, float]  # By row.
Contender = Callable[[], Measurements]


@dataclass(frozen=True)
class Benchmark:
    """Contenders by name. TEMPER is one of them, and CEILING may be; the others are peers."""

    input_name: str
    unit: str
    contenders: dict[str, Contender]
    lower_is_better: bool = False


@dataclass(frozen=True)
class BenchmarkConfig:
    build: Path
    threads: int
    llama_cpp: Path | None  # The directory of its programs.
    repacks: bool  # Whether ik_llama.cpp also runs with -rtr.
    ollama: Path | None
    mkl: Path | None

    @property
    def temper(self) -> Path:
        return self.build / "temper"


@dataclass(frozen=True)
class ProcessResult:
    output: str
    log: str  # Standard error.
    seconds: float
    cpu_seconds: float  # Its children's included.
    peak_bytes: int

    def json(self) -> Any:
        return json.loads(self.output)


def run(
    *command: object, environment: dict[str, str] | None = None, stdin: Path = Path(os.devnull)
) -> ProcessResult:
    """Run `command` in an empty directory, since some programs write logs into theirs."""
    argv = [str(word) for word in command]
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
        stdin.open("rb") as source,
    ):
        start = time.perf_counter()
        process = subprocess.Popen(
            argv, cwd=directory, env=environment, stdin=source, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        text, log = (file.read().decode(errors="replace") for file in (output, errors))
    if process.returncode != 0:
        output_tail = (text + log)[-4000:]
        sys.exit(f"{shlex.join(argv)} ended with status {process.returncode}:\n{output_tail}")
    return ProcessResult(
        text, log, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    )
