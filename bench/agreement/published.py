#!/usr/bin/env python3
"""Compares `temper run` and `temper embed` with transformers, on a published model.

Needs torch, transformers and gguf. Prints a line for each prompt, and exits with 1 if any fails.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from agreement import FLOAT_LIMIT, load_model

GREEDY_TOKEN_COUNT = 32
TIE_TOLERANCE = 0.02  # Between two logits.
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n",
    "Water boils at 100 °C, but on a high mountain",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
]


def run_json_command(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, input=b"", stdout=subprocess.PIPE, check=True).stdout)


def check_completion(completion: Any, model: Any, ids: list[int]) -> tuple[bool, str]:
    """Each greedy token must be the one that transformers would choose, within TIE_TOLERANCE."""
    tokens = completion["tokens"]
    logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
    shortfalls = logits.max(dim=1).values - logits[range(len(tokens)), tokens]
    passed = completion["prompt_tokens"] == ids and float(shortfalls.max()) <= TIE_TOLERANCE
    equal = int((shortfalls == 0).sum())
    return passed, f"{equal} of {len(tokens)} tokens equal: {completion['text']!r}"


def check_embedding(embedding: list[float], model: Any, ids: list[int]) -> tuple[bool, str]:
    expected = model(torch.tensor([ids])).last_hidden_state[0].mean(dim=0)
    error = float((torch.tensor(embedding) - expected).norm() / expected.norm())
    return error <= FLOAT_LIMIT, f"relative RMS error {error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a decoder, or a BERT that pools by the mean")
    parser.add_argument("--temper", type=Path, default=Path("build/release/temper"))
    parser.add_argument("--rig", default="cpu")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    model = load_model(arguments.directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.directory)
    failure_count = 0
    for prompt in PROMPTS:
        ids = tokenizer(prompt).input_ids
        common_arguments = [arguments.directory, prompt, "--rig", arguments.rig]
        if model.config.model_type == "bert":
            embedding = run_json_command(
                arguments.temper, "embed", *common_arguments, "--no-normalize"
            )
            passed, summary = check_embedding(embedding, model, ids)
        else:
            flags = [
                "--raw",
                "--temperature",
                "0",
                "--max-tokens",
                str(GREEDY_TOKEN_COUNT),
                "--json",
            ]
            completion = run_json_command(arguments.temper, "run", *common_arguments, *flags)
            passed, summary = check_completion(completion, model, ids)
        failure_count += not passed
        print("ok" if passed else "FAILED", f"{prompt!r}: {summary}", flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
