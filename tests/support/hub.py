"""A stand-in for the Hub on loopback, which the real client library talks to."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_the_right_token"


class Hub(ThreadingHTTPServer):
    """Serves folders as revisions. Repositories named gated or private need TOKEN."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = repositories  # {id: {revision: folder}}
        self.calls, self.bytes_sent = [], 0
        self.faults = []  # (a pattern of "METHOD path", status, headers), each answered once
        self.flowing = threading.Event()  # while it is clear, weights stop half-way
        self.flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


def sha_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        self.server.calls.append(path := unquote(urlsplit(self.path).path))
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        for fault in self.server.faults:
            if re.search(fault[0], f"{self.command} {path}"):
                self.server.faults.remove(fault)
                return self.send(fault[1], headers=fault[2])
        match = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)(?:/([\w-]+)/([\w.]+)/?(.*))?", path)
        repository, action, revision, name = match.groups() if match else (None,) * 4
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository not in self.server.repositories or ("private" in repository and not is_known):
            return self.send(401, headers={"X-Error-Code": "RepoNotFound"})
        revisions = self.server.repositories[repository]
        folder = (revisions | {sha_of(f): f for f in revisions.values()}).get(revision or "main")
        if folder is None:
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})

        files = {str(f.relative_to(folder)): f for f in sorted(folder.rglob("*")) if f.is_file()}
        if action in ("tree", "paths-info"):
            listed = [(n, f) for n, f in files.items() if action == "tree" or n in form["paths"]]
            return self.send_json(
                [
                    {"type": "file", "path": n, "size": f.stat().st_size, "oid": sha_of(f)}
                    for n, f in listed
                ]
            )
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.send_json({"id": repository, "sha": sha_of(folder), "siblings": siblings})
        if "gated" in repository and not is_known:
            return self.send(401, headers={"X-Error-Code": "GatedRepo"})
        if not (folder / name).exists():
            return self.send(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_file(folder, name)

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, folder, name):
        data = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": sha_of(folder), "ETag": f'"{sha_of(folder / name)}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self.send(200, data, headers)

    def send_json(self, content):
        self.send(200, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def send(self, status, body=b"", headers=None):
        self.send_response(status)
        for item in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*item)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(body)
            with suppress(ConnectionError):  # the client has been killed
                self.wfile.write(body[: len(body) // 2])
                if self.path.endswith(".safetensors"):
                    self.server.flowing.wait()
                self.wfile.write(body[len(body) // 2 :])
