#!/usr/bin/env python3
"""Compares Temper's store and Go templates with a real Ollama, which it starts on loopback.

Ollama creates a model for each template, and Temper must render the same prompt from that store.
Then Ollama serves a store that Temper wrote, and must show the same settings and generate text.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SYSTEM = "Be brief."
TEMPLATE = "{{ range .Messages }}[{{ .Role }}] {{ .Content }}\n{{ end }}"
# The messages before the user's last message.
HISTORIES: list[list[tuple[str, str]]] = [
    [],
    [("system", SYSTEM)],
    [("system", SYSTEM), ("user", "a"), ("user", "<b>"), ("assistant", "c")],
    [("user", "a"), ("assistant", "b"), ("system", SYSTEM), ("user", "c"), ("assistant", "d")],
]


class Ollama:
    def __init__(self, address: str) -> None:
        self.address = address
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, route: str, **body: object) -> Any:
        data = json.dumps({**body, "stream": False}).encode() if body else None
        with self.opener.open(f"http://{self.address}/api/{route}", data) as response:
            return json.load(response)

    def list_digests(self) -> set[str]:
        return {model["digest"] for model in self.call("tags")["models"]}


@contextlib.contextmanager
def start_ollama(program: Path, home: Path, store: Path) -> Iterator[Ollama]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ollama = Ollama(f"127.0.0.1:{probe.getsockname()[1]}")
    os.environ.update(OLLAMA_HOST=ollama.address, OLLAMA_NO_CLOUD="1", HOME=str(home))
    environment = {**os.environ, "OLLAMA_MODELS": str(store)}
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        [program, "serve"], env=environment, stdout=devnull, stderr=devnull
    ) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(urllib.error.URLError):
                    ollama.call("version")
                    break
                time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()


def run(*command: str | Path, text: str = "") -> str:
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if process.returncode != 0:
        sys.exit(f"{command}: {process.stderr.decode()}")
    return process.stdout.decode()


def list_digests(temper: Path, *, read_only: bool) -> set[str]:
    models = map(json.loads, run(temper, "list", "--json").splitlines())
    return {model["digest"] for model in models if model["read_only"] == read_only}


def is_same_prompt(
    temper: Path, ollama: Ollama, template: str, history: list[tuple[str, str]]
) -> bool:
    messages = [{"role": role, "content": content} for role, content in history]
    ollama.call("create", model="case", template=template, messages=messages, **{"from": "base"})
    last = [{"role": "user", "content": "Hi"}]
    response = ollama.call("chat", model="case", messages=last, _debug_render_only=True)
    prompt = response["_debug_info"].get("rendered_template", "")
    expected = json.loads(run(temper, "tokenize", "case", "--special", "--json", text=prompt))
    completion = json.loads(run(temper, "run", "case", "Hi", "-n", "1", "--rig", "cpu", "--json"))
    # The first may be BOS.
    return expected["tokens"] in (completion["prompt_tokens"], completion["prompt_tokens"][1:])


def compare(temper: Path, program: Path, templates: list[Path], home: Path) -> dict[str, bool]:
    temper_store, ollama_store, modelfile = home / "temper", home / "ollama", home / "Modelfile"
    os.environ.update(TEMPER_MODELS=str(temper_store), OLLAMA_MODELS=str(ollama_store))
    run(temper, "quantize", "synthetic:tiny-llama:f16", home / "tiny.gguf", "f16")
    modelfile.write_text(
        f'FROM ./tiny.gguf\nTEMPLATE """{TEMPLATE}"""\nSYSTEM {SYSTEM}\nPARAMETER stop "a b"\n'
        "PARAMETER temperature 0\nPARAMETER num_predict 4\nMESSAGE user hello\nLICENSE MIT\n"
    )
    results = {}
    with start_ollama(program, home, ollama_store) as ollama:
        run(program, "create", "full", "-f", modelfile)
        shown = ollama.call("show", model="full")
        (home / "Bare").write_text("FROM ./tiny.gguf\n")
        run(program, "create", "base", "-f", home / "Bare")
        for path in templates:
            for index, history in enumerate(HISTORIES):
                agrees = is_same_prompt(temper, ollama, path.read_text(), history)
                results[f"{path.name}, chat {index}"] = agrees
        results["Temper lists Ollama's models"] = (
            list_digests(temper, read_only=True) == ollama.list_digests()
        )
        settings = run(temper, "show", "full", "--modelfile").partition("\n")[2]
        results["Temper wrote nothing to use them"] = not (temper_store / "blobs").exists()

    run(temper, "create", "full", "-f", modelfile)
    results["Temper reads both alike"] = run(temper, "show", "full", "--modelfile").endswith(
        settings
    )
    with start_ollama(program, home, temper_store) as ollama:
        results["Ollama lists Temper's models"] = (
            list_digests(temper, read_only=False) == ollama.list_digests()
        )
        reopened = ollama.call("show", model="local/library/full")
        shown["details"]["parent_model"] = ""  # Ollama puts the path of the blob here.
        for key in ("template", "system", "license", "messages", "details"):
            results[f"Ollama shows the same {key}"] = reopened[key] == shown[key]
        lines = [sorted(show["parameters"].splitlines()) for show in (reopened, shown)]
        results["Ollama shows the same parameters"] = lines[0] == lines[1]
        response = ollama.call("generate", model="local/library/full", prompt="Hi")
        results["Ollama answers from Temper's model"] = response["process"]
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("temper", type=Path)
    parser.add_argument("ollama", type=Path)
    parser.add_argument("templates", type=Path, nargs="*", help="files of Go templates")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        results = compare(arguments.temper, arguments.ollama, arguments.templates, Path(home))
    for name, agrees in results.items():
        if not agrees:
            print(f"differs: {name}")
    print(f"{sum(results.values())} of {len(results)} comparisons agree")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
