#!/usr/bin/env python3
"""Compare Temper with transformers and tokenizers on seeded variations of model directories.

A variation passes if the directory and the model that `temper create` stores from it both agree
with upstream, or if Temper rejects it with an error that names a key that was varied.
"""

import argparse
import importlib
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from variation import CommandError, InvalidVariation, Model, Rejection, Variation

MAX_DRAW_COUNT = 20
SOURCE_DIRECTORY = Path(__file__).resolve().parent
MODULE_NAMES = sorted(
    path.stem.removesuffix("_variations") for path in SOURCE_DIRECTORY.glob("*_variations.py")
)

MakeVariation = Callable[[random.Random, Path], Variation]


def draw_variation(make_variation: MakeVariation, seed: str, directory: Path) -> Variation:
    """Write the first variation for `seed` that upstream accepts into `directory`."""
    generator = random.Random(seed)
    for _ in range(MAX_DRAW_COUNT):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        try:
            return make_variation(generator, directory)
        except InvalidVariation as error:
            last_error = error
    raise RuntimeError(f"upstream rejected {MAX_DRAW_COUNT} variations in a row") from last_error


def check_variation(variation: Variation, source: Model) -> tuple[str, list[str]]:
    """Return "agrees", "rejected" or "failed" for the directory `source`, and the details."""
    stored = Model("stored", source.program, source.store_directory)
    differences = []
    try:
        differences += [f"directory: {line}" for line in variation.compare(source)]
        stored.run("create", "-f", "-", stdin=f"FROM {source.name}\n")
    except Rejection as rejection:
        if not differences and any(key in str(rejection) for key in variation.keys):
            return "rejected", [str(rejection)]
        return "failed", [*differences, f"names none of {variation.keys}: {rejection}"]
    except CommandError as error:
        return "failed", [*differences, str(error)]
    try:
        differences += [f"stored: {line}" for line in variation.compare(stored)]
    except (Rejection, CommandError) as error:
        differences.append(f"stored: {error}")
    return "failed" if differences else "agrees", differences


def run_module(name: str, flags: argparse.Namespace, work_directory: Path) -> Counter[str]:
    """Check the variations of the module `name`, and return the count of each verdict."""
    make_variation: MakeVariation = importlib.import_module(f"{name}_variations").make_variation
    verdict_counts: Counter[str] = Counter()
    for index in range(flags.start, flags.start + flags.count):
        directory = work_directory / f"{name}-{flags.seed}-{index}"
        variation = draw_variation(make_variation, directory.name, directory / "model")
        source = Model(str(directory / "model"), flags.program, directory / "store")
        verdict, details = check_variation(variation, source)
        verdict_counts[verdict] += 1
        if verdict == "failed" or flags.verbose:
            print(f"{verdict}: --only {name} --seed {flags.seed} --start {index} --count 1")
            print("".join(f"    {line}\n" for line in details[:4]), end="", flush=True)
        if verdict != "failed":
            shutil.rmtree(directory)
    return verdict_counts


def parse_flags() -> argparse.Namespace:
    default_program = (SOURCE_DIRECTORY / "../../../build/release/temper").resolve()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=os.environ.get("TEMPER", default_program))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=120, help="variations of each module")
    parser.add_argument("--start", type=int, default=0, help="index of the first variation")
    parser.add_argument("--only", choices=MODULE_NAMES, help="run one module")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave failed variations here")
    parser.add_argument("--verbose", action="store_true", help="print every verdict")
    return parser.parse_args()


def main() -> int:
    flags = parse_flags()
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        TOKENIZERS_PARALLELISM="false",
        TRANSFORMERS_VERBOSITY="error",
    )
    is_passed = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (flags.keep or Path(temporary_directory)).resolve()
        for name in [flags.only] if flags.only else MODULE_NAMES:
            counts = run_module(name, flags, work_directory)
            print(
                f"{name}, seed {flags.seed}: {counts['agrees']} agree, {counts['rejected']} "
                f"rejected by name, {counts['failed']} failed"
            )
            # Rejecting every model must not pass.
            is_passed &= counts["failed"] == 0 and (counts["agrees"] > 0 or flags.count == 1)
    return 0 if is_passed else 1


if __name__ == "__main__":
    sys.exit(main())
