#!/usr/bin/env python3
"""Rejects spills and narrow weight loads in the machine code of the hot GPU kernels.

It needs cuobjdump, nvdisasm and c++filt on the path.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# These are searched for in a kernel's type name.
WEIGHT_KERNELS = re.compile(r"Matvec|BatchMatmul|Dequantize")
HOT_KERNELS = re.compile(
    rf"{WEIGHT_KERNELS.pattern}|^(Fused|Vec4|Convert|Split|SmallDot|(Decode|Mma)Attention)"
)
REQUIRED_OPCODES = {"MmaAttention": ("HMMA", "LDSM", "LDGSTS"), "QuantizedBatchMatmul": ("IMMA",)}
# Scales, and the one-bit planes of a tensor-core fragment, take 4-byte loads.
MIN_WIDE_FRACTION = 2 / 3
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def run_tool(*command: str | Path, text: str | None = None) -> str:
    if shutil.which(command[0]) is None:
        sys.exit(f"ci/kernels.py: {command[0]} is not on the path; ci/lint installs it")
    result = subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(f"ci/kernels.py: {command[0]} exited with status {result.returncode}")
    return result.stdout


def read_functions(object_file: Path, *flags: str) -> Iterator[tuple[int, str, str]]:
    """Yields the target, the type name and the text of each kernel that cuobjdump prints."""
    listing = run_tool("cuobjdump", *flags, object_file)
    for section in listing.split("Fatbin elf code:")[1:]:
        target = int(re.findall(r"arch = sm_(\d+)", section)[0])
        parts = re.split(r"Function[ :]+(_Z\w+)", section)
        names = run_tool("c++filt", "--no-params", text="\n".join(parts[1::2])).splitlines()
        for name, text in zip(names, parts[2::2], strict=True):
            yield target, re.sub(r"\w+::", "", name).partition("<")[2][:-1].strip(), text


def find_load_problems(code: str) -> Iterator[str]:
    """Weights are loaded with the evict-first hint, which no other load has."""
    streamed_sizes = []
    for modifiers in re.findall(r"\bLDG((?:\.\w+)*)", code):
        words = modifiers.split(".")
        size = next((LOAD_BYTES[word] for word in words if word in LOAD_BYTES), 4)
        if "EF" in words:
            streamed_sizes.append(size)
        if size == 1 or (size == 2 and "EF" in words):
            yield f"has a load of {size} byte{'s' * (size > 1)}"
            return
    wide_bytes = sum(size for size in streamed_sizes if size >= 8)
    if not streamed_sizes:
        yield "has no streaming load of weights"
    elif wide_bytes < MIN_WIDE_FRACTION * sum(streamed_sizes):
        yield f"streams only {wide_bytes} of {sum(streamed_sizes)} bytes in wide loads"


def find_code_problems(name: str, code: str) -> Iterator[str]:
    if WEIGHT_KERNELS.search(name):
        yield from find_load_problems(code)
    for opcode in REQUIRED_OPCODES.get(name.partition("<")[0], ()):
        if opcode not in code:
            yield f"has no {opcode} instruction"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("object_file", type=Path, help="entry_points.o in the build directory")
    object_file = parser.parse_args().object_file

    problems = []
    usages = list(read_functions(object_file, "--dump-resource-usage"))
    hot_usages = [usage for usage in usages if HOT_KERNELS.search(usage[1])]
    if not hot_usages:
        sys.exit(f"ci/kernels.py: {object_file} has no machine code of a hot kernel")
    for target, name, text in hot_usages:
        if stack_bytes := int(re.findall(r"STACK:(\d+)", text)[0]):
            problems.append(f"{name} on sm_{target} has a stack frame of {stack_bytes} bytes")

    # Disassembly is slow, so it covers one target: the first that has every instruction.
    targets = sorted({target for target, _, _ in usages})
    listed_target = next((target for target in targets if target >= 90), targets[-1])
    flags = ("--dump-sass", "--gpu-architecture", f"sm_{listed_target}")
    for target, name, code in read_functions(object_file, *flags):
        problems += [f"{name} on sm_{target} {text}" for text in find_code_problems(name, code)]

    if problems:
        sys.exit("\n".join(problems))
    print(f"Kernels: {len(hot_usages) // len(targets)} hot kernels are clean on {targets}")


if __name__ == "__main__":
    main()
