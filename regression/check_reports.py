#!/usr/bin/env python3
"""Checks docs/defects.md against the tree: what it names exists, and what exists is named."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REPORT_COUNT = 40


def find_matches(pattern: str, *globs: str) -> list[re.Match[str]]:
    texts = [path.read_text() for glob in globs for path in ROOT.glob(glob)]
    return [match for text in texts for match in re.finditer(pattern, text)]


def find_quoted_names(text: str) -> set[str]:
    return set(re.findall(r"(?<!`)`([^`\n]+)`", text))


def main() -> int:
    cases = {path.name for path in ROOT.glob("regression/cases/**/*.json")}
    patches = {path.stem for path in ROOT.glob("regression/defects/patches/*.patch")}
    unit_tests = find_matches(r"TEST(?:_F|_P)?\((\w+),\s+(\w+)\)", "runtime/**/*_test.cc")
    tests = {f"{match[1]}.{match[2]}" for match in unit_tests}
    tests |= {match[1] for match in find_matches(r"def (test_\w+)", "runtime/**/*_test.py")}
    suites = find_matches(r'\{"(\w+)", run_', "stress/suites/suites.h")
    tests |= {f"stress {match[1]}" for match in suites}

    page = (ROOT / "docs" / "defects.md").read_text()
    rows = re.findall(r"^\| (\d+) \|[^|]*\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE)
    errors = [
        f"{name} is not on the page" for name in sorted((cases | patches) - find_quoted_names(page))
    ]
    if [int(number) for number, _, _ in rows] != list(range(1, REPORT_COUNT + 1)):
        errors.append(f"the table does not have reports 1 to {REPORT_COUNT}")
    for number, regression_names, injected in rows:
        if not find_quoted_names(regression_names):
            errors.append(f"report {number} has no regression case or test")
        missing = (find_quoted_names(regression_names) - cases - tests) | (
            find_quoted_names(injected) - patches
        )
        errors += [f"report {number} names {name}, which does not exist" for name in missing]
    for error in errors:
        print(f"docs/defects.md: {error}", file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
