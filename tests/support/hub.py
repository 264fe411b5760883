"""A Hugging Face hub on loopback, which the real library talks to. It answers only what the real one would."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_NAME = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "info": rf"/api/models/{_NAME}(?:/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{_NAME}/tree/(?P<revision>[^/]+)",
    "file": rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class MockHub:
    def __init__(self):
        self.url = ""
        self.commits = {}  # files, by name and commit
        self.refs = {}  # commits, by name and branch
        self.requests = []
        self.downloads = []
        self.status = None  # of every answer, if set
        self.forbidden = set()  # files that get a 403
        self.stalling = set()  # files that stop halfway
        self.stalled = threading.Event()
        self.closed = threading.Event()
        self.on_download = lambda file: None

    def push(self, name, files, branch="main"):
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit] = dict(files)
        self.refs[name, branch] = commit
        return commit

    @property
    def weights_sent(self):
        return sorted(file for file in self.downloads if file.endswith((".safetensors", ".bin")))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        matches = {kind: match for kind, route in _ROUTES.items() if (match := re.fullmatch(route, path))}
        if not matches:
            return self._send(404)
        hub.requests.append(path)
        if hub.status:
            return self._send(hub.status)
        kind, match = matches.popitem()
        name, revision = match["name"], unquote(match["revision"] or "main")
        commit = hub.refs.get((name, revision), revision)
        if not any(name == known for known, _ in hub.commits):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if (files := hub.commits.get((name, commit))) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "file":
            return self._send_file(commit, unquote(match["file"]), files)
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        tree = [{"type": "file", "path": file, "size": len(data), "oid": _etag(data)} for file, data in files.items()]
        return self._send(200, {}, json.dumps(info if kind == "info" else tree).encode())

    do_HEAD = do_GET  # noqa: N815

    def _send_file(self, commit, file, files):
        hub, headers = self.server.hub, {"X-Repo-Commit": commit}
        if file not in files:
            return self._send(404, {**headers, "X-Error-Code": "EntryNotFound"})
        if file in hub.forbidden:
            return self._send(403, {"X-Error-Message": "this token may not read it"})
        if self.command == "GET":
            hub.downloads.append(file)
            hub.on_download(file)
        return self._send(200, {**headers, "ETag": f'"{_etag(files[file])}"'}, files[file], file in hub.stalling)

    def _send(self, status, headers=None, body=b"", stall=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if stall else body)
        if stall:
            self.server.hub.stalled.set()
            self.server.hub.closed.wait(120)

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.hub = hub = MockHub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closed.set()
            server.shutdown()
