"""The interface between the differential test's driver and its modules of variations."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TIMEOUT_SECONDS = 120
REJECTION_PATTERN = re.compile(r"^temper: (unsupported|invalid_model): ", re.MULTILINE)


class Rejection(Exception):
    """Temper rejected the model. The argument is its error message."""


class CommandError(Exception):
    """Temper failed in another way than by rejecting its input."""


class InvalidVariation(Exception):
    """The upstream libraries reject the files, so there is nothing to compare with."""


@dataclass
class Model:
    """A model directory or a stored model, and the program and the store to run it with."""

    name: str
    program: Path
    store_directory: Path

    def run(self, command: str, *arguments: str, stdin: str = "") -> str:
        """Run `temper COMMAND MODEL ARGUMENTS...` and return its standard output."""
        process = subprocess.run(
            [self.program, command, self.name, *arguments],
            input=stdin.encode(),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            env={
                **os.environ,
                "TEMPER_MODELS": str(self.store_directory),
                "OLLAMA_MODELS": str(self.store_directory / "no-ollama-store"),
            },
        )
        # Without the paths, which could contain the name of a key.
        message = process.stderr.decode(errors="replace").strip()
        message = message.replace(str(self.store_directory.parent), "")
        if process.returncode > 0 and REJECTION_PATTERN.search(message):
            raise Rejection(message)
        if process.returncode != 0:
            raise CommandError(f"{command} exited with {process.returncode}: {message}")
        return process.stdout.decode(errors="replace")


@dataclass
class Variation:
    # A rejection counts as correct only if its message names one of these keys.
    keys: list[str]
    # Runs Temper on a model, and returns one line for each difference from upstream.
    compare: Callable[[Model], list[str]]


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def make_byte_tokenizer() -> Tokenizer:
    """Return a byte-level BPE tokenizer with one token for each byte and no merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
