#!/usr/bin/env python3
"""Injects each defect in a build of its own, and measures how soon fuzzing finds it.

Every campaign has a fresh seed, the default profile and no regression cases. A defect counts as
found only if its reduced case fails on the patched program and passes on the unmodified one.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from variant import (
    ROOT,
    UNMODIFIED_PROGRAM,
    Builder,
    CampaignResult,
    CompileError,
    get_child_cpu_seconds,
    replay_passes,
    run,
    run_campaign,
    run_temper,
)

PATCHES = ROOT / "regression" / "defects" / "patches"
LOGS = ROOT / "regression" / "logs"


@dataclass
class Detection:
    campaign: CampaignResult
    nodes: int | None  # None for a case without graphs.
    reduce_seconds: float
    reduce_cpu_seconds: float


def apply_patch(patch: Path) -> dict[str, str]:
    paths = re.findall(r"^\+\+\+ b/(\S+)", patch.read_text(), re.MULTILINE)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path in paths:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / path, directory / path)
        run(directory, "patch", "--strip=1", "--force", "--input", patch)
        return {path: (directory / path).read_text() for path in paths}


def reproduces_defect(program: Path, case: Path) -> bool:
    """Whether `case` fails on `program` alone. It is repeated because a race may be rare."""
    return replay_passes(UNMODIFIED_PROGRAM, case) and not all(
        replay_passes(program, case) for _ in range(200)
    )


def detect_defect(
    program: Path, name: str, cpu_seconds: float, reduce_time: str
) -> Detection | None:
    result = run_campaign(program, program.parent / "findings" / name, cpu_seconds)
    row = f"{name:<32}{result.seed:>11}{result.cases:>8}"
    row += f"{result.seconds:>9.2f}{result.cpu_seconds:>7.2f}"
    if not result.case:
        print(f"{row}  MISSED", flush=True)
        return None
    reduced = result.case.with_name("case.json")
    before = get_child_cpu_seconds()
    report = run_temper(program, "reduce", result.case, "-o", reduced, "--time", reduce_time)
    nodes = report["listed_nodes"] if "nodes" in json.loads(reduced.read_text()) else None
    found = Detection(result, nodes, report["reduce_seconds"], get_child_cpu_seconds() - before)
    replays = reproduces_defect(program, reduced)
    print(
        f"{row}{'-' if nodes is None else nodes:>7}"
        f"{found.reduce_seconds:>10.2f}{found.reduce_cpu_seconds:>7.2f}"
        f"  {result.verdict}{'' if replays else ', but the reduced case DOES NOT REPLAY'}",
        flush=True,
    )
    return found if replays else None


def triage_reproduces_defect(program: Path, log: Path) -> bool:
    case = program.with_name(f"{log.stem}.json")
    run(ROOT, program, "triage", log, "-o", case)
    reproduces = reproduces_defect(program, case)
    print(f"  triage of {log.name} {'leads' if reproduces else 'DOES NOT LEAD'} here", flush=True)
    return reproduces


def print_summary(found: list[Detection]) -> None:
    columns = {
        "seconds to find": [each.campaign.seconds for each in found],
        "cpu seconds to find": [each.campaign.cpu_seconds for each in found],
        "nodes when reduced": [float(each.nodes) for each in found if each.nodes is not None],
        "seconds to reduce": [each.reduce_seconds for each in found],
        "cpu seconds to reduce": [each.reduce_cpu_seconds for each in found],
    }
    for name, values in columns.items():
        if values:
            print(f"{name + ':':<24}median {median(values):.2f}, maximum {max(values):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patches, without .patch; by default all")
    parser.add_argument("--patches", type=Path, default=PATCHES, help="the directory that has them")
    parser.add_argument("--cpu-seconds", type=float, default=60, help="of one campaign")
    parser.add_argument("--reduce-time", default="8s", help="time limit of one reduction")
    parser.add_argument("--campaigns", type=int, default=1, help="for each defect")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build" / "defects")
    parser.add_argument("--check", action="store_true", help="only check that the patches apply")
    options = parser.parse_args()
    patches = options.patches.resolve()
    known = sorted(patch.stem for patch in patches.glob("*.patch"))
    if unknown := set(options.names) - set(known):
        parser.error(f"no patch is named {', '.join(sorted(unknown))}")
    defects = {name: apply_patch(patches / f"{name}.patch") for name in options.names or known}
    if options.check:
        return 0

    builder = Builder(options.scratch)
    print(
        f"{'defect':<32}{'seed':>11}{'cases':>8}  found s  cpu s  nodes  reduce s  cpu s  verdict"
    )
    results: list[Detection | None] = []
    log_results = []
    for name, sources in defects.items():
        try:
            program = builder.build(sources)
        except CompileError as error:
            print(f"{name} DOES NOT COMPILE:\n{error}", flush=True)
            results.append(None)
            continue
        results += [
            detect_defect(program, name, options.cpu_seconds, options.reduce_time)
            for _ in range(options.campaigns)
        ]
        if (log := LOGS / f"{name}.txt").exists():
            log_results.append(triage_reproduces_defect(program, log))

    found = [result for result in results if result]
    print(f"\nfound {len(found)} of {len(results)}, in {get_child_cpu_seconds():.0f} cpu s in all")
    print_summary(found)
    return 0 if all(results) and all(log_results) else 1


if __name__ == "__main__":
    sys.exit(main())
