#!/usr/bin/env python3
"""Attributes the difference between Temper's and llama.cpp's logits on a quantized model.

Each figure is the relative RMS error of the last token's logits over several prompts. "Exact" is
transformers in f32, on the file's decoded weights. The last is for the directory's own weights, and
for all rows of the worst prompt. Needs what agreement.py needs.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from agreement import PUBLISHED_PROMPT, Comparison, Output, load_model, run_transformers
from gguf_weights import load_weights

PROMPTS = [
    PUBLISHED_PROMPT,
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):",
    "Water boils at 100 degrees, but on a high mountain",
    "The committee met on Tuesday to discuss the",
    "To make bread, first mix the flour with",
    "Light from the sun takes about eight minutes to",
]


def round_input(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Rounds to 8 bits in blocks of 32, as both programs do before a quantized matrix."""
    blocks = inputs[0].reshape(-1, 32)
    steps = blocks.abs().amax(dim=1, keepdim=True) / 127
    return ((blocks / steps).round() * steps).reshape(inputs[0].shape)


def round_to_bf16(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].bfloat16().float()


def run_rounded(model: Any, rounding: Any, prompts: list[Output]) -> list[Output]:
    """Runs `prompts` with the input of every matrix rounded."""
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(rounding))
        return [run_transformers(model, output.tokens) for output in prompts]


def compute_max_bf16_error(model: Any, prompts: list[Output]) -> float:
    exact = [run_transformers(model, output.tokens).rows for output in prompts]
    return max(
        float(np.linalg.norm(rounded.rows - rows) / np.linalg.norm(rows))
        for rounded, rows in zip(run_rounded(model, round_to_bf16, prompts), exact, strict=True)
    )


def compute_error(first: list[Output], second: list[Output]) -> float:
    left, right = (np.array([output.rows[-1] for output in side]) for side in (first, second))
    return float(np.linalg.norm(left - right) / np.linalg.norm(right))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a model of Llama's architecture")
    parser.add_argument("file", type=Path, help="the same model, as a quantized GGUF file")
    parser.add_argument("--temper", type=Path, default=Path("build/release/temper"))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        programs = Comparison(arguments.temper, "cpu", Path(directory))
        temper = [programs.run_temper(arguments.file, prompt) for prompt in PROMPTS]
        llama, unfused = (
            [programs.run_llama_cpp(arguments.file, prompt, "-fa", fused) for prompt in PROMPTS]
            for fused in ("on", "off")
        )
    transformers.logging.disable_progress_bar()
    model = load_model(arguments.directory)
    bf16_error = compute_max_bf16_error(model, temper)
    load_weights(model, arguments.file)
    exact = [run_transformers(model, output.tokens) for output in temper]
    rounded = run_rounded(model, round_input, temper)

    print(f"Temper to llama.cpp                           {compute_error(temper, llama):.3f}")
    worst = max(compute_error([left], [right]) for left, right in zip(temper, llama, strict=True))
    print(f"the same, on the worst prompt                 {worst:.3f}")
    print(f"llama.cpp to itself without flash attention   {compute_error(unfused, llama):.3f}")
    print(f"Temper to exact                               {compute_error(temper, exact):.3f}")
    print(f"llama.cpp to exact                            {compute_error(llama, exact):.3f}")
    print(f"exact but for 8-bit activations, to exact     {compute_error(rounded, exact):.3f}")
    print(f"float weights with bf16 activations, at worst {bf16_error:.3f}")


if __name__ == "__main__":
    main()
