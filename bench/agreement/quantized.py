#!/usr/bin/env python3
"""Compares `temper quantize` with llama-quantize, on a published model of Llama's architecture.

transformers scores both, by running each file's decoded weights in f32. Needs torch, transformers
and gguf, and llama.cpp's llama-quantize and llama-debug on the PATH. Exits with 1 if a file of
Temper's is larger or worse, or if llama.cpp cannot run it.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from agreement import load_model, run_command
from gguf_weights import decode_tensor, load_weights

MIXES = ["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k_s", "q4_k_m"]
MIXES += ["q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "q8_0"]
# Each of these gives one format to every up matrix.
K_MIXES = ["q2_k", "q3_k_s", "q4_k_s", "q5_k_s", "q6_k"]
WINDOW = 256


@dataclass(frozen=True)
class OutputFile:
    path: Path
    size: int
    cpu_seconds: float


def write_timed(path: Path, *command: str | Path) -> OutputFile:
    before = os.times()
    run_command(*command)
    after = os.times()
    seconds = after.children_user + after.children_system
    seconds -= before.children_user + before.children_system
    return OutputFile(path, path.stat().st_size, seconds)


def write_samples(source: Path, target: Path) -> None:
    """Writes the matrices whose rows are full K blocks, as a synthetic model's up matrices."""
    matrices = [
        tensor
        for tensor in gguf.GGUFReader(source).tensors
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2 and tensor.shape[0] % 256 == 0
    ]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(len(matrices))
    writer.add_context_length(WINDOW)
    writer.add_embedding_length(256)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    for layer, tensor in enumerate(matrices):
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", decode_tensor(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compute_round_trip_error(source: Path, result: Path, format_name: str) -> float:
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
    errors = squares = 0.0
    for tensor in gguf.GGUFReader(result).tensors:
        if tensor.tensor_type.name.lower() != format_name:
            sys.exit(f"{result}: {tensor.name} is not {format_name}")
        errors += float(np.square(decode_tensor(tensor) - originals[tensor.name]).sum())
        squares += float(np.square(originals[tensor.name]).sum())
    return float(np.sqrt(errors / squares))


class DivergenceMeter:
    def __init__(self, directory: Path, text: str, window_count: int) -> None:
        ids = transformers.AutoTokenizer.from_pretrained(directory)(text, verbose=False).input_ids
        if len(ids) < window_count * WINDOW:
            sys.exit(f"the text has {len(ids)} tokens, and {window_count * WINDOW} are needed")
        starts = [index * (len(ids) // window_count) for index in range(window_count)]
        self.tokens = torch.tensor([ids[start : start + WINDOW] for start in starts])
        self.model = load_model(directory)
        self.expected = self.predict()

    def predict(self) -> torch.Tensor:
        return self.model(self.tokens, use_cache=False).logits.flatten(0, 1).log_softmax(dim=1)

    def measure_divergence(self, file: OutputFile) -> float:
        """Returns the mean KL divergence from the published model's predictions."""
        load_weights(self.model, file.path)
        kl_div = torch.nn.functional.kl_div
        return float(kl_div(self.predict(), self.expected, reduction="batchmean", log_target=True))


class QuantizerComparison:
    def __init__(self, temper: Path, directory: Path, flags: list[str]) -> None:
        self.temper = temper
        self.flags = flags
        self.directory = directory
        self.failure_count = 0

    def run_temper(self, source: Path, *choice: str) -> OutputFile:
        path = self.directory / "temper.gguf"
        return write_timed(path, self.temper, "quantize", source, path, *choice, "--threads", "1")

    def run_llama_quantize(self, source: Path, mix: str) -> OutputFile:
        path = self.directory / "llama.gguf"
        return write_timed(path, "llama-quantize", source, path, mix, "1")

    def report(self, label: str, files: list[OutputFile], errors: list[float]) -> None:
        temper_file, llama_file = files
        passed = temper_file.size <= llama_file.size and errors[0] <= errors[1]
        self.failure_count += not passed
        print(
            f"{label:9} bytes {temper_file.size:11,} {llama_file.size:11,}   error {errors[0]:.5f} "
            f"{errors[1]:.5f}   CPU-seconds {temper_file.cpu_seconds:5.2f} "
            f"{llama_file.cpu_seconds:5.2f}  ",
            "ok" if passed else "FAILED",
            flush=True,
        )

    def compare_mixes(self, source: Path, mixes: list[str], meter: DivergenceMeter) -> None:
        print("KL divergence: Temper, then llama-quantize")
        for mix in mixes:
            llama_file = self.run_llama_quantize(source, mix)
            baseline_divergence = meter.measure_divergence(llama_file)
            choices = [[mix]]
            if mix == "q4_k_m":
                choices.append(["adaptive", "--size", str(llama_file.size)])
            for choice in choices:
                temper_file = self.run_temper(source, *choice, *self.flags)
                run_command(
                    "llama-debug", "-m", temper_file.path, "-p", "Hello", "-c", "256", "-t", "1"
                )
                self.report(
                    choice[0],
                    [temper_file, llama_file],
                    [meter.measure_divergence(temper_file), baseline_divergence],
                )

    def compare_formats(self, source: Path) -> None:
        print("Relative RMS error of a round trip: Temper, then llama-quantize")
        samples = self.directory / "samples.gguf"
        write_samples(source, samples)
        for mix in K_MIXES:
            files = [
                self.run_temper(samples, mix, "--no-calibration"),
                self.run_llama_quantize(samples, mix),
            ]
            name = mix.removesuffix("_s")
            self.report(
                name, files, [compute_round_trip_error(samples, file.path, name) for file in files]
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the model, in BF16")
    parser.add_argument("text", type=Path)
    parser.add_argument("--temper", type=Path, default=Path("build/release/temper"))
    parser.add_argument("--mixes", nargs="*", choices=MIXES, default=MIXES)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens")
    parser.add_argument("--no-calibration", action="store_true")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    meter = DivergenceMeter(arguments.directory, arguments.text.read_text(), arguments.windows)
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "source.gguf"
        run_command(arguments.temper, "quantize", arguments.directory, source, "bf16")
        flags = ["--no-calibration"] if arguments.no_calibration else []
        comparison = QuantizerComparison(arguments.temper, Path(directory), flags)
        comparison.compare_formats(source)
        comparison.compare_mixes(source, arguments.mixes, meter)
    return 1 if comparison.failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
