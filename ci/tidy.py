#!/usr/bin/env python3
"""Runs clang-tidy on the release build's sources, or on those under the given paths.

A source that passed is not checked again until it, a header that it includes or the configuration
changes.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/release"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "temper/clang-tidy"
# Version 22 is the first that skips declarations in system headers, which halves the time.
CLANG = "clang++-22"
CLANG_TIDY = "clang-tidy-22"


@dataclass(frozen=True)
class Source:
    path: Path
    flags: list[str]  # Those that decide what the source means. The build reports the warnings.
    precompiled_header: str | None  # The header that the build precompiles for it.


def parse_command(path: Path, command: str) -> Source:
    flags = ["-w"]
    header = None
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-idirafter"):
            flags += [word, next(words)]
        elif word == "-include":
            header = next(words)
        elif word.startswith(("-I", "-D", "-std=")):
            flags.append(word)
    return Source(path, flags, header)


def compute_fingerprint(source: Source, settings: bytes) -> str:
    # Comments are kept, as they can switch checks off.
    expand = [CLANG, *source.flags, "-E", "-P", "-C", "-dD", str(source.path)]
    text = subprocess.run(expand, cwd=BUILD, capture_output=True, check=False)
    content = settings + text.stdout + text.stderr
    return hashlib.sha256(content.replace(bytes(ROOT), b"")).hexdigest()


def precompile_header(header: str, output_directory: Path) -> Path:
    output = output_directory / f"{Path(header).parent.name}.pch"
    flags = ["-std=c++20", "-w", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.run([CLANG, *flags, header, "-o", output], check=True)
    return output


def check_source(source: Source, precompiled: dict[str, Path], settings: bytes) -> bool:
    passed = CACHE / compute_fingerprint(source, settings)
    if passed.exists():
        return True
    command = [CLANG_TIDY, "--quiet", str(source.path), "--", *source.flags]
    if source.precompiled_header is not None:
        command += ["-include-pch", str(precompiled[source.precompiled_header])]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--jobs", type=int, help="default: 1 with paths, and else all cores")
    options = parser.parse_args()
    paths = [path.resolve() for path in options.paths] or [ROOT]
    jobs = options.jobs or (1 if options.paths else len(os.sched_getaffinity(0)))

    entries = json.loads((BUILD / "compile_commands.json").read_bytes())
    sources = {
        path: parse_command(path, entry["command"])
        for entry in entries
        if (path := Path(entry["file"])).suffix == ".cc"
        and path.is_relative_to(ROOT)
        and not path.is_relative_to(BUILD)
        and any(path.is_relative_to(selected) for selected in paths)
    }.values()
    if not sources:
        parser.error("the release build has no source there")
    version = subprocess.check_output([CLANG_TIDY, "--version"]).splitlines()[0]
    settings = version + (ROOT / ".clang-tidy").read_bytes()
    CACHE.mkdir(parents=True, exist_ok=True)
    headers = {source.precompiled_header for source in sources if source.precompiled_header}
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(jobs) as pool:
        precompiled = {header: precompile_header(header, Path(directory)) for header in headers}
        results = list(pool.map(lambda one: check_source(one, precompiled, settings), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
