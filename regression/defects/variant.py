"""Builds `temper` with some sources changed, and fuzzes it until the first finding.

The tree is never edited. Changed files are in a directory that comes first on the include path, and
their objects are linked ahead of the release build's libraries, and replace the originals.
"""

import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "release"
UNMODIFIED_PROGRAM = BUILD / "temper"

# Over ten times the duration of any passing case. Each infinite loop costs the full timeout.
TIMEOUT = ("--timeout", "30s")
KERNELS = "runtime/gpu/kernels/"
# The one source that instantiates the kernels for simulated GPUs.
LAUNCHER = "runtime/gpu/sim/launch.cc"
KERNEL_BODY = re.compile(r"void \S+::run_kernel_body<.*")
# -Og compiles in half the time, and still takes the precompiled header. Code that this processor
# cannot run would be half of what is left.
FLAGS = ["-Og", "-w"]
if "avx512f" not in Path("/proc/cpuinfo").read_text():
    FLAGS.append("-DHWY_BROKEN_TARGETS=HWY_AVX3|HWY_AVX3_DL")

Report = dict[str, Any]


class CompileError(Exception):
    pass


def run(directory: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def run_temper(program: Path, *arguments: str | Path) -> Report:
    """Runs `program` with `arguments`, and returns its last JSON line."""
    command = [program, *arguments, *TIMEOUT, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(f"{program} failed:\n{done.stderr}")
    report: Report = json.loads(done.stdout.splitlines()[-1])
    return report


def replay_passes(program: Path, case: Path) -> bool:
    return bool(run_temper(program, "replay", case)["verdict"] == "pass")


def get_child_cpu_seconds() -> float:
    """Returns the total CPU time of all terminated child processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def get_running_cpu_seconds(pid: int) -> float:
    """Returns the CPU time of the process `pid` and its descendants, or 0 if it has ended."""
    directory = Path(f"/proc/{pid}")
    try:
        # utime, stime, cutime and cstime.
        ticks = (directory / "stat").read_text().rpartition(")")[2].split()[11:15]
        children = [
            int(child)
            for path in directory.glob("task/*/children")
            for child in path.read_text().split()
        ]
    except OSError:
        return 0
    own_seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return own_seconds + sum(map(get_running_cpu_seconds, children))


def changes_only_device_code(before: str, after: str) -> bool:
    """Whether each line that a kernel's header loses is in a function that the host never calls."""
    remaining_lines = set(after.splitlines())
    removed_lines_on_device = []
    is_on_device = False
    for line in before.splitlines():
        if "TEMPER_DEVICE" in line or "constexpr" in line.replace("if constexpr", ""):
            is_on_device = "TEMPER_DEVICE" in line
        elif line.startswith("}"):
            is_on_device = False
        if line not in remaining_lines:
            removed_lines_on_device.append(is_on_device)
    return bool(removed_lines_on_device) and all(removed_lines_on_device)


def find_including_headers(path: str) -> set[str]:
    """Returns the kernel header `path`, and those that include it at any depth."""
    headers = {path}
    for header in (ROOT / KERNELS).glob("*.h"):
        if f'#include "{path}"' in header.read_text():
            headers |= find_including_headers(str(header.relative_to(ROOT)))
    return headers


class Builder:
    def __init__(self, directory: Path, flags: Sequence[str] = ()) -> None:
        """Brings the release build up to date. `flags` are for the changed objects."""
        self.flags = flags
        if not BUILD.exists():
            run(ROOT, "cmake", "--preset", "release")
        run(BUILD, "ninja", "temper")
        self.directory = directory.resolve()
        *steps, link = run(BUILD, "ninja", "-t", "commands", "temper").splitlines()
        self.link = shlex.split(link.split("&&")[1])
        self.compilations = {
            str(Path(words[-1]).relative_to(ROOT)): words
            for words in map(shlex.split, steps)
            if words[-2] == "-c" and words[-1].endswith(".cc")
        }
        # Each paragraph is an object, a line of status, its source and then its headers.
        self.includes = [
            [str((BUILD / line.strip()).resolve()) for line in lines[1:] if "/usr/" not in line]
            for lines in map(str.splitlines, run(BUILD, "ninja", "-t", "deps").split("\n\n"))
        ]

    def find_affected_sources(self, path: str, text: str) -> set[str]:
        """Every source of the GPU backend includes the kernels, but few have their code."""
        readers = {files[0] for files in self.includes if str(ROOT / path) in files}
        sources = {name for name in self.compilations if str(ROOT / name) in readers}
        if not path.startswith(KERNELS):
            return {name for name in sources if name.startswith("runtime/")}
        if changes_only_device_code((ROOT / path).read_text(), text):
            return {LAUNCHER}
        return {LAUNCHER} | {name for name in sources if "runtime/gpu/dispatch/" in name}

    def write_launcher(self, paths: Iterable[str], overlay: Path) -> None:
        """Replaces LAUNCHER by a source with only the kernels that may have code from `paths`."""
        words = self.compilations[LAUNCHER]
        symbols = run(BUILD, "nm", "--demangle", words[words.index("-o") + 1])
        headers = {header for path in paths for header in find_including_headers(path)}
        text = "".join((ROOT / header).read_text() for header in headers)
        names = set(re.findall(r"^struct (\w+)", text, re.MULTILINE))
        lines = ['#include "runtime/gpu/sim/kernel_body.h"']
        lines += [
            f"template {body};"
            for body in set(KERNEL_BODY.findall(symbols))
            if "[clone" not in body and names.intersection(re.findall(r"\w+", body))
        ]
        (overlay / LAUNCHER).parent.mkdir(parents=True, exist_ok=True)
        (overlay / LAUNCHER).write_text("\n".join(lines))

    def build(self, changes: dict[str, str]) -> Path:
        """`changes` gives the new text of each path. The program lasts until the next build."""
        overlay = self.directory / "source"
        shutil.rmtree(overlay, ignore_errors=True)
        sources: set[str] = set()
        for path, text in changes.items():
            (overlay / path).parent.mkdir(parents=True, exist_ok=True)
            (overlay / path).write_text(text)
            sources |= self.find_affected_sources(path, text)
        if all(path.startswith(KERNELS) for path in changes):
            self.write_launcher(changes, overlay)

        objects = [self.compile(source, overlay) for source in sorted(sources)]
        program = self.directory / "temper"
        run(BUILD, self.link[0], *self.flags, *objects, *self.link[1:], "-o", program)
        return program

    def compile(self, source: str, overlay: Path) -> Path:
        words = self.compilations[source]
        output = overlay / f"{source.replace('/', '-')}.o"
        command: list[str | Path] = [*words[: words.index("-MD")], *FLAGS, *self.flags]
        command += ["-iquote", overlay]
        command += [
            "-o",
            output,
            "-c",
            overlay / source if (overlay / source).exists() else words[-1],
        ]
        done = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise CompileError(done.stderr)
        return output


@dataclass
class CampaignResult:
    seed: int
    cases: int
    seconds: float
    cpu_seconds: float
    verdict: str | None = None  # None if nothing was found.
    case: Path | None = None


def run_campaign(
    program: Path, out: Path, cpu_seconds: float, seed: int | None = None
) -> CampaignResult:
    """Fuzzes with one job and the default profile, until a finding or for `cpu_seconds`."""
    options = ["--time", "24h"] + ([] if seed is None else ["--seed", str(seed)])
    shutil.rmtree(out, ignore_errors=True)
    before = get_child_cpu_seconds()
    command: list[str | Path] = [
        program,
        "fuzz",
        "--jobs",
        "1",
        "--findings",
        "1",
        "--json",
        "--out",
        out,
    ]
    with subprocess.Popen([*command, *TIMEOUT, *options], stdout=subprocess.PIPE) as campaign:
        while (
            campaign.poll() is None
            and not any(out.glob("*/finding.jsonl"))
            and get_running_cpu_seconds(campaign.pid) < cpu_seconds
        ):
            time.sleep(0.1)
        campaign.send_signal(signal.SIGINT)
        lines = campaign.communicate()[0].splitlines()
    if campaign.returncode not in (0, 1):
        sys.exit(f"{program} fuzz ended with status {campaign.returncode}")
    *findings, summary = map(json.loads, lines)
    result = CampaignResult(
        summary["seed"], summary["cases"], summary["seconds"], get_child_cpu_seconds() - before
    )
    if findings:
        result.seconds = findings[0]["found_after_seconds"]
        result.verdict = findings[0]["verdict"]
        result.case = Path(findings[0]["case"]).with_name("original.json")
    return result
