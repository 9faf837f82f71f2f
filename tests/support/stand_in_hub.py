"""A server on 127.0.0.1 that answers as much of the Hugging Face Hub's API as an upload uses."""

import base64
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_made_up"


class Hub(ThreadingHTTPServer):
    """`repos` has, for each name, whether it is `private` and its `files`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files = {}, {}
        self.role, self.takes_large_files = "write", True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.answer(self.path.partition("?")[0].split("/")[1:], body)
        text = json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass

    def answer(self, path, body):
        hub = self.server
        if path[0] == "large":
            hub.large_files[path[1]] = body
            return (200, {}) if hub.takes_large_files else (403, {"error": "over the quota"})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        match path:
            case ["api", "whoami-v2"]:
                orgs = [{"name": "Lab", "roleInOrg": "write"}, {"name": "big", "roleInOrg": "read"}]
                token = {"accessToken": {"role": hub.role}}
                return 200, {"name": "ada", "orgs": orgs, "auth": token}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                status = 409 if name in hub.repos else 200
                private = asked.get("private") or asked.get("visibility") == "private"
                hub.repos.setdefault(name, {"private": private, "files": {}})
                return status, {"url": f"{hub.url}/{name}"}
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for entry in objects:
                    entry["actions"] = {"upload": {"href": f"{hub.url}/large/{entry['oid']}"}}
                return 200, {"objects": objects}
            case ["api", "models", owner, name, *action] if f"{owner}/{name}" in hub.repos:
                return self.on_repository(f"{owner}/{name}", action[:1], body)
        return 404, {"error": "Repository not found"}

    def on_repository(self, name, action, body):
        hub = self.server
        repo = hub.repos[name]
        if action == ["auth-check"]:
            return (403, {"error": "no write access"}) if repo.get("locked") else (200, {})
        if action == ["preupload"]:
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith((".safetensors", ".gguf"))
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return 200, {"files": files}
        if action == ["commit"]:
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "file":
                    repo["files"][value["path"]] = base64.b64decode(value["content"])
                elif line["key"] == "lfsFile":
                    repo["files"][value["path"]] = hub.large_files[value["oid"]]
                elif line["key"] == "deletedFile":
                    del repo["files"][value["path"]]
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        siblings = [{"rfilename": file} for file in repo["files"]]
        return 200, {"id": name, "private": repo["private"], "siblings": siblings}


@contextmanager
def serving(monkeypatch):
    """Point `huggingface_hub` at a new stand-in. This process can look up no other host then."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return look_up(host, *arguments, **options)

    with Hub() as hub:
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
