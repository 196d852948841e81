"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(tree|revision)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class StandInHub:
    def __init__(self):
        self.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.repositories = {}  # id -> folder
        self.token = None  # when set, files are gated behind it
        self.cut_once = set()  # files whose next transfer stops short of the end
        self.lost = set()  # files that are listed but not served
        self.down = False
        self.refusals = 0  # how many requests for files get a 429
        self.cut_always = set()
        self.downloads = []  # (repository, file, first byte)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        if hub.down:
            return None  # hangs up without an answer
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] not in hub.repositories:
            return self._refuse(404, "RepoNotFound")
        if match[3] not in (None, "main", COMMIT):
            return self._refuse(404, "RevisionNotFound")
        folder = hub.repositories[match[1]]
        if match[2] == "resolve":
            return self._send_file(match[1], match[4], folder / match[4])
        files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        if match[2] == "tree":
            body = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for name, file in files.items()
            ]
        else:
            body = {"id": match[1], "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return self._send(200, {}, json.dumps(body).encode())

    def _send_file(self, repository, name, file):
        hub = self.server.hub
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._refuse(401, "GatedRepo")
        if hub.refusals:
            hub.refusals -= 1
            return self._send(429, {"Retry-After": 1}, b"{}")
        if not file.is_file() or name in hub.lost:
            return self._refuse(404, "EntryNotFound")
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        stop = None
        if self.command == "GET":
            hub.downloads.append((repository, name, start))
            if name in hub.cut_once:
                hub.cut_once.remove(name)
                stop = -1000
            elif name in hub.cut_always:
                stop = 0
        return self._send(206 if start else 200, headers, data[start:], stop)

    def _refuse(self, status, code):
        self._send(status, {"X-Error-Code": code}, b"{}")

    def _send(self, status, headers, body, stop=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stop])
