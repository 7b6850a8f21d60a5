#!/usr/bin/env python3
"""Sends the same requests to Temper and to Ollama, and compares statuses, types and fields.

It starts both on loopback, with empty stores. Any difference that is not listed here is a failure,
and so is a listed one that no longer occurs.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from serving import Client, Response, Server, compute_digest, make_synthetic_weights, wait_until


class Probe(NamedTuple):
    path: str
    body: Any = None
    method: str = ""
    difference: str = ""  # Why the two responses differ.
    headers: dict[str, str] | None = None


OPTIONS = {"options": {"temperature": 0, "num_predict": 4}}
GENERATE = {"model": "tiny", "prompt": "hello", **OPTIONS}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}], **OPTIONS}
OPENAI = {"model": "tiny", "temperature": 0, "max_tokens": 4}
OPENAI_CHAT = OPENAI | {"messages": CHAT["messages"]}
NO_STREAM = {"stream": False}
LONG = {"prompt": "1" * 3000}
# Temper adds these, and the second is OpenAI's own.
TEMPER_ONLY_FIELDS = (".truncated", ".usage.prompt_tokens_details", ".temper_version")

PROBES = [
    Probe("/"),
    Probe("/", method="HEAD"),
    Probe("/api/version"),
    Probe("/api/tags"),
    Probe("/api/ps"),
    Probe("/api/generate", {"model": "tiny"}),
    Probe("/api/ps"),
    Probe("/api/generate", GENERATE),
    Probe("/api/generate", GENERATE | NO_STREAM),
    Probe("/api/generate", GENERATE | {"raw": True}),
    Probe("/api/generate", GENERATE | {"system": "Be brief.", "template": "{{ .Prompt }}"}),
    Probe("/api/generate", GENERATE | {"raw": True, "system": "Be brief."}),
    Probe("/api/generate", GENERATE | {"suffix": "}"}),
    Probe("/api/generate", GENERATE | {"keep_alive": "5"}),
    Probe("/api/generate", GENERATE | {"prompt": 5}),
    Probe("/api/generate", GENERATE | {"model": "nothing"}),
    Probe("/api/generate", GENERATE | LONG | {"truncate": True}),
    Probe("/api/generate", GENERATE | LONG | {"truncate": False}),
    Probe("/api/generate", b""),
    Probe("/api/generate", b"{"),
    Probe("/api/chat", CHAT),
    Probe("/api/chat", CHAT | NO_STREAM),
    Probe("/api/chat", CHAT | {"think": True}),
    Probe("/api/chat", CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    Probe("/api/chat", {"model": "tiny"}),
    Probe("/api/chat", CHAT | {"model": "nothing"}),
    Probe("/api/chat", CHAT | {"model": ""}),
    Probe("/api/embed", {"model": "tiny", "input": ["a", "b"], "dimensions": 8}),
    Probe("/api/embed", {"model": "tiny", "input": ""}),
    Probe("/api/embed", {"model": "tiny", "input": 5}),
    Probe("/api/embeddings", {"model": "tiny", "prompt": "a"}),
    Probe("/api/embeddings", {"model": "tiny"}),
    Probe("/api/show", {"model": "tiny"}),
    Probe("/api/show", {"name": "nothing"}),
    Probe("/api/create", {"model": "made", "from": "tiny", "system": "Be brief."} | NO_STREAM),
    Probe("/api/create", {"model": "made", "modelfile": "FROM tiny"} | NO_STREAM),
    Probe("/api/create", {"model": "../made", "from": "tiny"}),
    Probe("/api/copy", {"source": "made", "destination": "copied"}),
    Probe("/api/copy", {"source": "nothing", "destination": "copied"}),
    Probe("/api/delete", {"model": "copied"}, "DELETE"),
    Probe("/api/delete", {"model": "copied"}, "DELETE"),
    Probe("/api/blobs/" + compute_digest(b"a"), method="HEAD"),
    Probe("/api/blobs/" + compute_digest(b"a"), b"b"),
    Probe("/api/blobs/" + compute_digest(b"a"), b"a"),
    Probe("/api/blobs/" + compute_digest(b"a"), b"a"),
    Probe("/api/blobs/" + compute_digest(b"a"), method="HEAD"),
    Probe("/v1/chat/completions", OPENAI_CHAT),
    Probe("/v1/chat/completions", OPENAI_CHAT | {"stream": True}),
    Probe(
        "/v1/chat/completions",
        OPENAI_CHAT | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    Probe("/v1/chat/completions", OPENAI_CHAT | {"model": "nothing"}),
    Probe("/v1/chat/completions", OPENAI | {"messages": []}),
    Probe("/v1/completions", OPENAI | {"prompt": "hello"}),
    Probe("/v1/completions", OPENAI | {"prompt": "hello", "stream": True}),
    Probe("/v1/completions", OPENAI | {"prompt": ["hello"]}, difference="a list is supported"),
    Probe("/v1/embeddings", {"model": "tiny", "input": "a"}),
    Probe("/v1/embeddings", {"model": "tiny", "input": ["a"], "encoding_format": "base64"}),
    Probe("/v1/models"),
    Probe("/v1/models/tiny"),
    Probe("/v1/models/nothing"),
    Probe("/api/generate", GENERATE | LONG, difference="too much input is rejected"),
    Probe("/api/generate", GENERATE | {"format": "json"}),
    Probe("/api/generate", GENERATE | {"logprobs": True, "top_logprobs": 2}),
    Probe("/v1/chat/completions", OPENAI_CHAT | {"n": 2}),
    Probe(
        "/api/generate",
        GENERATE | {"options": {"num_predict": 4, "topk": 1}},
        difference="an unknown option is rejected",
    ),
    Probe(
        "/api/generate", GENERATE | {"options": {"top_p": "a"}}, difference="a bad request is a 400"
    ),
    Probe("/api/generate", {"prompt": "hello"}, difference="a bad request is a 400"),
    Probe(
        "/api/embed",
        {"model": "tiny", "input": "a", "dimensions": 999},
        difference="too many dimensions are rejected",
    ),
    Probe("/api/nothing", difference="every error is JSON"),
    Probe("/api/chat", difference="every error is JSON"),
    Probe(
        "/api/tags", headers={"Origin": "https://other.example"}, difference="every error is JSON"
    ),
    Probe("/api/generate", {"model": "tiny", "keep_alive": 0}),
]


def list_field_types(value: Any, path: str) -> Iterator[str]:
    if path in TEMPER_ONLY_FIELDS:
        return
    yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from list_field_types(member, f"{path}.{key}")
    elif isinstance(value, list):
        for element in value:
            yield from list_field_types(element, f"{path}[]")


def summarize_response(response: Response) -> set[str]:
    summary = {f"status {response.status}"}
    if response.body:
        kind = response.headers.get_content_type()
        summary.add(kind)
        if kind != "text/plain":
            summary.update(
                field for record in response.get_records() for field in list_field_types(record, "")
            )
    return summary


@contextlib.contextmanager
def start_ollama(program: str) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        client = Client(probe_socket.getsockname()[1])

    def is_responding() -> bool:
        with contextlib.suppress(ConnectionError):
            return client.fetch("/").status == 200
        return False

    with tempfile.TemporaryDirectory() as home:
        variables = {
            "HOME": home,
            "OLLAMA_HOST": f"127.0.0.1:{client.port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        devnull = subprocess.DEVNULL
        with subprocess.Popen(
            [program, "serve"], env=variables, stdout=devnull, stderr=devnull
        ) as peer:
            try:
                wait_until(is_responding)
                yield client
            finally:
                peer.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ollama", help="the path of the ollama program")
    with start_ollama(parser.parse_args().ollama) as peer, Server() as server:
        weights = make_synthetic_weights("tiny-llama")
        for client in (peer, server):
            template = "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}"
            client.create(
                "tiny", weights, template=template, license="MIT", parameters={"top_k": 9}
            )
        failure_count = 0
        for path, body, method, difference, headers in PROBES:
            ollama_summary, temper_summary = (
                summarize_response(client.fetch(path, body, method, headers))
                for client in (peer, server)
            )
            if (ollama_summary != temper_summary) != bool(difference):
                failure_count += 1
                print(f"{path} {str(body)[:150]} {difference}")
                print("  only Ollama:", sorted(ollama_summary - temper_summary))
                print("  only Temper:", sorted(temper_summary - ollama_summary))
    known_difference_count = sum(bool(probe.difference) for probe in PROBES)
    print(
        json.dumps(
            {
                "requests": len(PROBES),
                "deliberate": known_difference_count,
                "failures": failure_count,
            }
        )
    )
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
