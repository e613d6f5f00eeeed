"""As much of Hugging Face's hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_ASKED = re.compile(r"(?:/api/models)?/[^/]+/[^/]+(?:/(revision|tree|resolve)/([^/]+))?(?:/(.+))?")


class Hub(ThreadingHTTPServer):
    """It serves one repository under any name."""

    def __init__(self, on_publish):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._on_publish = on_publish
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.tags = {}, {}
        self.knows_commits = True
        """Otherwise it is a mirror that answers only for `main`."""
        self.lists_files = True
        self.faults = []
        """For the next requests: a status, or `None` for silence."""
        self.asked = []
        self.is_halfway, self.goes_on, self.is_closing = (threading.Event() for _ in range(3))
        """It sends half of the weights, and the rest once `goes_on`."""
        self.goes_on.set()

    def publish(self, folder):
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.head = f"{len(self.commits):040}"
        self.commits[self.head] = self.files
        self._on_publish()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        if hub.faults:
            status = hub.faults.pop(0)
            return self._send(status, b"", "") if status else hub.is_closing.wait(120)
        action, revision, name = _ASKED.fullmatch(unquote(self.path.partition("?")[0])).groups()
        revision = hub.tags.get(revision, revision)
        commit = hub.head if revision in (None, "main") else revision if hub.knows_commits else ""
        files = hub.commits.get(commit)
        if files is None or (name not in files if action == "resolve" else not hub.lists_files):
            return self._send(404, b"", commit)
        if action == "resolve":
            return self._send(200, files[name], commit)
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _etag(data)} for name, data in files.items()]
        about = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._send(200, json.dumps(tree if action == "tree" else about).encode(), commit)

    do_HEAD = do_GET

    def _send(self, status, body, commit):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": _etag(body), "X-Repo-Commit": commit}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if self.path.endswith(".safetensors"):
                    self.server.is_halfway.set()
                    self.server.goes_on.wait(120)
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def running_hub(on_publish):
    with Hub(on_publish) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.goes_on.set()
            hub.is_closing.set()
            hub.shutdown()
