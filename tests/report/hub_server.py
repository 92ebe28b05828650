"""A stand-in for the Hugging Face Hub: the few routes that a push uses, with files in memory."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROLES = {"hf_writer": "write", "hf_reader": "read"}
LARGE = (".gguf", ".safetensors")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {"private": bool, "files": {path: bytes}, "commits": int}
        self.blobs = {}
        self.refuse_commits = False


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.path.partition("?")[0], body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = handle_any

    def log_message(self, *arguments):
        pass

    def answer(self, path, body):
        hub = self.server
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        role = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if role is None:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "orgs": [], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/blobs/new"}}}
            return 200, {"objects": [{**item, **upload} for item in json.loads(body)["objects"]]}
        parts = path.removeprefix("/api/models/").split("/")
        name = "/".join(parts[:2])
        if name not in hub.repos:
            return 404, {"error": "Repository not found"}
        return self.in_repo(name, hub.repos[name], parts[2:3], body)

    def create(self, asked):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        new = {"private": asked.get("visibility") == "private", "files": {}, "commits": 0}
        self.server.repos.setdefault(name, new)
        return status, {"url": f"{self.server.url}/{name}"}

    def in_repo(self, name, repo, action, body):
        if action == ["preupload"]:
            modes = [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["path"].endswith(LARGE) else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(body)["files"]
            ]
            return 200, {"files": modes}
        if action != ["commit"]:
            siblings = [{"rfilename": path} for path in repo["files"]]
            return 200, {"id": name, "private": repo["private"], "siblings": siblings}
        if self.server.refuse_commits:
            return 403, {"error": "Storage limit reached"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                repo["files"][line["value"]["path"]] = self.server.blobs[line["value"]["oid"]]
        repo["commits"] += 1
        return 200, {
            "commitUrl": f"{self.server.url}/{name}/commit/{'a' * 40}",
            "commitOid": "a" * 40,
        }
