"""A small Hugging Face hub on the loopback interface, with just the routes that downloading uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 39 + "1"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.downloads = {}, set(), []  # each repository is a folder
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.fullmatch(
            r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", urlsplit(self.path).path
        )
        name, kind, file = map(unquote, route.groups()) if route else ("", "", "")
        if name not in self.server.repositories:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        root = self.server.repositories[name]
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        if kind == "tree":
            listing = [
                {"type": "file", "path": p, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for p, b in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if kind != "resolve":
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            return self.reply(200, json.dumps(info).encode())
        if name in self.server.gated:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        self.server.downloads += [f"{name}/{file}"] * (self.command == "GET")
        self.reply(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(files[file]).hexdigest()}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
