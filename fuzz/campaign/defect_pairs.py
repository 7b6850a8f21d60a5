#!/usr/bin/env python3
"""Measures whether a baseline tells defects of one op apart, and recognizes its own.

Each defect is injected into testdata/defective_target.py, and fuzzed once to make its baseline.
With a fresh seed, the same defect must then be known. For each pair, each defect must be new
against the baseline of the other.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TARGET = Path(__file__).resolve().parent / "testdata/defective_target.py"

# Any two defects of a group are a pair: 15 + 6 + 6 + 3.
GROUPS = [
    "add:always:zeros add:always:ulp add:always:first add:always:last "
    "add:rank4:last add:long:scale",
    "dot:always:zeros dot:always:negate dot:long:scale dot:rank3:nan",
    "mul:negative:negate mul:tail:last mul:broadcast:zeros mul:many:first",
    "reshape:always:crash reshape:rank3:crash reshape:long:crash",
]
QUICK_GROUPS = ["add:always:ulp add:always:first add:always:last"]


class Experiment:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self._options = options
        self._directory = directory
        self._seeds = itertools.count(options.seed)

    def run_fuzz(self, defects: str, *arguments: str | Path) -> dict[str, Any]:
        """Fuzzes the op of `defects` with a fresh seed, and returns the last line of --json."""
        seed = str(next(self._seeds))
        command = [self._options.program, "fuzz", "--target", TARGET, "--jobs", "1", "--json"]
        result = subprocess.run(
            [*command, "--seed", seed, "--cases", str(self._options.cases), *arguments],
            cwd=tempfile.mkdtemp(dir=self._directory),
            env=os.environ | {"DEFECTS": defects, "OPS": defects.partition(":")[0]},
            capture_output=True,
            text=True,
            check=False,
        )
        summary: dict[str, Any] = json.loads((result.stdout or "{}").splitlines()[-1])
        if "state" not in summary:
            sys.exit(result.stderr)
        return summary

    def is_recognized(self, defect: str) -> bool:
        """Makes the baseline of `defect` from one finding, and reruns the defect against it."""
        baseline = self._directory / defect
        self.run_fuzz(defect, "--findings", "1", "--out", baseline)
        summary = self.run_fuzz(defect, "--baseline", baseline)
        print(f"{defect}: {summary['failed']} failed, {summary['new']} new", flush=True)
        return bool(summary["failed"] > 0 and summary["known"] > 0 and summary["new"] == 0)

    def is_masked(self, defect: str, known_defect: str) -> bool:
        defects = f"{known_defect} {defect}" if self._options.combined else defect
        baseline = self._directory / known_defect
        is_masked = not self.run_fuzz(defects, "--baseline", baseline, "--findings", "1")["new"]
        if is_masked:
            print(f"{defect} is masked by {known_defect}", flush=True)
        return is_masked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=lambda path: Path(path).resolve(), help="path of temper")
    parser.add_argument("--quick", action="store_true", help="3 pairs instead of 30")
    parser.add_argument("--combined", action="store_true", help="keep the known defect as well")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, help="of each campaign (default: 20, or 10 if quick)")
    options = parser.parse_args()
    options.cases = options.cases or (10 if options.quick else 20)

    groups = [group.split() for group in (QUICK_GROUPS if options.quick else GROUPS)]
    defects = [defect for group in groups for defect in group]
    pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
    with tempfile.TemporaryDirectory() as directory:
        experiment = Experiment(options, Path(directory))
        recognized_count = sum(map(experiment.is_recognized, defects))
        masked_count = sum(
            experiment.is_masked(first, second) | experiment.is_masked(second, first)
            for first, second in pairs
        )
    print(f"{recognized_count} of {len(defects)} defects are known with a fresh seed.")
    print(f"In {masked_count} of {len(pairs)} pairs one defect masks the other.")
    return 0 if recognized_count == len(defects) and masked_count == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
