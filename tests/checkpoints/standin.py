"""A stand-in for the hub on loopback, which serves folders and can be told to misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.golden.cases import GOLDEN

REFUSALS = {
    "gated": (403, "GatedRepo"),
    "anonymous": (401, "GatedRepo"),
    "absent": (404, "RepoNotFound"),
    "misspelt": (401, "RepoNotFound"),  # as the hub answers without a token, so as not to give private names away
    "blocked": (403, ""),
}
_ADDRESS = re.compile(r"(?:/api/models)?/[^/]+/([^/]+)/(resolve|revision|tree)/([^/]+)/?(.*)")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class StandIn(ThreadingHTTPServer):
    """ANY/NAME is the golden checkpoint of that name, unless `publish` has said otherwise."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.no_file = "EntryNotFound"
        self.token = ""  # which every request must bring, if it is set
        self.has_listings = True
        self.hangs_up = False
        self.fault = lambda wanted: ""  # for a range of a shard: "drop", "ignore", "short" or an HTTP status
        self.forget()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def publish(self, name, folder, revision="main"):
        self.revisions[name, revision] = self.revisions[name, commit_of(folder)] = folder

    def forget(self):
        self.requests = []  # each one's method
        self.sent = []  # each body's file, and which bytes of it

    @property
    def shard_bytes(self):
        return sum(len(part) for file, part in self.sent if file.endswith(".safetensors"))

    def handle_error(self, request, address):
        pass  # a client hangs up on an answer that it does not want


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.command)
        if hub.hangs_up:
            return None
        name, action, revision, file = map(unquote, _ADDRESS.fullmatch(urlsplit(self.path).path).groups())
        if (name, "main") not in hub.revisions:
            hub.publish(name, GOLDEN / name)
        folder = hub.revisions.get((name, revision))
        if name in REFUSALS:
            return self.refuse(*REFUSALS[name])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "RepoNotFound")
        if folder is None:
            return self.refuse(404, "RevisionNotFound")
        if action == "resolve":
            return self.send_file(folder, file)
        if not hub.has_listings:
            return self.refuse(404, "")
        files = [{"type": "file", "path": at.name, "size": at.stat().st_size, "oid": ""} for at in folder.iterdir()]
        listing = files if action == "tree" else {"id": name, "sha": commit_of(folder)}
        return self.answer(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def send_file(self, folder, file):
        headers = {"X-Repo-Commit": commit_of(folder)}
        if not (folder / file).is_file():
            return self.answer(404, b"", {"X-Error-Code": self.server.no_file, **headers})
        data = (folder / file).read_bytes()
        headers["ETag"] = hashlib.sha1(data).hexdigest()
        part = whole = range(len(data))
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            part = whole[int(asked[1]) : int(asked[2] or len(data)) + 1]
        fault = self.server.fault(part) if self.command == "GET" and file.endswith(".safetensors") else ""
        if isinstance(fault, int):
            return self.refuse(fault, "")
        part = {"ignore": whole, "short": part[:-1]}.get(fault, part)
        if partial := asked and fault != "ignore":
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(data)}"
        headers["Content-Length"] = len(part)
        part = part[: len(part) // 2] if fault == "drop" else part
        if self.command == "GET":
            self.server.sent.append((file, part))
        return self.answer(206 if partial else 200, data[part.start : part.stop], headers)

    def refuse(self, status, code):
        self.answer(status, b"", {"X-Error-Code": code})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
