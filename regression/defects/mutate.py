#!/usr/bin/env python3
"""Draws mutants of the scheduler, dispatch and the kernels, and counts those that fuzzing catches.

Every operator in those sources is a site, with one mutation. The seed puts the sites in an order,
and the first that compile are taken. A site's name and position in that order depend only on its
file and its line's text, so a draw survives edits elsewhere.
"""

import argparse
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from variant import (
    ROOT,
    UNMODIFIED_PROGRAM,
    Builder,
    CompileError,
    get_child_cpu_seconds,
    replay_passes,
    run_campaign,
)

SOURCES = [
    "runtime/schedule/*",
    "runtime/gpu/dispatch/*",
    "runtime/gpu/features.*",
    "runtime/gpu/kernels/*",
    "runtime/cpu/*",
    "runtime/cpu/simd/*",
]
# Tests, and the kernel of `temper devices --check`, which no graph runs.
EXCLUDED_SOURCES = re.compile(r"_test\.cc$|testing\.h$|/probe\.h$")

SWAPS = [
    ("<", "<="),
    (">", ">="),
    ("==", "!="),
    ("&&", "||"),
    ("+", "-"),
    ("+=", "-="),
    ("*", "/"),
    ("*=", "/="),
    ("&", "|"),
    ("&=", "|="),
    ("<<", ">>"),
    ("std::min", "std::max"),
    ("lesser", "greater"),
    ("fminf", "fmaxf"),
    ("hn::Min", "hn::Max"),
    ("hn::Add", "hn::Sub"),
    ("hn::Mul", "hn::Div"),
    ("hn::And", "hn::Or"),
    ("hn::Lt", "hn::Le"),
    ("hn::Gt", "hn::Ge"),
]
MUTATIONS = dict(SWAPS) | {new: old for old, new in SWAPS} | {"%": "/"}

# clang-format puts spaces around binary operators, and not around brackets, pointers or signs.
TOKEN = re.compile(r"(?<= )[-+*/%<>=!&|]+(?= |$)|[\w:]+(?=[(<])")
NOT_CODE = re.compile(r'//.*|/\*.*?\*/|"(\\.|[^"\\])*"|^\s*(#|static_assert).*')


@dataclass(frozen=True)
class Site:
    name: str
    path: str
    line: int  # From 1.
    column: int
    token: str

    def get_mutated_source(self) -> str:
        lines = (ROOT / self.path).read_text().split("\n")
        line = lines[self.line - 1]
        rest = line[self.column + len(self.token) :]
        lines[self.line - 1] = line[: self.column] + MUTATIONS[self.token] + rest
        return "\n".join(lines)

    def __str__(self) -> str:
        location = f"{self.path}:{self.line}:{self.column + 1}"
        return f"{self.name}  {location:<46}{self.token + ' to ' + MUTATIONS[self.token]:<22}"


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def find_sites(path: str) -> Iterator[Site]:
    seen: Counter[str] = Counter()
    for number, line in enumerate((ROOT / path).read_text().split("\n"), start=1):
        seen[line] += 1
        code = NOT_CODE.sub(lambda match: "_" * len(match[0]), line)
        for match in TOKEN.finditer(code):
            if match[0] in MUTATIONS:
                name = compute_digest(path, line, seen[line], match.start())[:7]
                yield Site(name, path, number, match.start(), match[0])


def draw_sites(seed: int) -> list[Site]:
    paths = [str(path.relative_to(ROOT)) for pattern in SOURCES for path in ROOT.glob(pattern)]
    sources = [
        path for path in paths if path.endswith((".cc", ".h")) and not EXCLUDED_SOURCES.search(path)
    ]
    sites = [site for path in sources for site in find_sites(path)]
    return sorted(sites, key=lambda site: compute_digest(seed, site.name))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these mutants, such as a run's survivors")
    parser.add_argument("--seed", type=int, required=True, help="of the draw and the campaigns")
    parser.add_argument("--count", type=int, default=120, help="of mutants that compile")
    parser.add_argument(
        "--cpu-seconds", type=float, default=60, help="after which one has survived"
    )
    parser.add_argument("--asan", action="store_true", help="for the mutated objects")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build" / "mutants")
    options = parser.parse_args()
    sites = draw_sites(options.seed)
    if unknown := set(options.names) - {site.name for site in sites}:
        parser.error(f"no site is named {', '.join(sorted(unknown))}")
    print(f"{len(sites)} sites, seed {options.seed}", flush=True)

    builder = Builder(options.scratch, ["-fsanitize=address"] if options.asan else [])
    built = 0
    survivors = []
    for site in sites:
        if built == options.count or (options.names and site.name not in options.names):
            continue
        try:
            program = builder.build({site.path: site.get_mutated_source()})
        except CompileError:
            print(f"{site}does not compile", flush=True)
            continue
        built += 1
        seed = int(compute_digest(options.seed, site.name)[-8:], 16)
        output_directory = builder.directory / "findings" / site.name
        found = run_campaign(program, output_directory, options.cpu_seconds, seed)
        if found.case:
            unmutated = {site.path: (ROOT / site.path).read_text()}
            if not replay_passes(
                builder.build(unmutated) if options.asan else UNMODIFIED_PROGRAM, found.case
            ):
                sys.exit(f"{found.case} fails without the mutation too, so it proves nothing")
        else:
            survivors.append(site.name)
        print(
            f"{site}{found.verdict or 'SURVIVED':<12}{found.cases:>7} cases"
            f"{found.cpu_seconds:>7.1f} cpu s",
            flush=True,
        )
    print(
        f"caught {built - len(survivors)} of {built}, in {get_child_cpu_seconds():.0f} cpu s in all"
    )
    print("survivors:", *survivors)
    return 0


if __name__ == "__main__":
    sys.exit(main())
