#!/usr/bin/env python3
"""Installs a version of ggml, ONNX Runtime, PyTorch or Triton as a target for Temper.

Select it with `--target LIBRARY@VERSION`; `--target LIBRARY` selects the last installed version.
All files go in $TEMPER_TARGETS, by default ~/.temper/targets.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ggml_binding

ADAPTERS_DIRECTORY = Path(__file__).resolve().parent


def run_command(*command: str | Path) -> None:
    arguments = [str(word) for word in command]
    if shutil.which(arguments[0]) is None:
        sys.exit(f"install.py: this needs {arguments[0]}, which was not found; see docs/targets.md")
    print("+", shlex.join(arguments), flush=True)
    if subprocess.run(arguments, check=False).returncode != 0:
        sys.exit(f"install.py: {arguments[0]} failed, so the target is not set up")


def install_ggml(target_directory: Path, options: argparse.Namespace) -> list[str | Path]:
    prefix = options.prefix.absolute() if options.prefix else target_directory / "conda"
    if not options.prefix:
        package = f"llama.cpp={options.version.removeprefix('b')}={options.build}*"
        run_command(
            "micromamba",
            "create",
            "-qy",
            "-p",
            prefix,
            "--override-channels",
            "-c",
            "conda-forge",
            package,
        )
    ggml_binding.Installation(prefix, target_directory).load_library("", {})
    return [sys.executable, ADAPTERS_DIRECTORY / "ggml_target.py", target_directory, prefix]


def install_python_library(
    target_directory: Path, options: argparse.Namespace, packages: dict[str, str], *arguments: str
) -> list[str | Path]:
    """Installs `packages`, which maps module names to requirements, unless `--python` has them."""
    python = options.python.absolute() if options.python else target_directory / "venv/bin/python"
    packages = packages | {"numpy": "numpy"}
    if not options.python:
        run_command(sys.executable, "-m", "venv", target_directory / "venv")
        pip_install = (python, "-m", "pip", "install", "--quiet", "--only-binary=:all:")
        run_command(*pip_install, "setuptools", *packages.values())
    run_command(python, "-c", f"import {', '.join(packages)}")
    return [python, ADAPTERS_DIRECTORY / f"{options.library}_target.py", *arguments]


def install_onnxruntime(target_directory: Path, options: argparse.Namespace) -> list[str | Path]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the import that checks the installation.
    packages = {"onnxruntime": f"{options.package}=={options.version}", "onnx": "onnx"}
    return install_python_library(target_directory, options, packages, options.provider)


def install_torch(target_directory: Path, options: argparse.Namespace) -> list[str | Path]:
    packages = {"torch": f"torch=={options.version}"}
    return install_python_library(target_directory, options, packages, options.mode)


def install_triton(target_directory: Path, options: argparse.Namespace) -> list[str | Path]:
    packages = {"triton": f"triton=={options.version}"}
    packages |= {"torch": "torch"} if options.torch else {}
    return install_python_library(target_directory, options, packages)


INSTALLERS = {
    "ggml": install_ggml,
    "onnxruntime": install_onnxruntime,
    "torch": install_torch,
    "triton": install_triton,
}


def parse_version(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", text):
        raise argparse.ArgumentTypeError("use letters, digits and dots, as in 9222 or 3.6.0")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    libraries = parser.add_subparsers(dest="library", required=True)
    ggml = libraries.add_parser("ggml", help="from conda-forge's llama.cpp, with micromamba")
    ggml.add_argument("version", type=parse_version, help="llama.cpp's build number, such as 9222")
    ggml.add_argument("--build", choices=["cpu", "cuda", "vulkan"], default="cpu")
    ggml.add_argument(
        "--prefix",
        type=Path,
        help="use this install prefix or built llama.cpp checkout, under that name",
    )

    def add_python_library(name: str, example_version: str) -> argparse.ArgumentParser:
        library = libraries.add_parser(name, help="from its wheel on PyPI")
        library.add_argument("version", type=parse_version, help=f"such as {example_version}")
        library.add_argument("--python", type=Path, help="use this Python's copy, under that name")
        return library

    onnxruntime = add_python_library("onnxruntime", "1.32.0")
    onnxruntime.add_argument("--provider", default="CPUExecutionProvider")
    onnxruntime.add_argument(
        "--package", default="onnxruntime", help="the wheel that has it, such as onnxruntime-gpu"
    )
    add_python_library("torch", "2.16.0").add_argument(
        "--mode",
        choices=["mixed", "eager", "compile"],
        default="mixed",
        help="which cases go through torch.compile: some (the default), none or all",
    )
    add_python_library("triton", "3.9.0").add_argument(
        "--torch", action="store_true", help="add PyTorch, to run on real GPUs"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    root = Path(os.environ.get("TEMPER_TARGETS") or Path.home() / ".temper/targets").absolute()
    target_directory = root / f"{options.library}@{options.version}"
    target_directory.mkdir(parents=True, exist_ok=True)
    # Temper treats a target as installed once its launcher exists, so that is written last.
    launcher = target_directory / "run"
    launcher.unlink(missing_ok=True)
    command = INSTALLERS[options.library](target_directory, options)
    launcher.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    launcher.chmod(0o755)
    latest = root / options.library
    latest.unlink(missing_ok=True)
    latest.symlink_to(target_directory.name)
    print(f"Ready: temper fuzz --target {target_directory.name}")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"install.py: {error}")
