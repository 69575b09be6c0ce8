"""A stand-in for the Hugging Face Hub on loopback, which serves one model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

NAME = "owner/tiny"


class Hub:
    def __init__(self):
        self.commits = {}
        self.main = None
        self.requests = []
        self.refused = {}  # A request whose path contains a key is answered with that status.
        self.is_mirror = False  # A mirror sends statuses without the header that says what is missing.
        self.offline = False
        self.stalls_at = None  # A GET whose path contains this gets no answer until `resume` is set.
        self.stalled, self.resume = threading.Event(), threading.Event()

    def publish(self, commit, folder):
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.main = commit

    def answer(self, path):
        """The status, headers and body for a request."""
        self.requests.append(path)
        for part, status in self.refused.items():
            if part in path:
                return status, {}, b""
        if NAME not in path:
            return self._missing("RepoNotFound")
        _, action, revision, name, *_ = [*path.partition(NAME)[2].split("/"), "", "", ""]
        commit = self.main if revision in ("", "main") else revision
        if (files := self.commits.get(commit)) is None:
            return self._missing("RevisionNotFound")
        if action == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]
        if action == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()

    def _missing(self, code):
        return 404, {} if self.is_mirror else {"X-Error-Code": code}, b""


@contextmanager
def serving(cache):
    """Start a Hub, and point this process's client at it and at the folder `cache`."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if hub.offline:
                return  # The connection closes with no answer.
            if hub.stalls_at and hub.stalls_at in self.path and self.command == "GET":
                hub.stalled.set()
                hub.resume.wait(60)
            status, headers, body = hub.answer(self.path.partition("?")[0])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            server.shutdown()
