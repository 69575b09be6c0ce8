"""Against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.kernels import run_python

COMMIT = "c" * 40
SCRIPT = """
import json, urllib.request
import mlx_notebook as mn
from mlx_notebook.chat.feed import Feed

seen, apply = [], Feed._apply
Feed._apply = lambda feed, event: (seen.append(event), apply(feed, event))

def ask(name):
    return str(mn.Session(name).send("Hi", max_tokens=1).error)

results = {"found": ask("owner/tiny"), "unknown": ask("owner/unknown")}
results["revision"] = next(event.revision for event in seen if hasattr(event, "revision"))
results["bytes"] = [(e.done, e.total) for e in seen if getattr(e, "stage", "") == "download"]
urllib.request.urlopen(ENDPOINT + "/go-offline")
mn.unload()
results |= {"cached": ask("owner/tiny"), "offline": ask("owner/other")}
print(json.dumps(results))
"""


def serve(folder):
    files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    class Hub(BaseHTTPRequestHandler):
        offline = False

        def do_GET(self):
            path, headers, status = self.path.partition("?")[0], {}, 200
            if Hub.offline:
                return  # the connection closes with no answer
            if path == "/go-offline":
                Hub.offline, body = True, b""
            elif "owner/tiny" not in path:
                status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
            elif "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            elif "/tree/" in path:
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                body = json.dumps(listing).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server, sum(map(len, files.values()))


def test_downloads_report_progress_and_failures_name_their_cause(tiny, tmp_path):
    server, size = serve(tiny)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    try:
        result = run_python(f"ENDPOINT = {endpoint!r}\n{SCRIPT}", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path))
    finally:
        server.shutdown()
    assert result.stderr == ""
    results = json.loads(result.stdout)
    assert (results["found"], results["cached"], results["revision"]) == ("None", "None", COMMIT)
    assert results["bytes"][-1] == [size, size]
    assert "neither a folder nor on the Hugging Face Hub" in results["unknown"]
    assert "cannot be reached" in results["offline"] and "\n" not in results["offline"]
