#!/usr/bin/env python3
"""Rejects `default` in a switch over Op or ElementType.

Without a `default`, -Wswitch makes the compiler list every switch that a new op or type needs.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENUM_HEADERS = {"Op": "runtime/graph/op.h", "ElementType": "runtime/graph/element_type.h"}
# Comments and literals are tokens too, so that their contents are skipped.
TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(?P<delimiter>\w*)\(.*?\)(?P=delimiter)"|"(?:\\.|[^"\\\n])*"
    |'(?:\\.|[^'\\\n])'|\bcase\s+(?P<label>\w+(?:::\w+)*)|\bdefault\s*:|\bswitch\b|[{}]""",
    re.DOTALL | re.VERBOSE,
)


@dataclass
class Switch:
    outer_depth: int  # The brace depth at the `switch` keyword.
    enum_name: str | None = None
    default_line: int | None = None


def read_labels() -> dict[str, str]:
    """Maps each enumerator, with and without its qualifier, to the name of its enum."""
    labels = {}
    for enum_name, header in ENUM_HEADERS.items():
        source = re.sub(r"//.*", "", (ROOT / header).read_text())
        body = source.split(f"enum class {enum_name} ")[1].split("{")[1].split("}")[0]
        for name in re.findall(r"\w+", body):
            labels[name] = labels[f"{enum_name}::{name}"] = enum_name
    return labels


def find_switches(source: str, labels: dict[str, str]) -> list[Switch]:
    switches: list[Switch] = []
    open_switches: list[Switch] = []
    depth = 0
    for token in TOKEN.finditer(source):
        if token[0] == "switch":
            open_switches.append(Switch(depth))
        elif token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if open_switches and open_switches[-1].outer_depth == depth:
                switches.append(open_switches.pop())
        elif open_switches and token[0].startswith("default"):
            open_switches[-1].default_line = source.count("\n", 0, token.start()) + 1
        elif open_switches and token["label"]:
            label = "::".join(token["label"].split("::")[-2:])
            open_switches[-1].enum_name = labels.get(label)
    return switches


def main() -> int:
    labels = read_labels()
    command = ["git", "ls-files", "*.cc", "*.h", "*.cu", "*.cuh"]
    violations = [
        f"{path}:{switch.default_line}: a switch over {switch.enum_name} must have no `default`"
        for path in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        for switch in find_switches((ROOT / path).read_text(), labels)
        if switch.enum_name and switch.default_line
    ]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
