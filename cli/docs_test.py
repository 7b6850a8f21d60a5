"""Runs the commands that the manual and the help show, and follows the manual's links.

Each page's commands run in order, in a directory that has the files which they name. The hub, ggml
and Triton are fakes, and SUBSTITUTIONS shortens the work. A command that builds, installs or
measures is not run: the script that it names must exist.
"""

import hashlib
import os
import re
import subprocess
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from program_testing import ROOT, ProgramTest

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

SUBSTITUTIONS = {
    r"--time \S+": "--time 0.3s",
    r"--cases \d+": "--cases 20",
    r"--rig cuda\S*": "--rig sim:8.6",
    r"(bench|verify) synthetic:(?!tiny)[^:]+": r"\1 synthetic:tiny-llama",
    r"--(depth|prompt) \d+": r"--\1 8",
    r"regression/cases(?!/)": "regression/cases/dot-3d-ieee.json",
    r"--host \S+": "--host 127.0.0.1:0",
    r"/shared/": "",
    r"^temper fuzz (?!.*--(time|cases) )": "temper fuzz --cases 20 ",
    r"^temper run (?!.* -n )": "temper run -n 4 ",
}

# Accepts any case, and aborts on it.
CRASHING_TARGET = """#!/bin/sh
read -r line
echo '{"protocol": 1, "name": "library", "version": "1", "ops": ["add"], "types": ["f32"]}'
read -r line
kill -ABRT $$
"""

ADD_CASE = """{"format": 1, "nodes": [{"id": "a", "op": "input", "shape": [2]},
                                       {"id": "sum", "op": "add", "in": ["a", "a"]}]}"""

FAILING_CASE = """{"format": 1, "expect": "invalid_graph",
                   "nodes": [{"id": "a", "op": "input", "shape": [2]}]}"""


def extract_commands(page: Path) -> list[str]:
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [re.sub(r"\s+# .*", "", line) for line in lines if line and not line.startswith("#")]


def extract_anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def make_fake_hub(model: bytes) -> ThreadingHTTPServer:
    """Returns a loopback server on which every repository contains `model`."""
    files = '[{"rfilename": "model-Q4_K_M.gguf"}, {"rfilename": "model-Q8_0.gguf"}]'
    listing = f'{{"sha": "{"0" * 40}", "siblings": {files}}}'.encode()

    class Hub(BaseHTTPRequestHandler):
        def get_body(self) -> bytes:
            return listing if self.path.startswith("/api/") else model

        def do_HEAD(self) -> None:
            self.send_response_only(200)
            self.send_header("ETag", hashlib.sha256(self.get_body()).hexdigest())
            self.send_header("Content-Length", str(len(self.get_body())))
            self.end_headers()

        def do_GET(self) -> None:
            self.do_HEAD()
            self.wfile.write(self.get_body())

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


class Docs(ProgramTest):
    def create_fixtures(self) -> None:
        model = self.make_model()
        for name in ("adapters", "regression"):
            (self.directory / name).symlink_to(ROOT / name)
        (self.directory / "mine").symlink_to(ROOT / "adapters/example.py")
        (self.directory / "ollama.log").symlink_to(ROOT / "regression/logs/fixed-table.txt")
        (self.directory / "model-f16.gguf").write_bytes(model.read_bytes())
        for name in ("book.txt", "lines.txt", "prompt.txt"):
            self.write_file(name, "A first line of text.\nAnd then a second.\n")
        for name in ("failing.json", "crash-0"):
            self.write_file(name, FAILING_CASE)
        for name in ("cases", "temper-findings"):
            self.write_file(
                f"{name}/dot.json", (ROOT / "regression/cases/dot-3d-ieee.json").read_text()
            )
        self.write_file("temper-findings/add.json", ADD_CASE)
        for name in ("ggml", "onnxruntime", "torch", "triton", *(f"triton@3.{n}.0" for n in "169")):
            self.write_file(f".temper/targets/{name}/run", CRASHING_TARGET).chmod(0o755)
        self.write_file("Modelfile", "FROM model.gguf\nPARAMETER num_predict 4\n")
        self.run_temper("create", "terse")

        hub = self.enterContext(make_fake_hub(model.read_bytes()))
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        self.addCleanup(hub.shutdown)
        self.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        self.environment["TEMPER_HOST"] = "127.0.0.1:0"

    def start_server(self, command: str) -> None:
        server = subprocess.Popen(
            command.removesuffix("&").split(),
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enterContext(server)
        self.addCleanup(server.terminate)
        assert server.stdout
        _, listening, address = server.stdout.readline().strip().partition("listening on http://")
        self.assertTrue(listening, command)
        self.environment["TEMPER_HOST"] = address

    def run_documented_command(self, command: str) -> None:
        for pattern, replacement in SUBSTITUTIONS.items():
            command = re.sub(pattern, replacement, command)
        if command.startswith("temper serve"):
            return self.start_server(command)
        command = command.replace("127.0.0.1:11434", self.environment["TEMPER_HOST"])
        command = command.replace("curl ", "curl --fail-with-body ")
        result = self.run_command("bash", "-o", "pipefail", "-c", command, stdin="Hello")
        may_find_crash = re.match(
            r"temper (fuzz|replay) .*--target (ggml|onnxruntime|torch|triton)", command
        )
        has_expected_status = result.returncode == 0 or (may_find_crash and result.returncode == 1)
        self.assertTrue(has_expected_status, f"{command}\n{result.stdout}{result.stderr}")

    def test_the_commands_of_each_page(self) -> None:
        for page in PAGES:
            with self.subTest(page.name):
                self.setUp()
                self.create_fixtures()
                for command in extract_commands(page):
                    if re.search(r"(^|\| )(temper|curl|cat) ", command):
                        self.run_documented_command(command)
                    elif re.match(r"(?!build/)[\w.]+/", command):
                        self.assertTrue(os.access(ROOT / command.split()[0], os.X_OK), command)
            self.doCleanups()

    def test_the_example_of_each_command(self) -> None:
        self.create_fixtures()
        names = self.run_temper("names").split()
        self.assertIn("fuzz", names)
        for name in names:
            example = self.run_temper(name, "--help").partition("Example:")[2].strip()
            self.assertRegex(example, rf"^temper {name} \S")
            self.run_documented_command(example)

    def test_links(self) -> None:
        for page in PAGES:
            for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                if anchor:
                    self.assertIn(anchor, extract_anchors(target), f"{page.name}: {path}")


if __name__ == "__main__":
    unittest.main()
