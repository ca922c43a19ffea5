"""As much of the Hub as `huggingface_hub` needs to push and to download, on loopback.

It was written from that client's source. It speaks Git LFS; the Hub's other upload protocol, Xet, is not imitated.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import yaml

WRITER, READER = "writer-token", "reader-token"
OWNER = "me"


@dataclass
class Repo:
    private: bool = False
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.onnx filter=lfs"})
    commits: list = field(default_factory=list)
    ignored: tuple = ()

    @property
    def head(self):
        return hashlib.sha1(repr((self.commits, sorted(self.files.items()))).encode()).hexdigest()


class Refusal(Exception):
    pass


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def is_large(name):
    return name.endswith((".onnx", ".onnx_data", ".npz", ".safetensors"))


def object_id(name, content):
    return sha256(content) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.requests = {}, {}, []
        self.before_commit = lambda: None
        self.cut_at = lambda path: None  # how many bytes of an answer are sent before the connection is dropped
        self.before_hanging_up = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, self.extra = 200, {}
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            "/api/models/([^/]+/[^/]+)(?:/revision/.+)?": self.info,
            "/api/models/([^/]+/[^/]+)/tree/[^/]+": self.tree,
            "/api/models/(.+)/preupload/main": self.preupload,
            "/api/models/(.+)/commit/main": self.commit,
            r"/(.+)\.git/info/lfs/objects/batch": self.batch,
            "/objects/(.+)": self.store,
            "/([^/]+/[^/]+)/resolve/[^/]+/(.+)": self.download,
        }
        try:
            if self.token not in ("", WRITER, READER):
                raise Refusal(401, "Invalid credentials in Authorization header")
            matches = [(route, found) for pattern, route in routes.items() if (found := re.fullmatch(pattern, path))]
            if not matches:
                raise Refusal(404, "No such page")
            reply = matches[0][0](*matches[0][1].groups())
        except Refusal as refusal:
            status, message, *more = refusal.args
            reply, self.extra["X-Error-Message"] = {"error": message} | dict(*more), message
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: (cut := self.server.cut_at(path))])
            if cut is not None:
                self.server.before_hanging_up()

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def repo(self, name):
        if name not in self.server.repos:
            self.extra["X-Error-Code"] = "RepoNotFound"
            raise Refusal(404, "Repository not found")
        return self.server.repos[name]

    def need_rights(self, name):
        if self.token != WRITER or not name.startswith(f"{OWNER}/"):
            raise Refusal(403, "You have no right to write here")

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        self.need_rights(name)
        if name in self.server.repos:
            raise Refusal(409, "You already created this model repo", {"url": f"{self.server.url}/{name}"})
        self.server.repos[name] = Repo(asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        try:
            yaml.safe_load(json.loads(self.body)["content"].removeprefix("---\n").partition("\n---\n")[0])
        except yaml.YAMLError:
            raise Refusal(400, "Invalid metadata", {"errors": [{"message": "the YAML is broken"}]}) from None
        return {}

    def info(self, name):
        repo = self.repo(name)
        siblings = [
            {"rfilename": path, "size": len(content)}
            | ({"lfs": {"size": len(content), "sha256": sha256(content), "pointerSize": 130}} if is_large(path) else {})
            for path, content in repo.files.items()
        ]
        return {"id": name, "sha": repo.head, "private": repo.private, "siblings": siblings}

    def tree(self, name):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": object_id(path, content)}
            for path, content in self.repo(name).files.items()
        ]

    def download(self, name, path):
        repo = self.repo(name)
        self.extra["X-Repo-Commit"] = repo.head
        if path not in repo.files:
            self.extra["X-Error-Code"] = "EntryNotFound"
            raise Refusal(404, "Entry not found")
        self.extra["ETag"] = f'"{object_id(path, repo.files[path])}"'
        return repo.files[path]

    def preupload(self, name):
        self.need_rights(name)
        repo = self.repo(name)
        files = [
            {"path": path, "uploadMode": "lfs" if is_large(path) else "regular", "shouldIgnore": path in repo.ignored}
            | ({"oid": object_id(path, repo.files[path])} if path in repo.files else {})
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        return {"files": files}

    def batch(self, name):
        self.need_rights(name)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.objects:
                item["actions"] = {"upload": {"href": f"{self.server.url}/objects/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.objects[oid] = self.body
        return {}

    def commit(self, name):
        self.need_rights(name)
        self.server.before_commit()
        repo = self.repo(name)
        (_, header), *changes = ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines()))
        if header.get("parentCommit", repo.head) != repo.head:
            raise Refusal(412, "A commit has happened since")
        for key, change in changes:
            if key == "deletedFile":
                del repo.files[change["path"]]
            else:
                large = key == "lfsFile"
                repo.files[change["path"]] = (
                    self.server.objects[change["oid"]] if large else base64.b64decode(change["content"])
                )
        repo.commits.append(header["summary"])
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.head}", "commitOid": repo.head}
