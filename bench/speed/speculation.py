"""Decoding with speculation, on a published instruction model with the ChatML template."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import TEMPER, Benchmark, BenchmarkConfig, Contender, Measurements, run
from generation import CONTEXT, list_peers

TOKEN_COUNT = 192
PROMPT_DIRECTORY = Path(__file__).parent / "prompts"
# The peer's best setting depends on the text, so it gets several.
PEER_SPECULATION = {
    "": [],
    "ngram-simple": ["--spec-type", "ngram-simple:n_max=8,ngram_size_n=3,ngram_size_m=8"],
    "suffix": ["--spec-type", "suffix:n_max=8,n_min=1,suffix_min_match_len=3"],
}


def read_prompt(path: Path) -> str:
    return f"<|im_start|>user\n{path.read_text().strip()}<|im_end|>\n<|im_start|>assistant\n"


def measure_decode(row: str, command: list[object], pattern: str) -> Measurements:
    result = run(*command)
    return {row: float(re.findall(pattern, result.output + result.log)[-1])}


def make_speculation_benchmarks(config: BenchmarkConfig, model: Path) -> Iterator[Benchmark]:
    """Yield two benchmarks for each prompt: against the peer, and against --no-speculation."""
    for path in sorted(PROMPT_DIRECTORY.glob("*.txt")):
        prompt = read_prompt(path)
        command = [
            *(config.temper, "run", model, prompt, "--raw", "-n", TOKEN_COUNT, "--rig", "cpu"),
            *("--temperature", 0, "--context", CONTEXT, "--threads", config.threads, "--verbose"),
        ]
        pattern = r"reply: \d+ tokens, ([\d.]+)"
        ours = partial(measure_decode, path.stem, command, pattern)
        plain = partial(measure_decode, path.stem, [*command, "--no-speculation"], pattern)
        yield Benchmark(model.stem, "tokens/s", {TEMPER: ours, "--no-speculation": plain})

        peers: dict[str, Contender] = {}
        for name, directory, flags in list_peers(config):
            for mode, mode_flags in PEER_SPECULATION.items():
                peer_command = [
                    *(directory / "llama-cli", "-m", model, "-p", prompt, "-n", TOKEN_COUNT),
                    *("--temp", 0, "-c", CONTEXT, "-t", config.threads, *flags, *mode_flags),
                ]
                peer_pattern = r"  eval time .* ([\d.]+) tokens per second"
                peers[f"{name} {mode}"] = partial(
                    measure_decode, path.stem, peer_command, peer_pattern
                )
        if peers:
            yield Benchmark(model.stem, "tokens/s", {TEMPER: ours} | peers)
