"""A Hugging Face hub on a loopback port, which serves repositories from memory."""

import hashlib
import http.server
import json
import threading
from typing import Self

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self, repositories: dict[str, dict[str, bytes]]) -> None:
        """`repositories` maps OWNER/NAME to the contents of each file."""
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.repositories = repositories
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloaded_files: list[str] = []
        self.authorizations: set[str] = set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def find_resource(self, path: str) -> bytes | None:
        for repository, files in self.repositories.items():
            if path == f"/api/models/{repository}":
                siblings = [{"rfilename": name} for name in files]
                return json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
            if path.startswith(prefix := f"/{repository}/resolve/{COMMIT}/"):
                return files.get(path.removeprefix(prefix))
        return None


class HubHandler(http.server.BaseHTTPRequestHandler):
    server: MockHub

    def send_resource_headers(self) -> bytes:
        self.server.authorizations.add(self.headers.get("Authorization", ""))
        resource = self.server.find_resource(self.path)
        body = resource or b""
        self.send_response(404 if resource is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.end_headers()
        return body

    def do_HEAD(self) -> None:
        self.send_resource_headers()

    def do_GET(self) -> None:
        if COMMIT in self.path:
            self.server.downloaded_files.append(self.path.partition(COMMIT + "/")[2])
        self.wfile.write(self.send_resource_headers())

    def log_message(self, *arguments: object) -> None:
        pass
