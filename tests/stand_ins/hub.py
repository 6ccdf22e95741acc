"""A kernel hub on loopback: as much of its HTTP API as `ssd-qualify publish` and `kernels.get_kernel` use.

Like the real one, it keeps binary files in LFS, and takes a commit whole or not at all. It has no Xet storage.
"""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_made_up"
_REPO = r"(?P<repo>[^/]+/[^/]+?)"


class Answer(Exception):
    def __init__(self, status, message="", code=None):
        self.status, self.message, self.code = status, message, code


def _is_binary(data):
    return b"\0" in data[:512]


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": _blob_id(data)}
    if not _is_binary(data):
        return entry
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return {**entry, "oid": _blob_id(lfs["oid"].encode()), "lfs": lfs}


class Hub:
    """`faults` maps a method's name below to what happens at its next call, in place of its answer.

    That is an HTTP status, "drop" (hang up first), "lose" (act, then hang up), "stall", or a function to call first.
    """

    def __init__(self):
        self.repos, self.commits, self.large, self.private = {}, {}, {}, set()
        self.faults, self.calls, self.role, self.ignored = {}, [], "write", ()
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def environment(self, home):
        """For a client that knows no hub, cache, token or proxy but these."""
        foreign = re.compile(r"HF_|HUGGING_?FACE_|KERNELS_|LOCAL_KERNELS|.*_PROXY$", re.IGNORECASE)
        return {
            **{name: value for name, value in os.environ.items() if not foreign.match(name)},
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            **dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS"), "1"),
        }

    def put(self, repo, branch, files):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.repos.setdefault(repo, {})[branch] = commit
        return commit

    def head(self, repo, revision):
        if repo not in self.repos:
            raise Answer(404, "Repository not found", "RepoNotFound")
        commit = self.repos[repo].get(revision.removeprefix("refs/heads/"), revision)
        if commit not in self.commits:
            raise Answer(404, "Revision not found", "RevisionNotFound")
        return commit

    def files(self, repo, revision):
        return self.commits[self.head(repo, revision)]

    def whoami(self, request):
        return {"name": "tester", "auth": {"accessToken": {"role": self.role}}}

    def validate(self, request):
        return {}

    def create(self, request):
        asked = request.json()
        repo = f"{asked['organization']}/{asked['name']}"
        if asked.get("type") != "kernel" or repo in self.repos:
            raise Answer(409, "That is no new kernel repository")
        self.put(repo, "main", {".gitattributes": b"*.bin filter=lfs\n"})
        if asked.get("visibility") == "private" or asked.get("private"):
            self.private.add(repo)
        return {"url": f"{self.url}/kernels/{repo}"}

    def info(self, request, repo, revision):
        revision = revision or "main"
        siblings = [{"rfilename": path} for path in self.files(repo, revision)]
        return {"id": repo, "sha": self.head(repo, revision), "private": repo in self.private, "siblings": siblings}

    def refs(self, request, repo):
        self.head(repo, "main")
        heads = self.repos[repo].items()
        branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit} for name, commit in heads]
        return {"branches": branches, "converts": [], "tags": []}

    def branch(self, request, repo, name):
        if name in self.repos[repo]:
            raise Answer(409, "Reference already exists")
        self.repos[repo][name] = self.head(repo, "main")
        return {}

    def tree(self, request, repo, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        recursive = request.query.get("recursive", [""])[0].lower() in ("true", "1")
        for path, data in self.files(repo, revision).items():
            if path.startswith(prefix):
                top = prefix + path.removeprefix(prefix).split("/")[0]
                entries[top] = {"type": "directory", "path": top, "oid": "0" * 40}
                if recursive or top == path:
                    entries[path] = _entry(path, data)
        return list(entries.values())

    def preupload(self, request, repo, revision):
        modes = {file["path"]: _is_binary(base64.b64decode(file["sample"])) for file in request.json()["files"]}
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": path in self.ignored}
                for path, large in modes.items()
            ]
        }

    def batch(self, request, repo):
        objects = request.json()["objects"]
        for large in objects:
            if large["oid"] not in self.large:
                large["actions"] = {"upload": {"href": f"{self.url}/large/{large['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def upload(self, request):
        self.large[hashlib.sha256(request.body).hexdigest()] = request.body
        return {}

    def commit(self, request, repo, revision):
        header, *operations = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit") not in (None, self.head(repo, revision)):
            raise Answer(412, "A commit has happened since")
        files = dict(self.files(repo, revision))
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                large = kind == "lfsFile"
                files[value["path"]] = self.large[value["oid"]] if large else base64.b64decode(value["content"])
        commit = self.put(repo, revision, files)
        return {"commitUrl": f"{self.url}/kernels/{repo}/commit/{commit}", "commitOid": commit}

    def resolve(self, request, repo, revision, path):
        request.extra["X-Repo-Commit"] = self.head(repo, revision)
        if path not in self.files(repo, revision):
            raise Answer(404, "Entry not found", "EntryNotFound")
        data = self.files(repo, revision)[path]
        entry = _entry(path, data)
        request.extra["ETag"] = f'"{entry.get("lfs", entry)["oid"]}"'
        return data


_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "validate": "POST /api/validate-yaml",
    "create": "POST /api/repos/create",
    "info": f"GET /api/kernels/{_REPO}(/revision/(?P<revision>[^/]+))?",
    "refs": f"GET /api/kernels/{_REPO}/refs",
    "branch": f"POST /api/kernels/{_REPO}/branch/(?P<name>.+)",
    "tree": f"GET /api/kernels/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)",
    "preupload": f"POST /api/kernels/{_REPO}/preupload/(?P<revision>.+)",
    "batch": rf"POST /kernels/{_REPO}\.git/info/lfs/objects/batch",
    "upload": "PUT /large/.+",
    "commit": f"POST /api/kernels/{_REPO}/commit/(?P<revision>.+)",
    "resolve": f"(GET|HEAD) /kernels/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}
WRITES = {"create", "branch", "batch", "upload", "commit"}


class _Handler(BaseHTTPRequestHandler):
    hub: Hub

    def json(self):
        return json.loads(self.body)

    def _serve(self):
        address = urlsplit(self.path)
        self.query, self.extra = parse_qs(address.query), {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, value = 200, self._answer(f"{self.command} {address.path}")
        except Answer as answer:
            status, value = answer.status, {"error": answer.message}
            self.extra.update({"X-Error-Message": answer.message, "X-Error-Code": answer.code or ""})
        if value is None:
            return
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**self.extra, "Content-Length": len(data)}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _answer(self, line):
        matches = ((name, re.fullmatch(pattern, line)) for name, pattern in _ROUTES.items())
        name, found = next(((name, found) for name, found in matches if found), (None, None))
        if found is None:
            raise Answer(404, "No such route")
        self.hub.calls.append(name)
        if name != "upload" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Answer(401, "Invalid credentials in Authorization header")
        fault = self.hub.faults.pop(name, None)
        if isinstance(fault, int):
            raise Answer(fault, "The stand-in says no")
        if fault == "stall":
            self.hub.closing.wait()
        if fault in ("drop", "stall"):
            return None
        if callable(fault):
            fault()
        value = getattr(self.hub, name)(self, **{key: unquote(text or "") for key, text in found.groupdict().items()})
        return None if fault == "lose" else value

    def log_message(self, *arguments):
        pass
