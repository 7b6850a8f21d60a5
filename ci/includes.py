#!/usr/bin/env python3
"""Checks that each directory includes only those below it, as docs/architecture.md lists them."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The reference may know the graph's description and the file containers, and no more.
REFERENCE_DEPENDENCIES = {"reference", "runtime/base", "runtime/formats", "runtime/graph"}


def read_layers() -> list[str]:
    """The highest first."""
    listing = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    found = re.findall(r"^( *)(\w+)/ +\S", listing, re.MULTILINE)
    return [f"runtime/{name}" if indent else name for indent, name in found]


def find_layer(path: str, layers: list[str]) -> str | None:
    return next((layer for layer in layers if path.startswith(layer + "/")), None)


def find_violations(path: str, layers: list[str]) -> list[str]:
    own = find_layer(path, layers)
    if own is None:
        return [f"{path}: its directory is not in docs/architecture.md"]
    violations = []
    for name in re.findall(r'^#include ["<](.+)[">]', (ROOT / path).read_text(), re.MULTILINE):
        other = find_layer(name, layers)
        is_above = other is not None and layers.index(other) < layers.index(own)
        is_shared = own == "reference" and other is not None and other not in REFERENCE_DEPENDENCIES
        is_eigen = own != "reference" and name.startswith(("Eigen/", "unsupported/Eigen/"))
        if is_above or is_shared or is_eigen or name.endswith("testing.h"):
            violations.append(f"{path}: {own}/ may not include {name}")
    return violations


def main() -> int:
    layers = read_layers()
    command = ["git", "ls-files", "*.cc", "*.h", "*.cu", ":!*_test.cc", ":!*testing.h"]
    paths = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    violations = [violation for path in paths for violation in find_violations(path, layers)]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
