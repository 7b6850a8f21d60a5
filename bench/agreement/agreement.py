#!/usr/bin/env python3
"""Compares Temper's logits with those of transformers and llama.cpp.

Needs torch, transformers and gguf, and llama.cpp's llama-quantize and llama-debug on the PATH.
Prints a line for each comparison, and exits with 1 if any is out of bounds.
"""

import argparse
import random
import re
import shlex
import string
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from random_models import (
    VARIANTS,
    WINDOW,
    Variant,
    convert_to_mxfp4,
    convert_to_v4_config,
    make_model,
    write_directory,
    write_gguf,
)

FLOAT_FORMATS = ["f32", "f16", "bf16"]
# llama-quantize's names. With --pure, each stands for one block format.
BLOCK_FORMATS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
# The mix of gpt-oss, which has this format only in the experts.
EXPERT_FORMAT = "mxfp4_moe"
FORMATS = [*FLOAT_FORMATS, *BLOCK_FORMATS, EXPERT_FORMAT]
LLAMA_DEBUG = ["llama-debug", "-c", "256", "-t", "1", "--no-warmup"]
QUANTIZE_FLAGS = ["--no-calibration", "--threads", "1"]
HIDDEN_STATE_FLAGS = ("--embedding", "--pooling", "none", "--embd-normalize", "-1")
FLOAT_LIMIT = 0.01
QUANTIZED_LIMIT = 0.05
PROMPT = " ".join(random.Random(1).choices(string.ascii_lowercase, k=4 * WINDOW))
PUBLISHED_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs 12 miles home."


@dataclass(frozen=True)
class Output:
    tokens: NDArray[np.int32]
    rows: NDArray[np.float32]  # For the last tokens: logits, or an encoder's hidden states.
    has_routing_noise: bool = False  # Whether rounding decides the experts of some tokens.


def run_command(*command: str | Path) -> None:
    process = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    if process.returncode != 0:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{process.stdout}{process.stderr}")


def quantize(source: Path, target: Path, name: str) -> None:
    flags = [] if name == EXPERT_FORMAT else ["--pure"]
    run_command("llama-quantize", *flags, source, target, name, "1")
    tensors = gguf.GGUFReader(target).tensors
    types = {t.tensor_type.name.lower() for t in tensors if re.search("ffn_up.*weight", t.name)}
    if types != {name.removesuffix("_moe")}:
        sys.exit(f"llama-quantize did not write {name}")


def run_transformers(model: Any, tokens: NDArray[np.int32]) -> Output:
    with torch.no_grad():
        return Output(tokens, model(torch.from_numpy(tokens).long()[None])[0][0].numpy())


class Comparison:
    def __init__(
        self, temper: Path, rig: str, directory: Path, formats: Sequence[str] = ()
    ) -> None:
        self.temper = temper
        self.rig = rig
        self.formats = formats
        self.directory = directory
        self.failure_count = 0
        self.cache_type = "f16"

    def run_temper(self, model: Path, prompt: str = PROMPT) -> Output:
        """Also requires the model to pass `temper verify`."""
        dump = self.directory / "dump"
        flags = ["--rig", self.rig, "--threads", "1", "--cache-type", self.cache_type]
        run_command(self.temper, "verify", model, "--prompt", prompt, "--dump", dump, *flags)
        return Output(np.load(dump / "tokens.npy"), np.load(dump / "logits.npy"))

    def run_llama_cpp(
        self, model: Path, prompt: str, *flags: str, saves_states: bool = False
    ) -> Output:
        flags += ("--save-logits", "--logits-output-dir", str(self.directory))
        flags += HIDDEN_STATE_FLAGS if saves_states else ()
        run_command(*LLAMA_DEBUG, "-m", model, "-p", prompt, *flags)
        stem = self.directory / f"llamacpp-{model.stem}{'-embeddings' if saves_states else ''}"
        tokens = np.fromfile(f"{stem}-tokens.bin", np.int32)
        values = np.fromfile(f"{stem}.bin", np.float32)
        return Output(tokens, values.reshape(len(tokens) if saves_states else 1, -1))

    def run_llama_cpp_format(self, variant: Variant, model: Path, name: str) -> Output:
        """Runs `model`, whose format is `name`. For quantized experts, returns every row."""
        if not variant.has_experts or name in FLOAT_FORMATS:
            return self.run_llama_cpp(model, PROMPT, saves_states=variant.is_encoder)
        # llama-debug saves the hidden states of all tokens, but only the logits of the last.
        states = self.run_llama_cpp(model, PROMPT, saves_states=True)
        output = next(t for t in gguf.GGUFReader(model).tensors if t.name == "output.weight")
        logits = states.rows @ gguf.quants.dequantize(output.data, output.tensor_type).T
        return Output(states.tokens, logits, has_routing_noise=True)

    def check(
        self, label: str, actual: Output, expected: Output, limit: float, agree: bool = True
    ) -> None:
        if not np.array_equal(actual.tokens, expected.tokens):
            sys.exit(f"{label}: the tokens differ:\n{actual.tokens}\n{expected.tokens}")
        row_count = min(len(actual.rows), len(expected.rows))
        expected_rows = expected.rows[-row_count:]
        difference = actual.rows[-row_count:] - expected_rows
        error = np.linalg.norm(difference) / np.linalg.norm(expected_rows)
        if actual.has_routing_noise or expected.has_routing_noise:
            # Either selection is right at a near-tie. It changes that row, and some later ones.
            norms = np.linalg.norm(expected_rows, axis=1)
            error = np.median(np.linalg.norm(difference, axis=1) / norms)
        passed = error <= limit if agree else error > limit
        self.failure_count += not passed
        verdict = "ok" if passed else "FAILED"
        print(f"{label:64} {error:8.1e} {'<=' if agree else '> '} {limit}  {verdict}", flush=True)

    def check_transformers(self, label: str, path: Path, model: Any, prompt: str = PROMPT) -> None:
        actual = self.run_temper(path, prompt)
        expected = run_transformers(model, actual.tokens)
        self.check(f"{label}, transformers", actual, expected, FLOAT_LIMIT)

    def check_gguf(self, variant: Variant, model: Any) -> None:
        source = self.directory / "source.gguf"
        write_gguf(model, variant, source)
        self.check_transformers(f"{variant.name} GGUF f32", source, model)
        formats = [name for name in self.formats if name != EXPERT_FORMAT or variant.has_experts]
        for name in formats if variant.every_format else ["f32"]:
            path = self.directory / f"{name}.gguf"
            quantize(source, path, name)
            limit = FLOAT_LIMIT if name in FLOAT_FORMATS else QUANTIZED_LIMIT
            expected = self.run_llama_cpp_format(variant, path, name)
            label = f"{variant.name} GGUF {name}, llama.cpp"
            self.check(label, self.run_temper(path), expected, limit)

        if variant.model_type != "bert":
            expected = self.run_llama_cpp(source, PROMPT, saves_states=variant.is_encoder)
            write_gguf(model, variant, source, base_error=10)
            label = f"{variant.name} with a wrong RoPE base, llama.cpp"
            self.check(label, self.run_temper(source), expected, QUANTIZED_LIMIT, agree=False)
        if variant.model_type in ("gemma3_text", "gpt_oss"):
            write_gguf(model, variant, source, for_ollama=True)
            self.check_transformers(f"{variant.name} GGUF as Ollama writes it", source, model)

    def check_conversion(self, variant: Variant, directory: Path, model: Any, name: str) -> None:
        """Compares llama.cpp, on Temper's conversion of `directory` to `name`, with `model`."""
        path = self.directory / "converted.gguf"
        run_command(self.temper, "quantize", directory, path, name, *QUANTIZE_FLAGS)
        limit = FLOAT_LIMIT if name in FLOAT_FORMATS else QUANTIZED_LIMIT
        actual = self.run_llama_cpp_format(variant, path, name)
        # Otherwise llama.cpp must load the file, but ignores one of its settings.
        if variant.has_gguf:
            label = f"{variant.name} converted to {name}, llama.cpp to transformers"
            self.check(label, actual, run_transformers(model, actual.tokens), limit)

    def check_variant(self, variant: Variant) -> None:
        model = make_model(variant)
        # transformers' cache is exact. Rounding ours would decide some near-ties between experts.
        self.cache_type = "f32" if variant.has_experts else "f16"
        if variant.has_gguf:
            self.check_gguf(variant, model)
        for name, dtype in zip(
            FLOAT_FORMATS, (torch.float32, torch.float16, torch.bfloat16), strict=True
        ):
            directory = self.directory / f"{variant.name}-{name}"
            write_directory(model.to(dtype), variant, directory)
            self.check_transformers(
                f"{variant.name} safetensors {name}", directory, load_model(directory)
            )
        self.check_conversion(variant, directory, load_model(directory), "f32")
        convert_to_v4_config(directory)
        self.check_transformers(
            f"{variant.name} older config.json", directory, load_model(directory)
        )
        if variant.model_type == "gpt_oss":
            decoded = load_model(directory)
            convert_to_mxfp4(decoded, directory)
            actual = self.run_temper(directory)
            expected = run_transformers(decoded, actual.tokens)
            label = f"{variant.name} safetensors mxfp4, transformers"
            self.check(label, actual, expected, QUANTIZED_LIMIT)
            self.check_conversion(variant, directory, decoded, "mxfp4")

    def check_published(self, directory: Path) -> None:
        self.check_transformers(directory.name, directory, load_model(directory), PUBLISHED_PROMPT)


def load_model(directory: Path) -> Any:
    is_encoder = transformers.AutoConfig.from_pretrained(directory).model_type.endswith("bert")
    model_class = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    return model_class.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")


def main() -> int:
    names = [variant.name for variant in VARIANTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", type=Path, default=Path("build/release/temper"))
    parser.add_argument("--rig", default="cpu")
    parser.add_argument("--variants", nargs="*", choices=names, default=names)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--published", nargs="*", type=Path, default=[], metavar="DIRECTORY")
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        comparison = Comparison(
            arguments.temper.resolve(), arguments.rig, Path(directory), arguments.formats
        )
        for variant in VARIANTS:
            if variant.name in arguments.variants:
                comparison.check_variant(variant)
        for published in arguments.published:
            comparison.check_published(published)
    return 1 if comparison.failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
